/* A receive queue that posts the application's buffers straight to the card. FI_MORE stages several for one post. */
#ifndef PROV_DIRECT_RQ_H
#define PROV_DIRECT_RQ_H

#include "core/ep.h"
#include "util/pool.h"

struct srd_direct_rq {
	struct srd_ep *ep;
	struct srd_qp *qp;
	struct ibv_sge empty_sge; /* for a receive of 0 bytes: the card ignores one without an SGE */
	struct srd_pool pool;
	size_t count;
	int max_sge;
	bool keeps_buffers; /* for srd_direct_rq_take_back() */
	struct ibv_recv_wr *first_staged, **staged_end;
};

void srd_direct_rq_init(struct srd_direct_rq *rq, struct srd_ep *ep, struct srd_qp *qp, struct ibv_sge empty_sge);
/* After the QP is destroyed. */
void srd_direct_rq_destroy(struct srd_direct_rq *rq);
/* After the QP is stopped. */
void srd_direct_rq_fail_all(struct srd_direct_rq *rq, int prov_errno);
int srd_direct_rq_post(struct srd_direct_rq *rq, const struct srd_request *request);
void srd_direct_rq_post_staged(struct srd_direct_rq *rq);
/* For a completion of SRD_OPCODE_RECV or SRD_OPCODE_RECV_RDMA_IMM. reader may be NULL. */
void srd_direct_rq_complete(struct srd_direct_rq *rq, const struct srd_wc *wc, struct srd_cq_reader *reader);
/*
 * In place of completing it: gives a receive that has left the card to post(), as it was first posted. If that returns
 * an error, the receive fails.
 */
void srd_direct_rq_take_back(struct srd_direct_rq *rq, const struct srd_wc *wc,
			     int (*post)(struct srd_ep *ep, const struct srd_request *request));

/* Fills sg_list from iovs, which need descriptors, without their first skipped bytes. Returns a count or -FI_EINVAL. */
int srd_direct_sg_list(const struct srd_iov_list *iovs, size_t skipped, struct ibv_sge *sg_list);

#endif
