/*
 * The kernel reports munmap(), mremap(), madvise() and brk() through a userfaultfd, and blocks the caller until our
 * thread has read the report. That thread only appends to a log, which each MR cache reads for itself. It takes no lock
 * and never allocates, so it cannot wait for a thread that is blocked on it.
 *
 * Memory is registered for write protection, which we never turn on: that gives the reports, and no page faults.
 *
 * shmat(SHM_REMAP) replaces a mapping with no report. The new mapping is not registered, and that gives it away.
 */
#include "mr/monitor.h"

#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "mr/mappings.h"
#include "util/log.h"
#include "util/thread.h"

#ifndef UFFDIO_CONTINUE /* Linux 5.13 */
struct uffdio_continue {
	struct uffdio_range range;
	uint64_t mode;
	int64_t mapped;
};
#define UFFDIO_CONTINUE _IOWR(UFFDIO, 0x07, struct uffdio_continue)
#endif

#define LOG_SIZE 4096
#define EVENTS (UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE | UFFD_FEATURE_EVENT_REMAP)

enum state { UNTRIED, STARTING, RUNNING, UNAVAILABLE };

static struct {
	_Atomic enum state state;
	int fd, stop_fd;
	pthread_t thread;
	_Atomic int writers; /* while there is one, munmap() may have returned and its range not be in the log yet */
	_Atomic uint64_t change_count;
	struct {
		_Atomic uintptr_t start, end;
	} log[LOG_SIZE];
} monitor;

static void log_change(uintptr_t start, uintptr_t end)
{
	uint64_t index;

	monitor.writers++;
	index = monitor.change_count++;
	monitor.log[index % LOG_SIZE].start = start;
	monitor.log[index % LOG_SIZE].end = end;
	monitor.writers--;
}

static void *read_reports(void *unused)
{
	struct pollfd sources[] = { { monitor.fd, POLLIN, 0 }, { monitor.stop_fd, POLLIN, 0 } };
	struct uffd_msg report;

	while (poll(sources, ARRAY_SIZE(sources), -1) < 0 || !sources[1].revents) {
		monitor.writers++;
		if (read(monitor.fd, &report, sizeof(report)) == sizeof(report)) {
			if (report.event == UFFD_EVENT_REMAP) {
				log_change(report.arg.remap.from, report.arg.remap.from + report.arg.remap.len);
				log_change(report.arg.remap.to, report.arg.remap.to + report.arg.remap.len);
			} else if (report.event == UFFD_EVENT_UNMAP || report.event == UFFD_EVENT_REMOVE) {
				log_change(report.arg.remove.start, report.arg.remove.end);
			}
		}
		monitor.writers--;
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
	monitor.writers = 0;
	invalidate_all();
}

static void handle_forks(void)
{
	pthread_atfork(NULL, invalidate_all, start_afresh);
}

/*
 * Asks for something that makes no sense on anonymous memory, and touches no page. The kernel answers EAGAIN from the
 * start of an munmap() until its report is read, ENOENT unless the range is in one registered mapping, or else EINVAL.
 */
static bool is_in_one_registered_mapping(uintptr_t start, uintptr_t end)
{
	struct uffdio_continue request = { .range = { start, end - start } };
	int error;

	while ((error = ioctl(monitor.fd, UFFDIO_CONTINUE, &request) ? errno : 0) == EAGAIN)
		sched_yield();
	return error == EINVAL;
}

/* Before Linux 5.13 the request is unknown, so the answer is EINVAL although nothing is registered yet. */
static bool can_tell_registered_mappings(void)
{
	const size_t page_size = sysconf(_SC_PAGESIZE);
	const uintptr_t page = align_down((uintptr_t)&monitor, page_size);

	return !is_in_one_registered_mapping(page, page + page_size);
}

static int start(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int error;

	pthread_once(&once, handle_forks);
	/* This flag makes do without privilege. */
	monitor.fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);
	if (monitor.fd < 0)
		return errno;
	monitor.stop_fd = eventfd(0, EFD_CLOEXEC);
	if (monitor.stop_fd < 0 || ioctl(monitor.fd, UFFDIO_API, &(struct uffdio_api){ UFFD_API, EVENTS, 0 }))
		error = errno;
	else
		error = can_tell_registered_mappings() ? srd_thread_start(&monitor.thread, read_reports, NULL) : ENOSYS;
	if (error)
		close_descriptors();
	return error;
}

