#include "device/engine.h"

#include <infiniband/verbs.h>
#include <string.h>

#include "device/bounce.h"
#include "device/comp_cntr.h"
#include "device/faults.h"
#include "device/misuse.h"
#include "device/reset.h"
#include "device/tracepoints.h"

/* A queue that has been empty for this many scans is idle. */
#define SCANS_UNTIL_IDLE 1024
/* Idle queues that are not watched are scanned so many at a time, which saves most polls the lock. */
#define IDLE_BATCH 8

static void note_inbox_head(struct engine *engine, uint64_t head)
{
	store_relaxed(&engine->next_entry, sim_inbox_entry_at(engine->segments, head));
	store_relaxed(&engine->next_stamp_base, sim_inbox_stamp_base(engine->model, head));
}

void sim_engine_init(struct engine *engine, struct model *model, struct process *self, uint32_t node)
{
	memset(engine, 0, sizeof(*engine));
	engine->model = model;
	engine->fabric = &model->fabric;
	engine->self = self;
	engine->number = sim_process_number(&model->fabric, self);
	engine->node = node;
	engine->inbox = sim_inbox_by_number(model, engine->number);
	engine->segments = sim_segment_at(model, 0);
	note_inbox_head(engine, load_relaxed(&engine->inbox->head));
	engine->round = 1;
	sim_wait_queue_init(&engine->waiting);
	sim_trace_populate(&model->fabric, &model->trace);
}

static bool is_busy(const struct engine *engine, const struct qp *qp)
{
	return qp && engine->scans - qp->last_busy_scan < SCANS_UNTIL_IDLE;
}

/* A poll in another thread may meanwhile miss a doorbell, which its next poll then sees. */
static void choose_watched(struct engine *engine)
{
	const bool all_fit = engine->qp_count <= MAX_WATCHED_SQS;
	struct qp *qp = LIST_FIRST(&engine->qps);
	size_t count = 0;

	/* In a deterministic run, every poll's turn in the engine is part of the schedule. */
	if (engine->fabric->virtual_clock) {
		store_relaxed(&engine->polls_per_scan, qp != NULL);
		return;
	}
	for (; qp && count < MAX_WATCHED_SQS && (all_fit || is_busy(engine, qp)); qp = LIST_NEXT(qp, link), count++) {
		store_relaxed(&engine->watched[count].fetched, (const _Atomic uint16_t *)&qp->sq_fetched);
		store_release(&engine->watched[count].doorbell, &qp->doorbells->sq);
	}
	if (count < MAX_WATCHED_SQS)
		store_relaxed(&engine->watched[count].doorbell, NULL);
	store_relaxed(&engine->polls_per_scan, !qp ? 0 : is_busy(engine, qp) ? 1 : IDLE_BATCH);
}

void sim_engine_add_qp(struct engine *engine, struct qp *qp)
{
	LIST_INSERT_HEAD(&engine->qps, qp, link);
	engine->qp_count++;
	choose_watched(engine);
}

void sim_engine_remove_qp(struct engine *engine, struct qp *qp)
{
	LIST_REMOVE(qp, link);
	engine->qp_count--;
	engine->next_to_scan = NULL;
	engine->prefetch_qp = NULL;
	choose_watched(engine);
}

/* Only start() is worth an inlined copy. */
static __attribute__((noinline)) bool deliver(struct engine *engine, struct work_request *wr)
{
	return sim_rq_deliver(engine, wr);
}

/* Runs the handler of the work request's state. False if the work request has to wait. */
static inline bool run_state(struct engine *engine, struct work_request *wr)
{
	switch (wr->state) {
	case WR_FETCHED:
		return sim_sq_transmit(engine, wr);
	case WR_ON_WIRE:
		return wr->op == SRDLAB_OP_SEND ? deliver(engine, wr) : sim_rdma_accept(engine, wr);
	case WR_RNR_BACKOFF:
		return sim_wire_retransmit(wr);
	case WR_ACCEPTED:
		return sim_rdma_copy(engine, wr);
	case WR_PLACED:
		return wr->op == SRDLAB_OP_WRITE_IMM ? deliver(engine, wr) : sim_comp_cntr_finish_rdma(engine, wr);
	default:
		return sim_sq_complete(engine, wr);
	}
}

void sim_engine_retire(struct engine *engine, struct work_request *wr)
{
	if (wr->wait.queued) {
		sim_wait_queue_remove(&engine->waiting, wr);
		sim_bounce_release(engine, wr);
	}
	sim_wr_free(wr);
}

