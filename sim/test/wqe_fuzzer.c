/*
 * Fuzzes what the card reads from a program's rings. The script posts good WQEs and receive descriptors on two nodes
 * and alters them, rings doorbells wrongly, adds faults, and changes the state of the QPs.
 *
 * Every WQE that the card fetches must complete exactly once, and only memory registered for writing may change.
 */
#include <infiniband/verbs.h>
#include <string.h>

#include "test/fuzzing.h"

#define QKEY 1
#define REGION_SIZE (4 * MTU)
#define UNTOUCHED 0x5a

enum region { WRITABLE, READ_ONLY, REGIONS };

static struct side {
	struct engine *engine;
	struct card *card;
	struct context *context;
	struct qp *qp;
	struct mr *mrs[REGIONS];
	uint32_t keys[REGIONS];
	struct ah *ah; /* for the other side */
	uint16_t ahn, sq_written, rq_written;
	uint32_t cq_read, discarded;
	struct {
		uint8_t before[MTU], regions[REGIONS][REGION_SIZE], after[MTU];
	} memory;
} sides[NODES];

static bool change_state(struct side *side, enum ibv_qp_state state)
{
	static const uint32_t masks[IBV_QPS_ERR + 1] = { [IBV_QPS_INIT] =
								 IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY };
	const bool starts = state == IBV_QPS_RTS && side->qp->state == IBV_QPS_RTR;
	const struct qp_change change = {
		.mask = IBV_QP_STATE | masks[state] |
			(starts ? IBV_QP_SQ_PSN | (side->qp->datagram ? 0 : IBV_QP_RNR_RETRY) : 0),
		.state = state,
		.port = 1,
		.qkey = QKEY,
		.rnr_retry = side == sides ? 2 : RNR_RETRY_FOREVER,
	};

	return !sim_qp_modify(side->engine, side->qp, &change);
}

static void bring_up(struct side *side)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		REQUIRE(change_state(side, state));
}

static void register_memory(struct side *side, struct pd *pd)
{
	memset(&side->memory, UNTOUCHED, sizeof(side->memory));
	for (enum region region = 0; region < REGIONS; region++) {
		const uint64_t address = (uintptr_t)side->memory.regions[region];
		const uint32_t writing = region == WRITABLE ? IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE : 0;
		const struct mr_range range = { address, REGION_SIZE, address,
						.access = IBV_ACCESS_REMOTE_READ | writing };

		REQUIRE(!sim_mr_create(side->engine, side->context, pd, &range, &side->mrs[region]));
		side->keys[region] = side->mrs[region]->lkey;
	}
	/* Each of these bytes is the protocol's version, or one of its packet types. */
	for (size_t i = 0; i < REGION_SIZE; i++)
		side->memory.regions[WRITABLE][i] = i % 2 ? 4 : 64 + i % 16;
}

static void open_side(struct side *side, uint32_t node, uint8_t bits)
{
	const struct cq_config cq = { 8 * DEPTH, sizeof(struct cqe), 2, .with_sgid = true, .event_fd = -1 };
	struct qp_config qp = {
		.limits = { .send_wr = DEPTH, .recv_wr = DEPTH },
		.sq_ring_size = DEPTH * (bits & 1 ? sizeof(struct wqe) : WQE_SIZE),
		.rq_ring_size = DEPTH * sizeof(struct rx_desc),
		.datagram = (bits & 6) == 6,
		.unsolicited_write_recv = bits & 8,
	};
	struct engine *engine = &engines[node];
	struct pd *pd;

	*side = (struct side){ .engine = engine, .card = sim_card_at(the_fabric->model, node, 0) };
	engine->copy_by_syscall = node;
	REQUIRE(!sim_context_create(engine, side->card, 0, &side->context));
	REQUIRE(!sim_pd_create(engine, side->context, &pd));
	REQUIRE(!sim_cq_create(engine, side->context, &cq, &qp.send_cq));
	REQUIRE(!sim_cq_create(engine, side->context, &cq, &qp.recv_cq));
	REQUIRE(!sim_qp_create(engine, side->context, pd, &qp, &side->qp));
	REQUIRE(!sim_ah_create(engine, side->context, pd, sim_card_at(the_fabric->model, !node, 0)->gid, &side->ah));
	side->ahn = side->ah->obj.index;
	register_memory(side, pd);
	bring_up(side);
}

static struct wqe_sge take_sge(const struct side *side, uint32_t length)
{
	const uint8_t bits = take(1);
	const enum region region = bits % 8 ? WRITABLE : READ_ONLY;
	const uint32_t offset = bits & 8 ? REGION_SIZE - length : bits / 16;

	return (struct wqe_sge){ length, side->keys[region], (uintptr_t)side->memory.regions[region] + offset };
}

