/* Fabrics and domains, which entry/ opens. A domain is one card on one path, with one lock for everything in it. */
#ifndef PROV_CORE_DOMAIN_H
#define PROV_CORE_DOMAIN_H

#include <pthread.h>
#include <rdma/fi_domain.h>
#include <stdatomic.h>

#include "core/address.h"
#include "core/prov_info.h"
#include "mr/table.h"
#include "util/log.h"
#include "util/tunables.h"

struct srd_fabric {
	struct fid_fabric fid;
	struct list link; /* in the list of open fabrics */
	const char *name;
	_Atomic size_t children;
};

struct srd_domain {
	struct fid_domain fid;
	struct list link; /* in the list of open domains */
	struct srd_fabric *fabric;
	struct srd_prov_info prov_info;
	struct srd_nic nic;
	struct srd_ah_cache ah_cache;
	struct srd_mr_table mr_table;
	struct srd_eq *eq;
	size_t children;
	_Atomic size_t refcount; /* the application, and each closed endpoint that lingers */
	bool shared;		 /* between threads; otherwise the lock is never taken */
	pthread_mutex_t lock;
};

static inline struct srd_domain *srd_to_domain(struct fid_domain *fid)
{
	return container_of(fid, struct srd_domain, fid);
}

static inline struct srd_domain *srd_domain_lock(struct srd_domain *domain)
{
	if (domain->shared)
		pthread_mutex_lock(&domain->lock);
	return domain;
}

static inline void srd_domain_unlock(struct srd_domain **domain)
{
	if ((*domain)->shared)
		pthread_mutex_unlock(&(*domain)->lock);
}

/* Holds the domain's lock until the end of the block. */
#define SRD_LOCK(owner) \
	struct srd_domain *locked __attribute__((cleanup(srd_domain_unlock), unused)) = srd_domain_lock(owner)

/* domain.c */

/* Under SRD_LOCK, before a thread of ours uses the domain. From then on the lock is really taken. */
void srd_domain_share(struct srd_domain *domain);
/* Without the lock. */
void srd_domain_put(struct srd_domain *domain);

/* efa_ops.c */

int srd_domain_open_ops(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context);

/* mr_calls.c */

extern struct fi_ops_mr srd_mr_ops;

int srd_mr_map_raw_key(const struct fi_mr_map_raw *raw);

#endif
