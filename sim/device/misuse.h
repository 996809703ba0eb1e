/* Misuses: things that a program did wrong, and that a card would punish silently or with a bare status. */
#ifndef SIM_DEVICE_MISUSE_H
#define SIM_DEVICE_MISUSE_H

#include "device/work_request.h"

/* srdlab_misuse_name() has their names. */
enum misuse_kind {
	MISUSE_CQ_OVERFLOW,
	MISUSE_MR_DESTROYED,
	MISUSE_AH_DESTROYED,
	MISUSE_BUFFER_CHANGED,
	MISUSE_BUFFER_UNMAPPED,
	MISUSE_OVERSIZED_BATCH,
	MISUSE_BAD_KEY,
	MISUSE_STALE_MR,
	MISUSE_BAD_WQE,
};

struct misuse_site {
	const struct card *card;
	const struct qp *qp;
	uint32_t sequence; /* the work request's number in its queue, from 1 */
	bool receive;	   /* that queue is the receive queue */
};

__attribute__((cold, format(printf, 4, 5))) void sim_report_misuse(struct engine *engine,
								   const struct misuse_site *site,
								   enum misuse_kind kind, const char *format, ...);

#define report_wr_misuse(engine, wr, ...) \
	sim_report_misuse(engine, &(struct misuse_site){ (wr)->qp->card, (wr)->qp, (wr)->sequence, false }, __VA_ARGS__)

static inline uint32_t sim_misuses_stored(const struct model *model)
{
	const uint32_t claimed = load_acquire(&model->misuse_count);

	return MIN(claimed, MAX_MISUSES);
}

#endif
