#ifndef PROV_CORE_COUNTER_H
#define PROV_CORE_COUNTER_H

#include <rdma/providers/fi_peer.h>

#include "core/driven.h"

struct counter {
	struct fid_cntr fid;
	struct driven driven;
	struct fid_peer_cntr *owner; /* that counts along; or NULL */
	uint64_t successes, errors;
};

static inline struct counter *to_counter(struct fid *fid)
{
	return container_of(fid, struct counter, fid.fid);
}

static inline void counter_count(struct counter *counter, bool failed)
{
	++*(failed ? &counter->errors : &counter->successes);
	if (unlikely(counter->owner))
		(failed ? counter->owner->owner_ops->incerr : counter->owner->owner_ops->inc)(counter->owner);
	driven_wake(&counter->driven);
}

int counter_open(struct fid_domain *domain, struct fi_cntr_attr *attributes, struct fid_cntr **fid, void *context);
int counter_try_wait(struct counter *counter);

#endif
