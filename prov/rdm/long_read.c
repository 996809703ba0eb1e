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
#include "rdm/rdm.h"

#define RUNT_ALIGNMENT 8

bool long_read_suits(struct transfer *transfer, size_t min_size)
{
	struct operation *operation = &transfer->operation;
	struct rdm *rdm = transfer->peer->rdm;

	if (operation->size < MAX(min_size, 1) || operation->flags & FI_INJECT || !peer_shares(transfer->peer, READS))
		return false;
	if (card_may_touch(transfer) &&
	    buffer_register(&operation->buffer, rdm->endpoint.domain, IBV_ACCESS_REMOTE_READ))
		return true;
	log_info(FI_LOG_EP_DATA, "cannot register %zu bytes for the peer to read; sending them in packets",
		 (size_t)operation->size);
	rdm->counts.registration_fallbacks++;
	return false;
}

/* Not with delivery-complete: an EOR may be sent while runt packets are still on their way. */
static uint64_t runt_for(const struct transfer *transfer)
{
	const struct peer *peer = transfer->peer;
	const uint64_t allowance =
		align_down(tunables.runt_size - MIN(tunables.runt_size, peer->runt_bytes), RUNT_ALIGNMENT);

	if ((transfer->operation.flags & (FI_SEND | FI_DELIVERY_COMPLETE)) != FI_SEND || !peer_shares(peer, RUNTS))
		return 0;
	return MIN(allowance, transfer->operation.size);
}

bool long_read_send(struct transfer *transfer)
{
	const struct buffer *buffer = &transfer->operation.buffer;
	struct fi_rma_iov sources[MAX_PIECES];
	enum packet_type type;
	struct header header;

	if (!buffer_is_open(buffer)) {
		transfer_fail(transfer, FI_SRD_ERR_MR_CLOSED);
		return true;
	}
	if (!transfer->position) {
		transfer->peer->runt_bytes -= transfer->runt_size;
		transfer->runt_size = runt_for(transfer);
		transfer->peer->runt_bytes += transfer->runt_size;
		transfer->awaits = transfer->runt_size < transfer->operation.size ? AWAITS_END_OF_READ : 0;
	}
	for (size_t i = 0; i < buffer->count; i++) {
		const struct piece *piece = &buffer->pieces[i];

		sources[i] = (struct fi_rma_iov){ (uintptr_t)piece->start, piece->length, piece->region->mr->rkey };
	}
	type = transfer->runt_size		   ? RUNTREAD_MSGRTM :
	       transfer->operation.flags & FI_SEND ? LONGREAD_MSGRTM :
						     LONGREAD_RTW;
	request_header(&header, transfer, type, type);
	header.runt_size = transfer->runt_size;
	header.source_count = buffer->count;
	header.sources = sources;
	return transfer->runt_size ? post_segments(transfer, &header, transfer->runt_size) :
				     post_packet(transfer->peer, transfer, &header);
}

bool end_of_read_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer = transfer_awaiting(peer, header->send_id, AWAITS_END_OF_READ);

	if (transfer) {
		transfer->awaits = 0;
		transfer_put(transfer);
	}
	return true;
}

bool read_nack_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer = transfer_awaiting(peer, header->send_id, AWAITS_END_OF_READ);
	const bool is_in_time = !transfer || !transfer->step;

	if (transfer && is_in_time) {
		log_info(FI_LOG_EP_DATA, "the peer cannot read %zu bytes; going on with long CTS",
			 (size_t)transfer->operation.size);
		transfer->cannot_read = true;
		transfer->awaits = transfer->operation.flags & FI_DELIVERY_COMPLETE ? AWAITS_RECEIPT : 0;
		transfer_schedule(transfer, long_cts_send);
	}
	if (transfer)
		transfer_put(transfer);
	return is_in_time;
}

/* A message keeps its transfer for the answer. A write's answer is a new request, so that transfer just ends. */
static void nack_when_runt_is_in(struct transfer *transfer)
{
	const bool is_message = transfer->operation.flags & FI_RECV;

	if (!transfer->cannot_read || transfer->cause || transfer->awaits & (AWAITS_SEGMENTS | AWAITS_FALLBACK))
		return;
	transfer->awaits = is_message ? AWAITS_FALLBACK : 0;
	transfer->farewell = 0;
	if (!is_message)
		transfer->operation.flags &= ~FI_REMOTE_CQ_DATA;
	tell(transfer->peer, transfer,
	     &(struct header){ .type = READ_NACK, .send_id = transfer->peer_id, .recv_id = pool_id(transfer) });
}

void long_read_fetch(struct transfer *transfer)
{
	struct peer *peer = transfer->peer;

	transfer->position = transfer->runt_size;
	transfer->awaits &= ~AWAITS_BUFFER;
	if (transfer->operation.buffer.length <= transfer->position)
		return;
	if (peer->rdm->features & READS && rdma_prepare(transfer, NIC_READ)) {
		transfer_schedule(transfer, rdma_read);
	} else if (!buffer_is_open(&transfer->operation.buffer)) {
		transfer_fail(transfer, FI_SRD_ERR_MR_CLOSED);
	} else if (peer->has_greeted && !(peer->features & NACKS)) {
		transfer_fail(transfer, FI_SRD_ERR_NO_REGISTRATION);
	} else {
		log_info(FI_LOG_EP_DATA, "cannot read %zu bytes into their buffer; sending READ_NACK",
			 (size_t)transfer->operation.size);
		transfer->cannot_read = true;
		nack_when_runt_is_in(transfer);
	}
}

static struct transfer *accept_message(struct peer *peer, const struct header *header)
{
	struct transfer *transfer = message_start(peer, header, header->size);
	const bool has_rest = header->runt_size < header->size;

	if (!transfer)
		return NULL;
	transfer_name_peer_side(transfer, header->send_id);
	transfer_take_sources(transfer, header);
	transfer->runt_size = transfer->missing = header->runt_size;
	transfer->awaits = (header->runt_size ? AWAITS_SEGMENTS : 0) | (has_rest ? AWAITS_BUFFER : 0);
	transfer->farewell = has_rest ? EOR : 0;
	message_continue(transfer, has_rest ? long_read_fetch : NULL);
	return transfer;
}

bool long_read_arrived(struct peer *peer, const struct header *header)
{
	const bool is_runt = header->type >= RUNTREAD_MSGRTM;
	struct transfer *transfer = map_get(&peer->unfinished, header->msg_id);
	bool belongs = true;

	if (pieces_length(header->sources, header->source_count) != header->size || !header->size ||
	    (is_runt ? header->runt_size > header->size || !segment_is_sound(header, header->runt_size) :
		       transfer != NULL))
		return false;
	transfer = transfer_hold(transfer) ?: accept_message(peer, header);
	if (!transfer)
		return true;
	if (is_runt) {
		belongs = message_take_segment(transfer, header);
		if (belongs)
			nack_when_runt_is_in(transfer);
	}
	transfer_put(transfer);
	return belongs;
}

bool long_read_fallback_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer = map_get(&peer->unfinished, header->msg_id);

	if (!transfer || !(transfer->awaits & AWAITS_FALLBACK)) {
		peer->rdm->counts.stale_packets++;
		return true;
	}
	if (header->size != transfer->operation.size || header->payload_size >= header->size - transfer->runt_size)
		return false;
	transfer->cannot_read = false;
	long_cts_accept(transfer_hold(transfer), header);
	long_cts_grant(transfer);
	transfer_put(transfer);
	return true;
}
