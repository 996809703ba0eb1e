/* Address handles. A PD has one AH for each destination card, which repeated creations share. */
#include <errno.h>

#include "device/engine.h"
#include "device/misuse.h"
#include "device/refusal.h"

static bool ah_matches(const struct ah *ah, uint32_t from_pd, const struct card *destination)
{
	return ah->obj.pd == from_pd && ah->card == destination->index;
}

static __attribute__((cold)) struct ah *find_duplicate(struct model *model, const struct card *card, uint32_t id,
						       const struct card *destination)
{
	struct ah *ah;

	for (uint32_t index = 0; (ah = sim_object_next(model, card, OBJECT_AH, &index));)
		if (ah_matches(ah, id, destination))
			return ah;
	return NULL;
}

static ALWAYS_INLINE struct ah *find_ah(struct model *model, const struct card *card, uint32_t id,
					const struct card *destination)
{
	const struct pd *pd = sim_object_at(model, card, OBJECT_PD, id & UINT16_MAX);
	struct ah *ah = sim_object_find(model, card, OBJECT_AH, load_relaxed(&pd->ahn_by_card[destination->index]));

	if (ah && ah_matches(ah, id, destination))
		return ah;
	return load_relaxed(&pd->has_duplicate_ahs) ? find_duplicate(model, card, id, destination) : NULL;
}

ALWAYS_INLINE uint16_t sim_ah_reverse_lookup(struct model *model, const struct card *card, const struct qp *qp,
					     const struct card *source)
{
	const struct ah *ah = find_ah(model, card, qp->obj.pd, source);

	return ah ? ah->obj.index : UNKNOWN_AH;
}

int sim_ah_create(struct engine *engine, struct context *context, struct pd *pd, const uint8_t gid[16], struct ah **ah)
{
	struct card *card = &engine->model->cards[context->card];
	const struct card *destination = sim_card_by_gid(engine->model, gid);

	if (!destination)
		return sim_refuse(EINVAL, "no card of this run has the GID");
	*ah = find_ah(engine->model, card, sim_pd_id(pd), destination);
	if (*ah && load_relaxed(&(*ah)->obj.owner) == engine->number) {
		(*ah)->references++;
		return 0;
	}
	if (*ah)
		store_relaxed(&pd->has_duplicate_ahs, true);

	*ah = sim_object_claim(engine, card, OBJECT_AH, context);
	if (!*ah)
		return ENOMEM;
	(*ah)->obj.pd = sim_pd_id(pd);
	(*ah)->card = destination->index;
	(*ah)->references = 1;
	sim_object_publish(&(*ah)->obj);
	store_release(&pd->ahn_by_card[destination->index], (*ah)->obj.index);
	return 0;
}

void sim_ah_destroy(struct engine *engine, struct card *card, struct ah *ah)
{
	if (--ah->references)
		return;
	for_each_waiting(engine, wr, next) {
		if (wr->qp->card != card || wr->wqe.ahn != ah->obj.index)
			continue;
		report_wr_misuse(engine, wr, MISUSE_AH_DESTROYED, "AH %u was destroyed before the request completed",
				 ah->obj.index);
		sim_engine_abort(engine, wr, STATUS_FLUSHED);
	}
	sim_object_free(&ah->obj);
}
