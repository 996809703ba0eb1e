/* Looking into a stopped thread: its memory, its descriptors, and what /proc says of it. */
#ifndef SIM_SUPERVISOR_TRACEE_H
#define SIM_SUPERVISOR_TRACEE_H

#include <stdio.h>
#include <sys/stat.h>

#include "supervisor/thread.h"

#define MAX_LINE 512

struct mapping {
	uint64_t start, end, offset, inode;
	char protection[sizeof("rwxp")];
	char path[MAX_LINE];
};

bool sim_tracee_read(const struct thread *thread, uint64_t address, void *copy, size_t size);
bool sim_tracee_write(const struct thread *thread, uint64_t address, const void *bytes, size_t size);
/* Puts an argument of the current call below the thread's stack, and returns its address. */
uint64_t sim_tracee_push(struct thread *thread, const void *bytes, size_t size);
/* Gives back the stack's own bytes, once the call is over. */
void sim_tracee_pop(struct thread *thread);

/* Opens a file in the thread's folder of /proc. */
FILE *sim_tracee_open(pid_t tid, const char *name);
/* The number after that label at the start of a line of such a file; 0 if there is none. */
uint64_t sim_tracee_number(pid_t tid, const char *name, const char *label, int base);
uint64_t sim_tracee_descriptor_number(const struct thread *thread, int fd, const char *label, int base);
bool sim_tracee_stat(const struct thread *thread, int fd, struct stat *status);
/* The letter by which /proc gives its state; 0 if it is gone. */
char sim_tracee_state(pid_t tid);
uint64_t sim_tracee_cpu_time_ns(const struct thread *thread);
uint64_t sim_tracee_pending_signals(const struct thread *thread);
bool sim_tracee_catches(const struct thread *thread, int signal);
bool sim_tracee_next_mapping(FILE *maps, struct mapping *mapping);
/* Names the thread, and the file and offset of its next instruction. */
void sim_tracee_describe(const struct thread *thread, char *text, size_t size);

static inline uint64_t sim_signal_bit(int signal)
{
	return 1ULL << (signal - 1);
}

#endif
