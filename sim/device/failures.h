/* The control commands that failed, kept for the run's report. */
#ifndef SIM_DEVICE_FAILURES_H
#define SIM_DEVICE_FAILURES_H

#include "device/model.h"
#include "device/refusal.h"

/*
 * Records a failure with the reason that sim_refuse() has left. request says what was asked for, such as "4096 bytes".
 * Failures on one node with the same verb, errno and reason share a record, which describes the first.
 */
__attribute__((cold)) void sim_failure_record(struct model *model, const struct card *card, enum verb verb, int error,
					      const char *request);

static inline uint32_t sim_failures_stored(const struct model *model)
{
	const uint32_t claimed = load_acquire(&model->failure_count);

	return MIN(claimed, MAX_FAILURES);
}

#endif
