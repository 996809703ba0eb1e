/* A hash table from 64-bit keys to pointers. A zeroed one is empty. */
#ifndef PROV_UTIL_MAP_H
#define PROV_UTIL_MAP_H

#include "util/basics.h"

struct srd_map {
	struct srd_map_slot {
		uint64_t key;
		void *value; /* NULL if the slot is free */
	} * slots;
	size_t count, capacity;
};

static inline uint32_t srd_hash(uint64_t key)
{
	return ((key ^ key >> 32) * 0x9e3779b97f4a7c15) >> 32;
}

static inline struct srd_map_slot *srd_map_slot(const struct srd_map *map, uint64_t key)
{
	size_t index = srd_hash(key) & (map->capacity - 1);

	while (map->slots[index].value && map->slots[index].key != key)
		index = (index + 1) & (map->capacity - 1);
	return &map->slots[index];
}

static inline void *srd_map_get(const struct srd_map *map, uint64_t key)
{
	return map->count ? srd_map_slot(map, key)->value : NULL;
}

/* False for want of memory, which cannot happen if the key is there already. */
bool srd_map_put(struct srd_map *map, uint64_t key, void *value);
/* Removes the key, and returns its value or NULL. */
void *srd_map_take(struct srd_map *map, uint64_t key);
/* Empties the map, and calls release, unless that is NULL, for each value. */
void srd_map_clear(struct srd_map *map, void (*release)(void *value));

#endif
