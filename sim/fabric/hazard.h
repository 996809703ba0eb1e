/*
 * Hazard pointers keep memory in place while another process works in it. That process points its hazard at an object
 * in the fabric, and then checks that the object is still valid. Whoever invalidates the object then looks for hazards.
 */
#ifndef SIM_FABRIC_HAZARD_H
#define SIM_FABRIC_HAZARD_H

#include "fabric/fabric.h"

static inline void sim_hazard_set(struct fabric *fabric, _Atomic uint64_t *hazard, const void *object)
{
	atomic_store(hazard, (const char *)object - (const char *)fabric);
	atomic_thread_fence(memory_order_seq_cst);
}

static inline void sim_hazard_clear(_Atomic uint64_t *hazard)
{
	store_release(hazard, 0);
}

/* Whether a live process has a hazard on any of these bytes. */
bool sim_hazard_is_within(struct fabric *fabric, const void *start, size_t size);

/* Sets the hazard for a system call that copies that many bytes, and that is given self->remote_iov as it stands. */
void sim_hazard_begin_copy(struct fabric *fabric, struct process *self, const void *object, size_t length);
/* Returns once no such copy for the object is under way. One that has not reached the kernel gets a length of 0. */
void sim_hazard_end_copies(struct fabric *fabric, const void *object);

#endif
