/*
 * The tap's hooks on posting, which goes through function pointers in the public verbs structs. A work request is
 * logged before the card hears of it, so that nobody can see its effect ahead of its count.
 */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "proto/packets.h"
#include "tap/tap.h"
#include "util/hook.h"

static struct ibv_context_ops context_driver;

/* A post being put together, with enough of its payload to tell a packet from user data. */
struct capture {
	struct srdlab_post post;
	uint8_t start[PACKET_CONNID_REACH];
};

/* A work request between ibv_wr_start() and ibv_wr_complete(). FI_MORE can leave batches open on several QPs. */
struct open_wr {
	const struct ibv_qp *qp;
	uint64_t wr_id;
	struct capture capture;
};

static pthread_mutex_t open_wrs_lock = PTHREAD_MUTEX_INITIALIZER;
static struct open_wr *open_wrs;
static size_t open_wr_count, open_wr_capacity;

static struct srdlab_post new_post(uint32_t qpn, uint64_t batch)
{
	struct timespec now;

	clock_gettime(CLOCK_REALTIME, &now);
	return (struct srdlab_post){
		.time_ns = now.tv_sec * NS_PER_S + now.tv_nsec, .batch = batch, .pid = getpid(), .qpn = qpn
	};
}

static uint64_t new_batch(void)
{
	static _Atomic uint32_t batches;

	return (uint64_t)getpid() << 32 | add_relaxed(&batches, 1);
}

static void add_buffer(struct capture *capture, uint64_t address, uint64_t length)
{
	struct srdlab_post *post = &capture->post;

	if (!post->receive && post->op == SRDLAB_OP_SEND && post->length < sizeof(capture->start))
		sim_tap_read_memory(capture->start + post->length, address,
				    MIN(length, sizeof(capture->start) - post->length));
	post->length += length;
}

static void add_sgl(struct capture *capture, const struct ibv_sge *sgl, size_t count)
{
	capture->post.address = count ? sgl[0].addr : 0;
	for (size_t i = 0; i < count; i++)
		add_buffer(capture, sgl[i].addr, sgl[i].length);
}

static void log_send_wr(const struct ibv_qp *qp, uint64_t wr_id, struct capture *capture)
{
	struct srdlab_post *post = &capture->post;

	memcpy(post->header, capture->start, sizeof(post->header));
	if (post->op == SRDLAB_OP_SEND && qp->qp_type != IBV_QPT_UD)
		post->packet_type = sim_packet_type_of(capture->start, post->length, sim_tap_get_qkey(qp));
	sim_tap_wr_posted(qp->send_cq, wr_id, post);
}

/* ibv_post_send() and ibv_post_recv() */

static void log_receives(uint32_t qpn, const struct ibv_recv_wr *first, const struct ibv_recv_wr *failed)
{
	const struct srdlab_post common = new_post(qpn, new_batch());

	for (const struct ibv_recv_wr *wr = first; wr && wr != failed; wr = wr->next) {
		struct capture capture = { .post = common };

		capture.post.receive = true;
		add_sgl(&capture, wr->sg_list, wr->num_sge);
		sim_tap_log(sim_tap_get(), &capture.post);
	}
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	const int error = context_driver.post_recv(qp, first, bad);

	if (!sim_tap_cq_is_ignored(qp->send_cq))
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

	if (sim_tap_cq_is_ignored(qp->send_cq))
		return context_driver.post_send(qp, first, bad);
	for (const struct ibv_send_wr *wr = first; wr; wr = wr->next) {
		struct capture capture = { .post = common };

		capture.post.op = op_of(wr->opcode);
		add_sgl(&capture, wr->sg_list, wr->num_sge);
		if (qp->qp_type == IBV_QPT_UD || qp->qp_type == IBV_QPT_DRIVER) {
			capture.post.peer_qpn = wr->wr.ud.remote_qpn;
			sim_tap_get_peer(wr->wr.ud.ah, &capture.post);
		} else {
			sim_tap_get_peer(qp, &capture.post);
		}
		log_send_wr(qp, wr->wr_id, &capture);
	}
	error = context_driver.post_send(qp, first, bad);
	for (const struct ibv_send_wr *wr = error ? *bad : NULL; wr; wr = wr->next)
		sim_tap_wr_completed(qp->send_cq, wr->wr_id, true, STATUS_FLUSHED);
	return error;
}

/* ibv_wr_*() */

static void begin_wr(const struct ibv_qp_ex *qp, enum srdlab_op op)
{
	pthread_mutex_lock(&open_wrs_lock);
	if (open_wr_count == open_wr_capacity) {
		open_wr_capacity = MAX(2 * open_wr_capacity, 64);
		open_wrs = reallocarray(open_wrs, open_wr_capacity, sizeof(*open_wrs));
		if (!open_wrs)
			abort();
	}
	open_wrs[open_wr_count] =
		(struct open_wr){ &qp->qp_base, qp->wr_id, { .post = new_post(qp->qp_base.qp_num, 0) } };
	open_wrs[open_wr_count++].capture.post.op = op;
	pthread_mutex_unlock(&open_wrs_lock);
}

/* The QP's latest open work request, or a dummy if its operation is one that the tap does not know. */
static struct capture *lock_open_wr(const struct ibv_qp_ex *qp)
{
	static struct capture dummy;

	pthread_mutex_lock(&open_wrs_lock);
	for (size_t i = open_wr_count; i--;)
		if (open_wrs[i].qp == &qp->qp_base)
			return &open_wrs[i].capture;
	return &dummy;
}

