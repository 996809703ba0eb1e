/*
 * Long CTS: the receiver asks for the data, a window at a time, once it has a place for it.
 *
 *     LONGCTS_*RTM or LONGCTS_RTW, with the first data  -->
 *                                                       <--  CTS, with a window
 *     CTSDATA ... until the window is used up           -->
 *                                                       <--  CTS ...
 *                                                       <--  RECEIPT, once all is in place; only for the DC_ types
 *
 * A CTS replaces the window, so the next is sent only when all of the last has come. A long emulated read, and a long
 * read that meets READ_NACK, end in the same exchange.
 */
#include "rdm/protocols.h"

#define DATA_HEADER_SIZE 32

bool srd_long_cts_send(struct srd_rdm_op *op)
{
	const bool is_message = op->base.flags & FI_SEND;
	struct srd_header header;

	srd_req_header(&header, op, is_message ? LONGCTS_MSGRTM : LONGCTS_RTW,
		       is_message ? DC_LONGCTS_MSGRTM : DC_LONGCTS_RTW);
	header.credits = srd_tunables.tx_min_credits;
	op->awaits |= SRD_AWAITS_CTS;
	if (is_message && op->cannot_read) {
		header.flags |= SRD_ANSWERS_NACK;
		return srd_rdm_post_pkt(op->peer, op, &header);
	}
	/* The request must hold back at least a byte, for the receiver to send a CTS for. */
	return srd_rdm_post_data(op, &header, srd_segment_size(op, &header, op->base.size - 1));
}

bool srd_long_cts_send_data(struct srd_rdm_op *op)
{
	struct srd_header header = { .type = CTSDATA, .recv_id = op->remote_id };

	srd_header_set_source(op->peer, &header);
	while (op->window && !op->prov_errno) {
		header.offset = op->position;
		header.size = srd_segment_size(op, &header, op->window);
		if (!srd_rdm_post_data(op, &header, header.size))
			return false;
		op->window -= header.size;
	}
	if (srd_rdm_op_left(op) && !op->prov_errno)
		op->awaits |= SRD_AWAITS_CTS;
	return true;
}

bool srd_cts_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op;

	if (!header->window)
		return false;
	op = srd_rdm_op_awaiting(peer, header->send_id, SRD_AWAITS_CTS);
	if (op) {
		op->awaits &= ~SRD_AWAITS_CTS;
		op->window = MIN(header->window, srd_rdm_op_left(op));
		srd_rdm_op_set_remote_id(op, header->recv_id);
		srd_rdm_op_schedule(op, srd_long_cts_send_data);
		srd_rdm_op_put(op);
	}
	return true;
}

/* At least two packets, since a READRSP fills a whole packet whatever the window; and no more than 32 bits can hold. */
void srd_long_cts_open_window(struct srd_rdm_op *op)
{
	const uint64_t per_packet = op->peer->rdm->mtu - DATA_HEADER_SIZE;
	const uint64_t credits = MIN(MAX(srd_tunables.tx_min_credits, 2), INT32_MAX / per_packet);

	op->window = MIN(op->missing, credits * per_packet);
	op->window_start = op->base.size - op->missing;
	op->window_end = op->window_start + op->window;
}

void srd_long_cts_grant(struct srd_rdm_op *op)
{
	srd_long_cts_open_window(op);
	srd_control_post(op->peer, op,
			 &(struct srd_header){ .type = CTS,
					       .flags = op->base.flags & FI_READ ? SRD_CTS_OF_A_READ : 0,
					       .send_id = op->remote_id,
					       .recv_id = srd_rdm_op_id(op),
					       .window = op->window });
}

bool srd_long_cts_take(struct srd_rdm_op *op, const struct srd_header *header)
{
	if (header->size != header->payload_size || header->size > op->window || header->offset < op->window_start ||
	    !srd_segment_is_valid(header, op->window_end))
		return false;
	op->window -= header->size;
	op->missing -= header->size;
	if (!op->missing)
		op->awaits &= ~SRD_AWAITS_DATA;
	srd_rdm_op_copy_in(op, header->offset, header->payload, header->size);
	if (op->missing && !op->window)
		srd_long_cts_grant(op);
	return true;
}

bool srd_cts_data_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op = srd_rdm_op_awaiting(peer, header->recv_id, SRD_AWAITS_DATA);
	const bool fits = !op || srd_long_cts_take(op, header);

	if (op)
		srd_rdm_op_put(op);
	return fits;
}

void srd_long_cts_accept(struct srd_rdm_op *op, const struct srd_header *header)
{
	srd_rdm_op_set_remote_id(op, header->send_id);
	op->final_ack = srd_pkt_is_delivery_complete(header->type) ? RECEIPT : 0;
	op->missing = op->base.size - op->runt_size - header->payload_size;
	op->awaits = op->prov_errno ? 0 : SRD_AWAITS_DATA;
	srd_rdm_op_copy_in(op, op->runt_size, header->payload, header->payload_size);
}

bool srd_long_cts_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op;

	if (header->flags & SRD_ANSWERS_NACK)
		return srd_long_read_fallback_arrived(peer, header);
	if (header->payload_size >= header->size || srd_map_get(&peer->unfinished, header->msg_id))
		return false;
	op = srd_message_start(peer, header, header->size);
	if (op) {
		srd_long_cts_accept(op, header);
		srd_message_continue(op, srd_long_cts_grant);
		srd_rdm_op_put(op);
	}
	return true;
}
