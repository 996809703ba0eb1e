/* Which pages each system call replaces. A call that touches no registered page costs one search of a tree. */
#include "preload/memory_calls.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/statfs.h>
#include <sys/syscall.h>

#include "device/mappings.h"
#include "preload/driver.h"
#include "preload/run.h"
#include "preload/shared_mappings.h"

#ifndef MADV_DONTNEED_LOCKED
#define MADV_DONTNEED_LOCKED 24
#endif
#ifndef MADV_GUARD_INSTALL
#define MADV_GUARD_INSTALL 102
#endif

#define MAX_RANGES 2

struct range {
	uint64_t start, end;
};

/* What a call will replace if it succeeds. */
struct change {
	enum replacing_call call;
	struct range ranges[MAX_RANGES];
	bool spares_shared; /* a shared mapping gets the same pages back */
};

static struct range whole_pages(uint64_t address, uint64_t length)
{
	const uint64_t page_size = sim_driver.engine.fabric->page_size;

	return (struct range){ address - address % page_size, align_up(address + length, page_size) };
}

/* MADV_FREE is not among these: the kernel reclaims no page that is pinned. */
static struct change foresee_madvise(uint64_t address, uint64_t length, int advice)
{
	const bool discards = advice == MADV_DONTNEED || advice == MADV_DONTNEED_LOCKED || advice == MADV_GUARD_INSTALL;

	if (!discards && advice != MADV_REMOVE)
		return (struct change){ 0 };
	return (struct change){ REPLACED_BY_MADVISE, { whole_pages(address, length) }, .spares_shared = discards };
}

static struct change foresee_brk(uint64_t new_break)
{
	const uint64_t page_size = sim_driver.engine.fabric->page_size;
	const uint64_t old_break = new_break ? sim_raw_call(&(struct system_call){ .number = SYS_brk }) : 0;

	return (struct change){ REPLACED_BY_BRK,
				.ranges = { { align_up(new_break, page_size), align_up(old_break, page_size) } } };
}

static struct change foresee_shmat(int id, uint64_t address, int flags)
{
	struct shmid_ds segment;

	if (!(flags & SHM_REMAP) || shmctl(id, IPC_STAT, &segment))
		return (struct change){ 0 };
	return (struct change){ REPLACED_BY_SHMAT,
				.ranges = { whole_pages(whole_pages(address, 0).start, segment.shm_segsz) } };
}

/* mprotect() may have split the segment into several mappings. Their inode number is the segment's id. */
static struct change foresee_shmdt(uint64_t address)
{
	struct range segment = { address, address };
	struct mapping_list list;
	struct mapping mapping;
	struct shmid_ds status;

	if (!sim_mappings_open(&list, false))
		return (struct change){ 0 };
	if (sim_mappings_next(&list, address, &mapping) && mapping.start == address) {
		const uint64_t id = mapping.inode;
		const uint64_t size = shmctl((int)id, IPC_STAT, &status) ? mapping.end - address : status.shm_segsz;

		do
			segment.end = mapping.end;
		while (segment.end - address < size && sim_mappings_next(&list, segment.end, &mapping) &&
		       mapping.start == segment.end && mapping.shared && mapping.inode == id);
	}
	sim_mappings_close(&list);
	return (struct change){ REPLACED_BY_SHMDT, .ranges = { segment } };
}

/* The guard cannot save a thread that blocks SIGSEGV, so the card stops relying on it. The pages stay. */
static struct change foresee_mprotect(struct range range, int protection)
{
	if (!(protection & PROT_WRITE) && sim_pages_are_pinned(&sim_driver.engine, range.start, range.end))
		store_relaxed(&sim_driver.avoids_faults, true);
	return (struct change){ 0 };
}

static struct change foresee(const struct system_call *call)
{
	const uint64_t *arguments = call->arguments;
	const struct range first = whole_pages(arguments[0], arguments[1]), none = { 0 };

	switch (call->number) {
	case SYS_munmap:
		return (struct change){ REPLACED_BY_MUNMAP, .ranges = { first } };
	case SYS_mmap:
		return (struct change){ REPLACED_BY_MMAP, .ranges = { arguments[3] & MAP_FIXED ? first : none } };
	case SYS_mremap:
		/* A mapping that may only grow in place keeps its pages. */
		if (!(int)arguments[3] && arguments[2] >= arguments[1])
			return (struct change){ 0 };
		return (struct change){ REPLACED_BY_MREMAP,
					.ranges = { first, arguments[3] & MREMAP_FIXED ?
								   whole_pages(arguments[4], arguments[2]) :
								   none } };
	case SYS_madvise:
		return foresee_madvise(arguments[0], arguments[1], (int)arguments[2]);
	case SYS_mprotect:
		return foresee_mprotect(first, (int)arguments[2]);
	case SYS_brk:
		return foresee_brk(arguments[0]);
	case SYS_shmat:
		return foresee_shmat((int)arguments[0], arguments[1], (int)arguments[2]);
	default:
		return foresee_shmdt(arguments[0]);
	}
}

static bool took_effect(const struct system_call *call, long result)
{
	if (call->number == SYS_brk)
		return (uint64_t)result == call->arguments[0];
	/* madvise() fails for a gap in its range only after it has done the rest. */
	return !sim_call_failed(result) || (call->number == SYS_madvise && result == -ENOMEM);
}

