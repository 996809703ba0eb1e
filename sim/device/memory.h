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

static inline bool memory_copy(void *to, const void *from, size_t length, bool careful)
{
	if (careful)
		return memory_copy_carefully(to, from, length);
	memcpy(to, from, length);
	return true;
}

#endif
