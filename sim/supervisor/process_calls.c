/* Signals, yields and cores; the hooks' requests; and the calls that a deterministic run does without. */
#include <errno.h>
#include <signal.h>
#include <sys/syscall.h>

#include "supervisor/calls.h"

/* Numbers that older headers lack. */
#define SYS_RSEQ 334
#define SYS_PIDFD_SEND_SIGNAL 424
#define SYS_IO_URING_SETUP 425
#define SYS_EPOLL_PWAIT2 441
#define SYS_FUTEX_WAITV 449

static enum handling answer_0(struct thread *thread)
{
	return sim_call_answer(thread, 0);
}

static enum handling refuse(struct thread *thread)
{
	return sim_call_answer(thread, -ENOSYS);
}

static enum ending leave_request(struct thread *thread)
{
	switch (sim_argument(thread, 0)) {
	case REQUEST_PREEMPT:
		return ENDING_PREEMPTED;
	case REQUEST_IDLE:
		thread->group->card_due_ns = sim_argument(thread, 1);
		return ENDING_CARD_IDLE;
	case REQUEST_PROGRESS:
		sim_world.stirrings++;
		return ENDING_NONE;
	case REQUEST_CARD_THREAD:
		thread->group->card_thread = thread;
		return ENDING_NONE;
	default:
		return ENDING_BREAK;
	}
}

static enum ending leave_yield(struct thread *thread)
{
	return ENDING_IDLE;
}

static enum ending leave_kill(struct thread *thread)
{
	if (!(int)sim_argument(thread, (int)thread->call.rule->detail))
		return sim_call_point(thread, COST_EMPTY_POLL);
	sim_world.signals++;
	return ENDING_PREEMPTED;
}

static enum handling enter_getcpu(struct thread *thread)
{
	const unsigned int first = 0;

	for (int i = 0; i < 2; i++)
		if (sim_argument(thread, i))
			sim_tracee_write(thread, sim_argument(thread, i), &first, sizeof(first));
	return sim_call_answer(thread, 0);
}

const struct call_rule sim_process_rules[] = {
	{ SYS_supervisor, answer_0, leave_request, 0 },
	{ SYS_sched_yield, answer_0, leave_yield, 0 },
	{ SYS_kill, sim_call_run, leave_kill, 1 },
	{ SYS_tkill, sim_call_run, leave_kill, 1 },
	{ SYS_tgkill, sim_call_run, leave_kill, 2 },
	{ SYS_rt_sigqueueinfo, sim_call_run, leave_kill, 1 },
	{ SYS_rt_tgsigqueueinfo, sim_call_run, leave_kill, 2 },
	{ SYS_PIDFD_SEND_SIGNAL, sim_call_run, leave_kill, 1 },
	{ SYS_getcpu, enter_getcpu, NULL, 0 },
	/* The kernel would write the number of the real core into the thread's memory. */
	{ SYS_RSEQ, refuse, NULL, 0 },
	/* These wait where no signal reaches, or work in the kernel's own threads. Programs expect them to be missing.
	 */
	{ SYS_userfaultfd, refuse, NULL, 0 },
	{ SYS_io_setup, refuse, NULL, 0 },
	{ SYS_IO_URING_SETUP, refuse, NULL, 0 },
	{ SYS_EPOLL_PWAIT2, refuse, NULL, 0 },
	{ SYS_FUTEX_WAITV, refuse, NULL, 0 },
	{ 0 },
};
