/* The scheduling points that need no system call. */
#include <errno.h>
#include <sched.h>

#include "preload/run.h"
#include "supervised/supervised.h"
#include "util/hook.h"
#include "virtual/virtual.h"

static struct model *model; /* NULL until the constructor has run */
/* A card is not held up by its host's scheduler, so the engine has no scheduling points. */
static __thread bool is_in_engine __attribute__((tls_model("initial-exec")));
static __thread bool is_yielding __attribute__((tls_model("initial-exec")));

static bool slice_ends(enum cost cost)
{
	return model && !is_in_engine && !is_yielding && sim_budget_spend(&model->fabric, cost);
}

static void at_lock(void)
{
	if (slice_ends(COST_LOCK))
		sim_supervisor_request(REQUEST_PREEMPT, NEVER);
}

static void at_idle(enum cost cost)
{
	const int saved_errno = errno;

	if (!slice_ends(cost))
		return;
	is_yielding = true;
	sim_supervisor_request(REQUEST_IDLE, sim_supervised_step_card(false));
	is_yielding = false;
	errno = saved_errno;
}

static void at_empty_poll(void)
{
	at_idle(COST_EMPTY_POLL);
}

static struct fabric *before_reading(void)
{
	at_idle(COST_CLOCK);
	return &model->fabric;
}

static void leave_engine(void)
{
	const uint64_t break_at = model ? model->fabric.schedule.break_at : 0;

	is_in_engine = false;
	if (break_at && load_relaxed(&model->trace.count) >= break_at)
		sim_supervisor_request(REQUEST_BREAK, NEVER);
}

bool sim_lock_is_followed(void)
{
	return true;
}

EXPORT int pthread_mutex_lock(pthread_mutex_t *mutex)
{
	int error;

	at_lock();
	error = NEXT(pthread_mutex_lock)(mutex);
	is_in_engine |= !error && mutex == &sim_driver.lock.mutex;
	return error;
}

EXPORT int pthread_mutex_unlock(pthread_mutex_t *mutex)
{
	const int error = NEXT(pthread_mutex_unlock)(mutex);

	if (mutex == &sim_driver.lock.mutex)
		leave_engine();
	at_lock();
	return error;
}

EXPORT int pthread_spin_lock(pthread_spinlock_t *lock)
{
	at_lock();
	while (pthread_spin_trylock(lock))
		sched_yield();
	return 0;
}

EXPORT int pthread_spin_unlock(pthread_spinlock_t *lock)
{
	const int error = NEXT(pthread_spin_unlock)(lock);

	at_lock();
	return error;
}

EXPORT int sched_yield(void)
{
	if (!model || is_in_engine || is_yielding)
		return NEXT(sched_yield)();
	at_empty_poll();
	return 0;
}

/* The child has a new, free lock in place of the one that its parent took for the fork. */
static void after_fork_in_child(void)
{
	is_in_engine = false;
}

__attribute__((constructor)) static void add_points(void)
{
	static const struct progress_ops ops = { .start = sim_supervised_start_card, .yield = at_empty_poll };

	model = sim_run_model();
	if (!model)
		return;
	pthread_atfork(NULL, NULL, after_fork_in_child);
	sim_driver.progress = &ops;
	sim_virtual.before_reading = before_reading;
}
