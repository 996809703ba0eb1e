/*
 * Timers: whatever an endpoint must do at some time, although no completion arrives. A timer expires only while its
 * endpoint makes progress. The queue's descriptor is part of every wait object of the endpoint, so a timer that any
 * thread starts also wakes a sleeper in time.
 */
#ifndef PROV_CORE_TIMER_H
#define PROV_CORE_TIMER_H

#include "util/list.h"

/* A zeroed timer is stopped. */
struct srd_timer {
	struct list link;
	uint64_t due_ns; /* 0 unless the timer is running */
	void (*expire)(struct srd_timer *timer);
};

struct srd_timer_queue {
	struct list running; /* the earliest first */
	uint64_t alarm_ns;   /* no later than the earliest timer; or NEVER */
	int fd;		     /* readable from alarm_ns on; -1 if nobody can sleep */
};

int srd_timer_queue_open(struct srd_timer_queue *queue, bool needs_fd);
void srd_timer_queue_close(struct srd_timer_queue *queue);
void srd_timer_queue_expire(struct srd_timer_queue *queue);

/* Calls expire() once, after delay_ns. If the timer is running already, the earlier of the two times holds. */
void srd_timer_start(struct srd_timer_queue *queue, struct srd_timer *timer, uint64_t delay_ns,
		     void (*expire)(struct srd_timer *timer));
void srd_timer_stop(struct srd_timer *timer);

static inline bool srd_timer_is_running(const struct srd_timer *timer)
{
	return timer->due_ns;
}

/* The coarse clock is cheaper than the exact one, and lags it by a tick of the kernel's, which is at most 10 ms. */
#define SRD_COARSE_LAG_NS (20 * NS_PER_MS)

/* For a path's progress(). */
static inline void srd_timer_queue_progress(struct srd_timer_queue *queue)
{
	if (queue->alarm_ns != NEVER &&
	    unlikely(clock_ns(CLOCK_MONOTONIC_COARSE) + SRD_COARSE_LAG_NS >= queue->alarm_ns))
		srd_timer_queue_expire(queue);
}

#endif
