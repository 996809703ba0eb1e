/* A hash table from 64-bit keys to pointers. A zeroed one is empty. */
#ifndef PROV_UTIL_MAP_H
#define PROV_UTIL_MAP_H

#include "util/basics.h"

struct map {
	struct map_slot {
		uint64_t key;
		void *value; /* NULL if the slot is free */
	} * slots;
	size_t count, capacity;
};

static inline uint32_t hash(uint64_t key)
{
	return ((key ^ key >> 32) * 0x9e3779b97f4a7c15) >> 32;
}

static inline struct map_slot *map_slot(const struct map *map, uint64_t key)
{
	size_t index = hash(key) & (map->capacity - 1);

	while (map->slots[index].value && map->slots[index].key != key)
		index = (index + 1) & (map->capacity - 1);
	return &map->slots[index];
}

static inline void *map_get(const struct map *map, uint64_t key)
{
	return map->count ? map_slot(map, key)->value : NULL;
}

/* False for want of memory, which cannot happen if the key is there already. */
bool map_put(struct map *map, uint64_t key, void *value);
/* Returns what was there, or NULL. */
void *map_take(struct map *map, uint64_t key);
/* Empties it, with a call of release, unless that is NULL, for each value. */
void map_clear(struct map *map, void (*release)(void *value));

#endif
