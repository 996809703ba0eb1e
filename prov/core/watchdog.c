#include "core/watchdog.h"

#include "core/path.h"

#define DRAIN_CHECK_NS NS_PER_MS

static struct srd_ep *ep_of(struct srd_watchdog *watchdog)
{
	return container_of(watchdog, struct srd_ep, watchdog);
}

/* 0 if there is nothing to watch. */
static uint64_t interval_ns(struct srd_watchdog *watchdog)
{
	if (watchdog->state != SRD_CARD_WORKS || !ep_of(watchdog)->qp->ops->is_lost)
		return 0;
	return MIN(srd_tunables.peer_probe_interval, UINT32_MAX) * NS_PER_MS;
}

/* The QPs are stopped first, so that the card has no buffer that goes back to the application. */
static void give_up(struct srd_watchdog *watchdog)
{
	struct srd_ep *ep = ep_of(watchdog);
	struct srd_qp *qp;

	watchdog->state = SRD_CARD_LOST;
	for (size_t i = 0; (qp = ep->path->qp_at(ep, i)); i++)
		if (qp->ops->stop)
			qp->ops->stop(qp);
	srd_ep_report_error(ep, FI_SRD_ERR_CARD_LOST);
	ep->path->card_lost(ep);
}

static void expire(struct srd_timer *timer)
{
	struct srd_watchdog *watchdog = container_of(timer, struct srd_watchdog, timer);

	if (watchdog->state != SRD_CARD_DRAINS)
		srd_watchdog_ask(watchdog);
	else if (watchdog->empty_polls)
		give_up(watchdog);
	else
		srd_timer_start(&ep_of(watchdog)->timers, timer, DRAIN_CHECK_NS, expire);
}

COLD void srd_watchdog_ask(struct srd_watchdog *watchdog)
{
	struct srd_ep *ep = ep_of(watchdog);

	if (watchdog->state != SRD_CARD_WORKS || !ep->qp->ops->is_lost || !ep->qp->ops->is_lost(ep->qp))
		return;
	watchdog->state = SRD_CARD_DRAINS;
	watchdog->empty_polls = 0;
	srd_timer_start(&ep->timers, &watchdog->timer, DRAIN_CHECK_NS, expire);
}

NOINLINE void srd_watchdog_check(struct srd_watchdog *watchdog)
{
	const uint64_t time_ns = clock_ns(CLOCK_MONOTONIC_COARSE), patience_ns = interval_ns(watchdog);

	if (watchdog->state == SRD_CARD_DRAINS) {
		give_up(watchdog);
	} else if (watchdog->empty_polls == SRD_POLLS_PER_CHECK) {
		watchdog->quiet_since_ns = time_ns;
	} else if (patience_ns && time_ns - watchdog->quiet_since_ns >= patience_ns) {
		watchdog->quiet_since_ns = time_ns;
		srd_watchdog_ask(watchdog);
	}
}

void srd_watchdog_before_sleep(struct srd_watchdog *watchdog)
{
	if (!srd_timer_is_running(&watchdog->timer) && interval_ns(watchdog))
		srd_timer_start(&ep_of(watchdog)->timers, &watchdog->timer, interval_ns(watchdog), expire);
}
