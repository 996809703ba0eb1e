/*
 * Medium: a message in several packets that are sent at once, without waiting for its receive.
 *
 *     MEDIUM_*RTM, with a segment and its offset  -->
 *     MEDIUM_*RTM ...                             -->
 *                                                 <--  RECEIPT, once all is in place; only for the DC_ types
 *
 * All have the same msg_id, and whichever arrives first stands for the message.
 */
#include "rdm/rdm.h"

bool medium_send(struct transfer *transfer)
{
	struct header header;

	request_header(&header, transfer, MEDIUM_MSGRTM, DC_MEDIUM_MSGRTM);
	return post_segments(transfer, &header, transfer->operation.size);
}

bool medium_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer;
	bool belongs;

	if (!segment_is_sound(header, header->size))
		return false;
	transfer = transfer_hold(map_get(&peer->unfinished, header->msg_id));
	if (!transfer) {
		transfer = message_start(peer, header, header->size);
		if (!transfer)
			return true;
		transfer->missing = header->size;
		transfer->awaits = AWAITS_SEGMENTS;
		message_continue(transfer, NULL);
	}
	belongs = message_take_segment(transfer, header);
	transfer_put(transfer);
	return belongs;
}
