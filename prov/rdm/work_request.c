/* Work requests (WRs): staging them, ringing the doorbell, their completions, and reposting after RNR. */
#include "rdm/local.h"
#include "rdm/protocols.h"

#define SEND_BUFFERS_PER_SLAB 64
#define TRIM_INTERVAL_NS (2000 * NS_PER_MS)

struct rdm_wr {
	struct srd_wr base;
	struct srd_job job; /* for the repost after RNR, and while pacing holds it */
	struct srd_peer *peer;
	struct srd_rdm_op *op;	   /* held; or NULL */
	struct srd_pkt *pkt;	   /* or NULL, for RDMA on registered memory */
	struct srd_op *short_send; /* in the place of op; or NULL */
	union {
		uint64_t offset; /* in the operation's buffer */
		uint64_t msg_id; /* of the short send */
	};
	uint8_t type; /* of the packet; 0 for RDMA and for headerless sends */
	bool is_posted, was_refused;
	bool is_in_window; /* it counts in its peer's pacing */
	bool is_in_link;   /* posted to a local link, and not to the card */
};

void srd_rdm_wr_init(struct srd_rdm_ep *rdm)
{
	rdm->wr_pool.object_size = sizeof(struct rdm_wr);
	rdm->staged_end = &rdm->first_staged;
}

/*
 * WRs to a host that has died stay in the send queue until the card times out. So that they never fill it, a peer among
 * several may hold only so many times as many WRs as there are free places.
 */
#define MAX_POSTED_PER_FREE 7

static COLD bool is_within_share(const struct srd_peer *peer)
{
	const struct srd_rdm_ep *rdm = peer->rdm;
	const size_t free_count = rdm->ep.tx.size - MIN(rdm->posted_count, rdm->ep.tx.size);

	return free_count && (rdm->counts.peers == 1 || peer->posted_count < MAX_POSTED_PER_FREE * free_count);
}

bool srd_peer_may_post(const struct srd_peer *peer)
{
	return likely(peer->rdm->posted_count < peer->rdm->ep.tx.size / 2) || is_within_share(peer);
}

static void append_to_staged(struct rdm_wr *wr)
{
	struct srd_rdm_ep *rdm = wr->peer->rdm;

	wr->base.next = NULL;
	*rdm->staged_end = &wr->base;
	rdm->staged_end = &wr->base.next;
}

static void count_as_posted(struct rdm_wr *wr)
{
	wr->is_posted = true;
	wr->peer->rdm->posted_count++;
	wr->peer->posted_count++;
	if (unlikely(!srd_handshake_received(wr->peer)))
		srd_handshake_advance(wr->peer, SRD_ON_WR_POSTED);
}

static void stage(struct rdm_wr *wr)
{
	append_to_staged(wr);
	count_as_posted(wr);
}

void srd_rdm_wr_divert(struct srd_wr *nic_wr)
{
	struct rdm_wr *wr = container_of(nic_wr, struct rdm_wr, base);

	wr->peer->rdm->local_counts.sent--;
	wr->is_in_link = false;
	append_to_staged(wr);
}

static bool has_surplus_buffers(const struct srd_rdm_ep *rdm)
{
	return rdm->tx_pkts.count >= rdm->ep.tx.size + 2 * SEND_BUFFERS_PER_SLAB;
}

/* Each peer that refuses packets takes up to a send queue's worth of pinned buffers. One such worth is kept. */
static void trim_send_buffers(struct srd_timer *timer)
{
	struct srd_rdm_ep *rdm = container_of(timer, struct srd_rdm_ep, trim_timer);

	srd_pkt_pool_trim(&rdm->tx_pkts, rdm->ep.tx.size);
	if (has_surplus_buffers(rdm))
		srd_timer_start(&rdm->ep.timers, timer, TRIM_INTERVAL_NS, trim_send_buffers);
}

