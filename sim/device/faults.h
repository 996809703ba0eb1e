/* Faults enter at three places: a control command, a packet on the wire, a completion. */
#ifndef SIM_DEVICE_FAULTS_H
#define SIM_DEVICE_FAULTS_H

#include "device/work_request.h"

/* fault_points.c */

/* The errno that a fault makes this command fail with, or 0. file_id is that of its context, if it has one. */
int sim_faults_fail_command(struct engine *engine, const struct card *card, uint32_t file_id,
			    const struct command_info *info);
/* False if a work request that has just been fetched may take the fast path, which looks at no rule. */
bool sim_faults_concern(struct engine *engine, struct work_request *wr);
/* Lets the rules act on a work request before its state's handler. False if it must wait. */
bool sim_faults_admit(struct engine *engine, struct work_request *wr);
void sim_faults_note_first_rnr_nak(struct engine *engine, struct work_request *wr);

/* fault_effects.c */

/* False for the kinds that fail control commands. */
bool sim_effect_exists(const struct srdlab_fault *fault);
/* Here WR_RNR_BACKOFF stands for every attempt to deliver, the first included. */
bool sim_effect_acts_at(const struct srdlab_fault *fault, enum wr_state state);
/* Whether the kind has any meaning for this work request. */
bool sim_effect_applies(struct engine *engine, const struct srdlab_fault *fault, const struct work_request *wr);
/* False if the kind changes what arrives, and this attempt will not arrive or has been changed so already. */
bool sim_effect_applies_now(struct engine *engine, const struct srdlab_fault *fault, const struct work_request *wr);
/* Does what the rule with that id says. False if the work request must now wait. */
bool sim_effect_apply(struct engine *engine, uint32_t id, struct work_request *wr, uint64_t random);
/* As a partition does, for a work request to the card that the rule has removed. */
bool sim_effect_get_no_answer(struct engine *engine, uint32_t id, struct work_request *wr);

/* chaos_tail.c */

/* Whether this new work request goes into the long tail. */
bool sim_tail_draw(struct engine *engine, const struct srdlab_fault *fault, const struct work_request *wr,
		   uint64_t draw);
/* Returns false, as sim_wr_wait() does. */
bool sim_tail_hold(struct engine *engine, const struct srdlab_fault *fault, struct work_request *wr);
/* Gives the peer time to act on a later work request before the held one arrives. */
void sim_tail_extend(struct engine *engine, struct work_request *held, const struct work_request *later);

#endif
