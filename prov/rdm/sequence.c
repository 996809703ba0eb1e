/* Putting a peer's messages and atomics back into the order of their msg_id. A packet may be any distance ahead. */
#include "rdm/protocols.h"
#include "util/memory.h"

/* A packet that came ahead of its turn. One of size 0 marks its message as skipped. */
struct early_pkt {
	struct early_pkt *next; /* with the same msg_id */
	struct srd_rdm_ep *rdm;
	size_t size;
	char bytes[];
};

static void free_packets(void *first)
{
	for (struct early_pkt *pkt = first, *next; pkt; pkt = next) {
		next = pkt->next;
		srd_flood_release_early(pkt->rdm, srd_heap_footprint(pkt));
		free(pkt);
	}
}

static NOINLINE void keep(struct srd_peer *peer, uint32_t msg_id, const void *bytes, size_t size)
{
	struct early_pkt *pkt = malloc(sizeof(*pkt) + size);

	if (pkt) {
		*pkt = (struct early_pkt){ srd_map_get(&peer->early, msg_id), peer->rdm, size };
		memcpy(pkt->bytes, bytes, size);
	}
	if (pkt && srd_map_put(&peer->early, msg_id, pkt)) {
		srd_flood_charge_early(peer->rdm, srd_heap_footprint(pkt));
	} else {
		free(pkt);
		srd_ep_report_error(&peer->rdm->ep, FI_SRD_ERR_NO_MEMORY);
	}
	peer->is_gone = false;
	srd_failure_watch_peers(peer->rdm);
}

static bool is_skipped(const struct early_pkt *pkt)
{
	while (pkt && pkt->size)
		pkt = pkt->next;
	return pkt;
}

/* A message may wait for its receive until the count comes round. The next message's packets must not find it. */
static void free_expected_msg_id(struct srd_peer *peer)
{
	if (unlikely(peer->unfinished.count))
		srd_map_take(&peer->unfinished, peer->expected_msg_id);
}

static NOINLINE void drain_early_pkts(struct srd_peer *peer)
{
	struct early_pkt *first;
	struct srd_header header;

	while ((first = srd_map_take(&peer->early, peer->expected_msg_id))) {
		bool has_started = false;

		free_expected_msg_id(peer);
		/* Only the first packet may start the message. The others are dropped if it has ended since. */
		for (const struct early_pkt *each = is_skipped(first) ? NULL : first; each; each = each->next)
			if (srd_header_read(&header, each->bytes, each->size) &&
			    (!has_started || srd_map_get(&peer->unfinished, header.msg_id)))
				has_started |= srd_pkt_handle(peer, &header);
		free_packets(first);
		peer->expected_msg_id++;
	}
}

/*
 * When its application removes an address, upstream forgets that peer, and counts both ways from 0 if the address is
 * inserted again. That works only if both applications remove the address, so with an upstream peer we assume that they
 * do.
 */
static void reset_msg_ids(struct srd_peer *peer)
{
	if (!srd_handshake_received(peer) || peer->features & SRD_FEATURE_SRD)
		return;
	peer->next_msg_id = 0;
	peer->order_error = 0;
	srd_handshake_advance(peer, SRD_ON_PEER_RESET);
	srd_peer_error_forget(peer);
}

void srd_sequence_address_removed(struct srd_peer *peer)
{
	reset_msg_ids(peer);
	if (peer->sequence == SRD_SEQUENCE_OPENING)
		peer->sequence = SRD_SEQUENCE_OPENING_RESET;
	else if (peer->sequence == SRD_SEQUENCE_ESTABLISHED)
		peer->sequence = SRD_SEQUENCE_ESTABLISHED_RESET;
}

/* The card never repeats a packet, so an old msg_id with a raw address means that the peer has forgotten us. */
static bool has_restarted(const struct srd_peer *peer, const struct srd_header *header)
{
	return header->raw_address && peer->sequence != SRD_SEQUENCE_AMBIGUOUS && header->msg_id <= INT32_MAX;
}

static COLD void follow_restart(struct srd_peer *peer)
{
	if (peer->sequence == SRD_SEQUENCE_OPENING || peer->sequence == SRD_SEQUENCE_ESTABLISHED)
		reset_msg_ids(peer);
	peer->sequence = SRD_SEQUENCE_OPENING;
	peer->expected_msg_id = 0;
	srd_sequence_forget(peer);
	srd_handshake_send(peer);
}

