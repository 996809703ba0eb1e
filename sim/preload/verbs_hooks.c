/*
 * Running the engine inline. The data path of verbs goes through function pointers in public structs; wrapping those
 * works however the program came by libibverbs, and costs no system call. These are the hooks on posting.
 */
#include <infiniband/verbs.h>

#include "device/dma.h"
#include "preload/polling.h"
#include "util/hook.h"

/* libefa's own functions, the same for every object. */
static struct {
	__typeof__(((struct ibv_context_ops *)0)->post_send) post_send;
	__typeof__(((struct ibv_context_ops *)0)->post_recv) post_recv;
	__typeof__(((struct ibv_qp_ex *)0)->wr_set_ud_addr) wr_set_ud_addr;
	__typeof__(((struct ibv_qp_ex *)0)->wr_complete) wr_complete;
	__typeof__(((struct ibv_qp_ex *)0)->wr_abort) wr_abort;
} libefa;

/* A program that posts through verbs polls through verbs too, unless it has asked where the CQ's ring is. */
static void presume_verbs(struct cq *cq)
{
	if (unlikely(load_relaxed(&cq->access) == RING_DIRECT))
		atomic_compare_exchange_strong(&cq->access, &(enum ring_access){ RING_DIRECT }, RING_VERBS);
}

static ALWAYS_INLINE struct qp *before_post(const struct ibv_qp *verbs_qp)
{
	struct qp *qp = sim_own_object(OBJECT_QP, verbs_qp->handle);

	if (qp) {
		if (unlikely(sim_ring_is_direct(&qp->sq_access))) {
			store_relaxed(&qp->sq_access, RING_VERBS);
			presume_verbs(qp->send_cq);
		}
		store_relaxed(&qp->unrung, 0);
	}
	return qp;
}

static ALWAYS_INLINE int after_post(struct qp *qp, int result)
{
	if (qp && sim_driver_lock()) {
		sim_engine_process_sq(&sim_driver.engine, qp);
		sim_driver_unlock();
	}
	return result;
}

static int post_send(struct ibv_qp *verbs_qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	struct qp *qp = before_post(verbs_qp);

	return after_post(qp, libefa.post_send(verbs_qp, wr, bad));
}

/* Senders read the receive queue by themselves. This hook only learns that the CQ is polled through verbs. */
static int post_recv(struct ibv_qp *verbs_qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	struct qp *qp = sim_own_object(OBJECT_QP, verbs_qp->handle);

	if (qp)
		presume_verbs(qp->recv_cq);
	return libefa.post_recv(verbs_qp, wr, bad);
}

static int wr_complete(struct ibv_qp_ex *verbs_qp)
{
	struct qp *qp = before_post(&verbs_qp->qp_base);

	return after_post(qp, libefa.wr_complete(verbs_qp));
}

static void wr_abort(struct ibv_qp_ex *verbs_qp)
{
	before_post(&verbs_qp->qp_base);
	libefa.wr_abort(verbs_qp);
}

/* Called once for each work request of a batch, under libefa's lock on the queue. */
static void wr_set_ud_addr(struct ibv_qp_ex *verbs_qp, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	struct qp *qp = sim_own_object(OBJECT_QP, verbs_qp->qp_base.handle);

	if (qp)
		store_relaxed(&qp->unrung, load_relaxed(&qp->unrung) + 1);
	libefa.wr_set_ud_addr(verbs_qp, ah, qpn, qkey);
}

void sim_verbs_hooks_install(const struct qp *qp)
{
	struct ibv_qp_ex *verbs_qp = as_pointer(qp->user_handle), copy;

	/* libibverbs passes its struct as the user handle; a program that makes the ioctl itself may pass anything. */
	if (!verbs_qp || !sim_dma_copy_by_syscall(&copy, verbs_qp, sizeof(copy)) ||
	    copy.qp_base.handle != sim_object_handle(qp->card, &qp->obj) ||
	    (uintptr_t)copy.qp_base.send_cq != qp->send_cq->user_handle)
		return;
	WRAP(libefa, verbs_qp, wr_set_ud_addr);
	WRAP(libefa, verbs_qp, wr_complete);
	WRAP(libefa, verbs_qp, wr_abort);
	WRAP(libefa, &copy.qp_base.context->ops, post_send);
	WRAP(libefa, &copy.qp_base.context->ops, post_recv);
	sim_poll_hooks_install(qp->send_cq, copy.qp_base.send_cq);
	sim_poll_hooks_install(qp->recv_cq, copy.qp_base.recv_cq);
	/* The progress thread sleeps long while the process has no QP. */
	sim_process_wake(sim_driver.engine.self);
}
