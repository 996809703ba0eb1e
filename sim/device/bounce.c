#include "device/bounce.h"

#include "device/engine.h"

_Static_assert(sizeof(struct bounce) <= SEGMENT_SIZE, "a spare segment must hold a bounce buffer");

static struct bounce *own_buffer(struct model *model, uint32_t number)
{
	return sim_fabric_element(&model->fabric, &model->bounce_buffers, number - 1);
}

static bool has_hazard(struct model *model, const struct bounce *bounce)
{
	return sim_hazard_is_within(&model->fabric, bounce, sizeof(*bounce));
}

bool sim_bounce_take(struct engine *engine, struct work_request *wr, uint32_t target)
{
	struct model *model = engine->model;
	struct bounce *own = own_buffer(model, engine->number);
	const uint64_t now_ns = sim_fabric_now_ns(engine->fabric);
	uint32_t spare = 0;

	if (engine->bounces.is_with[target - 1])
		return false;
	if (!load_relaxed(&own->ticket) && !has_hazard(model, own))
		engine->bounces.own_since_ns = now_ns;
	else if (now_ns < engine->bounces.own_since_ns + SPARE_PATIENCE_NS ||
		 !(spare = sim_spare_take(model, engine->number, SPARE_SEGMENTS)))
		return false;
	engine->bounces.is_with[target - 1] = true;
	wr->bounce_target = target;
	wr->bounce_spare = spare;
	wr->bounce = spare ? (struct bounce *)sim_segment_at(model, spare) : own;
	store_relaxed(&wr->bounce->is_answered, false);
	/* A spare segment may hold anything by the time that a stopped target looks for its ticket there. */
	store_relaxed(&wr->bounce->ticket, mix(model->inbox_salt + engine->number, engine->bounces.count++) | 1);
	return true;
}

void sim_bounce_release(struct engine *engine, struct work_request *wr)
{
	if (!wr->bounce)
		return;
	atomic_store(&wr->bounce->ticket, 0);
	if (wr->bounce_spare)
		sim_spare_release(engine->model, wr->bounce_spare);
	engine->bounces.is_with[wr->bounce_target - 1] = false;
	wr->bounce = NULL;
}

struct bounce *sim_bounce_open(struct engine *engine, const struct inbox_entry *entry)
{
	const struct process *initiator = sim_process_by_number(engine->fabric, entry->copy.initiator);
	struct bounce *bounce = (struct bounce *)((char *)engine->fabric + entry->copy.bounce_offset);

	sim_hazard_set(engine->fabric, &engine->self->hazard, bounce);
	/* The buffers of a dead initiator are cleared without a look at their tickets. */
	if (!sim_process_alive(initiator) || load_relaxed(&initiator->tid) != entry->copy.initiator_tid)
		return NULL;
	return atomic_load(&bounce->ticket) == entry->copy.ticket ? bounce : NULL;
}

void sim_bounce_reap(struct model *model, uint32_t number)
{
	struct bounce *own = own_buffer(model, number);

	if (has_hazard(model, own))
		atomic_store(&own->ticket, 0);
	else
		sim_fabric_clear_element(&model->fabric, &model->bounce_buffers, number - 1);
}
