/*
 * Zero-copy receive. An endpoint that needs nothing from a header posts the application's buffers straight to a second
 * QP, and names that QP in its handshake. Messages then go there without a header, with any CQ data as the immediate:
 *
 *                                            <--  HANDSHAKE, with the zero-copy QP
 *     the payload alone, to that QP          -->
 *
 * The first QP goes on serving handshakes and RMA from the provider's own buffers. Each QP stages its own receives, so
 * a refill of the first can neither flush nor misdirect what FI_MORE has staged for the second.
 *
 * A sender that has no HANDSHAKE yet, or is upstream's and not a zero-copy receiver itself, sends with a header to the
 * first QP. Its message is unexpected there, and verbs cannot withdraw a receive for it. So the zero-copy QP sends
 * itself an empty packet, and the receive that this consumes is posted to the SRX.
 */
#include "direct/direct.h"
#include "rdm/protocols.h"

#define COMPLETIONS_PER_POLL 32
#define RECLAIM_RETRY_NS NS_PER_MS

bool srd_zero_copy_is_likely(const struct srd_rdm_ep *rdm)
{
	return !(rdm->ep.caps & FI_TAGGED) && rdm->ep.options.max_size[SRD_KIND_MSG] <= rdm->mtu;
}

/* These are upstream 2.1's conditions. It sends headerless messages only if it receives them too. */
static bool is_suited(struct srd_rdm_ep *rdm)
{
	const struct srd_ep *ep = &rdm->ep;
	const bool may_use_shm =
		ep->options.shm_permitted && srd_tunables.enable_shm_transfer && ep->caps & FI_LOCAL_COMM;

	if (!srd_tunables.use_zcpy_rx || rdm->srx.imported || !srd_zero_copy_is_likely(rdm) || ep->keeps_order ||
	    may_use_shm || ep->caps & (FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV) || !ep->has_mr_local ||
	    ep->options.messages_in_order)
		return false;
	return !(ep->caps & FI_HMEM) ||
	       (ep->options.p2p != FI_HMEM_P2P_DISABLED && srd_mr_table_has_p2p(&ep->domain->mr_table));
}

int srd_zero_copy_enable(struct srd_rdm_ep *rdm)
{
	struct srd_ep *ep = &rdm->ep;
	const struct srd_card *card = ep->domain->nic.card;
	struct ibv_sge empty_sge = rdm->tx_pkts.first_free->sge;
	int error;

	if (!is_suited(rdm))
		return 0;
	ep->rx.size = MIN(ep->rx.size, srd_direct_rx_size(card));
	error = srd_ep_create_qp(ep,
				 (struct srd_qp_init_attr){ .max_send_wr = 1,
							    .max_recv_wr = ep->rx.size,
							    .max_recv_sge = card->max_recv_sge },
				 &rdm->zero_copy_qp);
	empty_sge.length = 0;
	if (error)
		return error;
	srd_direct_rq_init(&rdm->zero_copy_rq, ep, rdm->zero_copy_qp, empty_sge);
	rdm->zero_copy_rq.keeps_buffers = true;
	return 0;
}

void srd_zero_copy_disable(struct srd_rdm_ep *rdm)
{
	struct srd_qp *qp = rdm->zero_copy_qp;

	if (!qp)
		return;
	qp->ops->destroy_qp(qp);
	rdm->zero_copy_qp = NULL;
	srd_direct_rq_destroy(&rdm->zero_copy_rq);
	srd_timer_stop(&rdm->reclaim.retry_timer);
	if (rdm->reclaim.own_ah)
		srd_ah_entry_unpin(rdm->reclaim.own_ah);
}

static void retry_reclaim(struct srd_timer *timer);

/* RNR means that messages without a header have taken the receives first. */
static void reclaim_failed(struct srd_rdm_ep *rdm)
{
	rdm->reclaim.is_awaited = false;
	srd_timer_start(&rdm->ep.timers, &rdm->reclaim.retry_timer, RECLAIM_RETRY_NS, retry_reclaim);
}

