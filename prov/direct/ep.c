/*
 * The direct and dgram paths: one operation is one work request of the card, with no header and no state for any peer.
 * A datagram's buffer begins with a prefix, which is not sent, and which the card steps over on arrival.
 */
#include "direct/direct.h"
#include "direct/rq.h"

#define PATH (&srd_direct_path)
#include "core/msg_calls.h"

#define COMPLETIONS_PER_POLL 32
#define FLUSH_TIMEOUT_NS (5000 * NS_PER_MS)

struct direct_send {
	struct srd_wr wr;
	struct srd_av_entry to;
	void *context;
	uint64_t flags;
	size_t length;
};

struct direct_ep {
	struct srd_ep ep;
	struct srd_direct_rq rq;
	struct srd_pool pool;
	size_t send_count;
	struct srd_wr *first_staged, **staged_end;
	char (*bounce)[SRD_MAX_INLINE]; /* registered bounce buffers, by a send's pool index */
	struct srd_mr *bounce_mr;
};

static struct direct_ep *to_direct_ep(const struct srd_ep *ep)
{
	return container_of(ep, struct direct_ep, ep);
}

static struct ibv_sge bounce_sge(const struct direct_ep *direct, size_t index, size_t length)
{
	return (struct ibv_sge){ (uintptr_t)direct->bounce[index], length, direct->bounce_mr->ibv_mr->lkey };
}

static void finish(struct direct_ep *direct, struct direct_send *send, int prov_errno, struct srd_cq_reader *reader)
{
	struct srd_completion completion = {
		.entry = { .op_context = send->context,
			   .flags = send->flags & SRD_REPORTED_FLAGS,
			   .len = send->length },
		.source = FI_ADDR_NOTAVAIL,
		.prov_errno = prov_errno,
	};

	if (unlikely(prov_errno))
		srd_ep_note_failure(&direct->ep, send->flags, prov_errno);
	srd_ep_complete_for(reader, &direct->ep, &completion, send->flags & FI_COMPLETION, &send->to);
	send->to.ah_entry->wr_count--;
	srd_ah_entry_put(send->to.ah_entry);
	srd_pool_free(&direct->pool, send);
	direct->send_count--;
}

static COLD void fail_unposted(struct direct_ep *direct, struct srd_wr *wr)
{
	for (struct srd_wr *next; wr; wr = next) {
		next = wr->next;
		finish(direct, container_of(wr, struct direct_send, wr), srd_ep_post_errno(&direct->ep), NULL);
	}
}

static void stage(struct direct_ep *direct, struct srd_wr *wr)
{
	*direct->staged_end = wr;
	direct->staged_end = &wr->next;
}

static void flush(struct srd_ep *ep)
{
	struct direct_ep *direct = to_direct_ep(ep);
	struct srd_wr *first = direct->first_staged;

	if (!first)
		return;
	direct->first_staged = NULL;
	direct->staged_end = &direct->first_staged;
	if (SRD_QP_CALL(ep->qp, post_send, first))
		fail_unposted(direct, first);
}

static bool is_hmem(const struct srd_iov_list *iovs)
{
	for (size_t i = 0; i < iovs->count; i++)
		if (iovs->iov[i].iov_len && srd_iov_list_mr(iovs, i) && srd_iov_list_mr(iovs, i)->hmem)
			return true;
	return false;
}

static void gather(const struct srd_iov_list *iovs, size_t skipped, char *to)
{
	for (size_t i = 0; i < iovs->count; i++) {
		const struct iovec *iov = &iovs->iov[i];
		const size_t lead = MIN(skipped, iov->iov_len);

		skipped -= lead;
		if (lead < iov->iov_len)
			to = mempcpy(to, (const char *)iov->iov_base + lead, iov->iov_len - lead);
	}
}

