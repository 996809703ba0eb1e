/* Faults enter at three places: a control command, a packet on the wire, a completion. */
#ifndef SIM_FAULT_FAULT_H
#define SIM_FAULT_FAULT_H

#include "device/request.h"
#include "fault/rule.h"

/* rules.c */

static inline struct rule *rule_by_id(struct fabric *fabric, uint32_t id)
{
	return &fabric->rules[id - 1];
}

/* Brings the engine's list of active rules up to date. */
void rules_refresh(struct engine *engine);

/* commands.c */

/* The errno that a rule makes this command fail with, or 0. */
int fault_command(struct engine *engine, const struct card *card, const struct command_facts *facts);

/* requests.c */

/* False only if a request that has just been fetched may go its way as if there were no rules. */
bool fault_concerns(struct engine *engine, struct request *request);
/* Lets the rules act on a request before its stage runs. False if it must wait. */
bool fault_admit(struct engine *engine, struct request *request);
/* Which request to move on when the waiting list comes to this one: usually itself, or NULL if it is not yet due. */
struct request *fault_choose_to_resume(struct engine *engine, struct request *request, uint64_t now_ns);

/* effects.c */

/* False for the kinds that fail control commands. */
bool effect_exists(const struct srdlab_fault *fault);
/* STAGE_REFUSED stands for each attempt to deliver. */
bool effect_acts_at(const struct srdlab_fault *fault, enum stage stage);
/* Whether the kind has any meaning for this request. */
bool effect_applies(struct engine *engine, const struct srdlab_fault *fault, const struct request *request);
/* Does what the rule says. False if the request must now wait. */
bool effect_apply(struct engine *engine, const struct srdlab_fault *fault, struct request *request, uint64_t random);
/* Ends a request that has waited out a partition. */
void effect_time_out(struct engine *engine, struct request *request);

#endif
