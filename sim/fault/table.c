#include "fault/table.h"

#include <errno.h>
#include <string.h>

static uint32_t last_id(const struct rule_table *table)
{
	const uint32_t claimed = load_acquire(&table->claimed);

	return MIN(claimed, SRDLAB_MAX_FAULTS);
}

static bool id_exists(const struct rule_table *table, int id)
{
	return id >= 1 && (uint32_t)id <= last_id(table);
}

int sim_rule_table_add(struct rule_table *table, const struct srdlab_fault *fault)
{
	const uint32_t id = atomic_fetch_add(&table->claimed, 1) + 1;
	struct rule *rule;

	if (id > SRDLAB_MAX_FAULTS)
		return -ENOSPC;
	atomic_fetch_add(&table->active, 1);
	rule = sim_rule_by_id(table, id);
	rule->fault = *fault;
	rule->fault.spec[sizeof(fault->spec) - 1] = '\0';
	store_release(&rule->written, true);
	store_release(&rule->active, true);
	atomic_fetch_add(&table->epoch, 1);
	return (int)id;
}

int sim_rule_table_remove(struct rule_table *table, int id)
{
	if (!id_exists(table, id) || !atomic_exchange(&sim_rule_by_id(table, id)->active, false))
		return -ENOENT;
	atomic_fetch_sub(&table->active, 1);
	atomic_fetch_add(&table->epoch, 1);
	return 0;
}

void sim_rule_table_release(struct rule_table *table)
{
	atomic_fetch_add(&table->releases, 1);
	atomic_fetch_add(&table->epoch, 1);
}

int sim_rule_table_get(const struct rule_table *table, int id, uint32_t node_count, struct srdlab_fault_state *state)
{
	const struct rule *rule;

	if (!id_exists(table, id))
		return -ENOENT;
	rule = &table->rules[id - 1];
	*state = (struct srdlab_fault_state){ .active = load_acquire(&rule->active) };
	if (load_acquire(&rule->written))
		memcpy(state->spec, rule->fault.spec, sizeof(state->spec));
	for (uint32_t node = 0; node < node_count; node++) {
		state->matched += load_relaxed(&rule->by_node[node].matched);
		state->fired += load_relaxed(&rule->by_node[node].fired);
	}
	return 0;
}

int sim_rule_table_fail_command(struct rule_table *table, uint64_t seed, const struct command_info *info,
				struct decision *decision)
{
	if (!load_acquire(&table->active))
		return 0;
	for (uint32_t id = 1; id <= last_id(table); id++) {
		struct rule *rule = sim_rule_by_id(table, id);
		const int error = load_acquire(&rule->active) ? sim_fault_command_error(&rule->fault, info) : 0;
		const uint32_t node = info->card.node;

		if (error && sim_rule_fires(rule, id, node,
					    sim_draw_hits(sim_rule_draw(rule, seed, id, node), rule->fault.probability),
					    decision))
			return error;
	}
	return 0;
}

void sim_rule_list_refresh(struct rule_list *list, const struct rule_table *table)
{
	const uint32_t epoch = load_acquire(&table->epoch);

	if (epoch == list->epoch)
		return;
	list->epoch = epoch;
	list->count = 0;
	for (uint32_t id = 1; id <= last_id(table); id++)
		if (load_acquire(&table->rules[id - 1].active))
			list->ids[list->count++] = id;
}
