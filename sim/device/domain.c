/* Contexts, protection domains and address handles. */
#include <errno.h>

#include "device/engine.h"
#include "device/misuse.h"

int context_create(struct engine *engine, struct card *card, uint32_t family, struct context **context)
{
	*context = object_claim(engine, card, OBJECT_CONTEXT, NULL);
	if (!*context)
		return ENOMEM;
	(*context)->card = card->index;
	(*context)->family = family ? family : add_relaxed(&engine->fabric->families, 1) + 1;
	object_publish(&(*context)->slot);
	return 0;
}

static void destroy_leftover(struct engine *engine, struct card *card, enum object_kind kind, void *object)
{
	uint32_t events_read;

	if (kind == OBJECT_QP)
		qp_destroy(engine, object);
	else if (kind == OBJECT_CQ)
		cq_destroy(engine, card, object, &events_read);
	else if (kind == OBJECT_MR)
		mr_destroy(engine, card, object);
	else
		object_free(object);
}

void context_destroy(struct engine *engine, struct context *context)
{
	struct card *card = &engine->fabric->cards[context->card];
	const uint32_t context_index = context->slot.index;
	struct slot *slot;

	for (int kind = OBJECT_QP; kind >= OBJECT_CONTEXT; kind--)
		for (uint32_t index = 0; (slot = object_next(engine->fabric, card, kind, &index));)
			if (load_relaxed(&slot->owner) == engine->number && slot->context == context_index)
				destroy_leftover(engine, card, kind, slot);
}

int pd_create(struct engine *engine, struct context *context, struct pd **pd)
{
	*pd = object_claim(engine, &engine->fabric->cards[context->card], OBJECT_PD, context);
	if (!*pd)
		return ENOMEM;
	(*pd)->family = context->family;
	object_publish(&(*pd)->slot);
	return 0;
}

int pd_destroy(struct engine *engine, struct card *card, struct pd *pd)
{
	static const enum object_kind members[] = { OBJECT_QP, OBJECT_AH, OBJECT_MR };
	const struct slot *slot;

	process_reap_dead(engine->fabric);
	for (size_t i = 0; i < ARRAY_SIZE(members); i++)
		for (uint32_t index = 0; (slot = object_next(engine->fabric, card, members[i], &index));)
			if (slot->pd == pd_id(pd))
				return EBUSY;
	object_free(&pd->slot);
	return 0;
}

static bool ah_leads(const struct ah *ah, uint32_t from_pd, const struct card *destination)
{
	return ah->slot.pd == from_pd && ah->card == destination->index;
}

static struct ah *ah_in_pd(struct fabric *fabric, const struct card *card, uint32_t id, const struct card *destination)
{
	const struct pd *pd = object_at(fabric, card, OBJECT_PD, id & UINT16_MAX);
	struct ah *ah = object_find(fabric, card, OBJECT_AH, load_relaxed(&pd->ahn_by_card[destination->index]));

	if (ah && ah_leads(ah, id, destination))
		return ah;
	for (uint32_t index = 0;
	     load_relaxed(&pd->has_twin_ahs) && (ah = object_next(fabric, card, OBJECT_AH, &index));)
		if (ah_leads(ah, id, destination))
			return ah;
	return NULL;
}

uint16_t ah_reverse(struct fabric *fabric, const struct card *card, const struct qp *qp, const struct card *source)
{
	const struct ah *ah = ah_in_pd(fabric, card, qp->slot.pd, source);

	return ah ? ah->slot.index : UNKNOWN_AH;
}

int ah_create(struct engine *engine, struct context *context, struct pd *pd, const uint8_t gid[16], struct ah **ah)
{
	struct card *card = &engine->fabric->cards[context->card];
	const struct card *destination = fabric_card_by_gid(engine->fabric, gid);

	if (!destination)
		return EINVAL;
	*ah = ah_in_pd(engine->fabric, card, pd_id(pd), destination);
	if (*ah && load_relaxed(&(*ah)->slot.owner) == engine->number) {
		(*ah)->references++;
		return 0;
	}
	if (*ah)
		store_relaxed(&pd->has_twin_ahs, true);

	*ah = object_claim(engine, card, OBJECT_AH, context);
	if (!*ah)
		return ENOMEM;
	(*ah)->slot.pd = pd_id(pd);
	(*ah)->card = destination->index;
	(*ah)->references = 1;
	object_publish(&(*ah)->slot);
	store_release(&pd->ahn_by_card[destination->index], (*ah)->slot.index);
	return 0;
}

void ah_destroy(struct engine *engine, struct card *card, struct ah *ah)
{
	if (--ah->references)
		return;
	for_each_waiting(engine, request, next) {
		if (request->qp->card != card || request->wqe.ahn != ah->slot.index)
			continue;
		misuse_by(engine, request, MISUSE_AH_DESTROYED, "AH %u was destroyed before the request completed",
			  ah->slot.index);
		engine_abort(engine, request, STATUS_FLUSHED);
	}
	object_free(&ah->slot);
}
