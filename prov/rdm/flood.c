/*
 * Back-pressure on a flood of unexpected messages. The protocol has no credits for them, so past the limit we keep our
 * receive buffers from the card:
 *
 *     a packet                                  -->
 *                                               <--  RNR, from the card
 *     the same again, after a back-off          -->
 *
 * The sender's backlog then fills, and its application gets -FI_EAGAIN. This stops every kind of packet, so it is
 * lifted while an operation that has started waits for one: the application may receive nothing more until that ends.
 */
#include "rdm/rdm.h"

static bool owes_a_packet(const struct peer *peer)
{
	for (const struct list *link = peer->transfers.previous; link != &peer->transfers; link = link->previous) {
		const struct transfer *transfer = container_of(link, struct transfer, in_peer);

		if (transfer->unmatched)
			break;
		if (transfer->awaits || (transfer->step && !peer->has_greeted && !peer->resume_ns))
			return true;
	}
	return false;
}

static RARE bool any_owes_a_packet(const struct rdm *rdm)
{
	list_for_each(const struct peer, peer, &rdm->peers, link)
		if (owes_a_packet(peer))
			return true;
	return false;
}

bool flood_admits_packets(const struct rdm *rdm)
{
	return !matcher_is_full(&rdm->matcher) || any_owes_a_packet(rdm);
}
