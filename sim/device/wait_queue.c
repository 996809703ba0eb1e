#include "device/wait_queue.h"

#include "device/engine.h"
#include "device/faults.h"

#define COMMAND_NS (100 * NS_PER_US)
#define WAIT_TO_PAUSE_RATIO 8
#define LONGEST_PAUSE_NS (4000 * NS_PER_US)

static void note_due(struct wait_queue *queue, uint64_t due_ns)
{
	if (due_ns < load_relaxed(&queue->next_due_ns))
		store_relaxed(&queue->next_due_ns, due_ns);
}

static void note_pass_due(struct wait_queue *queue, uint64_t due_ns)
{
	queue->blocked_due_ns = MIN(queue->blocked_due_ns, due_ns);
	note_due(queue, due_ns);
}

static struct work_request *timed_wr(struct due_node *timer)
{
	return container_of(timer, struct work_request, timer);
}

static void leave_heap(struct work_request *wr)
{
	if (wr->is_timed)
		sim_due_heap_remove(&wr->timer);
	wr->is_timed = false;
}

static void leave_blocked(struct wait_queue *queue, struct work_request *wr)
{
	if (wr->is_blocked)
		TAILQ_REMOVE(&queue->blocked, wr, blocked_link);
	wr->is_blocked = false;
}

static bool waits_for_wire(const struct work_request *wr)
{
	return wr->wait.reason == SRDLAB_WAIT_WIRE || (wr->wait.reason == SRDLAB_WAIT_RNR && wr->leg != LEG_NONE);
}

/*
 * Nothing announces that a target has made room, so its work requests ask for pass after pass. Thousands may wait for
 * a stopped process, and so they ask less often the longer they have waited. Any pass still tries them all, in order.
 */
static uint64_t next_pass_for(const struct wait_queue *queue, struct work_request *wr)
{
	if (!queue->pass_ns || wr->wait.reason != SRDLAB_WAIT_ROOM || wr->state != WR_ON_WIRE)
		return wr->wait.due_ns;
	wr->blocked_since_ns = wr->blocked_since_ns ?: queue->pass_ns;
	return queue->pass_ns + MIN((queue->pass_ns - wr->blocked_since_ns) / WAIT_TO_PAUSE_RATIO, LONGEST_PAUSE_NS);
}

void sim_wait_queue_init(struct wait_queue *queue)
{
	TAILQ_INIT(&queue->wrs);
	TAILQ_INIT(&queue->blocked);
	queue->next_due_ns = queue->blocked_due_ns = NEVER;
}

void sim_wait_queue_add(struct wait_queue *queue, struct work_request *wr)
{
	if (!wr->wait.queued) {
		wr->wait.queued = true;
		TAILQ_INSERT_TAIL(&queue->wrs, wr, link);
		store_relaxed(&queue->occupied, true);
	}
	if (waits_for_wire(wr)) {
		leave_blocked(queue, wr);
		sim_due_heap_insert(&queue->timed, &wr->timer, wr->wait.due_ns);
		wr->is_timed = true;
		note_due(queue, wr->wait.due_ns);
		return;
	}
	if (!wr->is_blocked) {
		TAILQ_INSERT_TAIL(&queue->blocked, wr, blocked_link);
		wr->blocked_since_ns = 0;
	}
	wr->is_blocked = true;
	note_pass_due(queue, next_pass_for(queue, wr));
}

/* If wr has stalled its send queue, lets the work requests behind it go. */
static bool end_stall(struct wait_queue *queue, const struct work_request *wr)
{
	if (wr->qp->stalled != wr)
		return false;
	wr->qp->stalled = NULL;
	queue->rescan = true;
	return true;
}

void sim_wait_queue_remove(struct wait_queue *queue, struct work_request *wr)
{
	leave_heap(wr);
	leave_blocked(queue, wr);
	TAILQ_REMOVE(&queue->wrs, wr, link);
	store_relaxed(&queue->occupied, !TAILQ_EMPTY(&queue->wrs));
	if (end_stall(queue, wr))
		note_pass_due(queue, 0);
}

void sim_wait_queue_note_overtaking(struct engine *engine, const struct work_request *wr)
{
	for_each_blocked(engine, other, next) {
		if (other->qp != wr->qp || other->state != wr->state || (int32_t)(other->sequence - wr->sequence) >= 0)
			continue;
		if (other->wait.tail_ns)
			sim_tail_extend(engine, other, wr);
		if (other->wait.passes_left && !--other->wait.passes_left) {
			other->wait.overtaken = true;
			engine->waiting.rescan = true;
		}
	}
}

static bool rule_is_active(struct engine *engine, uint32_t id)
{
	return load_acquire(&sim_rule_by_id(&engine->model->rules, id)->active);
}

void sim_wait_queue_end_wait(struct engine *engine, struct work_request *wr)
{
	if (wr->wait.reason == SRDLAB_WAIT_TIMEOUT && wr->wait.rule_id && rule_is_active(engine, wr->wait.rule_id)) {
		sim_wire_time_out(engine, wr);
		/* Every rule gets to see it again in its new state. */
		wr->faults.last_rule = 0;
	}
	end_stall(&engine->waiting, wr);
	wr->wait.reason = SRDLAB_WAIT_NONE;
	wr->wait.rule_id = 0;
	wr->wait.passes_left = 0;
	wr->wait.tail_ns = 0;
	wr->wait.overtaken = false;
}

/* A shuffle has timed out. Its work requests leave in the order of how many more they wanted to be overtaken by. */
static struct work_request *first_to_leave_shuffle(struct engine *engine, struct work_request *expired)
{
	struct work_request *first = expired;

