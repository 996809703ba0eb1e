/*
 * fi_read(). The card does it if both sides' cards can. Otherwise the target sends the data:
 *
 *     SHORT_RTR or LONGCTS_RTR, with a window  -->
 *                                              <--  READRSP, with the first data; it may be overtaken
 *                                              <--  CTSDATA ..., and so on as in long CTS
 */
#include "rdm/rdm.h"

#define RESPONSE_HEADER_SIZE 24

static bool ask_for_data(struct transfer *transfer)
{
	const bool is_short = transfer->operation.size < transfer->peer->rdm->mtu - RESPONSE_HEADER_SIZE;
	const enum packet_type type = is_short ? SHORT_RTR : LONGCTS_RTR;
	struct header header;

	request_header(&header, transfer, type, type);
	transfer->missing = transfer->operation.size;
	transfer->awaits = AWAITS_DATA;
	header.recv_id = pool_id(transfer);
	long_cts_open_window(transfer);
	header.window = transfer->window;
	return post_packet(transfer->peer, transfer, &header);
}

static bool choose_protocol(struct transfer *transfer)
{
	if (transfer->peer->rdm->features & READS && !peer_is_known(transfer->peer))
		return false;
	transfer->step = peer_shares(transfer->peer, READS) && card_knows_far_pieces(transfer) &&
					 rdma_prepare(transfer, NIC_READ) ?
				 rdma_read :
				 ask_for_data;
	return transfer->step(transfer);
}

HOT APART int read_start(struct peer *peer, const struct request *request)
{
	struct transfer *transfer = transfer_for(peer, request);

	if (!transfer)
		return -FI_ENOMEM;
	if (request->length)
		transfer_schedule(transfer, choose_protocol);
	transfer_put(transfer);
	return 0;
}

bool read_response_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer = transfer_awaiting(peer, header->recv_id, AWAITS_DATA);
	bool fits;

	if (!transfer)
		return true;
	fits = transfer->operation.flags & FI_READ && !transfer->has_peer_id;
	if (fits) {
		transfer_name_peer_side(transfer, header->send_id);
		fits = long_cts_take(transfer, header);
		transfer->has_peer_id = fits;
	}
	transfer_put(transfer);
	return fits;
}

static bool respond(struct transfer *transfer)
{
	struct header header = { .type = READRSP, .recv_id = transfer->peer_id, .send_id = pool_id(transfer) };

	header_sign(transfer->peer, &header);
	header.size = segment_size(transfer, &header, transfer->operation.size);
	if (!post_data(transfer, &header, header.size))
		return false;
	transfer->window -= MIN(transfer->window, header.size);
	transfer->step = long_cts_send_data;
	return long_cts_send_data(transfer);
}

bool read_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer;

	if (pieces_length(header->targets, header->target_count) != header->size)
		return false;
	transfer = transfer_new(peer, FI_RMA | FI_REMOTE_READ);
	if (!transfer) {
		failure_refuse(peer, header->recv_id, FI_SRD_ERR_NO_MEMORY);
		return true;
	}
	transfer_name_peer_side(transfer, header->recv_id);
	transfer->operation.size = header->size;
	transfer->window = MIN(header->window, header->size);
	if (target_buffer(peer, header, FI_REMOTE_READ, &transfer->operation.buffer))
		transfer_schedule(transfer, respond);
	else
		transfer_fail(transfer, FI_SRD_ERR_BAD_KEY);
	transfer_put(transfer);
	return true;
}
