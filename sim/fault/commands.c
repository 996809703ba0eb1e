/* Faults on control commands: mr-exhausted, no-p2p and fail. */
#include <errno.h>

#include "device/engine.h"
#include "fault/fault.h"
#include "trace/trace.h"

/* The errno that the rule would give this command, or 0 if it is not about such commands. */
static int error_for(const struct srdlab_fault *fault, const struct command_facts *facts)
{
	switch (fault->kind) {
	case SRDLAB_FAULT_MR_EXHAUSTED:
		return facts->verb == VERB_reg_mr || facts->verb == VERB_reg_dmabuf_mr ? ENOMEM : 0;
	case SRDLAB_FAULT_NO_P2P:
		/* With no peer-memory provider to claim a pointer, the error of ordinary pinning comes back. */
		if (!facts->accelerator)
			return 0;
		return facts->verb == VERB_reg_mr ? EFAULT : EOPNOTSUPP;
	case SRDLAB_FAULT_FAIL:
		return facts->verb == fault->verb ? (int)fault->error : 0;
	default:
		return 0;
	}
}

int fault_command(struct engine *engine, const struct card *card, const struct command_facts *facts)
{
	rules_refresh(engine);
	for (uint32_t i = 0; i < engine->rule_count; i++) {
		const uint32_t id = engine->rule_ids[i];
		const struct srdlab_fault *fault = &rule_by_id(engine->fabric, id)->fault;
		const int error = error_for(fault, facts);
		struct decision decision;

		if (!error || (fault->node != SRDLAB_ANY_NODE && fault->node != card->node) ||
		    facts->size < fault->min_size || facts->size > fault->max_size ||
		    !rule_fires(engine->fabric, id, card->node, &decision))
			continue;
		trace_note(engine, TRACE_FAULT, card, NO_QP, "%s fired on match %lu", fault->spec, decision.match + 1);
		return error;
	}
	return 0;
}
