/*
 * Closing an endpoint cancels its operations. But it still owes its peers what the application could not wait for:
 * injects, the final acks of receives that have completed, and the PEER_ERROR packets without which a peer would hold
 * back messages whose sends have completed. So it goes on making progress until those are out, or stop going out.
 */
#include "rdm/operation.h"

/* For work requests that the card has. A peer that answers RNR is alive and busy, and gets srd_ep_linger_ns(). */
#define SHORT_LINGER_NS (500 * NS_PER_MS)

struct debt {
	size_t count; /* of work requests and jobs */
	bool deserves_patience;
};

/* Operations that are wholly with the card may end as they would have, unless the peer refuses them. */
static void cancel_all_but_injects(struct srd_peer *peer)
{
	struct srd_rdm_op *op;
	struct list all;

	list_move(&all, &peer->op_list);
	while ((op = list_pop(&all, struct srd_rdm_op, in_peer))) {
		list_append(&peer->op_list, &srd_rdm_op_hold(op)->in_peer);
		if (!srd_is_inject(op->base.flags) || op->awaits)
			(srd_backlog_is_backing_off(peer) ? srd_rdm_op_fail : srd_rdm_op_abandon)(op,
												  FI_SRD_ERR_CANCELED);
		srd_rdm_op_put(op);
	}
}

static bool has_injects(const struct srd_peer *peer)
{
	list_for_each(const struct srd_rdm_op, op, &peer->op_list, in_peer)
		if (srd_is_inject(op->base.flags) && !op->prov_errno)
			return true;
	return false;
}

static void add_debt(struct debt *debt, const struct srd_peer *peer)
{
	const bool error_awaits_handshake =
		!list_empty(&peer->pending_errors) && !srd_handshake_received(peer) && peer->was_active;

	debt->count += peer->posted_count + srd_peer_waiting_count(peer) + error_awaits_handshake;
	debt->deserves_patience |= srd_backlog_is_backing_off(peer) || has_injects(peer);
}

static struct debt review_peers(struct srd_rdm_ep *rdm, bool is_first)
{
	struct debt debt = { 0 };

	list_for_each(struct srd_peer, peer, &rdm->peers, link) {
		srd_peer_hold(peer);
		if (is_first || srd_backlog_is_backing_off(peer))
			cancel_all_but_injects(peer);
		if (is_first) {
			srd_timer_stop(&peer->back_off_timer);
			peer->back_off_ns = 0;
			srd_failure_post_pending(peer);
		}
		add_debt(&debt, peer);
		srd_peer_put(peer);
	}
	return debt;
}

void srd_rdm_linger(struct srd_rdm_ep *rdm)
{
	uint64_t since_ns = now_ns(), patience_ns = MIN(SHORT_LINGER_NS, srd_ep_linger_ns());
	size_t least = SIZE_MAX;

	for (struct debt debt = review_peers(rdm, true); debt.count; debt = review_peers(rdm, false)) {
		const uint64_t time_ns = now_ns();

		if (debt.deserves_patience)
			patience_ns = srd_ep_linger_ns();
		if (debt.count < least) {
			least = debt.count;
			since_ns = time_ns;
		} else if (time_ns - since_ns >= patience_ns) {
			return;
		}
		if (!rdm->ep.path->progress(&rdm->ep))
			srd_ep_linger_pause(time_ns - since_ns);
	}
}
