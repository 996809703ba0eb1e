/* Peers: one is made for an address when the first packet goes to it or comes from it, and no sooner. */
#include "rdm/rdm.h"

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

static struct peer *new_peer(struct rdm *rdm, const struct place *place, fi_addr_t address)
{
	struct peer *peer = malloc(sizeof(*peer));

	if (!peer)
		return NULL;
	*peer = (struct peer){ .rdm = rdm, .place = *place, .address = address, .references = 1 };
	peer->older = map_get(&rdm->peers_by_queue, place_queue_key(place));
	if (!map_put(&rdm->peers_by_queue, place_queue_key(place), peer)) {
		free(peer);
		return NULL;
	}
	place->host->references++;
	list_append(&rdm->peers, &peer->link);
	list_init(&peer->in_busy);
	list_init(&peer->backlog);
	list_init(&peer->transfers);
	list_init(&peer->bad_news);
	rdm->counts.peers++;
	return peer;
}

struct peer *peer_for(struct rdm *rdm, const struct place *place, fi_addr_t address)
{
	return peer_find(rdm, place) ?: new_peer(rdm, place, address);
}

static fi_addr_t address_in_av(const struct rdm *rdm, uint64_t key, uint32_t qkey)
{
	const fi_addr_t address = av_find(rdm->endpoint.av, key);
	const struct place *place = av_place(rdm->endpoint.av, address);

	return place && place->qkey == qkey ? address : FI_ADDR_NOTAVAIL;
}

/* It need not be in the AV. What the card says of the sender must agree with what the packet says. */
static struct peer *introduced_by(struct rdm *rdm, const struct nic_completion *arrived, const void *raw_address)
{
	struct hosts *hosts = &rdm->endpoint.domain->hosts;
	struct peer *peer = NULL;
	struct address address;
	struct place place;
	uint64_t key;

	memcpy(&address, raw_address, sizeof(address));
	place = (struct place){ .qkey = address.qkey, .qpn = address.qpn };
	if (address.qpn != arrived->qpn ||
	    (arrived->has_gid && memcmp(&arrived->gid, &address.gid, sizeof(address.gid)) != 0) ||
	    host_get(hosts, &address.gid, &place.host))
		return NULL;
	if (!sender_key(hosts, arrived, &key) || key == place_queue_key(&place))
		peer = peer_for(rdm, &place, address_in_av(rdm, place_queue_key(&place), place.qkey));
	host_put(place.host);
	return peer;
}

struct peer *peer_of_packet(struct rdm *rdm, const struct nic_completion *arrived, const struct header *header)
{
	struct peer *peer;
	fi_addr_t address;
	uint64_t key;

	if (unlikely(header->raw_address))
		return introduced_by(rdm, arrived, header->raw_address);
	if (!sender_key(&rdm->endpoint.domain->hosts, arrived, &key))
		return NULL;
	peer = map_get(&rdm->peers_by_queue, key);
	if (!(header->flags & HAS_CONNID))
		return peer;
	peer = with_qkey(peer, header->connid);
	if (peer || !is_request(header->type))
		return peer;

	/* It has had our handshake, so we knew it once: its address was removed, and perhaps inserted again. */
	address = address_in_av(rdm, key, header->connid);
	peer = address == FI_ADDR_NOTAVAIL ? NULL : new_peer(rdm, av_place(rdm->endpoint.av, address), address);
	if (peer)
		peer->sequence_unknown = true;
	return peer;
}

void peer_remove(struct peer *peer, int cause)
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
	list_remove(&peer->link);
	peer->removed = true;
	peer->address = FI_ADDR_NOTAVAIL;
	peer_fail_transfers(peer, cause);
	peer_put(peer);
}

void peer_put(struct peer *peer)
{
	if (--peer->references)
		return;
	order_forget(peer);
	failure_forget(peer);
	list_remove(&peer->in_busy);
	host_put(peer->place.host);
	peer->rdm->counts.peers--;
	free(peer);
}
