/*
 * The model accelerator's memory. A buffer's address is mapped with no access, so the CPU faults on it; its bytes live
 * at a second address that only copies and the card are given.
 *
 * The preloaded library keeps the buffers, and the stand-ins for CUDA's libraries call it through this interface.
 * Calls that return int give 0 or an errno.
 */
#ifndef SIM_ACCEL_ACCEL_H
#define SIM_ACCEL_ACCEL_H

#include <stdbool.h>

#include "util/util.h"

#define ACCEL_PAGE_SIZE (64 << 10)
#define ACCEL_MEMORY_SIZE (80ULL << 30)

/* Lets another process of the run map a buffer. It fits CUDA's 64-byte IPC handle. */
struct srdlab_accel_share {
	int32_t pid, fd;
	uint64_t size;
};

struct srdlab_accel_location {
	int node;
	int domain, bus; /* PCI */
};

EXPORT int srdlab_accel_count(void);
EXPORT struct srdlab_accel_location srdlab_accel_location(int device);
EXPORT int srdlab_accel_allocate(uint64_t size, uint64_t *address);
EXPORT int srdlab_accel_free(uint64_t address);
/* The second address of a byte; 0 if it is in no buffer. */
EXPORT uint64_t srdlab_accel_backing(uint64_t address);
EXPORT int srdlab_accel_export_dmabuf(uint64_t address, uint64_t size, int *fd);
EXPORT int srdlab_accel_share(uint64_t address, struct srdlab_accel_share *share);
EXPORT int srdlab_accel_import(const struct srdlab_accel_share *share, uint64_t *address);

/* For CUDA's VMM API: memory, addresses, and a buffer that maps one at the other. The caller keeps fd and addresses. */
EXPORT int srdlab_accel_create(uint64_t size, int *fd);
EXPORT int srdlab_accel_reserve(uint64_t size, uint64_t alignment, uint64_t *address);
EXPORT int srdlab_accel_map(int fd, uint64_t address, uint64_t size);
EXPORT int srdlab_accel_unmap(uint64_t address);

/* A mapping of part of an exported buffer that the CPU can use, and which keeps the memory alive. */
EXPORT int srdlab_accel_map_dmabuf(int fd, uint64_t offset, uint64_t length, void **mapping);

#endif
