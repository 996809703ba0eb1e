/* The data path through libefa's functions. */
#include <errno.h>
#include <infiniband/efadv.h>

#include "nic/efa/efa.h"

/* libfabric's efa provider hands immediates to verbs as they are, with no byte swap, and so must we. */
static void build_wr(struct ibv_qp_ex *ibv_qp, struct srd_wr *wr)
{
	ibv_qp->wr_id = (uintptr_t)wr;
	ibv_qp->wr_flags = IBV_SEND_SIGNALED;
	if (wr->opcode == SRD_OPCODE_RDMA_READ)
		ibv_wr_rdma_read(ibv_qp, wr->rkey, wr->remote_addr);
	else if (wr->opcode == SRD_OPCODE_RDMA_WRITE && wr->has_imm)
		ibv_wr_rdma_write_imm(ibv_qp, wr->rkey, wr->remote_addr, wr->imm_data);
	else if (wr->opcode == SRD_OPCODE_RDMA_WRITE)
		ibv_wr_rdma_write(ibv_qp, wr->rkey, wr->remote_addr);
	else if (wr->has_imm)
		ibv_wr_send_imm(ibv_qp, wr->imm_data);
	else
		ibv_wr_send(ibv_qp);

	if (wr->is_inline)
		ibv_wr_set_inline_data(ibv_qp, as_pointer(wr->sg_list[0].addr), wr->sg_list[0].length);
	else
		ibv_wr_set_sge_list(ibv_qp, wr->num_sge, wr->sg_list);
	ibv_wr_set_ud_addr(ibv_qp, wr->ah->ibv_ah, wr->qpn, wr->qkey);
}

int srd_efa_libefa_post_send(struct efa_qp *qp, struct srd_wr *first)
{
	struct ibv_qp_ex *ibv_qp = qp->ibv_qp;

	ibv_wr_start(ibv_qp);
	for (struct srd_wr *wr = first; wr; wr = wr->next)
		build_wr(ibv_qp, wr);
	return -ibv_wr_complete(ibv_qp);
}

static void read_wc(const struct efa_qp *qp, struct ibv_cq_ex *cq, struct srd_wc *wc)
{
	const enum ibv_wc_opcode opcode = ibv_wc_read_opcode(cq);

	wc->wr = as_pointer(cq->wr_id);
	wc->status = unlikely(cq->status) ? ibv_wc_read_vendor_err(cq) : SRD_WC_SUCCESS;
	wc->opcode = SRD_OPCODE_SEND;
	if (!(opcode & IBV_WC_RECV))
		return;

	wc->opcode = opcode == IBV_WC_RECV_RDMA_WITH_IMM ? SRD_OPCODE_RECV_RDMA_IMM : SRD_OPCODE_RECV;
	if (wc->opcode == SRD_OPCODE_RECV_RDMA_IMM && qp->cq->unsolicited_write_recv &&
	    efadv_wc_is_unsolicited(efadv_cq_from_ibv_cq_ex(cq)))
		wc->wr = NULL;
	wc->length = ibv_wc_read_byte_len(cq);
	wc->has_imm = ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM;
	wc->imm_data = wc->has_imm ? ibv_wc_read_imm_data(cq) : 0;
	if (qp->omits_source)
		return;
	wc->qpn = ibv_wc_read_src_qp(cq);
	wc->ahn = ibv_wc_read_slid(cq);
	wc->has_ah = wc->ahn != EFA_UNKNOWN_AHN;
	wc->has_gid = !wc->has_ah && qp->cq->reports_gids && !efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(cq), &wc->gid);
}

/* libefa consumes the CQE of a QP that is gone, and returns EINVAL. */
static COLD int start_past_stale_cqes(const struct efa_cq *cq)
{
	int error = EINVAL;

	for (uint32_t left = cq->size; error == EINVAL && left; left--)
		error = ibv_start_poll(cq->ibv_cq, &(struct ibv_poll_cq_attr){ 0 });
	return error;
}

size_t srd_efa_libefa_poll(struct efa_cq *cq, struct efa_qp *only, struct srd_wc *wcs, struct efa_qp **owners,
			   size_t capacity)
{
	struct ibv_cq_ex *ibv_cq = cq->ibv_cq;
	const int error = ibv_start_poll(ibv_cq, &(struct ibv_poll_cq_attr){ 0 });
	size_t count = 0;

	if (error && (likely(error != EINVAL) || start_past_stale_cqes(cq)))
		return 0;
	do {
		const struct efa_qp *qp =
			owners ? owners[count] = srd_map_get(&cq->qps_by_qpn, ibv_wc_read_qp_num(ibv_cq)) : only;

		if (!owners || qp)
			read_wc(qp, ibv_cq, &wcs[count++]);
	} while (count < capacity && !ibv_next_poll(ibv_cq));
	ibv_end_poll(ibv_cq);
	return count;
}
