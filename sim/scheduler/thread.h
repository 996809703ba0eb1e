#ifndef SIM_SCHEDULER_THREAD_H
#define SIM_SCHEDULER_THREAD_H

#include "preload/driver.h"
#include "scheduler/scheduler.h"

/* Whether this is the thread that has joined. A provider's own threads keep the real clocks. */
extern __thread bool sim_sched_joined;
extern uint32_t sim_sched_rank;

/* Runs the caller's card, and yields until that has done something. Returns at once if it has nothing to wait for. */
void sim_sched_wait_for_card(void);
/* Does nothing in any other thread. Keeps errno. */
void sim_sched_yield_if_joined(void);

#endif
