#include "supervisor/tracee.h"

#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define MAX_PATH 64
#define STACK_ALIGNMENT 16

bool sim_tracee_read(const struct thread *thread, uint64_t address, void *copy, size_t size)
{
	return pread(thread->group->memory_fd, copy, size, (off_t)address) == (ssize_t)size;
}

bool sim_tracee_write(const struct thread *thread, uint64_t address, const void *bytes, size_t size)
{
	return pwrite(thread->group->memory_fd, bytes, size, (off_t)address) == (ssize_t)size;
}

uint64_t sim_tracee_push(struct thread *thread, const void *bytes, size_t size)
{
	struct registers registers;

	sim_registers_get(thread->tid, &registers);
	thread->scratch.address = (sim_stack_pointer(&registers) - RED_ZONE - size) & -STACK_ALIGNMENT;
	thread->scratch.size = size;
	/* A goroutine's stack may end here, with another's below it. */
	sim_tracee_read(thread, thread->scratch.address, thread->scratch.saved, size);
	sim_tracee_write(thread, thread->scratch.address, bytes, size);
	return thread->scratch.address;
}

void sim_tracee_pop(struct thread *thread)
{
	if (thread->scratch.size)
		sim_tracee_write(thread, thread->scratch.address, thread->scratch.saved, thread->scratch.size);
	thread->scratch.size = 0;
}

FILE *sim_tracee_open(pid_t tid, const char *name)
{
	char path[MAX_PATH];

	snprintf(path, sizeof(path), "/proc/%d/task/%d/%s", tid, tid, name);
	return fopen(path, "re");
}

/* Leaves the rest of the first line that starts with label in line. */
static const char *after_label(pid_t tid, const char *name, const char *label, char line[MAX_LINE])
{
	FILE *file = sim_tracee_open(tid, name);
	bool found = false;

	while (file && !found && fgets(line, MAX_LINE, file))
		found = !strncmp(line, label, strlen(label));
	if (file)
		fclose(file);
	if (!found)
		return "";
	line[strcspn(line, "\n")] = '\0';
	return line + strlen(label);
}

uint64_t sim_tracee_number(pid_t tid, const char *name, const char *label, int base)
{
	char line[MAX_LINE];

	return strtoull(after_label(tid, name, label, line), NULL, base);
}

uint64_t sim_tracee_descriptor_number(const struct thread *thread, int fd, const char *label, int base)
{
	char name[MAX_PATH / 2];

	snprintf(name, sizeof(name), "fdinfo/%d", fd);
	return sim_tracee_number(thread->tid, name, label, base);
}

bool sim_tracee_stat(const struct thread *thread, int fd, struct stat *status)
{
	char path[MAX_PATH];

	snprintf(path, sizeof(path), "/proc/%d/fd/%d", thread->tid, fd);
	return !stat(path, status);
}

char sim_tracee_state(pid_t tid)
{
	char line[MAX_LINE];

	return *after_label(tid, "status", "State:\t", line);
}

/* That of its process, of which no other thread runs. */
uint64_t sim_tracee_cpu_time_ns(const struct thread *thread)
{
	struct timespec used = { 0 };
	clockid_t clock;

	if (!clock_getcpuclockid(thread->group->pid, &clock))
		clock_gettime(clock, &used);
	return used.tv_sec * NS_PER_S + used.tv_nsec;
}

uint64_t sim_tracee_pending_signals(const struct thread *thread)
{
	return sim_tracee_number(thread->tid, "status", "SigPnd:", 16) |
	       sim_tracee_number(thread->tid, "status", "ShdPnd:", 16);
}

bool sim_tracee_catches(const struct thread *thread, int signal)
{
	return sim_tracee_number(thread->tid, "status", "SigCgt:", 16) & sim_signal_bit(signal);
}

bool sim_tracee_next_mapping(FILE *maps, struct mapping *mapping)
{
	char line[MAX_LINE], *rest;

	if (!maps || !fgets(line, sizeof(line), maps))
		return false;
	line[strcspn(line, "\n")] = '\0';
	mapping->start = strtoull(line, &rest, 16);
	mapping->end = strtoull(rest + 1, &rest, 16);
	snprintf(mapping->protection, sizeof(mapping->protection), "%.4s", rest + 1);
	mapping->offset = strtoull(rest + sizeof(mapping->protection), &rest, 16);
	mapping->inode = strtoull(rest + 1 + strcspn(rest + 1, " "), &rest, 10);
	snprintf(mapping->path, sizeof(mapping->path), "%s", rest + strspn(rest, " "));
	return true;
}

void sim_tracee_describe(const struct thread *thread, char *text, size_t size)
{
	struct mapping mapping = { 0 };
	struct registers registers;
	char line[MAX_LINE];
	uint64_t address;
	FILE *maps;

	if (thread->has_ended) {
		snprintf(text, size, "the end of thread %d of process %d", thread->tid, thread->group->pid);
		return;
	}
	sim_registers_get(thread->tid, &registers);
	address = sim_instruction_pointer(&registers);
	maps = sim_tracee_open(thread->tid, "maps");
	while (sim_tracee_next_mapping(maps, &mapping) && mapping.end <= address)
		;
	snprintf(text, size, "thread %d of process %d (%s), at %s+%#lx", thread->tid, thread->group->pid,
		 after_label(thread->tid, "comm", "", line), mapping.path, address - mapping.start + mapping.offset);
	if (maps)
		fclose(maps);
}
