/*
 * Medium: a message in several packets that are sent at once, without waiting for its receive.
 *
 *     MEDIUM_*RTM, with a segment and its offset  -->
 *     MEDIUM_*RTM ...                             -->
 *                                                 <--  RECEIPT, once all is in place; only for the DC_ types
 *
 * All have the same msg_id, and whichever arrives first stands for the message.
 */
#include "rdm/protocols.h"

bool srd_medium_send(struct srd_rdm_op *op)
{
	struct srd_header header;

	srd_req_header(&header, op, MEDIUM_MSGRTM, DC_MEDIUM_MSGRTM);
	return srd_rdm_post_segments(op, &header, op->base.size);
}

bool srd_medium_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op;
	bool belongs;

	if (!srd_segment_is_valid(header, header->size))
		return false;
	op = srd_rdm_op_hold(srd_map_get(&peer->unfinished, header->msg_id));
	if (!op) {
		op = srd_message_start(peer, header, header->size);
		if (!op)
			return true;
		op->missing = header->size;
		op->awaits = SRD_AWAITS_SEGMENTS;
		srd_message_continue(op, NULL);
	}
	belongs = srd_message_take_segment(op, header);
	srd_rdm_op_put(op);
	return belongs;
}
