#include "device/failures.h"

#include <stdio.h>
#include <string.h>

static bool add_to_earlier(struct model *model, uint32_t node, enum verb verb, int error)
{
	for (struct failure_record *old = model->failures; old < model->failures + sim_failures_stored(model); old++) {
		if (load_acquire(&old->count) && old->command.node == node && old->command.verb == verb &&
		    old->command.error == error && !strcmp(old->command.reason, sim_refusal_reason)) {
			add_relaxed(&old->count, 1);
			return true;
		}
	}
	return false;
}

void sim_failure_record(struct model *model, const struct card *card, enum verb verb, int error, const char *request)
{
	struct failure_record *record;
	uint32_t index;

	if (add_to_earlier(model, card->node, verb, error) || sim_failures_stored(model) == MAX_FAILURES)
		return;
	index = add_relaxed(&model->failure_count, 1);
	if (index >= MAX_FAILURES)
		return;
	record = &model->failures[index];
	record->command = (struct srdlab_failed_command){ .node = card->node, .verb = verb, .error = error };
	snprintf(record->command.request, sizeof(record->command.request), "%s", request);
	snprintf(record->command.reason, sizeof(record->command.reason), "%s", sim_refusal_reason);
	store_release(&record->count, 1);
}
