#include "direct/rq.h"

struct direct_recv {
	void *context;
	uint64_t flags;
	struct ibv_recv_wr wr;
	struct ibv_sge sg_list[SRD_MAX_RECV_SGE];
	struct srd_buffer buffer; /* only if the queue keeps buffers */
};

int srd_direct_sg_list(const struct srd_iov_list *iovs, size_t skipped, struct ibv_sge *sg_list)
{
	int count = 0;

	for (size_t i = 0; i < iovs->count; i++) {
		const struct iovec *iov = &iovs->iov[i];
		const struct srd_mr *mr = srd_iov_list_mr(iovs, i);
		const size_t lead = MIN(skipped, iov->iov_len);

		skipped -= lead;
		if (lead == iov->iov_len)
			continue;
		if (!mr || !mr->ibv_mr)
			return -FI_EINVAL;
		sg_list[count++] = (struct ibv_sge){ (uintptr_t)iov->iov_base + lead,
						     MIN(iov->iov_len - lead, UINT32_MAX), mr->ibv_mr->lkey };
	}
	return count;
}

void srd_direct_rq_init(struct srd_direct_rq *rq, struct srd_ep *ep, struct srd_qp *qp, struct ibv_sge empty_sge)
{
	*rq = (struct srd_direct_rq){ .ep = ep,
				      .qp = qp,
				      .empty_sge = empty_sge,
				      .max_sge = (int)ep->domain->nic.card->max_recv_sge,
				      .pool = { .object_size = sizeof(struct direct_recv) },
				      .staged_end = &rq->first_staged };
}

static void release(struct srd_direct_rq *rq, struct direct_recv *receive)
{
	if (unlikely(rq->keeps_buffers))
		srd_buffer_release(&receive->buffer);
	srd_pool_free(&rq->pool, receive);
	rq->count--;
}

void srd_direct_rq_destroy(struct srd_direct_rq *rq)
{
	srd_pool_for_each(struct direct_recv, receive, &rq->pool)
		release(rq, receive);
	srd_pool_destroy(&rq->pool);
}

static void finish(struct srd_direct_rq *rq, struct direct_recv *receive, struct srd_completion *completion,
		   struct srd_cq_reader *reader)
{
	completion->entry.op_context = receive->context;
	completion->entry.buf = as_pointer(receive->sg_list[0].addr);
	srd_ep_complete_for(reader, rq->ep, completion, receive->flags & FI_COMPLETION, NULL);
	release(rq, receive);
}

static COLD void fail(struct srd_direct_rq *rq, struct direct_recv *receive, int prov_errno)
{
	finish(rq, receive,
	       &(struct srd_completion){
		       .entry.flags = FI_MSG | FI_RECV, .source = FI_ADDR_NOTAVAIL, .prov_errno = prov_errno },
	       NULL);
}

static COLD void fail_refused(struct srd_direct_rq *rq, struct ibv_recv_wr *bad_wr)
{
	for (struct ibv_recv_wr *next; bad_wr; bad_wr = next) {
		next = bad_wr->next;
		fail(rq, container_of(bad_wr, struct direct_recv, wr), srd_ep_post_errno(rq->ep));
	}
}

COLD void srd_direct_rq_fail_all(struct srd_direct_rq *rq, int prov_errno)
{
	rq->first_staged = NULL;
	rq->staged_end = &rq->first_staged;
	srd_pool_for_each(struct direct_recv, receive, &rq->pool)
		fail(rq, receive, prov_errno);
}

void srd_direct_rq_post_staged(struct srd_direct_rq *rq)
{
	struct ibv_recv_wr *first = rq->first_staged, *bad_wr;

	if (!first)
		return;
	rq->first_staged = NULL;
	rq->staged_end = &rq->first_staged;
	if (unlikely(SRD_QP_CALL(rq->qp, post_recv, first, &bad_wr)))
		fail_refused(rq, bad_wr);
}

static int stage(struct srd_direct_rq *rq, const struct srd_request *request)
{
	struct ibv_sge sg_list[SRD_IOV_LIMIT];
	const int num_sge = srd_direct_sg_list(&request->local, 0, sg_list);
	struct direct_recv *receive;

	if (num_sge < 0 || num_sge > rq->max_sge)
		return -FI_EINVAL;
	if (rq->count >= rq->ep->rx.size)
		return -FI_EAGAIN;
	receive = srd_pool_alloc(&rq->pool);
	if (!receive)
		return -FI_ENOMEM;
	receive->context = request->context;
	receive->flags = request->flags;
	receive->wr = (struct ibv_recv_wr){ (uintptr_t)receive, NULL, receive->sg_list, MAX(num_sge, 1) };
	if (!num_sge)
		receive->sg_list[0] = rq->empty_sge;
	for (int i = 0; i < num_sge; i++)
		receive->sg_list[i] = sg_list[i];
	if (unlikely(rq->keeps_buffers))
		srd_buffer_from_iovs(&receive->buffer, &request->local);
	rq->count++;
	*rq->staged_end = &receive->wr;
	rq->staged_end = &receive->wr.next;
	return 0;
}

/* After an error the caller may never post again, so the receives that FI_MORE has staged are posted now. */
int srd_direct_rq_post(struct srd_direct_rq *rq, const struct srd_request *request)
{
	const int error = stage(rq, request);

	if (error || !(request->flags & FI_MORE))
		srd_direct_rq_post_staged(rq);
	return error;
}

COLD void srd_direct_rq_take_back(struct srd_direct_rq *rq, const struct srd_wc *wc,
				  int (*post)(struct srd_ep *ep, const struct srd_request *request))
{
	struct direct_recv *receive = wc->wr;
	const struct srd_buffer *buffer = &receive->buffer;
	struct iovec iov[SRD_IOV_LIMIT];
	void *descs[SRD_IOV_LIMIT];
	const struct srd_request request = { .flags = receive->flags & ~FI_MORE,
					     .peer = FI_ADDR_UNSPEC,
					     .context = receive->context,
					     .local = { iov, descs, buffer->count },
					     .length = buffer->length };
	int error;

	for (size_t i = 0; i < buffer->count; i++) {
		iov[i] = (struct iovec){ buffer->iovs[i].start, buffer->iovs[i].length };
		descs[i] = buffer->iovs[i].mr;
	}
	/* post() may bring the receive back to this queue, which must have room for it then. */
	rq->count--;
	error = post(rq->ep, &request);
	rq->count++;
	if (error)
		fail(rq, receive, error == -FI_ENOMEM ? FI_SRD_ERR_NO_MEMORY : FI_SRD_ERR_MR_CLOSED);
	else
		release(rq, receive);
}

void srd_direct_rq_complete(struct srd_direct_rq *rq, const struct srd_wc *wc, struct srd_cq_reader *reader)
{
	const uint64_t with_data = wc->has_imm ? FI_REMOTE_CQ_DATA : 0;
	const uint64_t kind =
		unlikely(wc->opcode == SRD_OPCODE_RECV_RDMA_IMM) ? FI_RMA | FI_REMOTE_WRITE : FI_MSG | FI_RECV;

	if (!wc->wr) {
		srd_ep_complete_remote_write(rq->ep, wc, reader);
		return;
	}
	finish(rq, wc->wr,
	       &(struct srd_completion){
		       .entry = { .flags = kind | with_data, .len = wc->status ? 0 : wc->length, .data = wc->imm_data },
		       .source = srd_ep_source(rq->ep, wc),
		       .prov_errno = wc->status },
	       reader);
}
