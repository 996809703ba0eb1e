/* Works: the requests that we give the card, from their staging to their completion, and again after RNR. */
#include "rdm/rdm.h"

#define SEND_BUFFERS_PER_SLAB 64

struct work {
	struct nic_request request;
	struct job job; /* after a refusal */
	struct peer *peer;
	struct transfer *transfer; /* held; or NULL */
	struct packet *packet;	   /* or NULL, for RDMA on registered memory */
	uint64_t offset;	   /* in the transfer */
	uint8_t type;		   /* of the packet; 0 for RDMA and bare payloads */
	bool is_posted, was_refused;
};

void works_init(struct rdm *rdm)
{
	rdm->works.object_size = sizeof(struct work);
	rdm->staged_end = &rdm->first_staged;
}

void header_sign(const struct peer *peer, struct header *header)
{
	const struct address *own = &peer->rdm->endpoint.address;
	const bool needs_address =
		!peer->has_greeted || peer->may_have_forgotten_us || peer->features & WANTS_CONSTANT_HEADER;

	header->connid = own->qkey;
	if (is_request(header->type) && needs_address) {
		header->flags |= HAS_RAW_ADDRESS;
		header->raw_address = own;
	} else if (!is_request(header->type) || peer->features & WANTS_CONNID) {
		header->flags |= HAS_CONNID;
	}
}

static bool has_room(const struct rdm *rdm)
{
	return rdm->posted_count < rdm->endpoint.tx.size;
}

static void stage(struct work *work)
{
	struct rdm *rdm = work->peer->rdm;

	work->request.next = NULL;
	*rdm->staged_end = &work->request;
	rdm->staged_end = &work->request.next;
	work->is_posted = true;
	rdm->posted_count++;
	work->peer->posted_count++;
	work->peer->was_contacted = true;
}

static struct packet *take_packet(struct rdm *rdm)
{
	if (unlikely(!rdm->outgoing.first_free))
		packets_grow(&rdm->outgoing, SEND_BUFFERS_PER_SLAB);
	return packet_take(&rdm->outgoing);
}

static struct work *new_work(struct peer *peer, struct transfer *transfer, enum nic_op op, bool needs_packet)
{
	struct rdm *rdm = peer->rdm;
	struct packet *packet = NULL;
	struct work *work;

	if (!has_room(rdm))
		return NULL;
	if (unlikely(needs_packet && !(packet = take_packet(rdm))) || !(work = pool_take(&rdm->works))) {
		if (packet)
			packet_give_back(&rdm->outgoing, packet);
		rdm->short_of_memory = true;
		return NULL;
	}
	*work = (struct work){
		.request = { .route = &peer->place.host->route,
			     .qpn = peer->place.qpn,
			     .qkey = peer->place.qkey,
			     .op = op,
			     .span_count = 1 },
		.peer = peer_hold(peer),
		.transfer = transfer_hold(transfer),
		.packet = packet,
		.offset = transfer ? transfer->position : 0,
	};
	if (work->packet)
		work->request.spans[0] = work->packet->span;
	return work;
}

static void release(struct work *work)
{
	struct transfer *transfer = work->transfer;
	struct peer *peer = work->peer;

	if (work->packet)
		packet_give_back(&peer->rdm->outgoing, work->packet);
	pool_give_back(&peer->rdm->works, work);
	if (transfer)
		transfer_put(transfer);
	peer_put(peer);
}

static RARE bool give_up(struct work *work, int cause)
{
	transfer_fail(work->transfer, cause);
	release(work);
	return true;
}

static void stage_packet(struct work *work, const struct header *header, size_t size, bool is_whole)
{
	work->type = header ? header->type : 0;
	if (work->transfer && header)
		work->transfer->asked_peer |= header->type == LONGCTS_RTW || header->type == DC_LONGCTS_RTW ||
					      header->type == LONGCTS_RTR || header->type == LONGREAD_RTW;
	work->request.spans[0].length = size;
	work->request.is_inline = is_whole && size <= work->peer->rdm->endpoint.domain->nic.card->max_inline;
	stage(work);
}

