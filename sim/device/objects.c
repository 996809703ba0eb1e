/* The object tables. A slot is claimed by writing its owner, so that whatever a dead process held can be found. */
#include "device/objects.h"

#include <string.h>

#include "device/engine.h"

void *object_next(struct fabric *fabric, const struct card *card, enum object_kind kind, uint32_t *index)
{
	while (*index < load_acquire(&card->tables[kind].high_water)) {
		void *object = object_find(fabric, card, kind, (*index)++);

		if (object)
			return object;
	}
	return NULL;
}

static struct slot *claim_from(struct engine *engine, struct card *card, enum object_kind kind, uint32_t start)
{
	struct table *table = &card->tables[kind];

	for (uint32_t step = 0, index = start; step < table->capacity; step++, index++) {
		struct slot *slot;
		uint32_t nobody = 0;

		if (index >= table->capacity)
			index = 0;
		slot = object_at(engine->fabric, card, kind, index);
		if (load_relaxed(&slot->owner))
			continue;
		raise_to(&table->high_water, index + 1);
		if (atomic_compare_exchange_strong(&slot->owner, &nobody, engine->number)) {
			slot->index = index;
			return slot;
		}
	}
	return NULL;
}

void *object_claim(struct engine *engine, struct card *card, enum object_kind kind, const struct context *context)
{
	struct table *table = &card->tables[kind];
	struct slot *slot;

	process_reap_dead(engine->fabric);
	/* Other numbers are reused at once, as QPNs are on a card. Keys go round, so that a stale one stays invalid. */
	slot = claim_from(engine, card, kind, kind == OBJECT_MR ? load_relaxed(&table->cursor) : 0);
	if (!slot)
		return NULL;
	store_relaxed(&table->cursor, slot->index + 1);

	memset(slot + 1, 0, table->slots.stride - sizeof(*slot));
	slot->generation = slot->generation % UINT16_MAX + 1;
	slot->context = context ? context->slot.index : slot->index;
	slot->pd = 0;
	return slot;
}

void object_publish(struct slot *slot)
{
	store_release(&slot->live, true);
}

void object_free(struct slot *slot)
{
	store_release(&slot->live, false);
	store_release(&slot->owner, 0);
}

static uint32_t reap_table(struct fabric *fabric, struct card *card, enum object_kind kind, uint32_t owner)
{
	uint32_t reaped = 0;

	for (uint32_t index = 0; index < load_acquire(&card->tables[kind].high_water); index++) {
		struct slot *slot = object_at(fabric, card, kind, index);

		if (load_acquire(&slot->owner) != owner)
			continue;
		store_release(&slot->live, false);
		if (kind == OBJECT_QP || kind == OBJECT_CQ)
			fabric_clear(fabric, kind == OBJECT_QP ? &card->qp_memory : &card->cq_memory, index);
		object_free(slot);
		reaped++;
	}
	return reaped;
}

static bool has_context(struct fabric *fabric, const struct card *card, uint32_t owner)
{
	for (uint32_t index = 0; index < load_acquire(&card->tables[OBJECT_CONTEXT].high_water); index++)
		if (load_acquire(&((struct slot *)object_at(fabric, card, OBJECT_CONTEXT, index))->owner) == owner)
			return true;
	return false;
}

void objects_reap(struct fabric *fabric, uint32_t owner)
{
	struct node *lost_on = NULL;

	for (struct card *card = fabric->cards; card < fabric->cards + fabric->card_count; card++) {
		if (!has_context(fabric, card, owner))
			continue;
		/* Contexts go last, since they show that there is more to do. */
		for (int kind = OBJECT_QP; kind >= OBJECT_CONTEXT; kind--)
			if (reap_table(fabric, card, kind, owner) && kind == OBJECT_QP)
				lost_on = &fabric->nodes[card->node];
	}
	if (lost_on)
		add_relaxed(&lost_on->lost_processes, 1);
}
