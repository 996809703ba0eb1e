#include "supervisor/timers.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

#include "supervisor/calls.h"

#define KERNEL_CHECKS 1000
#define KERNEL_CHECK_US 20

enum timer_kind { TIMER_FD, TIMER_POSIX, TIMER_ALARM };

struct timer {
	LIST_ENTRY(timer) link;
	const struct thread_group *group;
	enum timer_kind kind;
	int id;
	uint64_t due_ns, interval_ns;
	uint64_t expirations; /* since the timerfd was last read */
	bool has_expired;     /* and the kernel does not know yet */
};

static LIST_HEAD(, timer) timers;

static struct timer *find(const struct thread_group *group, enum timer_kind kind, int id)
{
	struct timer *timer;

	LIST_FOREACH(timer, &timers, link)
		if (timer->group == group && timer->kind == kind && timer->id == id)
			return timer;
	return NULL;
}

static void forget(struct timer *timer)
{
	if (timer)
		LIST_REMOVE(timer, link);
	free(timer);
}

bool sim_timers_own(const struct thread_group *group, int fd)
{
	return find(group, TIMER_FD, fd);
}

uint64_t sim_timers_take_expirations(const struct thread_group *group, int fd)
{
	struct timer *timer = find(group, TIMER_FD, fd);
	const uint64_t count = timer->expirations;

	timer->expirations = 0;
	timer->has_expired = false;
	return count;
}

void sim_timers_close(const struct thread_group *group, int fd)
{
	forget(find(group, TIMER_FD, fd));
}

void sim_timers_forget(const struct thread_group *group, bool alarm_too)
{
	for (struct timer *timer = LIST_FIRST(&timers), *next; timer; timer = next) {
		next = LIST_NEXT(timer, link);
		if (timer->group == group && (alarm_too || timer->kind != TIMER_ALARM))
			forget(timer);
	}
}

static void expire(struct timer *timer)
{
	const uint64_t late_ns = sim_world_now_ns() - timer->due_ns;

	timer->expirations += 1 + (timer->interval_ns ? late_ns / timer->interval_ns : 0);
	timer->due_ns =
		timer->interval_ns ? sim_world_after_ns(timer->interval_ns - late_ns % timer->interval_ns) : NEVER;
	if (timer->kind == TIMER_ALARM)
		kill(timer->group->pid, SIGALRM);
	else
		timer->has_expired = true;
	if (timer->kind == TIMER_FD)
		sim_world.effects++;
	else
		sim_world.signals++;
}

uint64_t sim_timers_advance(void)
{
	uint64_t next_ns = NEVER;
	struct timer *timer;

	LIST_FOREACH(timer, &timers, link) {
		if (timer->due_ns <= sim_world_now_ns())
			expire(timer);
		next_ns = MIN(next_ns, timer->due_ns);
	}
	return next_ns;
}

bool sim_timers_take_expired(struct thread *thread, struct registers *call)
{
	const struct itimerspec long_ago = { .it_value.tv_nsec = 1 };
	struct timer *timer;

	LIST_FOREACH(timer, &timers, link) {
		if (timer->group != thread->group || !timer->has_expired)
			continue;
		timer->has_expired = false;
		sim_call_replace(call, timer->kind == TIMER_FD ? SYS_timerfd_settime : SYS_timer_settime,
				 (uint64_t[6]){ timer->id, TIMER_ABSTIME,
						sim_tracee_push(thread, &long_ago, sizeof(long_ago)) });
		return true;
	}
	return false;
}

static bool has_pending_signal(const struct thread_group *group)
{
	const struct thread *thread;

	TAILQ_FOREACH(thread, &sim_threads, link)
	if (thread->group == group && sim_tracee_pending_signals(thread))
		return true;
	return false;
}

void sim_timers_await_kernel(struct thread *thread, const struct registers *call)
{
	const bool is_fd = sim_call_number(call) == SYS_timerfd_settime;

	for (int i = 0; i < KERNEL_CHECKS; i++) {
		if (is_fd ? sim_tracee_descriptor_number(thread, (int)sim_call_argument(call, 0), "ticks:", 10) :
			    has_pending_signal(thread->group))
			break;
		usleep(KERNEL_CHECK_US);
	}
	++*(is_fd ? &sim_world.effects : &sim_world.signals);
}

static uint64_t time_left_ns(const struct timer *timer)
{
	return timer && timer->due_ns != NEVER ? MAX(timer->due_ns - MIN(timer->due_ns, sim_world_now_ns()), 1) : 0;
}

