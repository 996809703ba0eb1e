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
void pool_destroy(struct pool *pool);

#endif
