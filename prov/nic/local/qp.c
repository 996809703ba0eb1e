/*
 * A local QP's life, and its polling. A poll reads the doorbell, the rings that have had packets lately, and the tails
 * that WRs wait for. Only a check makes a system call: it finds new links and hang-ups.
 */
#include "nic/local/qp.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "nic/local/socket.h"

#define PACKETS_PER_POLL 32 /* of each link */
#define POLLS_PER_TICK 16
/* A program that takes longer than this between polls has a tick with each. */
#define SLOW_POLL_NS (10 * NS_PER_US)
#define CHECK_INTERVAL_NS NS_PER_MS
#define MAX_TICKS_PER_CHECK 4096
/* A receiver that is polling takes a packet sooner than this, which spares its sender the check. */
#define TICKS_TO_CONFIRM 8
#define TICKS_TO_IDLE 64
#define EVENTS_PER_CALL 32
#define MAX_CALLS_PER_CHECK 64

int srd_watch_open(struct srd_local_qp *qp, struct srd_watch *watch, int fd, void (*ready)(struct srd_watch *watch))
{
	*watch = (struct srd_watch){ fd, ready };
	return epoll_ctl(qp->epoll_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){ EPOLLIN, { .ptr = watch } }) ? -errno :
														0;
}

void srd_watch_close(struct srd_local_qp *qp, struct srd_watch *watch)
{
	if (watch->fd < 0)
		return;
	epoll_ctl(qp->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
	srd_socket_close(watch->fd);
	watch->fd = -1;
}

/* Senders count on a link before it is accepted, so accepting must work when the process has no descriptor left. */
static bool take_spare_fds(struct srd_local_qp *qp)
{
	for (size_t i = 0; i < SRD_SPARE_FDS; i++)
		if (qp->spare_fds[i] < 0 && (qp->spare_fds[i] = fcntl(qp->doorbell_fd, F_DUPFD_CLOEXEC, 0)) < 0)
			return false;
	return true;
}

bool srd_local_release_spare_fds(struct srd_local_qp *qp)
{
	const bool had_any = qp->spare_fds[0] >= 0;

	for (size_t i = 0; i < SRD_SPARE_FDS; i++) {
		if (qp->spare_fds[i] >= 0)
			close(qp->spare_fds[i]);
		qp->spare_fds[i] = -1;
	}
	return had_any;
}

/* As with a card, the event stays until the next arm(), even if another thread's poll has dealt with its cause. */
COLD void srd_local_notify_now(struct srd_local_qp *qp)
{
	qp->is_armed = false;
	atomic_store(&qp->doorbell->is_armed, false);
	eventfd_write(qp->wake_fd, 1);
}

static void arm(struct srd_qp *base)
{
	struct srd_local_qp *qp = srd_to_local_qp(base);

	if (!qp->is_armed)
		eventfd_read(qp->wake_fd, &(eventfd_t){ 0 });
	qp->is_armed = qp->must_check = true;
	qp->polls_until_tick = 1;
	atomic_store(&qp->doorbell->is_armed, true);
	list_for_each(struct srd_inbound, link, &qp->active, link)
		srd_inbound_make_idle(link);
}

static void check_sockets(struct srd_local_qp *qp)
{
	struct epoll_event events[EVENTS_PER_CALL];
	int count = EVENTS_PER_CALL;

	for (int calls = 0; count == EVENTS_PER_CALL && calls < MAX_CALLS_PER_CHECK; calls++) {
		count = epoll_wait(qp->epoll_fd, events, EVENTS_PER_CALL, 0);
		for (int i = 0; i < count; i++) {
			struct srd_watch *watch = events[i].data.ptr;

			if (watch)
				watch->ready(watch);
		}
	}
	if (count >= 0 && count < EVENTS_PER_CALL)
		srd_outbound_confirm_all(qp);
	take_spare_fds(qp);
}

static NOINLINE void tick(struct srd_local_qp *qp)
{
	const uint64_t time_ns = now_ns();
	const bool is_slow = time_ns - qp->tick_ns > qp->polls_per_tick * SLOW_POLL_NS;
	const bool has_waited =
		srd_outbound_any_unconfirmed(qp) && (++qp->unconfirmed_ticks >= TICKS_TO_CONFIRM || is_slow);

	qp->tick_ns = time_ns;
	qp->polls_until_tick = qp->polls_per_tick = is_slow || qp->must_check ? 1 : POLLS_PER_TICK;
	list_for_each(struct srd_inbound, link, &qp->active, link)
		if (++link->empty_ticks >= TICKS_TO_IDLE)
			srd_inbound_make_idle(link);
	if (!qp->must_check && !has_waited && time_ns - qp->check_ns < CHECK_INTERVAL_NS &&
	    ++qp->ticks_since_check < MAX_TICKS_PER_CHECK)
		return;
	qp->must_check = false;
	qp->check_ns = time_ns;
	qp->ticks_since_check = qp->unconfirmed_ticks = 0;
	check_sockets(qp);
	qp->attr.handlers->idle_work(qp->attr.owner, time_ns);
}

static HOT NOINLINE bool poll_links(struct srd_local_qp *qp)
{
	bool has_news = false;

	list_for_each(struct srd_inbound, link, &qp->active, link)
		if (qp->attr.handlers->may_receive(qp->attr.owner))
			has_news |= srd_inbound_receive(link, PACKETS_PER_POLL);
	if (!list_empty(&qp->sending))
		has_news |= srd_outbound_complete(qp);
	if (has_news)
		srd_local_notify(qp);
	return has_news;
}

bool srd_local_poll(struct srd_qp *base)
{
	struct srd_local_qp *qp = srd_to_local_qp(base);

	if (unlikely(!--qp->polls_until_tick))
		tick(qp);
	if (unlikely(atomic_load(&qp->doorbell->rung)))
		srd_inbound_answer_doorbell(qp);
	return (!list_empty(&qp->active) || !list_empty(&qp->sending)) && poll_links(qp);
}

bool srd_local_has_unread(struct srd_qp *base)
{
	list_for_each(const struct srd_inbound, link, &srd_to_local_qp(base)->active, link)
		if ((link->watch.fd < 0 ? link->end : srd_ring_position(atomic_load(&link->ring->head))) != link->tail)
			return true;
	return false;
}

COLD void srd_local_drain(struct srd_qp *base, const struct srd_local_address *from)
{
	struct srd_local_qp *qp = srd_to_local_qp(base);

	check_sockets(qp);
	list_for_each(struct srd_inbound, link, &qp->inbound, in_qp)
		if (link->ring && !memcmp(&link->source.address, from, sizeof(*from)))
			srd_inbound_receive(link, SIZE_MAX);
}

static void destroy_qp(struct srd_qp *base)
{
	struct srd_local_qp *qp = srd_to_local_qp(base);
	const int fds[] = { qp->wake_fd, qp->doorbell_fd, qp->epoll_fd };

	srd_watch_close(qp, &qp->listener);
	list_for_each(struct srd_inbound, link, &qp->inbound, in_qp)
		srd_inbound_destroy(link);
	srd_local_release_spare_fds(qp);
	for (size_t i = 0; i < ARRAY_SIZE(fds); i++)
		if (fds[i] >= 0)
			close(fds[i]);
	if (qp->doorbell)
		munmap(qp->doorbell, sizeof(*qp->doorbell));
	free(qp);
}

static int open_fds(struct srd_local_qp *qp)
{
	int listener;

	qp->doorbell_fd = srd_shared_memory_create(sizeof(*qp->doorbell), (void **)&qp->doorbell);
	if (qp->doorbell_fd < 0)
		return qp->doorbell_fd;
	qp->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	if (qp->epoll_fd < 0 || !take_spare_fds(qp))
		return -errno;
	if (qp->attr.notifies) {
		qp->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
		if (qp->wake_fd < 0 ||
		    epoll_ctl(qp->epoll_fd, EPOLL_CTL_ADD, qp->wake_fd, &(struct epoll_event){ .events = EPOLLIN }))
			return -errno;
		qp->qp.event_fd = qp->epoll_fd;
	}
	listener = srd_socket_listen(&qp->attr.address, qp->attr.mtu);
	return listener < 0 ? listener : srd_watch_open(qp, &qp->listener, listener, srd_inbound_accept_all);
}

int srd_local_create_qp(const struct srd_local_init_attr *attr, struct srd_qp **result)
{
	static const struct srd_nic_ops ops = { .destroy_qp = destroy_qp, .arm = arm };
	struct srd_local_qp *qp;
	int error;

	if (attr->mtu > SRD_RING_MAX_MTU)
		return -EMSGSIZE;
	qp = malloc(sizeof(*qp));
	if (!qp)
		return -ENOMEM;
	*qp = (struct srd_local_qp){ .qp = { .ops = &ops, .qpn = attr->address.qpn, .event_fd = -1 },
				     .attr = *attr,
				     .polls_until_tick = 1,
				     .listener.fd = -1,
				     .epoll_fd = -1,
				     .wake_fd = -1,
				     .spare_fds = { -1, -1 } };
	list_init(&qp->active);
	list_init(&qp->sending);
	list_init(&qp->inbound);
	for (size_t bit = 0; bit < SRD_DOORBELL_BITS; bit++)
		list_init(&qp->idle[bit]);
	error = open_fds(qp);
	if (error)
		destroy_qp(&qp->qp);
	else
		*result = &qp->qp;
	return error;
}
