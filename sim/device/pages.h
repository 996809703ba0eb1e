/*
 * Pinned pages. A card keeps using the pages that an MR had when it was registered. The model reaches memory by
 * address, so it notes where a process has replaced those pages since, and refuses to go there.
 *
 *     a hook on munmap()                        the card, in any process
 *     sim_pages_freeze()                        keeps out of the MRs in the range
 *     the system call
 *     sim_pages_replace()
 *     sim_pages_thaw()                          sim_pages_find_replacement() refuses the range
 *
 * An MR keeps its pages in two cases that look like a replacement. It follows an mremap() of all of them, for as long
 * as its old address stays free: a key that is used beside other memory there is what a stale MR cache gives. And it
 * regains shared memory that is mapped again at the same address.
 *
 * The hooks run inside free(), in any thread, while others are in the engine. So what they call here neither
 * allocates nor needs the engine to itself.
 */
#ifndef SIM_DEVICE_PAGES_H
#define SIM_DEVICE_PAGES_H

#include <sys/queue.h>

#include "device/interval_tree.h"
#include "device/model.h"

/* For a process, beside the first one of each MR. */
#define MAX_REPLACEMENTS 8192

struct engine;
struct mr;

enum replacing_call {
	REPLACED_BY_MUNMAP,
	REPLACED_BY_MMAP,
	REPLACED_BY_MREMAP,
	REPLACED_BY_MADVISE,
	REPLACED_BY_BRK,
	REPLACED_BY_SHMAT,
	REPLACED_BY_SHMDT,
	REPLACED_BY_FORK,
} __attribute__((packed));

/* Whole pages that a call has replaced. Other processes read these without a lock. */
struct replacement {
	_Atomic uint64_t start, end;
	_Atomic uint32_t next; /* of the same MR: 1 + its index in the owner's pool, or 0 */
	enum replacing_call call;
	bool by_libc; /* and not by the program directly */
};

/* Where an MR's first page is in the shared object that holds them all. device is 0 if there is no such object. */
struct backing {
	uint64_t device, inode, offset;
};

/* The MRs of host memory that a process has. */
struct pins {
	_Atomic bool locked;
	struct interval *_Atomic root; /* of those that have pages left, or may regain them */
	LIST_HEAD(, mr) moved;	       /* those whose old address is still free */
	_Atomic bool has_moved;	       /* that list may have any */
	_Atomic bool has_overflowed;   /* a replacement has found the pool empty, and is forgotten */
	uint64_t registrations;
	uint64_t bytes; /* what counts against memlock */
	uint32_t pool_used, first_free;
};

void sim_pages_pin(struct engine *engine, struct mr *mr);
void sim_pages_unpin(struct engine *engine, struct mr *mr);

/* Whether an MR of this process has pages in the range. False in a child, whose engine is still its parent's. */
bool sim_pages_are_pinned(struct engine *engine, uint64_t start, uint64_t end);
/*
 * Waits for peers' copies that are under way in the range, and lets nothing into its MRs until the thaw.
 * Returns the count of registrations so far: another thread may map and register the range again at once.
 */
uint64_t sim_pages_freeze(struct engine *engine, uint64_t start, uint64_t end);
/* For peers, before they resolve a key. The inbox is that of the MR's owner, and mr may be NULL. */
bool sim_pages_are_frozen(const struct inbox *inbox, const struct mr *mr);
/* Notes the replacement in the MRs that it overlaps, of those that were among that many registrations. */
void sim_pages_replace(struct engine *engine, const struct replacement *replacement, uint64_t registrations);
/* The same for pages that are now at another address. MRs that do not lie within the range are left as they are. */
void sim_pages_move(struct engine *engine, uint64_t start, uint64_t end, uint64_t to, uint64_t registrations);
/* Before the range is unmapped, and after shared memory has been mapped there. */
void sim_pages_note_backing(struct engine *engine, uint64_t start, uint64_t end);
void sim_pages_regain(struct engine *engine, uint64_t start, uint64_t end);
void sim_pages_thaw(struct engine *engine);
/* After any call that maps memory: a moved MR whose old address is taken counts as replaced. */
void sim_pages_check_moved(struct engine *engine);
/* What fork() does on a kernel without copy-on-fork. */
void sim_pages_share_with_child(struct engine *engine);

/* What has replaced any of these bytes of an MR, at its owner's address; NULL if they are still the pinned ones. */
__attribute__((cold)) const struct replacement *sim_pages_find_replacement(struct model *model, const struct mr *mr,
									   uint64_t address, uint64_t length);
const char *sim_replacing_call_name(enum replacing_call call);

#endif
