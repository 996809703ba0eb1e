/* Pools of registered packet buffers: one whose buffers stay posted to the receive queue, and one for sending. */
#ifndef PROV_RDM_PKT_POOL_H
#define PROV_RDM_PKT_POOL_H

#include "mr/table.h"

struct srd_pkt {
	struct srd_pkt *next;
	struct srd_pkt_slab *slab;
	struct ibv_recv_wr wr; /* used only for receiving */
	struct ibv_sge sge;
};

/* A pool grows and shrinks by slabs. */
struct srd_pkt_pool {
	struct srd_mr_table *mr_table;
	struct srd_pkt_slab *slabs;
	struct srd_pkt *first_free;
	size_t count;
};

static inline char *srd_pkt_bytes(const struct srd_pkt *pkt)
{
	return as_pointer(pkt->sge.addr);
}

int srd_pkt_pool_grow(struct srd_pkt_pool *pool, size_t count);
/* Frees unused slabs while that many buffers remain. The first slab stays, since empty receives use its key. */
void srd_pkt_pool_trim(struct srd_pkt_pool *pool, size_t kept);
void srd_pkt_pool_destroy(struct srd_pkt_pool *pool);

/* NULL if none is free. */
static inline struct srd_pkt *srd_pkt_alloc(struct srd_pkt_pool *pool)
{
	struct srd_pkt *pkt = pool->first_free;

	if (pkt)
		pool->first_free = pkt->next;
	return pkt;
}

static inline void srd_pkt_free(struct srd_pkt_pool *pool, struct srd_pkt *pkt)
{
	pkt->next = pool->first_free;
	pool->first_free = pkt;
}

#endif
