/*
 * The engine: the part of the card that runs in one process. It fetches that process's work requests, carries them to
 * their targets, and places what others have staged for it.
 *
 * It is plain code over the fabric and its clock, with no thread or lock of its own. Callers take turns.
 */
#ifndef SIM_DEVICE_ENGINE_H
#define SIM_DEVICE_ENGINE_H

#include "device/request.h"

struct engine {
	struct fabric *fabric;
	struct process *self;
	uint32_t number, node;

	/* Copy the program's memory by system call: slower, but safe from unmapped memory under any signal handler. */
	bool careful;
	_Atomic bool polled_by_verbs;

	LIST_HEAD(, qp) qps; /* by how lately a sweep found work in them */
	struct qp *next_to_sweep;
	uint64_t sweeps;
	LIST_HEAD(, cq) cqs;

	TAILQ_HEAD(, request) waiting; /* oldest first */
	_Atomic bool has_waiting;
	_Atomic uint64_t next_due_ns;
	_Atomic uint32_t fault_epoch_seen;
	bool revisit; /* a request earlier in the list may have become due */

	/* A target is full if its entry equals the round; later requests then queue up, and keep their order. */
	uint32_t round, full_in_round[MAX_PROCESSES];

	/* The receive whose buffer is the next to be fetched into the cache */
	const struct qp *cold_qp;
	uint16_t cold_position;

	const struct request *copier; /* the one request that is using the bounce buffer */

	/* The active fault rules, as of an epoch */
	uint32_t rules_epoch, rule_count;
	uint16_t rule_ids[SRDLAB_MAX_FAULTS];
};

void engine_init(struct engine *engine, struct fabric *fabric, struct process *self, uint32_t node);

/* These return whether they found work. */
bool engine_ring(struct engine *engine, struct qp *qp); /* takes what is new in one send queue */
bool engine_ring_all(struct engine *engine);
/* For every poll of a program that rings doorbells unseen: the busy queues, and one of the idle ones in turn. */
bool engine_sweep(struct engine *engine);
bool engine_place(struct engine *engine);    /* empties the inbox */
bool engine_progress(struct engine *engine); /* that, and moves waiting requests on */
bool engine_step(struct engine *engine);     /* all of the above, and CQ doorbells */

/* Whether engine_progress() has anything to do. Safe while another thread is in the engine. */
static inline bool engine_has_work(const struct engine *engine)
{
	struct fabric *fabric = engine->fabric;

	if (inbox_peek(fabric, engine->self))
		return true;
	return load_relaxed(&engine->has_waiting) &&
	       (load_relaxed(&engine->fault_epoch_seen) != load_relaxed(&fabric->fault_epoch) ||
		load_relaxed(&engine->next_due_ns) <= fabric_now_ns(fabric));
}

/* Completes a waiting request now, with that status unless it already has one. */
void engine_abort(struct engine *engine, struct request *request, enum status status);
/* Frees a request wherever it is, writing no completion. */
void engine_retire(struct engine *engine, struct request *request);

/* The body may retire the request at hand. */
#define for_each_waiting(engine, each, next) \
	for (struct request * (each) = TAILQ_FIRST(&(engine)->waiting), *(next); \
	     (each) && ((next) = TAILQ_NEXT(each, link), true); (each) = (next))

#endif
