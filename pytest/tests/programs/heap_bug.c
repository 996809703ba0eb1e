/*
 * A library with a bug, which the tests sanitize and add to a copy of libfabric. With HEAP_BUG set, destroying an AH
 * reads freed memory, far down a stack whose report takes many kilobytes.
 */
#include <dlfcn.h>
#include <infiniband/verbs.h>
#include <stdlib.h>

#define DEPTH 100

static int read_freed_block(int depth) // NOLINT(misc-no-recursion)
{
	int *volatile block;

	if (depth)
		return read_freed_block(depth - 1) + 1;
	block = calloc(1, sizeof(*block));
	free(block);
	return *block; // NOLINT(clang-analyzer-unix.Malloc)
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	int (*destroy)(struct ibv_ah *) = dlsym(dlopen("libibverbs.so.1", RTLD_LAZY), "ibv_destroy_ah");

	if (getenv("HEAP_BUG"))
		read_freed_block(DEPTH);
	return destroy(ah);
}
