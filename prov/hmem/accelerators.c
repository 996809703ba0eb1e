#include <unistd.h>

#include "core/provider.h"
#include "hmem/accelerator.h"

#define PROBE_SIZE (64 << 10)

static const struct accelerator *const accelerators[] = { &cuda_accelerator };

const struct accelerator *accelerator_for(enum fi_hmem_iface interface)
{
	for (size_t i = 0; i < ARRAY_SIZE(accelerators); i++)
		if (accelerators[i]->interface == interface && accelerators[i]->load())
			return accelerators[i];
	return NULL;
}

bool any_accelerator_is_present(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(accelerators); i++)
		if (accelerators[i]->load())
			return true;
	return false;
}

/* A pointer needs the vendor's peer-memory module in the kernel; a dmabuf needs recent drivers on both sides. */
struct ibv_mr *accelerator_register(const struct accelerator *accelerator, int device, struct ibv_pd *pd,
				    uintptr_t start, size_t length, int card_access)
{
	struct ibv_mr *mr = ibv_reg_mr(pd, as_pointer(start), length, card_access);
	const int error = errno;
	uint64_t offset;
	int fd;

	if (!mr && error != ENOMEM && accelerator->export_dmabuf(device, start, &fd, &offset)) {
		mr = ibv_reg_dmabuf_mr(pd, offset, length, start, fd, card_access);
		close(fd);
	}
	errno = error;
	return mr;
}

static bool has_p2p(const struct accelerator *accelerator, struct ibv_pd *pd)
{
	const uintptr_t memory = accelerator->allocate(PROBE_SIZE);
	struct ibv_mr *mr =
		memory ? accelerator_register(accelerator, 0, pd, memory, PROBE_SIZE, IBV_ACCESS_LOCAL_WRITE) : NULL;

	if (mr)
		ibv_dereg_mr(mr);
	if (memory)
		accelerator->release(memory);
	return mr;
}

bool accelerators_have_p2p(struct ibv_pd *pd)
{
	for (size_t i = 0; i < ARRAY_SIZE(accelerators); i++)
		if (accelerators[i]->load() && !has_p2p(accelerators[i], pd))
			return false;
	return true;
}
