/* Moving a transfer's data by the card's RDMA, between its buffer and its far pieces. */
#include "rdm/rdm.h"

bool card_may_touch(const struct transfer *transfer)
{
	return transfer->peer->rdm->endpoint.options.p2p != FI_HMEM_P2P_DISABLED ||
	       !buffer_is_on_accelerator(&transfer->operation.buffer);
}

bool card_knows_far_pieces(const struct transfer *transfer)
{
	for (size_t i = 0; i < transfer->far_count; i++)
		if (transfer->far[i].len && !is_card_key(transfer->far[i].key))
			return false;
	return true;
}

bool rdma_prepare(struct transfer *transfer, enum nic_op op)
{
	struct buffer *buffer = &transfer->operation.buffer;
	struct rdm *rdm = transfer->peer->rdm;

	if (buffer->length <= rdm->mtu ||
	    (card_may_touch(transfer) &&
	     buffer_register(buffer, rdm->endpoint.domain, op == NIC_READ ? IBV_ACCESS_LOCAL_WRITE : 0)))
		return true;
	rdm->counts.registration_fallbacks++;
	return false;
}

static struct fi_rma_iov far_piece_at(const struct transfer *transfer, uint64_t offset)
{
	const struct fi_rma_iov *piece = transfer->far;

	for (; offset >= piece->len; piece++)
		offset -= piece->len;
	return (struct fi_rma_iov){ piece->addr + offset, piece->len - offset, piece->key };
}

/* A truncated receive has a buffer that is shorter than the far pieces, and the rest is never fetched. */
static bool move(struct transfer *transfer, enum nic_op op, size_t max_length)
{
	const struct buffer *buffer = &transfer->operation.buffer;

	max_length = MIN(max_length, transfer->peer->rdm->endpoint.domain->nic.card->max_rdma_size);
	while (transfer->position < buffer->length && !transfer->cause) {
		const struct fi_rma_iov far = far_piece_at(transfer, transfer->position);
		const size_t near_length = buffer_piece_at(buffer, transfer->position).length;

		if (!is_card_key(far.key))
			transfer_fail(transfer, NIC_BAD_REMOTE_KEY);
		else if (!post_rdma(transfer, op, &far, MIN(MIN(near_length, far.len), max_length)))
			return false;
	}
	return true;
}

bool rdma_read(struct transfer *transfer)
{
	return move(transfer, NIC_READ, tunables.inter_read_segment_size ?: SIZE_MAX);
}

bool rdma_write(struct transfer *transfer)
{
	return move(transfer, NIC_WRITE, SIZE_MAX);
}
