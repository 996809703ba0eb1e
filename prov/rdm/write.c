/*
 * fi_write(). The card does it if both sides' cards can. Otherwise it is emulated by the protocols for messages, with
 * the target's memory named in the request: eager, long read if the target's card can read, or long CTS.
 */
#include "rdm/protocols.h"

/* CQ data needs a single WR, and both QPs must agree on whether that WR takes a receive. */
static bool card_can_write(struct srd_rdm_op *op)
{
	const struct srd_op *base = &op->base;
	const struct srd_peer *peer = op->peer;

	if (!base->size || !srd_peer_supports(peer, SRD_FEATURE_RDMA_WRITE) || !srd_rdma_has_rkeys(op))
		return false;
	if (base->flags & FI_REMOTE_CQ_DATA &&
	    (base->buffer.count > 1 || op->rma_iov_count > 1 ||
	     base->size > peer->rdm->ep.domain->nic.card->max_rdma_size ||
	     (peer->features ^ peer->rdm->features) & SRD_FEATURE_UNSOLICITED_WRITE_RECV))
		return false;
	return srd_rdma_prepare(op, SRD_OPCODE_RDMA_WRITE);
}

static bool choose_protocol(struct srd_rdm_op *op)
{
	if (op->peer->rdm->features & SRD_FEATURE_RDMA_READ && !srd_handshake_require(op->peer))
		return false;
	if (unlikely(op->peer->rdm->ep.options.writes_in_order) && op->base.size &&
	    !(srd_in_order_iovs_suit(op) && card_can_write(op))) {
		srd_rdm_op_fail(op, FI_SRD_ERR_NOT_IN_ORDER);
		return true;
	}
	if (card_can_write(op))
		op->step = srd_rdma_write;
	else if (srd_one_copy_replaces_rdma(op))
		op->step = srd_one_copy_suits(op, srd_tunables.inter_min_read_write_size) ? srd_one_copy_send :
											    srd_send_by_packets;
	else if (srd_long_read_suits(op, srd_tunables.inter_min_read_write_size))
		op->step = srd_long_read_send;
	else
		op->step = srd_send_by_packets;
	return op->step(op);
}

HOT NOINLINE int srd_rma_write_start(struct srd_peer *peer, const struct srd_request *request)
{
	struct srd_rdm_op *op = srd_rdm_op_for_request(peer, request);

	if (!op)
		return -FI_ENOMEM;
	if (request->length || request->flags & FI_REMOTE_CQ_DATA)
		srd_rdm_op_schedule(op, choose_protocol);
	srd_rdm_op_put(op);
	return 0;
}

/* Creates the target's operation, with a reference for the caller. If a key is wrong, it has failed already. */
static struct srd_rdm_op *accept_write(struct srd_peer *peer, const struct srd_header *header, uint64_t size,
				       bool has_send_id)
{
	struct srd_rdm_op *op = srd_rdm_op_alloc(
		peer, FI_RMA | FI_REMOTE_WRITE | (header->flags & SRD_HAS_CQ_DATA ? FI_REMOTE_CQ_DATA : 0));

	if (!op) {
		srd_ep_report_error(&peer->rdm->ep, FI_SRD_ERR_NO_MEMORY);
		return NULL;
	}
	op->base.size = size;
	op->base.data = header->cq_data;
	if (has_send_id)
		srd_rdm_op_set_remote_id(op, header->send_id);
	if (!srd_target_buffer(peer, header, FI_REMOTE_WRITE, &op->base.buffer))
		srd_rdm_op_fail(op, FI_SRD_ERR_BAD_KEY);
	return op;
}

static bool targets_add_up(const struct srd_header *header, uint64_t size)
{
	return srd_rma_iov_length(header->targets, header->target_count) == size;
}

bool srd_eager_write_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	const bool wants_receipt = srd_pkt_is_delivery_complete(header->type);
	struct srd_rdm_op *op;

	if (!targets_add_up(header, header->payload_size))
		return false;
	op = accept_write(peer, header, header->payload_size, wants_receipt);
	if (op) {
		op->final_ack = wants_receipt ? RECEIPT : 0;
		srd_rdm_op_copy_in(op, 0, header->payload, header->payload_size);
		srd_rdm_op_put(op);
	}
	return true;
}

bool srd_long_cts_write_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op;

	if (!targets_add_up(header, header->size) || header->payload_size >= header->size)
		return false;
	op = accept_write(peer, header, header->size, true);
	if (op) {
		srd_long_cts_accept(op, header);
		srd_long_cts_grant(op);
		srd_rdm_op_put(op);
	}
	return true;
}

bool srd_long_read_write_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op;

	if (!targets_add_up(header, header->size) ||
	    srd_rma_iov_length(header->sources, header->source_count) != header->size)
		return false;
	op = accept_write(peer, header, header->size, true);
	if (op) {
		op->final_ack = EOR;
		srd_rdm_op_take_sources(op, header);
		srd_long_read_fetch(op);
		srd_rdm_op_put(op);
	}
	return true;
}
