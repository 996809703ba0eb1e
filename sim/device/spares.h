/*
 * The run's spare segments, which stand in for the memory that a stopped process keeps busy: an inbox that it does not
 * read, or an inbox or bounce buffer in which it was writing. None is reused while a hazard pointer points into it.
 */
#ifndef SIM_DEVICE_SPARES_H
#define SIM_DEVICE_SPARES_H

#include "device/model.h"

#define SEGMENT_SIZE (1 << 20)
/* The first segments are the inboxes' own, and the rest are spare. */
#define SEGMENTS (MAX_PROCESSES + SPARE_SEGMENTS)
/* Fresh pages are slow, so a process that is only busy is waited for. */
#define SPARE_PATIENCE_NS (20 * NS_PER_MS)

static inline char *sim_segment_at(struct model *model, uint32_t segment)
{
	return sim_fabric_element(&model->fabric, &model->segments, segment);
}

static inline bool sim_segment_has_hazard(struct model *model, uint32_t segment)
{
	return sim_hazard_is_within(&model->fabric, sim_segment_at(model, segment), SEGMENT_SIZE);
}

/*
 * Returns a zeroed segment of the first `among` spares, or 0. The holder's low half is the number of the process with
 * whose death the segment is released, and its high half tells one use from the next.
 */
uint32_t sim_spare_take(struct model *model, uint64_t holder, uint32_t among);
/* For a segment that has not been written to. Does nothing if it has been released meanwhile. */
void sim_spare_put_back(struct model *model, uint32_t segment, uint64_t holder);
/* For the process that holds it. */
void sim_spare_release(struct model *model, uint32_t segment);
void sim_spares_reap(struct model *model, uint32_t number);

#endif
