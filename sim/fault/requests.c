/*
 * How rules meet work requests. At each stage the rules for that stage see the request in the order of their ids. One
 * may make it wait; the later ones then have their turn when the wait is over.
 */
#include "device/engine.h"
#include "device/packets.h"
#include "fault/fault.h"
#include "trace/trace.h"

static bool node_matches(uint32_t wanted, uint32_t node)
{
	return wanted == SRDLAB_ANY_NODE || wanted == node;
}

static bool way_matches(const struct srdlab_fault *fault, const struct card *from, const struct card *to)
{
	return node_matches(fault->node, from->node) && fault_selects_nic(fault, from->nic) &&
	       node_matches(fault->to, to->node);
}

static bool route_matches(const struct srdlab_fault *fault, const struct card *one, const struct card *other)
{
	return way_matches(fault, one, other) || (fault->both_ways && way_matches(fault, other, one));
}

static void identify_packet(struct engine *engine, struct request *request)
{
	uint8_t start[2] = { 0 };

	if (request->op == SRDLAB_OP_SEND && !request->qp->datagram &&
	    payload_read(engine, request, 0, start, MIN(sizeof(start), request->length)))
		request->packet_type = packet_type_of(start, request->length);
}

static bool packet_matches(struct engine *engine, const struct srdlab_fault *fault, struct request *request)
{
	const uint64_t *wanted = fault->packets;

	if (!(wanted[0] | wanted[1] | wanted[2] | wanted[3]))
		return true;
	if (!request->packet_type)
		identify_packet(engine, request);
	return request->packet_type && (wanted[request->packet_type / 64] >> request->packet_type % 64 & 1);
}

static bool selectors_match(struct engine *engine, const struct srdlab_fault *fault, struct request *request)
{
	return route_matches(fault, request->qp->card, &engine->fabric->cards[request->to_card]) &&
	       (!fault->ops || (fault->ops >> request->op & 1)) && request->length >= fault->min_size &&
	       request->length <= fault->max_size && packet_matches(engine, fault, request);
}

bool fault_concerns(struct engine *engine, struct request *request)
{
	/* Whatever the selectors say, it may have to queue behind one that waits, or count as having gone by. */
	if (load_relaxed(&engine->has_waiting) || request->status != STATUS_OK)
		return true;
	rules_refresh(engine);
	for (uint32_t i = 0; i < engine->rule_count; i++) {
		const struct srdlab_fault *fault = &rule_by_id(engine->fabric, engine->rule_ids[i])->fault;

		if (effect_exists(fault) && selectors_match(engine, fault, request))
			return true;
	}
	return false;
}

static bool fire(struct engine *engine, uint32_t id, struct request *request)
{
	const struct srdlab_fault *fault = &rule_by_id(engine->fabric, id)->fault;
	/* Read before the firing shows, or a release in answer to it could be missed. */
	const uint32_t releases = load_acquire(&engine->fabric->releases);
	struct decision decision;

	if (!selectors_match(engine, fault, request) || !effect_applies(engine, fault, request) ||
	    !rule_fires(rule_by_id(engine->fabric, id), engine->fabric->seed, id, engine->node, &decision))
		return true;
	trace_note(engine, TRACE_FAULT, request->qp->card, request->qp->slot.index, "%s fired on match %lu, request %u",
		   fault->spec, decision.match + 1, request->sequence);
	if (effect_apply(engine, fault, request, decision.random))
		return true;

	request->faults.waiting_for = id;
	request->faults.releases = releases;
	if (!request->faults.fingerprinted)
		payload_watch(engine, request);
	return false;
}

/* Runs the rules that act at a stage, from where the request left off. False if one makes it wait. */
static bool run_rules(struct engine *engine, struct request *request, enum stage stage)
{
	const enum stage at = request->stage;

	for (uint32_t i = 0; i < engine->rule_count && request->stage == at; i++) {
		const uint32_t id = engine->rule_ids[i];

		if (id <= request->faults.last_rule || !effect_acts_at(&rule_by_id(engine->fabric, id)->fault, stage))
			continue;
		request->faults.last_rule = id;
		if (!fire(engine, id, request))
			return false;
	}
	request->faults.last_rule = 0;
	return true;
}

