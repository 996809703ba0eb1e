#include "mr/mr.h"

#include "mr/table.h"
#include "util/tunables.h"

struct srd_mr *srd_mr_alloc(struct srd_mr_table *table, uintptr_t start, uintptr_t end, int ibv_access)
{
	struct srd_mr *mr = malloc(sizeof(*mr));

	if (mr) {
		*mr = (struct srd_mr){
			.table = table, .start = start, .end = end, .ibv_access = ibv_access, .refcount = 1
		};
		list_init(&mr->in_cache);
	}
	return mr;
}

static struct ibv_mr *reg_mr(const struct srd_mr *mr, const struct fi_mr_dmabuf *dmabuf)
{
	struct ibv_pd *pd = mr->table->nic->pd;
	const size_t length = mr->end - mr->start;

	if (mr->hmem && srd_tunables.forbids_p2p) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	if (dmabuf)
		return ibv_reg_dmabuf_mr(pd, dmabuf->offset, length, mr->start, dmabuf->fd, mr->ibv_access);
	if (mr->hmem)
		return srd_hmem_register(mr->hmem, pd, mr->start, length, mr->ibv_access);
	return ibv_reg_mr(pd, as_pointer(mr->start), length, mr->ibv_access);
}

/* The cache's idle MRs count against the card's limits too, so drop them and retry when the card is out of room. */
int srd_mr_register(struct srd_mr *mr, const struct fi_mr_dmabuf *dmabuf)
{
	int error;

	if (mr->start == mr->end)
		return 0;
	do {
		mr->ibv_mr = reg_mr(mr, dmabuf);
		error = mr->ibv_mr ? 0 : -errno;
	} while (error == -FI_ENOMEM && srd_mr_cache_flush(&mr->table->cache));
	return error;
}

int srd_mr_create(struct srd_mr_table *table, uintptr_t start, uintptr_t end, int ibv_access, struct srd_mr **result)
{
	struct srd_mr *mr = srd_mr_alloc(table, start, end, ibv_access);
	const int error = mr ? srd_mr_register(mr, NULL) : -FI_ENOMEM;

	if (error)
		free(mr);
	else
		*result = mr;
	return error;
}

struct srd_mr *srd_mr_readable_alias(struct srd_mr *mr)
{
	struct srd_mr *alias = mr->alias;

	if (alias || !mr->ibv_mr || !(alias = srd_mr_alloc(mr->table, mr->start, mr->end, IBV_ACCESS_REMOTE_READ)))
		return srd_mr_hold(alias);
	alias->hmem = mr->hmem;
	if (srd_mr_register(alias, NULL))
		free(alias);
	else
		mr->alias = alias;
	return srd_mr_hold(mr->alias);
}

int srd_mr_close(struct srd_mr *mr)
{
	int error = mr->alias ? srd_mr_close(mr->alias) : 0;

	if (error)
		return error;
	srd_mr_put(mr->alias);
	mr->alias = NULL;
	error = mr->ibv_mr ? ibv_dereg_mr(mr->ibv_mr) : 0;
	if (error)
		return -error;
	mr->ibv_mr = NULL;
	mr->closed = true;
	return 0;
}

COLD void srd_mr_destroy(struct srd_mr *mr)
{
	if (mr->ibv_mr)
		ibv_dereg_mr(mr->ibv_mr);
	if (mr->peer_mr) /* no sooner, since shm cannot be stopped in the middle of a message */
		fi_close(&mr->peer_mr->fid);
	free(mr);
}