	for_each_blocked(engine, other, next)
		if (other->wait.reason == SRDLAB_WAIT_SHUFFLE && other->qp == expired->qp &&
		    other->state == expired->state && other->wait.passes_left < first->wait.passes_left)
			first = other;
	return first;
}

/* Which work request to advance when a pass comes to wr: usually wr itself, or NULL if it is not yet due. */
static struct work_request *choose_to_resume(struct engine *engine, struct work_request *wr, uint64_t now_ns)
{
	const uint32_t id = wr->wait.rule_id;

	if (id) {
		const bool released = wr->wait.releases != load_acquire(&engine->model->rules.releases);

		if (wr->wait.overtaken || !rule_is_active(engine, id) ||
		    (released && wr->wait.reason != SRDLAB_WAIT_TIMEOUT))
			return wr;
	} else if (wr->wait.reason == SRDLAB_WAIT_STALL) {
		return wr->qp->stalled ? NULL : wr;
	}
	if (wr->wait.due_ns > now_ns)
		return NULL;
	return wr->wait.reason == SRDLAB_WAIT_SHUFFLE ? first_to_leave_shuffle(engine, wr) : wr;
}

/* One pass over the blocked work requests, cut short when an earlier work request has become due. */
static bool resume_round(struct engine *engine)
{
	const uint64_t now_ns = sim_fabric_now_ns(engine->fabric);
	bool moved = false;

	engine->round++;
	engine->waiting.rescan = false;
	store_relaxed(&engine->waiting.rules_epoch, load_acquire(&engine->model->rules.epoch));
	engine->waiting.blocked_due_ns = NEVER;
	engine->waiting.pass_ns = engine->fabric->virtual_clock ? 0 : now_ns;

	for_each_blocked(engine, wr, next) {
		struct work_request *chosen = choose_to_resume(engine, wr, now_ns);

		if (!chosen) {
			note_pass_due(&engine->waiting, wr->wait.due_ns);
			continue;
		}
		sim_engine_advance(engine, chosen);
		if (chosen->wait.reason != SRDLAB_WAIT_ROOM && chosen->wait.reason != SRDLAB_WAIT_COPY) {
			moved = true;
			/* The queue is moving, so the next in it has not waited in vain. */
			if (next)
				next->blocked_since_ns = 0;
		}
		engine->waiting.rescan |= chosen != wr;
		if (engine->waiting.rescan)
			break;
	}
	engine->waiting.pass_ns = 0;
	return moved;
}

/* Advances the timed work requests that are due, in the order of their times. */
static bool resume_timed(struct engine *engine, uint64_t now_ns)
{
	struct wait_queue *queue = &engine->waiting;
	bool moved = false;

	while (queue->timed && queue->timed->due_ns <= now_ns) {
		struct work_request *wr = timed_wr(queue->timed);

		leave_heap(wr);
		queue->resumed_at_ns = wr->wait.due_ns;
		sim_engine_advance(engine, wr);
		moved = true;
	}
	queue->resumed_at_ns = 0;
	return moved;
}

/* chaos's short delays stand for a slow path. Its long tail stands for a lost packet, which only a live QP resends. */
static bool is_on_slow_path(struct engine *engine, const struct work_request *wr)
{
	return wr->is_blocked && wr->state == WR_ON_WIRE && wr->wait.rule_id && !wr->wait.tail_ns &&
	       sim_rule_by_id(&engine->model->rules, wr->wait.rule_id)->fault.kind == SRDLAB_FAULT_CHAOS;
}

static bool is_packet_under_way(struct engine *engine, const struct work_request *wr)
{
	const bool is_in_flight = wr->is_timed && wr->wait.reason == SRDLAB_WAIT_WIRE && wr->leg != LEG_BACK;

	return (is_in_flight || is_on_slow_path(engine, wr)) && wr->op != SRDLAB_OP_READ &&
	       wr->length <= wr->qp->card->profile.mtu;
}

void sim_wait_queue_land_packets(struct engine *engine, const struct qp *qp)
{
	const uint64_t last_turn_ns = sim_fabric_now_ns(engine->fabric) + COMMAND_NS;

	for_each_waiting(engine, wr, next) {
		if ((qp && wr->qp != qp) || (wr->leg == LEG_TURN && wr->wait.due_ns > last_turn_ns))
			continue;
		while (is_packet_under_way(engine, wr)) {
			leave_heap(wr);
			sim_engine_advance(engine, wr);
		}
	}
}

static bool pass_is_due(const struct engine *engine, uint64_t now_ns)
{
	const struct wait_queue *queue = &engine->waiting;

	return queue->rescan || queue->blocked_due_ns <= now_ns ||
	       load_relaxed(&queue->rules_epoch) != load_relaxed(&engine->model->rules.epoch);
}

bool sim_wait_queue_resume(struct engine *engine)
{
	struct wait_queue *queue = &engine->waiting;
	const bool was_by_syscall = engine->copy_by_syscall;
	bool moved = false;

	/* The program may well have unmapped the buffer of a work request that a fault has kept waiting. */
	engine->copy_by_syscall |= load_relaxed(&engine->model->rules.claimed) != 0;
	queue->rescan |= !queue->timed;
	if (queue->timed) {
		const uint64_t now_ns = sim_fabric_now_ns(engine->fabric);

		moved = resume_timed(engine, now_ns);
		queue->rescan = pass_is_due(engine, now_ns);
	}
	while (queue->rescan)
		moved |= resume_round(engine);
	store_relaxed(&queue->next_due_ns, MIN(queue->blocked_due_ns, queue->timed ? queue->timed->due_ns : NEVER));
	engine->copy_by_syscall = was_by_syscall;
	return moved;
}
