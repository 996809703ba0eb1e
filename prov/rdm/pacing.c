/*
 * Pacing. A receiver that has refused a packet (RNR) frees its buffers at its own pace, and would refuse most of a
 * burst again. So from then on only a window of packets is in flight to it, and the others are held, the oldest first.
 * The window shrinks with each back-off, and grows slowly while packets get through. Pacing ends when none is left.
 *
 * Packets are held as work requests, apart from the backlog, so that RDMA, which needs no receive buffer, passes them.
 */
#include "rdm/peer.h"

/* A window that grows by an eighth in each round trip overruns the receiver by an eighth of what it has taken. */
#define SUCCESSES_PER_INCREASE 8
#define DECREASE_DIVISOR 4
#define MIN_WINDOW 2

static void hold(struct srd_peer *peer, struct srd_job *job, struct list *after)
{
	list_prepend(after, &job->link);
	peer->pacing.held_count++;
	srd_backlog_mark_busy(peer);
}

void srd_pacing_hold(struct srd_peer *peer, struct srd_job *job, bool urgent)
{
	hold(peer, job, urgent ? &peer->pacing.held : peer->pacing.held.prev);
}

/* Refused packets go first: the peer can deliver nothing until it has the oldest, and must buffer all that overtake it.
 */
void srd_pacing_refused(struct srd_peer *peer, struct srd_job *job)
{
	struct srd_pacing *pacing = &peer->pacing;

	srd_backlog_back_off(peer);
	if (!pacing->last_refused) {
		pacing->window = MAX((pacing->window ?: peer->posted_count) / DECREASE_DIVISOR, MIN_WINDOW);
		pacing->last_refused = &pacing->held;
	}
	hold(peer, job, pacing->last_refused);
	pacing->last_refused = &job->link;
}

void srd_pacing_completed(struct srd_peer *peer, int status)
{
	struct srd_pacing *pacing = &peer->pacing;

	pacing->in_flight--;
	if (status == SRD_WC_RNR || !pacing->window)
		return;
	/* The packets for a dead host must time out together, and not one window after another. */
	if (status || !(pacing->in_flight + pacing->held_count))
		pacing->window = 0;
	else if (++pacing->successes % SUCCESSES_PER_INCREASE == 0)
		pacing->window++;
}

/* After a back-off every job is run, so that those of failed operations end although the window stays closed. */
void srd_pacing_progress(struct srd_peer *peer)
{
	struct srd_pacing *pacing = &peer->pacing;
	const bool runs_all = pacing->last_refused || !peer->rdm->ep.qp;
	struct list kept;
	struct srd_job *job;

	pacing->last_refused = NULL;
	list_init(&kept);
	while ((runs_all || list_empty(&kept)) && (job = list_pop(&pacing->held, struct srd_job, link))) {
		if (job->run(job))
			pacing->held_count--;
		else
			list_append(&kept, &job->link);
	}
	list_prepend_all(&pacing->held, &kept);
	if (!pacing->in_flight && !pacing->held_count)
		pacing->window = 0;
}
