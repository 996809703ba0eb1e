/*
 * A peer is created when the first packet goes to an address or comes from it, and no sooner.
 *
 * A peer does not learn that we have removed its address, and goes on counting its messages. So a removed peer that
 * nothing refers to any more is kept dormant, without its AH, and is woken if there is traffic again. It is
 * freed only once its QP is known to be gone.
 */
#include "rdm/peer.h"

#include "rdm/local.h"

static struct srd_peer *with_qkey(struct srd_peer *peer, uint32_t qkey)
{
	while (peer && peer->av_entry.qkey != qkey)
		peer = peer->older;
	return peer;
}

struct srd_peer *srd_peer_find(const struct srd_rdm_ep *rdm, const struct srd_av_entry *av_entry)
{
	return with_qkey(srd_map_get(&rdm->peers_by_qp, srd_av_entry_qp_key(av_entry)), av_entry->qkey);
}

static uint64_t dormant_key(uint32_t qpn, uint32_t qkey)
{
	return (uint64_t)qpn << 32 | qkey;
}

static void destroy(struct srd_peer *peer)
{
	srd_sequence_forget(peer);
	srd_peer_error_forget(peer);
	srd_map_clear(&peer->ops_by_id, NULL);
	list_remove(&peer->link);
	free(peer);
}

static struct srd_peer *new_peer(struct srd_rdm_ep *rdm)
{
	struct srd_peer *peer = calloc(1, sizeof(*peer));

	if (peer) {
		peer->rdm = rdm;
		list_init(&peer->link);
		list_init(&peer->in_busy);
		list_init(&peer->backlog);
		list_init(&peer->pacing.held);
		list_init(&peer->op_list);
		list_init(&peer->pending_errors);
	}
	return peer;
}

static COLD struct srd_peer *wake_or_make(struct srd_rdm_ep *rdm, const struct srd_av_entry *av_entry)
{
	const uint64_t key = dormant_key(av_entry->qpn, av_entry->qkey);
	struct srd_peer *peer = srd_map_get(&rdm->dormant_by_key, key);

	if (peer && !memcmp(&peer->gid, &av_entry->ah_entry->gid, sizeof(peer->gid)))
		srd_map_take(&rdm->dormant_by_key, key);
	else if (!(peer = new_peer(rdm)))
		return NULL;
	peer->older = srd_map_get(&rdm->peers_by_qp, srd_av_entry_qp_key(av_entry));
	if (!srd_map_put(&rdm->peers_by_qp, srd_av_entry_qp_key(av_entry), peer)) {
		destroy(peer);
		return NULL;
	}
	peer->av_entry = *av_entry;
	peer->gid = av_entry->ah_entry->gid;
	peer->is_local = rdm->local_qp && srd_gid_is_on_this_node(&peer->gid);
	peer->state = SRD_PEER_REMOVED;
	av_entry->ah_entry->refcount++;
	list_remove(&peer->link);
	list_append(&rdm->peers, &peer->link);
	rdm->counts.peers++;
	return peer;
}

/* Makes a new, dormant or removed peer active. */
static struct srd_peer *in_use(struct srd_peer *peer, fi_addr_t address)
{
	if (peer && unlikely(srd_peer_is_removed(peer))) {
		peer->state = SRD_PEER_ACTIVE;
		peer->address = address;
		srd_peer_hold(peer);
	}
	return peer;
}

struct srd_peer *srd_peer_get_or_create(struct srd_rdm_ep *rdm, const struct srd_av_entry *av_entry, fi_addr_t address)
{
	return in_use(srd_peer_find(rdm, av_entry) ?: wake_or_make(rdm, av_entry), address);
}

/* The peer for a raw address, which need not be in the AV but must agree with the work completion's source. */
static COLD struct srd_peer *peer_at(struct srd_rdm_ep *rdm, const struct srd_wc *wc, const struct srd_address *address)
{
	struct srd_ah_cache *ah_cache = &rdm->ep.domain->ah_cache;
	struct srd_av_entry av_entry = { .qkey = address->qkey, .qpn = address->qpn };
	struct srd_peer *peer = NULL;
	uint64_t key;

	if (address->qpn != wc->qpn || (wc->has_gid && memcmp(&wc->gid, &address->gid, sizeof(address->gid)) != 0) ||
	    (wc->has_gid ? srd_ah_cache_get_sender : srd_ah_cache_get)(ah_cache, &address->gid, &av_entry.ah_entry))
		return NULL;
	/* After an eviction, a completion may show an AH number that has since gone to another card. */
	if (!srd_wc_qp_key(ah_cache, wc, &key) || key == srd_av_entry_qp_key(&av_entry) ||
	    av_entry.ah_entry->was_evicted)
		peer = srd_peer_get_or_create(rdm, &av_entry, srd_av_index_of(rdm->ep.av, &av_entry));
	srd_ah_entry_put(av_entry.ah_entry);
	return peer;
}

