/*
 * Each side answers the first packet that it gets from the other with a HANDSHAKE, which says what it can do.
 *
 *     any packet, with raw address  -->
 *                                   <--  HANDSHAKE
 *     HANDSHAKE                     -->
 *     requests, with a connid       -->
 *
 * An operation whose protocol depends on the peer waits for this, and asks for it if nothing else has.
 */
#include "rdm/rdm.h"

/* RDMA read does not work between cards of this version and later ones. */
#define FIRST_DEVICE_VERSION 0xefa0

uint64_t own_features(const struct rdm *rdm)
{
	const struct options *options = &rdm->endpoint.options;

	return IS_SRD | DELIVERY_COMPLETE | WANTS_CONNID | RUNTS | NACKS | HEARS_OF_ERRORS |
	       (options->uses_rdma ? READS : 0) |
	       (options->uses_rdma && rdm->endpoint.domain->nic.card->writes ? WRITES : 0) |
	       (options->writes_without_receive ? WRITES_WITHOUT_RECEIVE : 0) |
	       (rdm->endpoint.second_queue ? WANTS_BARE_PAYLOADS : 0);
}

static uint32_t own_device_version(const struct rdm *rdm)
{
	return rdm->endpoint.domain->nic.card->verbs.vendor_part_id;
}

RARE void handshake_send(struct peer *peer)
{
	const struct endpoint *endpoint = &peer->rdm->endpoint;
	const struct queue *bare = endpoint->second_queue;

	peer->was_greeted = true;
	tell(peer, NULL,
	     &(struct header){ .type = HANDSHAKE,
			       .flags = HAS_DEVICE_VERSION | (bare ? HAS_USER_QUEUE : 0),
			       .user_queue = bare ? (uint64_t)endpoint->address.qkey << 32 | bare->number : 0,
			       .feature_words_plus_3 = 4,
			       .features = peer->rdm->features,
			       .device_version = own_device_version(peer->rdm) });
}

void handshake_answer(struct peer *peer, const struct header *header)
{
	const bool asks = header->type == EAGER_RTW && !header->target_count && header->raw_address;

	if (unlikely(!peer->was_greeted || asks))
		handshake_send(peer);
}

bool handshake_arrived(struct peer *peer, const struct header *header)
{
	peer->features = header->features & (header->flags & HAS_USER_QUEUE ? ~0ULL : ~(uint64_t)WANTS_BARE_PAYLOADS);
	peer->bare_qpn = (uint32_t)header->user_queue;
	peer->bare_qkey = header->user_queue >> 32;
	peer->device_version = header->device_version;
	peer->has_greeted = true;
	peer->may_have_forgotten_us = false;
	return true;
}

RARE void peer_poke(struct peer *peer)
{
	peer->was_contacted = true;
	tell(peer, NULL, &(struct header){ .type = EAGER_RTW });
}

bool peer_is_known(struct peer *peer)
{
	if (peer->has_greeted)
		return true;
	if (!peer->was_contacted)
		peer_poke(peer);
	/* Only the peer can name its second queue. */
	if (!peer->rdm->endpoint.options.peers_are_alike || peer->rdm->endpoint.second_queue)
		return false;
	peer->features = peer->rdm->features & ~IS_SRD;
	peer->device_version = own_device_version(peer->rdm);
	return true;
}

bool peer_shares(const struct peer *peer, enum feature feature)
{
	const bool both_or_neither_first = (peer->device_version == FIRST_DEVICE_VERSION) ==
					   (own_device_version(peer->rdm) == FIRST_DEVICE_VERSION);

	return peer->features & peer->rdm->features & feature && (feature != READS || both_or_neither_first);
}
