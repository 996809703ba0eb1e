/* An operation's memory, in pieces. Every access to the application's bytes goes through here. */
#ifndef PROV_CORE_BUFFER_H
#define PROV_CORE_BUFFER_H

#include <sys/uio.h>

#include "core/info.h"
#include "core/region.h"

/* It holds a reference to each region. One with no pieces is empty. */
struct buffer {
	size_t length, count;
	struct piece {
		char *start;
		size_t length;
		struct region *region; /* or NULL */
	} pieces[MAX_PIECES];
};

static inline void buffer_init(struct buffer *buffer)
{
	buffer->length = buffer->count = 0;
}

/* Leaves out an empty piece. */
static inline void buffer_add(struct buffer *buffer, void *start, size_t length, struct region *region)
{
	if (length) {
		buffer->pieces[buffer->count++] = (struct piece){ start, length, region_hold(region) };
		buffer->length += length;
	}
}

static inline void buffer_release(struct buffer *buffer)
{
	for (size_t i = 0; i < buffer->count; i++)
		region_put(buffer->pieces[i].region);
	buffer_init(buffer);
}

void buffer_slice(struct buffer *slice, const struct buffer *whole, size_t offset, size_t length);
/* From offset, which must be within the buffer, to the end of its piece. It holds no reference. */
struct piece buffer_piece_at(const struct buffer *buffer, size_t offset);

/* These leave out what lies beyond the buffer's end. They return 0 or a cause, as when one of its regions is closed. */
int buffer_read(const struct buffer *buffer, size_t offset, void *to, size_t length);
int buffer_write(const struct buffer *buffer, size_t offset, const void *from, size_t length);
bool buffer_is_on_accelerator(const struct buffer *buffer);
bool buffer_is_open(const struct buffer *buffer);

/* Whether the card can use the piece in that way, as it is. */
static inline bool piece_is_registered(const struct piece *piece, int card_access)
{
	const struct region *region = piece->region;

	return region && region->mr && !(card_access & ~region->card_access) &&
	       region_covers(region, (uintptr_t)piece->start, piece->length);
}

/* Of a registered piece. */
static inline struct ibv_sge piece_span(const struct piece *piece, size_t length)
{
	return (struct ibv_sge){ (uintptr_t)piece->start, length, piece->region->mr->lkey };
}

/* Registers the pieces that need it, which can be done only for host memory. */
bool buffer_register(struct buffer *buffer, struct domain *domain, int card_access);

#endif
