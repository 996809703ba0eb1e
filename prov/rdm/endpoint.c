/* The rdm path as core/ sees it. */
#include "peer/imported.h"
#include "peer/shm.h"
#include "rdm/rdm.h"

#define PATH (&rdm_path)
#include "core/message_calls.h"

#define COMPLETIONS_PER_POLL 64
/* shm has no descriptor to sleep on. */
#define SHM_POLL_NS (100 * NS_PER_US)
#define FIRST_SEND_BUFFERS 64
/* Peers may be waiting for the last word on transfers that we have already reported. */
#define LINGER_NS (500 * NS_PER_MS)

static HOT APART void flush(struct endpoint *endpoint)
{
	works_flush(to_rdm(endpoint));
}

static bool has_neighbours(const struct rdm *rdm)
{
	return rdm->shm && rdm->shm->neighbour_count;
}

static HOT APART bool progress(struct endpoint *endpoint)
{
	struct nic_completion completions[COMPLETIONS_PER_POLL];
	struct rdm *rdm = to_rdm(endpoint);
	const size_t count = queue_call(endpoint->queue, poll, completions, ARRAY_SIZE(completions));

	/* An efa neighbour may switch from shm to the card, and what it sent before that must be matched first. */
	if (rdm->shm && shm_has_turn(rdm->shm))
		shm_progress(rdm->shm);
	for (const struct nic_completion *each = completions; each < completions + count; each++) {
		if (each->op == NIC_SEND)
			work_completed(each->request, each->status);
		else
			packet_arrived(rdm, each);
	}
	if (unlikely(endpoint->imported))
		imported_offer_messages(&rdm->matcher);
	if (rdm->receives_used >= rdm->refill_threshold && flood_admits_packets(rdm))
		receives_refill(rdm);
	if (!list_empty(&rdm->busy_peers))
		backlog_progress(rdm);
	if (endpoint->domain->cache.count)
		mr_cache_refresh(&endpoint->domain->cache);
	if (rdm->transfer_count || rdm->has_bad_news || has_neighbours(rdm))
		failure_probe_silent_peers(rdm);
	works_flush(rdm);
	return (endpoint->second_queue && zero_copy_progress(rdm)) || count;
}

static uint64_t due_ns(const struct endpoint *endpoint)
{
	const struct rdm *rdm = to_rdm(endpoint);

	return MIN(backlog_due_ns(rdm), has_neighbours(rdm) ? now_ns() + SHM_POLL_NS : NEVER);
}

static HOT APART int transmit(struct endpoint *endpoint, const struct request *request, const struct place *to)
{
	struct rdm *rdm = to_rdm(endpoint);
	struct peer *peer;

	if (rdm->shm && shm_takes(rdm->shm, request))
		return shm_transmit(rdm->shm, request);
	if (rdm->posted_count >= endpoint->tx.size)
		return -FI_EAGAIN;
	peer = peer_for(rdm, to, request->peer);
	if (!peer)
		return -FI_ENOMEM;
	if (peer->backlog_size >= endpoint->tx.size)
		return -FI_EAGAIN;
	if (unlikely(!list_empty(&peer->bad_news)))
		failure_send_news(peer);

	if (request->flags & FI_SEND)
		return message_send(peer, request);
	if (request->flags & FI_ATOMIC)
		return atomic_start(peer, request);
	return request->flags & FI_READ ? read_start(peer, request) : write_start(peer, request);
}

static HOT APART int receive(struct endpoint *endpoint, const struct request *request)
{
	int error;

	if (endpoint->imported)
		return -FI_EOPNOTSUPP;
	if (endpoint->second_queue)
		return request->flags & (FI_TAGGED | FI_MULTI_RECV) ?
			       -FI_EOPNOTSUPP :
			       bare_receives_post(&to_rdm(endpoint)->zero_copy, request);
	/* A program may do nothing but peek, and find its message that way. */
	if (request->flags & FI_PEEK)
		progress(endpoint);
	error = match_receive(&to_rdm(endpoint)->matcher, request);
	works_flush(to_rdm(endpoint));
	return error;
}

static void cancel(struct endpoint *endpoint, void *context)
{
	match_cancel(&to_rdm(endpoint)->matcher, context);
}

static void address_inserted(struct endpoint *endpoint, const struct place *place, fi_addr_t index)
{
	struct peer *peer = peer_find(to_rdm(endpoint), place);

	if (peer)
		peer->address = index;
	if (to_rdm(endpoint)->shm)
		shm_address_inserted(to_rdm(endpoint)->shm, place, index);
}

