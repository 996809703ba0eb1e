/*
 * The backlog is the one queue for whatever cannot be posted now: for want of room in the send queue or of a packet
 * buffer, until a handshake has come, or during the back-off after RNR. Each peer has its own, so that no peer holds up
 * another.
 */
#include "rdm/peer.h"

#define MIN_FIRST_BACK_OFF_NS (40 * NS_PER_US)
#define RETRY_WITHOUT_MEMORY_NS NS_PER_MS

void srd_backlog_mark_busy(struct srd_peer *peer)
{
	if (list_empty(&peer->in_busy))
		list_append(&peer->rdm->busy_peers, &peer->in_busy);
}

static void enqueue(struct srd_peer *peer, struct srd_job *job, struct list *after)
{
	list_prepend(after, &job->link);
	peer->backlog_size++;
	srd_backlog_mark_busy(peer);
}

NOINLINE void srd_backlog_submit(struct srd_peer *peer, struct srd_job *job, bool urgent)
{
	if (srd_backlog_is_paused(peer) || (peer->backlog_size && !urgent) || !job->run(job))
		enqueue(peer, job, urgent ? &peer->backlog : peer->backlog.prev);
}

void srd_backlog_withdraw(struct srd_peer *peer, struct srd_job *job)
{
	list_remove(&job->link);
	peer->backlog_size--;
}

/* Progress runs every backlog that is not backing off, so these timers need only bring progress about. */
static void resume(struct srd_timer *timer)
{
}

COLD void srd_backlog_wait_for_memory(struct srd_rdm_ep *rdm)
{
	srd_timer_start(&rdm->ep.timers, &rdm->memory_timer, RETRY_WITHOUT_MEMORY_NS, resume);
}

/* The back-off doubles with each round of RNR, and starts afresh once a refused packet gets through. */
COLD void srd_backlog_back_off(struct srd_peer *peer)
{
	const uint64_t longest_ns = MIN(srd_tunables.max_timeout, UINT32_MAX) * NS_PER_US;
	/* Senders that were refused together should not come back together. */
	const uint64_t first_ns = MIN(srd_tunables.timeout_interval, UINT32_MAX) * NS_PER_US ?:
					  MIN_FIRST_BACK_OFF_NS + srd_hash(now_ns()) % (2 * MIN_FIRST_BACK_OFF_NS);

	if (srd_backlog_is_backing_off(peer))
		return;
	peer->last_refused = &peer->backlog;
	peer->back_off_ns = MIN(2 * peer->back_off_ns ?: first_ns, longest_ns);
	srd_timer_start(&peer->rdm->ep.timers, &peer->back_off_timer, peer->back_off_ns, resume);
}

COLD void srd_backlog_retry(struct srd_peer *peer, struct srd_job *job)
{
	srd_backlog_back_off(peer);
	enqueue(peer, job, peer->last_refused);
	peer->last_refused = &job->link;
}

static void run_backlog(struct srd_peer *peer)
{
	const bool has_qp = peer->rdm->ep.qp;

	if (srd_backlog_is_paused(peer) && has_qp)
		return;
	if (unlikely(peer->pacing.held_count) && !(srd_backlog_is_backing_off(peer) && has_qp))
		srd_pacing_progress(peer);
	while (peer->backlog_size) {
		struct srd_job *job = list_pop(&peer->backlog, struct srd_job, link);
		const size_t others = --peer->backlog_size;

		if (job->run(job))
			continue;
		/* The job goes back to the front, but behind any urgent jobs that it has just submitted. */
		struct list *before = &peer->backlog;
		for (size_t added = peer->backlog_size - MIN(others, peer->backlog_size); added; added--)
			before = before->next;
		list_prepend(before, &job->link);
		peer->backlog_size++;
		return;
	}
}

/* Peers take turns at being first, since the first may use up the send queue. */
NOINLINE void srd_backlog_progress(struct srd_rdm_ep *rdm)
{
	struct list waiting;
	struct srd_peer *peer;

	list_move(&waiting, &rdm->busy_peers);
	while (rdm->posted_count < rdm->ep.tx.size && (peer = list_pop(&waiting, struct srd_peer, in_busy))) {
		run_backlog(srd_peer_hold(peer));
		if (!srd_peer_waiting_count(peer)) {
			srd_timer_stop(&peer->back_off_timer);
			list_remove(&peer->in_busy);
		} else if (list_empty(&peer->in_busy)) {
			list_append(&rdm->busy_peers, &peer->in_busy);
		}
		srd_peer_put(peer);
	}
	list_prepend_all(&rdm->busy_peers, &waiting);
}