static COLD void add_send_buffers(struct srd_rdm_ep *rdm)
{
	srd_pkt_pool_grow(&rdm->tx_pkts, SEND_BUFFERS_PER_SLAB);
	if (has_surplus_buffers(rdm))
		srd_timer_start(&rdm->ep.timers, &rdm->trim_timer, TRIM_INTERVAL_NS, trim_send_buffers);
}

static struct srd_pkt *alloc_pkt(struct srd_rdm_ep *rdm)
{
	if (unlikely(!rdm->tx_pkts.first_free))
		add_send_buffers(rdm);
	return srd_pkt_alloc(&rdm->tx_pkts);
}

/* While the card has no AH to spare, packets for a peer that is not in the AV wait in its backlog. */
static COLD bool restore_ah(struct srd_peer *peer)
{
	struct srd_ah_entry *ah_entry = peer->av_entry.ah_entry;
	const bool was_refused = ah_entry->retry_ns;
	const int error = srd_ah_entry_restore(ah_entry);

	if (error && error != -FI_EAGAIN && !was_refused)
		srd_ep_report_error(&peer->rdm->ep, FI_SRD_ERR_NO_AH);
	if (error)
		srd_backlog_wait_for_memory(peer->rdm);
	return !error;
}

static struct rdm_wr *alloc_wr(struct srd_peer *peer, struct srd_rdm_op *op, enum srd_opcode opcode, bool needs_packet)
{
	struct srd_rdm_ep *rdm = peer->rdm;
	struct srd_ah_entry *ah_entry = peer->av_entry.ah_entry;
	struct srd_pkt *pkt = NULL;
	struct rdm_wr *wr;

	if (!srd_peer_may_post(peer) || unlikely(peer->pacing.held_count >= rdm->ep.tx.size) ||
	    (unlikely(!ah_entry->has_ah) && !restore_ah(peer)))
		return NULL;
	if (unlikely(needs_packet && !(pkt = alloc_pkt(rdm))) || !(wr = srd_pool_alloc(&rdm->wr_pool))) {
		if (pkt)
			srd_pkt_free(&rdm->tx_pkts, pkt);
		srd_backlog_wait_for_memory(rdm);
		return NULL;
	}
	ah_entry->wr_count++;
	*wr = (struct rdm_wr){
		.base = { .ah = &ah_entry->ah,
			  .qpn = peer->av_entry.qpn,
			  .qkey = peer->av_entry.qkey,
			  .opcode = opcode,
			  .num_sge = 1 },
		.peer = srd_peer_hold(peer),
		.op = srd_rdm_op_hold(op),
		.pkt = pkt,
		.offset = op ? op->position : 0,
	};
	if (wr->pkt)
		wr->base.sg_list[0] = wr->pkt->sge;
	return wr;
}

static void release(struct rdm_wr *wr)
{
	struct srd_rdm_op *op = wr->op;
	struct srd_peer *peer = wr->peer;

	if (wr->pkt)
		srd_pkt_free(&peer->rdm->tx_pkts, wr->pkt);
	srd_pool_free(&peer->rdm->wr_pool, wr);
	peer->av_entry.ah_entry->wr_count--;
	if (op)
		srd_rdm_op_put(op);
	srd_peer_put(peer);
}

static COLD bool give_up(struct rdm_wr *wr, int prov_errno)
{
	srd_rdm_op_fail(wr->op, prov_errno);
	release(wr);
	return true;
}

static void describe_packet(struct rdm_wr *wr, const struct srd_header *header, size_t size, bool is_whole)
{
	wr->type = header ? header->type : 0;
	if (wr->op && header)
		wr->op->started_remote_op |= header->type == LONGCTS_RTW || header->type == DC_LONGCTS_RTW ||
					     header->type == LONGCTS_RTR || header->type == LONGREAD_RTW;
	wr->base.sg_list[0].length = size;
	wr->base.is_inline = is_whole && size <= wr->peer->rdm->max_inline;
}

/* With FI_RM_DISABLED, RNR fails the application's own requests. Responses and control packets are still retried. */
static bool outlasts_rnr(const struct rdm_wr *wr)
{
	return wr->peer->rdm->ep.manages_resources || !(wr->op || wr->short_send) ||
	       (wr->type && !srd_pkt_is_req(wr->type));
}

