/* The rdm path as core/ sees it. */
#include "rdm/local.h"
#include "rdm/protocols.h"
#include "srx/imported.h"

#define PATH (&srd_rdm_path)
#include "core/msg_calls.h"
#include "core/tagged_calls.h"

#define COMPLETIONS_PER_POLL 64
/* shm has no descriptor, so a sleeper polls it: seldom, while only a process that we do not know could be sending. */
#define SHM_POLL_NS (5 * NS_PER_MS)
#define UNUSED_SHM_POLL_NS (250 * NS_PER_MS)
#define FIRST_SEND_BUFFERS 64
/* Enough for the largest CQ. A peer that goes on sending must not keep fi_av_remove() for ever. */
#define MAX_POLLS_BEFORE_REMOVAL 4096

static HOT NOINLINE void ring_doorbell(struct srd_rdm_ep *rdm)
{
	srd_rdm_ring_doorbell(rdm);
}

/* A packet for the local transport leaves nothing staged, and so saves the call. */
static void flush(struct srd_ep *ep)
{
	if (srd_to_rdm_ep(ep)->first_staged)
		ring_doorbell(srd_to_rdm_ep(ep));
}

static bool has_shm_peers(const struct srd_rdm_ep *rdm)
{
	return rdm->shm && rdm->shm->local_peer_count;
}

static NOINLINE void progress_shm(struct srd_rdm_ep *rdm)
{
	if (srd_shm_should_poll(rdm->shm))
		srd_shm_progress(rdm->shm);
	if (has_shm_peers(rdm))
		srd_failure_watch_peers(rdm);
}

static HOT NOINLINE bool progress(struct srd_ep *ep)
{
	struct srd_wc wcs[COMPLETIONS_PER_POLL];
	struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);
	const size_t count = SRD_QP_CALL(ep->qp, poll, wcs, ARRAY_SIZE(wcs));
	bool has_news = count, card_has_news;

	/* Poll shm first: a local upstream peer may switch to the card, and its earlier messages must match first. */
	if (unlikely(rdm->shm))
		progress_shm(rdm);
	for (const struct srd_wc *wc = wcs; wc < wcs + count; wc++) {
		if (wc->opcode == SRD_OPCODE_SEND)
			srd_rdm_wr_complete(wc->wr, wc->status);
		else
			srd_pkt_arrived(rdm, wc);
	}
	if (rdm->local_qp)
		has_news |= srd_local_poll(rdm->local_qp);
	if (unlikely(rdm->srx.imported))
		srd_imported_srx_forward(&rdm->srx);
	if (rdm->receives_used >= rdm->refill_threshold && srd_flood_admits_packets(rdm))
		srd_rdm_refill_rq(rdm);
	/* With nothing under way no timer is urgent, so a call that has work to report saves reading the clock. */
	if (!has_news || rdm->op_count || !list_empty(&rdm->busy_peers))
		srd_timer_queue_progress(&ep->timers);
	if (!list_empty(&rdm->busy_peers))
		srd_backlog_progress(rdm);
	if (ep->domain->mr_table.cache.count)
		srd_mr_cache_refresh(&ep->domain->mr_table.cache);
	flush(ep);
	card_has_news = (rdm->zero_copy_qp && srd_zero_copy_progress(rdm)) || count;
	srd_watchdog_note_poll(&ep->watchdog, card_has_news);
	return card_has_news || has_news;
}

static uint64_t longest_sleep_ns(const struct srd_ep *ep)
{
	const struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);

	if (!rdm->shm)
		return rdm->may_open_shm ? UNUSED_SHM_POLL_NS : NEVER;
	return has_shm_peers(rdm) || rdm->shm->has_unknown_peer ? SHM_POLL_NS : UNUSED_SHM_POLL_NS;
}

/* transmit() and receive() are inlined into each form of the calls, so what they seldom need stays out of line. */
static NOINLINE int transmit_by_shm(struct srd_shm *shm, const struct srd_request *request)
{
	return srd_shm_transmit(shm, request);
}

