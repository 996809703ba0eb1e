/*
 * Long read: the receiver fetches the data by RDMA, once it has a place for it. In a runting read, the first part (the
 * runt) is sent ahead in packets, to fill the time that this takes.
 *
 *     LONGREAD_*RTM or _RTW, with the keys      -->      or:  RUNTREAD_*RTM ..., each with the keys and a segment
 *                                               <==  RDMA reads of the rest
 *                                               <--  EOR
 *
 * A receiver whose card cannot reach its buffer says so, after the last runt packet, and the rest goes by long CTS:
 *
 *                                               <--  READ_NACK
 *     LONGCTS_*RTM, the same msg_id, no data    -->      or, for a write:  an ordinary LONGCTS_RTW
 */
#include "rdm/protocols.h"

#define RUNT_ALIGNMENT 8

bool srd_long_read_suits(struct srd_rdm_op *op, size_t min_size)
{
	struct srd_op *base = &op->base;
	struct srd_rdm_ep *rdm = op->peer->rdm;

	if (base->size < MAX(min_size, 1) || base->flags & FI_INJECT ||
	    !srd_peer_supports(op->peer, SRD_FEATURE_RDMA_READ))
		return false;
	if (srd_rdma_is_permitted(op) &&
	    srd_buffer_register(&base->buffer, &rdm->ep.domain->mr_table, IBV_ACCESS_REMOTE_READ))
		return true;
	srd_info(FI_LOG_EP_DATA, "cannot register %zu bytes for the peer to read; sending them in packets",
		 (size_t)base->size);
	rdm->counts.registration_fallbacks++;
	return false;
}

/* Not with delivery-complete: an EOR may be sent while runt packets are still on their way. */
static uint64_t runt_for(const struct srd_rdm_op *op)
{
	const struct srd_peer *peer = op->peer;
	const uint64_t allowance =
		align_down(srd_tunables.runt_size - MIN(srd_tunables.runt_size, peer->runt_bytes), RUNT_ALIGNMENT);

	if ((op->base.flags & (FI_SEND | FI_DELIVERY_COMPLETE)) != FI_SEND ||
	    !srd_peer_supports(peer, SRD_FEATURE_RUNT))
		return 0;
	return MIN(allowance, op->base.size);
}

bool srd_long_read_send(struct srd_rdm_op *op)
{
	const struct srd_buffer *buffer = &op->base.buffer;
	struct fi_rma_iov sources[SRD_IOV_LIMIT];
	enum srd_pkt_type type;
	struct srd_header header;

	if (!srd_buffer_is_open(buffer)) {
		srd_rdm_op_fail(op, FI_SRD_ERR_MR_CLOSED);
		return true;
	}
	if (!op->position) {
		op->peer->runt_bytes -= op->runt_size;
		op->runt_size = runt_for(op);
		op->peer->runt_bytes += op->runt_size;
		op->awaits = op->runt_size < op->base.size ? SRD_AWAITS_EOR : 0;
	}
	for (size_t i = 0; i < buffer->count; i++) {
		const struct srd_iov *iov = &buffer->iovs[i];

		sources[i] = (struct fi_rma_iov){ (uintptr_t)iov->start, iov->length, iov->mr->ibv_mr->rkey };
	}
	type = op->runt_size ? RUNTREAD_MSGRTM : op->base.flags & FI_SEND ? LONGREAD_MSGRTM : LONGREAD_RTW;
	srd_req_header(&header, op, type, type);
	header.runt_size = op->runt_size;
	header.source_count = buffer->count;
	header.sources = sources;
	return op->runt_size ? srd_rdm_post_segments(op, &header, op->runt_size) :
			       srd_rdm_post_pkt(op->peer, op, &header);
}

bool srd_eor_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op = srd_rdm_op_awaiting(peer, header->send_id, SRD_AWAITS_EOR);

	if (op) {
		op->awaits = 0;
		srd_rdm_op_put(op);
	}
	return true;
}

bool srd_read_nack_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op = srd_rdm_op_awaiting(peer, header->send_id, SRD_AWAITS_EOR);
	const bool is_in_time = !op || !op->step;

	if (op && is_in_time) {
		srd_info(FI_LOG_EP_DATA, "the peer cannot read %zu bytes; going on with long CTS",
			 (size_t)op->base.size);
		op->cannot_read = true;
		op->awaits = op->base.flags & FI_DELIVERY_COMPLETE ? SRD_AWAITS_RECEIPT : 0;
		srd_rdm_op_schedule(op, srd_long_cts_send);
	}
	if (op)
		srd_rdm_op_put(op);
	return is_in_time;
}

