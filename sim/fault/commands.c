/* Faults on the model's control commands: mr-exhausted, no-p2p and fail. */
#include "device/engine.h"
#include "fault/fault.h"
#include "trace/trace.h"

int fault_command(struct engine *engine, const struct card *card, const struct command_facts *facts)
{
	rules_refresh(engine);
	for (uint32_t i = 0; i < engine->rule_count; i++) {
		const uint32_t id = engine->rule_ids[i];
		struct rule *rule = rule_by_id(engine->fabric, id);
		const int error = fault_error_for(&rule->fault, card->node, facts);
		struct decision decision;

		if (!error || !fault_selects_nic(&rule->fault, card->nic) ||
		    !rule_fires(rule, engine->fabric->seed, id, card->node, &decision))
			continue;
		trace_note(engine, TRACE_FAULT, card, NO_QP, "%s fired on match %lu", rule->fault.spec,
			   decision.match + 1);
		return error;
	}
	return 0;
}
