/* Registered memory: the application's own, and what the provider registers for it. A descriptor points to one. */
#ifndef PROV_CORE_REGION_H
#define PROV_CORE_REGION_H

#include <infiniband/verbs.h>
#include <rdma/fi_domain.h>

#include "hmem/accelerator.h"
#include "util/list.h"

struct domain;

struct region {
	struct fid_mr fid;
	struct domain *domain;
	uintptr_t start, end;
	struct ibv_mr *mr;		       /* NULL if it is empty or closed, or if the card cannot reach it */
	const struct accelerator *accelerator; /* NULL for host memory */
	int device;
	struct fid_mr *shm_twin; /* or NULL */
	int card_access;	 /* IBV_ACCESS_* */
	uint64_t access;	 /* FI_REMOTE_READ and FI_REMOTE_WRITE, for emulated requests */
	size_t references;	 /* its owner, the application or the cache, has one; so has each operation on it */
	bool closed;		 /* by the application, which may since have freed the memory */
	struct list in_cache;
};

extern struct fi_ops_mr region_ops;

/* Gives one reference. */
int region_create(struct domain *domain, uintptr_t start, uintptr_t end, int card_access, struct region **region);
void region_destroy(struct region *region);
int region_map_raw_key(const struct fi_mr_map_raw *raw);
/* The application's region that allows a peer this access, or NULL. */
struct region *region_for_peer(struct domain *domain, uint64_t key, uint64_t address, uint64_t length, uint64_t access);

static inline struct region *region_hold(struct region *region)
{
	if (region)
		region->references++;
	return region;
}

static inline void region_put(struct region *region)
{
	if (region && !--region->references)
		region_destroy(region);
}

/* Only emulated requests can use a key that is wider than the card's. */
static inline bool is_card_key(uint64_t key)
{
	return key <= UINT32_MAX;
}

static inline bool region_covers(const struct region *region, uintptr_t start, uint64_t length)
{
	return start >= region->start && start <= region->end && length <= region->end - start;
}

#endif
