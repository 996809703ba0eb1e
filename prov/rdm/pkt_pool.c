#include "rdm/pkt_pool.h"

#include <sys/mman.h>

#define CACHE_LINE 64

struct srd_pkt_slab {
	struct srd_pkt_slab *next;
	struct srd_mr *mr;
	size_t count;
	size_t free_count; /* during a trim */
	bool is_surplus;
	struct srd_pkt pkts[];
};

COLD int srd_pkt_pool_grow(struct srd_pkt_pool *pool, size_t count)
{
	const size_t mtu = pool->mr_table->nic->card->mtu, stride = roundup(mtu, CACHE_LINE), size = count * stride;
	struct srd_pkt_slab *slab = calloc(1, sizeof(*slab) + count * sizeof(struct srd_pkt));
	char *memory;
	int error = -FI_ENOMEM;

	if (!slab)
		return error;
	/* Whole pages, so that no other data is pinned with the packets. */
	memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (memory == MAP_FAILED)
		goto free_slab;
	/* Receive buffers are used in turn, so with small pages each packet would miss the TLB, ours or the card's. */
	madvise(memory, size, MADV_HUGEPAGE);
	error = srd_mr_create(pool->mr_table, (uintptr_t)memory, (uintptr_t)memory + size, IBV_ACCESS_LOCAL_WRITE,
			      &slab->mr);
	if (error)
		goto unmap;

	slab->count = count;
	pool->count += count;
	while (count--) {
		struct srd_pkt *pkt = &slab->pkts[count];

		pkt->slab = slab;
		pkt->sge = (struct ibv_sge){ (uintptr_t)memory + count * stride, mtu, slab->mr->ibv_mr->lkey };
		pkt->wr = (struct ibv_recv_wr){ .wr_id = (uintptr_t)pkt, .sg_list = &pkt->sge, .num_sge = 1 };
		srd_pkt_free(pool, pkt);
	}
	slab->next = pool->slabs;
	pool->slabs = slab;
	return 0;

unmap:
	munmap(memory, size);
free_slab:
	free(slab);
	return error;
}

static void destroy_slab(struct srd_pkt_slab **link)
{
	struct srd_pkt_slab *slab = *link;
	const uintptr_t start = slab->mr->start, end = slab->mr->end;

	*link = slab->next;
	srd_mr_put(slab->mr);
	munmap(as_pointer(start), end - start);
	free(slab);
}

COLD void srd_pkt_pool_trim(struct srd_pkt_pool *pool, size_t kept)
{
	for (struct srd_pkt *pkt = pool->first_free; pkt; pkt = pkt->next)
		pkt->slab->free_count++;
	for (struct srd_pkt_slab *slab = pool->slabs; slab; slab = slab->next) {
		slab->is_surplus = slab->next && slab->free_count == slab->count && pool->count - slab->count >= kept;
		pool->count -= slab->is_surplus ? slab->count : 0;
		slab->free_count = 0;
	}
	for (struct srd_pkt **link = &pool->first_free; *link;) {
		if ((*link)->slab->is_surplus)
			*link = (*link)->next;
		else
			link = &(*link)->next;
	}
	for (struct srd_pkt_slab **link = &pool->slabs; *link;) {
		if ((*link)->is_surplus)
			destroy_slab(link);
		else
			link = &(*link)->next;
	}
}

void srd_pkt_pool_destroy(struct srd_pkt_pool *pool)
{
	while (pool->slabs)
		destroy_slab(&pool->slabs);
	pool->first_free = NULL;
	pool->count = 0;
}
