/* A fabric's table of fault rules. */
#include <errno.h>

#include "device/engine.h"
#include "fault/fault.h"

static void announce_change(struct fabric *fabric)
{
	atomic_fetch_add(&fabric->fault_epoch, 1);
	process_wake_all(fabric);
}

static uint32_t rules_added(const struct fabric *fabric)
{
	const uint32_t claimed = load_acquire(&fabric->rule_count);

	return MIN(claimed, SRDLAB_MAX_FAULTS);
}

int srdlab_fault_add(struct srdlab_fabric *fabric, const struct srdlab_fault *fault)
{
	struct fabric *shared = fabric->shared;
	uint32_t id;

	if (!fault_valid(fault, shared->node_count))
		return -EINVAL;
	id = atomic_fetch_add(&shared->rule_count, 1) + 1;
	if (id > SRDLAB_MAX_FAULTS)
		return -ENOSPC;
	atomic_fetch_add(&shared->active_rules, 1);
	rule_activate(rule_by_id(shared, id), fault);
	announce_change(shared);
	return (int)id;
}

int srdlab_fault_remove(struct srdlab_fabric *fabric, int id)
{
	struct fabric *shared = fabric->shared;

	if (id < 1 || (uint32_t)id > rules_added(shared) || !atomic_exchange(&rule_by_id(shared, id)->active, false))
		return -ENOENT;
	atomic_fetch_sub(&shared->active_rules, 1);
	announce_change(shared);
	return 0;
}

void srdlab_fault_release(struct srdlab_fabric *fabric)
{
	atomic_fetch_add(&fabric->shared->releases, 1);
	announce_change(fabric->shared);
}

int srdlab_fault_get(const struct srdlab_fabric *fabric, int id, struct srdlab_fault_state *state)
{
	if (id < 1 || (uint32_t)id > rules_added(fabric->shared))
		return -ENOENT;
	rule_get_state(rule_by_id(fabric->shared, id), fabric->shared->node_count, state);
	return 0;
}

void rules_refresh(struct engine *engine)
{
	const uint32_t epoch = load_acquire(&engine->fabric->fault_epoch);

	if (epoch == engine->rules_epoch)
		return;
	engine->rules_epoch = epoch;
	engine->rule_count = 0;
	for (uint32_t id = 1; id <= rules_added(engine->fabric); id++)
		if (load_acquire(&rule_by_id(engine->fabric, id)->active))
			engine->rule_ids[engine->rule_count++] = id;
}
