/*
 * What the supervisor of a deterministic run and the hooks in its processes agree on. A thread runs until it blocks, or
 * until it has spent its budget at scheduling points. The hooks spend it without a system call.
 */
#ifndef SIM_FABRIC_SUPERVISION_H
#define SIM_FABRIC_SUPERVISION_H

#include "fabric/fabric.h"

/* No kernel has this system call. Its arguments are an enum request, and when the caller's card next has work. */
#define SYS_supervisor 0x5d1ab

enum request {
	REQUEST_PREEMPT,     /* the budget ran out at a lock */
	REQUEST_IDLE,	     /* it ran out at an empty poll or a reading of the clock, and the card has no work */
	REQUEST_PROGRESS,    /* the caller's card has done something */
	REQUEST_CARD_THREAD, /* the caller runs its process's card, and is to wake whenever a sibling has run */
	REQUEST_BREAK,	     /* the trace has reached schedule.break_at */
};

/* What each scheduling point takes from the budget. */
enum cost { COST_LOCK = 1, COST_CLOCK = 4, COST_CALL = 16, COST_EMPTY_POLL = 128 };

/* True if the running thread's slice is over. */
static inline bool sim_budget_spend(struct fabric *fabric, enum cost cost)
{
	/* Readings that follow each other must not have a leap between them, or a calibration of rdtsc would fail. */
	const int64_t overdraft = cost == COST_CLOCK ? 16 * COST_CLOCK : 0;

	return add_relaxed(&fabric->schedule.budget, -(int64_t)cost) + overdraft <= cost;
}

#endif
