/*
 * A page that a guard region has discarded is either still absent, or has come back by a page fault. An MR is therefore
 * intact if its pages are present and the process has had no fault since the last check, as is usual in a program's
 * steady state. Otherwise only smaps can tell: from Linux 6.19 on, it marks each mapping that has ever had a guard.
 */
#include "mr/guard.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "mr/mappings.h"

#ifndef MADV_GUARD_INSTALL
#define MADV_GUARD_INSTALL 102
#endif

#define PAGES_PER_MINCORE 2048
/* To read smaps walks every page table up to the MR. Past these limits, registering again costs less. */
#define MAX_MAPPINGS 4096
#define MAX_RESIDENT_SIZE(mr_size) ((256UL << 20) + 16 * (mr_size))

enum marking { UNMARKED, MARKED, UNKNOWN };

static bool kernel_has_guards;
static _Atomic bool smaps_can_tell;

static uint64_t count_faults(void)
{
	struct rusage usage;

	getrusage(RUSAGE_SELF, &usage);
	return usage.ru_minflt + usage.ru_majflt;
}

static bool is_present(uintptr_t start, uintptr_t end)
{
	const size_t page_size = sysconf(_SC_PAGESIZE);
	unsigned char pages[PAGES_PER_MINCORE];

	for (start = align_down(start, page_size); start < end; start += sizeof(pages) * page_size) {
		const size_t count = MIN(howmany(end - start, page_size), sizeof(pages));

		if (mincore(as_pointer(start), count * page_size, pages))
			return false;
		for (size_t i = 0; i < count; i++)
			if (!(pages[i] & 1))
				return false;
	}
	return true;
}

static size_t resident_size(void)
{
	FILE *statm = fopen("/proc/self/statm", "re");
	char line[128];
	const char *resident = statm && fgets(line, sizeof(line), statm) ? strchr(line, ' ') : NULL;

	if (statm)
		fclose(statm);
	return resident ? strtoull(resident, NULL, 10) * sysconf(_SC_PAGESIZE) : SIZE_MAX;
}

static enum marking marking_of(uintptr_t start, uintptr_t end)
{
	FILE *smaps = fopen("/proc/self/smaps", "re");
	struct srd_mapping mapping = { 0 }, next;
	enum marking marking = UNKNOWN;
	size_t count = 0, size = 0;
	char *line = NULL;

	while (smaps && marking == UNKNOWN && count <= MAX_MAPPINGS && getline(&line, &size, smaps) > 0) {
		if (srd_mapping_parse(line, &next)) {
			mapping = next;
			count++;
		} else if (mapping.end > start && !strncmp(line, "VmFlags:", strlen("VmFlags:"))) {
			marking = strstr(line, " gu") ? MARKED : mapping.end >= end ? UNMARKED : UNKNOWN;
		}
	}
	if (count > MAX_MAPPINGS)
		smaps_can_tell = false;
	free(line);
	if (smaps)
		fclose(smaps);
	return marking;
}

/* The trial page is shared, so that it merges with no mapping of the application's, which would get the mark too. */
static void try_smaps(void)
{
	const size_t page_size = sysconf(_SC_PAGESIZE);
	void *page = mmap(NULL, page_size, PROT_READ, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	if (page == MAP_FAILED)
		return;
	smaps_can_tell = !madvise(page, page_size, MADV_GUARD_INSTALL) &&
			 marking_of((uintptr_t)page, (uintptr_t)page + page_size) == MARKED;
	munmap(page, page_size);
}

static bool has_never_had_guards(const struct srd_mr *mr)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	if (resident_size() > MAX_RESIDENT_SIZE(mr->end - mr->start))
		return false;
	pthread_once(&once, try_smaps);
	return smaps_can_tell && marking_of(mr->start, mr->end) == UNMARKED;
}

static void try_guards(void)
{
	kernel_has_guards = !madvise(NULL, 0, MADV_GUARD_INSTALL);
}

void srd_guard_start_watching(struct srd_mr *mr)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, try_guards);
	mr->fault_count = count_faults();
}

bool srd_guard_has_spared(struct srd_mr *mr, uintptr_t start, uintptr_t end)
{
	if (!kernel_has_guards || (count_faults() == mr->fault_count && is_present(start, end)))
		return true;
	mr->fault_count = count_faults();
	return has_never_had_guards(mr);
}
