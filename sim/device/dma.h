/* DMA: the card's access to programs' memory, which must survive a buffer that has been unmapped. */
#ifndef SIM_DEVICE_DMA_H
#define SIM_DEVICE_DMA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Copies to or from another process. Returns 0, EFAULT for unmapped memory, ESRCH, or EPERM where that is denied. */
int sim_dma_copy_remote(uint32_t tid, uint64_t remote, void *local, size_t length, bool write);
/* Copies within this process; false if either side is not mapped. */
bool sim_dma_copy_by_syscall(void *to, const void *from, size_t length);
/* Whether the kernel would agree to pin these pages. */
bool sim_dma_is_pinnable(uint64_t address, uint64_t length, bool writable);

/*
 * Lets sim_dma_copy_guarded() recover from unmapped memory, for as long as the program installs no SIGSEGV handler of
 * its own. Any other fault goes on to the handler that was there before.
 */
void sim_dma_install_guard(void);
bool sim_dma_copy_guarded(void *to, const void *from, size_t length);

static inline bool sim_dma_copy(void *to, const void *from, size_t length, bool copy_by_syscall)
{
	return copy_by_syscall ? sim_dma_copy_by_syscall(to, from, length) : sim_dma_copy_guarded(to, from, length);
}

#endif
