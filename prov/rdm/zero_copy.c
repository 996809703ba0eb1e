/*
 * Zero-copy receive. An endpoint that needs nothing from a header posts the application's buffers straight to a second
 * QP, and names that QP in its handshake. Messages then go there without a header, with any CQ data as the immediate:
 *
 *                                            <--  HANDSHAKE, with the zero-copy QP
 *     the payload alone, to that QP          -->
 *
 * The first QP goes on serving handshakes and RMA from the provider's own buffers. Each QP stages its own receives, so
 * a refill of the first can neither flush nor misdirect what FI_MORE has staged for the second.
 */
#include "direct/direct.h"
#include "rdm/protocols.h"

#define COMPLETIONS_PER_POLL 32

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
	    may_use_shm || ep->caps & (FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV) || !ep->has_mr_local)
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
	if (!error)
		srd_direct_rq_init(&rdm->zero_copy_rq, ep, rdm->zero_copy_qp, empty_sge);
	return error;
}

void srd_zero_copy_disable(struct srd_rdm_ep *rdm)
{
	struct srd_qp *qp = rdm->zero_copy_qp;

	if (!qp)
		return;
	qp->ops->destroy_qp(qp);
	rdm->zero_copy_qp = NULL;
	srd_direct_rq_destroy(&rdm->zero_copy_rq);
}

HOT NOINLINE bool srd_zero_copy_progress(struct srd_rdm_ep *rdm)
{
	struct srd_wc wcs[COMPLETIONS_PER_POLL];
	struct srd_qp *qp = rdm->zero_copy_qp;
	const size_t count = qp->ops->poll(qp, wcs, ARRAY_SIZE(wcs));

	for (size_t i = 0; i < count; i++)
		srd_direct_rq_complete(&rdm->zero_copy_rq, &wcs[i], NULL);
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
