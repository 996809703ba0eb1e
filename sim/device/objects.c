/* The object tables. A slot is claimed by writing its owner, so that whatever a dead process held can be found. */
#include "device/objects.h"

#include <string.h>

#include "device/engine.h"
#include "device/refusal.h"

/* The profile's key for the size of each table. */
static const char *const limit_names[OBJECT_KINDS] = {
	[OBJECT_CONTEXT] = "max_contexts",
	[OBJECT_PD] = "max_pd",
	[OBJECT_AH] = "max_ah",
	[OBJECT_MR] = "max_mr",
	[OBJECT_CQ] = "max_cq",
	[OBJECT_COMP_CNTR] = "limit on completion counters",
	[OBJECT_QP] = "max_qp",
};

void *sim_object_next(struct model *model, const struct card *card, enum object_kind kind, uint32_t *index)
{
	while (*index < load_acquire(&card->tables[kind].high_water)) {
		void *object = sim_object_find(model, card, kind, (*index)++);

		if (object)
			return object;
	}
	return NULL;
}

static struct object *claim_from(struct engine *engine, struct card *card, enum object_kind kind, uint32_t start)
{
	struct object_table *table = &card->tables[kind];

	for (uint32_t step = 0, index = start; step < table->capacity; step++, index++) {
		struct object *obj;
		uint32_t no_owner = 0;

		if (index >= table->capacity)
			index = 0;
		obj = sim_object_at(engine->model, card, kind, index);
		if (load_relaxed(&obj->owner))
			continue;
		raise_to(&table->high_water, index + 1);
		if (atomic_compare_exchange_strong(&obj->owner, &no_owner, engine->number)) {
			obj->index = index;
			return obj;
		}
	}
	return NULL;
}

void *sim_object_claim(struct engine *engine, struct card *card, enum object_kind kind, const struct context *context)
{
	struct object_table *table = &card->tables[kind];
	struct object *obj;

	sim_reap_dead_processes(engine->model);
	/* Indices are reused at once, as QPNs are on a card. MR indices go round, so a stale key stays invalid. */
	obj = claim_from(engine, card, kind, kind == OBJECT_MR ? load_relaxed(&table->cursor) : 0);
	if (!obj)
		return sim_refuse(NULL, "the card's %s of %u ran out", limit_names[kind], table->capacity);
	store_relaxed(&table->cursor, obj->index + 1);

	memset(obj + 1, 0, table->slots.stride - sizeof(*obj));
	obj->generation = obj->generation % UINT16_MAX + 1;
	obj->context = context ? context->obj.index : obj->index;
	obj->pd = 0;
	return obj;
}

void sim_object_publish(struct object *obj)
{
	store_release(&obj->live, true);
}

void sim_object_free(struct object *obj)
{
	store_release(&obj->live, false);
	store_release(&obj->owner, 0);
}

static uint32_t reap_table(struct model *model, struct card *card, enum object_kind kind, uint32_t owner)
{
	uint32_t reaped = 0;

	for (uint32_t index = 0; index < load_acquire(&card->tables[kind].high_water); index++) {
		struct object *obj = sim_object_at(model, card, kind, index);

		if (load_acquire(&obj->owner) != owner)
			continue;
		store_release(&obj->live, false);
		if (kind == OBJECT_QP || kind == OBJECT_CQ)
			sim_fabric_clear_element(&model->fabric,
						 kind == OBJECT_QP ? &card->qp_memory : &card->cq_memory, index);
		sim_object_free(obj);
		reaped++;
	}
	return reaped;
}

static bool has_context(struct model *model, const struct card *card, uint32_t owner)
{
	for (uint32_t index = 0; index < load_acquire(&card->tables[OBJECT_CONTEXT].high_water); index++)
		if (load_acquire(&((struct object *)sim_object_at(model, card, OBJECT_CONTEXT, index))->owner) == owner)
			return true;
	return false;
}

void sim_objects_reap(struct model *model, uint32_t owner)
{
	struct node *lost_on = NULL;

	for (struct card *card = model->cards; card < model->cards + model->card_count; card++) {
		if (!has_context(model, card, owner))
			continue;
		/* Contexts go last: if this process dies too, they lead the next one to what is left. */
		for (int kind = OBJECT_QP; kind >= OBJECT_CONTEXT; kind--)
			if (reap_table(model, card, kind, owner) && kind == OBJECT_QP)
				lost_on = &model->nodes[card->node];
	}
	if (lost_on)
		add_relaxed(&lost_on->lost_processes, 1);
}
