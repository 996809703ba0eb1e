/*
 * Peers. One is made when the first packet goes to an address or comes from it, and no sooner.
 *
 * A peer does not learn that we have removed its address, and goes on counting its messages. So once nothing of ours
 * refers to it, it is kept dormant, without its route, and woken if there is traffic again.
 */
#include "rdm/rdm.h"

#define MAX_DORMANT_PEERS 4096

static struct peer *with_qkey(struct peer *peer, uint32_t qkey)
{
	while (peer && peer->place.qkey != qkey)
		peer = peer->older;
	return peer;
}

struct peer *peer_find(const struct rdm *rdm, const struct place *place)
{
	return with_qkey(map_get(&rdm->peers_by_queue, place_queue_key(place)), place->qkey);
}

static uint64_t dormant_key(uint32_t qpn, uint32_t qkey)
{
	return (uint64_t)qpn << 32 | qkey;
}

static void destroy(struct peer *peer)
{
	order_forget(peer);
	failure_forget(peer);
	list_remove(&peer->link);
	free(peer);
}

static void destroy_dormant(struct peer *peer)
{
	map_take(&peer->rdm->dormant_by_key, dormant_key(peer->place.qpn, peer->place.qkey));
	destroy(peer);
}

static struct peer *new_peer(struct rdm *rdm)
{
	struct peer *peer = calloc(1, sizeof(*peer));

	if (peer) {
		peer->rdm = rdm;
		list_init(&peer->link);
		list_init(&peer->in_busy);
		list_init(&peer->backlog);
		list_init(&peer->transfers);
		list_init(&peer->bad_news);
	}
	return peer;
}

static RARE struct peer *wake_or_make(struct rdm *rdm, const struct place *place)
{
	const uint64_t key = dormant_key(place->qpn, place->qkey);
	struct peer *peer = map_get(&rdm->dormant_by_key, key);

	if (peer && !memcmp(&peer->gid, &place->host->gid, sizeof(peer->gid)))
		map_take(&rdm->dormant_by_key, key);
	else if (!(peer = new_peer(rdm)))
		return NULL;
	peer->older = map_get(&rdm->peers_by_queue, place_queue_key(place));
	if (!map_put(&rdm->peers_by_queue, place_queue_key(place), peer)) {
		destroy(peer);
		return NULL;
	}
	peer->place = *place;
	peer->gid = place->host->gid;
	peer->removed = true;
	place->host->references++;
	list_remove(&peer->link);
	list_append(&rdm->peers, &peer->link);
	rdm->counts.peers++;
	return peer;
}

/* Unless it is removed, a peer holds itself. */
static struct peer *in_use(struct peer *peer, fi_addr_t address)
{
	if (peer && unlikely(peer->removed)) {
		peer->removed = peer->is_dead = false;
		peer->address = address;
		peer_hold(peer);
	}
	return peer;
}

struct peer *peer_for(struct rdm *rdm, const struct place *place, fi_addr_t address)
{
	return in_use(peer_find(rdm, place) ?: wake_or_make(rdm, place), address);
}

static fi_addr_t address_in_av(const struct rdm *rdm, const struct place *place)
{
	const fi_addr_t address = av_find(rdm->endpoint.av, place_queue_key(place));
	const struct place *entry = av_place(rdm->endpoint.av, address);

	return entry && entry->qkey == place->qkey ? address : FI_ADDR_NOTAVAIL;
}

/* It need not be in the AV. What the card says of the sender must agree with that address. */
static RARE struct peer *peer_at(struct rdm *rdm, const struct nic_completion *arrived, const struct address *address)
{
	struct hosts *hosts = &rdm->endpoint.domain->hosts;
	struct place place = { .qkey = address->qkey, .qpn = address->qpn };
	struct peer *peer = NULL;
	uint64_t key;

	if (address->qpn != arrived->qpn ||
	    (arrived->has_gid && memcmp(&arrived->gid, &address->gid, sizeof(address->gid)) != 0) ||
	    host_get(hosts, &address->gid, &place.host))
		return NULL;
	if (!sender_key(hosts, arrived, &key) || key == place_queue_key(&place))
		peer = peer_for(rdm, &place, address_in_av(rdm, &place));
	host_put(place.host);
	return peer;
}

struct peer *peer_of_packet(struct rdm *rdm, const struct nic_completion *arrived, const struct header *header)
{
	/* An answer is about a transfer, and those of a removed peer have ended. */
	const bool starts_something =
		is_request(header->type) || header->type == PEER_ERROR || header->type == HANDSHAKE;
	struct peer *peer = NULL;
	struct address address;
	uint64_t key;

	if (unlikely(header->raw_address))
		return peer_at(rdm, arrived, memcpy(&address, header->raw_address, sizeof(address)));
	if (sender_key(&rdm->endpoint.domain->hosts, arrived, &key))
		peer = map_get(&rdm->peers_by_queue, key);
	if (header->flags & HAS_CONNID)
		peer = with_qkey(peer, header->connid);
	if (peer && !peer->removed)
		return peer;

	if (!peer && header->flags & HAS_CONNID)
		peer = map_get(&rdm->dormant_by_key, dormant_key(arrived->qpn, header->connid));
	if (!peer || !starts_something)
		return NULL;
	return peer_at(rdm, arrived,
		       &(struct address){ .gid = peer->gid, .qpn = peer->place.qpn, .qkey = peer->place.qkey });
}

void peer_remove(struct peer *peer, int cause)
{
	peer->address = FI_ADDR_NOTAVAIL;
	if (peer->removed)
		return;
	peer->removed = true;
	peer->is_dead = cause == NIC_NO_SUCH_QUEUE;
	peer_fail_transfers(peer, cause);
	order_address_removed(peer);
	peer_put(peer);
}

static void leave_table(struct peer *peer)
{
	struct map *peers = &peer->rdm->peers_by_queue;
	const uint64_t key = place_queue_key(&peer->place);
	struct peer *newer = map_get(peers, key);

	if (newer != peer) {
		while (newer->older != peer)
			newer = newer->older;
		newer->older = peer->older;
	} else if (peer->older) {
		map_put(peers, key, peer->older);
	} else {
		map_take(peers, key);
	}
}

static RARE void retire(struct peer *peer)
{
	struct rdm *rdm = peer->rdm;
	const uint64_t key = dormant_key(peer->place.qpn, peer->place.qkey);

	leave_table(peer);
	list_remove(&peer->in_busy);
	host_put(peer->place.host);
	peer->resume_ns = 0;
	rdm->counts.peers--;
	if (peer->is_dead || map_get(&rdm->dormant_by_key, key) || !map_put(&rdm->dormant_by_key, key, peer)) {
		destroy(peer);
		return;
	}
	list_remove(&peer->link);
	list_append(&rdm->dormant_peers, &peer->link);
	if (rdm->dormant_by_key.count > MAX_DORMANT_PEERS)
		destroy_dormant(container_of(rdm->dormant_peers.next, struct peer, link));
}

void peer_put(struct peer *peer)
{
	if (!--peer->references)
		retire(peer);
}

void peers_destroy(struct rdm *rdm)
{
	list_for_each(struct peer, peer, &rdm->dormant_peers, link)
		destroy(peer);
	map_clear(&rdm->dormant_by_key, NULL);
	map_clear(&rdm->peers_by_queue, NULL);
}
