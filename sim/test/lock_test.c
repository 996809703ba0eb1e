/* The engine's lock, as threads and signal handlers meet it. */
#include <errno.h>
#include <sched.h>

#include "preload/lock.h"
#include "test/bench.h"

#define THREADS 4
#define TURNS 300

static struct engine_lock lock = ENGINE_LOCK_INITIALIZER;
static uint32_t turns_taken;

static void *take_turns(void *unused)
{
	for (int i = 0; i < TURNS && sim_lock_acquire(&lock); i++) {
		const uint32_t seen = turns_taken;

		if (i % 16 == 0)
			sched_yield();
		turns_taken = seen + 1;
		sim_lock_release(&lock);
	}
	return NULL;
}

static void every_waiter_gets_its_turn_alone(void **state)
{
	pthread_t threads[THREADS];

	assert_true(sim_lock_acquire(&lock));
	for (int i = 0; i < THREADS; i++)
		assert_int_equal(pthread_create(&threads[i], NULL, take_turns, NULL), 0);
	while (!sim_lock_is_followed() && atomic_load(&lock.state) != LOCK_CONTENDED)
		sched_yield();
	assert_int_equal(turns_taken, 0);
	sim_lock_release(&lock);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	assert_int_equal(turns_taken, THREADS * TURNS);
}

static void *is_refused(void *unused)
{
	const struct timespec past = { .tv_sec = 1 };

	errno = EDOM;
	return !sim_lock_try(&lock) && !sim_lock_acquire_by(&lock, &past) && errno == EDOM ? &lock : NULL;
}

static void neither_its_holder_nor_an_impatient_thread_waits(void **state)
{
	pthread_t thread;
	void *refused;

	assert_true(sim_lock_try(&lock));
	assert_false(sim_lock_acquire(&lock));
	assert_false(sim_lock_try(&lock));
	assert_int_equal(pthread_create(&thread, NULL, is_refused, NULL), 0);
	pthread_join(thread, &refused);
	assert_non_null(refused);
	sim_lock_release(&lock);

	assert_true(sim_lock_acquire(&lock));
	sim_lock_reset(&lock);
	assert_true(sim_lock_acquire(&lock));
	sim_lock_release(&lock);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(every_waiter_gets_its_turn_alone),
		cmocka_unit_test(neither_its_holder_nor_an_impatient_thread_waits),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
