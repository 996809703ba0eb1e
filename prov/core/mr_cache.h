/* The registrations that the provider makes for buffers without a descriptor. */
#ifndef PROV_CORE_MR_CACHE_H
#define PROV_CORE_MR_CACHE_H

#include "core/region.h"

struct mr_cache {
	struct domain *domain;
	void *tree;	  /* of regions that do not overlap, for tsearch() */
	struct list ages; /* the same, least recently used first */
	size_t count, bytes;
	uint64_t changes_seen; /* of the watcher's */
	uint64_t hits, misses, uncached, invalidations, evictions;
};

void mr_cache_open(struct mr_cache *cache, struct domain *domain);
void mr_cache_close(struct mr_cache *cache);
/* Gives a reference. Where memory cannot be watched, that is the only one, and the registration ends with it. */
int mr_cache_get(struct mr_cache *cache, uintptr_t start, size_t length, int card_access, struct region **region);
/* Lets go of memory that has been unmapped, which would otherwise stay pinned. */
void mr_cache_refresh(struct mr_cache *cache);
/* If it is in a cache, it is deregistered as soon as no operation is using it. */
void mr_cache_forget(struct region *region);
/* Drops all that no operation is using. False if there was none. */
bool mr_cache_shed(struct mr_cache *cache);

#endif
