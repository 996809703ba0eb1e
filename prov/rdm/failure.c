/*
 * When a transfer fails here, the peer may be waiting: for that transfer's next packet, or, to go on with later
 * messages, for its msg_id. A PEER_ERROR ends the wait. A peer that does not know that packet cannot get past a lost
 * message, so our later ones to it fail too, where otherwise they would seem sent and never be received.
 *
 * A dead peer sends nothing, so one that has been silent for long, with transfers waiting, is sent an empty packet.
 */
#include "peer/shm.h"
#include "rdm/rdm.h"

struct news {
	struct list link;
	uint32_t id;
	enum error_reference reference;
	int cause;
};

void peer_fail_transfers(struct peer *peer, int cause)
{
	struct transfer *transfer;
	struct list all;

	/* One's end can end another, so no pointer to a next one is safe. */
	list_move(&all, &peer->transfers);
	while ((transfer = list_pop(&all, struct transfer, in_peer))) {
		list_append(&peer->transfers, &transfer_hold(transfer)->in_peer);
		transfer_abandon(transfer, cause);
		transfer_put(transfer);
	}
}

RARE void failure_send_news(struct peer *peer)
{
	struct news *news;

	while (peer->has_greeted && (news = list_pop(&peer->bad_news, struct news, link))) {
		if (peer->features & (news->reference == BY_SENDERS_ID ? IS_SRD : HEARS_OF_ERRORS))
			tell(peer, NULL,
			     &(struct header){ .type = PEER_ERROR,
					       .send_id = news->id,
					       .op = news->reference,
					       .cause = news->cause });
		else if (news->reference == BY_MSG_ID_NEVER_SEEN && !peer->order_lost)
			peer->order_lost = news->cause == NIC_NO_SUCH_QUEUE ? NIC_NO_SUCH_QUEUE : FI_SRD_ERR_ORDER_LOST;
		free(news);
	}
}

static void keep_news(struct peer *peer, uint32_t id, enum error_reference reference, int cause)
{
	struct news *news = malloc(sizeof(*news));

	if (!news) {
		peer->order_lost = FI_SRD_ERR_ORDER_LOST;
		return;
	}
	*news = (struct news){ .id = id, .reference = reference, .cause = cause };
	list_append(&peer->bad_news, &news->link);
	peer->rdm->has_bad_news = true;
}

void failure_forget(struct peer *peer)
{
	for (struct news *news; (news = list_pop(&peer->bad_news, struct news, link));)
		free(news);
}

void failure_refuse(struct peer *peer, uint32_t id, int cause)
{
	keep_news(peer, id, BY_TRANSFER_ID, cause);
	failure_send_news(peer);
}

RARE void failure_report(struct transfer *transfer)
{
	struct peer *peer = transfer->peer;

	if (transfer->cause == FI_SRD_ERR_PEER_GAVE_UP ||
	    (transfer->cause == FI_SRD_ERR_BAD_KEY && transfer->operation.flags & (FI_READ | FI_WRITE)))
		return;
	if (transfer->has_peer_id) {
		keep_news(peer, transfer->peer_id, BY_TRANSFER_ID, transfer->cause);
	} else if (!transfer->has_msg_id) {
		if (transfer->may_have_reached_peer && transfer->operation.flags & FI_RMA && transfer->asked_peer)
			keep_news(peer, pool_id(transfer), BY_SENDERS_ID, transfer->cause);
	} else if (!transfer->may_have_reached_peer && transfer->msg_id + 1 == peer->next_msg_id) {
		peer->next_msg_id--; /* the next message takes its place */
	} else {
		keep_news(peer, transfer->msg_id, transfer->reached_peer ? BY_MSG_ID : BY_MSG_ID_NEVER_SEEN,
			  transfer->cause);
	}
	failure_send_news(peer);
}

static struct transfer *transfer_named_in(struct peer *peer, const struct header *header)
{
	struct transfer *own = pool_find(&peer->rdm->transfers, header->send_id);

	if (header->op == BY_TRANSFER_ID)
		return own && own->peer == peer ? own : NULL;
	list_for_each(struct transfer, transfer, &peer->transfers, in_peer)
		if (transfer->has_peer_id && transfer->peer_id == header->send_id)
			return transfer;
	return NULL;
}

