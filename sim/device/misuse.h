/* Findings: things that a program did wrong, and that a card would punish silently or with a bare status. */
#ifndef SIM_DEVICE_MISUSE_H
#define SIM_DEVICE_MISUSE_H

#include "device/request.h"

#define MISUSE_CQ_OVERFLOW "cq-overflow"
#define MISUSE_MR_DESTROYED "mr-destroyed"
#define MISUSE_AH_DESTROYED "ah-destroyed"
#define MISUSE_BUFFER_CHANGED "buffer-changed"
#define MISUSE_BUFFER_UNMAPPED "buffer-unmapped"
#define MISUSE_OVERSIZED_BATCH "oversized-batch"
#define MISUSE_BAD_KEY "bad-key"

struct culprit {
	const struct card *card;
	const struct qp *qp;
	uint32_t request;
	bool receive;
};

__attribute__((cold, format(printf, 4, 5))) void misuse(struct engine *engine, const struct culprit *culprit,
							const char *kind, const char *format, ...);

#define misuse_by(engine, request, ...) \
	misuse(engine, &(struct culprit){ (request)->qp->card, (request)->qp, (request)->sequence, false }, __VA_ARGS__)

#endif
