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

static void keep(struct peer *peer, uint32_t msg_id, const void *bytes, size_t size)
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

static void handle_those_now_due(struct peer *peer)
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

/* A peer whose application removed our address and inserted it again counts from 0, and has forgotten our handshake. */
static bool has_restarted(const struct peer *peer, const struct header *header)
{
	return header->raw_address && !peer->lost_a_message;
}

void order_arrived(struct peer *peer, const struct header *header)
{
	if (unlikely(peer->sequence_unknown)) {
		peer->sequence_unknown = false;
		peer->expected_msg_id = header->raw_address ? 0 : header->msg_id;
	}
	if ((int32_t)(header->msg_id - peer->expected_msg_id) < 0) {
		if (map_get(&peer->unfinished, header->msg_id) && header->size) {
			packet_handle(peer, header);
			return;
		}
		if (!has_restarted(peer, header) || (int32_t)header->msg_id < 0) {
			peer->rdm->counts.stale_packets++;
			return;
		}
		order_forget(peer);
		peer->expected_msg_id = 0;
		handshake_send(peer);
	}

	if (header->msg_id != peer->expected_msg_id) {
		peer->rdm->counts.early_packets++;
		keep(peer, header->msg_id, header->packet, header->packet_size);
		return;
	}
	/* A malformed one has had its turn too; nothing would come in its place. */
	peer->lost_a_message |= !packet_handle(peer, header);
	peer->expected_msg_id++;
	if (unlikely(peer->early.count))
		handle_those_now_due(peer);
}

void order_skip(struct peer *peer, uint32_t msg_id)
{
	struct transfer *transfer = transfer_hold(map_get(&peer->unfinished, msg_id));

	peer->lost_a_message = true;
	if (transfer) {
		if (transfer->awaits)
			transfer_fail(transfer, FI_SRD_ERR_PEER_GAVE_UP);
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
