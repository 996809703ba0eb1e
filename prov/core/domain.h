/* Fabrics and domains. A domain is one card on one path, with one lock for everything in it. */
#ifndef PROV_CORE_DOMAIN_H
#define PROV_CORE_DOMAIN_H

#include <pthread.h>
#include <rdma/fi_domain.h>
#include <stdatomic.h>

#include "core/address.h"
#include "core/info.h"
#include "core/mr_cache.h"

struct fabric {
	struct fid_fabric fid;
	_Atomic size_t children;
};

struct domain {
	struct fid_domain fid;
	struct list link; /* among those that are open */
	struct fabric *fabric;
	struct offer offer;
	struct nic nic;
	struct hosts hosts;
	struct map regions;	/* the application's, by key */
	struct map descriptors; /* the same by their address, to tell them from another provider's */
	uint64_t keyless_regions;
	struct mr_cache cache;
	struct eq *eq;
	struct shm_domain *shm; /* or NULL */
	size_t children;
	enum { P2P_UNTRIED, P2P_WORKS, P2P_FAILS } p2p;
	bool shared; /* between threads; otherwise the lock is never taken */
	pthread_mutex_t lock;
};

static inline struct domain *to_domain(struct fid_domain *fid)
{
	return container_of(fid, struct domain, fid);
}

static inline struct domain *domain_lock(struct domain *domain)
{
	if (domain->shared)
		pthread_mutex_lock(&domain->lock);
	return domain;
}

static inline void domain_unlock(struct domain **domain)
{
	if ((*domain)->shared)
		pthread_mutex_unlock(&(*domain)->lock);
}

/* Holds the domain's lock until the end of the block. */
#define LOCK(owner) struct domain *locked __attribute__((cleanup(domain_unlock), unused)) = domain_lock(owner)

/* Whether its card can reach accelerator memory. The first call finds out, which starts the accelerator. */
bool domain_has_p2p(struct domain *domain);

/* The oldest that is open on that offer, or NULL. If wanted is not NULL, no other will do. */
struct fid_domain *domain_find_open(const struct offer *offer, const struct fid_domain *wanted);

int fabric_open(struct fi_fabric_attr *attributes, struct fid_fabric **fid, void *context);
int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **fid, void *context);

#endif