static void replace_private(const struct replacement *whole, uint64_t registrations)
{
	struct replacement part = { .call = whole->call, .by_libc = whole->by_libc };
	struct mapping_list list;
	struct mapping mapping;

	if (!sim_mappings_open(&list, false))
		return;
	for (uint64_t next = whole->start; next < whole->end && sim_mappings_next(&list, next, &mapping);
	     next = mapping.end) {
		part.start = MAX(next, mapping.start);
		part.end = MIN(whole->end, mapping.end);
		if (!mapping.shared)
			sim_pages_replace(&sim_driver.engine, &part, registrations);
	}
	sim_mappings_close(&list);
}

static void note_range(const struct system_call *call, const struct change *change, struct range range,
		       uint64_t registrations)
{
	const struct replacement replacement = { range.start, range.end, .call = change->call,
						 .by_libc = call->by_libc };

	if (change->spares_shared && range.start < range.end)
		replace_private(&replacement, registrations);
	else
		sim_pages_replace(&sim_driver.engine, &replacement, registrations);
}

static void note_change(const struct system_call *call, struct change *change, long result, uint64_t registrations)
{
	const uint64_t *arguments = call->arguments;

	note_range(call, change, change->ranges[1], registrations);
	if (call->number == SYS_mremap) {
		const struct range kept = whole_pages(arguments[0], MIN(arguments[1], arguments[2]));

		/* A mapping that has not moved has lost only what it shrank by. */
		if ((uint64_t)result == arguments[0])
			change->ranges[0].start = kept.end;
		else
			sim_pages_move(&sim_driver.engine, kept.start, kept.end, result, registrations);
	}
	note_range(call, change, change->ranges[0], registrations);
}

/* Only where an inode number is proof of the same pages: a disk's file system gives a new file an old number. */
static void note_shared_memory(const struct system_call *call, uint64_t address)
{
	const uint64_t *arguments = call->arguments;
	struct shmid_ds segment;
	struct statfs system;

	if (call->number == SYS_shmat && !shmctl((int)arguments[0], IPC_STAT, &segment))
		sim_pages_regain(&sim_driver.engine, address, address + segment.shm_segsz);
	if (call->number == SYS_mmap && (arguments[3] & (MAP_SHARED | MAP_ANONYMOUS)) == MAP_SHARED &&
	    sim_pages_are_pinned(&sim_driver.engine, address, address + arguments[1]) &&
	    !fstatfs((int)arguments[4], &system) && (system.f_type == TMPFS_MAGIC || system.f_type == HUGETLBFS_MAGIC))
		sim_pages_regain(&sim_driver.engine, address, address + arguments[1]);
}

/* The kernel picks only addresses that are free, so an MR there has lost its pages to a call that no hook saw. */
static void note_new_mapping(uint64_t address, uint64_t length)
{
	const struct range range = whole_pages(address, length);

	if (sim_pages_are_pinned(&sim_driver.engine, range.start, range.end))
		sim_pages_replace(&sim_driver.engine,
				  &(struct replacement){ range.start, range.end, .call = REPLACED_BY_MMAP },
				  UINT64_MAX);
}

/* The note is a symlink to the reason, beside those of shared_mappings.c. */
void sim_note_unwatched(const char *reason)
{
	const struct run *run = sim_run_get();
	char path[MAX_RUN_PATH + sizeof("/../mapped/unwatched.4294967295")];

	snprintf(path, sizeof(path), "%s/../mapped/unwatched.%u", run->root, run->node);
	sim_raw_call(&(struct system_call){ .number = SYS_symlinkat,
					    .arguments = { (uintptr_t)reason, AT_FDCWD, (uintptr_t)path } });
}

static long call_and_tell_card(const struct system_call *call)
{
	struct engine *engine = &sim_driver.engine;
	const int saved_errno = errno;
	uint64_t registrations = 0;
	struct change change;
	int freezes = 0;
	long result;

	change = foresee(call);
	for (const struct range *range = change.ranges; range < change.ranges + MAX_RANGES; range++) {
		if (!sim_pages_are_pinned(engine, range->start, range->end))
			continue;
		registrations = sim_pages_freeze(engine, range->start, range->end);
		freezes++;
		/* libc's allocator has no shared memory. */
		if (!call->by_libc)
			sim_pages_note_backing(engine, range->start, range->end);
		/* A card has put these messages into the old pages already. */
		if (sim_inbox_overlaps(engine->model, engine->inbox, range->start, range->end - range->start))
			sim_driver_drain_inbox();
	}
	result = sim_raw_call(call);
	if (freezes && took_effect(call, result))
		note_change(call, &change, result, registrations);
	else if (call->number == SYS_mmap && !(call->arguments[3] & MAP_FIXED) && took_effect(call, result))
		note_new_mapping(result, call->arguments[1]);
	if (took_effect(call, result))
		note_shared_memory(call, result);
	sim_pages_check_moved(engine);
	while (freezes--)
		sim_pages_thaw(engine);
	if (load_relaxed(&engine->pins.has_overflowed) && atomic_exchange(&engine->pins.has_overflowed, false))
		sim_note_unwatched("a process made more holes in its MRs than the model keeps");
	errno = saved_errno;
	return result;
}

long sim_memory_call(const struct system_call *call)
{
	const long result = load_acquire(&sim_driver.attached) ? call_and_tell_card(call) : sim_raw_call(call);

	if (!sim_call_failed(result))
		sim_shared_mappings_note(call);
	return result;
}
