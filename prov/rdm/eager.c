/*
 * Eager: a message, or an emulated write, that fits into one packet.
 *
 *     EAGER_*RTM or EAGER_RTW, with the data  -->
 *                                             <--  RECEIPT, once it is in place; only for the DC_ types
 */
#include "rdm/rdm.h"

static void eager_header(struct header *header, struct transfer *transfer)
{
	const bool is_message = transfer->operation.flags & FI_SEND;

	request_header(header, transfer, is_message ? EAGER_MSGRTM : EAGER_RTW,
		       is_message ? DC_EAGER_MSGRTM : DC_EAGER_RTW);
}

bool eager_fits(struct transfer *transfer)
{
	const size_t mtu = transfer->peer->rdm->mtu, size = transfer->operation.size;
	struct header header;

	if (size > mtu || size + MAX_REQUEST_HEADER_SIZE <= mtu)
		return size <= mtu;
	eager_header(&header, transfer);
	return header_size(&header) + size <= mtu;
}

bool eager_send(struct transfer *transfer)
{
	struct header header;

	eager_header(&header, transfer);
	return post_data(transfer, &header, transfer->operation.size);
}

HOT bool eager_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer;

	if (message_deliver_at_once(peer, header))
		return true;
	transfer = message_start(peer, header, header->payload_size);
	if (transfer) {
		transfer_place(transfer, 0, header->payload, header->payload_size);
		transfer_put(transfer);
	}
	return true;
}
