#ifndef SIM_SCHEDULER_THREAD_H
#define SIM_SCHEDULER_THREAD_H

#include "preload/driver.h"
#include "scheduler/scheduler.h"

/* Whether this is the thread that has joined. A provider's own threads keep the real clocks. */
extern __thread bool sim_sched_joined;
extern uint32_t sim_sched_rank;

/* Does nothing in any other thread. Keeps errno. */
void sim_sched_yield_if_joined(void);

#endif
