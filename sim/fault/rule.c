#include "fault/rule.h"

#include <errno.h>
#include <string.h>

const char *srdlab_verb_name(uint32_t index)
{
#define AS_NAME(name) #name,
	static const char *const names[] = { VERBS(AS_NAME) };

	return index < VERB_COUNT ? names[index] : NULL;
}

void srdlab_fault_init(struct srdlab_fault *fault, enum srdlab_fault_kind kind)
{
	*fault = (struct srdlab_fault){
		.kind = kind,
		.node = SRDLAB_ANY_NODE,
		.to = SRDLAB_ANY_NODE,
		.max_size = UINT64_MAX,
		.count = UINT64_MAX,
		.every = 1,
		.probability = 1,
		.window = 8,
		.bytes = 1,
	};
}

static bool node_valid(uint32_t node, uint32_t node_count)
{
	return node == SRDLAB_ANY_NODE || node < node_count;
}

bool fault_valid(const struct srdlab_fault *fault, uint32_t node_count)
{
	if (fault->kind == SRDLAB_FAULT_FAIL && (fault->verb >= VERB_COUNT || !fault->error))
		return false;
	if (fault->kind == SRDLAB_FAULT_ERROR && (!fault->status || fault->status > UINT8_MAX))
		return false;
	return fault->kind >= SRDLAB_FAULT_MR_EXHAUSTED && fault->kind <= SRDLAB_FAULT_CHAOS &&
	       node_valid(fault->node, node_count) && node_valid(fault->to, node_count) &&
	       fault->min_size <= fault->max_size && fault->every && fault->window && fault->probability >= 0 &&
	       fault->probability <= 1;
}

int fault_error_for(const struct srdlab_fault *fault, uint32_t node, const struct command_facts *facts)
{
	if ((fault->node != SRDLAB_ANY_NODE && fault->node != node) || facts->size < fault->min_size ||
	    facts->size > fault->max_size)
		return 0;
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

void rule_activate(struct rule *rule, const struct srdlab_fault *fault)
{
	rule->fault = *fault;
	rule->fault.spec[sizeof(fault->spec) - 1] = '\0';
	store_release(&rule->written, true);
	store_release(&rule->active, true);
}

void rule_get_state(const struct rule *rule, uint32_t node_count, struct srdlab_fault_state *state)
{
	*state = (struct srdlab_fault_state){ .active = load_acquire(&rule->active) };
	if (load_acquire(&rule->written))
		memcpy(state->spec, rule->fault.spec, sizeof(state->spec));
	for (uint32_t node = 0; node < node_count; node++) {
		state->matched += load_relaxed(&rule->by_node[node].matched);
		state->fired += load_relaxed(&rule->by_node[node].fired);
	}
}

bool rule_fires(struct rule *rule, uint64_t seed, uint32_t id, uint32_t node, struct decision *decision)
{
	const struct srdlab_fault *fault = &rule->fault;
	const uint64_t match = add_relaxed(&rule->by_node[node].matched, 1);
	const uint64_t draw = mix(mix(mix(seed, id), node), match);
	uint64_t fired = load_relaxed(&rule->by_node[node].fired);

	if (match < fault->after || (match - fault->after + 1) % fault->every)
		return false;
	if ((double)(draw >> 11) * 0x1p-53 >= fault->probability)
		return false;
	do {
		if (fired >= fault->count)
			return false;
	} while (!atomic_compare_exchange_weak(&rule->by_node[node].fired, &fired, fired + 1));

	*decision = (struct decision){ match, mix(draw, 0) };
	return true;
}
