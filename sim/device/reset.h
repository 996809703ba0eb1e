/*
 * A card that is reset or removed loses every context that is open on it, for good. After a reset their QPs are in ERR,
 * and flush what they have and what they get. After a removal they are in RESET, and no CQE is written any more.
 *
 * The process in which the fault fires stops the QPs at once, whoever owns them. Each owner does the rest in its next
 * sim_engine_step().
 */
#ifndef SIM_DEVICE_RESET_H
#define SIM_DEVICE_RESET_H

#include "device/objects.h"

/* removed_by is the id of the rule that keeps the card away, or 0 for a reset. */
void sim_card_reset(struct model *model, struct card *card, uint32_t removed_by);
/* Ends the work requests of this process's lost QPs. */
void sim_card_reset_catch_up(struct engine *engine);
/* An enum ibv_qp_state. A QP that a removal has silenced stays so through later resets. */
uint32_t sim_qp_state_when_lost(struct model *model, const struct card *card, const struct qp *qp);
/* The errno of a command on that descriptor, or 0. file_id is 0 while it has no context. */
int sim_card_reset_error(struct model *model, const struct card *card, uint32_t file_id, enum verb verb);

/* The id of the active rule that has removed the card, or 0. */
static inline uint32_t sim_card_removed_by(struct model *model, const struct card *card)
{
	const uint32_t id = load_acquire(&card->removed_by);

	return id && load_acquire(&sim_rule_by_id(&model->rules, id)->active) ? id : 0;
}

static inline bool sim_qp_is_lost(struct model *model, const struct qp *qp)
{
	const uint32_t last = load_acquire(&qp->card->last_lost_file_id);

	return last &&
	       ((const struct context *)sim_object_at(model, qp->card, OBJECT_CONTEXT, qp->obj.context))->file_id <=
		       last;
}

#endif
