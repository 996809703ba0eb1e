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

struct srdlab_accel_buffer {
	uint64_t address, size;
	uint64_t backing, mapped_size;
	uint64_t id;
	void *vmm_handle; /* as given to srdlab_accel_map(); NULL for any other buffer */
	int device;
};

/* Lets another process of the run map a buffer. It fits CUDA's 64-byte IPC handle. */
struct srdlab_accel_share {
	int32_t pid, fd, device;
	uint64_t size;
};

struct srdlab_accel_pci {
	int domain, bus;
};

EXPORT int srdlab_accel_count(void);
EXPORT struct srdlab_accel_pci srdlab_accel_pci(int device);
/* The calling thread's current device. */
EXPORT int *srdlab_accel_current(void);
EXPORT int srdlab_accel_allocate(uint64_t size, uint64_t *address);
EXPORT int srdlab_accel_free(uint64_t address);
EXPORT bool srdlab_accel_find(uint64_t address, struct srdlab_accel_buffer *buffer);
/* Either address may be host memory. */
EXPORT int srdlab_accel_copy(uint64_t to, uint64_t from, uint64_t size);
EXPORT int srdlab_accel_fill(uint64_t address, uint8_t value, uint64_t size);
EXPORT int srdlab_accel_export_dmabuf(uint64_t address, uint64_t size, int *fd);
EXPORT int srdlab_accel_share(uint64_t address, struct srdlab_accel_share *share);
EXPORT int srdlab_accel_import(const struct srdlab_accel_share *share, uint64_t *address);

/* For CUDA's VMM API: memory, addresses, and a buffer that maps one at the other. The caller keeps fd and addresses. */
EXPORT int srdlab_accel_create(uint64_t size, int *fd);
EXPORT int srdlab_accel_reserve(uint64_t size, uint64_t alignment, uint64_t *address);
EXPORT int srdlab_accel_map(int fd, uint64_t address, uint64_t size, int device, void *vmm_handle);
EXPORT int srdlab_accel_unmap(uint64_t address);

/* A mapping of part of an exported buffer that the CPU can use, and which keeps the memory alive. */
EXPORT int srdlab_accel_map_dmabuf(int fd, uint64_t offset, uint64_t length, void **mapping);

#endif
