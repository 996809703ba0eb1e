/*
 * Where fault rules meet commands and work requests. In each state, the rules for that state see a work request in the
 * order of their ids. If one makes it wait, the later ones see it when the wait is over.
 */
#include <infiniband/verbs.h>

#include "device/engine.h"
#include "device/faults.h"
#include "device/flight.h"
#include "device/packet_type.h"
#include "device/refusal.h"
#include "device/reset.h"
#include "device/tracepoints.h"

static bool selectors_match(struct engine *engine, const struct srdlab_fault *fault, struct work_request *wr)
{
	const struct wr_info info = {
		.from = sim_card_id_of(wr->qp->card),
		.to = sim_card_id_of(&engine->model->cards[wr->to_card]),
		.op = wr->op,
		.length = wr->length,
	};

	if (!sim_fault_selects_wr(fault, &info))
		return false;
	if (!sim_fault_names_packet_types(fault))
		return true;
	if (!wr->packet_type)
		wr->packet_type = sim_wr_read_packet_type(engine, wr);
	return sim_fault_selects_packet_type(fault, wr->packet_type);
}

bool sim_faults_concern(struct engine *engine, struct work_request *wr)
{
	/* Even if no rule selects it, it may have to queue behind a waiting one, or count as overtaking that. */
	if (load_relaxed(&engine->waiting.occupied) || wr->status != STATUS_OK ||
	    sim_card_removed_by(engine->model, &engine->model->cards[wr->to_card]))
		return true;
	sim_rule_list_refresh(&engine->rules, &engine->model->rules);
	for (uint32_t i = 0; i < engine->rules.count; i++) {
		const struct srdlab_fault *fault = &sim_rule_by_id(&engine->model->rules, engine->rules.ids[i])->fault;

		if (sim_effect_exists(fault) && selectors_match(engine, fault, wr))
			return true;
	}
	return false;
}

static bool is_resend(const struct work_request *wr)
{
	return wr->rnr_naks || wr->faults.resends;
}

static uint64_t draw_next(struct engine *engine, uint32_t id, struct work_request *wr)
{
	const uint64_t draw =
		sim_rule_draw(sim_rule_by_id(&engine->model->rules, id), engine->fabric->seed, id, engine->node);

	wr->faults.first_draw = wr->faults.first_draw ?: draw;
	return draw;
}

/*
 * A rule's own sequence of random numbers goes to new work requests, one each. What happens at times that no seed fixes
 * gets numbers made from the work request's first: a resend, and chaos's second look, at the completion.
 */
static uint64_t draw_for(struct engine *engine, uint32_t id, const struct srdlab_fault *fault, struct work_request *wr)
{
	if (!is_resend(wr) && (fault->kind != SRDLAB_FAULT_CHAOS || wr->state != WR_ACKED))
		return draw_next(engine, id, wr);
	return mix(mix(mix(wr->faults.first_draw ?: mix(engine->fabric->seed, wr->sequence), id), wr->state),
		   (uint64_t)wr->faults.resends << 32 | wr->rnr_naks);
}

/* Later work requests will complete before this one, and must not get the numbers that were meant for it. */
void sim_faults_note_first_rnr_nak(struct engine *engine, struct work_request *wr)
{
	if (wr->faults.resends)
		return;
	sim_rule_list_refresh(&engine->rules, &engine->model->rules);
	for (uint32_t i = 0; i < engine->rules.count; i++) {
		const struct srdlab_fault *fault = &sim_rule_by_id(&engine->model->rules, engine->rules.ids[i])->fault;

		if (fault->kind != SRDLAB_FAULT_CHAOS && sim_effect_acts_at(fault, WR_ACKED) &&
		    selectors_match(engine, fault, wr))
			draw_next(engine, engine->rules.ids[i], wr);
	}
}

static bool fire(struct engine *engine, uint32_t id, struct work_request *wr)
{
	struct rule *rule = sim_rule_by_id(&engine->model->rules, id);
	const struct srdlab_fault *fault = &rule->fault;
	/* Read before the rule counts as fired, or a release in answer to that could be missed. */
	const uint32_t releases = load_acquire(&engine->model->rules.releases);
	struct decision decision;
	uint64_t draw;
	bool in_tail;

	if (!selectors_match(engine, fault, wr) || !sim_effect_applies(engine, fault, wr))
		return true;
	draw = draw_for(engine, id, fault, wr);
	in_tail = fault->kind == SRDLAB_FAULT_CHAOS && wr->state == WR_ON_WIRE && !is_resend(wr) &&
		  sim_tail_draw(engine, fault, wr, draw);
	if (!sim_effect_applies_now(engine, fault, wr) ||
	    !sim_rule_fires(rule, id, engine->node, in_tail || sim_draw_hits(draw, fault->probability), &decision))
		return true;
	sim_trace_note(engine, TRACE_FAULT, wr->qp->card, wr->qp->obj.index, "%s fired on match %lu, request %u%s",
		       fault->spec, decision.match + 1, wr->sequence, in_tail ? " (long tail)" : "");
	if (in_tail ? sim_tail_hold(engine, fault, wr) : sim_effect_apply(engine, id, wr, mix(draw, 0)))
		return true;

	wr->wait.rule_id = id;
	wr->wait.releases = releases;
	if (!wr->faults.has_checksum)
		sim_payload_check_unchanged(engine, wr);
	return false;
}