/*
 * A message's operation waits for the long CTS request. A write is sent again as a new request, so its operation ends.
 */
static void nack_when_runt_is_in(struct srd_rdm_op *op)
{
	const bool is_message = op->base.flags & FI_RECV;

	if (!op->cannot_read || op->prov_errno || op->awaits & (SRD_AWAITS_SEGMENTS | SRD_AWAITS_FALLBACK))
		return;
	op->awaits = is_message ? SRD_AWAITS_FALLBACK : 0;
	op->final_ack = 0;
	if (!is_message)
		op->base.flags &= ~FI_REMOTE_CQ_DATA;
	srd_control_post(
		op->peer, op,
		&(struct srd_header){ .type = READ_NACK, .send_id = op->remote_id, .recv_id = srd_rdm_op_id(op) });
}

void srd_long_read_fetch(struct srd_rdm_op *op)
{
	const bool is_one_copy = srd_one_copy_is_offered(op);
	struct srd_peer *peer = op->peer;

	op->position = op->runt_size;
	op->awaits &= ~SRD_AWAITS_BUFFER;
	if (op->base.buffer.length <= op->position || (is_one_copy && srd_one_copy_fetch(op)))
		return;
	if (!is_one_copy && peer->rdm->features & SRD_FEATURE_RDMA_READ && srd_rdma_prepare(op, SRD_OPCODE_RDMA_READ)) {
		srd_rdm_op_schedule(op, srd_rdma_read);
	} else if (!srd_buffer_is_open(&op->base.buffer)) {
		srd_rdm_op_fail(op, FI_SRD_ERR_MR_CLOSED);
	} else if (srd_handshake_received(peer) && !(peer->features & SRD_FEATURE_READ_NACK)) {
		srd_rdm_op_fail(op, FI_SRD_ERR_NO_REGISTRATION);
	} else {
		srd_info(FI_LOG_EP_DATA, "cannot read %zu bytes into their buffer; sending READ_NACK",
			 (size_t)op->base.size);
		op->cannot_read = true;
		nack_when_runt_is_in(op);
	}
}

static struct srd_rdm_op *accept_message(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op = srd_message_start(peer, header, header->size);
	const bool has_rest = header->runt_size < header->size;

	if (!op)
		return NULL;
	srd_rdm_op_set_remote_id(op, header->send_id);
	srd_rdm_op_take_sources(op, header);
	op->runt_size = op->missing = header->runt_size;
	op->awaits = (header->runt_size ? SRD_AWAITS_SEGMENTS : 0) | (has_rest ? SRD_AWAITS_BUFFER : 0);
	op->final_ack = has_rest ? EOR : 0;
	srd_message_continue(op, has_rest ? srd_long_read_fetch : NULL);
	return op;
}

bool srd_long_read_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	const bool is_runt = header->type >= RUNTREAD_MSGRTM;
	struct srd_rdm_op *op = srd_map_get(&peer->unfinished, header->msg_id);
	bool belongs = true;

	if (srd_rma_iov_length(header->sources, header->source_count) != header->size || !header->size ||
	    (is_runt ? header->runt_size > header->size || !srd_segment_is_valid(header, header->runt_size) :
		       op != NULL))
		return false;
	op = srd_rdm_op_hold(op) ?: accept_message(peer, header);
	if (!op)
		return true;
	if (is_runt) {
		belongs = srd_message_take_segment(op, header);
		if (belongs)
			nack_when_runt_is_in(op);
	}
	srd_rdm_op_put(op);
	return belongs;
}

bool srd_long_read_fallback_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op = srd_map_get(&peer->unfinished, header->msg_id);

	/* The message may have waited for its receive until its msg_id came round. */
	if (!op || op->remote_id != header->send_id)
		op = srd_rdm_op_find_by_remote_id(peer, header->send_id);
	if (!op || !(op->awaits & SRD_AWAITS_FALLBACK)) {
		peer->rdm->counts.stale_packets++;
		return true;
	}
	if (header->size != op->base.size || header->payload_size >= header->size - op->runt_size)
		return false;
	op->cannot_read = false;
	srd_long_cts_accept(srd_rdm_op_hold(op), header);
	srd_long_cts_grant(op);
	srd_rdm_op_put(op);
	return true;
}
