/*
 * Closing an endpoint cancels its operations. But it still owes its peers what the application could not wait for:
 * injects, the final acks of receives that have completed, and the PEER_ERROR packets without which a peer would hold
 * back messages whose sends have completed. core/closing.c makes progress until those are out.
 */
#include "rdm/operation.h"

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

void srd_rdm_begin_to_linger(struct srd_rdm_ep *rdm)
{
	srd_rdm_wr_list_short_sends(rdm);
	list_for_each(struct srd_peer, peer, &rdm->peers, link) {
		cancel_all_but_injects(srd_peer_hold(peer));
		srd_timer_stop(&peer->back_off_timer);
		peer->back_off_ns = 0;
		srd_peer_error_post_pending(peer);
		srd_peer_put(peer);
	}
}

static void add_debt(struct srd_debt *debt, const struct srd_peer *peer)
{
	const bool error_awaits_handshake =
		!list_empty(&peer->pending_errors) && !srd_handshake_received(peer) && peer->was_active;
	bool has_injects = false;

	list_for_each(const struct srd_rdm_op, op, &peer->op_list, in_peer) {
		has_injects |= srd_is_inject(op->base.flags) && !op->prov_errno;
		debt->holds_buffers |= op->lends_buffer;
	}
	debt->count += peer->posted_count + srd_peer_waiting_count(peer) + error_awaits_handshake +
		       srd_peer_error_count_queued(peer);
	debt->deserves_patience |= has_injects || srd_backlog_is_backing_off(peer);
	debt->has_injects |= has_injects;
}

/* While the QP lingers for one peer's injects, the card cannot tell the others that the endpoint is gone. */
static void refuse_once_nothing_is_owed(struct srd_peer *peer)
{
	if (!peer->awaits_refusal || peer->posted_count || srd_peer_waiting_count(peer) ||
	    !srd_handshake_received(peer))
		return;
	peer->awaits_refusal = false;
	srd_peer_error_refuse_all(peer);
}

struct srd_debt srd_rdm_review_debt(struct srd_ep *ep)
{
	struct srd_debt debt = { 0 };

	list_for_each(struct srd_peer, peer, &srd_to_rdm_ep(ep)->peers, link) {
		srd_peer_hold(peer);
		if (srd_backlog_is_backing_off(peer))
			cancel_all_but_injects(peer);
		if (ep->outlives_close)
			refuse_once_nothing_is_owed(peer);
		add_debt(&debt, peer);
		srd_peer_put(peer);
	}
	return debt;
}
