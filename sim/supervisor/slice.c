/* A slice: one thread runs, from stop to stop, until it blocks or has spent its budget. */
#include <signal.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "supervisor/calls.h"
#include "supervisor/spin.h"

#define SYSCALL_STOP (SIGTRAP | 0x80)
#define ENDED (-1)
/* In CPU time without a stop: when to look for a spin first, and when to take the core away regardless. */
#define FIRST_LOOK_NS (8 * NS_PER_MS)
#define ESCAPE_NS (5 * NS_PER_S)
#define FIRST_LONGEST_LOOP 64
#define BLOCKED_TICKS 2000
#define ZOMBIE_CHECK_US 20

/* The real time that the running thread has taken since its last stop. */
static struct {
	uint64_t ticks, cpu_start_ns, cpu_ns, next_look_ns;
	size_t longest_loop;
	bool is_interrupted;
} watch;

/* A new thread's first stop may be reported before its parent's event. */
static pid_t early_child;

static void restart_watch(const struct thread *thread)
{
	watch.ticks = watch.cpu_ns = 0;
	watch.next_look_ns = thread->spin_length ? 0 : FIRST_LOOK_NS;
	watch.longest_loop = MAX(FIRST_LONGEST_LOOP, thread->spin_length);
}

static void on_tick(struct thread *thread)
{
	sim_launcher_check();
	if (thread->is_in_call || watch.is_interrupted) {
		if (++watch.ticks == BLOCKED_TICKS && sim_tracee_state(thread->tid) == 'S' &&
		    sim_call_number(&thread->call.entry) != SYS_write &&
		    sim_call_number(&thread->call.entry) != SYS_writev)
			sim_launcher_warn(thread,
					  "a system call that the supervisor does not know blocked in real time");
		return;
	}
	if (!watch.ticks++)
		watch.cpu_start_ns = sim_tracee_cpu_time_ns(thread);
	else
		watch.cpu_ns = sim_tracee_cpu_time_ns(thread) - watch.cpu_start_ns;
	if (watch.cpu_ns >= watch.next_look_ns) {
		watch.is_interrupted = true;
		ptrace(PTRACE_INTERRUPT, thread->tid, NULL, NULL);
	}
}

static int wait_for_stop(struct thread *thread, bool is_watched)
{
	for (int status; !thread->has_ended;) {
		const pid_t tid = sim_threads_wait(&status);

		if (!tid && is_watched)
			on_tick(thread);
		if (!tid || !WIFSTOPPED(status))
			continue;
		if (tid == thread->tid || status >> 16 == PTRACE_EVENT_EXEC)
			return status;
		early_child = tid;
	}
	return ENDED;
}

int sim_slice_step(struct thread *thread, enum __ptrace_request request)
{
	ptrace(request, thread->tid, NULL, as_pointer(thread->signal));
	thread->signal = 0;
	return wait_for_stop(thread, request == PTRACE_SYSCALL);
}

static enum ending on_birth(struct thread *parent, bool is_vfork)
{
	unsigned long tid = 0;
	struct thread *child;

	ptrace(PTRACE_GETEVENTMSG, parent->tid, NULL, &tid);
	child = sim_thread_add((pid_t)tid, parent);
	if (early_child != child->tid)
		wait_for_stop(child, false);
	early_child = 0;
	if (!is_vfork || child->has_ended)
		return ENDING_PREEMPTED;
	child->group->vfork_parent = parent;
	parent->wait = WAIT_VFORK_CHILD;
	return ENDING_BLOCKED;
}

static bool is_crash(int signal)
{
	return signal == SIGSEGV || signal == SIGBUS || signal == SIGABRT || signal == SIGFPE || signal == SIGILL ||
	       signal == SIGTRAP;
}

static enum ending on_signal(struct thread *thread, int signal)
{
	bool is_caught;

	if (signal == SIGSEGV && sim_clock_emulate_rdtsc(thread))
		return sim_call_point(thread, COST_CLOCK);
	is_caught = sim_tracee_catches(thread, signal);
	if (is_crash(signal) && !is_caught) {
		sim_launcher_tell("crash");
		if (sim_world.breaks_at_failure)
			return ENDING_BREAK;
	}
	if (is_caught && thread->wait != WAIT_NOTHING)
		sim_call_interrupt(thread);
	thread->signal = signal;
	return ENDING_NONE;
}

