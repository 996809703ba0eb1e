/*
 * FI_OPT_EFA_*_IN_ORDER_ALIGNED_128_BYTES: whoever sees a byte of an aligned block arrive may read the bytes before it.
 *
 * A write goes by the card, with each block in one work request, or it fails. A message may come in any pieces, from a
 * sender that knows nothing of the option, so it is collected in a bounce buffer, and then copied front to back.
 */
#include "nic/efa/query.h"
#include "rdm/protocols.h"

struct srd_bounce {
	struct srd_buffer destination;
	char bytes[];
};

static bool splits_block(const struct srd_rdm_op *op, uint64_t offset)
{
	return (srd_rdm_op_rma_iov_at(op, offset - 1).addr + 1) % SRD_ORDERED_BLOCK_SIZE ||
	       srd_rdm_op_rma_iov_at(op, offset).addr % SRD_ORDERED_BLOCK_SIZE;
}

bool srd_in_order_iovs_suit(const struct srd_rdm_op *op)
{
	for (uint64_t offset = 0; offset < op->base.size;) {
		if (offset && splits_block(op, offset))
			return false;
		offset +=
			MIN(srd_buffer_iov_at(&op->base.buffer, offset).length, srd_rdm_op_rma_iov_at(op, offset).len);
	}
	return true;
}

size_t srd_in_order_max_length(uint64_t address, size_t max_length)
{
	return max_length - (address + max_length) % SRD_ORDERED_BLOCK_SIZE;
}

COLD void srd_in_order_start_receive(struct srd_rdm_op *op)
{
	struct srd_buffer *buffer = &op->base.buffer;
	const size_t length = MIN(buffer->length, op->base.size);

	op->bounce = malloc(sizeof(*op->bounce) + length);
	if (!op->bounce) {
		srd_rdm_op_fail(op, FI_SRD_ERR_NO_MEMORY);
		return;
	}
	op->bounce->destination = *buffer;
	srd_buffer_init(buffer);
	srd_buffer_add(buffer, op->bounce->bytes, length, NULL);
}

/* memcpy() may store in any order. */
static void copy_in_order(char *to, const char *from, size_t length)
{
	for (const char *end = from + length; from < end;) {
		uint64_t word;

		if ((uintptr_t)to % sizeof(word) || (size_t)(end - from) < sizeof(word)) {
			__atomic_store_n(to++, *from++, __ATOMIC_RELEASE);
			continue;
		}
		memcpy(&word, from, sizeof(word));
		__atomic_store_n((uint64_t *)to, word, __ATOMIC_RELEASE);
		to += sizeof(word);
		from += sizeof(word);
	}
}

COLD void srd_in_order_finish_receive(struct srd_rdm_op *op)
{
	struct srd_buffer *buffer = &op->base.buffer;
	const size_t length = buffer->length;

	srd_buffer_release(buffer);
	*buffer = op->bounce->destination;
	if (!srd_buffer_is_open(buffer))
		op->prov_errno = op->prov_errno ?: FI_SRD_ERR_MR_CLOSED;
	if (srd_buffer_is_hmem(buffer))
		op->prov_errno = op->prov_errno ?: FI_SRD_ERR_NOT_IN_ORDER;
	for (size_t offset = 0, size; offset < length && !op->prov_errno; offset += size) {
		const struct srd_iov iov = srd_buffer_iov_at(buffer, offset);

		size = MIN(iov.length, length - offset);
		copy_in_order(iov.start, op->bounce->bytes + offset, size);
	}
	free(op->bounce);
}