/* Runs the rules that act in that state and have not seen wr yet. False if one makes it wait. */
static bool run_rules(struct engine *engine, struct work_request *wr, enum wr_state state)
{
	const enum wr_state at = wr->state;

	for (uint32_t i = 0; i < engine->rules.count && wr->state == at; i++) {
		const uint32_t id = engine->rules.ids[i];

		if (id <= wr->faults.last_rule ||
		    !sim_effect_acts_at(&sim_rule_by_id(&engine->model->rules, id)->fault, state))
			continue;
		wr->faults.last_rule = id;
		if (!fire(engine, id, wr))
			return false;
	}
	wr->faults.last_rule = 0;
	return true;
}

/* Runs the rules of the current state, unless all of them have seen wr in it. False if one makes it wait. */
static bool run_rules_once(struct engine *engine, struct work_request *wr)
{
	const enum wr_state state = wr->state;

	if (wr->faults.seen_through >= state)
		return true;
	if (!run_rules(engine, wr, state))
		return false;
	wr->faults.seen_through = state;
	if (engine->rules.count && wr->state == state &&
	    (state == WR_ACKED || (state == WR_ON_WIRE && !engine->model->wire)))
		sim_wait_queue_note_overtaking(engine, wr);
	return true;
}

/* On a wire that takes time, a work request has overtaken the held ones only once it has arrived. */
static bool cross_wire(struct engine *engine, struct work_request *wr)
{
	if (wr->leg == LEG_OUT && !wr->rnr_naks && engine->rules.count)
		sim_wait_queue_note_overtaking(engine, wr);
	return sim_flight_to_target(engine, wr);
}

/* A work request of a card that was reset is flushed. One of a removed card waits until its QP has caught up. */
static bool admit_from_lost_card(struct engine *engine, struct work_request *wr)
{
	if (sim_qp_state_when_lost(engine->model, wr->qp->card, wr->qp) == IBV_QPS_RESET)
		return sim_wr_wait(wr, SRDLAB_WAIT_TIMEOUT, NEVER);
	return wr->state != WR_ON_WIRE || sim_wr_finish(wr, STATUS_FLUSHED);
}

static bool admit_to_removed_card(struct engine *engine, uint32_t id, struct work_request *wr)
{
	if (sim_effect_get_no_answer(engine, id, wr))
		return true;
	wr->wait.rule_id = id;
	return false;
}

static bool admit_to_wire(struct engine *engine, struct work_request *wr, bool back_from_full_inbox)
{
	uint32_t removed_by;

	if (!run_rules_once(engine, wr))
		return false;
	if (sim_qp_is_lost(engine->model, wr->qp))
		return admit_from_lost_card(engine, wr);
	if (engine->model->wire && wr->state == WR_ON_WIRE && !cross_wire(engine, wr))
		return false;
	if (wr->state == WR_ON_WIRE &&
	    (removed_by = sim_card_removed_by(engine->model, &engine->model->cards[wr->to_card])))
		return admit_to_removed_card(engine, removed_by, wr);
	/* Some rules see every attempt to deliver. A real card has no full inbox, so that retry is no attempt. */
	return wr->state != WR_ON_WIRE || back_from_full_inbox || run_rules(engine, wr, WR_RNR_BACKOFF);
}

static bool admit_to_cq(struct engine *engine, struct work_request *wr)
{
	if ((engine->model->wire && !sim_flight_to_initiator(engine, wr)) || !run_rules_once(engine, wr))
		return false;
	if (wr->faults.has_checksum)
		sim_payload_check_unchanged(engine, wr);
	if (wr->status == STATUS_OK)
		wr->status = wr->faults.status;
	if (wr->status == STATUS_RNR && engine->rules.count)
		sim_resend_expect(engine, wr);
	return true;
}

bool sim_faults_admit(struct engine *engine, struct work_request *wr)
{
	const bool back_from_full_inbox = wr->wait.reason == SRDLAB_WAIT_ROOM;

	sim_wait_queue_end_wait(engine, wr);
	sim_rule_list_refresh(&engine->rules, &engine->model->rules);
	if (sim_qp_is_lost(engine->model, wr->qp))
		return admit_from_lost_card(engine, wr);
	if (wr->state == WR_FETCHED) {
		if (wr->qp->stalled)
			return sim_wr_wait(wr, SRDLAB_WAIT_STALL, NEVER);
		/* A work request that failed its local checks has no target or size for a rule to select. */
		if (wr->status != STATUS_OK)
			wr->faults.seen_through = WR_ACKED;
		else if (!wr->faults.last_rule)
			sim_resend_recognise(engine, wr);
		return run_rules_once(engine, wr);
	}
	if (wr->state == WR_ON_WIRE && !admit_to_wire(engine, wr, back_from_full_inbox))
		return false;
	return wr->state != WR_ACKED || admit_to_cq(engine, wr);
}

int sim_faults_fail_command(struct engine *engine, const struct card *card, uint32_t file_id,
			    const struct command_info *info)
{
	struct rule_table *rules = &engine->model->rules;
	struct decision decision;
	const char *spec;
	int error = sim_card_reset_error(engine->model, card, file_id, info->verb);

	if (error)
		return sim_refuse(error, "a fault has reset or removed the card");
	error = sim_rule_table_fail_command(rules, engine->fabric->seed, info, &decision);
	if (!error)
		return 0;
	spec = sim_rule_by_id(rules, decision.rule_id)->fault.spec;
	sim_trace_note(engine, TRACE_FAULT, card, TRACE_NO_QP, "%s fired on match %lu", spec, decision.match + 1);
	return sim_refuse(error, "fault %u (%s) fired", decision.rule_id, spec);
}