static int fill_sg_list(const struct direct_ep *direct, const struct srd_request *request, struct direct_send *send)
{
	const struct srd_prov_info *prov_info = &direct->ep.domain->prov_info;
	const size_t length = request->length - prov_info->prefix;
	struct srd_wr *wr = &send->wr;
	int count;

	if (!length ||
	    (length <= prov_info->inject && wr->opcode != SRD_OPCODE_RDMA_READ && !is_hmem(&request->local))) {
		wr->num_sge = 1;
		wr->is_inline = wr->opcode == SRD_OPCODE_SEND;
		if (wr->is_inline && length && request->local.count == 1 && !(request->flags & FI_INJECT)) {
			/* Posting copies inline data, and without FI_INJECT the buffer is ours until then. */
			wr->sg_list[0] = (struct ibv_sge){ (uintptr_t)request->local.iov->iov_base + prov_info->prefix,
							   length, 0 };
		} else {
			wr->sg_list[0] = bounce_sge(direct, srd_pool_index(send), length);
			gather(&request->local, prov_info->prefix, as_pointer(wr->sg_list[0].addr));
		}
		return 0;
	}
	if (request->flags & FI_INJECT)
		return -FI_EOPNOTSUPP;
	count = srd_direct_sg_list(&request->local, prov_info->prefix, wr->sg_list);
	wr->num_sge = count;
	return count < 0 || (count > 1 && wr->opcode != SRD_OPCODE_SEND) ? -FI_EINVAL : 0;
}

static HOT int transmit(struct srd_ep *ep, const struct srd_request *request, const struct srd_av_entry *to)
{
	struct direct_ep *direct = to_direct_ep(ep);
	const struct fi_rma_iov rma_iov = request->rma_iov_count ? *request->rma_iov : (struct fi_rma_iov){ 0 };
	struct direct_send *send;
	int error;

	if (!srd_key_is_rkey(rma_iov.key) && request->length)
		return -FI_EINVAL;
	if (direct->send_count >= ep->tx.size)
		return -FI_EAGAIN;
	send = srd_pool_alloc(&direct->pool);
	if (!send)
		return -FI_ENOMEM;
	*send = (struct direct_send){
		.wr = { .ah = &to->ah_entry->ah,
			.qpn = to->qpn,
			.qkey = to->qkey,
			.opcode = request->flags & FI_SEND ? SRD_OPCODE_SEND :
				  request->flags & FI_READ ? SRD_OPCODE_RDMA_READ :
							     SRD_OPCODE_RDMA_WRITE,
			.has_imm = request->flags & FI_REMOTE_CQ_DATA,
			.imm_data = request->data,
			.rkey = rma_iov.key,
			.remote_addr = rma_iov.addr },
		.to = *to,
		.context = request->context,
		.flags = request->flags,
		.length = request->length,
	};
	error = fill_sg_list(direct, request, send);
	if (error) {
		srd_pool_free(&direct->pool, send);
		return error;
	}
	/* The AH must outlast the work request, even if the address is removed. */
	to->ah_entry->refcount++;
	to->ah_entry->wr_count++;
	direct->send_count++;
	stage(direct, &send->wr);
	return 0;
}

static int receive(struct srd_ep *ep, const struct srd_request *request)
{
	return srd_direct_rq_post(&to_direct_ep(ep)->rq, request);
}

static void complete(struct direct_ep *direct, const struct srd_wc *wc, struct srd_cq_reader *reader)
{
	if (wc->opcode == SRD_OPCODE_SEND)
		finish(direct, container_of(wc->wr, struct direct_send, wr), wc->status, reader);
	else
		srd_direct_rq_complete(&direct->rq, wc, reader);
}

static HOT bool progress(struct srd_ep *ep)
{
	struct srd_wc wcs[COMPLETIONS_PER_POLL];
	size_t count;

	if (unlikely(to_direct_ep(ep)->first_staged))
		ep->path->flush(ep);
	count = SRD_QP_CALL(ep->qp, poll, wcs, ARRAY_SIZE(wcs));
	for (size_t i = 0; i < count; i++)
		complete(to_direct_ep(ep), &wcs[i], NULL);
	srd_watchdog_note_poll(&ep->watchdog, count);
	srd_timer_queue_progress(&ep->timers);
	return count;
}

