/* From Linux 6.11 on, an ioctl finds one mapping. Older kernels only list them all, as text. */
#include "device/mappings.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "util/util.h"

/* Up to this size, faulting the pages in is quicker than reading the list of mappings as text. */
#define POPULATE_LIMIT (256 << 10)
#define HUGE_PAGE_SIZE (2 << 20)

/* The kernel's procmap_query and pm_scan_arg, which older headers lack. */
struct vma_query {
	uint64_t size, flags, address;
	uint64_t start, end, permissions, page_size, offset, inode;
	uint32_t major, minor;
	uint64_t unused[3];
};
#define VMA_QUERY _IOWR('f', 17, struct vma_query)
enum { VMA_READABLE = 0x1, VMA_WRITABLE = 0x2, VMA_SHARED = 0x8, VMA_COVERING_OR_NEXT = 0x10 };

struct page_scan {
	uint64_t size, flags, start, end, walk_end;
	uint64_t regions, max_regions, max_pages;
	uint64_t inverted, required, any_of, returned;
};
#define PAGE_SCAN _IOWR('f', 16, struct page_scan)
enum { PAGE_SCAN_HUGE = 0x40 };

static _Atomic bool kernel_lacks_query;

/* Raw calls throughout, which are no cancellation points and pass no hook. */
static long open_to_read(const char *path)
{
	return syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
}

bool sim_mappings_open(struct mapping_list *list, bool detailed)
{
	list->fd = open_to_read(detailed ? "/proc/thread-self/smaps" : "/proc/thread-self/maps");
	list->detailed = detailed;
	list->as_text = detailed || load_relaxed(&kernel_lacks_query);
	list->taken = list->filled = 0;
	return list->fd >= 0;
}

void sim_mappings_close(struct mapping_list *list)
{
	syscall(SYS_close, list->fd);
}

/* Cuts a line short that does not fit. */
static bool read_line(struct mapping_list *list, char *line, size_t size)
{
	for (size_t length = 0;; length += length < size - 1) {
		if (list->taken == list->filled) {
			const long count = syscall(SYS_read, list->fd, list->text, sizeof(list->text));

			if (count <= 0)
				return false;
			list->taken = 0;
			list->filled = count;
		}
		line[length] = list->text[list->taken++];
		if (line[length] == '\n') {
			line[length] = '\0';
			return true;
		}
	}
}

static char *after_prefix(char *line, const char *prefix)
{
	return strncmp(line, prefix, strlen(prefix)) ? NULL : line + strlen(prefix);
}

/* A mapping's line is "START-END PERMISSIONS OFFSET MAJOR:MINOR INODE NAME". Its details end with its flags. */
static bool read_mapping(struct mapping_list *list, struct mapping *mapping)
{
	char line[256], *rest;
	unsigned int major;

	if (!read_line(list, line, sizeof(line)))
		return false;
	*mapping = (struct mapping){ .start = strtoull(line, &rest, 16) };
	mapping->end = strtoull(rest + 1, &rest, 16);
	mapping->readable = rest[1] == 'r';
	mapping->writable = rest[2] == 'w';
	mapping->shared = rest[4] == 's';
	mapping->offset = strtoull(rest + sizeof(" rwxs"), &rest, 16);
	major = strtoul(rest, &rest, 16);
	if (*rest != ':')
		return false;
	mapping->device = makedev(major, strtoul(rest + 1, &rest, 16));
	mapping->inode = strtoull(rest, NULL, 10);

	while (list->detailed && read_line(list, line, sizeof(line))) {
		const char *kib = after_prefix(line, "KernelPageSize:"), *flags = after_prefix(line, "VmFlags:");

		if (kib)
			mapping->page_size = strtoull(kib, NULL, 10) << 10;
		if (flags) {
			mapping->dont_fork = strstr(flags, " dc");
			break;
		}
	}
	return true;
}

/* Returns 0, ENOENT past the last mapping, or another errno if the kernel does not know the request. */
static int query_mapping(const struct mapping_list *list, uint64_t address, struct mapping *mapping)
{
	struct vma_query query = { .size = sizeof(query), .flags = VMA_COVERING_OR_NEXT, .address = address };

	if (syscall(SYS_ioctl, list->fd, VMA_QUERY, &query))
		return errno;
	*mapping = (struct mapping){
		.start = query.start,
		.end = query.end,
		.offset = query.offset,
		.device = makedev(query.major, query.minor),
		.inode = query.inode,
		.page_size = query.page_size,
		.readable = query.permissions & VMA_READABLE,
		.writable = query.permissions & VMA_WRITABLE,
		.shared = query.permissions & VMA_SHARED,
	};
	return 0;
}

