/*
 * srdlab-supervisor FABRIC SOCKET [ADDRESSES_REPEAT]: the launcher's requests, one in each message on that socket.
 * The run stands still between them, so the launcher's own timing has no part in it.
 *
 *     attach PID         takes over a command that waits to call exec()
 *     run NS             runs until that virtual time, or until a command has ended or listens
 *     signal PID NUMBER
 *     break RECORDS      makes "run" end when the trace has so many records; with 0, at the first failure
 *     log PID FD         logs the digests to that descriptor of the launcher's, or compares them with it
 *     switches FIRST LAST  carries out only these of the switches that the seed draws
 *     kill PID           ends a command and its descendants
 *     detach             leaves every process stopped, for a debugger
 *
 * Each is answered by "done VERDICT NS DIGEST SWITCHES", after any of "exit PID NS", "break PID TID", "crash",
 * "warning TEXT" and "error TEXT". While "run" is going, the socket may bring only "halt", which ends the run for good.
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include "supervisor/tracee.h"
#include "supervisor/world.h"

#define TICK_US 1000
#define MAX_MESSAGE 1024
#define OPTIONS \
	(PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACECLONE | PTRACE_O_TRACEFORK | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC | \
	 PTRACE_O_EXITKILL)

struct world sim_world = { .last_switch = UINT64_MAX };
static int launcher_fd;
static volatile sig_atomic_t has_ticked, was_signalled;
static bool is_detached;

void sim_launcher_tell(const char *format, ...)
{
	char message[MAX_MESSAGE];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(message, sizeof(message), format, arguments);
	va_end(arguments);
	while (send(launcher_fd, message, strlen(message), MSG_NOSIGNAL) < 0 && errno == EINTR)
		;
}

void sim_launcher_warn(struct thread *thread, const char *what)
{
	char who[MAX_MESSAGE];

	if (thread->last_warning == what)
		return;
	thread->last_warning = what;
	sim_tracee_describe(thread, who, sizeof(who));
	sim_launcher_tell("warning %s: %s", what, who);
}

static void answer(const char *verdict)
{
	sim_launcher_tell("done %s %lu %016lx %lu", verdict, sim_world_now_ns(), sim_world.digest, sim_world.switches);
}

static void set_ticks(bool on)
{
	const struct timeval period = { .tv_usec = on ? TICK_US : 0 };

	setitimer(ITIMER_REAL, &(struct itimerval){ period, period }, NULL);
}

static void attach(pid_t pid)
{
	int status;

	if (ptrace(PTRACE_SEIZE, pid, NULL, as_pointer(OPTIONS)) || ptrace(PTRACE_INTERRUPT, pid, NULL, NULL) ||
	    waitpid(pid, &status, __WALL) != pid)
		sim_launcher_tell("error %s", strerror(errno));
	else
		sim_thread_add(pid, NULL);
}

/* command is 0 for all. */
static void kill_command(pid_t command)
{
	const struct thread *thread;

	TAILQ_FOREACH(thread, &sim_threads, link)
	if (!thread->has_ended && thread == thread->group->leader && (!command || thread->group->command == command))
		kill(thread->tid, SIGKILL);
	if (!is_detached)
		sim_threads_settle();
}

static void detach(void)
{
	const struct thread *thread;

	TAILQ_FOREACH(thread, &sim_threads, link)
	{
		if (thread->has_ended || is_detached)
			continue;
		/* Every thread gets its own signal, so that none runs an instruction first. */
		syscall(SYS_tgkill, thread->group->pid, thread->tid, SIGSTOP);
		ptrace(PTRACE_DETACH, thread->tid, NULL, NULL);
	}
	is_detached = true;
}

static const char *run(uint64_t until_ns)
{
	static const char *const verdicts[] = { [VERDICT_PAUSED] = "paused",
						[VERDICT_DEADLOCK] = "deadlock",
						[VERDICT_LIVELOCK] = "livelock",
						[VERDICT_BREAK] = "break" };
	enum verdict verdict;

	set_ticks(true);
	verdict = sim_policy_run(until_ns);
	set_ticks(false);
	return verdicts[verdict];
}

