#include "core/wait.h"

#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "core/path.h"

/* How long to poll before sleeping. A reply usually comes within this time, and a sleep would cost more. */
#define SPIN_NS (50 * NS_PER_US)
/* The interval between polls of a card that has no completion events. */
#define POLL_NS (100 * NS_PER_US)
/* Another thread may start a timer, such as a back-off, without waking the sleeper. */
#define LONGEST_SLEEP_NS (50 * NS_PER_MS)

int srd_wait_open(struct srd_wait *wait, struct srd_domain *domain, enum fi_wait_obj wait_obj)
{
	*wait = (struct srd_wait){ .domain = domain, .wait_obj = wait_obj, .epoll_fd = -1, .wake_fd = -1 };
	if (wait_obj == FI_WAIT_UNSPEC || wait_obj == FI_WAIT_FD) {
		wait->wait_obj = FI_WAIT_FD;
		wait->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
		if (wait->epoll_fd < 0)
			return -errno;
		wait->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
		if (wait->wake_fd < 0) {
			close(wait->epoll_fd);
			return -FI_EMFILE;
		}
		srd_wait_add_fd(wait, wait->wake_fd);
	} else if (wait_obj != FI_WAIT_NONE && wait_obj != FI_WAIT_YIELD) {
		return -FI_ENOSYS;
	}
	domain->children++;
	return 0;
}

int srd_wait_close(struct srd_wait *wait)
{
	if (wait->ep_count)
		return -FI_EBUSY;
	if (wait->epoll_fd >= 0) {
		close(wait->epoll_fd);
		close(wait->wake_fd);
	}
	free(wait->eps);
	wait->domain->children--;
	return 0;
}

int srd_wait_control(const struct srd_wait *wait, int command, void *argument)
{
	if (!argument && (command == FI_GETWAITOBJ || command == FI_GETWAIT))
		return -FI_EINVAL;
	if (command == FI_GETWAITOBJ)
		*(enum fi_wait_obj *)argument = wait->wait_obj;
	else if (command == FI_GETWAIT && wait->epoll_fd >= 0)
		*(int *)argument = wait->epoll_fd;
	else
		return command == FI_GETWAIT ? -FI_ENODATA : -FI_ENOSYS;
	return 0;
}

static size_t position_of(const struct srd_wait *wait, const struct srd_ep *ep)
{
	size_t index = 0;

	while (index < wait->ep_count && wait->eps[index] != ep)
		index++;
	return index;
}

static void note_only_ep(struct srd_wait *wait)
{
	wait->only_ep = wait->ep_count == 1 ? wait->eps[0] : NULL;
}

int srd_wait_attach(struct srd_wait *wait, struct srd_ep *ep)
{
	struct srd_ep **eps;

	if (position_of(wait, ep) < wait->ep_count)
		return 0;
	eps = reallocarray(wait->eps, wait->ep_count + 1, sizeof(void *));
	if (!eps)
		return -FI_ENOMEM;
	eps[wait->ep_count++] = ep;
	wait->eps = eps;
	note_only_ep(wait);
	return 0;
}

void srd_wait_detach(struct srd_wait *wait, struct srd_ep *ep)
{
	const size_t index = position_of(wait, ep);
	const struct srd_qp *qp;

	if (index == wait->ep_count)
		return;
	wait->eps[index] = wait->eps[--wait->ep_count];
	note_only_ep(wait);
	if (wait->epoll_fd < 0 || !ep->enabled)
		return;
	for (size_t i = 0; (qp = ep->path->qp_at(ep, i)); i++)
		epoll_ctl(wait->epoll_fd, EPOLL_CTL_DEL, qp->event_fd, NULL);
}

void srd_wait_add_fd(struct srd_wait *wait, int fd)
{
	if (wait->epoll_fd >= 0 && fd >= 0)
		epoll_ctl(wait->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN });
}

static void progress_ep(struct srd_ep *ep)
{
	if (likely(ep->enabled))
		ep->path->progress(ep);
}