/* Pacing is for the QP that takes the peer's messages. A zero-copy receiver's other QP must stay within reach. */
static bool can_be_paced(const struct rdm_wr *wr)
{
	const bool is_zero_copy = wr->peer->features & SRD_FEATURE_USER_RECV_QP;

	return wr->base.opcode == SRD_OPCODE_SEND && !wr->type == is_zero_copy && outlasts_rnr(wr);
}

static bool try_to_stage(struct rdm_wr *wr)
{
	struct srd_pacing *pacing = &wr->peer->pacing;
	const bool is_paced = pacing->window && can_be_paced(wr);

	if (!srd_peer_may_post(wr->peer) || (is_paced && !srd_pacing_has_room(pacing)))
		return false;
	wr->is_in_window = is_paced;
	pacing->in_flight += is_paced;
	stage(wr);
	return true;
}

static bool post_again(struct srd_job *job);

/* The peer's operations wait for our responses, so those go ahead of our own requests and data. */
static COLD void stage_or_hold(struct rdm_wr *wr)
{
	const bool is_response = wr->type && !srd_pkt_is_req(wr->type) && wr->type != CTSDATA;

	if ((wr->peer->pacing.held_count && can_be_paced(wr)) || !try_to_stage(wr)) {
		wr->job.run = post_again;
		srd_pacing_hold(wr->peer, &wr->job, !wr->op || is_response);
	}
}

static void stage_packet(struct rdm_wr *wr, const struct srd_header *header, size_t size, bool is_whole)
{
	describe_packet(wr, header, size, is_whole);
	if (unlikely(wr->peer->pacing.window))
		stage_or_hold(wr);
	else
		stage(wr);
}

/* The packet has been written to its place in the link's ring. */
static void send_by_link(struct rdm_wr *wr, const struct srd_header *header, size_t size)
{
	describe_packet(wr, header, size, true);
	wr->is_in_link = true;
	srd_local_send(wr->peer->outbound, &wr->base);
	count_as_posted(wr);
	wr->peer->rdm->local_counts.sent++;
}

bool srd_rdm_post_pkt(struct srd_peer *peer, struct srd_rdm_op *op, const struct srd_header *header)
{
	char *in_ring = NULL;
	struct rdm_wr *wr;
	size_t size;

	if (peer->is_local && !srd_peer_reserve(peer, header->payload_size, &in_ring))
		return false;
	wr = alloc_wr(peer, op, SRD_OPCODE_SEND, true);
	if (!wr)
		return false;
	size = srd_header_write(header, srd_pkt_bytes(wr->pkt));
	if (header->payload_size)
		memcpy(srd_pkt_bytes(wr->pkt) + size, header->payload, header->payload_size);
	size += header->payload_size;
	if (in_ring) {
		/* The WR keeps a copy, which tells what was lost if the WR fails. */
		memcpy(in_ring, srd_pkt_bytes(wr->pkt), size);
		send_by_link(wr, header, size);
	} else {
		stage_packet(wr, header, size, true);
	}
	return true;
}

bool srd_rdm_post_short_send(struct srd_peer *peer, struct srd_op *send, const struct srd_header *header)
{
	char *in_ring = NULL, *pkt;
	struct rdm_wr *wr;
	size_t size;

	if (peer->is_local && !srd_peer_reserve(peer, header->payload_size, &in_ring))
		return false;
	wr = alloc_wr(peer, NULL, SRD_OPCODE_SEND, true);
	if (!wr)
		return false;
	wr->short_send = send;
	wr->msg_id = peer->next_msg_id++;
	pkt = in_ring ?: srd_pkt_bytes(wr->pkt);
	size = srd_header_write(header, pkt);
	srd_copy(pkt + size, header->payload, header->payload_size);
	if (in_ring)
		send_by_link(wr, header, size + header->payload_size);
	else
		stage_packet(wr, header, size + header->payload_size, true);
	return true;
}

