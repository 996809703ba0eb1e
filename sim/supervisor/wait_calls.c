/* The calls that wait: sleeps and futexes, which the supervisor keeps, and polls, which the kernel answers. */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/select.h>
#include <sys/syscall.h>

#include "supervisor/calls.h"

#define PAGE_OFFSET_MASK 0xfff

/* Where a call has its timeout. */
enum timeout_form { TIMEOUT_NONE, TIMEOUT_MS, TIMEOUT_TIMESPEC, TIMEOUT_TIMEVAL };
#define TIMEOUT(form, index) (TIMEOUT_##form | (index) << 4)
#define FORM_OF(detail) ((detail)&0xf)
#define INDEX_OF(detail) ((int)((detail) >> 4 & 0xf))
#define REPORTS_TIME_LEFT 0x100
#define HAS_FD_SETS 0x200
#define SETS_SIGNAL_MASK 0x400
#define TIMES_OUT_WITH_EAGAIN 0x800
#define HAS_EFFECT 0x1000

static enum handling enter_sleep(struct thread *thread)
{
	const bool has_clock = sim_call_number(&thread->call.entry) == SYS_clock_nanosleep;
	uint64_t time_ns;

	if (!thread->call.is_retry) {
		if (!sim_call_read_time(thread, sim_argument(thread, has_clock ? 2 : 0), false, &time_ns))
			return CALL_PASS;
		thread->call.deadline_ns = has_clock && sim_argument(thread, 1) & TIMER_ABSTIME ?
						   sim_virtual_clock_reaches(time_ns) :
						   sim_world_after_ns(time_ns);
	}
	return sim_call_answer(thread, -ERESTARTNOHAND);
}

static enum ending leave_sleep(struct thread *thread)
{
	return sim_call_wait(thread, WAIT_TIME);
}

/* A shared futex has another address in each process. A wake too many does no harm, so its place in a page will do. */
static bool waits_on(const struct thread *waiter, const struct thread *waker, uint64_t address)
{
	const bool is_private = sim_argument(waker, 1) & FUTEX_PRIVATE_FLAG;

	if (waiter->has_ended || waiter->wait != WAIT_FUTEX || waiter->call.is_woken)
		return false;
	if (is_private || sim_argument(waiter, 1) & FUTEX_PRIVATE_FLAG)
		return waiter->group == waker->group && sim_argument(waiter, 0) == address;
	return !((sim_argument(waiter, 0) ^ address) & PAGE_OFFSET_MASK);
}

static struct thread *longest_waiter(const struct thread *waker, uint64_t address)
{
	struct thread *waiter, *longest = NULL;

	TAILQ_FOREACH(waiter, &sim_threads, link)
	if (waits_on(waiter, waker, address) && (!longest || waiter->call.started_ns < longest->call.started_ns))
		longest = waiter;
	return longest;
}

static int wake(const struct thread *waker, uint64_t address, int most)
{
	const bool is_exact = sim_argument(waker, 1) & FUTEX_PRIVATE_FLAG;
	int count = 0;

	for (struct thread *waiter; (count < most || !is_exact) && (waiter = longest_waiter(waker, address)); count++)
		waiter->call.is_woken = true;
	return MIN(count, most);
}

static enum handling enter_futex_wait(struct thread *thread, bool is_absolute)
{
	struct call *call = &thread->call;
	uint64_t time_ns;
	uint32_t word;

	if (call->is_woken)
		return sim_call_answer(thread, 0);
	if (!sim_tracee_read(thread, sim_argument(thread, 0), &word, sizeof(word)) ||
	    !sim_call_read_time(thread, sim_argument(thread, 3), false, &time_ns))
		return CALL_PASS;
	if (word != (uint32_t)sim_argument(thread, 2))
		return sim_call_answer(thread, -EAGAIN);
	if (!call->is_retry)
		call->deadline_ns = is_absolute ? sim_virtual_clock_reaches(time_ns) : sim_world_after_ns(time_ns);
	call->timeout_result = -ETIMEDOUT;
	return sim_call_answer(thread, sim_argument(thread, 3) ? -ERESTARTNOHAND : -ERESTARTSYS);
}

static enum handling enter_futex(struct thread *thread)
{
	const int operation = (int)sim_argument(thread, 1) & FUTEX_CMD_MASK;
	const uint64_t address = sim_argument(thread, 0);

	switch (operation) {
	case FUTEX_WAIT:
	case FUTEX_WAIT_BITSET:
		return enter_futex_wait(thread, operation == FUTEX_WAIT_BITSET);
	case FUTEX_WAKE:
		return sim_call_answer(thread, wake(thread, address, MAX((int)sim_argument(thread, 2), 1)));
	case FUTEX_WAKE_BITSET:
	case FUTEX_REQUEUE:
	case FUTEX_CMP_REQUEUE:
		return sim_call_answer(thread, wake(thread, address, INT_MAX));
	case FUTEX_WAKE_OP: /* the kernel changes the second word */
		wake(thread, address, INT_MAX);
		wake(thread, sim_argument(thread, 4), INT_MAX);
		return CALL_RUN;
	default: /* priority inheritance, as in a kernel built without it */
		return sim_call_answer(thread, -ENOSYS);
	}
}