bool peer_error_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer;

	if (header->op > BY_SENDERS_ID)
		return false;
	log_info(FI_LOG_EP_DATA, "the peer gave up a transfer: %s", cause_explain((int)header->cause, NULL, NULL, 0));
	if (header->op == BY_MSG_ID || header->op == BY_MSG_ID_NEVER_SEEN) {
		order_skip(peer, header->send_id);
	} else if ((transfer = transfer_hold(transfer_named_in(peer, header)))) {
		transfer_abandon(transfer,
				 header->cause == FI_SRD_ERR_BAD_KEY ? FI_SRD_ERR_BAD_KEY : FI_SRD_ERR_PEER_GAVE_UP);
		transfer_put(transfer);
	} else {
		peer->rdm->counts.stale_packets++;
	}
	return true;
}

static bool means_death(int status)
{
	return status == NIC_NO_SUCH_QUEUE || status == NIC_UNRESPONSIVE || status == NIC_UNREACHABLE ||
	       status == NIC_RESET;
}

void peer_unreached(struct peer *peer, const void *packet, size_t size, int status)
{
	struct header header;

	if (!header_read(&header, packet, size))
		return;
	log_info(FI_LOG_EP_DATA, "a packet of type %u failed: %s", header.type, cause_explain(status, NULL, NULL, 0));
	/* These are tried again with the next traffic, in case the peer is still there. */
	if (header.type == PEER_ERROR && status != NIC_NO_SUCH_QUEUE)
		keep_news(peer, header.send_id, header.op, (int)header.cause);
	peer->was_greeted &= header.type != HANDSHAKE;
	peer->was_contacted = peer->has_greeted;

	/* The peer's transfer was waiting for this last word. */
	if (status != NIC_NO_SUCH_QUEUE && (header.type == EOR || header.type == RECEIPT || header.type == ATOMRSP))
		failure_refuse(peer, header.type == ATOMRSP ? header.recv_id : header.send_id, status);
	if (means_death(status) || header.type == EAGER_RTW)
		peer_fail_transfers(peer, status);
	if (means_death(status) && peer->rdm->shm)
		shm_neighbour_died(peer->rdm->shm, &peer->place, status);
	if (status == NIC_NO_SUCH_QUEUE && peer->address == FI_ADDR_NOTAVAIL)
		peer_remove(peer, status);
}

static bool is_waited_for(const struct peer *peer)
{
	list_for_each(const struct transfer, transfer, &peer->transfers, in_peer)
		if (transfer->awaits || transfer->step)
			return true;
	return false;
}

static void probe_neighbours(struct rdm *rdm)
{
	const struct neighbour *silent[MAX_NEIGHBOURS];

	for (size_t count = shm_silent_neighbours(rdm->shm, silent); count--;) {
		const struct address *address = &silent[count]->address;
		struct place place = { .qkey = address->qkey, .qpn = address->qpn };
		struct peer *peer;

		if (host_get(&rdm->endpoint.domain->hosts, &address->gid, &place.host))
			continue;
		peer = peer_for(rdm, &place, silent[count]->index);
		host_put(place.host);
		if (peer && !peer->posted_count && !peer->resume_ns) {
			rdm->counts.probes++;
			peer_poke(peer);
		}
	}
}

static RARE void probe(struct rdm *rdm, uint64_t time_ns)
{
	rdm->next_probe_ns = time_ns + MIN(tunables.peer_probe_interval, UINT32_MAX) * NS_PER_MS;
	rdm->has_bad_news = false;
	list_for_each(struct peer, peer, &rdm->peers, link) {
		failure_send_news(peer);
		if (!peer->showed_life && !peer->posted_count && !peer->resume_ns && is_waited_for(peer)) {
			rdm->counts.probes++;
			peer_poke(peer);
		}
		peer->showed_life = false;
	}
	if (rdm->shm)
		probe_neighbours(rdm);
}

void failure_probe_silent_peers(struct rdm *rdm)
{
	const uint64_t time_ns = clock_ns(CLOCK_MONOTONIC_COARSE);

	if (time_ns >= rdm->next_probe_ns && tunables.peer_probe_interval)
		probe(rdm, time_ns);
}
