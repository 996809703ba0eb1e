#include "device/memory.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "fabric/util.h"

/* Up to this size, faulting the pages in is quicker than reading the list of mappings. */
#define POPULATE_LIMIT (256 << 10)

int memory_copy_remote(uint32_t tid, uint64_t remote, void *local, size_t length, bool write)
{
	const struct iovec here = { local, length }, there = { as_pointer(remote), length };
	/* A raw call, since to a sanitizer DMA is none of the program's doing. */
	const long copied = syscall(write ? SYS_process_vm_writev : SYS_process_vm_readv, tid, &here, 1, &there, 1, 0);

	if (copied >= 0)
		return (size_t)copied == length ? 0 : EFAULT;
	return errno == EFAULT || errno == ESRCH ? errno : EPERM;
}

bool memory_copy_carefully(void *to, const void *from, size_t length)
{
	const int saved_errno = errno;
	const int error = memory_copy_remote(syscall(SYS_gettid), (uintptr_t)from, to, length, false);

	errno = saved_errno;
	if (error == EPERM)
		memcpy(to, from, length);
	return error != EFAULT;
}

static bool mappings_cover(uint64_t start, uint64_t end, bool writable)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char *line = NULL, *rest;
	size_t size = 0;

	/* Out of descriptors: the benefit of the doubt. */
	if (!maps)
		return true;
	while (start < end && getline(&line, &size, maps) > 0) {
		const uint64_t low = strtoull(line, &rest, 16), high = strtoull(rest + 1, &rest, 16);

		if (high <= start)
			continue;
		if (low > start || rest[1] != 'r' || (writable && rest[2] != 'w'))
			break;
		start = high;
	}
	free(line);
	fclose(maps);
	return start >= end;
}

bool memory_is_pinnable(uint64_t address, uint64_t length, bool writable)
{
	const uint64_t lead = address % sysconf(_SC_PAGESIZE);

	if (length <= POPULATE_LIMIT &&
	    !madvise(as_pointer(address - lead), lead + length, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ))
		return true;
	return mappings_cover(address, address + length, writable);
}
