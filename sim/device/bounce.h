/*
 * Bounce buffers, which carry the chunks of an RDMA transfer that the target has to copy itself. A process has one of
 * its own. While a stopped target keeps that busy, the chunks for other targets go through spare segments.
 */
#ifndef SIM_DEVICE_BOUNCE_H
#define SIM_DEVICE_BOUNCE_H

#include "device/work_request.h"

#define BOUNCE_SIZE (1 << 18)

struct bounce {
	_Atomic uint64_t ticket; /* of the chunk that the target may copy; or 0 */
	_Atomic bool is_answered;
	enum status status;
	alignas(CACHE_LINE) uint8_t data[BOUNCE_SIZE];
};

/* Gives the work request a buffer with a new ticket, unless it has to wait. A target has one chunk at a time. */
bool sim_bounce_take(struct engine *engine, struct work_request *wr, uint32_t target);
/* Gives back the work request's buffer, if it has one. A target that has not begun to copy no longer will. */
void sim_bounce_release(struct engine *engine, struct work_request *wr);
/* For the target. NULL if the initiator has given the chunk up. Either way, the hazard pointer is left set. */
struct bounce *sim_bounce_open(struct engine *engine, const struct inbox_entry *entry);
void sim_bounce_reap(struct model *model, uint32_t number);

#endif
