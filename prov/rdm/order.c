/* Putting a peer's messages and atomics back into the order of their msg_id. A packet may be any distance ahead. */
#include "rdm/rdm.h"

/* One with no bytes says that its message is to be skipped. */
struct early_packet {
	struct early_packet *next; /* with the same msg_id */
	size_t size;
	char bytes[];
};

static void free_packets(void *first)
{
	for (struct early_packet *packet = first, *next; packet; packet = next) {
		next = packet->next;
		free(packet);
	}
}

static APART void keep(struct peer *peer, uint32_t msg_id, const void *bytes, size_t size)
{
	struct early_packet *packet = malloc(sizeof(*packet) + size);

	if (packet) {
		*packet = (struct early_packet){ map_get(&peer->early, msg_id), size };
		memcpy(packet->bytes, bytes, size);
	}
	if (!packet || !map_put(&peer->early, msg_id, packet)) {
		free(packet);
		endpoint_complain(&peer->rdm->endpoint, FI_SRD_ERR_NO_MEMORY);
	}
}

static bool is_skipped(const struct early_packet *packet)
{
	while (packet && packet->size)
		packet = packet->next;
	return packet;
}

static APART void handle_those_now_due(struct peer *peer)
{
	struct early_packet *first;
	struct header header;

	while ((first = map_take(&peer->early, peer->expected_msg_id))) {
		bool has_started = false;

		/* Of a message's packets only the first can start it; the others must find it unfinished. */
		for (const struct early_packet *each = is_skipped(first) ? NULL : first; each; each = each->next)
			if (header_read(&header, each->bytes, each->size) &&
			    (!has_started || map_get(&peer->unfinished, header.msg_id)))
				has_started |= packet_handle(peer, &header);
		free_packets(first);
		peer->expected_msg_id++;
	}
}

/*
 * When its application removes an address, libfabric's efa provider forgets that peer, and counts both ways from 0 if
 * it is inserted again. With such a peer we take it that both applications do so, as that provider must.
 */
static void count_afresh(struct peer *peer)
{
	if (!peer->has_greeted || peer->features & IS_SRD)
		return;
	peer->next_msg_id = 0;
	peer->order_lost = 0;
	peer->may_have_forgotten_us = true;
	failure_forget(peer);
}

void order_address_removed(struct peer *peer)
{
	count_afresh(peer);
	peer->counts_afresh = true;
}

/* The card never repeats a packet, so an old msg_id from a peer that introduces itself means that it has forgotten us.
 */
static bool has_restarted(const struct peer *peer, const struct header *header)
{
	return header->raw_address && !peer->lost_an_early_message && header->msg_id <= INT32_MAX;
}

static RARE void follow_restart(struct peer *peer)
{
	if (!peer->counts_afresh)
		count_afresh(peer);
	peer->counts_afresh = peer->omits_address = false;
	peer->expected_msg_id = 0;
	order_forget(peer);
	handshake_send(peer);
}

/* Late packets of it will look old, and if it is from before the handshake, they will look like a restart. */
void order_lose_message(struct peer *peer)
{
	peer->lost_an_early_message |= !peer->omits_address;
}

void order_arrived(struct peer *peer, const struct header *header)
{
	peer->omits_address |= !header->raw_address;
	if ((int32_t)(header->msg_id - peer->expected_msg_id) < 0) {
		if (map_get(&peer->unfinished, header->msg_id) && header->size) {
			packet_handle(peer, header);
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
		keep(peer, header->msg_id, header->packet, header->packet_size);
		return;
	}
	/* A malformed one has had its turn too; nothing would come in its place. */
	if (!packet_handle(peer, header))
		order_lose_message(peer);
	peer->expected_msg_id++;
	if (unlikely(peer->early.count))
		handle_those_now_due(peer);
}

void order_skip(struct peer *peer, uint32_t msg_id)
{
	struct transfer *transfer = transfer_hold(map_get(&peer->unfinished, msg_id));

	order_lose_message(peer);
	if (transfer) {
		transfer_abandon(transfer, FI_SRD_ERR_PEER_GAVE_UP);
		transfer_put(transfer);
	} else if ((int32_t)(msg_id - peer->expected_msg_id) >= 0) {
		keep(peer, msg_id, "", 0);
		handle_those_now_due(peer);
	}
}

void order_forget(struct peer *peer)
{
	map_clear(&peer->early, free_packets);
	map_clear(&peer->unfinished, NULL);
}