/* Takes no more completions than the reader has room for. After one has gone to the CQ's ring, the rest follow it. */
static void poll_into_reader(struct direct_ep *direct, struct srd_cq_reader *reader, size_t count)
{
	struct srd_wc wcs[COMPLETIONS_PER_POLL];
	const size_t found = SRD_QP_CALL(direct->ep.qp, poll, wcs, MIN(count, ARRAY_SIZE(wcs)));

	for (size_t i = 0; i < found; i++)
		complete(direct, &wcs[i], !i || srd_cq_is_empty(reader->cq) ? reader : NULL);
	srd_watchdog_note_poll(&direct->ep.watchdog, found);
}

/* A completion that the application has not asked for leaves room for another. */
static HOT NOINLINE ssize_t read_several(struct srd_cq *cq, struct direct_ep *direct, void *buffer, size_t count)
{
	struct srd_cq_reader reader = { cq, buffer, 0 };

	do
		poll_into_reader(direct, &reader, count - reader.taken);
	while (!direct->ep.watchdog.empty_polls && reader.taken < count && srd_cq_is_empty(cq));
	return reader.taken ? (ssize_t)reader.taken : srd_cq_empty_status(cq);
}

/* The usual case is a CQ with one endpoint and no sleeper. Entries can then go from the card straight to the caller. */
static HOT ssize_t read_cq(struct fid_cq *fid, void *buffer, size_t count)
{
	struct srd_cq *cq = srd_to_cq(&fid->fid);
	struct srd_cq_reader reader = { cq, buffer, 0 };
	SRD_LOCK(cq->wait.domain);
	struct srd_ep *ep = cq->wait.only_ep;

	if (unlikely(!ep || !ep->qp || to_direct_ep(ep)->first_staged || !srd_cq_is_empty(cq) || !buffer || !count ||
		     cq->wait.wants_waking))
		return srd_cq_read(cq, buffer, count);
	if (count == 1) {
		poll_into_reader(to_direct_ep(ep), &reader, 1);
		if (reader.taken || ep->watchdog.empty_polls || !srd_cq_is_empty(cq))
			return reader.taken ? 1 : srd_cq_empty_status(cq);
	}
	return read_several(cq, to_direct_ep(ep), buffer, count);
}

static COLD void card_lost(struct srd_ep *ep)
{
	struct direct_ep *direct = to_direct_ep(ep);

	ep->path->flush(ep);
	srd_pool_for_each(struct direct_send, send, &direct->pool)
		finish(direct, send, FI_SRD_ERR_CARD_LOST, NULL);
	srd_direct_rq_fail_all(&direct->rq, FI_SRD_ERR_CARD_LOST);
}

static struct srd_qp *qp_at(const struct srd_ep *ep, size_t index)
{
	return index ? NULL : ep->qp;
}

static void add_stats(const struct srd_ep *ep, struct srd_stats *stats)
{
	srd_stats_add(stats, "operations", to_direct_ep(ep)->send_count + to_direct_ep(ep)->rq.count);
	srd_stats_add(stats, "peers", 0);
}

static int enable(struct srd_ep *ep)
{
	struct direct_ep *direct = to_direct_ep(ep);
	const struct srd_qp_init_attr attr = { .max_send_wr = ep->tx.size,
					       .max_recv_wr = ep->rx.size,
					       .max_recv_sge = ep->domain->prov_info.rx_iov_limit,
					       .omits_source = !(ep->caps & FI_SOURCE) };
	int error;

	direct->bounce = calloc(ep->tx.size, sizeof(*direct->bounce));
	if (!direct->bounce)
		return -FI_ENOMEM;
	error = srd_mr_create(&ep->domain->mr_table, (uintptr_t)direct->bounce,
			      (uintptr_t)(direct->bounce + ep->tx.size), IBV_ACCESS_LOCAL_WRITE, &direct->bounce_mr);
	if (error)
		goto free_bounce;
	error = srd_ep_create_qp(ep, attr, &ep->qp);
	if (error)
		goto deregister;
	srd_direct_rq_init(&direct->rq, ep, ep->qp, bounce_sge(direct, 0, 0));
	direct->pool.object_size = sizeof(struct direct_send);
	direct->staged_end = &direct->first_staged;
	return 0;

deregister:
	srd_mr_put(direct->bounce_mr);
free_bounce:
	free(direct->bounce);
	return error;
}