/* Inlined for both values of with_faults, so that the healthy path looks at no rule. */
static ALWAYS_INLINE void advance(struct engine *engine, struct work_request *wr, bool with_faults)
{
	while (wr->state != WR_COMPLETED) {
		if ((with_faults && !sim_faults_admit(engine, wr)) || !run_state(engine, wr)) {
			sim_wait_queue_add(&engine->waiting, wr);
			return;
		}
	}
	sim_engine_retire(engine, wr);
}

void sim_engine_advance(struct engine *engine, struct work_request *wr)
{
	advance(engine, wr, true);
}

static __attribute__((noinline)) void advance_without_faults(struct engine *engine, struct work_request *wr)
{
	advance(engine, wr, false);
}

/* Takes a new work request that no rule concerns. For a good send, this is advance() with its states in a row. */
static ALWAYS_INLINE void start(struct engine *engine, struct work_request *wr)
{
	if (unlikely(wr->op != SRDLAB_OP_SEND || wr->status != STATUS_OK))
		advance_without_faults(engine, wr);
	else if (sim_sq_transmit(engine, wr) && sim_rq_deliver(engine, wr) && sim_sq_complete(engine, wr))
		sim_wr_free(wr);
	else
		sim_wait_queue_add(&engine->waiting, wr);
}

void sim_engine_abort(struct engine *engine, struct work_request *wr, enum status status)
{
	if (wr->state != WR_ACKED)
		sim_wr_finish(wr, status);
	sim_sq_complete(engine, wr);
	sim_engine_retire(engine, wr);
}

/* The most WQEs that the card takes with one doorbell. A card that has a min_sq_wr never takes a whole ring. */
static uint32_t max_batch(const struct qp *qp)
{
	const struct srdlab_profile *profile = &qp->card->profile;
	const uint32_t by_ring = qp->sq_depth - (profile->min_sq_wr > 0);

	return profile->max_tx_batch ? MIN(profile->max_tx_batch * WQE_SIZE / qp->wqe_size, by_ring) : by_ring;
}

/* libefa and libfabric's providers split a batch with doorbells in quick succession, and the model sees the last. */
static bool splits_its_batches(const struct engine *engine, const struct qp *qp)
{
	return !sim_ring_is_direct(&qp->sq_access) || qp->send_cq->read_by_provider ||
	       load_relaxed(&engine->model->nodes[engine->node].uses_efa_provider);
}

/* False if the doorbell is nonsense. */
static bool check_batch(struct engine *engine, struct qp *qp, uint32_t batch)
{
	const struct misuse_site site = { qp->card, qp, qp->sequence + 1, false };

	if (batch > qp->sq_depth) {
		sim_report_misuse(engine, &site, MISUSE_OVERSIZED_BATCH,
				  "a doorbell announced %u requests on a ring of %u", batch, qp->sq_depth);
		return false;
	}
	if (!splits_its_batches(engine, qp) && batch > max_batch(qp))
		sim_report_misuse(engine, &site, MISUSE_OVERSIZED_BATCH,
				  "a doorbell announced %u requests; the card takes %u at once", batch, max_batch(qp));
	return true;
}

bool sim_engine_process_sq(struct engine *engine, struct qp *qp)
{
	const uint16_t rung = load_acquire(&qp->doorbells->sq);
	const uint16_t batch = rung - qp->sq_fetched;
	const uint32_t state = load_relaxed(&qp->state);
	struct work_request *wr;

	if (!batch || (state != IBV_QPS_RTS && state != IBV_QPS_ERR))
		return false;
	if (unlikely(batch > 1) && !check_batch(engine, qp, batch)) {
		qp->sq_phase ^= (qp->sq_fetched ^ rung) & qp->sq_depth ? WQE_PHASE : 0;
		qp->sq_fetched = rung;
		return true;
	}
	sim_trace_prefetch(engine->fabric, &engine->model->trace);
	while (qp->sq_fetched != rung && (wr = sim_sq_fetch(engine, qp))) {
		if (unlikely(load_relaxed(&engine->model->rules.active) | (uintptr_t)qp->stalled) &&
		    (engine->model->wire || sim_faults_concern(engine, wr))) {
			sim_engine_advance(engine, wr);
			if (engine->waiting.rescan)
				sim_wait_queue_resume(engine);
		} else {
			start(engine, wr);
		}
	}
	if (engine->prefetch_qp)
		sim_rq_prefetch(engine);
	return true;
}

bool sim_engine_process_all_sqs(struct engine *engine)
{
	bool found = false;
	struct qp *qp;

	LIST_FOREACH(qp, &engine->qps, link)
		found |= sim_engine_process_sq(engine, qp);
	return found;
}

static ALWAYS_INLINE bool process_direct_sq(struct engine *engine, struct qp *qp)
{
	return (uint16_t)load_relaxed(&qp->doorbells->sq) != qp->sq_fetched && sim_ring_is_direct(&qp->sq_access) &&
	       sim_engine_process_sq(engine, qp);
}

