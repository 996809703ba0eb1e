/* A pool of objects of one size. Each has an id that can go on the wire, and that finds nothing once it is freed. */
#ifndef PROV_UTIL_POOL_H
#define PROV_UTIL_POOL_H

#include "util/basics.h"

struct srd_pool {
	size_t object_size;
	struct srd_pool_slot **slots, *first_free;
	uint32_t count, capacity;
};

/* The object is not zeroed. NULL for want of memory or of ids. */
void *srd_pool_alloc(struct srd_pool *pool);
void srd_pool_free(struct srd_pool *pool, void *object);
uint32_t srd_pool_id(const void *object);
/* Less than the most objects that have been allocated at once. */
uint32_t srd_pool_index(const void *object);
void *srd_pool_find(const struct srd_pool *pool, uint32_t id);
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
