/* The event queue (EQ): events that the application writes, and errors that belong to none of its operations. */
#ifndef PROV_CORE_EQ_H
#define PROV_CORE_EQ_H

#include <rdma/fi_eq.h>

#include "core/domain.h"

/* An EQ belongs to the fabric and any domain may write to it, so it has a lock whatever their threading levels. */
struct srd_eq {
	struct fid_eq fid;
	struct srd_fabric *fabric;
	_Atomic size_t users;
	pthread_mutex_t lock;
	struct list events, errors;
	size_t error_count;
	int ready_fd; /* readable while either list has an entry; -1 for FI_WAIT_NONE */
};

static inline struct srd_eq *srd_to_eq(struct fid *fid)
{
	return container_of(fid, struct srd_eq, fid.fid);
}

int srd_eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **fid, void *context);
void srd_eq_write_error(struct srd_eq *eq, struct fid *about, void *context, int prov_errno);
int srd_eq_try_wait(struct srd_eq *eq);

#endif
