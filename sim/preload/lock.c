#include "preload/lock.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

EXPORT __attribute__((weak)) void __tsan_init(void);

__thread bool sim_lock_is_mine;

__attribute__((weak)) bool sim_lock_is_followed(void)
{
	return __tsan_init != NULL;
}

void sim_lock_reset(struct engine_lock *lock)
{
	*lock = (struct engine_lock)ENGINE_LOCK_INITIALIZER;
	sim_lock_is_mine = false;
}

/* Decided at the first use, which may come before any of this library's constructors. */
static bool goes_by_mutex(struct engine_lock *lock)
{
	if (sim_lock_is_followed())
		return true;
	if (load_relaxed(&lock->state) == LOCK_BY_MUTEX)
		atomic_compare_exchange_strong(&lock->state, &(uint32_t){ LOCK_BY_MUTEX }, LOCK_FREE);
	return false;
}

/* Returns 0 or an errno, and leaves the program's errno alone. */
static int futex(struct engine_lock *lock, int operation, uint32_t value, const struct timespec *deadline)
{
	const int saved_errno = errno;
	const long result = syscall(SYS_futex, &lock->state, operation | FUTEX_PRIVATE_FLAG, value, deadline, NULL,
				    (long)FUTEX_BITSET_MATCH_ANY);
	const int error = result < 0 ? errno : 0;

	errno = saved_errno;
	return error;
}

bool sim_lock_acquire_by(struct engine_lock *lock, const struct timespec *deadline)
{
	if (goes_by_mutex(lock))
		return !(deadline ? pthread_mutex_timedlock(&lock->mutex, deadline) : pthread_mutex_lock(&lock->mutex));
	if (sim_lock_is_mine)
		return false;
	/* Other threads may be waiting too, so this one's release must wake the next. */
	while (!sim_lock_take_if_free(lock, LOCK_CONTENDED)) {
		atomic_compare_exchange_strong(&lock->state, &(uint32_t){ LOCK_HELD }, LOCK_CONTENDED);
		if (futex(lock, FUTEX_WAIT_BITSET | FUTEX_CLOCK_REALTIME, LOCK_CONTENDED, deadline) == ETIMEDOUT)
			return false;
	}
	return true;
}

bool sim_lock_try(struct engine_lock *lock)
{
	if (goes_by_mutex(lock))
		return !pthread_mutex_trylock(&lock->mutex);
	return !sim_lock_is_mine && sim_lock_take_if_free(lock, LOCK_HELD);
}

void sim_lock_release_slowly(struct engine_lock *lock)
{
	if (goes_by_mutex(lock)) {
		pthread_mutex_unlock(&lock->mutex);
		return;
	}
	atomic_store(&lock->state, LOCK_FREE);
	atomic_signal_fence(memory_order_seq_cst);
	sim_lock_is_mine = false;
	futex(lock, FUTEX_WAKE, 1, NULL);
}
