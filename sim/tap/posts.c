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

static struct srdlab_post new_post(uint32_t qpn, uint64_t batch)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (struct srdlab_post){
		.time_ns = now.tv_sec * 1000000000ULL + now.tv_nsec, .batch = batch, .pid = getpid(), .qpn = qpn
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

static void log_receives(uint32_t qpn, const struct ibv_recv_wr *first, const struct ibv_recv_wr *refused)
{
	const struct srdlab_post common = new_post(qpn, new_batch());

	for (const struct ibv_recv_wr *request = first; request && request != refused; request = request->next) {
		struct srdlab_post post = common;

		post.receive = true;
		add_buffers(&post, request->sg_list, request->num_sge);
		tap_log(current_tap(), &post);
	}
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	const int error = context_driver.post_recv(qp, first, bad);

	if (!ledger_leaves_out(qp->send_cq))
		log_receives(qp->qp_num, first, error ? *bad : NULL);
	return error;
}

static int post_srq_recv(struct ibv_srq *queue, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	const int error = context_driver.post_srq_recv(queue, first, bad);

	log_receives(queue->handle, first, error ? *bad : NULL);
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
	const struct srdlab_post common = new_post(qp->qp_num, new_batch());
	int error;

	if (ledger_leaves_out(qp->send_cq))
		return context_driver.post_send(qp, first, bad);
	for (const struct ibv_send_wr *request = first; request; request = request->next) {
		struct srdlab_post post = common;

		post.op = op_of(request->opcode);
		add_buffers(&post, request->sg_list, request->num_sge);
		if (qp->qp_type == IBV_QPT_UD || qp->qp_type == IBV_QPT_DRIVER) {
			post.peer_qpn = request->wr.ud.remote_qpn;
			ledger_find_peer(request->wr.ud.ah, &post);
		} else {
			ledger_find_peer(qp, &post);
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
	drafts[draft_count] = (struct draft){ &qp->qp_base, qp->wr_id, new_post(qp->qp_base.qp_num, 0) };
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
	ledger_find_peer(ah, post);
	unlock_draft();
	qp_driver.wr_set_ud_addr(qp, ah, qpn, qkey);
}

static void note_drafts(const struct ibv_qp *qp)
{
	const struct srdlab_post common = new_post(qp->qp_num, new_batch());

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

/* The statuses of the log are an EFA card's, which has them in vendor_err. A connected QP's are translated. */
static uint8_t status_of(const struct ibv_wc *completion)
{
	enum { BAD_REMOTE_KEY = 7, NOT_READY = 10, UNRESPONSIVE = 13 };

	switch (completion->status) {
	case IBV_WC_WR_FLUSH_ERR:
		return STATUS_FLUSHED;
	case IBV_WC_REM_ACCESS_ERR:
		return BAD_REMOTE_KEY;
	case IBV_WC_RNR_RETRY_EXC_ERR:
		return NOT_READY;
	case IBV_WC_RETRY_EXC_ERR:
		return UNRESPONSIVE;
	default:
		return completion->vendor_err;
	}
}

static int poll_cq(struct ibv_cq *cq, int capacity, struct ibv_wc *completions)
{
	const int found = context_driver.poll_cq(cq, capacity, completions);

	for (const struct ibv_wc *each = completions; each < completions + found && !ledger_leaves_out(cq); each++) {
		if (!each->status && each->opcode & IBV_WC_RECV)
			tally_add(&current_tap()->received, 1, each->byte_len);
		ledger_settle(cq, each->wr_id, each->status, status_of(each));
	}
	return found;
}

static int polled(struct ibv_cq_ex *cq, int error)
{
	if (!error && !cq->status && ibv_wc_read_opcode(cq) & IBV_WC_RECV)
		tally_add(&current_tap()->received, 1, cq->read_byte_len ? ibv_wc_read_byte_len(cq) : 0);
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
	WRAP(context_driver, &qp->context->ops, post_srq_recv);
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
