#include "util/pool.h"

#include <sanitizer/asan_interface.h>
#include <stdalign.h>

/* An id is the slot's index, below a generation that moves on each time the slot is given back. */
#define MAX_SLOTS (1U << 22)

struct pool_slot {
	struct pool_slot *next_free;
	uint32_t id;
	bool taken;
	alignas(max_align_t) char object[];
};

static RARE struct pool_slot *new_slot(struct pool *pool)
{
	struct pool_slot *slot;

	if (pool->count == pool->capacity) {
		const uint32_t capacity = MAX(2 * pool->capacity, 64);
		void *slots = capacity <= MAX_SLOTS ? reallocarray(pool->slots, capacity, sizeof(void *)) : NULL;

		if (!slots)
			return NULL;
		pool->slots = slots;
		pool->capacity = capacity;
	}
	slot = malloc(sizeof(*slot) + pool->object_size);
	if (slot) {
		slot->id = pool->count;
		pool->slots[pool->count++] = slot;
	}
	return slot;
}

void *pool_take(struct pool *pool)
{
	struct pool_slot *slot = pool->first_free;

	if (slot)
		pool->first_free = slot->next_free;
	else if (!(slot = new_slot(pool)))
		return NULL;
	slot->taken = true;
	ASAN_UNPOISON_MEMORY_REGION(slot->object, pool->object_size);
	return slot->object;
}

void pool_give_back(struct pool *pool, void *object)
{
	struct pool_slot *slot = container_of(object, struct pool_slot, object);

	slot->id += MAX_SLOTS;
	slot->taken = false;
	slot->next_free = pool->first_free;
	pool->first_free = slot;
	ASAN_POISON_MEMORY_REGION(object, pool->object_size);
}

uint32_t pool_id(const void *object)
{
	return container_of(object, struct pool_slot, object)->id;
}

uint32_t pool_index(const void *object)
{
	return pool_id(object) % MAX_SLOTS;
}

void *pool_at(const struct pool *pool, uint32_t index)
{
	return index < pool->count && pool->slots[index]->taken ? pool->slots[index]->object : NULL;
}

void *pool_find(const struct pool *pool, uint32_t id)
{
	void *object = pool_at(pool, id % MAX_SLOTS);

	return object && pool_id(object) == id ? object : NULL;
}

void pool_destroy(struct pool *pool)
{
	/* One that is still taken is left for the leak checker to find. */
	for (uint32_t i = 0; i < pool->count; i++)
		if (!pool->slots[i]->taken)
			free(pool->slots[i]);
	free(pool->slots);
}