bool post_packet(struct peer *peer, struct transfer *transfer, const struct header *header)
{
	struct work *work = new_work(peer, transfer, NIC_SEND, true);
	size_t size;

	if (!work)
		return false;
	size = header_write(header, packet_bytes(work->packet));
	if (header->payload_size)
		memcpy(packet_bytes(work->packet) + size, header->payload, header->payload_size);
	stage_packet(work, header, size + header->payload_size, true);
	return true;
}

/* Whether the card is to take these bytes from where they are. */
static bool can_gather(const struct transfer *transfer, size_t length, struct piece *piece)
{
	const struct buffer *buffer = &transfer->operation.buffer;

	if (length <= (buffer_is_on_accelerator(buffer) ? 0 : tunables.max_memcpy_size) ||
	    transfer->operation.flags & FI_INJECT || !card_may_touch(transfer) ||
	    transfer->peer->rdm->endpoint.domain->nic.card->max_send_spans < 2)
		return false;
	*piece = buffer_piece_at(buffer, transfer->position);
	return piece->length >= length && piece_is_registered(piece, 0);
}

static void address_bare(struct work *work)
{
	const struct operation *operation = &work->transfer->operation;

	work->request.qpn = work->peer->bare_qpn;
	work->request.qkey = work->peer->bare_qkey;
	work->request.has_immediate = operation->flags & FI_REMOTE_CQ_DATA;
	work->request.immediate = operation->data;
}

HOT bool post_data(struct transfer *transfer, const struct header *header, size_t length)
{
	struct work *work = new_work(transfer->peer, transfer, NIC_SEND, true);
	struct piece piece;
	size_t size;
	int cause;

	if (!work)
		return false;
	size = header ? header_write(header, packet_bytes(work->packet)) : 0;
	if (!header)
		address_bare(work);
	if (can_gather(transfer, length, &piece)) {
		work->request.spans[size > 0] = piece_span(&piece, length);
		work->request.span_count += size > 0;
		stage_packet(work, header, size ?: length, false);
	} else if ((cause = buffer_read(&transfer->operation.buffer, transfer->position,
					packet_bytes(work->packet) + size, length))) {
		return give_up(work, cause);
	} else {
		stage_packet(work, header, size + length, true);
	}
	transfer->position += length;
	return true;
}

HOT bool post_rdma(struct transfer *transfer, enum nic_op op, const struct fi_rma_iov *far, size_t length)
{
	const struct operation *operation = &transfer->operation;
	const struct piece near = buffer_piece_at(&operation->buffer, transfer->position);
	const bool copies = operation->flags & FI_INJECT || !card_may_touch(transfer) ||
			    !piece_is_registered(&near, op == NIC_READ ? IBV_ACCESS_LOCAL_WRITE : 0);
	struct work *work = new_work(transfer->peer, transfer, op, copies);
	int cause;

	if (!work)
		return false;
	if (!buffer_is_open(&operation->buffer))
		return give_up(work, FI_SRD_ERR_MR_CLOSED);
	if (copies)
		work->request.spans[0].length = length;
	else
		work->request.spans[0] = piece_span(&near, length);
	if (copies && op == NIC_WRITE &&
	    (cause = buffer_read(&operation->buffer, transfer->position, packet_bytes(work->packet), length)))
		return give_up(work, cause);
	work->request.remote_address = far->addr;
	work->request.remote_key = far->key;
	work->request.has_immediate = op == NIC_WRITE && operation->flags & FI_REMOTE_CQ_DATA;
	work->request.immediate = operation->data;
	transfer->position += length;
	stage(work);
	return true;
}

