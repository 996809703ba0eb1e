#include "core/wait.h"

#include <poll.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "core/path.h"

/* How long to poll before sleeping. A reply usually comes within this time, and a sleep would cost more. */
#define SPIN_NS (50 * NS_PER_US)
/* The interval between a sleeper's polls of whatever raises no event. It grows by a quarter with each poll. */
#define FIRST_POLL_NS (100 * NS_PER_US)
#define LONGEST_QP_POLL_NS (5 * NS_PER_MS)
/* A progress list of up to this length is taken whole by each read. */
#define FEW_EPS 4
#define POLLS_UNTIL_IDLE 64
#define POLLS_PER_IDLE_TURN 16
#define PAUSE_NS (50 * NS_PER_US)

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

/* Moves the endpoint to its part of the progress list. */
static void place(struct srd_wait *wait, struct srd_ep *ep, bool is_idle)
{
	const size_t index = position_of(wait, ep);
	size_t boundary;

	if (index == wait->ep_count || is_idle == (index >= wait->active_count))
		return;
	boundary = is_idle ? --wait->active_count : wait->active_count++;
	wait->eps[index] = wait->eps[boundary];
	wait->eps[boundary] = ep;
}

static NOINLINE void set_idle(struct srd_ep *ep, bool is_idle)
{
	struct srd_wait *waits[SRD_MAX_WAITS];

	ep->is_idle = is_idle;
	for (size_t count = srd_ep_waits(ep, waits); count--;)
		place(waits[count], ep, is_idle);
}

NOINLINE void srd_wait_activate(struct srd_ep *ep)
{
	ep->quiet_polls = 0;
	if (ep->is_idle)
		set_idle(ep, false);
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
	place(wait, ep, ep->is_idle);
	note_only_ep(wait);
	return 0;
}

void srd_wait_detach(struct srd_wait *wait, struct srd_ep *ep)
{
	const struct srd_qp *qp;
	size_t index;

	place(wait, ep, true);
	index = position_of(wait, ep);
	if (index == wait->ep_count)
		return;
	wait->eps[index] = wait->eps[--wait->ep_count];
	note_only_ep(wait);
	if (wait->epoll_fd < 0 || !ep->enabled)
		return;
	for (size_t i = 0; (qp = ep->path->qp_at(ep, i)); i++)
		epoll_ctl(wait->epoll_fd, EPOLL_CTL_DEL, qp->event_fd, NULL);
	epoll_ctl(wait->epoll_fd, EPOLL_CTL_DEL, ep->timers.fd, NULL);
}

void srd_wait_add_fd(struct srd_wait *wait, int fd)
{
	if (wait->epoll_fd >= 0 && fd >= 0)
		epoll_ctl(wait->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN });
}

static bool progress_ep(struct srd_ep *ep)
{
	const bool has_news = likely(ep->enabled) && ep->path->progress(ep);

	if (has_news)
		ep->poll_interval_ns = 0;
	return has_news;
}

/* Most reads look only at the coarse clock, which is the cheaper. It ticks during any long pause. */
static size_t idle_eps_due(struct srd_wait *wait)
{
	const uint64_t coarse_ns = clock_ns(CLOCK_MONOTONIC_COARSE);
	uint64_t time_ns;

	if (likely(++wait->reads_since_turn < POLLS_PER_IDLE_TURN && coarse_ns == wait->coarse_ns &&
		   !wait->is_read_slowly))
		return 0;
	time_ns = now_ns();
	wait->is_read_slowly = time_ns - wait->turn_ns > wait->reads_since_turn * PAUSE_NS;
	wait->turn_ns = time_ns;
	wait->coarse_ns = coarse_ns;
	wait->reads_since_turn = 0;
	/* As many as are active, so that a busy list still comes round. */
	if (!wait->is_read_slowly)
		return MAX(wait->active_count, 1);
	wait->next_idle = 0;
	return wait->ep_count;
}

/* The time that a turn of all endpoints takes is no pause. */
static void progress_idle(struct srd_wait *wait)
{
	for (size_t left = idle_eps_due(wait); left; left--) {
		struct srd_ep *ep;

		wait->next_idle = MAX(wait->next_idle, wait->active_count);
		if (wait->next_idle >= wait->ep_count) {
			wait->next_idle = 0;
			break;
		}
		ep = wait->eps[wait->next_idle++];
		if (progress_ep(ep))
			srd_wait_activate(ep);
	}
	if (wait->is_read_slowly)
		wait->turn_ns = now_ns();
}

/* The last active endpoint stays so, since it is the likeliest to have the next completion. */
static void progress_active(struct srd_wait *wait)
{
	for (size_t i = 0; i < wait->active_count;) {
		struct srd_ep *ep = wait->eps[i];

		ep->quiet_polls = progress_ep(ep) ? 0 : ep->quiet_polls + 1;
		if (unlikely(ep->quiet_polls >= POLLS_UNTIL_IDLE) && wait->active_count > 1)
			set_idle(ep, true);
		else
			i++;
	}
}

static HOT NOINLINE void progress_several(struct srd_wait *wait)
{
	if (wait->ep_count <= FEW_EPS) {
		for (size_t i = 0; i < wait->ep_count; i++)
			progress_ep(wait->eps[i]);
		return;
	}
	if (wait->active_count < wait->ep_count)
		progress_idle(wait);
	progress_active(wait);
}

