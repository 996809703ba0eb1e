#include "device/engine.h"

#include <infiniband/verbs.h>
#include <string.h>

#include "device/misuse.h"
#include "fault/fault.h"
#include "trace/trace.h"

/* A queue that has been empty for this many sweeps is idle. */
#define SWEEPS_UNTIL_IDLE 1024

void engine_init(struct engine *engine, struct fabric *fabric, struct process *self, uint32_t node)
{
	memset(engine, 0, sizeof(*engine));
	engine->fabric = fabric;
	engine->self = self;
	engine->number = process_number(fabric, self);
	engine->node = node;
	engine->next_due_ns = NEVER;
	engine->round = 1;
	TAILQ_INIT(&engine->waiting);
	trace_fault_in(fabric);
}

/* Does the work of the request's current stage. False if it has to wait. */
static inline bool run_stage(struct engine *engine, struct request *request)
{
	switch (request->stage) {
	case STAGE_FETCHED:
		return request_transmit(engine, request);
	case STAGE_ON_WIRE:
		return request->op == SRDLAB_OP_SEND ? receive_deliver(engine, request) : rdma_arrive(engine, request);
	case STAGE_REFUSED:
		return request_retry(request);
	case STAGE_ACCEPTED:
		return rdma_move(engine, request);
	case STAGE_PLACED:
		return request->op == SRDLAB_OP_WRITE_IMM ? receive_deliver(engine, request) :
							    request_end(request, STATUS_OK);
	default:
		return request_complete(engine, request);
	}
}

static void note_due(struct engine *engine, uint64_t due_ns)
{
	if (due_ns < load_relaxed(&engine->next_due_ns))
		store_relaxed(&engine->next_due_ns, due_ns);
}

static void park(struct engine *engine, struct request *request)
{
	if (!request->queued) {
		request->queued = true;
		TAILQ_INSERT_TAIL(&engine->waiting, request, link);
		store_relaxed(&engine->has_waiting, true);
	}
	note_due(engine, request->due_ns);
}

void engine_retire(struct engine *engine, struct request *request)
{
	if (request->queued) {
		TAILQ_REMOVE(&engine->waiting, request, link);
		store_relaxed(&engine->has_waiting, !TAILQ_EMPTY(&engine->waiting));
		rdma_abandon_copy(engine, request);
		if (request->qp->stalled == request) {
			request->qp->stalled = NULL;
			engine->revisit = true;
			note_due(engine, 0);
		}
	}
	request_free(request);
}

/* Inlined for both values of with_faults, so that the healthy path has no trace of them. */
static inline __attribute__((always_inline)) void advance(struct engine *engine, struct request *request,
							  bool with_faults)
{
	while (request->stage != STAGE_COMPLETED) {
		if ((with_faults && !fault_admit(engine, request)) || !run_stage(engine, request)) {
			park(engine, request);
			return;
		}
	}
	engine_retire(engine, request);
}

static void advance_with_faults(struct engine *engine, struct request *request)
{
	advance(engine, request, true);
}

void engine_abort(struct engine *engine, struct request *request, enum status status)
{
	if (request->stage != STAGE_ACKNOWLEDGED)
		request_end(request, status);
	request_complete(engine, request);
	engine_retire(engine, request);
}

/* One pass over the waiting list, cut short when an earlier request has become due. */
static bool resume_round(struct engine *engine)
{
	const uint64_t now_ns = fabric_now_ns(engine->fabric);
	bool moved = false;

	engine->round++;
	engine->revisit = false;
	store_relaxed(&engine->fault_epoch_seen, load_acquire(&engine->fabric->fault_epoch));
	store_relaxed(&engine->next_due_ns, NEVER);

	for_each_waiting(engine, request, next) {
		struct request *chosen = fault_choose_to_resume(engine, request, now_ns);

		if (!chosen) {
			note_due(engine, request->due_ns);
			continue;
		}
		advance_with_faults(engine, chosen);
		moved |= chosen->wait != SRDLAB_WAIT_ROOM && chosen->wait != SRDLAB_WAIT_COPY;
		engine->revisit |= chosen != request;
		if (engine->revisit)
			break;
	}
	return moved;
}

static bool resume(struct engine *engine)
{
	const bool was_careful = engine->careful;
	bool moved = false;

	/* A buffer that faults have kept waiting may well be gone. */
	engine->careful |= load_relaxed(&engine->fabric->rule_count) != 0;
	do
		moved |= resume_round(engine);
	while (engine->revisit);
	engine->careful = was_careful;
	return moved;
}

