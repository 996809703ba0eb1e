/* Accelerator memory (FI_HMEM). Another kind of accelerator needs a struct srd_hmem_ops, and a line in hmem.c. */
#ifndef PROV_MR_HMEM_H
#define PROV_MR_HMEM_H

#include <infiniband/verbs.h>
#include <rdma/fi_domain.h>

#include "util/basics.h"

/* An address tells its device. Calls that return bool say whether they succeeded. */
struct srd_hmem_ops {
	enum fi_hmem_iface iface;
	/* Opens the vendor's library. The other calls may be made only if this has found a device. */
	bool (*load)(void);
	bool (*owns)(uintptr_t address);
	/* Makes a copy to this allocation, ours or the application's, return only once the card would see its data. */
	bool (*synchronize_copies)(uintptr_t address);
	/* Synchronous. */
	bool (*copy)(void *to, const void *from, size_t length, bool to_device);
	/* A new descriptor for a dmabuf of these whole pages, which may span several allocations; or -1. */
	int (*export_dmabuf)(uintptr_t start, size_t length);
	/* For the P2P probe. 0 if it fails. */
	uintptr_t (*allocate)(size_t length);
	void (*release)(uintptr_t address);
};

extern const struct srd_hmem_ops srd_cuda_ops;

/* NULL unless this node has such an accelerator. */
const struct srd_hmem_ops *srd_hmem_ops_for(enum fi_hmem_iface iface);
bool srd_hmem_is_present(void);
/* By dmabuf, or else by pointer. NULL, with errno set, if the card cannot reach that memory. */
struct ibv_mr *srd_hmem_register(const struct srd_hmem_ops *hmem, struct ibv_pd *pd, uintptr_t start, size_t length,
				 int ibv_access);
/* Whether the card can reach the memory of every accelerator that is present. */
bool srd_hmem_has_p2p(struct ibv_pd *pd);

#endif
