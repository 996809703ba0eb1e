/*
 * An EFA card that has been reset or removed raises no event, and may write no completion. So an endpoint whose card
 * has been quiet for PEER_PROBE_INTERVAL asks it for the state of its QP. If the QP is lost, the endpoint takes the
 * completions that the card has left, and then fails all else.
 */
#ifndef PROV_CORE_WATCHDOG_H
#define PROV_CORE_WATCHDOG_H

#include "core/timer.h"

/* Reading the clock at each empty poll would add to latency. */
#define SRD_POLLS_PER_CHECK 64

struct srd_watchdog {
	enum { SRD_CARD_WORKS, SRD_CARD_DRAINS, SRD_CARD_LOST } state;
	uint64_t empty_polls; /* in a row */
	uint64_t quiet_since_ns;
	struct srd_timer timer; /* for sleepers, who do not poll */
};

void srd_watchdog_check(struct srd_watchdog *watchdog);
/* Asks the card now, as when it has flushed a work request. */
void srd_watchdog_ask(struct srd_watchdog *watchdog);
void srd_watchdog_before_sleep(struct srd_watchdog *watchdog);

/* For a path, after it has handled what a poll of its card found. */
static inline void srd_watchdog_note_poll(struct srd_watchdog *watchdog, bool found_any)
{
	if (found_any)
		watchdog->empty_polls = 0;
	else if (unlikely(!(++watchdog->empty_polls % SRD_POLLS_PER_CHECK)))
		srd_watchdog_check(watchdog);
}

#endif
