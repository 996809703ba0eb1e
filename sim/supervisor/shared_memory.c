/* Processes that talk through shared memory alone seem only to poll. Their memory shows that they get on. */
#include <string.h>
#include <unistd.h>

#include "supervisor/tracee.h"
#include "supervisor/world.h"

#define PAGE_WORDS 512
#define PAGE_BYTES (PAGE_WORDS * sizeof(uint64_t))
#define PAGE_IS_PRESENT (1ULL << 63)

/* To read a page that nobody has touched would allocate it. */
static uint64_t add_mapping(uint64_t hash, const struct thread *thread, FILE *pagemap, const struct mapping *mapping)
{
	uint64_t entry, page[PAGE_WORDS];

	fseeko(pagemap, (off_t)(mapping->start / PAGE_BYTES * sizeof(entry)), SEEK_SET);
	for (uint64_t address = mapping->start; address < mapping->end && fread(&entry, sizeof(entry), 1, pagemap);
	     address += PAGE_BYTES)
		if (entry & PAGE_IS_PRESENT && sim_tracee_read(thread, address, page, sizeof(page)))
			for (size_t i = 0; i < PAGE_WORDS; i++)
				hash = page[i] ? mix(hash + i, page[i]) : hash;
	return hash;
}

static uint64_t add_process(uint64_t hash, const struct thread *thread)
{
	FILE *maps = sim_tracee_open(thread->tid, "maps"), *pagemap = sim_tracee_open(thread->tid, "pagemap");
	struct mapping mapping;

	while (pagemap && sim_tracee_next_mapping(maps, &mapping))
		if (!strcmp(mapping.protection, "rw-s") && !strstr(mapping.path, "srdlab-fabric"))
			hash = add_mapping(hash, thread, pagemap, &mapping);
	if (maps)
		fclose(maps);
	if (pagemap)
		fclose(pagemap);
	return hash;
}

uint64_t sim_shared_memory_hash(void)
{
	const struct thread *thread;
	uint64_t hash = 0;

	TAILQ_FOREACH(thread, &sim_threads, link)
	if (thread == thread->group->leader)
		hash = add_process(hash, thread);
	return hash;
}