static COLD void reclaim_receive(struct srd_rdm_ep *rdm)
{
	struct srd_reclaim *reclaim = &rdm->reclaim;
	struct srd_qp *qp = rdm->zero_copy_qp;
	const struct srd_address *own = &rdm->ep.address;

	if (!rdm->zero_copy_rq.count || reclaim->is_posted || reclaim->is_awaited ||
	    srd_timer_is_running(&reclaim->retry_timer))
		return;
	if (!reclaim->own_ah && srd_ah_cache_pin(&rdm->ep.domain->ah_cache, &own->gid, &reclaim->own_ah)) {
		reclaim->own_ah = NULL;
		reclaim_failed(rdm);
		return;
	}
	reclaim->wr = (struct srd_wr){ .ah = &reclaim->own_ah->ah,
				       .qpn = qp->qpn,
				       .qkey = own->qkey,
				       .opcode = SRD_OPCODE_SEND,
				       .num_sge = 1,
				       .is_inline = true,
				       .sg_list = { rdm->zero_copy_rq.empty_sge } };
	if (qp->ops->post_send(qp, &reclaim->wr))
		reclaim_failed(rdm);
	else
		reclaim->is_posted = reclaim->is_awaited = true;
}

static void serve_unexpected(struct srd_rdm_ep *rdm)
{
	if (unlikely(rdm->srx.unexpected_count))
		reclaim_receive(rdm);
}

static void retry_reclaim(struct srd_timer *timer)
{
	serve_unexpected(container_of(timer, struct srd_rdm_ep, reclaim.retry_timer));
}

/* Nothing else is sent from the zero-copy QP. */
static bool is_reclaimed(const struct srd_rdm_ep *rdm, const struct srd_wc *wc)
{
	const struct srd_ah_entry *own_ah = rdm->reclaim.own_ah;
	uint64_t key;

	return unlikely(own_ah) && wc->wr && !wc->status && !wc->length &&
	       srd_wc_qp_key(&rdm->ep.domain->ah_cache, wc, &key) &&
	       key == srd_qp_key(own_ah->id, rdm->zero_copy_qp->qpn);
}

/* A packet that has failed may arrive all the same, and so reclaim a receive too many. */
static int post_reclaimed(struct srd_ep *ep, const struct srd_request *request)
{
	struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);

	rdm->reclaim.is_awaited = false;
	return rdm->srx.unexpected_count ? srd_srx_post_recv(&rdm->srx, request) :
					   srd_direct_rq_post(&rdm->zero_copy_rq, request);
}

int srd_zero_copy_receive(struct srd_rdm_ep *rdm, const struct srd_request *request)
{
	int error;

	if (request->flags & (FI_TAGGED | FI_MULTI_RECV))
		return -FI_EOPNOTSUPP;
	error = srd_direct_rq_post(&rdm->zero_copy_rq, request);
	serve_unexpected(rdm);
	return error;
}

HOT NOINLINE bool srd_zero_copy_progress(struct srd_rdm_ep *rdm)
{
	struct srd_wc wcs[COMPLETIONS_PER_POLL];
	struct srd_qp *qp = rdm->zero_copy_qp;
	const size_t count = qp->ops->poll(qp, wcs, ARRAY_SIZE(wcs));

	for (const struct srd_wc *wc = wcs; wc < wcs + count; wc++) {
		if (unlikely(wc->opcode == SRD_OPCODE_SEND)) {
			rdm->reclaim.is_posted = false;
			if (wc->status)
				reclaim_failed(rdm);
		} else if (is_reclaimed(rdm, wc)) {
			srd_direct_rq_take_back(&rdm->zero_copy_rq, wc, post_reclaimed);
			rdm->ep.path->flush(&rdm->ep);
		} else {
			/* A receive that has failed does not say whose packet it met. */
			rdm->reclaim.is_awaited &= !wc->status;
			srd_direct_rq_complete(&rdm->zero_copy_rq, wc, NULL);
		}
	}
	serve_unexpected(rdm);
	return count;
}

/* The card's acknowledgement means that the data is in the receive's buffer, which satisfies delivery-complete. */
bool srd_zero_copy_send(struct srd_rdm_op *op)
{
	if (op->base.flags & FI_TAGGED || op->base.size > op->peer->rdm->mtu) {
		srd_rdm_op_fail(op, FI_SRD_ERR_NOT_BARE);
		return true;
	}
	return srd_rdm_post_data(op, NULL, op->base.size);
}