static void start_op(struct rdm_wr *wr)
{
	wr->op = srd_short_send_to_op(wr->peer, wr->short_send, wr->msg_id);
	wr->short_send = NULL;
}

COLD void srd_rdm_wr_list_short_sends(struct srd_rdm_ep *rdm)
{
	srd_pool_for_each(struct rdm_wr, wr, &rdm->wr_pool)
		if (wr->short_send)
			start_op(wr);
}

/* Whether to send these bytes by an SGE of their own, and not copy them into the packet. */
static bool can_gather(const struct srd_rdm_op *op, size_t length, struct srd_iov *iov)
{
	const struct srd_buffer *buffer = &op->base.buffer;

	if (length <= (srd_buffer_is_hmem(buffer) ? 0 : srd_tunables.max_memcpy_size) || op->base.flags & FI_INJECT ||
	    !srd_rdma_is_permitted(op) || op->peer->rdm->ep.domain->nic.card->max_send_sge < 2)
		return false;
	*iov = srd_buffer_iov_at(buffer, op->position);
	return iov->length >= length && srd_iov_is_registered(iov, 0);
}

static void address_zero_copy_qp(struct rdm_wr *wr)
{
	const struct srd_op *base = &wr->op->base;

	wr->base.qpn = wr->peer->zero_copy_qpn;
	wr->base.qkey = wr->peer->zero_copy_qkey;
	wr->base.has_imm = base->flags & FI_REMOTE_CQ_DATA;
	wr->base.imm_data = base->data;
}

static bool post_data_to_card(struct srd_rdm_op *op, const struct srd_header *header, size_t length)
{
	struct rdm_wr *wr = alloc_wr(op->peer, op, SRD_OPCODE_SEND, true);
	struct srd_iov iov;
	size_t size;
	int prov_errno;

	if (!wr)
		return false;
	size = header ? srd_header_write(header, srd_pkt_bytes(wr->pkt)) : 0;
	if (!header)
		address_zero_copy_qp(wr);
	if (can_gather(op, length, &iov)) {
		wr->base.sg_list[size > 0] = srd_iov_sge(&iov, length);
		wr->base.num_sge += size > 0;
		op->lends_buffer = true;
		stage_packet(wr, header, size ?: length, false);
	} else if ((prov_errno =
			    srd_buffer_read(&op->base.buffer, op->position, srd_pkt_bytes(wr->pkt) + size, length))) {
		return give_up(wr, prov_errno);
	} else {
		stage_packet(wr, header, size + length, true);
	}
	op->position += length;
	return true;
}

static bool post_data_locally(struct srd_rdm_op *op, const struct srd_header *header, size_t length)
{
	struct rdm_wr *wr;
	char *in_ring;
	size_t size;
	int prov_errno;

	if (!srd_peer_reserve(op->peer, length, &in_ring))
		return false;
	if (unlikely(!in_ring))
		return post_data_to_card(op, header, length);
	wr = alloc_wr(op->peer, op, SRD_OPCODE_SEND, true);
	if (!wr)
		return false;
	size = srd_header_write(header, in_ring);
	prov_errno = srd_buffer_read(&op->base.buffer, op->position, in_ring + size, length);
	if (prov_errno)
		return give_up(wr, prov_errno);
	send_by_link(wr, header, size + length);
	op->position += length;
	return true;
}

HOT bool srd_rdm_post_data(struct srd_rdm_op *op, const struct srd_header *header, size_t length)
{
	return op->peer->is_local && header ? post_data_locally(op, header, length) :
					      post_data_to_card(op, header, length);
}

