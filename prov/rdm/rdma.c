/* Moving an operation's data by RDMA read or write, between its buffer and its RMA iovs. */
#include "rdm/protocols.h"

bool srd_rdma_is_permitted(const struct srd_rdm_op *op)
{
	return op->peer->rdm->ep.options.p2p != FI_HMEM_P2P_DISABLED || !srd_buffer_is_hmem(&op->base.buffer);
}

bool srd_rdma_has_rkeys(const struct srd_rdm_op *op)
{
	for (size_t i = 0; i < op->rma_iov_count; i++)
		if (op->rma_iov[i].len && !srd_key_is_rkey(op->rma_iov[i].key))
			return false;
	return !op->peer->lacks_p2p;
}

bool srd_rdma_prepare(struct srd_rdm_op *op, enum srd_opcode opcode)
{
	struct srd_buffer *buffer = &op->base.buffer;
	struct srd_rdm_ep *rdm = op->peer->rdm;

	if (buffer->length <= rdm->mtu ||
	    (srd_rdma_is_permitted(op) &&
	     srd_buffer_register(buffer, &rdm->ep.domain->mr_table,
				 opcode == SRD_OPCODE_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0)))
		return true;
	rdm->counts.registration_fallbacks++;
	return false;
}

struct fi_rma_iov srd_rdm_op_rma_iov_at(const struct srd_rdm_op *op, uint64_t offset)
{
	const struct fi_rma_iov *entry = op->rma_iov;

	for (; offset >= entry->len; entry++)
		offset -= entry->len;
	return (struct fi_rma_iov){ entry->addr + offset, entry->len - offset, entry->key };
}

/* The buffer of a truncated receive is shorter than the RMA iovs, and the rest is never read. */
static bool move(struct srd_rdm_op *op, enum srd_opcode opcode, size_t max_length)
{
	const struct srd_buffer *buffer = &op->base.buffer;
	const bool keeps_blocks = opcode == SRD_OPCODE_RDMA_WRITE && op->peer->rdm->ep.options.writes_in_order;

	max_length = MIN(max_length, op->peer->rdm->ep.domain->nic.card->max_rdma_size);
	while (op->position < buffer->length && !op->prov_errno) {
		const struct fi_rma_iov rma_iov = srd_rdm_op_rma_iov_at(op, op->position);
		size_t length = MIN(srd_buffer_iov_at(buffer, op->position).length, rma_iov.len);

		if (unlikely(length > max_length))
			length = keeps_blocks ? srd_in_order_max_length(rma_iov.addr, max_length) : max_length;
		if (!srd_key_is_rkey(rma_iov.key))
			srd_rdm_op_fail(op, SRD_WC_BAD_RKEY);
		else if (!srd_rdm_post_rdma(op, opcode, &rma_iov, length))
			return false;
	}
	return true;
}

bool srd_rdma_read(struct srd_rdm_op *op)
{
	return move(op, SRD_OPCODE_RDMA_READ, srd_tunables.inter_read_segment_size ?: SIZE_MAX);
}

bool srd_rdma_write(struct srd_rdm_op *op)
{
	return move(op, SRD_OPCODE_RDMA_WRITE, SIZE_MAX);
}
