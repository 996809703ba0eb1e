/* The card's access to programs' memory. */
#ifndef SIM_DEVICE_MEMORY_H
#define SIM_DEVICE_MEMORY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Copies to or from another process. Returns 0, EFAULT for unmapped memory, ESRCH, or EPERM where that is denied. */
int memory_copy_remote(uint32_t tid, uint64_t remote, void *local, size_t length, bool write);
/* Copies within this process; false if either side is not mapped. */
bool memory_copy_carefully(void *to, const void *from, size_t length);
/* Whether the kernel would agree to pin these pages. */
bool memory_is_pinnable(uint64_t address, uint64_t length, bool writable);

/*
 * Lets memory_copy_quickly() recover from unmapped memory, for as long as the program installs no SIGSEGV handler of
 * its own. Any other fault goes on to the handler that was there before.
 */
void memory_guard_copies(void);
bool memory_copy_quickly(void *to, const void *from, size_t length);

static inline bool memory_copy(void *to, const void *from, size_t length, bool careful)
{
	return careful ? memory_copy_carefully(to, from, length) : memory_copy_quickly(to, from, length);
}

#endif
