#include "fault/rule.h"

#include <errno.h>
#include <string.h>

const char *srdlab_verb_name(uint32_t index)
{
#define AS_NAME(name) #name,
	static const char *const names[] = { VERBS(AS_NAME) };

	return index < VERB_COUNT ? names[index] : NULL;
}

/* A range may go on past the last node. */
static bool nodes_valid(uint32_t first, uint32_t last, uint32_t node_count)
{
	return (first == SRDLAB_ANY_NODE || first < node_count) && (!last || last >= first);
}

bool sim_fault_valid(const struct srdlab_fault *fault, uint32_t node_count)
{
	if (fault->kind == SRDLAB_FAULT_FAIL && (fault->verb >= VERB_COUNT || !fault->error))
		return false;
	if (fault->kind == SRDLAB_FAULT_FAIL && fault->to != SRDLAB_ANY_NODE && fault->verb != VERB_create_ah)
		return false;
	if ((fault->kind == SRDLAB_FAULT_ERROR || fault->kind == SRDLAB_FAULT_RECV_ERROR) &&
	    (!fault->status || fault->status > UINT8_MAX))
		return false;
	return fault->kind >= SRDLAB_FAULT_MR_EXHAUSTED && fault->kind <= SRDLAB_FAULT_CARD_REMOVED &&
	       nodes_valid(fault->node, fault->last_node, node_count) &&
	       nodes_valid(fault->to, fault->last_to, node_count) && fault->min_size <= fault->max_size &&
	       fault->every && fault->window && fault->probability >= 0 && fault->probability <= 1;
}

static bool node_matches(uint32_t first, uint32_t last, uint32_t node)
{
	return first == SRDLAB_ANY_NODE || (node >= first && node <= MAX(first, last));
}

static bool initiator_matches(const struct srdlab_fault *fault, struct card_id card)
{
	return node_matches(fault->node, fault->last_node, card.node) &&
	       (!fault->nics || (fault->nics >> card.nic & 1));
}

static bool direction_matches(const struct srdlab_fault *fault, struct card_id from, struct card_id to)
{
	return initiator_matches(fault, from) && node_matches(fault->to, fault->last_to, to.node);
}

static bool size_matches(const struct srdlab_fault *fault, uint64_t size)
{
	return size >= fault->min_size && size <= fault->max_size;
}

bool sim_fault_selects_wr(const struct srdlab_fault *fault, const struct wr_info *wr)
{
	return (direction_matches(fault, wr->from, wr->to) ||
		(fault->both_ways && direction_matches(fault, wr->to, wr->from))) &&
	       (!fault->ops || (fault->ops >> wr->op & 1)) && size_matches(fault, wr->length);
}

int sim_fault_command_error(const struct srdlab_fault *fault, const struct command_info *info)
{
	if (!initiator_matches(fault, info->card) || !size_matches(fault, info->size))
		return 0;
	switch (fault->kind) {
	case SRDLAB_FAULT_MR_EXHAUSTED:
		return info->verb == VERB_reg_mr || info->verb == VERB_reg_dmabuf_mr ? ENOMEM : 0;
	case SRDLAB_FAULT_NO_P2P:
		/* With no peer-memory provider to claim a pointer, the error of ordinary pinning comes back. */
		if (!info->accelerator)
			return 0;
		return info->verb == VERB_reg_mr ? EFAULT : EOPNOTSUPP;
	case SRDLAB_FAULT_FAIL:
		if (fault->to != SRDLAB_ANY_NODE &&
		    !(info->has_target && node_matches(fault->to, fault->last_to, info->target_node)))
			return 0;
		return info->verb == fault->verb ? (int)fault->error : 0;
	default:
		return 0;
	}
}

uint64_t sim_rule_draw(struct rule *rule, uint64_t seed, uint32_t id, uint32_t node)
{
	return mix(mix(mix(seed, id), node), add_relaxed(&rule->by_node[node].drawn, 1));
}

bool sim_rule_fires(struct rule *rule, uint32_t id, uint32_t node, bool is_drawn, struct decision *decision)
{
	const struct srdlab_fault *fault = &rule->fault;
	const uint64_t match = add_relaxed(&rule->by_node[node].matched, 1);
	uint64_t fired = load_relaxed(&rule->by_node[node].fired);

	if (match < fault->after || (match - fault->after + 1) % fault->every || !is_drawn)
		return false;
	do {
		if (fired >= fault->count)
			return false;
	} while (!atomic_compare_exchange_weak(&rule->by_node[node].fired, &fired, fired + 1));

	*decision = (struct decision){ id, match };
	return true;
}
