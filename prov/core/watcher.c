/*
 * The kernel reports munmap(), mremap(), madvise() and brk() through a userfaultfd, and holds the caller until our
 * thread has read the report. That thread only appends to a log, which caches read for themselves. It takes no lock and
 * never allocates, so it cannot wait for a thread that is waiting for it.
 *
 * Memory is registered for write protection, which we never turn on: that gives the reports, and no page faults.
 */
#include "core/watcher.h"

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

#include "core/provider.h"

#define LOG_SIZE 4096
#define EVENTS (UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP)

enum state { UNTRIED, STARTING, WATCHING, UNAVAILABLE };

static struct {
	_Atomic enum state state;
	int fd, stop_fd;
	pthread_t thread;
	_Atomic bool reading; /* a caller may have been let go, and its change not be in the log yet */
	_Atomic uint64_t change_count;
	struct {
		_Atomic uintptr_t start, end;
	} log[LOG_SIZE];
} watcher;

static void log_change(uintptr_t start, uintptr_t end)
{
	uint64_t index = watcher.change_count;

	/* A fork on another thread may move the count on meanwhile. */
	do {
		watcher.log[index % LOG_SIZE].start = start;
		watcher.log[index % LOG_SIZE].end = end;
	} while (!atomic_compare_exchange_strong(&watcher.change_count, &index, index + 1));
}

static void *read_reports(void *unused)
{
	struct pollfd sources[] = { { watcher.fd, POLLIN, 0 }, { watcher.stop_fd, POLLIN, 0 } };
	struct uffd_msg report;

	while (poll(sources, ARRAY_SIZE(sources), -1) < 0 || !sources[1].revents) {
		watcher.reading = true;
		if (read(watcher.fd, &report, sizeof(report)) == sizeof(report)) {
			if (report.event == UFFD_EVENT_REMAP)
				log_change(report.arg.remap.from, report.arg.remap.from + report.arg.remap.len);
			else if (report.event == UFFD_EVENT_UNMAP || report.event == UFFD_EVENT_REMOVE)
				log_change(report.arg.remove.start, report.arg.remove.end);
		}
		watcher.reading = false;
	}
	return NULL;
}

/* Before Linux 5.12, a fork leaves pinned pages to whichever side does not write first. A lost log drops them all. */
static void distrust_everything(void)
{
	watcher.change_count += LOG_SIZE;
}

static void close_descriptors(void)
{
	close(watcher.fd);
	close(watcher.stop_fd);
}

/* A child has neither the thread nor the registrations. */
static void start_afresh(void)
{
	if (watcher.state == WATCHING)
		close_descriptors();
	watcher.state = UNTRIED;
	watcher.reading = false;
	distrust_everything();
}

static void handle_forks(void)
{
	pthread_atfork(NULL, distrust_everything, start_afresh);
}

static int start_thread(void)
{
	sigset_t all, before;
	int error;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	error = pthread_create(&watcher.thread, NULL, read_reports, NULL);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	return error;
}

static int start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int error;

	pthread_once(&once, handle_forks);
	/* Needs no privilege with this flag, which kernels before 5.11 do not know. */
	watcher.fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);
	if (watcher.fd < 0 && errno == EINVAL)
		watcher.fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK);
	if (watcher.fd < 0)
		return errno;
	watcher.stop_fd = eventfd(0, EFD_CLOEXEC);
	if (watcher.stop_fd < 0 || ioctl(watcher.fd, UFFDIO_API, &(struct uffdio_api){ UFFD_API, EVENTS, 0 }))
		error = errno;
	else
		error = start_thread();
	if (error)
		close_descriptors();
	return error;
}

static bool is_watching(void)
{
	enum state untried = UNTRIED;

	if (watcher.state == UNTRIED && atomic_compare_exchange_strong(&watcher.state, &untried, STARTING)) {
		const int error = start();

		if (error)
			log_info(FI_LOG_MR, "no userfaultfd (%s), so buffers are registered for each operation",
				 strerror(error));
		watcher.state = error ? UNAVAILABLE : WATCHING;
	}
	return watcher.state == WATCHING;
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

bool watcher_watch(uintptr_t start, uintptr_t end)
{
	return is_watching() && widen_to_mappings(&start, &end) &&
	       !ioctl(watcher.fd, UFFDIO_REGISTER,
		      &(struct uffdio_register){ .range = { start, end - start }, .mode = UFFDIO_REGISTER_MODE_WP });
}

/* The kernel refuses this request, which changes nothing, from the start of such a call until its report is read. */
void watcher_settle(uintptr_t address)
{
	const size_t page_size = sysconf(_SC_PAGESIZE);
	struct uffdio_writeprotect nothing = { { align_down(address, page_size), page_size },
					       UFFDIO_WRITEPROTECT_MODE_DONTWAKE };

	while (watcher.state == WATCHING && ioctl(watcher.fd, UFFDIO_WRITEPROTECT, &nothing) && errno == EAGAIN)
		sched_yield();
}

bool watcher_next_change(uint64_t *seen, uintptr_t *start, uintptr_t *end)
{
	while (watcher.reading)
		sched_yield();
	if (*seen == watcher.change_count)
		return false;
	*start = watcher.log[*seen % LOG_SIZE].start;
	*end = watcher.log[*seen % LOG_SIZE].end;
	if (watcher.change_count - (*seen)++ >= LOG_SIZE) {
		*seen = watcher.change_count;
		*start = 0;
		*end = UINTPTR_MAX;
	}
	return true;
}

void watcher_stop(void)
{
	if (watcher.state != WATCHING)
		return;
	watcher.state = UNAVAILABLE;
	eventfd_write(watcher.stop_fd, 1);
	/* Joining may unmap a stack, and nobody would read that report. */
	close(watcher.fd);
	pthread_join(watcher.thread, NULL);
	close(watcher.stop_fd);
}