static enum ending leave_futex(struct thread *thread)
{
	return sim_call_would_block(&thread->call) ? sim_call_wait(thread, WAIT_FUTEX) :
						     sim_call_point(thread, COST_CALL);
}

static enum handling enter_poll(struct thread *thread)
{
	struct call *call = &thread->call;
	const uint64_t detail = call->rule->detail, timeout = sim_argument(thread, INDEX_OF(detail));
	uint64_t time_ns = NEVER;

	if (call->is_retry)
		return CALL_TRY;
	if (FORM_OF(detail) == TIMEOUT_MS && (int)timeout >= 0)
		time_ns = (int)timeout * NS_PER_MS;
	if (FORM_OF(detail) > TIMEOUT_MS &&
	    !sim_call_read_time(thread, timeout, FORM_OF(detail) == TIMEOUT_TIMEVAL, &time_ns))
		return CALL_PASS;
	call->deadline_ns = sim_world_after_ns(time_ns);
	call->timeout_result = detail & TIMES_OUT_WITH_EAGAIN ? -EAGAIN : 0;
	return CALL_TRY;
}

static void clear_fd_sets(const struct thread *thread)
{
	const fd_mask none = 0;

	for (int set = 1; set <= 3; set++)
		for (int word = 0; sim_argument(thread, set) && word * NFDBITS < (int)sim_argument(thread, 0); word++)
			sim_tracee_write(thread, sim_argument(thread, set) + word * sizeof(none), &none, sizeof(none));
}

static enum ending leave_poll(struct thread *thread)
{
	struct call *call = &thread->call;
	const uint64_t detail = call->rule->detail, now_ns = sim_world_now_ns();

	if (detail & REPORTS_TIME_LEFT && call->deadline_ns != NEVER)
		sim_call_write_time(thread, sim_argument(thread, INDEX_OF(detail)), FORM_OF(detail) == TIMEOUT_TIMEVAL,
				    call->deadline_ns - MIN(call->deadline_ns, now_ns));
	if (!sim_call_would_block(call)) {
		if (detail & HAS_EFFECT && call->result >= 0)
			return sim_call_had_effect(thread);
		return sim_call_point(thread, call->result && call->result != -EAGAIN ? COST_CALL : COST_EMPTY_POLL);
	}
	sim_world.uses_file_locks |= call->rule->number == SYS_flock || call->rule->number == SYS_fcntl;
	if (detail & HAS_FD_SETS && call->deadline_ns <= now_ns)
		clear_fd_sets(thread);
	/* The call's own mask may let in a signal that is pending already. */
	if (detail & SETS_SIGNAL_MASK && !call->is_retry)
		thread->signals_seen--;
	return sim_call_wait(thread, WAIT_EFFECT);
}

static enum handling enter_fcntl(struct thread *thread)
{
	const int command = (int)sim_argument(thread, 1);

	return command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK || command == F_OFD_SETLKW ?
		       CALL_TRY :
		       CALL_PASS;
}

#define POLL(name, detail) \
	{ \
		SYS_##name, enter_poll, leave_poll, detail \
	}

const struct call_rule sim_wait_rules[] = {
	{ SYS_futex, enter_futex, leave_futex, 0 },
	{ SYS_nanosleep, enter_sleep, leave_sleep, 0 },
	{ SYS_clock_nanosleep, enter_sleep, leave_sleep, 0 },
	POLL(poll, TIMEOUT(MS, 2)),
	POLL(ppoll, TIMEOUT(TIMESPEC, 2) | REPORTS_TIME_LEFT | SETS_SIGNAL_MASK),
	POLL(select, TIMEOUT(TIMEVAL, 4) | REPORTS_TIME_LEFT | HAS_FD_SETS),
	POLL(pselect6, TIMEOUT(TIMESPEC, 4) | REPORTS_TIME_LEFT | HAS_FD_SETS | SETS_SIGNAL_MASK),
	POLL(epoll_wait, TIMEOUT(MS, 3)),
	POLL(epoll_pwait, TIMEOUT(MS, 3) | SETS_SIGNAL_MASK),
	POLL(wait4, 0),
	POLL(waitid, 0),
	POLL(pause, 0),
	POLL(rt_sigsuspend, SETS_SIGNAL_MASK),
	POLL(rt_sigtimedwait, TIMEOUT(TIMESPEC, 2) | TIMES_OUT_WITH_EAGAIN),
	POLL(flock, HAS_EFFECT),
	POLL(semop, HAS_EFFECT),
	POLL(semtimedop, TIMEOUT(TIMESPEC, 3) | TIMES_OUT_WITH_EAGAIN | HAS_EFFECT),
	POLL(msgsnd, HAS_EFFECT),
	POLL(msgrcv, HAS_EFFECT),
	{ SYS_fcntl, enter_fcntl, leave_poll, HAS_EFFECT },
	{ 0 },
};
