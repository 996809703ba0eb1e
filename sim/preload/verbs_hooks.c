/*
 * Running the engine inline. The data path of verbs goes through function pointers in public structs; wrapping those
 * works however the program came by libibverbs, and costs no system call.
 */
#include <errno.h>
#include <infiniband/verbs.h>

#include "device/dma.h"
#include "preload/polling.h"
#include "util/hook.h"

/* libefa's own functions, the same for every object. */
static struct {
	__typeof__(((struct ibv_context_ops *)0)->post_send) post_send;
	__typeof__(((struct ibv_context_ops *)0)->post_recv) post_recv;
	__typeof__(((struct ibv_context_ops *)0)->poll_cq) poll_cq;
	__typeof__(((struct ibv_context_ops *)0)->req_notify_cq) req_notify_cq;
	__typeof__(((struct ibv_qp_ex *)0)->wr_set_ud_addr) wr_set_ud_addr;
	__typeof__(((struct ibv_qp_ex *)0)->wr_complete) wr_complete;
	__typeof__(((struct ibv_qp_ex *)0)->wr_abort) wr_abort;
	__typeof__(((struct ibv_cq_ex *)0)->start_poll) start_poll;
	__typeof__(((struct ibv_cq_ex *)0)->next_poll) next_poll;
} libefa;

/* NULL for what a forked child has inherited: the parent's progress thread serves that. */
static void *own_object(enum object_kind kind, uint32_t handle)
{
	struct object *obj =
		load_acquire(&sim_driver.attached) ? sim_object_by_handle(sim_driver.engine.model, kind, handle) : NULL;

	return obj && load_relaxed(&obj->owner) == sim_driver.engine.number ? obj : NULL;
}

static struct qp *before_post(const struct ibv_qp *verbs_qp)
{
	struct qp *qp = own_object(OBJECT_QP, verbs_qp->handle);

	if (qp) {
		store_relaxed(&qp->sq_access, RING_VERBS);
		store_relaxed(&qp->send_cq->access, RING_VERBS);
		store_relaxed(&qp->unrung, 0);
	}
	return qp;
}

static int after_post(struct qp *qp, int result)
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
	struct qp *qp = own_object(OBJECT_QP, verbs_qp->handle);

	if (qp)
		store_relaxed(&qp->recv_cq->access, RING_VERBS);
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
	struct qp *qp = own_object(OBJECT_QP, verbs_qp->qp_base.handle);

	if (qp)
		store_relaxed(&qp->unrung, load_relaxed(&qp->unrung) + 1);
	libefa.wr_set_ud_addr(verbs_qp, ah, qpn, qkey);
}

static void before_poll(void)
{
	if (!load_acquire(&sim_driver.attached))
		return;
	if (!load_relaxed(&sim_driver.polling.recent)) {
		store_relaxed(&sim_driver.polling.recent, true);
		store_relaxed(&sim_driver.polling.access, RING_VERBS);
	}
	if (sim_engine_has_work(&sim_driver.engine) && sim_driver_lock()) {
		sim_engine_progress(&sim_driver.engine);
		sim_driver_unlock();
	}
}

/* A finished ibv_poll_cq() has put its count in the doorbell, with any entries that it skipped. */
static void note_cqes_read(uint32_t cq_handle, bool poll_is_open)
{
	struct cq *cq = own_object(OBJECT_CQ, cq_handle);

	sim_poll_found_something();
	if (!cq)
		return;
	store_relaxed(&cq->polled, poll_is_open ? load_relaxed(&cq->polled) + 1U : load_relaxed(cq->doorbell));
	/* The target of unsolicited writes never posts, so only a poll shows that it goes through verbs. */
	store_relaxed(&cq->access, RING_VERBS);
}

static int poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions)
{
	int found;

	before_poll();
	found = libefa.poll_cq(cq, capacity, completions);
	/* libefa returns an error for a CQE whose QP is gone. It has then consumed that CQE, and rung no doorbell. */
	if (found)
		note_cqes_read(cq->handle, found < 0);
	else
		sim_poll_found_nothing();
	return found;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attributes)
{
	int result;

	before_poll();
	result = libefa.start_poll(cq, attributes);
	if (result == ENOENT)
		sim_poll_found_nothing();
	else
		note_cqes_read(cq->handle, true);
	return result;
}

static int next_poll(struct ibv_cq_ex *cq)
{
	const int result = libefa.next_poll(cq);

	if (result != ENOENT)
		note_cqes_read(cq->handle, true);
	return result;
}

/* The next poll overwrites the CQ's doorbell, so the card must read the arm bit now. */
static int req_notify_cq(struct ibv_cq *verbs_cq, int solicited_only)
{
	const int result = libefa.req_notify_cq(verbs_cq, solicited_only);
	struct cq *cq = own_object(OBJECT_CQ, verbs_cq->handle);

	if (cq && sim_driver_lock()) {
		sim_cq_notify(sim_driver.engine.model, cq);
		sim_engine_progress(&sim_driver.engine);
		/* The program is about to sleep, and leave waiting work requests to the progress thread. */
		store_relaxed(&sim_driver.polling.recent, false);
		if (load_relaxed(&sim_driver.engine.waiting.occupied))
			sim_process_wake(sim_driver.engine.self);
		sim_driver_unlock();
	}
	return result;
}

static void wrap_cq(struct ibv_cq *plain)
{
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)plain;

	WRAP(libefa, cq, start_poll);
	WRAP(libefa, cq, next_poll);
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
	wrap_cq(copy.qp_base.send_cq);
	wrap_cq(copy.qp_base.recv_cq);
	WRAP(libefa, &copy.qp_base.context->ops, post_send);
	WRAP(libefa, &copy.qp_base.context->ops, post_recv);
	WRAP(libefa, &copy.qp_base.context->ops, poll_cq);
	WRAP(libefa, &copy.qp_base.context->ops, req_notify_cq);
	/* The progress thread sleeps long while the process has no QP. */
	sim_process_wake(sim_driver.engine.self);
}
