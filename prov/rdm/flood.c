/*
 * Back-pressure on a flood of unexpected messages. The protocol has no credits for them, so past the limit we stop
 * reposting receive buffers:
 *
 *     a packet                                  -->
 *                                               <--  RNR, from the card
 *     the same again, after a back-off          -->
 *
 * The sender's backlog then fills, and its application gets -FI_EAGAIN. RNR stops every kind of packet, so the limit is
 * lifted while an operation that has started waits for a packet: the application may post no receive until that
 * operation ends.
 */
#include "rdm/operation.h"

static bool owes_a_packet(const struct srd_peer *peer)
{
	for (const struct list *link = peer->op_list.prev; link != &peer->op_list; link = link->prev) {
		const struct srd_rdm_op *op = container_of(link, struct srd_rdm_op, in_peer);

		if (op->unmatched)
			break;
		if (op->awaits || (op->step && !srd_handshake_received(peer) && !srd_backlog_is_backing_off(peer)))
			return true;
	}
	return false;
}

static COLD bool any_owes_a_packet(const struct srd_rdm_ep *rdm)
{
	list_for_each(const struct srd_peer, peer, &rdm->peers, link)
		if (owes_a_packet(peer))
			return true;
	return false;
}

bool srd_flood_admits_packets(const struct srd_rdm_ep *rdm)
{
	return !srd_srx_is_full(&rdm->srx) || any_owes_a_packet(rdm);
}