/* Tells the earlier requests that wait at this stage that one more has gone by. */
static void note_overtaking(struct engine *engine, const struct request *request)
{
	for_each_waiting(engine, other, next) {
		if (other->qp != request->qp || other->stage != request->stage ||
		    (int32_t)(other->sequence - request->sequence) >= 0)
			continue;
		if (other->faults.passes_left && !--other->faults.passes_left) {
			other->faults.overtaken = true;
			engine->revisit = true;
		}
	}
}

static bool clear_stage(struct engine *engine, struct request *request)
{
	const enum stage stage = request->stage;

	if (request->faults.cleared >= stage)
		return true;
	if (!run_rules(engine, request, stage))
		return false;
	request->faults.cleared = stage;
	if (engine->rule_count && stage != STAGE_FETCHED && request->stage == stage)
		note_overtaking(engine, request);
	return true;
}

static bool admit_to_wire(struct engine *engine, struct request *request, bool back_from_full_inbox)
{
	if (!clear_stage(engine, request))
		return false;
	/*
	 * Every attempt to deliver is a match for the rules that act then. Waiting for room is the model's affair, and
	 * no attempt.
	 */
	return request->stage != STAGE_ON_WIRE || back_from_full_inbox || run_rules(engine, request, STAGE_REFUSED);
}

static bool admit_to_cq(struct engine *engine, struct request *request)
{
	if (!clear_stage(engine, request))
		return false;
	if (request->faults.fingerprinted)
		payload_watch(engine, request);
	if (request->status == STATUS_OK)
		request->status = request->faults.status;
	return true;
}

static void end_wait(struct engine *engine, struct request *request)
{
	if (request->wait == SRDLAB_WAIT_TIMEOUT &&
	    load_acquire(&rule_by_id(engine->fabric, request->faults.waiting_for)->active))
		effect_time_out(engine, request);
	if (request->qp->stalled == request) {
		request->qp->stalled = NULL;
		engine->revisit = true;
	}
	request->wait = SRDLAB_WAIT_NONE;
	request->faults.waiting_for = request->faults.passes_left = 0;
	request->faults.overtaken = false;
}

bool fault_admit(struct engine *engine, struct request *request)
{
	const bool back_from_full_inbox = request->wait == SRDLAB_WAIT_ROOM;

	end_wait(engine, request);
	rules_refresh(engine);
	if (request->stage == STAGE_FETCHED) {
		if (request->qp->stalled)
			return request_wait(request, SRDLAB_WAIT_STALL, NEVER);
		/* One that failed its local checks has no target or size for a rule to select. */
		if (request->status != STATUS_OK)
			request->faults.cleared = STAGE_ACKNOWLEDGED;
		return clear_stage(engine, request);
	}
	if (request->stage == STAGE_ON_WIRE && !admit_to_wire(engine, request, back_from_full_inbox))
		return false;
	return request->stage != STAGE_ACKNOWLEDGED || admit_to_cq(engine, request);
}

/* Nothing more is coming to overtake them, so the shuffled requests go, starting with the one that needed the least. */
static struct request *first_to_leave_shuffle(struct engine *engine, struct request *expired)
{
	struct request *first = expired;

	for_each_waiting(engine, other, next)
		if (other->wait == SRDLAB_WAIT_SHUFFLE && other->qp == expired->qp && other->stage == expired->stage &&
		    other->faults.passes_left < first->faults.passes_left)
			first = other;
	return first;
}

struct request *fault_choose_to_resume(struct engine *engine, struct request *request, uint64_t now_ns)
{
	const uint32_t id = request->faults.waiting_for;

	if (id) {
		const bool released = request->faults.releases != load_acquire(&engine->fabric->releases);

		if (request->faults.overtaken || !load_acquire(&rule_by_id(engine->fabric, id)->active) ||
		    (released && request->wait != SRDLAB_WAIT_TIMEOUT))
			return request;
	} else if (request->wait == SRDLAB_WAIT_STALL) {
		return request->qp->stalled ? NULL : request;
	}
	if (request->due_ns > now_ns)
		return NULL;
	return request->wait == SRDLAB_WAIT_SHUFFLE ? first_to_leave_shuffle(engine, request) : request;
}
