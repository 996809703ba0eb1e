/*
 * Leaves a backtrace in the shared state after a crash, after a spin that never polls the card (SIGPROF), and in a
 * deadlock, for which `srdlab hunt` sends SIGALRM.
 */
#include <dlfcn.h>
#include <execinfo.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/time.h>

#include "driver.h"

#define SPIN_SECONDS 1
#define SANITIZED_SPIN_SECONDS 4
#define MAX_DEPTH 64

/* Not NULL under AddressSanitizer. */
__attribute__((weak, visibility("default"))) int __asan_report_present(void);

/* Writes a line for each frame: the offset in a library, and the library's path. */
static void on_crash(int number)
{
	char *text = hunt_shared->nodes[hunt_self].frames;
	void *frames[MAX_DEPTH];
	const int depth = backtrace(frames, MAX_DEPTH); // NOLINT(bugprone-signal-handler): libgcc is loaded
	size_t used = 0;
	Dl_info info;

	/* A report can take seconds to name its frames, and ends the process itself. */
	if (number == SIGPROF && __asan_report_present && __asan_report_present()) // NOLINT(bugprone-signal-handler)
		return;
	for (int i = 0; i < depth && used < HUNT_BACKTRACE_SIZE; i++)
		if (dladdr(frames[i], &info))
			used += snprintf(text + used, HUNT_BACKTRACE_SIZE - used, "%#tx %s\n",
					 (char *)frames[i] - (char *)info.dli_fbase, info.dli_fname);
	raise(number);
}

void hunt_crash_handler_install(void)
{
	static const int signals[] = { SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL, SIGPROF, SIGALRM };
	static char stack[1 << 16];
	const struct sigaction action = { .sa_handler = on_crash, .sa_flags = SA_RESETHAND | SA_ONSTACK };
	void *frame;

	/* The first backtrace() loads libgcc, which would fail on a corrupt heap. */
	backtrace(&frame, 1);
	sigaltstack(&(stack_t){ .ss_sp = stack, .ss_size = sizeof(stack) }, NULL);
	for (size_t i = 0; i < ARRAY_SIZE(signals); i++)
		sigaction(signals[i], &action, NULL);
	setrlimit(RLIMIT_CORE, &(struct rlimit){ 0, 0 });
}

/* The timer stays off until the first endpoint is open, since large pools take long to set up. */
void hunt_spin_timer_restart(void)
{
	const bool has_opened = hunt_shared->nodes[hunt_self].setup == HUNT_SETUP_ENDPOINT;
	const int seconds = __asan_report_present ? SANITIZED_SPIN_SECONDS : SPIN_SECONDS;

	setitimer(ITIMER_PROF, &(struct itimerval){ .it_value.tv_sec = has_opened ? seconds : 0 }, NULL);
}