static void post_wqe(struct side *side, uint8_t changes)
{
	const uint8_t bits = take(1), op = bits % 4 % 3;
	const bool is_inline = (bits & 12) == 12;
	const uint32_t length = is_inline ? take(1) % MAX_WIDE_INLINE : take(1) * (op == WIRE_SEND ? 1 : 3);
	struct wqe wqe = {
		.kind = WQE_VALID | op | (is_inline ? WQE_INLINE : 0) |
			(bits & 16 && op != WIRE_READ ? WQE_HAS_IMM : 0),
		.control = WQE_FIRST | WQE_LAST | side->sq_written / DEPTH % 2,
		.count = is_inline ? length : 1 + (op == WIRE_SEND && bits & 32),
		.ahn = side->ahn,
		.qkey = QKEY,
	};

	if (op == WIRE_SEND) {
		for (size_t i = 0; !is_inline && i < wqe.count; i++)
			wqe.sgl[i] = take_sge(side, length / wqe.count);
	} else {
		wqe.rdma.remote = take_sge(&sides[side == sides], length);
		wqe.rdma.remote.key ^= RKEY_TAG;
		wqe.rdma.local = take_sge(side, length);
	}
	while (changes--)
		alter(&wqe, WQE_SIZE);
	memcpy((char *)side->qp->sq_ring + side->sq_written++ % DEPTH * side->qp->wqe_size, &wqe, side->qp->wqe_size);
	if ((bits & 192) != 192)
		store_release(&side->qp->doorbells->sq, side->sq_written);
}

static void post_receive(struct side *side, uint8_t changes)
{
	struct rx_desc *ring = (struct rx_desc *)((char *)side->qp->doorbells + side->card->rq_offset), *desc;
	const uint8_t bits = take(1);

	for (int left = bits % MAX_RECV_SGE; left >= 0; left--) {
		const struct wqe_sge sge = take_sge(side, bits & 128 ? bits % 128 : MTU + UD_PREFIX);

		desc = &ring[side->rq_written++ % DEPTH];
		*desc = (struct rx_desc){ sge.address, 0, sge.length, sge.key | (left ? 0 : RX_DESC_LAST) };
		for (; changes && (!left || bits & 64); changes--)
			alter(desc, sizeof(*desc));
	}
	store_release(&side->qp->doorbells->rq, side->rq_written);
}

static void read_completions(struct side *side)
{
	const struct cq *cq = side->qp->send_cq;
	const struct cqe *entry;

	while (entry = (const struct cqe *)cq->rings + side->cq_read % cq->depth,
	       (entry->flags & CQE_PHASE) != (side->cq_read / cq->depth & 1)) {
		REQUIRE(entry->flags & CQE_SEND_QUEUE && entry->status <= STATUS_FEATURE_MISMATCH);
		REQUIRE(++side->cq_read + side->discarded <= side->qp->sequence);
	}
}

static void reset(struct side *side)
{
	REQUIRE(change_state(side, IBV_QPS_RESET));
	read_completions(side);
	side->discarded = side->qp->sequence - side->cq_read;
	side->sq_written = side->rq_written = 0;
	bring_up(side);
}

static void destroy_in_use(struct side *side, uint8_t what)
{
	if (what < REGIONS && side->mrs[what]) {
		sim_mr_destroy(side->engine, side->card, side->mrs[what]);
		side->mrs[what] = NULL;
	} else if (what == REGIONS && side->ah) {
		sim_ah_destroy(side->engine, side->card, side->ah);
		side->ah = NULL;
	}
}

static void interfere(struct side *side, uint8_t bits)
{
	const uint8_t detail = bits / 8;
	struct srdlab_qp_state states[NODES];

	switch (bits % 8) {
	case 0:
		store_release(&side->qp->doorbells->sq, side->sq_written += detail - 4);
		break;
	case 1:
		store_release(&side->qp->doorbells->rq, side->rq_written += detail);
		break;
	case 2:
		if (detail % (IBV_QPS_ERR + 1) == IBV_QPS_RESET)
			reset(side);
		else
			change_state(side, detail % (IBV_QPS_ERR + 1));
		break;
	case 3:
		destroy_in_use(side, detail % 4);
		break;
	case 4:
		add_some_fault();
		break;
	case 5:
		if (srdlab_fault_remove(the_fabric, detail % 4))
			srdlab_fault_release(the_fabric);
		break;
	case 6:
		REQUIRE(srdlab_list_qps(the_fabric, states, NODES) == NODES);
		break;
	default:
		srdlab_advance_clock(the_fabric, 1ULL << detail);
	}
}

static void check_untouched(const uint8_t *bytes, size_t size)
{
	REQUIRE(bytes[0] == UNTOUCHED && !memcmp(bytes, bytes + 1, size - 1));
}

static void close_side(struct side *side)
{
	REQUIRE(change_state(side, IBV_QPS_ERR));
	/* Of all faults, only a stall can keep a flushed work request waiting. */
	while (side->engine->waiting.occupied) {
		srdlab_fault_release(the_fabric);
		sim_engine_step(side->engine);
		read_completions(side);
	}
	read_completions(side);
	REQUIRE(side->cq_read + side->discarded == side->qp->sequence);
	sim_context_destroy(side->engine, side->context);
	check_untouched(side->memory.before, MTU);
	check_untouched(side->memory.regions[READ_ONLY], REGION_SIZE);
	check_untouched(side->memory.after, MTU);
}

void play_script(void)
{
	const uint8_t shapes = take(1);

	for (uint32_t node = 0; node < NODES; node++)
		open_side(&sides[node], node, shapes >> 4 * node);
	while (script_has_more()) {
		const uint8_t bits = take(1), action = bits % 8, changes = bits & 64 ? 1 + bits / 128 : 0;
		struct side *side = &sides[bits / 8 % NODES];

		if (action < 4)
			post_wqe(side, changes);
		else if (action < 6)
			post_receive(side, changes);
		else if (action == 6)
			interfere(side, take(1));
		if ((bits & 48) != 48)
			sim_engine_step(side->engine);
		read_completions(side);
	}
	for (uint32_t node = 0; node < NODES; node++)
		close_side(&sides[node]);
}
