/*
 * The wait object of a CQ or a counter, with its progress list: the endpoints that a read or a wait makes progress on.
 *
 * A read must not cost more for each endpoint that has nothing to do. So in a long list, an endpoint that has been
 * quiet for a while is idle, and reads that come in quick succession take the idle endpoints in turn. A read after a
 * pause, and one before a sleep, still take them all.
 */
#ifndef PROV_CORE_WAIT_H
#define PROV_CORE_WAIT_H

#include <rdma/fi_eq.h>

#include "core/domain.h"

struct srd_ep;

struct srd_wait {
	struct srd_domain *domain;
	struct srd_ep **eps; /* the active ones first */
	size_t ep_count, active_count, next_idle, reads_since_turn;
	uint64_t turn_ns, coarse_ns; /* of the idle endpoints' last turn */
	bool is_read_slowly;
	struct srd_ep *only_ep; /* NULL unless ep_count is 1 */
	enum fi_wait_obj wait_obj;
	int epoll_fd; /* of wake_fd, and the endpoints' timers and QPs; -1 without FI_WAIT_FD */
	int wake_fd;
	size_t sleepers;
	bool wants_waking, woken;
	bool yields_to_interrupts; /* a wait ends when its thread handles a signal */
};

int srd_wait_open(struct srd_wait *wait, struct srd_domain *domain, enum fi_wait_obj wait_obj);
/* -FI_EBUSY while an endpoint is bound. */
int srd_wait_close(struct srd_wait *wait);
int srd_wait_control(const struct srd_wait *wait, int command, void *argument);

/* Add an endpoint to the progress list and take it off. A repeated call does nothing. */
int srd_wait_attach(struct srd_wait *wait, struct srd_ep *ep);
void srd_wait_detach(struct srd_wait *wait, struct srd_ep *ep);
/* Makes sleepers wake when fd is readable. */
void srd_wait_add_fd(struct srd_wait *wait, int fd);

void srd_wait_progress(struct srd_wait *wait);
/* The endpoint has work, so it is idle no longer. */
void srd_wait_activate(struct srd_ep *ep);
void srd_wait_wake_now(struct srd_wait *wait);

/* After any change that a sleeper may be waiting for. */
static inline void srd_wait_wake(struct srd_wait *wait)
{
	if (unlikely(wait->wants_waking))
		srd_wait_wake_now(wait);
}

/* For fi_trywait(). Makes progress. If the result is true, epoll_fd becomes readable as soon as more is needed. */
bool srd_wait_prepare_to_sleep(struct srd_wait *wait);
/*
 * Makes progress and sleeps, with the domain's lock released, until ready() is true. False after a signal or after
 * timeout_ms; a negative timeout_ms means no limit.
 */
bool srd_wait_until(struct srd_wait *wait, int timeout_ms, bool (*ready)(const void *goal), const void *goal);

#endif
