/*
 * The one queue for what cannot be posted now: for want of room in the send queue or of a packet buffer, until a
 * handshake has come, or during the back-off after a peer was not ready. Each peer has its own, so none holds up
 * another.
 */
#include "rdm/rdm.h"

#define MIN_FIRST_BACK_OFF_NS (40 * NS_PER_US)
#define RETRY_WITHOUT_MEMORY_NS NS_PER_MS

static void enqueue(struct peer *peer, struct job *job, struct list *after)
{
	list_prepend(after, &job->link);
	peer->backlog_size++;
	if (list_empty(&peer->in_busy))
		list_append(&peer->rdm->busy_peers, &peer->in_busy);
}

APART void backlog_submit(struct peer *peer, struct job *job, bool urgent)
{
	if (peer->resume_ns || (peer->backlog_size && !urgent) || !job->run(job))
		enqueue(peer, job, urgent ? &peer->backlog : peer->backlog.previous);
}

void backlog_withdraw(struct peer *peer, struct job *job)
{
	list_remove(&job->link);
	peer->backlog_size--;
}

/* The wait doubles with each round of refusals, and starts afresh once a refused packet gets through. */
static void back_off(struct peer *peer)
{
	const uint64_t time_ns = now_ns(), longest_ns = MIN(tunables.max_timeout, UINT32_MAX) * NS_PER_US;
	/* Senders that were refused together should not come back together. */
	const uint64_t first_ns = MIN(tunables.timeout_interval, UINT32_MAX) * NS_PER_US ?:
					  MIN_FIRST_BACK_OFF_NS + hash(time_ns) % (2 * MIN_FIRST_BACK_OFF_NS);

	peer->back_off_ns = MIN(2 * peer->back_off_ns ?: first_ns, longest_ns);
	peer->resume_ns = time_ns + peer->back_off_ns;
}

/* The peer can deliver nothing until it has the oldest, and must keep all that overtakes it. */
RARE void backlog_retry(struct peer *peer, struct job *job)
{
	if (!peer->resume_ns) {
		back_off(peer);
		peer->last_refused = &peer->backlog;
	}
	enqueue(peer, job, peer->last_refused);
	peer->last_refused = &job->link;
}

static void run_backlog(struct peer *peer)
{
	if (peer->resume_ns && peer->rdm->endpoint.queue && now_ns() < peer->resume_ns)
		return;
	peer->resume_ns = 0;
	while (peer->backlog_size) {
		struct job *job = list_pop(&peer->backlog, struct job, link);
		const size_t others = --peer->backlog_size;

		if (job->run(job))
			continue;
		/* It goes back behind anything urgent that it has just asked for. */
		struct list *before = &peer->backlog;
		for (size_t added = peer->backlog_size - MIN(others, peer->backlog_size); added; added--)
			before = before->next;
		list_prepend(before, &job->link);
		peer->backlog_size++;
		return;
	}
}

/* Peers take turns at being first, since the first may use up the send queue. */
APART void backlog_progress(struct rdm *rdm)
{
	struct list waiting;
	struct peer *peer;

	rdm->short_of_memory = false;
	list_move(&waiting, &rdm->busy_peers);
	while (rdm->posted_count < rdm->endpoint.tx.size && (peer = list_pop(&waiting, struct peer, in_busy))) {
		run_backlog(peer_hold(peer));
		if (!peer->backlog_size) {
			peer->resume_ns = 0;
			list_remove(&peer->in_busy);
		} else if (list_empty(&peer->in_busy)) {
			list_append(&rdm->busy_peers, &peer->in_busy);
		}
		peer_put(peer);
	}
	while (!list_empty(&waiting)) {
		struct list *last = waiting.previous;

		list_remove(last);
		list_prepend(&rdm->busy_peers, last);
	}
}

uint64_t backlog_due_ns(const struct rdm *rdm)
{
	uint64_t due_ns = rdm->short_of_memory ? now_ns() + RETRY_WITHOUT_MEMORY_NS : NEVER;

	list_for_each(const struct peer, peer, &rdm->busy_peers, in_busy)
		due_ns = MIN(due_ns, peer->resume_ns ?: NEVER);
	return due_ns;
}