static enum state try_to_start(void)
{
	int error;

	/* libibverbs then hides registered pages from a child, which must not outlast the operation. */
	if (ibv_is_fork_initialized() == IBV_FORK_ENABLED) {
		srd_info(FI_LOG_MR, "ibv_fork_init() is in force, so buffers are registered for each operation");
		return UNAVAILABLE;
	}
	error = start();
	if (error)
		srd_info(FI_LOG_MR, "no userfaultfd (%s), so buffers are registered for each operation",
			 strerror(error));
	return error ? UNAVAILABLE : RUNNING;
}

static bool is_running(void)
{
	enum state untried = UNTRIED;

	if (monitor.state == UNTRIED && atomic_compare_exchange_strong(&monitor.state, &untried, STARTING))
		monitor.state = try_to_start();
	return monitor.state == RUNNING;
}

/*
 * A mapping that is not registered may have replaced one that was, and of which some cache still has MRs. To ask about
 * an untouched reservation would give it an anon_vma of its own, after which it merges with nothing.
 */
static void log_if_new(const struct srd_mapping *mapping, bool holds_the_buffer)
{
	const bool may_ask = holds_the_buffer || strchr(mapping->protection, 'w');

	if (!may_ask || !is_in_one_registered_mapping(mapping->start, mapping->end))
		log_change(mapping->start, mapping->end);
}

static bool register_mapping(const struct srd_mapping *mapping)
{
	return !ioctl(monitor.fd, UFFDIO_REGISTER,
		      &(struct uffdio_register){ .range = { mapping->start, mapping->end - mapping->start },
						 .mode = UFFDIO_REGISTER_MODE_WP });
}

static bool overlaps(const struct srd_mapping *mapping, uintptr_t start, uintptr_t end)
{
	return mapping->start < end && start < mapping->end;
}

/*
 * The kernel keeps registered and unregistered memory in separate mappings, and mremap() refuses a range that spans
 * several. We therefore register whole mappings, and with them all that the application could join to them.
 */
bool srd_monitor_subscribe(uintptr_t start, uintptr_t end)
{
	struct srd_mapping *mappings = NULL;
	const size_t count = is_running() ? srd_mappings_around(start, end, &mappings) : 0;
	bool is_watched = count;

	for (size_t i = 0; i < count; i++)
		log_if_new(&mappings[i], overlaps(&mappings[i], start, end));
	for (size_t i = 0; i < count; i++)
		if (!register_mapping(&mappings[i]) && overlaps(&mappings[i], start, end))
			is_watched = false;
	free(mappings);
	return is_watched;
}

/* By halves, since the pages may lie in several mappings. */
static bool is_registered(uintptr_t start, uintptr_t end, size_t page_size)
{
	const uintptr_t middle = align_down(start + (end - start) / 2, page_size);

	return is_in_one_registered_mapping(start, end) ||
	       (middle > start && is_registered(start, middle, page_size) && is_registered(middle, end, page_size));
}

bool srd_monitor_is_watching(uintptr_t start, uintptr_t end)
{
	const size_t page_size = sysconf(_SC_PAGESIZE);

	return monitor.state == RUNNING &&
	       is_registered(align_down(start, page_size), roundup(end, page_size), page_size);
}

static void wait_for_writers(void)
{
	while (monitor.writers)
		sched_yield();
}

bool srd_monitor_next_change(uint64_t *seen, uintptr_t *start, uintptr_t *end)
{
	wait_for_writers();
	if (*seen == monitor.change_count)
		return false;
	wait_for_writers(); /* one may have taken this entry since, and not have filled it */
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