static void carry_out(char *request)
{
	char *rest = request + strcspn(request, " ");
	const char *verdict = "paused";
	uint64_t first, second;

	if (*rest)
		*rest++ = '\0';
	first = strtoull(rest, &rest, 10);
	second = strtoull(rest, NULL, 10);
	if (!strcmp(request, "halt"))
		return; /* too late: the "run" that it was meant for is answered */
	if (!strcmp(request, "attach")) {
		attach((pid_t)first);
	} else if (!strcmp(request, "run")) {
		verdict = run(first);
	} else if (!strcmp(request, "signal")) {
		kill((pid_t)first, (int)second);
		sim_world.signals++;
		sim_threads_settle();
	} else if (!strcmp(request, "break")) {
		sim_world.fabric->schedule.break_at = first;
		sim_world.breaks_at_failure = !first;
	} else if (!strcmp(request, "log")) {
		char path[sizeof("/proc//fd/") + 2 * sizeof("18446744073709551615")];

		snprintf(path, sizeof(path), "/proc/%lu/fd/%lu", first, second);
		sim_digest_use_log(open(path, O_RDWR | O_CLOEXEC));
	} else if (!strcmp(request, "switches")) {
		sim_world.first_switch = first;
		sim_world.last_switch = second;
	} else if (!strcmp(request, "kill")) {
		kill_command((pid_t)first);
	} else {
		detach();
	}
	answer(verdict);
}

__attribute__((noreturn)) static void serve(void)
{
	char request[MAX_MESSAGE];
	ssize_t size;

	while ((size = recv(launcher_fd, request, sizeof(request) - 1, 0)) > 0 || (size < 0 && errno == EINTR)) {
		request[MAX(size, 0)] = '\0';
		if (size > 0)
			carry_out(request);
	}
	kill_command(0);
	exit(EXIT_SUCCESS);
}

/* The thread that is running may be anywhere. */
static void stop_running_thread(void)
{
	const struct thread *thread;
	unsigned long unused;
	int status;

	TAILQ_FOREACH(thread, &sim_threads, link)
	if (!thread->has_ended && thread->wait != WAIT_SIBLINGS &&
	    ptrace(PTRACE_GETEVENTMSG, thread->tid, NULL, &unused) &&
	    !ptrace(PTRACE_INTERRUPT, thread->tid, NULL, NULL))
		while (!thread->has_ended && sim_threads_wait(&status) != thread->tid)
			;
}

void sim_launcher_check(void)
{
	char byte;

	/* The terminal's signal has reached the run's processes too. */
	sim_world.signals += was_signalled;
	was_signalled = false;
	if (!has_ticked)
		return;
	has_ticked = false;
	if (recv(launcher_fd, &byte, 1, MSG_DONTWAIT) < 0)
		return;
	set_ticks(false);
	stop_running_thread();
	answer("halted");
	serve();
}

static void on_signal(int number)
{
	*(number == SIGALRM ? &has_ticked : &was_signalled) = true;
}

int main(int argc, char **argv)
{
	const int handled[] = { SIGALRM, SIGINT, SIGQUIT, SIGHUP, SIGTERM, SIGCONT };
	struct rlimit files;
	sigset_t none;
	int fd;

	if (argc < 3)
		errx(EXIT_FAILURE, "usage: srdlab-supervisor FABRIC SOCKET [ADDRESSES_REPEAT]");
	fd = open(argv[1], O_RDWR | O_CLOEXEC);
	if (fd < 0 || (errno = -sim_model_map(fd, &sim_world.model)))
		err(EXIT_FAILURE, "%s", argv[1]);
	sim_world.fabric = &sim_world.model->fabric;
	sim_world.addresses_repeat = argc > 3;
	launcher_fd = (int)strtol(argv[2], NULL, 10);

	/* Each process of the run takes a descriptor. */
	getrlimit(RLIMIT_NOFILE, &files);
	files.rlim_cur = files.rlim_max;
	setrlimit(RLIMIT_NOFILE, &files);
	for (size_t i = 0; i < ARRAY_SIZE(handled); i++)
		sigaction(handled[i], &(struct sigaction){ .sa_handler = on_signal }, NULL);
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
	serve();
}
