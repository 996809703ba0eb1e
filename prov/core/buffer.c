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

static inline bool copy(const struct buffer *buffer, size_t offset, char *bytes, size_t length, bool into_buffer)
{
	if (!buffer_is_open(buffer))
		return false;
	while (length && offset < buffer->length) {
		const struct piece piece = buffer_piece_at(buffer, offset);
		const size_t size = MIN(piece.length, length);

		memcpy(into_buffer ? piece.start : bytes, into_buffer ? bytes : piece.start, size);
		offset += size;
		bytes += size;
		length -= size;
	}
	return true;
}

bool buffer_read(const struct buffer *buffer, size_t offset, void *to, size_t length)
{
	return copy(buffer, offset, to, length, false);
}

bool buffer_write(const struct buffer *buffer, size_t offset, const void *from, size_t length)
{
	return copy(buffer, offset, (char *)from, length, true);
}

bool buffer_register(struct buffer *buffer, struct domain *domain, int card_access)
{
	if (!buffer_is_open(buffer))
		return false;
	for (struct piece *piece = buffer->pieces; piece < buffer->pieces + buffer->count; piece++) {
		struct region *region;

		if (piece_is_registered(piece, card_access))
			continue;
		if (mr_cache_get(&domain->cache, (uintptr_t)piece->start, piece->length, card_access, &region))
			return false;
		region_put(piece->region);
		piece->region = region;
	}
	return true;
}
