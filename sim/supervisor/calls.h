/*
 * The system calls that the schedule sees. All others pass, and leave no mark on it.
 *
 * A call that may block is made with PTRACE_INTERRUPT pending. The kernel then carries it out if it can do so at once,
 * and otherwise returns as if a signal had come. The thread stays stopped there, and when it is resumed, the kernel
 * either restarts the call or, after a real signal's handler, fails it with EINTR.
 */
#ifndef SIM_SUPERVISOR_CALLS_H
#define SIM_SUPERVISOR_CALLS_H

#include "supervisor/tracee.h"
#include "supervisor/world.h"

/* The kernel's results for an interrupted call, which a program never sees. */
#define ERESTARTSYS 512
#define ERESTARTNOINTR 513
#define ERESTARTNOHAND 514
#define ERESTART_RESTARTBLOCK 516

enum handling {
	CALL_PASS, /* the schedule does not see this use of the call */
	CALL_RUN,
	CALL_TRY,  /* run it, but do not let it block */
	CALL_SKIP, /* enter() has set the result */
};

struct call_rule {
	long number;
	enum handling (*enter)(struct thread *thread);
	/* May change call.result. If it is NULL, the call is no scheduling point. */
	enum ending (*leave)(struct thread *thread);
	uint64_t detail; /* for those two */
};

/* Each ends with a rule that has no enter(). */
extern const struct call_rule sim_wait_rules[], sim_io_rules[], sim_clock_rules[], sim_timer_rules[],
	sim_process_rules[];

static inline uint64_t sim_argument(const struct thread *thread, int index)
{
	return sim_call_argument(&thread->call.entry, index);
}

/* calls.c */

/* interrupted says that PTRACE_INTERRUPT is pending, but was not meant for this call. */
void sim_call_enter(struct thread *thread, bool interrupted);
enum ending sim_call_leave(struct thread *thread);
/* A handler is about to run for a thread whose call waits. */
void sim_call_interrupt(struct thread *thread);

/* For enter(). */
enum handling sim_call_run(struct thread *thread);
enum handling sim_call_answer(struct thread *thread, long result);
/* Makes the kernel run another call in its place. The thread gets its own registers back. */
void sim_call_substitute(struct thread *thread, long number, const uint64_t arguments[6]);

/* For leave(). */
enum ending sim_call_point(struct thread *thread, enum cost cost);
/* The call has changed what others may wait for. */
enum ending sim_call_had_effect(struct thread *thread);
bool sim_call_would_block(const struct call *call);
/* Waits, or after the call's deadline ends it with its timeout_result. */
enum ending sim_call_wait(struct thread *thread, enum wait_kind wait);

/* NEVER for a NULL pointer. False if the timespec, or with is_timeval the timeval, is not valid. */
bool sim_call_read_time(const struct thread *thread, uint64_t address, bool is_timeval, uint64_t *time_ns);
void sim_call_write_time(const struct thread *thread, uint64_t address, bool is_timeval, uint64_t time_ns);

/* io_calls.c */

/* Notes the descriptors that a command inherits, which lead out of the run. */
void sim_io_note_inherited(const struct thread *thread);

/* clock_calls.c */

void sim_random_fill(struct thread *thread, uint64_t address, uint64_t size);
/* Seeds the new program's AT_RANDOM and hides the vDSO, so that every reading of a clock is seen. */
void sim_clock_prepare_program(struct thread *thread);
/* False unless the SIGSEGV is from an rdtsc, which this carries out. */
bool sim_clock_emulate_rdtsc(struct thread *thread);

#endif