/* libefa splits its batches correctly, and the model sees only the last of their doorbells. */
static bool check_batch(struct engine *engine, struct qp *qp, uint32_t batch)
{
	const uint64_t limit = qp->card->profile.max_tx_batch * WQE_SIZE / qp->wqe_size;
	const struct culprit culprit = { qp->card, qp, qp->sequence + 1, false };

	if (batch > qp->sq_depth) {
		misuse(engine, &culprit, MISUSE_OVERSIZED_BATCH, "a doorbell announced %u requests on a ring of %u",
		       batch, qp->sq_depth);
		return false;
	}
	if (limit && batch > limit && !load_relaxed(&qp->posts_by_verbs))
		misuse(engine, &culprit, MISUSE_OVERSIZED_BATCH,
		       "a doorbell announced %u requests; the card takes %u at once", batch, (uint32_t)limit);
	return true;
}

bool engine_ring(struct engine *engine, struct qp *qp)
{
	const uint16_t rung = load_acquire(&qp->doorbells->sq);
	const uint16_t batch = rung - qp->sq_fetched;
	const uint32_t state = load_relaxed(&qp->state);
	struct request *request;

	if (!batch || (state != IBV_QPS_RTS && state != IBV_QPS_ERR))
		return false;
	if (unlikely(batch > 1) && !check_batch(engine, qp, batch)) {
		qp->sq_fetched = rung;
		return true;
	}
	trace_expect_packet(engine->fabric);
	while (qp->sq_fetched != rung && (request = request_fetch(engine, qp))) {
		if (unlikely(load_relaxed(&engine->fabric->active_rules) | (uintptr_t)qp->stalled) &&
		    fault_concerns(engine, request)) {
			advance_with_faults(engine, request);
			if (engine->revisit)
				resume(engine);
		} else {
			advance(engine, request, false);
		}
	}
	if (engine->cold_qp)
		receive_warm(engine);
	return true;
}

bool engine_ring_all(struct engine *engine)
{
	bool found = false;
	struct qp *qp;

	LIST_FOREACH(qp, &engine->qps, link)
		found |= engine_ring(engine, qp);
	return found;
}

static bool sweep_queue(struct engine *engine, struct qp *qp)
{
	if (load_relaxed(&qp->posts_by_verbs) || !engine_ring(engine, qp))
		return false;
	qp->rung_in_sweep = engine->sweeps;
	LIST_REMOVE(qp, link);
	LIST_INSERT_HEAD(&engine->qps, qp, link);
	return true;
}

bool engine_sweep(struct engine *engine)
{
	struct qp *qp = LIST_FIRST(&engine->qps), *next;
	bool found = false;

	engine->sweeps++;
	for (; qp && engine->sweeps - qp->rung_in_sweep < SWEEPS_UNTIL_IDLE; qp = next) {
		next = LIST_NEXT(qp, link);
		found |= sweep_queue(engine, qp);
	}
	qp = engine->next_to_sweep ?: qp;
	if (!qp)
		return found;
	engine->next_to_sweep = LIST_NEXT(qp, link);
	return sweep_queue(engine, qp) || found;
}

bool engine_place(struct engine *engine)
{
	const uint64_t start = load_relaxed(&engine->self->inbox_head);
	const struct record *record;
	uint64_t taken = 0;

	/* One lap takes all that was there at the start; a fast sender must not keep the caller here. */
	while (taken < INBOX_SIZE && (record = inbox_peek(engine->fabric, engine->self))) {
		if (record->kind == RECORD_ARRIVAL)
			receive_place(engine, record);
		else
			rdma_serve_copy(engine, record);
		inbox_consume(engine->self, record);
		taken = load_relaxed(&engine->self->inbox_head) - start;
	}
	return taken;
}

bool engine_progress(struct engine *engine)
{
	bool found = engine_place(engine);

	if (load_relaxed(&engine->has_waiting) && engine_has_work(engine))
		found |= resume(engine);
	return found;
}

bool engine_step(struct engine *engine)
{
	bool found = engine_progress(engine);
	struct cq *cq;

	found |= engine_ring_all(engine);
	found |= engine_place(engine);
	LIST_FOREACH(cq, &engine->cqs, link)
		cq_notify(engine->fabric, cq);
	return found;
}
