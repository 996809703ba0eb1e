/* The application's memory, as the target of a peer's emulated request. */
#include "rdm/protocols.h"

uint64_t srd_rma_iov_length(const void *rma_iov, size_t count)
{
	uint64_t length = 0;

	for (size_t i = 0; i < count; i++)
		if (__builtin_add_overflow(length, srd_rma_iov_at(rma_iov, i).len, &length))
			return UINT64_MAX;
	return length;
}

bool srd_target_buffer(struct srd_peer *peer, const struct srd_header *header, uint64_t access,
		       struct srd_buffer *buffer)
{
	struct srd_ep *ep = &peer->rdm->ep;

	srd_buffer_init(buffer);
	for (size_t i = 0; i < header->target_count; i++) {
		const struct fi_rma_iov rma_iov = srd_rma_iov_at(header->targets, i);
		struct srd_mr *mr =
			srd_mr_table_verify(&ep->domain->mr_table, rma_iov.key, rma_iov.addr, rma_iov.len, access);

		if (rma_iov.len && !mr) {
			srd_buffer_release(buffer);
			srd_ep_report_error(ep, FI_SRD_ERR_BAD_KEY);
			return false;
		}
		srd_buffer_add(buffer, as_pointer(rma_iov.addr), rma_iov.len, mr);
	}
	return true;
}
