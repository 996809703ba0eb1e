#include "preload/efa_consumer.h"

#include "device/dma.h"
#include "preload/driver.h"

#define SEARCHED_BYTES 2048

/*
 * The part of the provider's CQ that reads the ring, from 2.3 on. The layout is private, so it is believed only if
 * every field has its first value. With any other, the CQ is watched as that of an unknown program.
 */
struct consumer {
	const void *ring;
	uint32_t entry_size, depth;
	const void *current[3];
	uint32_t phase, mask;
	uint16_t count;
};

static bool is_new_consumer_of(const struct consumer *seen, const struct cq *cq)
{
	return seen->ring == cq->exposed_ring && seen->entry_size == cq->entry_size && seen->depth == cq->depth &&
	       !seen->current[0] && !seen->current[1] && !seen->current[2] && seen->phase == 1 &&
	       seen->mask == cq->depth - 1 && !seen->count;
}

static const void *find_count(const struct fid_cq *opened, const struct cq *cq)
{
	const char *start = (const char *)opened;
	struct consumer seen;

	for (const char *at = start; at < start + SEARCHED_BYTES; at += sizeof(void *))
		if (sim_dma_copy_by_syscall(&seen, at, sizeof(seen)) && is_new_consumer_of(&seen, cq))
			return at + offsetof(struct consumer, count);
	return NULL;
}

void sim_efa_consumer_find(const struct fid_cq *opened)
{
	struct cq *cq;

	if (!load_acquire(&sim_driver.attached) || !sim_driver_lock())
		return;
	LIST_FOREACH(cq, &sim_driver.engine.cqs, link)
		if (cq->doorbell_is_stale && !cq->consumed && cq->sub_count == 1 && !load_relaxed(&cq->produced_total))
			cq->consumed = find_count(opened, cq);
	sim_driver_unlock();
}
