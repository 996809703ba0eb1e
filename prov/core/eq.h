/* An event queue: the application's own events, and errors that belong to no operation of its own. */
#ifndef PROV_CORE_EQ_H
#define PROV_CORE_EQ_H

#include <rdma/fi_eq.h>

#include "core/domain.h"

/* It belongs to the fabric, and any domain may write to it, so it has a lock whatever their threading levels. */
struct eq {
	struct fid_eq fid;
	struct fabric *fabric;
	_Atomic size_t users;
	pthread_mutex_t lock;
	struct list events, errors;
	size_t error_count;
	int ready_fd; /* readable while either list has an entry; -1 for FI_WAIT_NONE */
};

static inline struct eq *to_eq(struct fid *fid)
{
	return container_of(fid, struct eq, fid.fid);
}

int eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attributes, struct fid_eq **fid, void *context);
void eq_write_error(struct eq *eq, struct fid *about, int cause);
int eq_try_wait(struct eq *eq);

#endif
