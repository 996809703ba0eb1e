#include "core/driven.h"

#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "core/endpoint.h"

/* A reply is usually this near, and a sleep would cost more. */
#define SPIN_NS (50 * NS_PER_US)
/* Between looks at a card that cannot notify. */
#define POLL_NS (100 * NS_PER_US)
/* Another thread may give an endpoint something to do at a time, of which a sleeper has not been told. */
#define LONGEST_SLEEP_NS (50 * NS_PER_MS)

int driven_open(struct driven *driven, struct domain *domain, enum fi_wait_obj wait_object)
{
	*driven = (struct driven){ .domain = domain, .wait_object = wait_object, .epoll_fd = -1, .wake_fd = -1 };
	if (wait_object == FI_WAIT_UNSPEC || wait_object == FI_WAIT_FD) {
		driven->wait_object = FI_WAIT_FD;
		driven->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
		if (driven->epoll_fd < 0)
			return -errno;
		driven->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
		if (driven->wake_fd < 0) {
			close(driven->epoll_fd);
			return -FI_EMFILE;
		}
		driven_listen(driven, driven->wake_fd);
	} else if (wait_object != FI_WAIT_NONE && wait_object != FI_WAIT_YIELD) {
		return -FI_ENOSYS;
	}
	domain->children++;
	return 0;
}

int driven_close(struct driven *driven)
{
	if (driven->endpoint_count)
		return -FI_EBUSY;
	if (driven->epoll_fd >= 0) {
		close(driven->epoll_fd);
		close(driven->wake_fd);
	}
	free(driven->endpoints);
	driven->domain->children--;
	return 0;
}

int driven_control(const struct driven *driven, int command, void *argument)
{
	if (!argument && (command == FI_GETWAITOBJ || command == FI_GETWAIT))
		return -FI_EINVAL;
	if (command == FI_GETWAITOBJ)
		*(enum fi_wait_obj *)argument = driven->wait_object;
	else if (command == FI_GETWAIT && driven->epoll_fd >= 0)
		*(int *)argument = driven->epoll_fd;
	else
		return command == FI_GETWAIT ? -FI_ENODATA : -FI_ENOSYS;
	return 0;
}

static size_t position_of(const struct driven *driven, const struct endpoint *endpoint)
{
	size_t index = 0;

	while (index < driven->endpoint_count && driven->endpoints[index] != endpoint)
		index++;
	return index;
}

static void note_only_endpoint(struct driven *driven)
{
	driven->only_endpoint = driven->endpoint_count == 1 ? driven->endpoints[0] : NULL;
}

int driven_attach(struct driven *driven, struct endpoint *endpoint)
{
	struct endpoint **endpoints;

	if (position_of(driven, endpoint) < driven->endpoint_count)
		return 0;
	endpoints = reallocarray(driven->endpoints, driven->endpoint_count + 1, sizeof(void *));
	if (!endpoints)
		return -FI_ENOMEM;
	endpoints[driven->endpoint_count++] = endpoint;
	driven->endpoints = endpoints;
	note_only_endpoint(driven);
	return 0;
}

void driven_detach(struct driven *driven, struct endpoint *endpoint)
{
	const size_t index = position_of(driven, endpoint);

	if (index == driven->endpoint_count)
		return;
	driven->endpoints[index] = driven->endpoints[--driven->endpoint_count];
	note_only_endpoint(driven);
	if (driven->epoll_fd < 0 || !endpoint->enabled)
		return;
	epoll_ctl(driven->epoll_fd, EPOLL_CTL_DEL, endpoint->queue->event_fd, NULL);
	if (endpoint->second_queue)
		epoll_ctl(driven->epoll_fd, EPOLL_CTL_DEL, endpoint->second_queue->event_fd, NULL);
}

void driven_listen(struct driven *driven, int fd)
{
	if (driven->epoll_fd >= 0 && fd >= 0)
		epoll_ctl(driven->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN });
}

