/* Objects of one size, each with an id that can go on the wire: one that comes back late finds nothing. */
#ifndef PROV_UTIL_POOL_H
#define PROV_UTIL_POOL_H

#include "util/basics.h"

struct pool {
	size_t object_size;
	struct pool_slot **slots, *first_free;
	uint32_t count, capacity;
};

/* The object is not zeroed. NULL for want of memory or of ids. */
void *pool_take(struct pool *pool);
void pool_give_back(struct pool *pool, void *object);
uint32_t pool_id(const void *object);
/* Less than the most objects that have been out at once. */
uint32_t pool_index(const void *object);
void *pool_find(const struct pool *pool, uint32_t id);
/* NULL unless the one with that index is out. */
void *pool_at(const struct pool *pool, uint32_t index);
void pool_destroy(struct pool *pool);

/* Over those that are out. The body may give any back. */
// NOLINTBEGIN(bugprone-macro-parentheses): a declaration cannot have them
#define pool_for_each(type, object, pool) \
	for (uint32_t object##_index = 0; object##_index < (pool)->count; object##_index++) \
		for (type *object = pool_at(pool, object##_index); object; object = NULL)
// NOLINTEND(bugprone-macro-parentheses)

#endif
