/*
 * The kernel holds the guard, with the flags and mask of the program's action, so the program's handler runs on the
 * stack that it expects. The program's action is kept here, and is all that sigaction() and signal() show.
 */
#include "preload/guard.h"

#include <unistd.h>

#include "device/dma.h"
#include "util/hook.h"

/* A child of vfork() resets its handlers, and must not change the actions of its parent, whose memory it shares. */
static _Atomic pid_t guarded_pid;

static struct sigaction *program_action(int number)
{
	static struct sigaction segv, bus;

	return number == SIGSEGV ? &segv : number == SIGBUS ? &bus : NULL;
}

/* In one place, so that the look-up is done before the guard needs it in a signal handler. */
static int libc_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	return NEXT(sigaction)(number, action, old);
}

static void guard(int number, siginfo_t *info, void *context)
{
	const struct sigaction action = *program_action(number);
	const bool sent = info->si_code <= 0;

	sim_dma_recover(info, context);
	if (action.sa_handler == SIG_IGN && sent)
		return;
	if (action.sa_handler == SIG_IGN || action.sa_handler == SIG_DFL) {
		/* On return the instruction faults again, and ends the process. */
		libc_sigaction(number, &(struct sigaction){ .sa_handler = SIG_DFL }, NULL);
		if (sent)
			raise(number);
		return;
	}
	if (action.sa_flags & SA_RESETHAND)
		program_action(number)->sa_handler = SIG_DFL;
	if (action.sa_flags & SA_SIGINFO)
		action.sa_sigaction(number, info, context);
	else
		action.sa_handler(number);
}

static void put_guard_in_front(int number)
{
	struct sigaction action;

	if (!program_action(number) || load_relaxed(&guarded_pid) != getpid() ||
	    libc_sigaction(number, NULL, &action) || action.sa_sigaction == guard)
		return;
	*program_action(number) = action;
	/* Go insists that a handler which its threads may run uses their signal stack. */
	if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN)
		action.sa_flags |= SA_ONSTACK;
	action.sa_sigaction = guard;
	action.sa_flags = (int)((action.sa_flags | SA_SIGINFO) & ~SA_RESETHAND);
	libc_sigaction(number, &action, NULL);
}

void sim_guard_install(void)
{
	store_relaxed(&guarded_pid, getpid());
	put_guard_in_front(SIGSEGV);
	put_guard_in_front(SIGBUS);
}

/* The kernel kills a thread that faults with the signal blocked, so the guard's signals stay out of the mask. */
static const sigset_t *without_faults(int how, const sigset_t *set, sigset_t *copy)
{
	if (!set || how == SIG_UNBLOCK)
		return set;
	*copy = *set;
	sigdelset(copy, SIGSEGV);
	sigdelset(copy, SIGBUS);
	return copy;
}

EXPORT int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	struct sigaction copy;
	int result;

	if (action && !program_action(number)) {
		copy = *action;
		without_faults(SIG_BLOCK, &action->sa_mask, &copy.sa_mask);
		action = &copy;
	}
	result = libc_sigaction(number, action, old);
	if (!result && old && old->sa_sigaction == guard && program_action(number))
		*old = *program_action(number);
	if (!result && action)
		put_guard_in_front(number);
	return result;
}

EXPORT int pthread_sigmask(int how, const sigset_t *set, sigset_t *old)
{
	sigset_t copy;

	return NEXT(pthread_sigmask)(how, without_faults(how, set, &copy), old);
}

EXPORT int sigprocmask(int how, const sigset_t *set, sigset_t *old)
{
	sigset_t copy;

	return NEXT(sigprocmask)(how, without_faults(how, set, &copy), old);
}

/* A signal handler may be the first caller of these two, and must not look a symbol up. */
__attribute__((constructor)) static void look_up_mask_functions(void)
{
	pthread_sigmask(SIG_BLOCK, NULL, NULL);
	sigprocmask(SIG_BLOCK, NULL, NULL);
}

static sighandler_t after_signal(int number, sighandler_t old)
{
	if ((void *)old == (void *)guard && program_action(number))
		old = program_action(number)->sa_handler;
	put_guard_in_front(number);
	return old;
}

EXPORT sighandler_t signal(int number, sighandler_t handler)
{
	return after_signal(number, NEXT(signal)(number, handler));
}

/* What signal() becomes in a program that is built as strict ISO C. */
EXPORT sighandler_t __sysv_signal(int number, sighandler_t handler)
{
	return after_signal(number, NEXT(__sysv_signal)(number, handler));
}
