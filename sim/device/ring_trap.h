/*
 * Learning which address of a ring the program reads next. The read waits, in a page fault that a userfaultfd reports,
 * until the trap is lifted. No signal is involved, so signal masks and debuggers do not notice.
 */
#ifndef SIM_DEVICE_RING_TRAP_H
#define SIM_DEVICE_RING_TRAP_H

#include <stdbool.h>
#include <stddef.h>

struct ring_trap {
	bool is_set;
	int fd;
	const char *ring; /* the program's mapping of shared memory */
	size_t size;
};

/* Only pages that are not in the page tables trap. False where userfaultfd is forbidden, or older than Linux 5.18's. */
bool sim_ring_trap_set(struct ring_trap *trap, const void *ring, size_t size);
/* Whether a read is waiting, and at which offset in the ring. */
bool sim_ring_trap_has_caught(const struct ring_trap *trap, size_t *offset);
void sim_ring_trap_lift(struct ring_trap *trap);

#endif
