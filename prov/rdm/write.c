/*
 * fi_write(). The card does it if both sides' cards can. Otherwise it is emulated by the protocols for messages, with
 * the target's memory named in the request: eager, long read if the target's card can read, or long CTS.
 */
#include "rdm/rdm.h"

/* CQ data rides on one work request, and both queues must agree on whether that takes a receive. */
static bool card_can_write(struct transfer *transfer)
{
	const struct operation *operation = &transfer->operation;
	const struct peer *peer = transfer->peer;

	if (!operation->size || !peer_shares(peer, WRITES) || !card_knows_far_pieces(transfer))
		return false;
	if (operation->flags & FI_REMOTE_CQ_DATA &&
	    (operation->buffer.count > 1 || transfer->far_count > 1 ||
	     operation->size > peer->rdm->endpoint.domain->nic.card->max_rdma_size ||
	     (peer->features ^ peer->rdm->features) & WRITES_WITHOUT_RECEIVE))
		return false;
	return rdma_prepare(transfer, NIC_WRITE);
}

static bool choose_protocol(struct transfer *transfer)
{
	if (transfer->peer->rdm->features & READS && !peer_is_known(transfer->peer))
		return false;
	if (card_can_write(transfer))
		transfer->step = rdma_write;
	else if (long_read_suits(transfer, tunables.inter_min_read_write_size))
		transfer->step = long_read_send;
	else
		transfer->step = send_by_packets;
	return transfer->step(transfer);
}

HOT APART int write_start(struct peer *peer, const struct request *request)
{
	struct transfer *transfer = transfer_for(peer, request);

	if (!transfer)
		return -FI_ENOMEM;
	if (request->length || request->flags & FI_REMOTE_CQ_DATA)
		transfer_schedule(transfer, choose_protocol);
	transfer_put(transfer);
	return 0;
}

/* The target's side, held. It has failed already if the keys are wrong. */
static struct transfer *accept_write(struct peer *peer, const struct header *header, uint64_t size, bool has_send_id)
{
	struct transfer *transfer =
		transfer_new(peer, FI_RMA | FI_REMOTE_WRITE | (header->flags & HAS_CQ_DATA ? FI_REMOTE_CQ_DATA : 0));

	if (!transfer) {
		endpoint_complain(&peer->rdm->endpoint, FI_SRD_ERR_NO_MEMORY);
		return NULL;
	}
	transfer->operation.size = size;
	transfer->operation.data = header->cq_data;
	if (has_send_id)
		transfer_name_peer_side(transfer, header->send_id);
	if (!target_buffer(peer, header, FI_REMOTE_WRITE, &transfer->operation.buffer))
		transfer_fail(transfer, FI_SRD_ERR_BAD_KEY);
	return transfer;
}

static bool targets_add_up(const struct header *header, uint64_t size)
{
	return pieces_length(header->targets, header->target_count) == size;
}

bool eager_write_arrived(struct peer *peer, const struct header *header)
{
	const bool wants_receipt = is_delivery_complete(header->type);
	struct transfer *transfer;

	if (!targets_add_up(header, header->payload_size))
		return false;
	transfer = accept_write(peer, header, header->payload_size, wants_receipt);
	if (transfer) {
		transfer->farewell = wants_receipt ? RECEIPT : 0;
		transfer_place(transfer, 0, header->payload, header->payload_size);
		transfer_put(transfer);
	}
	return true;
}

bool long_cts_write_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer;

	if (!targets_add_up(header, header->size) || header->payload_size >= header->size)
		return false;
	transfer = accept_write(peer, header, header->size, true);
	if (transfer) {
		long_cts_accept(transfer, header);
		long_cts_grant(transfer);
		transfer_put(transfer);
	}
	return true;
}

bool long_read_write_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer;

	if (!targets_add_up(header, header->size) ||
	    pieces_length(header->sources, header->source_count) != header->size)
		return false;
	transfer = accept_write(peer, header, header->size, true);
	if (transfer) {
		transfer->farewell = EOR;
		transfer_take_sources(transfer, header);
		long_read_fetch(transfer);
		transfer_put(transfer);
	}
	return true;
}
