/*
 * Preempting a provider that polls a CQ's ring itself, in a loop. No other rank runs meanwhile, so after its first
 * turns the loop changes nothing. Where it is interrupted then makes no difference, and the run stays repeatable.
 */
#include <errno.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#include "scheduler/thread.h"

/* Far more CPU time than a provider needs for what its CQ holds. */
#define SPIN_US 1000

/* The thread's CPU time and the virtual clock, when the thread was last known to be doing something. */
static uint64_t busy_cpu_ns, busy_virtual_ns;

static uint64_t cpu_ns(void)
{
	struct timespec used;

	syscall(SYS_clock_gettime, CLOCK_THREAD_CPUTIME_ID, &used);
	return used.tv_sec * NS_PER_S + used.tv_nsec;
}

static void note_busy(void)
{
	busy_cpu_ns = cpu_ns();
	busy_virtual_ns = srdlab_sched_now_ns();
}

static void on_timer(int number)
{
	const int saved_errno = errno;

	if (!sim_sched_joined)
		return;
	/* A loop that reads the clock, or yields, moves the virtual clock and needs no help. */
	if (srdlab_sched_now_ns() != busy_virtual_ns) {
		note_busy();
	} else if (cpu_ns() - busy_cpu_ns >= SPIN_US * NS_PER_US) {
		sim_sched_wait_for_card();
		note_busy();
	}
	errno = saved_errno;
}

void srdlab_sched_preempt_spins(bool on)
{
	const struct timeval interval = { .tv_usec = on ? SPIN_US : 0 };

	note_busy();
	sigaction(SIGVTALRM, &(struct sigaction){ .sa_handler = on_timer, .sa_flags = SA_RESTART }, NULL);
	setitimer(ITIMER_VIRTUAL, &(struct itimerval){ interval, interval }, NULL);
}