bool sim_mappings_next(struct mapping_list *list, uint64_t address, struct mapping *mapping)
{
	*mapping = (struct mapping){ 0 };
	if (!list->as_text) {
		const int error = query_mapping(list, address, mapping);

		if (!error || error == ENOENT)
			return !error;
		store_relaxed(&kernel_lacks_query, true);
		list->as_text = true;
	}
	while (read_mapping(list, mapping))
		if (mapping->end > address)
			return true;
	return false;
}

/* The smallest page size of the mappings that hold the range; 0 if they leave a gap or forbid the access. */
static uint64_t check_mappings(uint64_t start, uint64_t end, bool writable, bool detailed)
{
	const uint64_t small_page = sysconf(_SC_PAGESIZE);
	uint64_t address = start, page_size = UINT64_MAX;
	bool may_be_huge = !detailed;
	struct mapping_list list;
	struct mapping mapping;

	/* To be out of descriptors is no reason to fail a registration. */
	if (!sim_mappings_open(&list, detailed))
		return small_page;
	while (address < end && sim_mappings_next(&list, address, &mapping) && mapping.start <= address &&
	       mapping.readable && (mapping.writable || !writable)) {
		may_be_huge &= !mapping.page_size && mapping.inode && !((mapping.start | mapping.end) % HUGE_PAGE_SIZE);
		page_size = MIN(page_size, mapping.page_size ?: small_page);
		address = mapping.end;
	}
	sim_mappings_close(&list);
	if (address < end)
		return 0;
	return may_be_huge ? check_mappings(start, end, writable, true) : page_size;
}

/* Searches for one page that is not huge. Before Linux 6.7 the search fails. */
static bool is_transparently_huge(uint64_t start, uint64_t end)
{
	uint64_t region[3];
	struct page_scan scan = {
		.size = sizeof(scan),
		.start = start,
		.end = end,
		.regions = (uintptr_t)region,
		.max_regions = 1,
		.max_pages = 1,
		.inverted = PAGE_SCAN_HUGE,
		.required = PAGE_SCAN_HUGE,
	};
	const long fd = open_to_read("/proc/thread-self/pagemap");
	const bool is_huge = fd >= 0 && !syscall(SYS_ioctl, fd, PAGE_SCAN, &scan);

	if (fd >= 0)
		syscall(SYS_close, fd);
	return is_huge;
}

static bool populate(uint64_t start, uint64_t end, bool writable)
{
	return !madvise(as_pointer(start), end - start, writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ);
}

/*
 * Checks a range without the list, and without faulting all of it in. False if that cannot be done.
 *
 * Asked to grow a range in place, mremap() fails with ENOMEM only if the range is within one mapping of small pages,
 * and what follows is taken. Here the range's last page follows. A mapping's first page has the protection of all.
 */
static bool probe_mapping(uint64_t start, uint64_t end, bool writable, uint64_t small_page)
{
	const uint64_t last = align_up(end, small_page) - small_page;

	return populate(last, end, writable) &&
	       syscall(SYS_mremap, start, last - start, last - start + small_page, 0L) < 0 && errno == ENOMEM &&
	       populate(start, start + small_page, writable);
}

uint64_t sim_mappings_pin_size(uint64_t address, uint64_t length, bool writable)
{
	const uint64_t small_page = sysconf(_SC_PAGESIZE);
	const uint64_t start = address - address % small_page, end = address + length;
	const bool populated = length <= POPULATE_LIMIT && populate(start, end, writable);
	const bool list_is_slow = load_relaxed(&kernel_lacks_query);
	uint64_t page_size = small_page;

	if (populated && (end - start <= small_page || list_is_slow))
		return small_page;
	if (!list_is_slow || length <= POPULATE_LIMIT || !probe_mapping(start, end, writable, small_page))
		page_size = check_mappings(start, end, writable, false);
	if (page_size == small_page && length >= HUGE_PAGE_SIZE && is_transparently_huge(start, end))
		return HUGE_PAGE_SIZE;
	return page_size;
}