static void unlock_open_wr(void)
{
	pthread_mutex_unlock(&open_wrs_lock);
}

static void wr_send(struct ibv_qp_ex *qp)
{
	begin_wr(qp, SRDLAB_OP_SEND);
	sim_tap_originals(qp)->qp.wr_send(qp);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 immediate)
{
	begin_wr(qp, SRDLAB_OP_SEND);
	sim_tap_originals(qp)->qp.wr_send_imm(qp, immediate);
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
	begin_wr(qp, SRDLAB_OP_READ);
	sim_tap_originals(qp)->qp.wr_rdma_read(qp, key, address);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t key, uint64_t address)
{
	begin_wr(qp, SRDLAB_OP_WRITE);
	sim_tap_originals(qp)->qp.wr_rdma_write(qp, key, address);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, __be32 immediate)
{
	begin_wr(qp, SRDLAB_OP_WRITE_IMM);
	sim_tap_originals(qp)->qp.wr_rdma_write_imm(qp, key, address, immediate);
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t key, uint64_t address, uint32_t length)
{
	add_sgl(lock_open_wr(qp), &(struct ibv_sge){ address, length, key }, 1);
	unlock_open_wr();
	sim_tap_originals(qp)->qp.wr_set_sge(qp, key, address, length);
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *sgl)
{
	add_sgl(lock_open_wr(qp), sgl, count);
	unlock_open_wr();
	sim_tap_originals(qp)->qp.wr_set_sge_list(qp, count, sgl);
}

static void wr_set_inline_data(struct ibv_qp_ex *qp, void *data, size_t length)
{
	add_buffer(lock_open_wr(qp), (uintptr_t)data, length);
	unlock_open_wr();
	sim_tap_originals(qp)->qp.wr_set_inline_data(qp, data, length);
}

static void wr_set_inline_data_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_data_buf *buffers)
{
	struct capture *capture = lock_open_wr(qp);

	for (size_t i = 0; i < count; i++)
		add_buffer(capture, (uintptr_t)buffers[i].addr, buffers[i].length);
	unlock_open_wr();
	sim_tap_originals(qp)->qp.wr_set_inline_data_list(qp, count, buffers);
}

static void wr_set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	struct srdlab_post *post = &lock_open_wr(qp)->post;

	post->peer_qpn = qpn;
	sim_tap_get_peer(ah, post);
	unlock_open_wr();
	sim_tap_originals(qp)->qp.wr_set_ud_addr(qp, ah, qpn, qkey);
}

static void log_batch(const struct ibv_qp *qp)
{
	const struct srdlab_post common = new_post(qp->qp_num, new_batch());

	pthread_mutex_lock(&open_wrs_lock);
	for (struct open_wr *wr = open_wrs; wr < open_wrs + open_wr_count; wr++) {
		if (wr->qp != qp)
			continue;
		wr->capture.post.time_ns = common.time_ns;
		wr->capture.post.batch = common.batch;
		log_send_wr(qp, wr->wr_id, &wr->capture);
	}
	pthread_mutex_unlock(&open_wrs_lock);
}

/* Drops the QP's logged work requests, or its unlogged ones. Another thread may have opened its next batch already. */
static void drop_batch(const struct ibv_qp *qp, bool logged, bool failed)
{
	size_t kept = 0;

	pthread_mutex_lock(&open_wrs_lock);
	for (const struct open_wr *wr = open_wrs; wr < open_wrs + open_wr_count; wr++) {
		if (wr->qp != qp || logged != !!wr->capture.post.batch)
			open_wrs[kept++] = *wr;
		else if (failed)
			sim_tap_wr_completed(qp->send_cq, wr->wr_id, true, STATUS_FLUSHED);
	}
	open_wr_count = kept;
	pthread_mutex_unlock(&open_wrs_lock);
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	int error;

	log_batch(&qp->qp_base);
	error = sim_tap_originals(qp)->qp.wr_complete(qp);
	drop_batch(&qp->qp_base, true, error);
	return error;
}

static void wr_abort(struct ibv_qp_ex *qp)
{
	drop_batch(&qp->qp_base, false, false);
	sim_tap_originals(qp)->qp.wr_abort(qp);
}

void sim_tap_hook_qp(struct ibv_qp *qp, struct ibv_qp_ex *extended)
{
	pthread_mutex_lock(&open_wrs_lock);
	WRAP(context_driver, &qp->context->ops, post_send);
	WRAP(context_driver, &qp->context->ops, post_recv);
	WRAP(context_driver, &qp->context->ops, post_srq_recv);
	if (extended && extended->wr_complete != wr_complete) {
		struct ibv_qp_ex *driver = &sim_tap_new_originals(extended)->qp;

		WRAP(*driver, extended, wr_send);
		WRAP(*driver, extended, wr_send_imm);
		WRAP(*driver, extended, wr_rdma_read);
		WRAP(*driver, extended, wr_rdma_write);
		WRAP(*driver, extended, wr_rdma_write_imm);
		WRAP(*driver, extended, wr_set_sge);
		WRAP(*driver, extended, wr_set_sge_list);
		WRAP(*driver, extended, wr_set_inline_data);
		WRAP(*driver, extended, wr_set_inline_data_list);
		WRAP(*driver, extended, wr_set_ud_addr);
		WRAP(*driver, extended, wr_complete);
		WRAP(*driver, extended, wr_abort);
	}
	sim_tap_hook_completions(qp, extended);
	pthread_mutex_unlock(&open_wrs_lock);
}