static HOT NOINLINE int start_rma_or_atomic(struct srd_peer *peer, const struct srd_request *request)
{
	if (request->flags & FI_ATOMIC)
		return srd_atomic_start(peer, request);
	return request->flags & FI_READ ? srd_rma_read_start(peer, request) : srd_rma_write_start(peer, request);
}

static NOINLINE void post_pending_errors(struct srd_peer *peer)
{
	srd_peer_error_post_pending(peer);
}

static HOT NOINLINE bool has_room_in_ring(struct srd_peer *peer, size_t length)
{
	return srd_peer_reserve(peer, length, &(char *){ NULL });
}

static HOT int transmit(struct srd_ep *ep, const struct srd_request *request, const struct srd_av_entry *to)
{
	struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);
	struct srd_peer *peer;

	if (unlikely(ep->watchdog.state != SRD_CARD_WORKS))
		return -FI_ENODEV;
	if (rdm->shm && srd_shm_takes(rdm->shm, request))
		return transmit_by_shm(rdm->shm, SRD_COPY_OF(request));
	peer = srd_peer_get_or_create(rdm, to, request->peer);
	if (!peer)
		return -FI_ENOMEM;
	if (!srd_peer_may_post(peer) || srd_peer_waiting_count(peer) >= ep->tx.size)
		return -FI_EAGAIN;
	/* An inject has no completion to wait for before closing, so it must not wait for a ring in the backlog. */
	if (peer->is_local && request->flags & FI_INJECT && !has_room_in_ring(peer, request->length))
		return -FI_EAGAIN;
	if (unlikely(!list_empty(&peer->pending_errors)))
		post_pending_errors(peer);
	return request->flags & FI_SEND ? srd_message_send(peer, request) :
					  start_rma_or_atomic(peer, SRD_COPY_OF(request));
}

static HOT NOINLINE int receive_in_any_case(struct srd_ep *ep, const struct srd_request *request)
{
	struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);
	int error;

	if (rdm->srx.imported)
		return -FI_EOPNOTSUPP;
	if (rdm->zero_copy_qp && !srd_ep_has_lost_card(ep))
		return srd_zero_copy_receive(rdm, request);
	/* A program may do nothing but peek, so a peek must make progress. */
	if (request->flags & FI_PEEK)
		progress(ep);
	error = srd_srx_post_recv(&rdm->srx, request);
	/* Messages that came in time can still be received, but no more will come. */
	if (srd_ep_has_lost_card(ep))
		srd_srx_fail_receives(&rdm->srx, UINT64_MAX, FI_SRD_ERR_CARD_LOST);
	srd_rdm_ring_doorbell(rdm);
	return error;
}

static HOT int receive(struct srd_ep *ep, const struct srd_request *request)
{
	struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);

	if (unlikely(rdm->srx.imported || rdm->zero_copy_qp || rdm->srx.unexpected_count || rdm->first_staged ||
		     request->flags & (FI_PEEK | FI_CLAIM | FI_DISCARD) || srd_ep_has_lost_card(ep)))
		return receive_in_any_case(ep, SRD_COPY_OF(request));
	return srd_srx_post_recv(&rdm->srx, request);
}

static int cancel(struct srd_ep *ep, void *context)
{
	if (srd_to_rdm_ep(ep)->zero_copy_qp) /* its receives are posted to the card */
		return -FI_EOPNOTSUPP;
	if (context)
		srd_srx_cancel(&srd_to_rdm_ep(ep)->srx, context);
	return 0;
}

static struct srd_qp *qp_at(const struct srd_ep *ep, size_t index)
{
	const struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);

	return index == 0 ? ep->qp : index == 1 ? rdm->zero_copy_qp ?: rdm->local_qp : NULL;
}

static int bind_srx(struct srd_ep *ep, struct fid *srx)
{
	return srd_imported_srx_bind(srx, ep, &srd_to_rdm_ep(ep)->srx);
}

static void unbind_srx(struct srd_ep *ep)
{
	srd_imported_srx_unbind(&srd_to_rdm_ep(ep)->srx);
}

