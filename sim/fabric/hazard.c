#include "fabric/hazard.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fabric/process.h"

bool sim_hazard_is_within(struct fabric *fabric, const void *start, size_t size)
{
	const uint64_t offset = (const char *)start - (const char *)fabric;

	atomic_thread_fence(memory_order_seq_cst);
	for (uint32_t index = 0; index < load_acquire(&fabric->process_high_water); index++) {
		const struct process *process = &fabric->processes[index];

		if ((atomic_load(&process->hazard) - offset < size ||
		     atomic_load(&process->freeze_hazard) - offset < size) &&
		    sim_process_alive(process))
			return true;
	}
	return false;
}

void sim_hazard_begin_copy(struct fabric *fabric, struct process *self, const void *object, size_t length)
{
	store_relaxed(&self->copier_tid, syscall(SYS_gettid));
	store_relaxed(&self->remote_iov.length, length);
	sim_hazard_set(fabric, &self->hazard, object);
}

/* By a signal or in a debugger. Raw calls, since this runs inside free(). */
static bool is_stopped(uint32_t tid)
{
	char text[64];
	const char *name_end;
	long fd, size;

	snprintf(text, sizeof(text), "/proc/%u/stat", tid);
	fd = syscall(SYS_openat, AT_FDCWD, text, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return false;
	size = syscall(SYS_read, fd, text, sizeof(text) - 1);
	syscall(SYS_close, fd);
	text[MAX(size, 0)] = '\0';
	name_end = strrchr(text, ')');
	return name_end && !strncasecmp(name_end, ") T", strlen(") T"));
}

/* A thread never stops inside the copy itself, and the kernel reads the length only when the copy starts. */
void sim_hazard_end_copies(struct fabric *fabric, const void *object)
{
	const uint64_t offset = (const char *)object - (const char *)fabric;

	atomic_thread_fence(memory_order_seq_cst);
	for (uint32_t index = 0; index < load_acquire(&fabric->process_high_water); index++) {
		struct process *process = &fabric->processes[index];

		while (atomic_load(&process->hazard) == offset && sim_process_alive(process)) {
			atomic_store(&process->remote_iov.length, 0);
			if (is_stopped(atomic_load(&process->copier_tid)))
				break;
			sched_yield();
		}
	}
}
