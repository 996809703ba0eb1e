/* One fault rule: what it selects, and when it fires. What a fault then does is up to the device or the tap. */
#ifndef SIM_FAULT_RULE_H
#define SIM_FAULT_RULE_H

#include "srdlab.h"
#include "util/util.h"

/* The order is part of the control API: add at the end. */
// clang-format off
#define VERBS(X) \
	X(open_device) X(query_device) X(query_port) X(alloc_pd) X(dealloc_pd) X(reg_mr) X(reg_dmabuf_mr) X(query_mr) \
	X(dereg_mr) X(create_comp_channel) X(create_cq) X(destroy_cq) X(create_qp) X(modify_qp) X(query_qp) \
	X(destroy_qp) X(create_ah) X(destroy_ah) X(create_comp_cntr) X(modify_comp_cntr) X(attach_comp_cntr) \
	X(destroy_comp_cntr)
// clang-format on

#define AS_VERB(name) VERB_##name,
enum verb { VERBS(AS_VERB) VERB_COUNT };
#undef AS_VERB

struct rule {
	_Atomic bool written, active;
	struct srdlab_fault fault;
	struct {
		_Atomic uint64_t matched, fired;
		_Atomic uint64_t drawn; /* calls of sim_rule_draw() */
	} by_node[SRDLAB_MAX_NODES];
};

/* A rule's decision to fire. */
struct decision {
	uint32_t rule_id;
	uint64_t match; /* its index for the rule and node, from 0 */
};

struct card_id {
	uint32_t node, nic;
};

/* What selectors see of a control command. */
struct command_info {
	enum verb verb;
	uint64_t size;	  /* of a registration */
	bool accelerator; /* a registration of accelerator memory */
	struct card_id card;
	bool has_target; /* it creates an AH, for a card on target_node */
	uint32_t target_node;
};

/* What selectors see of a work request, apart from its packet type. */
struct wr_info {
	struct card_id from, to;
	enum srdlab_op op;
	uint32_t length;
};

bool sim_fault_valid(const struct srdlab_fault *fault, uint32_t node_count);
/* The errno that the fault would give this command if it fired, or 0 if it does not select the command. */
int sim_fault_command_error(const struct srdlab_fault *fault, const struct command_info *info);
/* Tests every selector but that of packet types, for which the payload would have to be read. */
bool sim_fault_selects_wr(const struct srdlab_fault *fault, const struct wr_info *wr);

static inline bool sim_fault_names_packet_types(const struct srdlab_fault *fault)
{
	return fault->packets[0] | fault->packets[1] | fault->packets[2] | fault->packets[3];
}

static inline bool sim_fault_selects_packet_type(const struct srdlab_fault *fault, uint8_t type)
{
	return type && (fault->packets[type / 64] >> type % 64 & 1);
}

/* The next of the rule's random numbers for this node. Their sequence depends on seed, id and node alone. */
uint64_t sim_rule_draw(struct rule *rule, uint64_t seed, uint32_t id, uint32_t node);
/* Counts a match on this node and applies the triggers. is_drawn stands for the trigger p. */
bool sim_rule_fires(struct rule *rule, uint32_t id, uint32_t node, bool is_drawn, struct decision *decision);

static inline bool sim_draw_hits(uint64_t draw, double probability)
{
	return (double)(draw >> 11) * 0x1p-53 < probability;
}

#endif