HOT bool srd_rdm_post_rdma(struct srd_rdm_op *op, enum srd_opcode opcode, const struct fi_rma_iov *rma_iov,
			   size_t length)
{
	const struct srd_op *base = &op->base;
	const struct srd_iov iov = srd_buffer_iov_at(&base->buffer, op->position);
	const bool copies = base->flags & FI_INJECT || !srd_rdma_is_permitted(op) ||
			    !srd_iov_is_registered(&iov, opcode == SRD_OPCODE_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0);
	struct rdm_wr *wr = alloc_wr(op->peer, op, opcode, copies);
	int prov_errno;

	if (!wr)
		return false;
	if (!srd_buffer_is_open(&base->buffer))
		return give_up(wr, FI_SRD_ERR_MR_CLOSED);
	if (copies)
		wr->base.sg_list[0].length = length;
	else
		wr->base.sg_list[0] = srd_iov_sge(&iov, length);
	if (copies && opcode == SRD_OPCODE_RDMA_WRITE &&
	    (prov_errno = srd_buffer_read(&base->buffer, op->position, srd_pkt_bytes(wr->pkt), length)))
		return give_up(wr, prov_errno);
	op->lends_buffer |= !copies || opcode == SRD_OPCODE_RDMA_READ;
	wr->base.remote_addr = rma_iov->addr;
	wr->base.rkey = rma_iov->key;
	wr->base.has_imm = opcode == SRD_OPCODE_RDMA_WRITE && base->flags & FI_REMOTE_CQ_DATA;
	wr->base.imm_data = base->data;
	op->position += length;
	stage(wr);
	return true;
}

static bool post_again(struct srd_job *job)
{
	struct rdm_wr *wr = container_of(job, struct rdm_wr, job);
	struct srd_rdm_op *op = wr->op;

	/* An inject's data is in the packet, and its MR is the application's again. */
	if (op && !(op->base.flags & FI_INJECT) && !srd_buffer_is_open(&op->base.buffer))
		return give_up(wr, FI_SRD_ERR_MR_CLOSED);
	if (op && (srd_peer_is_removed(wr->peer) || !wr->peer->rdm->ep.qp))
		srd_rdm_op_fail(op, wr->peer->rdm->ep.qp ? FI_SRD_ERR_ADDRESS_REMOVED : FI_SRD_ERR_CANCELED);
	if (!(op && op->prov_errno) && wr->peer->rdm->ep.qp)
		return try_to_stage(wr);
	release(wr);
	return true;
}

static void succeeded(struct rdm_wr *wr)
{
	struct srd_rdm_ep *rdm = wr->peer->rdm;
	struct srd_rdm_op *op = wr->op;

	wr->peer->was_active = true;
	if (unlikely(wr->was_refused || wr->is_in_window)) {
		wr->peer->back_off_ns = 0;
		wr->peer->refusing_rounds = 0;
	}
	if (wr->type)
		rdm->counts.sent[wr->type]++;
	else if (wr->base.opcode == SRD_OPCODE_SEND)
		rdm->counts.bare_sends++;
	else
		++*(wr->base.opcode == SRD_OPCODE_RDMA_READ ? &rdm->counts.rdma_reads : &rdm->counts.rdma_writes);
	if (!op && wr->type == HANDSHAKE)
		srd_handshake_delivered(wr->peer, srd_pkt_bytes(wr->pkt), wr->base.sg_list[0].length);
	if (!op && wr->type == PEER_ERROR)
		srd_peer_error_delivered(wr->peer);
	if (op && srd_pkt_is_req(wr->type))
		op->reached_peer = op->may_have_reached_peer = true;
	if (op && wr->base.opcode == SRD_OPCODE_RDMA_READ && wr->pkt)
		srd_rdm_op_copy_in(op, wr->offset, srd_pkt_bytes(wr->pkt), wr->base.sg_list[0].length);
}

static COLD void failed(struct rdm_wr *wr, int status)
{
	struct srd_rdm_op *op = wr->op;

	wr->peer->rdm->counts.device_errors++;
	if (wr->peer->is_local && !wr->peer->rdm->ep.closing && status != FI_SRD_ERR_POST)
		srd_peer_drain_links(wr->peer);
	if (!op) {
		srd_failure_of_control(wr->peer, srd_pkt_bytes(wr->pkt), wr->base.sg_list[0].length, status);
		return;
	}
	/* With any other status, the packet may have arrived all the same. */
	if (status != SRD_WC_RNR && status != SRD_WC_BAD_DEST_QPN && status != SRD_WC_UNREACHABLE &&
	    status != FI_SRD_ERR_POST)
		op->may_have_reached_peer = true;
	srd_rdm_op_fail(op, srd_buffer_is_open(&op->base.buffer) ? status : FI_SRD_ERR_MR_CLOSED);
	if (status == SRD_WC_BAD_DEST_QPN)
		srd_peer_fail_ops(wr->peer, status);
}