void srd_wait_progress(struct srd_wait *wait)
{
	if (likely(wait->only_ep))
		progress_ep(wait->only_ep);
	else
		progress_several(wait);
}

COLD void srd_wait_wake_now(struct srd_wait *wait)
{
	if (wait->wake_fd >= 0)
		eventfd_write(wait->wake_fd, 1);
	wait->wants_waking = false;
	wait->woken = true;
}

static uint64_t longest_sleep_ns(const struct srd_ep *ep)
{
	const uint64_t longest_ns = ep->path->longest_sleep_ns ? ep->path->longest_sleep_ns(ep) : NEVER;
	const struct srd_qp *qp;

	for (size_t i = 0; (qp = ep->path->qp_at(ep, i)); i++)
		if (qp->event_fd < 0)
			return MIN(longest_ns, LONGEST_QP_POLL_NS);
	return longest_ns;
}

static void poll_again(struct srd_timer *timer);

static void start_polling(struct srd_ep *ep)
{
	const uint64_t longest_ns = longest_sleep_ns(ep);

	if (longest_ns == NEVER)
		return;
	/* A transport that can wait longer than a QP has no traffic, so activity elsewhere is no reason to hurry. */
	ep->poll_interval_ns = longest_ns > LONGEST_QP_POLL_NS ?
				       longest_ns :
				       MIN(MAX(ep->poll_interval_ns, FIRST_POLL_NS), longest_ns);
	srd_timer_start(&ep->timers, &ep->poll_timer, ep->poll_interval_ns, poll_again);
}

/* The timer may expire in another thread's progress, and the sleeper then still needs the next one. */
static void poll_again(struct srd_timer *timer)
{
	struct srd_ep *ep = container_of(timer, struct srd_ep, poll_timer);
	struct srd_wait *waits[SRD_MAX_WAITS];
	bool has_sleeper = false;

	ep->poll_interval_ns += ep->poll_interval_ns / 4;
	for (size_t count = srd_ep_waits(ep, waits); count--;)
		has_sleeper |= waits[count]->wants_waking;
	if (has_sleeper)
		start_polling(ep);
}

static void arm_ep(struct srd_ep *ep)
{
	struct srd_qp *qp;

	for (size_t i = 0; (qp = ep->path->qp_at(ep, i)); i++)
		if (qp->event_fd >= 0)
			qp->ops->arm(qp);
	/*
	 * Completions from before the arming raise no event, and polling them may disarm the CQ. Arming has also
	 * consumed the event that the endpoint's other sleepers were to get.
	 */
	if (ep->path->progress(ep)) {
		ep->poll_interval_ns = 0;
		srd_wait_activate(ep);
		srd_ep_wake_sleepers(ep);
	}
	start_polling(ep);
	srd_watchdog_before_sleep(&ep->watchdog);
}

static void poll_eagerly(const struct srd_wait *wait)
{
	for (size_t i = 0; i < wait->ep_count; i++)
		wait->eps[i]->poll_interval_ns = 0;
}

bool srd_wait_prepare_to_sleep(struct srd_wait *wait)
{
	if (wait->woken) {
		/* wake_fd must stay readable until every sleeper has woken. */
		if (wait->sleepers)
			return false;
		eventfd_read(wait->wake_fd, &(eventfd_t){ 0 });
		wait->woken = false;
		poll_eagerly(wait);
	}
	wait->wants_waking = true;
	wait->is_read_slowly = true;
	wait->turn_ns = 0;
	for (size_t i = 0; i < wait->ep_count; i++)
		if (wait->eps[i]->enabled)
			arm_ep(wait->eps[i]);
	return !wait->woken;
}

/* False if a signal interrupted the sleep. */
static bool sleep_until(struct srd_wait *wait, uint64_t deadline_ns)
{
	const struct timespec length = as_timespec(deadline_ns - MIN(deadline_ns, now_ns()));
	bool was_interrupted;

	wait->sleepers++;
	srd_domain_unlock(&wait->domain);
	was_interrupted = ppoll(&(struct pollfd){ wait->epoll_fd, POLLIN, 0 }, 1, deadline_ns == NEVER ? NULL : &length,
				NULL) < 0 &&
			  errno == EINTR;
	srd_domain_lock(wait->domain);
	wait->sleepers--;
	return !was_interrupted;
}

static void yield(struct srd_wait *wait)
{
	srd_domain_unlock(&wait->domain);
	sched_yield();
	srd_domain_lock(wait->domain);
}

bool srd_wait_until(struct srd_wait *wait, int timeout_ms, bool (*ready)(const void *goal), const void *goal)
{
	const uint64_t start_ns = now_ns(), deadline_ns = timeout_ms < 0 ? NEVER : start_ns + timeout_ms * NS_PER_MS;

	poll_eagerly(wait);
	for (uint64_t time_ns = start_ns; !ready(goal); time_ns = now_ns()) {
		bool may_sleep = false;

		if (wait->epoll_fd >= 0 && time_ns > start_ns + SPIN_NS)
			may_sleep = srd_wait_prepare_to_sleep(wait);
		else
			srd_wait_progress(wait);
		if (ready(goal))
			break;
		if (time_ns >= deadline_ns)
			return false;
		if (!may_sleep)
			yield(wait);
		else if (!sleep_until(wait, deadline_ns) && wait->yields_to_interrupts)
			return false;
	}
	return true;
}
