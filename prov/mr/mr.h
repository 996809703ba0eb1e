/* A memory region (MR): the application's own, or one that the provider registers. A descriptor points to one. */
#ifndef PROV_MR_MR_H
#define PROV_MR_MR_H

#include <infiniband/verbs.h>
#include <rdma/fi_domain.h>

#include "mr/hmem.h"
#include "util/list.h"

#define SRD_IOV_LIMIT 4 /* for local iovs and for RMA iovs, on the rdm path */
/* The application's key for an MR whose rkey is only for long read. The card and the MR table both reject it. */
#define SRD_KEY_NO_ACCESS UINT32_MAX

struct srd_mr {
	struct fid_mr fid;
	struct srd_mr_table *table;
	uintptr_t start, end;
	struct ibv_mr *ibv_mr;		 /* NULL if empty or closed, or if the card cannot reach the memory */
	const struct srd_hmem_ops *hmem; /* NULL for host memory */
	struct fid_mr *peer_mr;		 /* the same memory in the domain of a peer provider (fi_peer(3)); or NULL */
	struct srd_mr *alias;		 /* see srd_mr_readable_alias(); held; or NULL */
	int ibv_access;			 /* IBV_ACCESS_* */
	uint64_t access;		 /* FI_REMOTE_READ and FI_REMOTE_WRITE, for emulated requests */
	size_t refcount;		 /* one for the application or the cache, and one for each operation */
	bool closed;			 /* by the application, which may since have freed the memory */
	struct list in_cache;
	uint64_t fault_count; /* of the process, when this cached MR was last known to be intact */
};

/* An MR with one reference, which the card does not know yet. NULL for want of memory. */
struct srd_mr *srd_mr_alloc(struct srd_mr_table *table, uintptr_t start, uintptr_t end, int ibv_access);
/* dmabuf may be NULL. */
int srd_mr_register(struct srd_mr *mr, const struct fi_mr_dmabuf *dmabuf);
/* Allocates and registers an MR of host memory, for the provider's own use. */
int srd_mr_create(struct srd_mr_table *table, uintptr_t start, uintptr_t end, int ibv_access, struct srd_mr **mr);
/*
 * Long read reveals an rkey that can read, and the application's key must not unless it asked for FI_REMOTE_READ. The
 * alias is a second registration of an application's MR for that purpose, made on first use and closed with the MR.
 * Takes a reference. NULL if the card refuses.
 */
struct srd_mr *srd_mr_readable_alias(struct srd_mr *mr);
/* Revokes all keys of an application's MR. Operations that still hold the MR find it closed. */
int srd_mr_close(struct srd_mr *mr);
void srd_mr_destroy(struct srd_mr *mr);

static inline bool srd_mr_is_applications(const struct srd_mr *mr)
{
	return mr->fid.fid.ops;
}

static inline struct srd_mr *srd_mr_hold(struct srd_mr *mr)
{
	if (mr)
		mr->refcount++;
	return mr;
}

static inline void srd_mr_put(struct srd_mr *mr)
{
	if (mr && !--mr->refcount)
		srd_mr_destroy(mr);
}

/* A key of more than 32 bits is one that we made up, and serves only emulated requests. */
static inline bool srd_key_is_rkey(uint64_t key)
{
	return key <= UINT32_MAX;
}

static inline bool srd_mr_covers(const struct srd_mr *mr, uintptr_t start, uint64_t length)
{
	return start >= mr->start && start <= mr->end && length <= mr->end - start;
}

#endif
