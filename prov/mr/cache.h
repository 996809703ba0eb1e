/* The MR cache: registrations that the provider makes for buffers that come without a descriptor. */
#ifndef PROV_MR_CACHE_H
#define PROV_MR_CACHE_H

#include "mr/mr.h"

struct srd_mr_cache {
	struct srd_mr_table *table;
	void *tree;	 /* of MRs that do not overlap, for tsearch() */
	struct list lru; /* the same, least recently used first */
	size_t count, bytes;
	uint64_t changes_seen; /* the position in the memory monitor's log */
	uint64_t hits, misses, uncached, invalidations, evictions;
};

void srd_mr_cache_init(struct srd_mr_cache *cache, struct srd_mr_table *table);
void srd_mr_cache_destroy(struct srd_mr_cache *cache);
/*
 * Takes a reference. An MR of memory that cannot be monitored is not cached, and is deregistered with that reference.
 */
int srd_mr_cache_get(struct srd_mr_cache *cache, uintptr_t start, size_t length, int ibv_access, struct srd_mr **mr);
/* Drops the MRs of memory that has been unmapped, which would otherwise stay pinned. */
void srd_mr_cache_refresh(struct srd_mr_cache *cache);
/* Takes an MR out of its cache, if any, so that it is deregistered as soon as no operation is using it. */
void srd_mr_cache_forget(struct srd_mr *mr);
/* Drops every MR that no operation is using. False if there was none. */
bool srd_mr_cache_flush(struct srd_mr_cache *cache);

#endif
