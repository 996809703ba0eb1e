/* The application's memory, as the target of a peer's emulated request. */
#include "rdm/rdm.h"

uint64_t pieces_length(const void *pieces, size_t count)
{
	uint64_t length = 0;

	for (size_t i = 0; i < count; i++)
		if (__builtin_add_overflow(length, piece_in(pieces, i).len, &length))
			return UINT64_MAX;
	return length;
}

bool target_buffer(struct peer *peer, const struct header *header, uint64_t access, struct buffer *buffer)
{
	struct endpoint *endpoint = &peer->rdm->endpoint;

	buffer_init(buffer);
	for (size_t i = 0; i < header->target_count; i++) {
		const struct fi_rma_iov piece = piece_in(header->targets, i);
		struct region *region = region_for_peer(endpoint->domain, piece.key, piece.addr, piece.len, access);

		if (piece.len && !region) {
			buffer_release(buffer);
			endpoint_complain(endpoint, FI_SRD_ERR_BAD_KEY);
			return false;
		}
		buffer_add(buffer, as_pointer(piece.addr), piece.len, region);
	}
	return true;
}
