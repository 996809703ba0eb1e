/*
 * The tap's hooks on the data path, which goes through function pointers in the public verbs structs. A request is
 * noted before the card hears of it, so that nobody can see its effect ahead of its count.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "preload/wrap.h"
#include "tap/tap.h"

#define STATUS_FLUSHED 1

static struct ibv_context_ops context_driver;
static struct ibv_qp_ex qp_driver;
static struct ibv_cq_ex cq_driver;

/* A request between ibv_wr_start() and ibv_wr_complete(). FI_MORE can leave batches open on several QPs at once. */
struct draft {
	const struct ibv_qp *qp;
	uint64_t wr_id;
	struct srdlab_post post;
};

static pthread_mutex_t drafts_lock = PTHREAD_MUTEX_INITIALIZER;
static struct draft *drafts;
static size_t draft_count, draft_capacity;

static struct srdlab_post new_post(const struct ibv_qp *qp, uint64_t batch)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (struct srdlab_post){
		.time_ns = now.tv_sec * 1000000000ULL + now.tv_nsec, .batch = batch, .pid = getpid(), .qpn = qp->qp_num
	};
}

static uint64_t new_batch(void)
{
	static _Atomic uint32_t batches;

	return (uint64_t)getpid() << 32 | add_relaxed(&batches, 1);
}

static void add_buffer(struct srdlab_post *post, uint64_t address, uint64_t length)
{
	if (!post->receive && post->op == SRDLAB_OP_SEND && post->length < sizeof(post->header))
		read_own_memory(post->header + post->length, address, MIN(length, sizeof(post->header) - post->length));
	post->length += length;
}

static void add_buffers(struct srdlab_post *post, const struct ibv_sge *buffers, size_t count)
{
	post->address = count ? buffers[0].addr : 0;
	for (size_t i = 0; i < count; i++)
		add_buffer(post, buffers[i].addr, buffers[i].length);
}

static void note_request(const struct ibv_qp *qp, uint64_t wr_id, const struct srdlab_post *post)
{
	ledger_note_request(qp->send_cq, wr_id, post, post->op == SRDLAB_OP_SEND && qp->qp_type != IBV_QPT_UD);
}

/* Lists of requests */

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	const int error = context_driver.post_recv(qp, first, bad);
	const struct srdlab_post common = new_post(qp, new_batch());

	for (const struct ibv_recv_wr *request = first; request && !(error && request == *bad);
	     request = request->next) {
		struct srdlab_post post = common;

		post.receive = true;
		add_buffers(&post, request->sg_list, request->num_sge);
		tap_log(current_tap(), &post);
	}
	return error;
}

static enum srdlab_op op_of(enum ibv_wr_opcode opcode)
{
	switch (opcode) {
	case IBV_WR_RDMA_READ:
		return SRDLAB_OP_READ;
	case IBV_WR_RDMA_WRITE:
		return SRDLAB_OP_WRITE;
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		return SRDLAB_OP_WRITE_IMM;
	default:
		return SRDLAB_OP_SEND;
	}
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	const struct srdlab_post common = new_post(qp, new_batch());
	int error;

	for (const struct ibv_send_wr *request = first; request; request = request->next) {
		struct srdlab_post post = common;

		post.op = op_of(request->opcode);
		add_buffers(&post, request->sg_list, request->num_sge);
		if (qp->qp_type == IBV_QPT_UD || qp->qp_type == IBV_QPT_DRIVER) {
			post.peer_qpn = request->wr.ud.remote_qpn;
			ledger_find_gid(request->wr.ud.ah, post.peer_gid);
		}
		note_request(qp, request->wr_id, &post);
	}
	error = context_driver.post_send(qp, first, bad);
	for (const struct ibv_send_wr *request = error ? *bad : NULL; request; request = request->next)
		ledger_settle(qp->send_cq, request->wr_id, true, STATUS_FLUSHED);
	return error;
}

/* Requests built call by call */

static void begin_draft(const struct ibv_qp_ex *qp, enum srdlab_op op)
{
	pthread_mutex_lock(&drafts_lock);
	if (draft_count == draft_capacity) {
		draft_capacity = MAX(2 * draft_capacity, 64);
		drafts = reallocarray(drafts, draft_capacity, sizeof(*drafts));
		if (!drafts)
			abort();
	}
	drafts[draft_count] = (struct draft){ &qp->qp_base, qp->wr_id, new_post(&qp->qp_base, 0) };
	drafts[draft_count++].post.op = op;
	pthread_mutex_unlock(&drafts_lock);
}

/* The QP's latest draft, or a scrap if its operation is one that the tap does not know. */
static struct srdlab_post *lock_draft(const struct ibv_qp_ex *qp)
{
	static struct srdlab_post scrap;

	pthread_mutex_lock(&drafts_lock);
	for (size_t i = draft_count; i--;)
		if (drafts[i].qp == &qp->qp_base)
			return &drafts[i].post;
	return &scrap;
}

static void unlock_draft(void)
{
	pthread_mutex_unlock(&drafts_lock);
}