void srd_wait_progress(struct srd_wait *wait)
{
	if (likely(wait->only_ep))
		progress_ep(wait->only_ep);
	else
		for (size_t i = 0; i < wait->ep_count; i++)
			progress_ep(wait->eps[i]);
}

COLD void srd_wait_wake_now(struct srd_wait *wait)
{
	if (wait->wake_fd >= 0)
		eventfd_write(wait->wake_fd, 1);
	wait->wants_waking = false;
	wait->woken = true;
}

/* False if a QP cannot raise completion events, so that the endpoint must be polled. */
static bool arm_qps(const struct srd_ep *ep)
{
	struct srd_qp *qp;

	for (size_t i = 0; (qp = ep->path->qp_at(ep, i)); i++) {
		if (qp->event_fd < 0)
			return false;
		qp->ops->arm(qp);
	}
	return true;
}

/* Arms the QPs and makes progress. Returns when progress is next due, even if no descriptor becomes readable. */
static uint64_t arm(struct srd_wait *wait)
{
	uint64_t due_ns = NEVER;
	eventfd_t count;

	/* wake_fd must stay readable until every sleeper has woken. */
	if (wait->woken && wait->sleepers)
		return 0;
	if (wait->woken)
		eventfd_read(wait->wake_fd, &count);
	wait->woken = false;
	wait->wants_waking = true;

	for (size_t i = 0; i < wait->ep_count; i++) {
		struct srd_ep *ep = wait->eps[i];
		uint64_t own_due_ns;
		bool notifies;

		if (!ep->enabled)
			continue;
		notifies = arm_qps(ep);
		/* Completions from before the arming raise no event, and polling them may disarm the CQ. */
		own_due_ns = ep->path->progress(ep) ? 0 : ep->path->due_ns(ep);
		if (!notifies)
			own_due_ns = MIN(own_due_ns, now_ns() + POLL_NS);
		due_ns = MIN(due_ns, own_due_ns);
	}
	return due_ns;
}

bool srd_wait_prepare_to_sleep(struct srd_wait *wait)
{
	/* Only the probe of a silent peer is ever due later than that, and a probe can wait for the next call. */
	return arm(wait) > now_ns() + LONGEST_SLEEP_NS && !wait->woken && wait->epoll_fd >= 0;
}

/* False if a signal interrupted the sleep. */
static bool sleep_until(struct srd_wait *wait, uint64_t end_ns)
{
	const uint64_t start_ns = now_ns(), length_ns = MIN(end_ns - MIN(end_ns, start_ns), LONGEST_SLEEP_NS);
	bool was_interrupted = false;

	wait->sleepers += length_ns > 0;
	srd_domain_unlock(&wait->domain);
	if (length_ns)
		was_interrupted = ppoll(&(struct pollfd){ wait->epoll_fd, POLLIN, 0 }, 1,
					&(struct timespec){ 0, (long)length_ns }, NULL) < 0 &&
				  errno == EINTR;
	else
		sched_yield();
	srd_domain_lock(wait->domain);
	wait->sleepers -= length_ns > 0;
	return !was_interrupted;
}

bool srd_wait_until(struct srd_wait *wait, int timeout_ms, bool (*ready)(const void *goal), const void *goal)
{
	const uint64_t start_ns = now_ns(), deadline_ns = timeout_ms < 0 ? NEVER : start_ns + timeout_ms * NS_PER_MS;

	for (uint64_t time_ns = start_ns; !ready(goal); time_ns = now_ns()) {
		uint64_t due_ns = 0;

		if (wait->epoll_fd >= 0 && time_ns > start_ns + SPIN_NS)
			due_ns = arm(wait);
		else
			srd_wait_progress(wait);
		if (ready(goal))
			break;
		if (time_ns >= deadline_ns)
			return false;
		if (!sleep_until(wait, MIN(due_ns, deadline_ns)) && wait->yields_to_interrupts)
			return false;
	}
	return true;
}
