#include "mr/cache.h"

#include <search.h>

#include "mr/guard.h"
#include "mr/monitor.h"
#include "mr/table.h"
#include "util/tunables.h"

/* Overlapping ranges compare as equal, so a search finds one of the MRs that overlap its key. */
static int compare_ranges(const void *left, const void *right)
{
	const struct srd_mr *one = left, *other = right;

	return one->end <= other->start ? -1 : other->end <= one->start;
}

static struct srd_mr *overlapping(const struct srd_mr_cache *cache, uintptr_t start, uintptr_t end)
{
	struct srd_mr **found = tfind(&(struct srd_mr){ .start = start, .end = end }, &cache->tree, compare_ranges);

	return found ? *found : NULL;
}

/* Operations that hold the MR keep it registered until they end. */
static void drop(struct srd_mr_cache *cache, struct srd_mr *mr)
{
	tdelete(mr, &cache->tree, compare_ranges);
	list_remove(&mr->in_cache);
	cache->count--;
	cache->bytes -= mr->end - mr->start;
	srd_mr_put(mr);
}

void srd_mr_cache_forget(struct srd_mr *mr)
{
	if (mr && !list_empty(&mr->in_cache))
		drop(&mr->table->cache, mr);
}

NOINLINE void srd_mr_cache_refresh(struct srd_mr_cache *cache)
{
	struct srd_mr *mr;
	uintptr_t start, end;

	while (srd_monitor_next_change(&cache->changes_seen, &start, &end)) {
		while ((mr = overlapping(cache, start, end))) {
			drop(cache, mr);
			cache->invalidations++;
		}
	}
}

static void evict_down_to(struct srd_mr_cache *cache, size_t count, size_t bytes)
{
	list_for_each(struct srd_mr, mr, &cache->lru, in_cache) {
		if (cache->count <= count && cache->bytes <= bytes)
			return;
		if (mr->refcount == 1) {
			drop(cache, mr);
			cache->evictions++;
		}
	}
}

bool srd_mr_cache_flush(struct srd_mr_cache *cache)
{
	const size_t before = cache->count;

	evict_down_to(cache, 0, 0);
	return cache->count < before;
}

/* The new MR replaces those that it overlaps, and covers their ranges too if it can. */
static int register_and_keep(struct srd_mr_cache *cache, uintptr_t start, uintptr_t end, int access, struct srd_mr **mr)
{
	uintptr_t wide_start = start, wide_end = end;
	int wide_access = access, error;
	struct srd_mr *old;

	while ((old = overlapping(cache, start, end))) {
		wide_start = MIN(wide_start, old->start);
		wide_end = MAX(wide_end, old->end);
		wide_access |= old->ibv_access;
		drop(cache, old);
	}
	if (wide_end - wide_start > srd_tunables.mr_max_cached_size) {
		wide_start = start;
		wide_end = end;
	}
	error = srd_mr_create(cache->table, wide_start, wide_end, wide_access, mr);
	if (error && (wide_start != start || wide_end != end || wide_access != access))
		error = srd_mr_create(cache->table, start, end, access, mr);
	if (error || !tsearch(*mr, &cache->tree, compare_ranges))
		return error;

	srd_guard_start_watching(*mr);
	list_append(&cache->lru, &srd_mr_hold(*mr)->in_cache);
	cache->count++;
	cache->bytes += (*mr)->end - (*mr)->start;
	evict_down_to(cache, srd_tunables.mr_max_cached_count, srd_tunables.mr_max_cached_size);
	return 0;
}

static struct srd_mr *covering(const struct srd_mr_cache *cache, uintptr_t start, size_t length, int ibv_access)
{
	struct srd_mr *mr = overlapping(cache, start, start + length);

	return mr && srd_mr_covers(mr, start, length) && !(ibv_access & ~mr->ibv_access) ? mr : NULL;
}

/* The cached MR that still has the pages of this range, or NULL. */
static struct srd_mr *look_up(struct srd_mr_cache *cache, uintptr_t start, size_t length, int ibv_access)
{
	const bool is_watched =
		covering(cache, start, length, ibv_access) && srd_monitor_is_watching(start, start + length);
	struct srd_mr *mr;

	srd_mr_cache_refresh(cache);
	mr = covering(cache, start, length, ibv_access);
	if (!mr || (is_watched && srd_guard_has_spared(mr, start, start + length)))
		return mr;
	drop(cache, mr);
	cache->invalidations++;
	return NULL;
}

NOINLINE int srd_mr_cache_get(struct srd_mr_cache *cache, uintptr_t start, size_t length, int ibv_access,
			      struct srd_mr **mr)
{
	const bool may_keep = srd_tunables.mr_cache_enable && srd_tunables.mr_max_cached_count &&
			      length <= srd_tunables.mr_max_cached_size;
	struct srd_mr *found = look_up(cache, start, length, ibv_access);

	if (found) {
		list_remove(&found->in_cache);
		list_append(&cache->lru, &found->in_cache);
		*mr = srd_mr_hold(found);
		cache->hits++;
		return 0;
	}
	/* Subscribe before registering, so that no munmap() can go unseen between the two. */
	if (may_keep && srd_monitor_subscribe(start, start + length)) {
		srd_mr_cache_refresh(cache);
		cache->misses++;
		return register_and_keep(cache, start, start + length, ibv_access, mr);
	}
	cache->uncached++;
	return srd_mr_create(cache->table, start, start + length, ibv_access, mr);
}

void srd_mr_cache_init(struct srd_mr_cache *cache, struct srd_mr_table *table)
{
	*cache = (struct srd_mr_cache){ .table = table };
	list_init(&cache->lru);
}

void srd_mr_cache_destroy(struct srd_mr_cache *cache)
{
	srd_mr_cache_flush(cache);
}