static void address_removed(struct endpoint *endpoint, const struct place *place, fi_addr_t index)
{
	struct peer *peer = peer_find(to_rdm(endpoint), place);

	match_cancel_from(&to_rdm(endpoint)->matcher, index);
	if (to_rdm(endpoint)->shm)
		shm_address_removed(to_rdm(endpoint)->shm, index);
	if (peer)
		peer_remove(peer, FI_SRD_ERR_ADDRESS_REMOVED);
	works_flush(to_rdm(endpoint));
}

static void add_stats(const struct endpoint *endpoint, struct stats *stats)
{
	const struct rdm *rdm = to_rdm(endpoint);

	stats_add(stats, "operations", rdm->transfer_count + rdm->zero_copy.count);
	stats_add(stats, "unexpected_messages", rdm->matcher.unexpected_count);
	stats_add(stats, "unexpected_bytes", rdm->matcher.held_bytes);
	stats_add(stats, "unexpected_overflows", rdm->matcher.overflows);
	stats_add(stats, "shm.sent", rdm->shm ? rdm->shm->sent : 0);
	stats_add(stats, "shm.received", rdm->shm ? rdm->shm->received : 0);
	stats_add(stats, "shm.bounced", rdm->shm ? rdm->shm->bounced : 0);
#define AS_COUNT(name) stats_add(stats, #name, rdm->counts.name);
	RDM_COUNTS(AS_COUNT)
#define AS_PACKET_COUNTS(name, ...) \
	stats_add(stats, "sent." #name, rdm->counts.sent[name]); \
	stats_add(stats, "received." #name, rdm->counts.received[name]);
	PACKETS(AS_PACKET_COUNTS)
}

static int enable(struct endpoint *endpoint)
{
	struct rdm *rdm = to_rdm(endpoint);
	const struct card *card = endpoint->domain->nic.card;
	const size_t receives =
		MIN(tunables.rx_size ?: card->usual_receives, MIN(card->max_receives, (size_t)card->verbs.max_cqe / 2));
	int error;

	rdm->mtu = card->mtu;
	rdm->outgoing.domain = rdm->incoming.domain = endpoint->domain;
	error = packets_grow(&rdm->outgoing, FIRST_SEND_BUFFERS) ?: packets_grow(&rdm->incoming, receives);
	if (error)
		log_warning(FI_LOG_EP_CTRL, "cannot register packet buffers: %s", strerror(-error));
	else
		error = endpoint_open_queue(
			endpoint,
			(struct queue_wishes){ .sends = endpoint->tx.size, .receives = receives, .receive_spans = 1 },
			&endpoint->queue);
	if (!error && (error = zero_copy_enable(rdm)))
		endpoint->queue->driver->close_queue(endpoint->queue);
	if (error) {
		packets_destroy(&rdm->incoming);
		packets_destroy(&rdm->outgoing);
		return error;
	}

	rdm->features = own_features(rdm);
	rdm->transfers.object_size = sizeof(struct transfer);
	rdm->refill_threshold = MAX(MIN(tunables.internal_rx_refill_threshold, receives / 4), 1);
	list_init(&rdm->peers);
	list_init(&rdm->busy_peers);
	list_init(&rdm->dormant_peers);
	works_init(rdm);
	matcher_init(&rdm->matcher, endpoint);
	receives_refill(rdm);
	rdm->shm = shm_open_for(endpoint, &rdm->matcher);
	return 0;
}

static void disable(struct endpoint *endpoint)
{
	struct rdm *rdm = to_rdm(endpoint);
	const uint64_t deadline_ns = now_ns() + LINGER_NS;

	rdm->closing = true;
	zero_copy_disable(rdm);
	matcher_drop_messages(&rdm->matcher);
	if (endpoint->imported)
		imported_drop_messages(endpoint);
	if (rdm->shm)
		shm_close(rdm->shm);
	rdm->shm = NULL;
	list_for_each(struct peer, peer, &rdm->peers, link)
		peer_remove(peer, FI_SRD_ERR_CANCELED);
	while (rdm->counts.peers && now_ns() < deadline_ns)
		progress(endpoint);

	endpoint->queue->driver->close_queue(endpoint->queue);
	endpoint->queue = NULL;
	works_abandon(rdm);
	matcher_destroy(&rdm->matcher);
	peers_destroy(rdm);
	pool_destroy(&rdm->works);
	pool_destroy(&rdm->transfers);
	packets_destroy(&rdm->incoming);
	packets_destroy(&rdm->outgoing);
}

const struct path_ops rdm_path = {
	.size = sizeof(struct rdm),
	.message_calls = &message_calls,
	.enable = enable,
	.disable = disable,
	.progress = progress,
	.due_ns = due_ns,
	.transmit = transmit,
	.receive = receive,
	.flush = flush,
	.add_stats = add_stats,
	.cancel = cancel,
	.address_inserted = address_inserted,
	.address_removed = address_removed,
};
