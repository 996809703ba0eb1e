/* Contexts and protection domains. */
#include <errno.h>

#include "device/comp_cntr.h"
#include "device/engine.h"

int sim_context_create(struct engine *engine, struct card *card, uint32_t file_id, struct context **context)
{
	*context = sim_object_claim(engine, card, OBJECT_CONTEXT, NULL);
	if (!*context)
		return ENOMEM;
	(*context)->card = card->index;
	(*context)->file_id = file_id ? file_id : add_relaxed(&engine->model->last_file_id, 1) + 1;
	sim_object_publish(&(*context)->obj);
	return 0;
}

static void destroy_leftover(struct engine *engine, struct card *card, enum object_kind kind, void *object)
{
	uint32_t events_read;

	if (kind == OBJECT_QP)
		sim_qp_destroy(engine, object);
	else if (kind == OBJECT_CQ)
		sim_cq_destroy(engine, card, object, &events_read);
	else if (kind == OBJECT_COMP_CNTR)
		sim_comp_cntr_destroy(object);
	else if (kind == OBJECT_MR)
		sim_mr_destroy(engine, card, object);
	else
		sim_object_free(object);
}

void sim_context_destroy(struct engine *engine, struct context *context)
{
	struct card *card = &engine->model->cards[context->card];
	const uint32_t context_index = context->obj.index;
	struct object *obj;

	for (int kind = OBJECT_QP; kind >= OBJECT_CONTEXT; kind--)
		for (uint32_t index = 0; (obj = sim_object_next(engine->model, card, kind, &index));)
			if (load_relaxed(&obj->owner) == engine->number && obj->context == context_index)
				destroy_leftover(engine, card, kind, obj);
}

int sim_pd_create(struct engine *engine, struct context *context, struct pd **pd)
{
	*pd = sim_object_claim(engine, &engine->model->cards[context->card], OBJECT_PD, context);
	if (!*pd)
		return ENOMEM;
	(*pd)->file_id = context->file_id;
	sim_object_publish(&(*pd)->obj);
	return 0;
}

int sim_pd_destroy(struct engine *engine, struct card *card, struct pd *pd)
{
	static const enum object_kind members[] = { OBJECT_QP, OBJECT_AH, OBJECT_MR };
	const struct object *obj;

	sim_reap_dead_processes(engine->model);
	for (size_t i = 0; i < ARRAY_SIZE(members); i++)
		for (uint32_t index = 0; (obj = sim_object_next(engine->model, card, members[i], &index));)
			if (obj->pd == sim_pd_id(pd))
				return EBUSY;
	sim_object_free(&pd->obj);
	return 0;
}
