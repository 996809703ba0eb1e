/*
 * A table of fault rules in shared memory; the model has one, and so has each tap. It starts out zeroed and needs no
 * lock. Ids count up from 1 and are not reused.
 */
#ifndef SIM_FAULT_TABLE_H
#define SIM_FAULT_TABLE_H

#include "fault/rule.h"

struct rule_table {
	_Atomic uint32_t claimed;  /* ids handed out; goes on counting when the table is full */
	_Atomic uint32_t active;   /* may be too high after a death, which only costs time */
	_Atomic uint32_t epoch;	   /* moves with every change to the table */
	_Atomic uint32_t releases; /* calls of sim_rule_table_release() */
	struct rule rules[SRDLAB_MAX_FAULTS];
};

/* One process's list of the active rules, as of an epoch. */
struct rule_list {
	uint32_t epoch, count;
	uint16_t ids[SRDLAB_MAX_FAULTS];
};

static inline struct rule *sim_rule_by_id(struct rule_table *table, uint32_t id)
{
	return &table->rules[id - 1];
}

/* These four are as srdlab_fault_*(). The fault to add must be valid. */
int sim_rule_table_add(struct rule_table *table, const struct srdlab_fault *fault);
int sim_rule_table_remove(struct rule_table *table, int id);
void sim_rule_table_release(struct rule_table *table);
int sim_rule_table_get(const struct rule_table *table, int id, uint32_t node_count, struct srdlab_fault_state *state);

/* The errno of the first rule that fires on this command, with its decision; or 0. */
int sim_rule_table_fail_command(struct rule_table *table, uint64_t seed, const struct command_info *info,
				struct decision *decision);

void sim_rule_list_refresh(struct rule_list *list, const struct rule_table *table);

#endif
