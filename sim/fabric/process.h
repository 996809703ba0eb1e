/* The processes on a fabric: their slots, whether they are alive, and waking them. */
#ifndef SIM_FABRIC_PROCESS_H
#define SIM_FABRIC_PROCESS_H

#include <linux/futex.h>

#include "fabric/fabric.h"

/* Objects name their owner by number: the slot's index plus one. */
static inline uint32_t sim_process_number(const struct fabric *fabric, const struct process *process)
{
	return process - fabric->processes + 1;
}

static inline struct process *sim_process_by_number(struct fabric *fabric, uint32_t number)
{
	return &fabric->processes[number - 1];
}

/* A robust mutex starts with the futex word, which holds its owner's tid until the kernel clears it. */
static inline uint32_t sim_mutex_holder(const pthread_mutex_t *mutex)
{
	return load_acquire((const _Atomic uint32_t *)mutex) & FUTEX_TID_MASK;
}

/* The identity of the PID namespace of the process that has this folder in /proc, or 0. */
uint64_t sim_pid_namespace(const char *folder);

static inline bool sim_process_alive(const struct process *process)
{
	uint32_t tid = load_acquire(&process->tid);

	return tid && sim_mutex_holder(&process->liveness) == tid;
}

/* Whether a process, alive or dead, is in the slot. */
static inline bool sim_process_slot_occupied(const struct process *process)
{
	return load_acquire(&process->tid);
}

/* Locks a slot that is free, or whose process has died. False if a live thread holds it. */
bool sim_process_lock_slot(struct process *process);
void sim_process_unlock_slot(struct process *process);
/* Puts the caller into a slot that it has locked. The process counts as alive while the calling thread lives. */
void sim_process_occupy_slot(struct fabric *fabric, struct process *process);
/* Frees the locked slot of a dead process, once all that the process owned has been freed. */
void sim_process_vacate_slot(struct process *process);

/* Every process has a thread that sleeps on its wake_futex. */
void sim_process_sleep(struct process *self, uint32_t futex_seen, uint64_t timeout_ns);
void sim_process_wake(struct process *process);
void sim_process_wake_all(struct fabric *fabric);

/* A process sets wants_wake when it is not polling, and so would not notice new work by itself. */
static inline void sim_process_wake_if_asked(struct process *process)
{
	if (unlikely(load_relaxed(&process->wants_wake)) && atomic_exchange(&process->wants_wake, false))
		sim_process_wake(process);
}

#endif
