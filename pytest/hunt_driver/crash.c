/* Leaves on the board where a crash was, or a spin that never polls the card. */
#include <dlfcn.h>
#include <execinfo.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>

#include "driver.h"

#define SPIN_SECONDS 1
#define MAX_DEPTH 16

/* One line for each frame: its library, and the offset there. */
static void on_crash(int number)
{
	char *text = board->nodes[self].frames;
	void *frames[MAX_DEPTH];
	const int depth = backtrace(frames, MAX_DEPTH); // NOLINT(bugprone-signal-handler): it has been loaded
	size_t used = 0;
	Dl_info place;

	for (int i = 0; i < depth && used < HUNT_MAX_FRAMES; i++)
		if (dladdr(frames[i], &place))
			used += snprintf(text + used, HUNT_MAX_FRAMES - used, "%#tx %s\n",
					 (char *)frames[i] - (char *)place.dli_fbase, place.dli_fname);
	raise(number);
}

void crashes_report(void)
{
	static const int signals[] = { SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL, SIGPROF };
	static char stack[1 << 16];
	const struct sigaction action = { .sa_handler = on_crash, .sa_flags = SA_RESETHAND | SA_ONSTACK };
	void *frame;

	/* The first call loads a library, which a broken heap would not allow. */
	backtrace(&frame, 1);
	sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) }, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
		sigaction(signals[i], &action, NULL);
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
}

/* Opening an endpoint may take long, if its pools are large. */
void spin_timer_restart(void)
{
	const bool has_opened = board->nodes[self].readiness == HUNT_HAS_ENDPOINT;

	setitimer(ITIMER_PROF, &(struct itimerval){ .it_value.tv_sec = has_opened ? SPIN_SECONDS : 0 }, NULL);
}
