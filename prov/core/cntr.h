#ifndef PROV_CORE_CNTR_H
#define PROV_CORE_CNTR_H

#include <rdma/providers/fi_peer.h>

#include "core/wait.h"

struct srd_cntr {
	struct fid_cntr fid;
	struct srd_wait wait;
	struct fid_peer_cntr *owner; /* with FI_PEER, the owner's counter, which counts too; or NULL */
	uint64_t successes, errors;
};

static inline struct srd_cntr *srd_to_cntr(struct fid *fid)
{
	return container_of(fid, struct srd_cntr, fid.fid);
}

static inline void srd_cntr_inc(struct srd_cntr *cntr, bool failed)
{
	++*(failed ? &cntr->errors : &cntr->successes);
	if (unlikely(cntr->owner))
		(failed ? cntr->owner->owner_ops->incerr : cntr->owner->owner_ops->inc)(cntr->owner);
	srd_wait_wake(&cntr->wait);
}

int srd_cntr_open(struct fid_domain *domain, struct fi_cntr_attr *attr, struct fid_cntr **fid, void *context);
int srd_cntr_try_wait(struct srd_cntr *cntr);

#endif
