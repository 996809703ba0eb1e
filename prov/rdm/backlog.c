/*
 * The backlog is the one queue for whatever cannot be posted now: for want of room in the send queue or of a packet
 * buffer, until a handshake has come, or during the back-off after RNR. Each peer has its own, so that no peer holds up
 * another.
 */
#include "rdm/peer.h"

#define MIN_FIRST_BACK_OFF_NS (40 * NS_PER_US)
#define RETRY_WITHOUT_MEMORY_NS NS_PER_MS

static void enqueue(struct srd_peer *peer, struct srd_job *job, struct list *after)
{
	list_prepend(after, &job->link);
	peer->backlog_size++;
	if (list_empty(&peer->in_busy))
		list_append(&peer->rdm->busy_peers, &peer->in_busy);
}

NOINLINE void srd_backlog_submit(struct srd_peer *peer, struct srd_job *job, bool urgent)
{
	if (peer->resume_ns || (peer->backlog_size && !urgent) || !job->run(job))
		enqueue(peer, job, urgent ? &peer->backlog : peer->backlog.prev);
}

void srd_backlog_withdraw(struct srd_peer *peer, struct srd_job *job)
{
	list_remove(&job->link);
	peer->backlog_size--;
}

/* The back-off doubles with each round of RNR, and starts afresh once a refused packet gets through. */
static void back_off(struct srd_peer *peer)
{
	const uint64_t time_ns = now_ns(), longest_ns = MIN(srd_tunables.max_timeout, UINT32_MAX) * NS_PER_US;
	/* Senders that were refused together should not come back together. */
	const uint64_t first_ns = MIN(srd_tunables.timeout_interval, UINT32_MAX) * NS_PER_US ?:
					  MIN_FIRST_BACK_OFF_NS + srd_hash(time_ns) % (2 * MIN_FIRST_BACK_OFF_NS);

	peer->back_off_ns = MIN(2 * peer->back_off_ns ?: first_ns, longest_ns);
	peer->resume_ns = time_ns + peer->back_off_ns;
}

/*
 * Refused packets go first: the peer can deliver nothing until it has the oldest, and must buffer all that overtake it.
 */
COLD void srd_backlog_retry(struct srd_peer *peer, struct srd_job *job)
{
	if (!peer->resume_ns) {
		back_off(peer);
		peer->last_refused = &peer->backlog;
	}
	enqueue(peer, job, peer->last_refused);
	peer->last_refused = &job->link;
}

static void run_backlog(struct srd_peer *peer)
{
	if (peer->resume_ns && peer->rdm->ep.qp && now_ns() < peer->resume_ns)
		return;
	peer->resume_ns = 0;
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

	rdm->short_of_memory = false;
	list_move(&waiting, &rdm->busy_peers);
	while (rdm->posted_count < rdm->ep.tx.size && (peer = list_pop(&waiting, struct srd_peer, in_busy))) {
		run_backlog(srd_peer_hold(peer));
		if (!peer->backlog_size) {
			peer->resume_ns = 0;
			list_remove(&peer->in_busy);
		} else if (list_empty(&peer->in_busy)) {
			list_append(&rdm->busy_peers, &peer->in_busy);
		}
		srd_peer_put(peer);
	}
	while (!list_empty(&waiting)) {
		struct list *last = waiting.prev;

		list_remove(last);
		list_prepend(&rdm->busy_peers, last);
	}
}

uint64_t srd_backlog_due_ns(const struct srd_rdm_ep *rdm)
{
	uint64_t due_ns = rdm->short_of_memory ? now_ns() + RETRY_WITHOUT_MEMORY_NS : NEVER;

	list_for_each(const struct srd_peer, peer, &rdm->busy_peers, in_busy)
		due_ns = MIN(due_ns, peer->resume_ns ?: NEVER);
	return due_ns;
}
