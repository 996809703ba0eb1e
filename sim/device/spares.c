#include "device/spares.h"

/* What stands in the place of a holder. */
#define FREE 0
#define RELEASED UINT64_MAX
#define CLEARED_FOR(number) ((uint64_t)UINT32_MAX << 32 | (number))

static bool change_holder(struct model *model, uint32_t segment, uint64_t from, uint64_t to)
{
	_Atomic uint64_t *holder = &model->spare_holders[segment - MAX_PROCESSES];

	return load_relaxed(holder) == from && atomic_compare_exchange_strong(holder, &from, to);
}

/*
 * Another inbox may come to use the same positions, so no stamp may stay. If the caller dies here, the segment is
 * released again when the process of that number is reaped.
 */
static void free_unless_in_use(struct model *model, uint32_t segment, uint64_t holder, uint32_t number)
{
	bool has_hazard;

	if (!change_holder(model, segment, holder, CLEARED_FOR(number)))
		return;
	has_hazard = sim_segment_has_hazard(model, segment);
	if (!has_hazard)
		sim_fabric_clear_element(&model->fabric, &model->segments, segment);
	change_holder(model, segment, CLEARED_FOR(number), has_hazard ? RELEASED : FREE);
}

uint32_t sim_spare_take(struct model *model, uint64_t holder, uint32_t among)
{
	for (uint32_t segment = MAX_PROCESSES; segment < MAX_PROCESSES + among; segment++) {
		free_unless_in_use(model, segment, RELEASED, 0);
		if (change_holder(model, segment, FREE, holder))
			return segment;
	}
	return 0;
}

void sim_spare_put_back(struct model *model, uint32_t segment, uint64_t holder)
{
	change_holder(model, segment, holder, FREE);
}

void sim_spare_release(struct model *model, uint32_t segment)
{
	const uint64_t holder = load_relaxed(&model->spare_holders[segment - MAX_PROCESSES]);

	free_unless_in_use(model, segment, holder, holder);
}

void sim_spares_reap(struct model *model, uint32_t number)
{
	for (uint32_t segment = MAX_PROCESSES; segment < SEGMENTS; segment++) {
		const uint64_t holder = load_relaxed(&model->spare_holders[segment - MAX_PROCESSES]);

		if ((uint32_t)holder == number || holder == RELEASED)
			free_unless_in_use(model, segment, holder, number);
	}
}