static void address_inserted(struct srd_ep *ep, const struct srd_av_entry *av_entry, fi_addr_t index)
{
	struct srd_peer *peer = srd_peer_find(srd_to_rdm_ep(ep), av_entry);

	if (peer)
		peer->address = index;
	srd_rdm_local_address_inserted(srd_to_rdm_ep(ep), av_entry, index);
}

static bool awaits_data_from(const struct srd_peer *peer)
{
	list_for_each(const struct srd_rdm_op, op, &peer->op_list, in_peer)
		if (op->base.flags & (FI_RECV | FI_REMOTE_WRITE) &&
		    op->awaits & (SRD_AWAITS_DATA | SRD_AWAITS_SEGMENTS))
			return true;
	return false;
}

/*
 * A peer's send or write succeeds once its last packet is in our CQ. To cancel our side of it then would lose the data,
 * and for a write nobody would be told.
 */
static void take_delivered_data(struct srd_ep *ep, const struct srd_av_entry *av_entry)
{
	for (size_t polls = 0; polls < MAX_POLLS_BEFORE_REMOVAL; polls++) {
		const struct srd_peer *peer = srd_peer_find(srd_to_rdm_ep(ep), av_entry);

		if (!peer || !awaits_data_from(peer) || !progress(ep))
			return;
	}
}

static void address_removed(struct srd_ep *ep, const struct srd_av_entry *av_entry, fi_addr_t index)
{
	struct srd_peer *peer;

	take_delivered_data(ep, av_entry);
	peer = srd_peer_find(srd_to_rdm_ep(ep), av_entry);
	srd_srx_cancel_from(&srd_to_rdm_ep(ep)->srx, index);
	if (srd_to_rdm_ep(ep)->shm)
		srd_shm_address_removed(srd_to_rdm_ep(ep)->shm, index);
	if (peer)
		srd_peer_remove(peer, FI_SRD_ERR_ADDRESS_REMOVED);
	srd_rdm_ring_doorbell(srd_to_rdm_ep(ep));
}

static void add_stats(const struct srd_ep *ep, struct srd_stats *stats)
{
	const struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);

	srd_stats_add(stats, "operations", rdm->op_count + rdm->zero_copy_rq.count);
	srd_stats_add(stats, "send_buffers", rdm->tx_pkts.count);
	srd_stats_add(stats, "unexpected_messages", rdm->srx.unexpected_count);
	srd_stats_add(stats, "unexpected_bytes", rdm->srx.held_bytes);
	srd_stats_add(stats, "unexpected_overflows", rdm->srx.overflows);
	srd_stats_add(stats, "local.sent", rdm->local_counts.sent);
	srd_stats_add(stats, "local.received", rdm->local_counts.received);
	srd_stats_add(stats, "local.copies", rdm->local_counts.copies);
	srd_stats_add(stats, "shm.sent", rdm->shm ? rdm->shm->sent : 0);
	srd_stats_add(stats, "shm.received", rdm->shm ? rdm->shm->received : 0);
	srd_stats_add(stats, "shm.bounced", rdm->shm ? rdm->shm->bounced : 0);
#define AS_COUNT(name) srd_stats_add(stats, #name, rdm->counts.name);
	SRD_RDM_STATS(AS_COUNT)
