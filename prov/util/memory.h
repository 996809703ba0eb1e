/* How much memory the process may still take, and how much a block of it takes. */
#ifndef PROV_UTIL_MEMORY_H
#define PROV_UTIL_MEMORY_H

#include <malloc.h>

#include "util/basics.h"

/* What to leave to others, as a multiple of 32 MiB and a 64th of the bound. */
enum srd_reserve { SRD_SMALL_RESERVE = 1, SRD_LARGE_RESERVE = 2 };

/*
 * The least that is left, beyond the reserve, under any bound: the node's memory, the process's cgroups, RLIMIT_AS and
 * RLIMIT_DATA. root is where /proc and /sys are found: "", except in tests.
 */
size_t srd_memory_to_spare(const char *root, enum srd_reserve reserve);

/* Of a block from malloc(), with its header and padding. */
static inline size_t srd_heap_footprint(void *block)
{
	return malloc_usable_size(block) + sizeof(size_t);
}

#endif
