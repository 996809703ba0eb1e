/*
 * srdlab-reaper CONTROL ENVIRONMENT KEEPALIVE COMMAND...: runs a command, and ends its whole process tree with the run.
 *
 * The first three arguments are descriptors:
 *
 * CONTROL      A socket, on which the reaper sends the command's pid and later its wait status. When the launcher shuts
 *              its end down, or dies, the reaper ends every descendant.
 * ENVIRONMENT  The command's variables, each ended by a NUL. They come this way so that LD_PRELOAD spares the reaper.
 * KEEPALIVE    Only held open. The run's files are removed once every process has closed it.
 *
 * With "adopt" for ENVIRONMENT, COMMAND is the pid of a child that was forked before this program was executed.
 */
#include <errno.h>
#include <fcntl.h>
#include <glob.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define GRACE_MS 1500
#define STEP_MS 2
#define CANNOT_RUN 125

static int control_fd;
static pid_t command;

static void send_to_launcher(int value)
{
	send(control_fd, &value, sizeof(value), MSG_NOSIGNAL);
}

static void load_environment(int fd)
{
	FILE *stream = fdopen(fd, "r");
	char *entry = NULL;

	clearenv();
	for (size_t size = 0; stream && getdelim(&entry, &size, '\0', stream) > 0; entry = NULL, size = 0)
		putenv(entry);
	free(entry);
	if (stream)
		fclose(stream);
}

/* In a deterministic run, SRDLAB_SUPERVISOR has the supervisor's pid, and a socket on which to wait for it. */
static void wait_for_supervisor(void)
{
	char *setting = getenv("SRDLAB_SUPERVISOR"), byte = 0;
	int fd;

	if (!setting)
		return;
	prctl(PR_SET_PTRACER, strtoul(setting, &setting, 10));
	fd = (int)strtol(setting, NULL, 10);
	unsetenv("SRDLAB_SUPERVISOR");
	if (write(fd, &byte, 1) != 1 || read(fd, &byte, 1) != 1)
		_exit(CANNOT_RUN);
	close(fd);
	prctl(PR_SET_TSC, (unsigned long)PR_TSC_SIGSEGV);
}

static void run_command(char **argv, int environment_fd, pid_t reaper)
{
	sigset_t none;

	prctl(PR_SET_PDEATHSIG, (unsigned long)SIGKILL);
	if (getppid() != reaper)
		_exit(CANNOT_RUN);
	sigemptyset(&none);
	sigprocmask(SIG_SETMASK, &none, NULL);
	load_environment(environment_fd);
	wait_for_supervisor();
	execvp(argv[0], argv);
	fprintf(stderr, "srdlab: cannot run %s: %m\n", argv[0]);
	_exit(errno == ENOENT ? 127 : 126);
}

static pid_t start(char **argv, int environment_fd)
{
	const pid_t reaper = getpid(), child = fork();

	if (!child)
		run_command(argv, environment_fd, reaper);
	close(environment_fd);
	return child;
}

/* Returns false once no child is left. */
static bool reap_children(void)
{
	int status;
	pid_t child;

	while ((child = waitpid(-1, &status, WNOHANG)) > 0)
		if (child == command)
			send_to_launcher(status);
	return child == 0;
}

static pid_t read_parent_pid(const char *stat_path)
{
	FILE *file = fopen(stat_path, "re");
	char text[512] = "";
	const char *name_end;

	if (!file)
		return 0;
	name_end = fread(text, 1, sizeof(text) - 1, file) ? strrchr(text, ')') : NULL;
	fclose(file);
	return name_end ? (pid_t)strtol(name_end + strlen(") S "), NULL, 10) : 0;
}

/*
 * Only children are signalled: their pids cannot be reused until they are reaped here, and as each one ends, its own
 * children become the reaper's.
 */
static void signal_children(int signal)
{
	glob_t found;

	if (glob("/proc/[0-9]*/stat", GLOB_NOSORT, NULL, &found))
		return;
	for (size_t i = 0; i < found.gl_pathc; i++) {
		const pid_t pid = (pid_t)strtol(found.gl_pathv[i] + strlen("/proc/"), NULL, 10);

		if (read_parent_pid(found.gl_pathv[i]) == getpid()) {
			kill(pid, signal);
			kill(pid, SIGCONT);
		}
	}
	globfree(&found);
}

/* SIGTERM comes first, so that an MPI launcher can remove its files. */
static void end_descendants(void)
{
	for (int waited_ms = 0; reap_children(); waited_ms += STEP_MS) {
		if (waited_ms >= GRACE_MS)
			signal_children(SIGKILL);
		else if (waited_ms % (GRACE_MS / 5) == 0)
			signal_children(SIGTERM);
		usleep(STEP_MS * 1000);
	}
}

static void wait_for_shutdown(int signal_fd)
{
	struct pollfd events[] = { { control_fd, POLLIN, 0 }, { signal_fd, POLLIN, 0 } };
	struct signalfd_siginfo received;

	for (;;) {
		if (poll(events, 2, -1) < 0)
			continue;
		if (events[0].revents || read(signal_fd, &received, sizeof(received)) < 0 ||
		    received.ssi_signo != SIGCHLD)
			return;
		reap_children();
	}
}

/* A blocked signal is queued even if it is ignored, so a hangup under nohup would end a command that is starting. */
static void handle_unless_ignored(sigset_t *handled, int number)
{
	struct sigaction action;

	if (sigaction(number, NULL, &action) || action.sa_handler != SIG_IGN)
		sigaddset(handled, number);
}

int main(int argc, char **argv)
{
	sigset_t handled;

	if (argc < 5) {
		fprintf(stderr, "usage: srdlab-reaper CONTROL ENVIRONMENT KEEPALIVE COMMAND...\n");
		return CANNOT_RUN;
	}
	control_fd = (int)strtol(argv[1], NULL, 10);
	fcntl(control_fd, F_SETFD, FD_CLOEXEC);
	fcntl((int)strtol(argv[3], NULL, 10), F_SETFD, FD_CLOEXEC);

	sigemptyset(&handled);
	sigaddset(&handled, SIGCHLD);
	sigaddset(&handled, SIGTERM);
	handle_unless_ignored(&handled, SIGINT);
	handle_unless_ignored(&handled, SIGHUP);
	signal(SIGCHLD, SIG_DFL);
	sigprocmask(SIG_BLOCK, &handled, NULL);
	prctl(PR_SET_CHILD_SUBREAPER, 1UL);

	command = strcmp(argv[2], "adopt") ? start(argv + 4, (int)strtol(argv[2], NULL, 10)) :
					     (pid_t)strtol(argv[4], NULL, 10);
	if (command < 0) {
		perror("srdlab: fork");
		return CANNOT_RUN;
	}
	/*
	 * The command stays in the launcher's process group, so that it can use the terminal. The reaper leaves the
	 * group, to survive a signal to it.
	 */
	setpgid(0, 0);
	send_to_launcher(command);
	reap_children();

	wait_for_shutdown(signalfd(-1, &handled, SFD_CLOEXEC));
	end_descendants();
	return 0;
}
