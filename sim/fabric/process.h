/* The processes on a fabric: joining, noticing a death, and clearing up after it. */
#ifndef SIM_FABRIC_PROCESS_H
#define SIM_FABRIC_PROCESS_H

#include <linux/futex.h>

#include "fabric/fabric.h"

/* Objects name their owner by number: the slot's index plus one. */
static inline uint32_t process_number(const struct fabric *fabric, const struct process *process)
{
	return process - fabric->processes + 1;
}

static inline struct process *process_by_number(struct fabric *fabric, uint32_t number)
{
	return &fabric->processes[number - 1];
}

/* A robust mutex starts with the futex word, which holds its owner's tid until the kernel clears it. */
static inline bool process_alive(const struct process *process)
{
	uint32_t tid = load_acquire(&process->tid);

	return tid && (load_acquire((const _Atomic uint32_t *)&process->life) & FUTEX_TID_MASK) == tid;
}

void process_init_slot(struct process *process);
/* The process counts as alive for as long as the calling thread lives. NULL if every slot is taken. */
struct process *process_attach(struct fabric *fabric, uint32_t node);
/* The same for one slot. False if that is taken. */
bool process_attach_to(struct fabric *fabric, struct process *process, uint32_t node);
/* Frees what dead processes owned. */
void process_reap_dead(struct fabric *fabric);

/* Every process has a thread that sleeps on its wake_futex. */
void process_sleep(struct process *self, uint32_t futex_seen, uint64_t timeout_ns);
void process_wake(struct process *process);
void process_wake_all(struct fabric *fabric);

/* Wakes the thread only if the process has said that nothing else will look at its inbox soon. */
static inline void process_nudge(struct process *process)
{
	if (unlikely(load_relaxed(&process->wants_wake)) && atomic_exchange(&process->wants_wake, false))
		process_wake(process);
}

/*
 * Hazards keep another process's memory in place during a copy. The copier announces the object and then checks that it
 * is still valid; whoever invalidates the object then waits until nobody announces it.
 */
static inline void process_announce(struct fabric *fabric, struct process *self, const void *object)
{
	atomic_store(&self->hazard, (const char *)object - (const char *)fabric);
	atomic_thread_fence(memory_order_seq_cst);
}

static inline void process_withdraw(struct process *self)
{
	store_release(&self->hazard, 0);
}

void process_await_copiers(struct fabric *fabric, const void *object);

#endif
