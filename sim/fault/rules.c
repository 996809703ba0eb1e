/* The table of fault rules, and their triggers. */
#include <errno.h>
#include <string.h>

#include "device/engine.h"
#include "fault/fault.h"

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

static bool node_valid(const struct fabric *fabric, uint32_t node)
{
	return node == SRDLAB_ANY_NODE || node < fabric->node_count;
}

static bool fault_valid(const struct fabric *fabric, const struct srdlab_fault *fault)
{
	if (fault->kind == SRDLAB_FAULT_FAIL && (fault->verb >= VERB_COUNT || !fault->error))
		return false;
	if (fault->kind == SRDLAB_FAULT_ERROR && (!fault->status || fault->status > UINT8_MAX))
		return false;
	return fault->kind >= SRDLAB_FAULT_MR_EXHAUSTED && fault->kind <= SRDLAB_FAULT_CHAOS &&
	       node_valid(fabric, fault->node) && node_valid(fabric, fault->to) && fault->min_size <= fault->max_size &&
	       fault->every && fault->window && fault->probability >= 0 && fault->probability <= 1;
}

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
	struct rule *rule;
	uint32_t id;

	if (!fault_valid(shared, fault))
		return -EINVAL;
	id = atomic_fetch_add(&shared->rule_count, 1) + 1;
	if (id > SRDLAB_MAX_FAULTS)
		return -ENOSPC;
	rule = rule_by_id(shared, id);
	rule->fault = *fault;
	rule->fault.spec[sizeof(fault->spec) - 1] = '\0';
	atomic_fetch_add(&shared->active_rules, 1);
	store_release(&rule->written, true);
	store_release(&rule->active, true);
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
	const struct rule *rule;

	if (id < 1 || (uint32_t)id > rules_added(fabric->shared))
		return -ENOENT;
	rule = rule_by_id(fabric->shared, id);
	*state = (struct srdlab_fault_state){ .active = load_acquire(&rule->active) };
	if (load_acquire(&rule->written))
		memcpy(state->spec, rule->fault.spec, sizeof(state->spec));
	for (uint32_t node = 0; node < fabric->shared->node_count; node++) {
		state->matched += load_relaxed(&rule->by_node[node].matched);
		state->fired += load_relaxed(&rule->by_node[node].fired);
	}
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

bool rule_fires(struct fabric *fabric, uint32_t id, uint32_t node, struct decision *decision)
{
	struct rule *rule = rule_by_id(fabric, id);
	const struct srdlab_fault *fault = &rule->fault;
	const uint64_t match = add_relaxed(&rule->by_node[node].matched, 1);
	const uint64_t draw = mix(mix(mix(fabric->seed, id), node), match);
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
