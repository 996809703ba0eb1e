#include "core/mr_cache.h"

#include <search.h>

#include "core/domain.h"
#include "core/watcher.h"

/* Ranges that overlap are equal, so a search finds one of those in the way. */
static int compare_ranges(const void *left, const void *right)
{
	const struct region *one = left, *other = right;

	return one->end <= other->start ? -1 : other->end <= one->start;
}

static struct region *overlapping(const struct mr_cache *cache, uintptr_t start, uintptr_t end)
{
	struct region **found = tfind(&(struct region){ .start = start, .end = end }, &cache->tree, compare_ranges);

	return found ? *found : NULL;
}

/* Operations that hold it keep it registered until they end. */
static void drop(struct mr_cache *cache, struct region *region)
{
	tdelete(region, &cache->tree, compare_ranges);
	list_remove(&region->in_cache);
	cache->count--;
	cache->bytes -= region->end - region->start;
	region_put(region);
}

void mr_cache_forget(struct region *region)
{
	if (region && !list_empty(&region->in_cache))
		drop(&region->domain->cache, region);
}

APART void mr_cache_refresh(struct mr_cache *cache)
{
	struct region *region;
	uintptr_t start, end;

	while (watcher_next_change(&cache->changes_seen, &start, &end)) {
		while ((region = overlapping(cache, start, end))) {
			drop(cache, region);
			cache->invalidations++;
		}
	}
}

static void evict_down_to(struct mr_cache *cache, size_t count, size_t bytes)
{
	list_for_each(struct region, region, &cache->ages, in_cache) {
		if (cache->count <= count && cache->bytes <= bytes)
			return;
		if (region->references == 1) {
			drop(cache, region);
			cache->evictions++;
		}
	}
}

bool mr_cache_shed(struct mr_cache *cache)
{
	const size_t before = cache->count;

	evict_down_to(cache, 0, 0);
	return cache->count < before;
}

/* The new region takes the place of those that it overlaps, and takes in their ranges if it can. */
static int register_and_keep(struct mr_cache *cache, uintptr_t start, uintptr_t end, int access, struct region **region)
{
	uintptr_t wide_start = start, wide_end = end;
	int wide_access = access, error;
	struct region *old;

	while ((old = overlapping(cache, start, end))) {
		wide_start = MIN(wide_start, old->start);
		wide_end = MAX(wide_end, old->end);
		wide_access |= old->card_access;
		drop(cache, old);
	}
	if (wide_end - wide_start > tunables.mr_max_cached_size) {
		wide_start = start;
		wide_end = end;
	}
	error = region_create(cache->domain, wide_start, wide_end, wide_access, region);
	if (error && (wide_start != start || wide_end != end || wide_access != access))
		error = region_create(cache->domain, start, end, access, region);
	if (error || !tsearch(*region, &cache->tree, compare_ranges))
		return error;

	list_append(&cache->ages, &region_hold(*region)->in_cache);
	cache->count++;
	cache->bytes += (*region)->end - (*region)->start;
	evict_down_to(cache, tunables.mr_max_cached_count, tunables.mr_max_cached_size);
	return 0;
}

APART int mr_cache_get(struct mr_cache *cache, uintptr_t start, size_t length, int card_access, struct region **region)
{
	const bool may_keep =
		tunables.mr_cache_enable && tunables.mr_max_cached_count && length <= tunables.mr_max_cached_size;
	struct region *found;

	if (cache->count)
		watcher_settle(start);
	mr_cache_refresh(cache);
	found = overlapping(cache, start, start + length);
	if (found && region_covers(found, start, length) && !(card_access & ~found->card_access)) {
		list_remove(&found->in_cache);
		list_append(&cache->ages, &found->in_cache);
		*region = region_hold(found);
		cache->hits++;
		return 0;
	}
	/* Watching comes first, so that no change can fall between the two. */
	if (may_keep && watcher_watch(start, start + length)) {
		cache->misses++;
		return register_and_keep(cache, start, start + length, card_access, region);
	}
	cache->uncached++;
	return region_create(cache->domain, start, start + length, card_access, region);
}

void mr_cache_open(struct mr_cache *cache, struct domain *domain)
{
	*cache = (struct mr_cache){ .domain = domain };
	list_init(&cache->ages);
}

void mr_cache_close(struct mr_cache *cache)
{
	mr_cache_shed(cache);
}
