#include "test/bench.h"

#include <errno.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define QKEY 1
#define FULL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)

const struct srdlab_profile bench_profile = {
	.device_id = 0xefa2,
	.sub_cqs = 1,
	.max_contexts = 4,
	.max_pd = 4,
	.max_ah = 4,
	.max_qp = 16,
	.max_cq = 4,
	.max_cqe = 1024,
	.max_mr = 4,
	.max_mr_size = 1 << 30,
	.max_mr_pages = 1 << 20,
	.max_sq_wr = BENCH_DEPTH,
	.max_rq_wr = BENCH_DEPTH,
	.max_sq_sge = 2,
	.max_rq_sge = 3,
	.max_llq_size = BENCH_DEPTH * WQE_SIZE,
	.mtu = BENCH_SLOT_SIZE,
	.max_rdma_size = 1 << 30,
	.rdma_read = true,
	.rdma_write = true,
	.rnr_retry = true,
	.rnr_delay_ns = BENCH_RNR_DELAY_NS,
	.transport_timeout_ns = BENCH_TIMEOUT_NS,
};

static void bring_up(struct side *side)
{
	const struct qp_change steps[] = {
		{ IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY, IBV_QPS_INIT, .port = 1, .qkey = QKEY },
		{ IBV_QP_STATE, .state = IBV_QPS_RTR },
		{ IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY, .state = IBV_QPS_RTS, .rnr_retry = 2 },
	};

	for (size_t i = 0; i < ARRAY_SIZE(steps); i++)
		assert_int_equal(sim_qp_modify(&side->engine, side->qp, &steps[i]), 0);
}

void side_open(struct side *side, struct srdlab_fabric *fabric, uint32_t node)
{
	const struct cq_config cq = { 1024, sizeof(struct cqe), 1, .event_fd = -1 };
	const uint64_t address = (uintptr_t)side->memory;
	const struct mr_range range = { address, sizeof(side->memory), address, .access = FULL_ACCESS };
	struct qp_config qp = {
		.limits = { .send_wr = BENCH_DEPTH, .recv_wr = BENCH_DEPTH },
		.sq_ring_size = BENCH_DEPTH * WQE_SIZE,
		.rq_ring_size = BENCH_DEPTH * sizeof(struct rx_desc),
	};
	struct engine *engine = &side->engine;
	struct context *context;
	struct pd *pd;

	sim_engine_init(engine, fabric->model, sim_attach_process(fabric->model, node), node);
	assert_int_equal(sim_context_create(engine, sim_card_at(fabric->model, node, 0), 0, &context), 0);
	assert_int_equal(sim_pd_create(engine, context, &pd), 0);
	assert_int_equal(sim_cq_create(engine, context, &cq, &qp.send_cq), 0);
	qp.recv_cq = qp.send_cq;
	assert_int_equal(sim_qp_create(engine, context, pd, &qp, &side->qp), 0);
	assert_int_equal(sim_mr_create(engine, context, pd, &range, &side->mr), 0);
	assert_int_equal(sim_ah_create(engine, context, pd, sim_card_at(fabric->model, !node, 0)->gid, &side->ah), 0);
	side->sq_written = side->rq_written = side->cq_read = 0;
	bring_up(side);
}

int bench_set_up(void **state)
{
	const struct srdlab_profile profiles[] = { bench_profile, bench_profile };
	const struct srdlab_config config = { .nodes = 2, .nics = 1, .profiles = profiles, .virtual_clock = true };
	struct bench *bench = calloc(1, sizeof(*bench));

	*state = bench;
	if (!bench || srdlab_create(&config, &bench->fabric))
		return -1;
	side_open(&bench->sides[0], bench->fabric, 0);
	side_open(&bench->sides[1], bench->fabric, 1);
	return 0;
}

int bench_tear_down(void **state)
{
	struct bench *bench = *state;

	/* glibc keeps a list of the robust mutexes that a thread holds. */
	for (size_t i = 0; i < ARRAY_SIZE(bench->sides); i++)
		sim_process_unlock_slot(bench->sides[i].engine.self);
	srdlab_close(bench->fabric);
	free(bench);
	return 0;
}

void side_post_receive(struct side *side, uint16_t id)
{
	struct rx_desc *ring = (struct rx_desc *)((char *)side->qp->doorbells + side->qp->card->rq_offset);

	ring[side->rq_written++ % BENCH_DEPTH] =
		(struct rx_desc){ (uintptr_t)side->memory[id], id, BENCH_SLOT_SIZE, side->mr->lkey | RX_DESC_LAST };
	store_release(&side->qp->doorbells->rq, side->rq_written);
}

static struct wqe next_wqe(const struct side *side, enum wire_op op)
{
	return (struct wqe){
		.kind = WQE_VALID | op,
		.control = WQE_FIRST | WQE_LAST | side->sq_written / BENCH_DEPTH % 2,
		.count = 1,
		.ahn = side->ah->obj.index,
		.qkey = QKEY,
	};
}

static void post(struct side *side, const struct wqe *wqe)
{
	memcpy((char *)side->qp->sq_ring + side->sq_written++ % BENCH_DEPTH * WQE_SIZE, wqe, WQE_SIZE);
	store_release(&side->qp->doorbells->sq, side->sq_written);
}

void side_post_send(struct side *side, uint16_t id, uint32_t length)
{
	struct wqe wqe = next_wqe(side, WIRE_SEND);

	wqe.id = id;
	wqe.sgl[0] = (struct wqe_sge){ length, side->mr->lkey, (uintptr_t)side->memory[id] };
	post(side, &wqe);
}

void side_post_rdma(struct side *side, const struct side *target, enum wire_op op, uint32_t offset, uint32_t length)
{
	struct wqe wqe = next_wqe(side, op);

	wqe.rdma.local = (struct wqe_sge){ length, side->mr->lkey, (uintptr_t)side->memory + offset };
	wqe.rdma.remote = (struct wqe_sge){ length, target->mr->lkey ^ RKEY_TAG, (uintptr_t)target->memory + offset };
	post(side, &wqe);
}

const struct cqe *side_next_completion(struct side *side)
{
	const struct cq *cq = side->qp->send_cq;
	const struct cqe *entry = (const struct cqe *)cq->rings + side->cq_read % cq->depth;

	if ((entry->flags & CQE_PHASE) == (side->cq_read / cq->depth & 1))
		return NULL;
	store_release(cq->doorbell, ++side->cq_read & UINT16_MAX);
	return entry;
}

void side_expect_completion(struct side *side, uint16_t id, enum status status)
{
	const struct cqe *entry = side_next_completion(side);

	assert_non_null(entry);
	assert_int_equal(entry->id, id);
	assert_int_equal(entry->status, status);
}

void bench_need_robust_lists(void)
{
	void *head;
	size_t length;

	if (syscall(SYS_get_robust_list, 0, &head, &length) && errno == ENOSYS) {
		print_message("needs robust futexes, which qemu-user lacks\n");
		skip();
	}
}
