/* What CQs and counters have in common: reading one drives the endpoints that are bound to it, and one can wait on it.
 */
#ifndef PROV_CORE_DRIVEN_H
#define PROV_CORE_DRIVEN_H

#include <rdma/fi_eq.h>

#include "core/domain.h"

struct endpoint;

struct driven {
	struct domain *domain;
	struct endpoint **endpoints;
	size_t endpoint_count;
	struct endpoint *only_endpoint; /* if there is just one */
	enum fi_wait_obj wait_object;
	int epoll_fd; /* readable when wake_fd or an endpoint's card is; -1 if nobody can sleep here */
	int wake_fd;
	size_t sleepers;
	bool wants_waking, woken;
	bool yields_to_interrupts; /* a wait ends when its thread handles a signal */
};

int driven_open(struct driven *driven, struct domain *domain, enum fi_wait_obj wait_object);
/* -FI_EBUSY while an endpoint is bound. */
int driven_close(struct driven *driven);
int driven_control(const struct driven *driven, int command, void *argument);

/* These two do nothing the second time. */
int driven_attach(struct driven *driven, struct endpoint *endpoint);
void driven_detach(struct driven *driven, struct endpoint *endpoint);
/* Sleepers are to wake for this descriptor too. */
void driven_listen(struct driven *driven, int fd);

void driven_progress(struct driven *driven);
void driven_wake_now(struct driven *driven);

/* After any change that a sleeper may be waiting for. */
static inline void driven_wake(struct driven *driven)
{
	if (unlikely(driven->wants_waking))
		driven_wake_now(driven);
}

/* For fi_trywait(). It makes progress; false if the descriptor would not tell of more that is needed. */
bool driven_prepare_to_sleep(struct driven *driven);
/* Makes progress and sleeps, without the lock, until ready() holds. False if interrupted, or after a timeout_ms that is
 * not negative. */
bool driven_wait(struct driven *driven, int timeout_ms, bool (*ready)(const void *goal), const void *goal);

#endif
