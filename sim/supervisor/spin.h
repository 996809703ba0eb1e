/*
 * A thread that waits for memory to change may reach no scheduling point. A real timer has to stop it, at an
 * instruction that differs from run to run. But if its loop comes back to the same registers, every pass is like the
 * last. The thread is then stepped on to a fixed place in the loop, and the moment of the interruption leaves no trace.
 */
#ifndef SIM_SUPERVISOR_SPIN_H
#define SIM_SUPERVISOR_SPIN_H

#include "supervisor/thread.h"

/* What sim_spin_examine() returns if it has not stepped into another stop. */
enum { SPIN_FOUND = -2, SPIN_NOT_FOUND = -3 };

/* Looks for a loop of up to that many instructions. Otherwise returns as sim_slice_step() does. */
int sim_spin_examine(struct thread *thread, size_t longest);

#endif