/*
 * Late packets of a lost message have an old msg_id. If they also have the raw address, they look like a restart.
 * Only upstream needs its restarts believed even so, since srd does not forget a live peer.
 */
void srd_sequence_lose_message(struct srd_peer *peer)
{
	const bool is_upstream = srd_handshake_received(peer) && !(peer->features & SRD_FEATURE_SRD);

	if (!is_upstream || peer->sequence == SRD_SEQUENCE_OPENING || peer->sequence == SRD_SEQUENCE_OPENING_RESET)
		peer->sequence = SRD_SEQUENCE_AMBIGUOUS;
}

static void establish(struct srd_peer *peer)
{
	if (peer->sequence == SRD_SEQUENCE_OPENING)
		peer->sequence = SRD_SEQUENCE_ESTABLISHED;
	else if (peer->sequence == SRD_SEQUENCE_OPENING_RESET)
		peer->sequence = SRD_SEQUENCE_ESTABLISHED_RESET;
}

static bool is_long_cts(uint8_t type)
{
	return type == LONGCTS_MSGRTM || type == LONGCTS_TAGRTM || type == DC_LONGCTS_MSGRTM ||
	       type == DC_LONGCTS_TAGRTM;
}

void srd_sequence_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	if (unlikely(peer->sequence != SRD_SEQUENCE_ESTABLISHED) && !header->raw_address)
		establish(peer);
	/* The request that answers a READ_NACK repeats the msg_id of a message of any age, and has no turn. */
	if (unlikely(header->flags & SRD_ANSWERS_NACK) && is_long_cts(header->type)) {
		srd_pkt_handle(peer, header);
		return;
	}
	if ((int32_t)(header->msg_id - peer->expected_msg_id) < 0) {
		if (srd_map_get(&peer->unfinished, header->msg_id) && header->size) {
			srd_pkt_handle(peer, header);
			return;
		}
		if (!has_restarted(peer, header)) {
			peer->rdm->counts.stale_packets++;
			return;
		}
		follow_restart(peer);
	}

	if (header->msg_id != peer->expected_msg_id) {
		peer->rdm->counts.early_packets++;
		keep(peer, header->msg_id, header->pkt, header->pkt_size);
		return;
	}
	free_expected_msg_id(peer);
	/* A malformed message uses up its msg_id too, since the peer will not send it again. */
	if (!srd_pkt_handle(peer, header))
		srd_sequence_lose_message(peer);
	peer->expected_msg_id++;
	if (unlikely(peer->early.count))
		drain_early_pkts(peer);
}

void srd_sequence_skip(struct srd_peer *peer, uint32_t msg_id)
{
	const bool is_to_come = (int32_t)(msg_id - peer->expected_msg_id) >= 0;
	struct srd_rdm_op *op = is_to_come ? NULL : srd_rdm_op_hold(srd_map_get(&peer->unfinished, msg_id));

	srd_sequence_lose_message(peer);
	if (op) {
		srd_rdm_op_abandon(op, FI_SRD_ERR_PEER_GAVE_UP);
		srd_rdm_op_put(op);
	} else if (is_to_come) {
		keep(peer, msg_id, "", 0);
		drain_early_pkts(peer);
	}
}

static uint32_t distance_to_first_early(const struct srd_peer *peer)
{
	uint32_t distance = UINT32_MAX;

	for (size_t i = 0; i < peer->early.capacity; i++)
		if (peer->early.slots[i].value)
			distance = MIN(distance, (uint32_t)peer->early.slots[i].key - peer->expected_msg_id);
	return distance;
}

COLD void srd_sequence_skip_gaps(struct srd_peer *peer)
{
	while (peer->early.count) {
		srd_sequence_lose_message(peer);
		peer->expected_msg_id += distance_to_first_early(peer);
		drain_early_pkts(peer);
	}
}

void srd_sequence_forget(struct srd_peer *peer)
{
	srd_map_clear(&peer->early, free_packets);
	srd_map_clear(&peer->unfinished, NULL);
}
