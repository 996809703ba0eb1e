/*
 * The thread that runs the engine for what no hook sees: a process blocked in a system call, timers, and programs that
 * drive the rings themselves. It sleeps longer the longer it has had nothing to do.
 */
#include <errno.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "device/memory.h"
#include "preload/driver.h"

#define SHORTEST_SLEEP_NS (20 * NS_PER_US)
#define LONGEST_SLEEP_NS (4 * NS_PER_MS)
#define IDLE_SLEEP_NS (50 * NS_PER_MS) /* without any QP */
#define IDLE_TO_SLEEP_RATIO 32
#define SERVED_BY_BUSY_HOOKS 4 /* between two ticks; more than one exchange with a wait in it gives */
#define CENSUS_PERIOD_NS (8 * NS_PER_MS)
#define PROCESSES_PER_CENSUS_PERIOD 16
#define CENSUSES_PER_EXIT_CHECK 8

struct start {
	struct fabric *fabric;
	uint32_t node;
	sem_t done;
};

/* Asks for a short time slice, with which newer kernels let this thread preempt a spinning program at once. */
static void tune_thread(void)
{
	struct {
		uint32_t size, policy;
		uint64_t flags;
		int32_t nice;
		uint32_t priority;
		uint64_t runtime_ns, deadline_ns, period_ns;
	} attributes;

	prctl(PR_SET_NAME, "srdlab-ticker");
	prctl(PR_SET_TIMERSLACK, NS_PER_US);
	if (!syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) && attributes.policy == SCHED_OTHER) {
		attributes.runtime_ns = 100 * NS_PER_US;
		syscall(SYS_sched_setattr, 0, &attributes, 0);
	}
}

/* Returns the time until the next: everyone counts everyone, which must not come to the square of their number. */
static uint64_t take_census(struct engine *engine)
{
	struct fabric *fabric = engine->fabric;
	uint64_t words[sizeof(cpu_set_t) / sizeof(uint64_t)] = { 0 }, cpus = 0;
	int processes = 0;

	sched_getaffinity((pid_t)engine->self->pid, sizeof(words), (cpu_set_t *)words);
	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		cpus |= words[i];
	store_relaxed(&engine->self->cpus, cpus);

	for (uint32_t index = 0; index < load_acquire(&fabric->process_high_water); index++) {
		if (process_alive(&fabric->processes[index])) {
			processes++;
			cpus |= load_relaxed(&fabric->processes[index].cpus);
		}
	}
	store_relaxed(&driver.crowded, processes > __builtin_popcountll(cpus));
	return CENSUS_PERIOD_NS * (1 + processes / PROCESSES_PER_CENSUS_PERIOD);
}

/* After pthread_exit() in main(), a process ends with its last thread. This one must not count. */
static bool only_thread_left(void)
{
	const nlink_t dots_main_and_ticker = 4;
	struct stat tasks;
	char byte;

	return readlink("/proc/self/exe", &byte, 1) < 0 && errno == ENOENT && !stat("/proc/self/task", &tasks) &&
	       tasks.st_nlink == dots_main_and_ticker;
}

/* Runs the engine once. True if it found work that the hooks would not have. */
static bool tick(struct engine *engine, bool program_polls)
{
	const bool hooks_keep_up = driver.served >= SERVED_BY_BUSY_HOOKS;
	bool needed = false;
	struct qp *qp;

	driver.served = 0;
	engine->careful = true;
	if (!program_polls)
		store_relaxed(&engine->self->wants_wake, true);
	LIST_FOREACH(qp, &engine->qps, link)
		if (!load_relaxed(&qp->posts_by_verbs))
			needed |= engine_ring(engine, qp);
	needed |= engine_step(engine) && !load_relaxed(&engine->polled_by_verbs);
	return needed && !hooks_keep_up;
}

static uint64_t time_to_sleep(const struct engine *engine, uint64_t idle_ns, bool program_polls)
{
	uint64_t sleep_ns = MIN(idle_ns / IDLE_TO_SLEEP_RATIO, LONGEST_SLEEP_NS);

	if (LIST_EMPTY(&engine->qps))
		return IDLE_SLEEP_NS;
	if (!program_polls && load_relaxed(&engine->has_waiting)) {
		const uint64_t due_ns = load_relaxed(&engine->next_due_ns), now_ns = fabric_now_ns(engine->fabric);

		sleep_ns = MIN(sleep_ns, due_ns - MIN(due_ns, now_ns));
	}
	return MAX(sleep_ns, SHORTEST_SLEEP_NS);
}

__attribute__((noreturn)) static void keep_ticking(struct engine *engine)
{
	uint64_t needed_at_ns = 0, census_due_ns = 0, censuses = 0, sleep_ns = SHORTEST_SLEEP_NS;

	for (;;) {
		const uint32_t futex_seen = atomic_load(&engine->self->wake_futex);
		const uint64_t now_ns = system_time_ns(CLOCK_MONOTONIC);
		const bool program_polls = atomic_exchange(&driver.polled, false);

		if (now_ns >= census_due_ns) {
			if (++censuses % CENSUSES_PER_EXIT_CHECK == 0 && only_thread_left())
				exit(0);
			census_due_ns = now_ns + take_census(engine);
		}
		if (pthread_mutex_trylock(&driver.lock)) {
			sleep_ns = MIN(sleep_ns, LONGEST_SLEEP_NS / 4);
		} else {
			if (tick(engine, program_polls))
				needed_at_ns = now_ns;
			sleep_ns = time_to_sleep(engine, now_ns - needed_at_ns, program_polls);
			driver_unlock();
		}
		process_sleep(engine->self, futex_seen, sleep_ns);
	}
}

static void *ticker_main(void *argument)
{
	struct start *start = argument;
	struct process *self = process_attach(start->fabric, start->node);

	if (self) {
		engine_init(&driver.engine, start->fabric, self, start->node);
		store_release(&driver.attached, true);
	}
	sem_post(&start->done);
	if (!self)
		return NULL;
	tune_thread();
	keep_ticking(&driver.engine);
}

void pacer_give_way(void)
{
	sched_yield();
}

int pacer_start(struct fabric *fabric, uint32_t node)
{
	struct start start = { .fabric = fabric, .node = node };
	sigset_t all, before;
	pthread_t thread;
	int error;

	/* Where Yama guards process memory, this opens it to the launcher's descendants, and to nobody else. */
	prctl(PR_SET_PTRACER, (unsigned long)fabric->launcher_pid);

	memory_guard_copies();
	sem_init(&start.done, 0, 0);
	sigfillset(&all);
	sigdelset(&all, SIGSEGV);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	error = pthread_create(&thread, NULL, ticker_main, &start);
	if (!error) {
		pthread_detach(thread);
		while (sem_wait(&start.done))
			;
	}
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	sem_destroy(&start.done);
	if (error)
		return error;
	if (load_acquire(&driver.attached))
		return 0;
	/* libibverbs would only say that there is no device. */
	dprintf(STDERR_FILENO, "srdlab: a run has room for %d processes with a card open at once\n", MAX_PROCESSES);
	return ENOMEM;
}
