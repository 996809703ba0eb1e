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
#include "rdm/rdm.h"

#define DATA_HEADER_SIZE 32

bool long_cts_send(struct transfer *transfer)
{
	const bool is_message = transfer->operation.flags & FI_SEND;
	struct header header;

	request_header(&header, transfer, is_message ? LONGCTS_MSGRTM : LONGCTS_RTW,
		       is_message ? DC_LONGCTS_MSGRTM : DC_LONGCTS_RTW);
	header.credits = tunables.tx_min_credits;
	transfer->awaits |= AWAITS_CTS;
	if (is_message && transfer->cannot_read) {
		header.flags |= ANSWERS_NACK;
		return post_packet(transfer->peer, transfer, &header);
	}
	/* A request must leave something to ask for. */
	return post_data(transfer, &header, segment_size(transfer, &header, transfer->operation.size - 1));
}

bool long_cts_send_data(struct transfer *transfer)
{
	struct header header = { .type = CTSDATA, .recv_id = transfer->peer_id };

	header_sign(transfer->peer, &header);
	while (transfer->window && !transfer->cause) {
		header.offset = transfer->position;
		header.size = segment_size(transfer, &header, transfer->window);
		if (!post_data(transfer, &header, header.size))
			return false;
		transfer->window -= header.size;
	}
	if (transfer_left(transfer) && !transfer->cause)
		transfer->awaits |= AWAITS_CTS;
	return true;
}

bool cts_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer;

	if (!header->window)
		return false;
	transfer = transfer_awaiting(peer, header->send_id, AWAITS_CTS);
	if (transfer) {
		transfer->awaits &= ~AWAITS_CTS;
		transfer->window = MIN(header->window, transfer_left(transfer));
		transfer_name_peer_side(transfer, header->recv_id);
		transfer_schedule(transfer, long_cts_send_data);
		transfer_put(transfer);
	}
	return true;
}

/* Two packets at least, since the first answer to a read is a whole one whatever the window; and 32 bits at most. */
void long_cts_open_window(struct transfer *transfer)
{
	const uint64_t per_packet = transfer->peer->rdm->mtu - DATA_HEADER_SIZE;
	const uint64_t credits = MIN(MAX(tunables.tx_min_credits, 2), INT32_MAX / per_packet);

	transfer->window = MIN(transfer->missing, credits * per_packet);
	transfer->window_start = transfer->operation.size - transfer->missing;
	transfer->window_end = transfer->window_start + transfer->window;
}

void long_cts_grant(struct transfer *transfer)
{
	long_cts_open_window(transfer);
	tell(transfer->peer, transfer,
	     &(struct header){ .type = CTS,
			       .flags = transfer->operation.flags & FI_READ ? CTS_OF_A_READ : 0,
			       .send_id = transfer->peer_id,
			       .recv_id = pool_id(transfer),
			       .window = transfer->window });
}

bool long_cts_take(struct transfer *transfer, const struct header *header)
{
	if (header->size != header->payload_size || header->size > transfer->window ||
	    header->offset < transfer->window_start || !segment_is_sound(header, transfer->window_end))
		return false;
	transfer->window -= header->size;
	transfer->missing -= header->size;
	if (!transfer->missing)
		transfer->awaits &= ~AWAITS_DATA;
	transfer_place(transfer, header->offset, header->payload, header->size);
	if (transfer->missing && !transfer->window)
		long_cts_grant(transfer);
	return true;
}

bool cts_data_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer = transfer_awaiting(peer, header->recv_id, AWAITS_DATA);
	const bool fits = !transfer || long_cts_take(transfer, header);

	if (transfer)
		transfer_put(transfer);
	return fits;
}

void long_cts_accept(struct transfer *transfer, const struct header *header)
{
	transfer_name_peer_side(transfer, header->send_id);
	transfer->farewell = is_delivery_complete(header->type) ? RECEIPT : 0;
	transfer->missing = transfer->operation.size - transfer->runt_size - header->payload_size;
	transfer->awaits = transfer->cause ? 0 : AWAITS_DATA;
	transfer_place(transfer, transfer->runt_size, header->payload, header->payload_size);
}

bool long_cts_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer;

	if (header->flags & ANSWERS_NACK)
		return long_read_fallback_arrived(peer, header);
	if (header->payload_size >= header->size || map_get(&peer->unfinished, header->msg_id))
		return false;
	transfer = message_start(peer, header, header->size);
	if (transfer) {
		long_cts_accept(transfer, header);
		message_continue(transfer, long_cts_grant);
		transfer_put(transfer);
	}
	return true;
}