static ALWAYS_INLINE bool scan_sq(struct engine *engine, struct qp *qp)
{
	if (!process_direct_sq(engine, qp))
		return false;
	qp->last_busy_scan = engine->scans;
	if (qp != LIST_FIRST(&engine->qps)) {
		LIST_REMOVE(qp, link);
		LIST_INSERT_HEAD(&engine->qps, qp, link);
	}
	return true;
}

static __attribute__((noinline)) bool scan_busy_and_some_idle(struct engine *engine)
{
	const uint32_t polls = MIN(load_relaxed(&engine->polls_since_scan), load_relaxed(&engine->polls_per_scan));
	struct qp *qp = LIST_FIRST(&engine->qps), *next;
	bool found = false;

	engine->scans++;
	store_relaxed(&engine->polls_since_scan, 0);
	for (; is_busy(engine, qp); qp = next) {
		next = LIST_NEXT(qp, link);
		found |= scan_sq(engine, qp);
	}
	qp = engine->next_to_scan ?: qp;
	for (uint32_t left = MAX(polls, 1); qp && left; left--, qp = next) {
		next = engine->next_to_scan = LIST_NEXT(qp, link);
		found |= scan_sq(engine, qp);
	}
	choose_watched(engine);
	return found;
}

ALWAYS_INLINE bool sim_engine_scan_sqs(struct engine *engine)
{
	bool found = false;
	struct qp *qp;

	if (unlikely(load_relaxed(&engine->polls_per_scan)))
		return scan_busy_and_some_idle(engine);
	LIST_FOREACH(qp, &engine->qps, link)
		found |= process_direct_sq(engine, qp);
	return found;
}

static __attribute__((cold, noinline)) void serve_rare_entry(struct engine *engine, const struct inbox_entry *entry)
{
	if (entry->kind == INBOX_WRITE_PLACED)
		sim_comp_cntr_count_write(engine, entry);
	else
		sim_rdma_serve_copy(engine, entry);
}

/* Returns whether it has ended at a jump. */
static ALWAYS_INLINE bool drain_segment(struct engine *engine, uint64_t *head)
{
	uint64_t stamp;

	while ((stamp = sim_engine_next_stamp(engine)) == STAMP_ENTRY) {
		const struct inbox_entry *entry = load_relaxed(&engine->next_entry);

		if (entry->kind == INBOX_RECV)
			sim_rq_place(engine, entry);
		else
			serve_rare_entry(engine, entry);
		*head += entry->size;
		note_inbox_head(engine, *head);
		sim_inbox_consume(engine->inbox, *head);
	}
	return stamp <= STAMP_LAST;
}

/* Takes no jump that is made during the call, so that a fast sender cannot keep the caller here. */
static __attribute__((noinline)) bool drain_past_jumps(struct engine *engine)
{
	const uint64_t last = sim_inbox_last_position(engine->inbox);
	uint64_t head;

	do {
		head = sim_inbox_consume_jump(engine->model, engine->inbox);
		note_inbox_head(engine, head);
	} while (drain_segment(engine, &head) && head <= last);
	return true;
}

bool sim_engine_drain_inbox(struct engine *engine)
{
	const uint64_t first = load_relaxed(&engine->inbox->head);
	uint64_t head = first;

	return drain_segment(engine, &head) ? drain_past_jumps(engine) : head != first;
}

__attribute__((noinline)) bool sim_engine_has_due_wrs(const struct engine *engine)
{
	return load_relaxed(&engine->waiting.rules_epoch) != load_relaxed(&engine->model->rules.epoch) ||
	       load_relaxed(&engine->waiting.next_due_ns) <= sim_fabric_now_ns(engine->fabric);
}

ALWAYS_INLINE bool sim_engine_progress(struct engine *engine)
{
	bool found = sim_engine_drain_inbox(engine);

	if (load_relaxed(&engine->waiting.occupied) && sim_engine_has_due_wrs(engine))
		found |= sim_wait_queue_resume(engine);
	return found;
}

bool sim_engine_step(struct engine *engine)
{
	bool found;
	struct cq *cq;

	if (unlikely(load_relaxed(&engine->model->card_resets)))
		sim_card_reset_catch_up(engine);
	found = sim_engine_progress(engine);
	found |= sim_engine_process_all_sqs(engine);
	found |= sim_engine_drain_inbox(engine);
	LIST_FOREACH(cq, &engine->cqs, link) {
		sim_cq_notify(engine, cq);
		sim_cq_review_suspicion(engine, cq, false);
	}
	return found;
}
