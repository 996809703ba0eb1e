#include "util/pool.h"

#include <sanitizer/asan_interface.h>
#include <stdalign.h>

#include "util/memory.h"

#define MAX_SLOTS (1U << 31)

struct srd_pool_slot {
	struct srd_pool_slot *next_free;
	uint32_t index;
	bool taken;
	alignas(max_align_t) char object[];
};

static COLD struct srd_pool_slot *new_slot(struct srd_pool *pool)
{
	struct srd_pool_slot *slot;

	if (pool->count == pool->capacity) {
		const size_t capacity = MAX(2 * (size_t)pool->capacity, 64);
		void *slots = capacity <= MAX_SLOTS ? reallocarray(pool->slots, capacity, sizeof(void *)) : NULL;

		if (!slots)
			return NULL;
		pool->slots = slots;
		pool->capacity = capacity;
	}
	slot = malloc(sizeof(*slot) + pool->object_size);
	if (slot) {
		slot->index = pool->count;
		pool->slots[pool->count++] = slot;
	}
	return slot;
}

void *srd_pool_alloc(struct srd_pool *pool)
{
	struct srd_pool_slot *slot = pool->first_free;

	if (slot)
		pool->first_free = slot->next_free;
	else if (!(slot = new_slot(pool)))
		return NULL;
	slot->taken = true;
	ASAN_UNPOISON_MEMORY_REGION(slot->object, pool->object_size);
	return slot->object;
}

void srd_pool_free(struct srd_pool *pool, void *object)
{
	struct srd_pool_slot *slot = container_of(object, struct srd_pool_slot, object);

	slot->taken = false;
	slot->next_free = pool->first_free;
	pool->first_free = slot;
	ASAN_POISON_MEMORY_REGION(object, pool->object_size);
}

uint32_t srd_pool_index(const void *object)
{
	return container_of(object, struct srd_pool_slot, object)->index;
}

size_t srd_pool_footprint(void *object)
{
	return srd_heap_footprint(container_of(object, struct srd_pool_slot, object)) + sizeof(void *);
}

void *srd_pool_at(const struct srd_pool *pool, uint32_t index)
{
	return index < pool->count && pool->slots[index]->taken ? pool->slots[index]->object : NULL;
}

void srd_pool_destroy(struct srd_pool *pool)
{
	/* An object that is still allocated is left for the leak checker to find. */
	for (uint32_t i = 0; i < pool->count; i++)
		if (!pool->slots[i]->taken)
			free(pool->slots[i]);
	free(pool->slots);
}