static struct srd_debt review_debt(struct srd_ep *ep)
{
	size_t count = 0;

	srd_pool_for_each(const struct direct_send, send, &to_direct_ep(ep)->pool)
		count += srd_is_inject(send->flags);
	return (struct srd_debt){ .count = count, .deserves_patience = true, .has_injects = count };
}

static bool lends_send_buffers(struct direct_ep *direct)
{
	srd_pool_for_each(const struct direct_send, send, &direct->pool)
		if (!send->wr.is_inline && !(send->flags & FI_INJECT))
			return true;
	return false;
}

/* Takes the completions of a flushed QP, and stages the injects among them again. False if some do not come. */
static bool collect_flushed(struct direct_ep *direct, bool with_receives)
{
	const uint64_t deadline_ns = now_ns() + FLUSH_TIMEOUT_NS;
	size_t staged = 0;

	while (staged < direct->send_count || (with_receives && direct->rq.count)) {
		struct srd_wc wc;

		if (!direct->ep.qp->ops->poll(direct->ep.qp, &wc, 1)) {
			if (now_ns() > deadline_ns)
				return false;
		} else if (wc.opcode == SRD_OPCODE_SEND && wc.status == SRD_WC_FLUSHED &&
			   srd_is_inject(container_of(wc.wr, struct direct_send, wr)->flags)) {
			((struct srd_wr *)wc.wr)->next = NULL;
			stage(direct, wc.wr);
			staged++;
		} else {
			complete(direct, &wc, NULL);
		}
	}
	return true;
}

/* The card retries a refused send for ever, and can only give up all of them at once. */
static COLD bool take_buffers_back(struct srd_ep *ep)
{
	struct direct_ep *direct = to_direct_ep(ep);
	const struct srd_nic_ops *ops = ep->qp->ops;

	if (!ops->refuse_peers || ops->refuse_peers(ep->qp))
		return false;
	if (!lends_send_buffers(direct))
		return true;
	flush(ep);
	srd_direct_rq_post_staged(&direct->rq);
	return !ops->flush_sends(ep->qp) && collect_flushed(direct, ops->restart) &&
	       (!ops->restart || !ops->restart(ep->qp));
}

static void disable(struct srd_ep *ep)
{
	struct direct_ep *direct = to_direct_ep(ep);

	ep->qp->ops->destroy_qp(ep->qp);
	srd_pool_for_each(struct direct_send, send, &direct->pool)
		finish(direct, send, SRD_WC_FLUSHED, NULL);
	srd_direct_rq_destroy(&direct->rq);
	srd_pool_destroy(&direct->pool);
	srd_mr_put(direct->bounce_mr);
	free(direct->bounce);
}

// clang-format off
#define SHARED_OPS \
	.domain_size = sizeof(struct srd_domain), \
	.efa_cq_read = read_cq, \
	.ep_size = sizeof(struct direct_ep), \
	.msg_calls = &msg_calls, \
	.enable = enable, \
	.review_debt = review_debt, \
	.take_buffers_back = take_buffers_back, \
	.disable = disable, \
	.qp_at = qp_at, \
	.progress = progress, \
	.transmit = transmit, \
	.receive = receive, \
	.flush = flush, \
	.card_lost = card_lost, \
	.add_stats = add_stats
// clang-format on

const struct srd_path_ops srd_direct_path = { .describe = srd_direct_describe, SHARED_OPS };
const struct srd_path_ops srd_dgram_path = { .describe = srd_dgram_describe, SHARED_OPS };
