#include "mr/hmem.h"

#include <errno.h>
#include <unistd.h>

#define PROBE_SIZE (64 << 10)

static const struct srd_hmem_ops *const all_ops[] = { &srd_cuda_ops };

const struct srd_hmem_ops *srd_hmem_ops_for(enum fi_hmem_iface iface)
{
	for (size_t i = 0; i < ARRAY_SIZE(all_ops); i++)
		if (all_ops[i]->iface == iface && all_ops[i]->load())
			return all_ops[i];
	return NULL;
}

bool srd_hmem_is_present(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(all_ops); i++)
		if (all_ops[i]->load())
			return true;
	return false;
}

/* A dmabuf needs recent card and GPU drivers; registering by pointer needs the vendor's peer-memory module. */
struct ibv_mr *srd_hmem_register(const struct srd_hmem_ops *hmem, struct ibv_pd *pd, uintptr_t start, size_t length,
				 int ibv_access)
{
	const size_t page_size = sysconf(_SC_PAGESIZE), offset = start % page_size;
	const int fd = hmem->export_dmabuf(start - offset, roundup(offset + length, page_size));
	struct ibv_mr *mr = fd < 0 ? NULL : ibv_reg_dmabuf_mr(pd, offset, length, start, fd, ibv_access);
	const bool lacks_room = fd >= 0 && !mr && errno == ENOMEM;

	if (fd >= 0)
		close(fd);
	mr = mr ?: ibv_reg_mr(pd, as_pointer(start), length, ibv_access);
	/* The caller can make room, which matters more than that there is no peer-memory module. */
	if (!mr && lacks_room)
		errno = ENOMEM;
	return mr;
}

static bool has_p2p(const struct srd_hmem_ops *hmem, struct ibv_pd *pd)
{
	const uintptr_t memory = hmem->allocate(PROBE_SIZE);
	struct ibv_mr *mr = memory ? srd_hmem_register(hmem, pd, memory, PROBE_SIZE, IBV_ACCESS_LOCAL_WRITE) : NULL;

	if (mr)
		ibv_dereg_mr(mr);
	if (memory)
		hmem->release(memory);
	return mr;
}

bool srd_hmem_has_p2p(struct ibv_pd *pd)
{
	for (size_t i = 0; i < ARRAY_SIZE(all_ops); i++)
		if (all_ops[i]->load() && !has_p2p(all_ops[i], pd))
			return false;
	return true;
}
