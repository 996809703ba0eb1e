/* Memory that the CPU cannot touch. Another kind of accelerator needs one of these, and a line in accelerators.c. */
#ifndef PROV_HMEM_ACCELERATOR_H
#define PROV_HMEM_ACCELERATOR_H

#include <infiniband/verbs.h>
#include <rdma/fi_domain.h>

#include "util/basics.h"

/* device is the number in fi_mr_attr. Calls that return bool say whether they succeeded. */
struct accelerator {
	enum fi_hmem_iface interface;
	/* Finds its library, without starting it. The other calls may be made only after this. */
	bool (*load)(void);
	/* Whether this is its memory; it is then made ready for the card. */
	bool (*adopt)(uintptr_t address);
	/* The bytes are in place when it returns. */
	bool (*copy)(int device, void *to, const void *from, size_t length, bool to_device);
	/* A new descriptor for a dmabuf that holds this address, and the address's offset there. */
	bool (*export_dmabuf)(int device, uintptr_t address, int *fd, uint64_t *offset);
	/* For the P2P probe. 0 if it fails. */
	uintptr_t (*allocate)(size_t length);
	void (*release)(uintptr_t address);
};

extern const struct accelerator cuda_accelerator;

/* NULL unless its library is there. */
const struct accelerator *accelerator_for(enum fi_hmem_iface interface);
bool any_accelerator_is_present(void);
/* By pointer, or else by dmabuf. NULL, with errno set, if the card cannot reach that memory. */
struct ibv_mr *accelerator_register(const struct accelerator *accelerator, int device, struct ibv_pd *pd,
				    uintptr_t start, size_t length, int card_access);
/* Whether the card can reach the memory of every accelerator that is present. */
bool accelerators_have_p2p(struct ibv_pd *pd);

#endif
