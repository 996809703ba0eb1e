#include "fabric/process.h"

#include <errno.h>
#include <sched.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "device/objects.h"
#include "fabric/inbox.h"

/* Another reaper is worth a short wait, but it may be stopped in a debugger. */
#define REAP_ATTEMPTS 1000

void process_init_slot(struct process *process)
{
	pthread_mutexattr_t attributes;

	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(&process->life, &attributes);
	pthread_mutex_init(&process->inbox_lock, &attributes);
	pthread_mutexattr_destroy(&attributes);
}

/* Safe to repeat, since the reaper may die too. */
static void reap(struct fabric *fabric, struct process *dead)
{
	uint32_t number = process_number(fabric, dead);

	inbox_lock(fabric, dead);
	objects_reap(fabric, number);
	atomic_fetch_add(&dead->copy_ticket, 1);
	process_await_copiers(fabric, dead);
	store_relaxed(&dead->inbox_head, dead->inbox_tail);
	fabric_clear(fabric, &fabric->inboxes, number - 1);
	inbox_unlock(dead);

	process_withdraw(dead);
	store_release(&dead->tid, 0);
}

/* Takes a slot that no live process holds, and leaves it empty. */
static bool seize(struct fabric *fabric, struct process *process)
{
	int error = pthread_mutex_trylock(&process->life);

	if (error == EOWNERDEAD)
		pthread_mutex_consistent(&process->life);
	else if (error)
		return false;
	if (load_acquire(&process->tid))
		reap(fabric, process);
	return true;
}

bool process_attach_to(struct fabric *fabric, struct process *process, uint32_t node)
{
	struct stat namespace = { 0 };

	if (!seize(fabric, process))
		return false;
	stat("/proc/self/ns/pid", &namespace);
	raise_to(&fabric->process_high_water, process_number(fabric, process));
	process->pid = getpid();
	process->pid_namespace = namespace.st_ino;
	store_relaxed(&process->cpus, 0);
	store_release(&process->tid, syscall(SYS_gettid));
	add_relaxed(&fabric->nodes[node].processes, 1);
	return true;
}

struct process *process_attach(struct fabric *fabric, uint32_t node)
{
	for (uint32_t index = 0; index < MAX_PROCESSES; index++)
		if (process_attach_to(fabric, &fabric->processes[index], node))
			return &fabric->processes[index];
	return NULL;
}

void process_reap_dead(struct fabric *fabric)
{
	for (uint32_t index = 0; index < load_acquire(&fabric->process_high_water); index++) {
		struct process *process = &fabric->processes[index];

		for (int i = 0; i < REAP_ATTEMPTS && load_acquire(&process->tid) && !process_alive(process); i++) {
			if (seize(fabric, process))
				pthread_mutex_unlock(&process->life);
			else
				sched_yield();
		}
	}
}

void process_sleep(struct process *self, uint32_t futex_seen, uint64_t timeout_ns)
{
	const struct timespec timeout = { (time_t)(timeout_ns / NS_PER_S), (long)(timeout_ns % NS_PER_S) };

	syscall(SYS_futex, &self->wake_futex, FUTEX_WAIT, futex_seen, &timeout, NULL, 0);
}

void process_wake(struct process *process)
{
	atomic_fetch_add(&process->wake_futex, 1);
	syscall(SYS_futex, &process->wake_futex, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void process_wake_all(struct fabric *fabric)
{
	for (uint32_t index = 0; index < load_acquire(&fabric->process_high_water); index++)
		if (process_alive(&fabric->processes[index]))
			process_wake(&fabric->processes[index]);
}

void process_await_copiers(struct fabric *fabric, const void *object)
{
	const uint64_t offset = (const char *)object - (const char *)fabric;

	atomic_thread_fence(memory_order_seq_cst);
	for (uint32_t index = 0; index < load_acquire(&fabric->process_high_water); index++) {
		const struct process *process = &fabric->processes[index];

		while (atomic_load(&process->hazard) == offset && process_alive(process))
			sched_yield();
	}
}
