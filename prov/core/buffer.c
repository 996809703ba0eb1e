#include "core/buffer.h"

#include "core/domain.h"

struct piece buffer_piece_at(const struct buffer *buffer, size_t offset)
{
	const struct piece *piece = buffer->pieces;

	for (; offset >= piece->length; piece++)
		offset -= piece->length;
	return (struct piece){ piece->start + offset, piece->length - offset, piece->region };
}

void buffer_slice(struct buffer *slice, const struct buffer *whole, size_t offset, size_t length)
{
	buffer_init(slice);
	while (slice->length < length) {
		const struct piece piece = buffer_piece_at(whole, offset + slice->length);

		buffer_add(slice, piece.start, MIN(piece.length, length - slice->length), piece.region);
	}
}

bool buffer_is_open(const struct buffer *buffer)
{
	for (size_t i = 0; i < buffer->count; i++)
		if (buffer->pieces[i].region && buffer->pieces[i].region->closed)
			return false;
	return true;
}

bool buffer_is_on_accelerator(const struct buffer *buffer)
{
	for (size_t i = 0; i < buffer->count; i++)
		if (buffer->pieces[i].region && buffer->pieces[i].region->accelerator)
			return true;
	return false;
}

static APART int copy_piecewise(const struct buffer *buffer, size_t offset, char *bytes, size_t length,
				bool into_buffer)
{
	if (!buffer_is_open(buffer))
		return FI_SRD_ERR_MR_CLOSED;
	while (length && offset < buffer->length) {
		const struct piece piece = buffer_piece_at(buffer, offset);
		const size_t size = MIN(piece.length, length);
		char *to = into_buffer ? piece.start : bytes, *from = into_buffer ? bytes : piece.start;

		if (!piece.region || !piece.region->accelerator)
			memcpy(to, from, size);
		else if (!piece.region->accelerator->copy(piece.region->device, to, from, size, into_buffer))
			return FI_SRD_ERR_ACCELERATOR;
		offset += size;
		bytes += size;
		length -= size;
	}
	return 0;
}

static int copy(const struct buffer *buffer, size_t offset, char *bytes, size_t length, bool into_buffer)
{
	const struct piece *only = buffer->pieces;

	if (unlikely(buffer->count != 1 || offset > only->length || length > only->length - offset ||
		     (only->region && (only->region->closed || only->region->accelerator))))
		return copy_piecewise(buffer, offset, bytes, length, into_buffer);
	memcpy(into_buffer ? only->start + offset : bytes, into_buffer ? bytes : only->start + offset, length);
	return 0;
}

int buffer_read(const struct buffer *buffer, size_t offset, void *to, size_t length)
{
	return copy(buffer, offset, to, length, false);
}

int buffer_write(const struct buffer *buffer, size_t offset, const void *from, size_t length)
{
	return copy(buffer, offset, (char *)from, length, true);
}

APART bool buffer_register(struct buffer *buffer, struct domain *domain, int card_access)
{
	if (!buffer_is_open(buffer))
		return false;
	for (struct piece *piece = buffer->pieces; piece < buffer->pieces + buffer->count; piece++) {
		struct region *region;

		if (piece_is_registered(piece, card_access))
			continue;
		if ((piece->region && piece->region->accelerator) ||
		    mr_cache_get(&domain->cache, (uintptr_t)piece->start, piece->length, card_access, &region))
			return false;
		region_put(piece->region);
		piece->region = region;
	}
	return true;
}