static void wr_send(struct ibv_qp_ex *qp)
{
	begin_draft(qp, SRDLAB_OP_SEND);
	qp_driver.wr_send(qp);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 immediate)
{
	begin_draft(qp, SRDLAB_OP_SEND);
	qp_driver.wr_send_imm(qp, immediate);
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
	begin_draft(qp, SRDLAB_OP_READ);
	qp_driver.wr_rdma_read(qp, key, address);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
	begin_draft(qp, SRDLAB_OP_WRITE);
	qp_driver.wr_rdma_write(qp, key, address);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, __be32 immediate)
{
	begin_draft(qp, SRDLAB_OP_WRITE_IMM);
	qp_driver.wr_rdma_write_imm(qp, key, address, immediate);
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint32_t length)
{
	add_buffers(lock_draft(qp), &(struct ibv_sge){ address, length, key }, 1);
	unlock_draft();
	qp_driver.wr_set_sge(qp, key, address, length);
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *buffers)
{
	add_buffers(lock_draft(qp), buffers, count);
	unlock_draft();
	qp_driver.wr_set_sge_list(qp, count, buffers);
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *data, size_t length)
{
	add_buffer(lock_draft(qp), (uintptr_t)data, length);
	unlock_draft();
	qp_driver.wr_set_inline_data(qp, data, length);
}

static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *buffers)
{
	struct srdlab_post *post = lock_draft(qp);

	for (size_t i = 0; i < count; i++)
		add_buffer(post, (uintptr_t)buffers[i].addr, buffers[i].length);
	unlock_draft();
	qp_driver.wr_set_inline_data_list(qp, count, buffers);
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	struct srdlab_post *post = lock_draft(qp);

	post->peer_qpn = qpn;
	ledger_find_gid(ah, post->peer_gid);
	unlock_draft();
	qp_driver.wr_set_ud_addr(qp, ah, qpn, qkey);
}

static void note_drafts(const struct ibv_qp *qp)
{
	const struct srdlab_post common = new_post(qp, new_batch());

	pthread_mutex_lock(&drafts_lock);
	for (struct draft *draft = drafts; draft < drafts + draft_count; draft++) {
		if (draft->qp != qp)
			continue;
		draft->post.time_ns = common.time_ns;
		draft->post.batch = common.batch;
		note_request(qp, draft->wr_id, &draft->post);
	}
	pthread_mutex_unlock(&drafts_lock);
}

/* Those with a batch have been noted; any others are of a batch that another thread has begun since. */
static void drop_drafts(const struct ibv_qp *qp, bool noted, bool refused)
{
	size_t kept = 0;

	pthread_mutex_lock(&drafts_lock);
	for (const struct draft *draft = drafts; draft < drafts + draft_count; draft++) {
		if (draft->qp != qp || noted != !!draft->post.batch)
			drafts[kept++] = *draft;
		else if (refused)
			ledger_settle(qp->send_cq, draft->wr_id, true, STATUS_FLUSHED);
	}
	draft_count = kept;
	pthread_mutex_unlock(&drafts_lock);
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	int error;

	note_drafts(&qp->qp_base);
	error = qp_driver.wr_complete(qp);
	drop_drafts(&qp->qp_base, true, error);
	return error;
}

static void wr_abort(struct ibv_qp_ex *qp)
{
	drop_drafts(&qp->qp_base, false, false);
	qp_driver.wr_abort(qp);
}

/* Completions */

static int poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions)
{
	const int found = context_driver.poll_cq(cq, capacity, completions);

	for (int i = 0; i < found; i++)
		ledger_settle(cq, completions[i].wr_id, completions[i].status, completions[i].vendor_err);
	return found;
}

static int polled(struct ibv_cq_ex *cq, int error)
{
	if (!error)
		ledger_settle(cq, cq->wr_id, cq->status, cq->status ? ibv_wc_read_vendor_err(cq) : 0);
	return error;
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attributes)
{
	return polled(cq, cq_driver.start_poll(cq, attributes));
}

static int next_poll(struct ibv_cq_ex *cq)
{
	return polled(cq, cq_driver.next_poll(cq));
}

void posts_watch(struct ibv_qp *qp, struct ibv_qp_ex *extended)
{
	pthread_mutex_lock(&drafts_lock);
	WRAP(context_driver, &qp->context->ops, post_send);
	WRAP(context_driver, &qp->context->ops, post_recv);
	WRAP(context_driver, &qp->context->ops, poll_cq);
	if (extended) {
		WRAP(qp_driver, extended, wr_send);
		WRAP(qp_driver, extended, wr_send_imm);
		WRAP(qp_driver, extended, wr_rdma_read);
		WRAP(qp_driver, extended, wr_rdma_write);
		WRAP(qp_driver, extended, wr_rdma_write_imm);
		WRAP(qp_driver, extended, wr_set_sge);
		WRAP(qp_driver, extended, wr_set_sge_list);
		WRAP(qp_driver, extended, wr_set_inline_data);
		WRAP(qp_driver, extended, wr_set_inline_data_list);
		WRAP(qp_driver, extended, wr_set_ud_addr);
		WRAP(qp_driver, extended, wr_complete);
		WRAP(qp_driver, extended, wr_abort);
		/* A driver with extended QPs gives every CQ room for the extended struct. */
		WRAP(cq_driver, (struct ibv_cq_ex *)qp->send_cq, start_poll);
		WRAP(cq_driver, (struct ibv_cq_ex *)qp->send_cq, next_poll);
	}
	pthread_mutex_unlock(&drafts_lock);
}
