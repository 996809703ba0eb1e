/*
 * The lock on a process's engine. The data path takes it several times for each message, so it is an inline futex lock.
 * Where ThreadSanitizer or the supervisor has to see each use, a pthread mutex takes its place.
 */
#ifndef SIM_PRELOAD_LOCK_H
#define SIM_PRELOAD_LOCK_H

#include <pthread.h>
#include <stdbool.h>

#include "util/util.h"

enum lock_state {
	LOCK_BY_MUTEX, /* also until the first use */
	LOCK_FREE,
	LOCK_HELD,
	LOCK_CONTENDED, /* held, and a thread may be waiting */
};

struct engine_lock {
	_Atomic uint32_t state;
	pthread_mutex_t mutex;
};

/* Set from just before a thread takes the futex until just after it has let go, for its signal handlers to see. */
extern __thread bool sim_lock_is_mine __attribute__((tls_model("initial-exec"), visibility("hidden")));

/* A library that hooks pthread_mutex_lock() to follow the lock defines this again, as true. */
bool sim_lock_is_followed(void);
/* Also in the child of a fork. */
void sim_lock_reset(struct engine_lock *lock);
/* False if this thread has the lock already, or at the deadline, which is of CLOCK_REALTIME. NULL is none. */
bool sim_lock_acquire_by(struct engine_lock *lock, const struct timespec *deadline);
bool sim_lock_try(struct engine_lock *lock);
void sim_lock_release_slowly(struct engine_lock *lock);

#define ENGINE_LOCK_INITIALIZER \
	{ \
		LOCK_BY_MUTEX, PTHREAD_ERRORCHECK_MUTEX_INITIALIZER_NP \
	}

static inline bool sim_lock_take_if_free(struct engine_lock *lock, enum lock_state new_state)
{
	uint32_t expected = LOCK_FREE;

	sim_lock_is_mine = true;
	atomic_signal_fence(memory_order_seq_cst);
	if (unlikely(!atomic_compare_exchange_strong(&lock->state, &expected, new_state))) {
		sim_lock_is_mine = false;
		return false;
	}
	return true;
}

/* False if this thread has the lock already. */
static inline bool sim_lock_acquire(struct engine_lock *lock)
{
	return (!unlikely(sim_lock_is_mine) && sim_lock_take_if_free(lock, LOCK_HELD)) ||
	       sim_lock_acquire_by(lock, NULL);
}

static inline void sim_lock_release(struct engine_lock *lock)
{
	uint32_t expected = LOCK_HELD;

	if (unlikely(!atomic_compare_exchange_strong(&lock->state, &expected, LOCK_FREE))) {
		sim_lock_release_slowly(lock);
		return;
	}
	atomic_signal_fence(memory_order_seq_cst);
	sim_lock_is_mine = false;
}

#endif