#define AS_PACKET_COUNTS(name, ...) \
	srd_stats_add(stats, "sent." #name, rdm->counts.sent[name]); \
	srd_stats_add(stats, "received." #name, rdm->counts.received[name]);
	SRD_PACKETS(AS_PACKET_COUNTS)
}

static int enable(struct srd_ep *ep)
{
	struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);
	const struct srd_card *card = ep->domain->nic.card;
	const size_t receives = MIN(srd_tunables.rx_size ?: card->default_recv_wr,
				    MIN(card->max_recv_wr, (size_t)card->dev_attr.max_cqe / 2));
	int error;

	rdm->mtu = card->mtu;
	rdm->max_inline = card->max_inline;
	rdm->short_send_limit = srd_short_send_limit(card->mtu);
	rdm->tx_pkts.mr_table = rdm->rx_pkts.mr_table = &ep->domain->mr_table;
	error = srd_pkt_pool_grow(&rdm->tx_pkts, FIRST_SEND_BUFFERS) ?: srd_pkt_pool_grow(&rdm->rx_pkts, receives);
	if (error)
		srd_warn(FI_LOG_EP_CTRL, "cannot register packet buffers: %s", strerror(-error));
	else
		error = srd_ep_create_qp(ep,
					 (struct srd_qp_init_attr){ .max_send_wr = ep->tx.size,
								    .max_recv_wr = receives,
								    .max_recv_sge = 1 },
					 &ep->qp);
	if (!error && (error = srd_zero_copy_enable(rdm)))
		ep->qp->ops->destroy_qp(ep->qp);
	if (error) {
		ep->qp = NULL;
		srd_pkt_pool_destroy(&rdm->rx_pkts);
		srd_pkt_pool_destroy(&rdm->tx_pkts);
		return error;
	}

	rdm->features = srd_rdm_features(rdm);
	rdm->op_pool.object_size = sizeof(struct srd_rdm_op);
	rdm->refill_threshold = MAX(MIN(srd_tunables.internal_rx_refill_threshold, receives / 4), 1);
	list_init(&rdm->peers);
	list_init(&rdm->busy_peers);
	list_init(&rdm->dormant_peers);
	srd_rdm_wr_init(rdm);
	srd_srx_init(&rdm->srx, ep);
	srd_flood_init(rdm, receives);
	srd_rdm_refill_rq(rdm);
	srd_rdm_local_enable(rdm);
	return 0;
}

static void shut_down(struct srd_ep *ep)
{
	struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);

	srd_zero_copy_disable(rdm);
	srd_srx_drop_messages(&rdm->srx);
	if (rdm->srx.imported)
		srd_imported_srx_drop_messages(&rdm->srx);
	if (rdm->shm)
		srd_shm_close(rdm->shm);
	rdm->shm = NULL;
	rdm->may_open_shm = false;
	srd_rdm_begin_to_linger(rdm);
}

static void disable(struct srd_ep *ep)
{
	struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);

	list_for_each(struct srd_peer, peer, &rdm->peers, link)
		srd_peer_remove(peer, FI_SRD_ERR_CANCELED);

	ep->qp->ops->destroy_qp(ep->qp);
	ep->qp = NULL;
	srd_rdm_wr_flush_all(rdm);
	srd_srx_destroy(&rdm->srx);
	srd_peers_destroy(rdm);
	srd_rdm_local_disable(rdm);
	srd_pool_destroy(&rdm->wr_pool);
	srd_pool_destroy(&rdm->op_pool);
	srd_pkt_pool_destroy(&rdm->rx_pkts);
	srd_pkt_pool_destroy(&rdm->tx_pkts);
}

const struct srd_path_ops srd_rdm_path = {
	.describe = srd_rdm_describe,
	.domain_size = sizeof(struct srd_rdm_domain),
	.domain_init = srd_rdm_domain_init,
	.domain_destroy = srd_rdm_domain_destroy,
	.mr_registered = srd_rdm_mr_registered,
	.mr_closed = srd_one_copy_mr_closed,
	.srx_open = srd_imported_srx_open,
	.ep_size = sizeof(struct srd_rdm_ep),
	.msg_calls = &msg_calls,
	.tagged_calls = &tagged_calls,
	.enable = enable,
	.bind_srx = bind_srx,
	.unbind_srx = unbind_srx,
	.shut_down = shut_down,
	.review_debt = srd_rdm_review_debt,
	.disable = disable,
	.qp_at = qp_at,
	.progress = progress,
	.transmit = transmit,
	.receive = receive,
	.flush = flush,
	.card_lost = srd_failure_card_lost,
	.add_stats = add_stats,
	.longest_sleep_ns = longest_sleep_ns,
	.cancel = cancel,
	.address_inserted = address_inserted,
	.address_removed = address_removed,
};
