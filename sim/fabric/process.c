#include "fabric/process.h"

#include <errno.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fabric/hazard.h"

uint64_t sim_pid_namespace(const char *folder)
{
	struct stat status;
	char path[64];

	snprintf(path, sizeof(path), "%s/ns/pid", folder);
	return stat(path, &status) ? 0 : status.st_ino;
}

bool sim_process_lock_slot(struct process *process)
{
	const int error = pthread_mutex_trylock(&process->liveness);

	if (error == EOWNERDEAD)
		pthread_mutex_consistent(&process->liveness);
	else if (error)
		return false;
	/* A caller in another PID namespace may have the dead thread's tid, which would make the process seem alive. */
	if (sim_process_slot_occupied(process))
		atomic_fetch_or(&process->tid, FUTEX_OWNER_DIED);
	return true;
}

void sim_process_unlock_slot(struct process *process)
{
	pthread_mutex_unlock(&process->liveness);
}

void sim_process_occupy_slot(struct fabric *fabric, struct process *process)
{
	raise_to(&fabric->process_high_water, sim_process_number(fabric, process));
	process->pid = getpid();
	process->pid_namespace = sim_pid_namespace("/proc/self");
	store_relaxed(&process->must_die, false);
	store_relaxed(&process->cpus, 0);
	store_release(&process->tid, syscall(SYS_gettid));
}

void sim_process_vacate_slot(struct process *process)
{
	sim_hazard_clear(&process->hazard);
	sim_hazard_clear(&process->freeze_hazard);
	store_release(&process->tid, 0);
}

void sim_process_sleep(struct process *self, uint32_t futex_seen, uint64_t timeout_ns)
{
	const struct timespec timeout = { (time_t)(timeout_ns / NS_PER_S), (long)(timeout_ns % NS_PER_S) };

	syscall(SYS_futex, &self->wake_futex, FUTEX_WAIT, futex_seen, &timeout, NULL, 0);
}

void sim_process_wake(struct process *process)
{
	atomic_fetch_add(&process->wake_futex, 1);
	syscall(SYS_futex, &process->wake_futex, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void sim_process_wake_all(struct fabric *fabric)
{
	for (uint32_t index = 0; index < load_acquire(&fabric->process_high_water); index++)
		if (sim_process_alive(&fabric->processes[index]))
			sim_process_wake(&fabric->processes[index]);
}
