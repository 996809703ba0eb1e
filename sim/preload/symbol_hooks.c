/*
 * Hooks on the functions of rdma-core that no public struct points to. The headers of an older rdma-core lack them, so
 * they are declared here, with as much of their structs as the hooks read.
 */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>

#include "preload/polling.h"
#include "preload/ring_hooks.h"
#include "preload/symbols.h"

struct cq_ring_attr {
	uint64_t comp_mask;
	const void *ring;
};

struct ibv_comp_cntr;
typedef int read_comp_cntr(struct ibv_comp_cntr *cntr, uint64_t *value);

EXPORT int efadv_query_cq(struct ibv_cq *verbs_cq, struct cq_ring_attr *attributes, uint32_t size);

int efadv_query_cq(struct ibv_cq *verbs_cq, struct cq_ring_attr *attributes, uint32_t size)
{
	const __typeof__(&efadv_query_cq) query = HIDDEN_DEFINITION(efadv_query_cq, "libefa.so.1");
	const int error = query ? query(verbs_cq, attributes, size) : EOPNOTSUPP;
	struct cq *cq = error ? NULL : sim_own_object(OBJECT_CQ, verbs_cq->handle);
	const void *caller = __builtin_return_address(0);
	const bool by_provider = sim_symbol_near(caller, "fi_getinfo");
	/* libfabric's efa provider does not ring the doorbell after a poll that has emptied the CQ. */
	const bool is_stale = sim_is_in_libfabric(caller);

	if (cq && cq->user_handle == (uintptr_t)verbs_cq && sim_driver_lock()) {
		sim_cq_expose(cq, attributes->ring, is_stale);
		cq->read_by_provider = by_provider;
		sim_driver_unlock();
		sim_ring_hooks_enable();
	}
	return error;
}

/* Keeps the library loaded, so that its function can be remembered. */
static void *pinned(void *function)
{
	Dl_info found;

	return dladdr(function, &found) && dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) ? function : NULL;
}

/* A program may wait on a counter alone, so reading one is a poll like any other. */
static int read_after_engine(read_comp_cntr *read, struct ibv_comp_cntr *cntr, uint64_t *value)
{
	if (sim_poll_run_engine())
		sim_poll_found_something();
	else
		sim_poll_found_nothing();
	return read ? read(cntr, value) : EOPNOTSUPP;
}

#define READ_HOOK(name) \
	EXPORT int name(struct ibv_comp_cntr *cntr, uint64_t *value); \
	int name(struct ibv_comp_cntr *cntr, uint64_t *value) \
	{ \
		static read_comp_cntr *_Atomic read; \
\
		if (!load_relaxed(&read)) \
			store_relaxed(&read, pinned(HIDDEN_DEFINITION(name, "libibverbs.so.1"))); \
		return read_after_engine(load_relaxed(&read), cntr, value); \
	}

READ_HOOK(ibv_read_comp_cntr)
READ_HOOK(ibv_read_err_comp_cntr)