/* As an itimerspec, or for an alarm an itimerval. */
static void report(const struct thread *thread, enum timer_kind kind, int id, uint64_t address)
{
	const struct timer *timer = find(thread->group, kind, id);

	if (!address)
		return;
	sim_call_write_time(thread, address, kind == TIMER_ALARM, timer ? timer->interval_ns : 0);
	sim_call_write_time(thread, address + sizeof(struct timespec), kind == TIMER_ALARM, time_left_ns(timer));
}

static long arm(const struct thread *thread, enum timer_kind kind, int id, uint64_t due_ns, uint64_t interval_ns)
{
	struct timer *timer = malloc(sizeof(*timer));

	if (!timer)
		return -ENOMEM;
	forget(find(thread->group, kind, id));
	*timer = (struct timer){
		.group = thread->group, .kind = kind, .id = id, .due_ns = due_ns, .interval_ns = interval_ns
	};
	LIST_INSERT_HEAD(&timers, timer, link);
	return 0;
}

static long set(const struct thread *thread, enum timer_kind kind, int id, bool is_absolute, uint64_t setting,
		uint64_t old)
{
	uint64_t interval_ns, value_ns;

	if (!setting || !sim_call_read_time(thread, setting, kind == TIMER_ALARM, &interval_ns) ||
	    !sim_call_read_time(thread, setting + sizeof(struct timespec), kind == TIMER_ALARM, &value_ns))
		return -EINVAL;
	report(thread, kind, id, old);
	if (!value_ns)
		return arm(thread, kind, id, NEVER, 0);
	return arm(thread, kind, id, is_absolute ? sim_virtual_clock_reaches(value_ns) : sim_world_after_ns(value_ns),
		   interval_ns);
}

/* The kernel checks the timer's id, and disarms it. */
static enum handling enter_settime(struct thread *thread)
{
	const struct itimerspec disarmed = { 0 };

	sim_call_substitute(
		thread, thread->call.rule->number,
		(uint64_t[6]){ sim_argument(thread, 0), 0, sim_tracee_push(thread, &disarmed, sizeof(disarmed)) });
	return CALL_RUN;
}

static enum ending leave_settime(struct thread *thread)
{
	if (!thread->call.result)
		thread->call.result =
			set(thread, thread->call.rule->detail, (int)sim_argument(thread, 0),
			    sim_argument(thread, 1) & TIMER_ABSTIME, sim_argument(thread, 2), sim_argument(thread, 3));
	return sim_call_point(thread, COST_CALL);
}

static enum ending leave_gettime(struct thread *thread)
{
	if (!thread->call.result)
		report(thread, thread->call.rule->detail, (int)sim_argument(thread, 0), sim_argument(thread, 1));
	return sim_call_point(thread, COST_CLOCK);
}

static enum handling enter_timer_delete(struct thread *thread)
{
	forget(find(thread->group, TIMER_POSIX, (int)sim_argument(thread, 0)));
	return CALL_PASS;
}

/* The timers of CPU time never expire. */
static enum handling enter_setitimer(struct thread *thread)
{
	if (sim_argument(thread, 0) != ITIMER_REAL)
		return sim_call_answer(thread, 0);
	return sim_call_answer(thread,
			       set(thread, TIMER_ALARM, 0, false, sim_argument(thread, 1), sim_argument(thread, 2)));
}

static enum handling enter_alarm(struct thread *thread)
{
	const uint64_t left_ns = time_left_ns(find(thread->group, TIMER_ALARM, 0));
	const uint64_t length_ns = (uint32_t)sim_argument(thread, 0) * NS_PER_S;

	arm(thread, TIMER_ALARM, 0, length_ns ? sim_world_after_ns(length_ns) : NEVER, 0);
	return sim_call_answer(thread, (long)howmany(left_ns, NS_PER_S));
}

const struct call_rule sim_timer_rules[] = {
	{ SYS_timerfd_settime, enter_settime, leave_settime, TIMER_FD },
	{ SYS_timerfd_gettime, sim_call_run, leave_gettime, TIMER_FD },
	{ SYS_timer_settime, enter_settime, leave_settime, TIMER_POSIX },
	{ SYS_timer_gettime, sim_call_run, leave_gettime, TIMER_POSIX },
	{ SYS_timer_delete, enter_timer_delete, NULL, 0 },
	{ SYS_setitimer, enter_setitimer, NULL, 0 },
	{ SYS_getitimer, sim_call_run, leave_gettime, TIMER_ALARM },
	{ SYS_alarm, enter_alarm, NULL, 0 },
	{ 0 },
};
