/*
 * The work requests of one process that cannot move: on the wire, after an RNR NAK, for room in an inbox, for the
 * target's copy, or because of a fault. Each waits in the state that it has reached, and later ones go by.
 *
 * On a wire that takes time, thousands wait for the clock alone. Those are timed, and kept in a heap. The others are
 * blocked, and a pass over their list asks each whether it can go on.
 */
#ifndef SIM_DEVICE_WAIT_QUEUE_H
#define SIM_DEVICE_WAIT_QUEUE_H

#include "device/work_request.h"

struct wait_queue {
	TAILQ_HEAD(, work_request) wrs, blocked; /* oldest first */
	struct due_node *timed;
	uint64_t blocked_due_ns; /* when the next pass is due */
	uint64_t pass_ns;	 /* during a pass by the real clock, when it began; else 0 */
	uint64_t resumed_at_ns;	 /* while a timed work request is being advanced, the time that it was due; else 0 */
	bool rescan;		 /* one that the current pass has left behind may have become due */

	/* Also read without the engine's lock, by sim_engine_has_work() */
	_Atomic bool occupied;
	_Atomic uint64_t next_due_ns;
	_Atomic uint32_t rules_epoch; /* of the rule table, at the last pass */
};

/* The body may advance or retire the work request at hand. */
#define for_each_in_list(list, field, each, next) \
	for (struct work_request * (each) = TAILQ_FIRST(list), *(next); \
	     (each) && ((next) = TAILQ_NEXT(each, field), true); (each) = (next))
#define for_each_waiting(engine, each, next) for_each_in_list(&(engine)->waiting.wrs, link, each, next)
#define for_each_blocked(engine, each, next) for_each_in_list(&(engine)->waiting.blocked, blocked_link, each, next)

void sim_wait_queue_init(struct wait_queue *queue);
/* Takes in a work request for which sim_wr_wait() was called. One that is queued already keeps its place. */
void sim_wait_queue_add(struct wait_queue *queue, struct work_request *wr);
void sim_wait_queue_remove(struct wait_queue *queue, struct work_request *wr);
/* Counts wr as having overtaken the earlier work requests of its QP that wait in the same state. */
void sim_wait_queue_note_overtaking(struct engine *engine, const struct work_request *wr);
/* Clears the reason of a wait that is over. A work request that has waited out a partition fails here. */
void sim_wait_queue_end_wait(struct engine *engine, struct work_request *wr);
/*
 * Before a QP, or with NULL the process, stops sending: delivers at once the single packets that have left the card, or
 * would have in the time that a control command takes. Those that chaos only delays have left it.
 */
void sim_wait_queue_land_packets(struct engine *engine, const struct qp *qp);
/* Advances every work request whose wait is over. True if any got further than a full inbox or a pending copy. */
bool sim_wait_queue_resume(struct engine *engine);

#endif