static void drive(struct endpoint *endpoint)
{
	if (likely(endpoint->enabled))
		endpoint->path->progress(endpoint);
}

void driven_progress(struct driven *driven)
{
	if (likely(driven->only_endpoint))
		drive(driven->only_endpoint);
	else
		for (size_t i = 0; i < driven->endpoint_count; i++)
			drive(driven->endpoints[i]);
}

RARE void driven_wake_now(struct driven *driven)
{
	if (driven->wake_fd >= 0)
		eventfd_write(driven->wake_fd, 1);
	driven->wants_waking = false;
	driven->woken = true;
}

static bool arm_queue(struct queue *queue)
{
	if (queue->event_fd >= 0)
		queue->driver->arm(queue);
	return queue->event_fd >= 0;
}

/* Returns by when progress is needed again, even if no descriptor says so. */
static uint64_t arm(struct driven *driven)
{
	uint64_t due_ns = NEVER;
	eventfd_t count;

	/* Threads that are still on their way out of a sleep must see the waking first. */
	if (driven->woken && driven->sleepers)
		return 0;
	if (driven->woken)
		eventfd_read(driven->wake_fd, &count);
	driven->woken = false;
	driven->wants_waking = true;

	for (size_t i = 0; i < driven->endpoint_count; i++) {
		struct endpoint *endpoint = driven->endpoints[i];
		uint64_t own_due_ns;
		bool notifies;

		if (!endpoint->enabled)
			continue;
		notifies = arm_queue(endpoint->queue) && (!endpoint->second_queue || arm_queue(endpoint->second_queue));
		/* What was there before the arming raises no event, and taking it may undo the arming. */
		own_due_ns = endpoint->path->progress(endpoint) ? 0 : endpoint->path->due_ns(endpoint);
		if (!notifies)
			own_due_ns = MIN(own_due_ns, now_ns() + POLL_NS);
		due_ns = MIN(due_ns, own_due_ns);
	}
	return due_ns;
}

bool driven_prepare_to_sleep(struct driven *driven)
{
	/* A probe of a silent peer is the only thing that is due so late, and it can wait for the next call. */
	return arm(driven) > now_ns() + LONGEST_SLEEP_NS && !driven->woken && driven->epoll_fd >= 0;
}

/* False if a signal cut it short. */
static bool sleep_until(struct driven *driven, uint64_t end_ns)
{
	const uint64_t start_ns = now_ns(), length_ns = MIN(end_ns - MIN(end_ns, start_ns), LONGEST_SLEEP_NS);
	bool was_interrupted = false;

	driven->sleepers += length_ns > 0;
	domain_unlock(&driven->domain);
	if (length_ns)
		was_interrupted = ppoll(&(struct pollfd){ driven->epoll_fd, POLLIN, 0 }, 1,
					&(struct timespec){ 0, (long)length_ns }, NULL) < 0 &&
				  errno == EINTR;
	else
		sched_yield();
	domain_lock(driven->domain);
	driven->sleepers -= length_ns > 0;
	return !was_interrupted;
}

bool driven_wait(struct driven *driven, int timeout_ms, bool (*ready)(const void *goal), const void *goal)
{
	const uint64_t start_ns = now_ns(), deadline_ns = timeout_ms < 0 ? NEVER : start_ns + timeout_ms * NS_PER_MS;

	for (uint64_t time_ns = start_ns; !ready(goal); time_ns = now_ns()) {
		uint64_t due_ns = 0;

		if (driven->epoll_fd >= 0 && time_ns > start_ns + SPIN_NS)
			due_ns = arm(driven);
		else
			driven_progress(driven);
		if (ready(goal))
			break;
		if (time_ns >= deadline_ns)
			return false;
		if (!sleep_until(driven, MIN(due_ns, deadline_ns)) && driven->yields_to_interrupts)
			return false;
	}
	return true;
}
