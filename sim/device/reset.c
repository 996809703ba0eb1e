#include "device/reset.h"

#include <errno.h>
#include <infiniband/verbs.h>

#include "device/engine.h"
#include "device/inbox_lock.h"

uint32_t sim_qp_state_when_lost(struct model *model, const struct card *card, const struct qp *qp)
{
	return load_acquire(&qp->state) == IBV_QPS_RESET || sim_card_removed_by(model, card) ? IBV_QPS_RESET :
											       IBV_QPS_ERR;
}

void sim_card_reset(struct model *model, struct card *card, uint32_t removed_by)
{
	struct qp *qp;

	if (removed_by)
		store_release(&card->removed_by, removed_by);
	raise_to(&card->last_lost_file_id, load_acquire(&model->last_file_id));
	for (uint32_t index = 0; (qp = sim_object_next(model, card, OBJECT_QP, &index));)
		store_release(&qp->state, sim_qp_state_when_lost(model, card, qp));
	atomic_fetch_add(&model->card_resets, 1);
	sim_process_wake_all(&model->fabric);
}

/* A reset that is not yet counted may have set the state while a sender was taking a receive. */
static void flush_receives(struct engine *engine, struct qp *qp)
{
	sim_inbox_await_sender(engine->model, engine->inbox, &engine->self->hazard);
	sim_engine_drain_inbox(engine);
	sim_rq_flush(engine, qp);
}

void sim_card_reset_catch_up(struct engine *engine)
{
	const uint32_t resets = load_acquire(&engine->model->card_resets);
	const bool is_news = resets != engine->card_resets;
	struct qp *qp;

	engine->card_resets = resets;
	LIST_FOREACH(qp, &engine->qps, link) {
		if (!sim_qp_is_lost(engine->model, qp))
			continue;
		if (is_news)
			sim_qp_modify(
				engine, qp,
				&(struct qp_change){ .mask = IBV_QP_STATE,
						     .state = sim_qp_state_when_lost(engine->model, qp->card, qp) });
		/* libefa does not know of the state, and goes on posting receives. */
		else if (load_relaxed(&qp->state) == IBV_QPS_ERR)
			flush_receives(engine, qp);
	}
}

int sim_card_reset_error(struct model *model, const struct card *card, uint32_t file_id, enum verb verb)
{
	if (!file_id)
		return sim_card_removed_by(model, card) ? ENODEV : 0;
	if (file_id > load_acquire(&card->last_lost_file_id))
		return 0;
	switch (verb) {
	/* The driver answers these without the card. */
	case VERB_query_device:
	case VERB_query_port:
	/* A program can clean up. */
	case VERB_dealloc_pd:
	case VERB_dereg_mr:
	case VERB_destroy_cq:
	case VERB_destroy_qp:
	case VERB_destroy_ah:
	case VERB_destroy_comp_cntr:
		return 0;
	default:
		return EIO;
	}
}