static bool post_again(struct job *job)
{
	struct work *work = container_of(job, struct work, job);
	struct transfer *transfer = work->transfer;

	if (transfer && !buffer_is_open(&transfer->operation.buffer))
		return give_up(work, FI_SRD_ERR_MR_CLOSED);
	if (transfer && (work->peer->removed || !work->peer->rdm->endpoint.queue))
		transfer_fail(transfer, FI_SRD_ERR_ADDRESS_REMOVED);
	if ((transfer && transfer->cause) || !work->peer->rdm->endpoint.queue)
		release(work);
	else if (has_room(work->peer->rdm))
		stage(work);
	else
		return false;
	return true;
}

/* Without resource management, the application wants to hear of RNR; but only for what it has asked to send. */
static bool is_worth_retrying(const struct work *work)
{
	const struct transfer *transfer = work->transfer;

	if (!transfer)
		return true;
	return !transfer->cause &&
	       (work->peer->rdm->endpoint.manages_resources || (work->type && !is_request(work->type)));
}

static void succeeded(struct work *work)
{
	struct rdm *rdm = work->peer->rdm;
	struct transfer *transfer = work->transfer;

	work->peer->showed_life = true;
	if (unlikely(work->was_refused))
		work->peer->back_off_ns = 0;
	if (work->type)
		rdm->counts.sent[work->type]++;
	else if (work->request.op == NIC_SEND)
		rdm->counts.bare_sends++;
	else
		++*(work->request.op == NIC_READ ? &rdm->counts.rdma_reads : &rdm->counts.rdma_writes);
	if (transfer && is_request(work->type))
		transfer->reached_peer = transfer->may_have_reached_peer = true;
	if (transfer && work->request.op == NIC_READ && work->packet)
		transfer_place(transfer, work->offset, packet_bytes(work->packet), work->request.spans[0].length);
}

static RARE void failed(struct work *work, int status)
{
	struct transfer *transfer = work->transfer;

	work->peer->rdm->counts.device_errors++;
	if (!transfer) {
		peer_unreached(work->peer, packet_bytes(work->packet), work->request.spans[0].length, status);
		return;
	}
	/* With any other status, the packet may have arrived all the same. */
	if (status != NIC_NOT_READY && status != NIC_NO_SUCH_QUEUE && status != NIC_UNREACHABLE &&
	    status != FI_SRD_ERR_POST)
		transfer->may_have_reached_peer = true;
	transfer_fail(transfer, buffer_is_open(&transfer->operation.buffer) ? status : FI_SRD_ERR_MR_CLOSED);
	if (status == NIC_NO_SUCH_QUEUE)
		peer_fail_transfers(work->peer, status);
}

void work_completed(struct nic_request *request, int status)
{
	struct work *work = container_of(request, struct work, request);
	struct peer *peer = work->peer;

	work->is_posted = false;
	peer->rdm->posted_count--;
	peer->posted_count--;
	if (unlikely(status == NIC_NOT_READY) && is_worth_retrying(work)) {
		peer->rdm->counts.rnr_retries++;
		work->was_refused = true;
		work->job.run = post_again;
		backlog_retry(peer, &work->job);
		return;
	}
	if (unlikely(status))
		failed(work, status);
	else
		succeeded(work);
	release(work);
}

static RARE void fail_unposted(struct nic_request *request, int error)
{
	log_warning(FI_LOG_EP_DATA, "cannot post to the send queue: %s", strerror(-error));
	for (struct nic_request *next; request; request = next) {
		next = request->next;
		work_completed(request, FI_SRD_ERR_POST);
	}
}

void works_flush(struct rdm *rdm)
{
	struct queue *queue = rdm->endpoint.queue;
	struct nic_request *first = rdm->first_staged;
	int error;

	if (!first)
		return;
	rdm->first_staged = NULL;
	rdm->staged_end = &rdm->first_staged;
	error = queue_call(queue, post, first);
	if (error)
		fail_unposted(first, error);
}

/* With no queue, every job ends when it is run. */
void works_abandon(struct rdm *rdm)
{
	pool_for_each(struct work, work, &rdm->works)
		if (work->is_posted)
			work_completed(&work->request, NIC_FLUSHED);
	backlog_progress(rdm);
}
