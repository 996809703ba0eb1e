/*
 * The progress thread runs the engine for what no hook sees: a process blocked in a system call, timers, and programs
 * that drive the rings themselves. The longer it has had nothing to do, the longer it sleeps.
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

#include "preload/progress_thread.h"

#define SHORTEST_SLEEP_NS (20 * NS_PER_US)
#define LONGEST_SLEEP_NS (4 * NS_PER_MS)
#define IDLE_SLEEP_NS (50 * NS_PER_MS) /* without any QP */
#define IDLE_TO_SLEEP_RATIO 32
/* Hooks that find work this often between two wake-ups are keeping up. One exchange with a wait in it gives fewer. */
#define BUSY_HOOK_HITS 4
#define CHECK_PERIOD_NS (8 * NS_PER_MS)
#define PROCESSES_PER_CHECK_PERIOD 16
#define CHECKS_PER_EXIT_CHECK 8

struct start {
	struct model *model;
	uint32_t node;
	void (*loop)(struct engine *engine);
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

	prctl(PR_SET_NAME, "srdlab-progress");
	prctl(PR_SET_TIMERSLACK, NS_PER_US);
	if (!syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) && attributes.policy == SCHED_OTHER) {
		attributes.runtime_ns = 100 * NS_PER_US;
		syscall(SYS_sched_setattr, 0, &attributes, 0);
	}
}

/*
 * Compares the run's processes with the cores that they may use, and returns the time until the next check. That time
 * grows with the number of processes, since each of them counts all the others.
 */
static uint64_t check_oversubscription(struct engine *engine)
{
	struct fabric *fabric = engine->fabric;
	uint64_t words[sizeof(cpu_set_t) / sizeof(uint64_t)] = { 0 }, cpus = 0;
	int processes = 0;

	sched_getaffinity((pid_t)engine->self->pid, sizeof(words), (cpu_set_t *)words);
	for (size_t i = 0; i < ARRAY_SIZE(words); i++)
		cpus |= words[i];
	store_relaxed(&engine->self->cpus, cpus);

	for (uint32_t index = 0; index < load_acquire(&fabric->process_high_water); index++) {
		if (sim_process_alive(&fabric->processes[index])) {
			processes++;
			cpus |= load_relaxed(&fabric->processes[index].cpus);
		}
	}
	store_relaxed(&sim_driver.oversubscribed, processes > __builtin_popcountll(cpus));
	return CHECK_PERIOD_NS * (1 + processes / PROCESSES_PER_CHECK_PERIOD);
}

/* After pthread_exit() in main(), a process ends with its last thread. The progress thread must not keep it alive. */
static bool only_thread_left(void)
{
	const nlink_t dots_and_two_threads = 4;
	struct stat tasks;
	char byte;

	return readlink("/proc/self/exe", &byte, 1) < 0 && errno == ENOENT && !stat("/proc/self/task", &tasks) &&
	       tasks.st_nlink == dots_and_two_threads;
}

/* Runs the engine once. True if it found work that the hooks would not have. */
static bool progress_once(struct engine *engine, bool program_polls)
{
	const bool hooks_keep_up = sim_driver.polling.hits >= BUSY_HOOK_HITS;
	bool needed = false;
	struct qp *qp;

	sim_driver.polling.hits = 0;
	engine->copy_by_syscall = true;
	if (!program_polls)
		store_relaxed(&engine->self->wants_wake, true);
	LIST_FOREACH(qp, &engine->qps, link)
		if (sim_ring_is_direct(&qp->sq_access))
			needed |= sim_engine_process_sq(engine, qp);
	needed |= sim_engine_step(engine) && sim_ring_is_direct(&sim_driver.polling.access);
	return needed && !hooks_keep_up;
}

static uint64_t time_to_sleep(const struct engine *engine, uint64_t idle_ns, bool program_polls)
{
	uint64_t sleep_ns = MIN(idle_ns / IDLE_TO_SLEEP_RATIO, LONGEST_SLEEP_NS);

	if (LIST_EMPTY(&engine->qps))
		return IDLE_SLEEP_NS;
	if (!program_polls && load_relaxed(&engine->waiting.occupied)) {
		const uint64_t due_ns = load_relaxed(&engine->waiting.next_due_ns);
		const uint64_t now_ns = sim_fabric_now_ns(engine->fabric);

		sleep_ns = MIN(sleep_ns, due_ns - MIN(due_ns, now_ns));
	}
	return MAX(sleep_ns, SHORTEST_SLEEP_NS);
}

__attribute__((noreturn)) static void progress_loop(struct engine *engine)
{
	uint64_t needed_at_ns = 0, check_due_ns = 0, checks = 0, sleep_ns = SHORTEST_SLEEP_NS;

	for (;;) {
		const uint32_t futex_seen = atomic_load(&engine->self->wake_futex);
		const uint64_t now_ns = sim_system_time_ns(CLOCK_MONOTONIC);
		const bool program_polls = atomic_exchange(&sim_driver.polling.recent, false);

		if (load_acquire(&engine->self->must_die))
			kill(getpid(), SIGKILL);
		if (now_ns >= check_due_ns) {
			if (++checks % CHECKS_PER_EXIT_CHECK == 0 && only_thread_left())
				exit(0);
			check_due_ns = now_ns + check_oversubscription(engine);
		}
		if (!sim_lock_try(&sim_driver.lock)) {
			sleep_ns = MIN(sleep_ns, LONGEST_SLEEP_NS / 4);
		} else {
			if (progress_once(engine, program_polls))
				needed_at_ns = now_ns;
			sleep_ns = time_to_sleep(engine, now_ns - needed_at_ns, program_polls);
			sim_driver_unlock();
		}
		sim_process_sleep(engine->self, futex_seen, sleep_ns);
	}
}

static void *thread_main(void *argument)
{
	struct start *start = argument;
	struct process *self = sim_attach_process(start->model, start->node);
	void (*const loop)(struct engine * engine) = start->loop;

	if (self)
		sim_driver_start_engine(start->model, self, start->node);
	sem_post(&start->done);
	if (!self)
		return NULL;
	tune_thread();
	loop(&sim_driver.engine);
	return NULL;
}

static void yield_core(void)
{
	sched_yield();
}

int sim_progress_thread_start(struct model *model, uint32_t node, void (*loop)(struct engine *engine))
{
	struct start start = { .model = model, .node = node, .loop = loop };
	sigset_t all, before;
	pthread_t thread;
	int error;

	/* Where Yama guards process memory, this opens it to the launcher's descendants, and to nobody else. */
	if (sim_pid_namespace("/proc/self") == model->fabric.launcher_pid_namespace)
		prctl(PR_SET_PTRACER, (unsigned long)model->fabric.launcher_pid);

	sem_init(&start.done, 0, 0);
	sigfillset(&all);
	sigdelset(&all, SIGSEGV);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	error = pthread_create(&thread, NULL, thread_main, &start);
	if (!error) {
		pthread_detach(thread);
		while (sem_wait(&start.done))
			;
	}
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	sem_destroy(&start.done);
	if (error)
		return error;
	if (load_acquire(&sim_driver.attached))
		return 0;
	/* libibverbs would only say that there is no device. */
	dprintf(STDERR_FILENO, "srdlab: a run has room for %d processes with a card open at once\n", MAX_PROCESSES);
	return ENOMEM;
}

static int start_thread(struct model *model, uint32_t node)
{
	return sim_progress_thread_start(model, node, progress_loop);
}

const struct progress_ops sim_progress_thread_ops = { .start = start_thread, .yield = yield_core };
