/*
 * Eager: a message, or an emulated write, that fits into one packet.
 *
 *     EAGER_*RTM or EAGER_RTW, with the data  -->
 *                                             <--  RECEIPT, once it is in place; only for the DC_ types
 */
#include "rdm/protocols.h"

static void eager_header(struct srd_header *header, struct srd_rdm_op *op)
{
	const bool is_message = op->base.flags & FI_SEND;

	srd_req_header(header, op, is_message ? EAGER_MSGRTM : EAGER_RTW, is_message ? DC_EAGER_MSGRTM : DC_EAGER_RTW);
}

bool srd_eager_fits(struct srd_rdm_op *op)
{
	const size_t mtu = op->peer->rdm->mtu, size = op->base.size;
	struct srd_header header;

	if (size > mtu || size + SRD_MAX_REQUEST_HEADER_SIZE <= mtu)
		return size <= mtu;
	eager_header(&header, op);
	return srd_header_size(&header) + size <= mtu;
}

bool srd_eager_send(struct srd_rdm_op *op)
{
	struct srd_header header;

	eager_header(&header, op);
	return srd_rdm_post_data(op, &header, op->base.size);
}

HOT bool srd_eager_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op;

	if (srd_message_deliver_at_once(peer, header))
		return true;
	op = srd_message_start(peer, header, header->payload_size);
	if (op) {
		srd_rdm_op_copy_in(op, 0, header->payload, header->payload_size);
		srd_rdm_op_put(op);
	}
	return true;
}
