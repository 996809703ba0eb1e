#include "util/map.h"

#define FIRST_CAPACITY 8

static bool grow(struct srd_map *map)
{
	struct srd_map larger = { .count = map->count, .capacity = MAX(2 * map->capacity, FIRST_CAPACITY) };

	larger.slots = calloc(larger.capacity, sizeof(*larger.slots));
	if (!larger.slots)
		return false;
	for (size_t i = 0; i < map->capacity; i++)
		if (map->slots[i].value)
			*srd_map_slot(&larger, map->slots[i].key) = map->slots[i];
	free(map->slots);
	*map = larger;
	return true;
}

NOINLINE bool srd_map_put(struct srd_map *map, uint64_t key, void *value)
{
	if (!srd_map_get(map, key)) {
		if (4 * (map->count + 1) > 3 * map->capacity && !grow(map))
			return false;
		map->count++;
	}
	*srd_map_slot(map, key) = (struct srd_map_slot){ key, value };
	return true;
}

NOINLINE void *srd_map_take(struct srd_map *map, uint64_t key)
{
	void *const value = srd_map_get(map, key);
	const size_t mask = map->capacity - 1;
	size_t hole;

	if (!value)
		return NULL;
	/* Later entries whose probe sequence passes the hole move back into it. */
	hole = srd_map_slot(map, key) - map->slots;
	for (size_t i = (hole + 1) & mask; map->slots[i].value; i = (i + 1) & mask) {
		if (((i - srd_hash(map->slots[i].key)) & mask) >= ((i - hole) & mask)) {
			map->slots[hole] = map->slots[i];
			hole = i;
		}
	}
	map->slots[hole].value = NULL;
	map->count--;
	return value;
}

void srd_map_clear(struct srd_map *map, void (*release)(void *value))
{
	const struct srd_map old = *map;

	*map = (struct srd_map){ 0 };
	for (size_t i = 0; release && i < old.capacity; i++)
		if (old.slots[i].value)
			release(old.slots[i].value);
	free(old.slots);
}
