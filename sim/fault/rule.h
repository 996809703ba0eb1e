/* One fault rule and its decisions, apart from any device: the model and the tap both keep tables of these. */
#ifndef SIM_FAULT_RULE_H
#define SIM_FAULT_RULE_H

#include <srdlab.h>

#include "fabric/util.h"

/* The order is part of the control API: add at the end. */
// clang-format off
#define VERBS(X) \
	X(open_device) X(query_device) X(query_port) X(alloc_pd) X(dealloc_pd) X(reg_mr) X(reg_dmabuf_mr) X(query_mr) \
	X(dereg_mr) X(create_comp_channel) X(create_cq) X(destroy_cq) X(create_qp) X(modify_qp) X(query_qp) \
	X(destroy_qp) X(create_ah) X(destroy_ah)
// clang-format on

#define AS_VERB(name) VERB_##name,
enum verb { VERBS(AS_VERB) VERB_COUNT };
#undef AS_VERB

struct rule {
	_Atomic bool written, active;
	struct srdlab_fault fault;
	struct {
		_Atomic uint64_t matched, fired;
	} by_node[SRDLAB_MAX_NODES];
};

struct decision {
	uint64_t match;	 /* its index for the rule and node, from 0 */
	uint64_t random; /* for the effect to draw on */
};

struct command_facts {
	enum verb verb;
	uint64_t size;	  /* of a registration */
	bool accelerator; /* of accelerator memory */
};

static inline bool fault_selects_nic(const struct srdlab_fault *fault, uint32_t nic)
{
	return !fault->nics || (fault->nics >> nic & 1);
}

bool fault_valid(const struct srdlab_fault *fault, uint32_t node_count);
/* The errno that the fault would give this command if it fired, or 0 if it does not select the command. */
int fault_error_for(const struct srdlab_fault *fault, uint32_t node, const struct command_facts *facts);

void rule_activate(struct rule *rule, const struct srdlab_fault *fault);
void rule_get_state(const struct rule *rule, uint32_t node_count, struct srdlab_fault_state *state);
/* Counts a match on this node and applies the triggers. The outcome depends on seed, id, node and index alone. */
bool rule_fires(struct rule *rule, uint64_t seed, uint32_t id, uint32_t node, struct decision *decision);

#endif
