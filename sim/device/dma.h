/* DMA: the card's access to programs' memory, which must survive a buffer that the CPU cannot reach. */
#ifndef SIM_DEVICE_DMA_H
#define SIM_DEVICE_DMA_H

#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "fabric/fabric.h"

/* The least length for which sim_dma_stream() pays. */
#define DMA_STREAM_MIN 2048

/* Copies to or from another process. Returns 0, EFAULT for unmapped memory, ESRCH, or EPERM where that is denied. */
int sim_dma_copy_remote(uint32_t tid, const struct shared_iovec *remote, void *local, size_t length, bool write);
/* These two copy within this process, and return false if either side faults. */
bool sim_dma_copy_by_syscall(void *to, const void *from, size_t length);
bool sim_dma_copy_guarded(void *to, const void *from, size_t length);
/* As sim_dma_copy_guarded(), and meanwhile fetches as many bytes at `next`, where the next copy is likely to go. */
bool sim_dma_stream(void *to, const void *from, size_t length, uint64_t next);
/* For the handler of SIGSEGV and SIGBUS. Does not return if the fault is in a guarded copy. */
void sim_dma_recover(const siginfo_t *info, const ucontext_t *context);
/* These two reach memory whatever its protection. */
__attribute__((cold)) bool sim_dma_force_read(void *to, uint64_t address, size_t length);
__attribute__((cold)) bool sim_dma_force_write(uint64_t address, const void *from, size_t length);

static inline bool sim_dma_copy(void *to, const void *from, size_t length, bool copy_by_syscall)
{
	return copy_by_syscall ? sim_dma_copy_by_syscall(to, from, length) : sim_dma_copy_guarded(to, from, length);
}

/* A card reaches pinned pages that the program has since protected, as garbage collectors do. */

static inline bool sim_dma_read(void *to, uint64_t address, size_t length, bool copy_by_syscall)
{
	return sim_dma_copy(to, as_pointer(address), length, copy_by_syscall) ||
	       sim_dma_force_read(to, address, length);
}

static inline bool sim_dma_write(uint64_t address, const void *from, size_t length, bool copy_by_syscall)
{
	return sim_dma_copy(as_pointer(address), from, length, copy_by_syscall) ||
	       sim_dma_force_write(address, from, length);
}

#endif
