/*
 * Timers on the virtual clock. A timerfd or a POSIX timer stays the kernel's, but disarmed. When it is due, its process
 * is made to arm it for a time in the past, ahead of its next system call.
 */
#ifndef SIM_SUPERVISOR_TIMERS_H
#define SIM_SUPERVISOR_TIMERS_H

#include "supervisor/thread.h"

/* Lets the timers that are due expire. Returns when the next one is, or NEVER. */
uint64_t sim_timers_advance(void);
/* If a timer of the thread's process has expired, turns call into the one that tells the kernel so. */
bool sim_timers_take_expired(struct thread *thread, struct registers *call);
/* After that call. The kernel acts on it by an interrupt, a moment later. */
void sim_timers_await_kernel(struct thread *thread, const struct registers *call);

bool sim_timers_own(const struct thread_group *group, int fd);
/* What a read of the group's own timerfd must give. The kernel counts 1, however many intervals have passed. */
uint64_t sim_timers_take_expirations(const struct thread_group *group, int fd);
void sim_timers_close(const struct thread_group *group, int fd);
/* An alarm outlasts exec(). */
void sim_timers_forget(const struct thread_group *group, bool alarm_too);

#endif
