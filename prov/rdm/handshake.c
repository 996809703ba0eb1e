/*
 * Each side answers the first packet that it gets from the other with a HANDSHAKE, which lists its features.
 *
 *     any packet, with raw address  -->
 *                                   <--  HANDSHAKE
 *     HANDSHAKE                     -->
 *     requests, with a connid       -->
 *
 * An operation whose protocol depends on the peer's features waits for the HANDSHAKE, and triggers it if no other
 * packet has.
 *
 * libfabric's development branch has had two layouts of PEER_ERROR under one feature bit, and no release has either.
 * So we use PEER_ERROR only with srd, and know srd by its own bit. An earlier srd sends PEER_ERROR only to peers that
 * set libfabric's bit. Once its HANDSHAKE has shown what it is, it gets a HANDSHAKE with that bit.
 */
#include "rdm/protocols.h"

/* RDMA read does not work between cards of this version and later ones. */
#define FIRST_DEVICE_VERSION 0xefa0

// clang-format off
#define TO(posted, sent, received, control_failed, handshake_failed, reset) \
	{ SRD_HANDSHAKE_##posted, SRD_HANDSHAKE_##sent, SRD_HANDSHAKE_##received, SRD_HANDSHAKE_##control_failed, \
	  SRD_HANDSHAKE_##handshake_failed, SRD_HANDSHAKE_##reset }

/* The next state, by state and by enum srd_handshake_event. */
static const uint8_t transitions[][SRD_HANDSHAKE_EVENTS] = {
	/*                                WR posted     ours sent     received  control fails  ours fails  peer reset */
	[SRD_HANDSHAKE_NONE]         = TO(AWAITED,      SENT,         OWED,     NONE,          NONE,       NONE),
	[SRD_HANDSHAKE_AWAITED]      = TO(AWAITED,      SENT_AWAITED, OWED,     NONE,          NONE,       AWAITED),
	[SRD_HANDSHAKE_SENT]         = TO(SENT_AWAITED, SENT,         DONE,     SENT,          NONE,       SENT),
	[SRD_HANDSHAKE_SENT_AWAITED] = TO(SENT_AWAITED, SENT_AWAITED, DONE,     SENT,          NONE,       SENT_AWAITED),
	[SRD_HANDSHAKE_OWED]         = TO(OWED,         DONE,         OWED,     OWED,          OWED,       STALE_OWED),
	[SRD_HANDSHAKE_DONE]         = TO(DONE,         DONE,         DONE,     DONE,          OWED,       STALE),
	[SRD_HANDSHAKE_STALE]        = TO(STALE,        STALE,        DONE,     STALE,         STALE_OWED, STALE),
	[SRD_HANDSHAKE_STALE_OWED]   = TO(STALE_OWED,   STALE,        OWED,     STALE_OWED,    STALE_OWED, STALE_OWED),
};
// clang-format on

void srd_handshake_advance(struct srd_peer *peer, enum srd_handshake_event event)
{
	peer->handshake = transitions[peer->handshake][event];
}

/* Whether the event has yet to happen, in which case it would change the state. The first test is only for speed. */
static bool is_pending(const struct srd_peer *peer, enum srd_handshake_event event)
{
	return peer->handshake != SRD_HANDSHAKE_DONE && transitions[peer->handshake][event] != peer->handshake;
}

void srd_header_set_source(const struct srd_peer *peer, struct srd_header *header)
{
	const struct srd_address *own = &peer->rdm->ep.address;
	const bool knows_us = peer->handshake == SRD_HANDSHAKE_DONE || peer->handshake == SRD_HANDSHAKE_OWED;
	const bool needs_address = !knows_us || peer->features & SRD_FEATURE_CONSTANT_HEADER;

	header->connid = own->qkey;
	if (srd_pkt_is_req(header->type) && needs_address) {
		header->flags |= SRD_HAS_RAW_ADDRESS;
		header->raw_address = own;
	} else if (!srd_pkt_is_req(header->type) || peer->features & SRD_FEATURE_CONNID) {
		header->flags |= SRD_HAS_CONNID;
	}
}

uint64_t srd_rdm_features(const struct srd_rdm_ep *rdm)
{
	const struct srd_ep_options *options = &rdm->ep.options;

	return SRD_FEATURE_SRD | SRD_FEATURE_DELIVERY_COMPLETE | SRD_FEATURE_CONNID | SRD_FEATURE_RUNT |
	       SRD_FEATURE_READ_NACK | (options->uses_rdma ? SRD_FEATURE_RDMA_READ : 0) |
	       (options->uses_rdma && rdm->ep.domain->nic.card->has_rdma_write ? SRD_FEATURE_RDMA_WRITE : 0) |
	       (options->unsolicited_write_recv ? SRD_FEATURE_UNSOLICITED_WRITE_RECV : 0) |
	       (rdm->zero_copy_qp ? SRD_FEATURE_USER_RECV_QP : 0);
}

static uint32_t own_device_version(const struct srd_rdm_ep *rdm)
{
	return rdm->ep.domain->nic.card->dev_attr.vendor_part_id;
}

static bool is_earlier_srd(const struct srd_peer *peer)
{
	return peer->features & SRD_FEATURE_SRD && peer->features & SRD_FEATURE_PEER_ERROR;
}

static bool lacks_p2p(const struct srd_ep *ep)
{
	return ep->caps & FI_HMEM &&
	       (ep->options.p2p == FI_HMEM_P2P_DISABLED || !srd_mr_table_has_p2p(&ep->domain->mr_table));
}

COLD void srd_handshake_send(struct srd_peer *peer)
{
	const struct srd_ep *ep = &peer->rdm->ep;
	const struct srd_qp *zero_copy_qp = peer->rdm->zero_copy_qp;

	srd_handshake_advance(peer, SRD_ON_HANDSHAKE_SENT);
	srd_control_post(
		peer, NULL,
		&(struct srd_header){
			.type = HANDSHAKE,
			.flags = SRD_HAS_DEVICE_VERSION | SRD_HAS_P2P | (zero_copy_qp ? SRD_HAS_USER_RECV_QP : 0),
			.user_recv_qp = zero_copy_qp ? (uint64_t)ep->address.qkey << 32 | zero_copy_qp->qpn : 0,
			.feature_words_plus_3 = 4,
			.features = peer->rdm->features | (is_earlier_srd(peer) ? SRD_FEATURE_PEER_ERROR : 0),
			.lacks_p2p = lacks_p2p(ep),
			.device_version = own_device_version(peer->rdm) });
}

/* A peer keeps the last HANDSHAKE that it gets, and one without the bit may have been overtaken by one with it. */
COLD void srd_handshake_delivered(struct srd_peer *peer, const void *pkt, size_t size)
{
	struct srd_header header;

	if (is_earlier_srd(peer) && srd_header_read(&header, pkt, size) && !(header.features & SRD_FEATURE_PEER_ERROR))
		srd_handshake_send(peer);
}

void srd_handshake_answer(struct srd_peer *peer, const struct srd_header *header)
{
	const bool asks = header->type == EAGER_RTW && !header->target_count && header->raw_address;

	/* The answer to a HANDSHAKE depends on its features, so its handler sends that. */
	if (unlikely(is_pending(peer, SRD_ON_HANDSHAKE_SENT) || asks) && header->type != HANDSHAKE)
		srd_handshake_send(peer);
}

bool srd_handshake_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	const bool was_known_as_earlier_srd = is_earlier_srd(peer);

	peer->features =
		header->features & (header->flags & SRD_HAS_USER_RECV_QP ? ~0ULL : ~(uint64_t)SRD_FEATURE_USER_RECV_QP);
	peer->zero_copy_qpn = (uint32_t)header->user_recv_qp;
	peer->zero_copy_qkey = header->user_recv_qp >> 32;
	peer->device_version = header->device_version;
	/* srd's keys tell for each MR whether the card can reach it. */
	peer->lacks_p2p = header->lacks_p2p && !(peer->features & SRD_FEATURE_SRD);
	peer->av_entry.ah_entry->has_answered = true;
	srd_handshake_advance(peer, SRD_ON_HANDSHAKE_RECEIVED);
	if (is_pending(peer, SRD_ON_HANDSHAKE_SENT) || (is_earlier_srd(peer) && !was_known_as_earlier_srd))
		srd_handshake_send(peer);
	return true;
}

COLD void srd_handshake_trigger(struct srd_peer *peer)
{
	srd_handshake_advance(peer, SRD_ON_WR_POSTED);
	srd_control_post(peer, NULL, &(struct srd_header){ .type = EAGER_RTW });
}

bool srd_handshake_require(struct srd_peer *peer)
{
	if (srd_handshake_received(peer))
		return true;
	if (is_pending(peer, SRD_ON_WR_POSTED))
		srd_handshake_trigger(peer);
	/* Even among homogeneous peers, only the HANDSHAKE gives the number of a zero-copy QP. */
	if (!peer->rdm->ep.options.homogeneous_peers || peer->rdm->zero_copy_qp)
		return false;
	peer->features = peer->rdm->features & ~SRD_FEATURE_SRD;
	peer->device_version = own_device_version(peer->rdm);
	return true;
}

bool srd_peer_supports(const struct srd_peer *peer, enum srd_feature feature)
{
	const bool both_or_neither_first = (peer->device_version == FIRST_DEVICE_VERSION) ==
					   (own_device_version(peer->rdm) == FIRST_DEVICE_VERSION);

	return peer->features & peer->rdm->features & feature &&
	       (feature != SRD_FEATURE_RDMA_READ || both_or_neither_first);
}
