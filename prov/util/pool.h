/* A pool of objects of one size, each with an index. */
#ifndef PROV_UTIL_POOL_H
#define PROV_UTIL_POOL_H

#include "util/basics.h"

struct srd_pool {
	size_t object_size;
	struct srd_pool_slot **slots, *first_free;
	uint32_t count, capacity;
};

/* The object is not zeroed. NULL for want of memory. */
void *srd_pool_alloc(struct srd_pool *pool);
void srd_pool_free(struct srd_pool *pool, void *object);
/* Less than the most objects that have been allocated at once. */
uint32_t srd_pool_index(const void *object);
/* The memory that the object takes, with the pool's own share. */
size_t srd_pool_footprint(void *object);
/* NULL unless the object with that index is allocated. */
void *srd_pool_at(const struct srd_pool *pool, uint32_t index);
void srd_pool_destroy(struct srd_pool *pool);

/* Over the allocated objects. The body may free any of them. */
// NOLINTBEGIN(bugprone-macro-parentheses): a declaration cannot have them
#define srd_pool_for_each(type, object, pool) \
	for (uint32_t object##_index = 0; object##_index < (pool)->count; object##_index++) \
		for (type *object = srd_pool_at(pool, object##_index); object; object = NULL)
// NOLINTEND(bugprone-macro-parentheses)

#endif