/* The kernel reports its end only after its siblings'. */
static enum ending exit_main_thread(struct thread *thread)
{
	ptrace(PTRACE_SYSCALL, thread->tid, NULL, NULL);
	while (sim_tracee_state(thread->tid) && sim_tracee_state(thread->tid) != 'Z')
		usleep(ZOMBIE_CHECK_US);
	thread->wait = WAIT_SIBLINGS;
	sim_world.signals++;
	return ENDING_BLOCKED;
}

static enum ending on_call(struct thread *thread, bool was_interrupted)
{
	long number;

	thread->is_in_call = !thread->is_in_call;
	if (!thread->is_in_call)
		return sim_call_leave(thread);
	sim_call_enter(thread, was_interrupted);
	number = thread->injection.is_running ? -1 : sim_call_number(&thread->call.entry);
	if (number == SYS_exit_group && sim_argument(thread, 0) && sim_world.breaks_at_failure &&
	    thread->group->card_thread)
		return ENDING_BREAK;
	return number == SYS_exit && thread == thread->group->leader ? exit_main_thread(thread) : ENDING_NONE;
}

static enum ending on_stop(struct thread *thread, int status);

static enum ending look_for_spin(struct thread *thread, size_t longest)
{
	const int result = sim_spin_examine(thread, longest);

	thread->is_spinning = result == SPIN_FOUND;
	if (result == SPIN_FOUND)
		return ENDING_IDLE;
	return result == SPIN_NOT_FOUND ? ENDING_NONE : on_stop(thread, result);
}

static enum ending on_interruption(struct thread *thread)
{
	const enum ending ending = look_for_spin(thread, watch.longest_loop);

	watch.longest_loop *= 2;
	watch.next_look_ns = MIN(2 * MAX(watch.cpu_ns, NS_PER_MS), watch.cpu_ns + NS_PER_S);
	if (ending || watch.cpu_ns < (thread->has_escaped ? FIRST_LOOK_NS : ESCAPE_NS))
		return ending;
	sim_launcher_warn(thread, "a loop with no scheduling point had to be interrupted by real time");
	thread->has_escaped = true;
	return ENDING_IDLE;
}

static enum ending on_stop(struct thread *thread, int status)
{
	const int event = status >> 16, signal = WSTOPSIG(status);
	const bool was_interrupted = watch.is_interrupted;

	watch.is_interrupted = false;
	if (status == ENDED)
		return ENDING_BLOCKED;
	if (event == PTRACE_EVENT_STOP && signal == SIGTRAP)
		return was_interrupted ? on_interruption(thread) : ENDING_NONE;
	restart_watch(thread);
	switch (event) {
	case 0:
		return signal == SYSCALL_STOP ? on_call(thread, was_interrupted) : on_signal(thread, signal);
	case PTRACE_EVENT_STOP:
		thread->group->is_stopped = true;
		return ENDING_BLOCKED;
	case PTRACE_EVENT_EXEC:
		if (thread->is_before_exec)
			sim_io_note_inherited(thread);
		sim_thread_has_executed(thread);
		sim_clock_prepare_program(thread);
		return ENDING_PREEMPTED;
	default:
		return on_birth(thread, event == PTRACE_EVENT_VFORK);
	}
}

enum ending sim_slice_run(struct thread *thread)
{
	const bool may_have_signal = thread->signals_seen != sim_world.signals;
	enum ending ending = ENDING_NONE;

	thread->signals_seen = sim_world.signals;
	restart_watch(thread);
	if (thread->is_spinning && !may_have_signal)
		ending = look_for_spin(thread, thread->spin_length);
	thread->is_spinning &= !may_have_signal;
	while (!ending)
		ending = on_stop(thread, sim_slice_step(thread, PTRACE_SYSCALL));
	if (thread->signals_seen != sim_world.signals)
		sim_threads_settle();
	return ending;
}