static HOT NOINLINE void complete_any(struct rdm_wr *wr, int status)
{
	struct srd_peer *peer = wr->peer;

	if (wr->short_send)
		start_op(wr);
	if (unlikely(wr->is_in_window))
		srd_pacing_completed(peer, status);
	if (unlikely(status == SRD_WC_RNR) && outlasts_rnr(wr) && !(wr->op && wr->op->prov_errno)) {
		peer->rdm->counts.rnr_retries++;
		wr->was_refused = true;
		wr->job.run = post_again;
		(can_be_paced(wr) ? srd_pacing_refused : srd_backlog_retry)(peer, &wr->job);
		return;
	}
	if (unlikely(status))
		failed(wr, status);
	else
		succeeded(wr);
	release(wr);
}

void srd_rdm_wr_complete(struct srd_wr *nic_wr, int status)
{
	struct rdm_wr *wr = container_of(nic_wr, struct rdm_wr, base);
	struct srd_op *send = wr->short_send;
	struct srd_peer *peer = wr->peer;
	struct srd_rdm_ep *rdm = peer->rdm;

	wr->is_posted = false;
	rdm->posted_count--;
	peer->posted_count--;
	if (!send || unlikely(status)) {
		complete_any(wr, status);
		return;
	}
	peer->was_active = true;
	rdm->counts.sent[wr->type]++;
	release(wr);
	srd_send_succeeded(&rdm->srx, send);
	srd_short_send_free(rdm, send);
}

static COLD void fail_list(struct srd_wr *nic_wr, int prov_errno)
{
	for (struct srd_wr *next; nic_wr; nic_wr = next) {
		next = nic_wr->next;
		srd_rdm_wr_complete(nic_wr, prov_errno);
	}
}

static COLD void fail_unposted(struct srd_rdm_ep *rdm, struct srd_wr *first, int error)
{
	if (!srd_ep_has_lost_card(&rdm->ep))
		srd_warn(FI_LOG_EP_DATA, "cannot post to the send queue: %s", strerror(-error));
	fail_list(first, srd_ep_post_errno(&rdm->ep));
}

void srd_rdm_ring_doorbell(struct srd_rdm_ep *rdm)
{
	struct srd_qp *qp = rdm->ep.qp;
	struct srd_wr *first = rdm->first_staged;
	int error;

	if (!first)
		return;
	rdm->first_staged = NULL;
	rdm->staged_end = &rdm->first_staged;
	error = SRD_QP_CALL(qp, post_send, first);
	if (error)
		fail_unposted(rdm, first, error);
}

/* The WRs are listed first, since the failure of one may stage another. */
COLD void srd_rdm_wr_fail_posted(struct srd_rdm_ep *rdm)
{
	struct srd_wr *first = NULL;

	rdm->first_staged = NULL;
	rdm->staged_end = &rdm->first_staged;
	srd_pool_for_each(struct rdm_wr, wr, &rdm->wr_pool) {
		if (wr->is_posted && !wr->is_in_link) {
			wr->base.next = first;
			first = &wr->base;
		}
	}
	fail_list(first, FI_SRD_ERR_CARD_LOST);
}

/* Once the QP is gone, every job in a backlog ends as soon as it is run. */
void srd_rdm_wr_flush_all(struct srd_rdm_ep *rdm)
{
	srd_pool_for_each(struct rdm_wr, wr, &rdm->wr_pool)
		if (wr->is_posted)
			srd_rdm_wr_complete(&wr->base, SRD_WC_FLUSHED);
	srd_backlog_progress(rdm);
}
