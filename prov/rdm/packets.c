#include "rdm/packets.h"

#include <sys/mman.h>

#define CACHE_LINE 64

struct slab {
	struct slab *next;
	struct region *region;
	struct packet packets[];
};

RARE int packets_grow(struct packets *packets, size_t count)
{
	const size_t mtu = packets->domain->nic.card->mtu, stride = roundup(mtu, CACHE_LINE), size = count * stride;
	struct slab *slab = malloc(sizeof(*slab) + count * sizeof(struct packet));
	char *memory;
	int error = -FI_ENOMEM;

	if (!slab)
		return error;
	/* Pages of their own, so that nothing else is pinned with them. */
	memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (memory == MAP_FAILED)
		goto free_slab;
	/* Receive buffers are used in turn, so with small pages each packet would miss the TLB, ours or the card's. */
	madvise(memory, size, MADV_HUGEPAGE);
	error = region_create(packets->domain, (uintptr_t)memory, (uintptr_t)memory + size, IBV_ACCESS_LOCAL_WRITE,
			      &slab->region);
	if (error)
		goto unmap;

	while (count--) {
		struct packet *packet = &slab->packets[count];

		packet->span = (struct ibv_sge){ (uintptr_t)memory + count * stride, mtu, slab->region->mr->lkey };
		packet->request =
			(struct ibv_recv_wr){ .wr_id = (uintptr_t)packet, .sg_list = &packet->span, .num_sge = 1 };
		packet_give_back(packets, packet);
	}
	slab->next = packets->slabs;
	packets->slabs = slab;
	return 0;

unmap:
	munmap(memory, size);
free_slab:
	free(slab);
	return error;
}

void packets_destroy(struct packets *packets)
{
	while (packets->slabs) {
		struct slab *slab = packets->slabs;
		const uintptr_t start = slab->region->start, end = slab->region->end;

		packets->slabs = slab->next;
		region_put(slab->region);
		munmap(as_pointer(start), end - start);
		free(slab);
	}
	packets->first_free = NULL;
}