/* For a sender whose AH number is out of date, or is missing under a driver that reports no GIDs. */
static COLD struct srd_peer *peer_that_lacked_ah(const struct srd_rdm_ep *rdm, const struct srd_wc *wc, uint32_t connid)
{
	const bool is_anonymous = !wc->has_ah && !wc->has_gid;

	list_for_each(struct srd_peer, peer, &rdm->peers, link)
		if (peer->av_entry.qpn == wc->qpn && peer->av_entry.qkey == connid &&
		    (is_anonymous || peer->av_entry.ah_entry->was_evicted))
			return peer;
	return NULL;
}

struct srd_peer *srd_peer_by_source(const struct srd_rdm_ep *rdm, const struct srd_wc *wc,
				    const struct srd_header *header)
{
	struct srd_peer *peer = NULL;
	uint64_t key;

	if (srd_wc_qp_key(&rdm->ep.domain->ah_cache, wc, &key))
		peer = srd_map_get(&rdm->peers_by_qp, key);
	return header->flags & SRD_HAS_CONNID ? with_qkey(peer, header->connid) : peer;
}

struct srd_peer *srd_peer_of_packet(struct srd_rdm_ep *rdm, const struct srd_wc *wc, const struct srd_header *header)
{
	/* Any other packet is a response to an operation, and a removed peer has no operations. */
	const bool starts_something =
		srd_pkt_is_req(header->type) || header->type == PEER_ERROR || header->type == HANDSHAKE;
	struct srd_peer *peer;
	struct srd_address address;

	if (unlikely(header->raw_address))
		return peer_at(rdm, wc, memcpy(&address, header->raw_address, sizeof(address)));
	peer = srd_peer_by_source(rdm, wc, header);
	if (peer && !srd_peer_is_removed(peer))
		return peer;

	if (!peer && header->flags & SRD_HAS_CONNID)
		peer = srd_map_get(&rdm->dormant_by_key, dormant_key(wc->qpn, header->connid)) ?:
			       peer_that_lacked_ah(rdm, wc, header->connid);
	if (peer && !srd_peer_is_removed(peer))
		return peer;
	if (!peer || !starts_something)
		return NULL;
	return peer_at(
		rdm, wc,
		&(struct srd_address){ .gid = peer->gid, .qpn = peer->av_entry.qpn, .qkey = peer->av_entry.qkey });
}

void srd_peer_remove(struct srd_peer *peer, int prov_errno)
{
	peer->address = FI_ADDR_NOTAVAIL;
	if (srd_peer_is_removed(peer))
		return;
	peer->state = prov_errno == SRD_WC_BAD_DEST_QPN ? SRD_PEER_DEAD : SRD_PEER_REMOVED;
	srd_peer_fail_ops(peer, prov_errno);
	srd_sequence_address_removed(peer);
	srd_peer_put(peer);
}

static void leave_table(struct srd_peer *peer)
{
	struct srd_map *peers = &peer->rdm->peers_by_qp;
	const uint64_t key = srd_av_entry_qp_key(&peer->av_entry);
	struct srd_peer *newer = srd_map_get(peers, key);

	if (newer != peer) {
		while (newer->older != peer)
			newer = newer->older;
		newer->older = peer->older;
	} else if (peer->older) {
		srd_map_put(peers, key, peer->older);
	} else {
		srd_map_take(peers, key);
	}
}

static COLD void retire(struct srd_peer *peer)
{
	struct srd_rdm_ep *rdm = peer->rdm;
	const uint64_t key = dormant_key(peer->av_entry.qpn, peer->av_entry.qkey);

	leave_table(peer);
	srd_peer_close_links(peer);
	list_remove(&peer->in_busy);
	srd_ah_entry_put(peer->av_entry.ah_entry);
	srd_timer_stop(&peer->back_off_timer);
	rdm->counts.peers--;
	if (peer->state == SRD_PEER_DEAD || srd_map_get(&rdm->dormant_by_key, key) ||
	    !srd_map_put(&rdm->dormant_by_key, key, peer)) {
		destroy(peer);
		return;
	}
	list_remove(&peer->link);
	list_append(&rdm->dormant_peers, &peer->link);
	srd_failure_sweep_dormant(rdm);
}

void srd_peer_put(struct srd_peer *peer)
{
	if (!--peer->refcount)
		retire(peer);
}

void srd_peers_destroy(struct srd_rdm_ep *rdm)
{
	list_for_each(struct srd_peer, peer, &rdm->dormant_peers, link)
		destroy(peer);
	srd_map_clear(&rdm->dormant_by_key, NULL);
	srd_map_clear(&rdm->peers_by_qp, NULL);
}
