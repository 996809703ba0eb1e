/*
 * The kernel reports munmap(), mremap(), madvise() and brk() through a userfaultfd, and blocks the caller until our
 * thread has read the report. That thread only appends to a log, which each MR cache reads for itself. It takes no lock
 * and never allocates, so it cannot wait for a thread that is blocked on it.
 *
 * Memory is registered for write protection, which we never turn on: that gives the reports, and no page faults.
 */
#include "mr/monitor.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "util/log.h"

#define LOG_SIZE 4096
#define EVENTS (UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP)

enum state { UNTRIED, STARTING, RUNNING, UNAVAILABLE };

static struct {
	_Atomic enum state state;
	int fd, stop_fd;
	pthread_t thread;
	_Atomic bool reading; /* munmap() may have returned, and its range not be in the log yet */
	_Atomic uint64_t change_count;
	struct {
		_Atomic uintptr_t start, end;
	} log[LOG_SIZE];
} monitor;

static void log_change(uintptr_t start, uintptr_t end)
{
	uint64_t index = monitor.change_count;

	/* A fork on another thread may move the count on meanwhile. */
	do {
		monitor.log[index % LOG_SIZE].start = start;
		monitor.log[index % LOG_SIZE].end = end;
	} while (!atomic_compare_exchange_strong(&monitor.change_count, &index, index + 1));
}

static void *read_reports(void *unused)
{
	struct pollfd sources[] = { { monitor.fd, POLLIN, 0 }, { monitor.stop_fd, POLLIN, 0 } };
	struct uffd_msg report;

	while (poll(sources, ARRAY_SIZE(sources), -1) < 0 || !sources[1].revents) {
		monitor.reading = true;
		if (read(monitor.fd, &report, sizeof(report)) == sizeof(report)) {
			if (report.event == UFFD_EVENT_REMAP)
				log_change(report.arg.remap.from, report.arg.remap.from + report.arg.remap.len);
			else if (report.event == UFFD_EVENT_UNMAP || report.event == UFFD_EVENT_REMOVE)
				log_change(report.arg.remove.start, report.arg.remove.end);
		}
		monitor.reading = false;
	}
	return NULL;
}

/*
 * Before Linux 5.12, fork() leaves a pinned page to whichever process does not write to it first. Overrunning the log
 * makes every cache drop all of its MRs.
 */
static void invalidate_all(void)
{
	monitor.change_count += LOG_SIZE;
}

static void close_descriptors(void)
{
	close(monitor.fd);
	close(monitor.stop_fd);
}

/* A child has neither the thread nor the registrations. */
static void start_afresh(void)
{
	if (monitor.state == RUNNING)
		close_descriptors();
	monitor.state = UNTRIED;
	monitor.reading = false;
	invalidate_all();
}

static void handle_forks(void)
{
	pthread_atfork(NULL, invalidate_all, start_afresh);
}

static int start_thread(void)
{
	sigset_t all, before;
	int error;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	error = pthread_create(&monitor.thread, NULL, read_reports, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return error;
}

static int start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int error;

	pthread_once(&once, handle_forks);
	/* Needs no privilege with this flag, which kernels before 5.11 do not know. */
	monitor.fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);
	if (monitor.fd < 0 && errno == EINVAL)
		monitor.fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK);
	if (monitor.fd < 0)
		return errno;
	monitor.stop_fd = eventfd(0, EFD_CLOEXEC);
	if (monitor.stop_fd < 0 || ioctl(monitor.fd, UFFDIO_API, &(struct uffdio_api){ UFFD_API, EVENTS, 0 }))
		error = errno;
	else
		error = start_thread();
	if (error)
		close_descriptors();
	return error;
}

static bool is_running(void)
{
	enum state untried = UNTRIED;

	if (monitor.state == UNTRIED && atomic_compare_exchange_strong(&monitor.state, &untried, STARTING)) {
		const int error = start();

		if (error)
			srd_info(FI_LOG_MR, "no userfaultfd (%s), so buffers are registered for each operation",
				 strerror(error));
		monitor.state = error ? UNAVAILABLE : RUNNING;
	}
	return monitor.state == RUNNING;
}

/*
 * To register part of a mapping would split it, and mremap() refuses a range that spans several. False for a shared
 * mapping, whose pages others can replace with no report.
 */
static bool widen_to_mappings(uintptr_t *start, uintptr_t *end)
{
	FILE *maps = fopen("/proc/self/maps", "re");
	char *line = NULL, *rest;
	uintptr_t high = 0;
	bool is_private = true;
	size_t size = 0;

	if (!maps)
		return false;
	while (high < *end && getline(&line, &size, maps) > 0) {
		const uintptr_t low = strtoull(line, &rest, 16);

		high = strtoull(rest + 1, &rest, 16);
		is_private &= high <= *start || rest[strlen(" rwx")] == 'p';
		if (low <= *start && *start < high)
			*start = low;
	}
	free(line);
	fclose(maps);
	*end = MAX(*end, high);
	return is_private;
}

bool srd_monitor_subscribe(uintptr_t start, uintptr_t end)
{
	return is_running() && widen_to_mappings(&start, &end) &&
	       !ioctl(monitor.fd, UFFDIO_REGISTER,
		      &(struct uffdio_register){ .range = { start, end - start }, .mode = UFFDIO_REGISTER_MODE_WP });
}

/* From the start of an munmap() until its report is read, the kernel answers EAGAIN to this harmless request. */
void srd_monitor_settle(uintptr_t address)
{
	const size_t page_size = sysconf(_SC_PAGESIZE);
	struct uffdio_writeprotect nothing = { { align_down(address, page_size), page_size },
					       UFFDIO_WRITEPROTECT_MODE_DONTWAKE };

	while (monitor.state == RUNNING && ioctl(monitor.fd, UFFDIO_WRITEPROTECT, &nothing) && errno == EAGAIN)
		sched_yield();
}

bool srd_monitor_next_change(uint64_t *seen, uintptr_t *start, uintptr_t *end)
{
	while (monitor.reading)
		sched_yield();
	if (*seen == monitor.change_count)
		return false;
	*start = monitor.log[*seen % LOG_SIZE].start;
	*end = monitor.log[*seen % LOG_SIZE].end;
	if (monitor.change_count - (*seen)++ >= LOG_SIZE) {
		*seen = monitor.change_count;
		*start = 0;
		*end = UINTPTR_MAX;
	}
	return true;
}

void srd_monitor_stop(void)
{
	if (monitor.state != RUNNING)
		return;
	monitor.state = UNAVAILABLE;
	eventfd_write(monitor.stop_fd, 1);
	/* Joining may unmap a stack, and nobody would read that report. */
	close(monitor.fd);
	pthread_join(monitor.thread, NULL);
	close(monitor.stop_fd);
}
