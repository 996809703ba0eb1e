/*
 * The engine: the part of the card that runs in one process. It fetches that process's work requests, carries them to
 * their targets, and places what others have staged for it.
 *
 * It is plain code over the fabric and its clock, with no thread or lock of its own. Its callers serialise.
 */
#ifndef SIM_DEVICE_ENGINE_H
#define SIM_DEVICE_ENGINE_H

#include "device/resends.h"
#include "device/wait_queue.h"

#define TARGET_CACHE_BITS 7
#define MAX_WATCHED_SQS 4

struct engine {
	struct model *model;
	struct fabric *fabric; /* the model's */
	struct process *self;
	struct inbox *inbox; /* this process's */
	char *segments;
	uint64_t locked_position; /* in the inbox that it has locked */
	/* For sim_engine_has_work(): the entry at the inbox's head, and the base of its stamp */
	const struct inbox_entry *_Atomic next_entry;
	_Atomic uint64_t next_stamp_base;
	uint32_t number, node;

	/* Copy the program's memory by system call: slower, but safe from unmapped memory under any signal handler. */
	bool copy_by_syscall;

	LIST_HEAD(, qp) qps;	 /* first the one in which sim_engine_scan_sqs() last found work */
	struct qp *next_to_scan; /* of the idle ones */
	uint64_t scans;
	/*
	 * For sim_engine_may_have_wqes(): the busy send queues, or all if they fit. Both words lie in the fabric, and
	 * so stay readable after their QP has gone.
	 */
	struct watched_sq {
		const _Atomic uint32_t *_Atomic doorbell; /* NULL after the last */
		const _Atomic uint16_t *_Atomic fetched;
	} watched[MAX_WATCHED_SQS];
	uint32_t qp_count;
	_Atomic uint32_t polls_per_scan; /* 0 if every send queue is watched */
	_Atomic uint32_t polls_since_scan;
	LIST_HEAD(, cq) cqs;
	int provider_waits;		 /* the threads in a libfabric call that may arm one of them */
	_Atomic bool overflow_suspected; /* of one of them, now or earlier */
	_Atomic bool polled_in_vain;	 /* the program has polled one of them through verbs, and found it empty */

	struct wait_queue waiting;
	/*
	 * Each pass over the wait queue is a round. An inbox that was found full counts as full for the rest of the
	 * round, so that no small work request overtakes a large one.
	 */
	uint32_t round, full_in_round[MAX_PROCESSES];

	/* The receive whose buffer sim_rq_prefetch() is to fetch */
	const struct qp *prefetch_qp;
	uint16_t prefetch_position;

	/* bounce.c */
	struct {
		uint64_t count, own_since_ns;
		bool is_with[MAX_PROCESSES]; /* the target of that number has a chunk to copy */
	} bounces;

	uint64_t last_packet_record; /* its position in the trace */

	uint32_t card_resets;	  /* the model's count, when this process last caught up */
	uint32_t seen_by_tail[2]; /* requests for which chaos has drawn its long tail: the others, and the writes */
	struct rule_list rules;
	struct pins pins;
	struct refused_table refused;
	struct target targets[1 << TARGET_CACHE_BITS]; /* the latest of each hash (wire.c) */
};

void sim_engine_init(struct engine *engine, struct model *model, struct process *self, uint32_t node);

void sim_engine_add_qp(struct engine *engine, struct qp *qp);
void sim_engine_remove_qp(struct engine *engine, struct qp *qp);

/* These six return whether they found work. */

/* Fetches the WQEs up to the doorbell, and takes each as far as it can go. */
bool sim_engine_process_sq(struct engine *engine, struct qp *qp);
bool sim_engine_process_all_sqs(struct engine *engine);
/* Processes the direct send queues: all if they are few, or else the busy ones and an idle one for each poll. */
bool sim_engine_scan_sqs(struct engine *engine);
bool sim_engine_drain_inbox(struct engine *engine);
/* Drains the inbox, and resumes the waiting work requests that are due. */
bool sim_engine_progress(struct engine *engine);
/* All of the above, and the CQs' doorbells. */
bool sim_engine_step(struct engine *engine);

/* For an engine that has waiting work requests: whether any may go on. */
bool sim_engine_has_due_wrs(const struct engine *engine);

static inline uint64_t sim_engine_next_stamp(const struct engine *engine)
{
	return sim_inbox_read_stamp(load_relaxed(&engine->next_entry), load_relaxed(&engine->next_stamp_base));
}

/* Whether sim_engine_progress() has anything to do. Safe while another thread is in the engine. */
static inline bool sim_engine_has_work(const struct engine *engine)
{
	return sim_engine_next_stamp(engine) <= STAMP_LAST ||
	       (unlikely(load_relaxed(&engine->waiting.occupied)) && sim_engine_has_due_wrs(engine));
}

/* Counts a poll. */
static inline bool sim_engine_scan_is_due(struct engine *engine)
{
	const uint32_t polls = load_relaxed(&engine->polls_since_scan) + 1;

	store_relaxed(&engine->polls_since_scan, polls);
	return polls >= load_relaxed(&engine->polls_per_scan);
}

/* Whether a poll needs sim_engine_scan_sqs(). Safe while another thread is in the engine. */
static inline bool sim_engine_may_have_wqes(struct engine *engine)
{
#pragma GCC unroll 4
	for (size_t i = 0; i < MAX_WATCHED_SQS; i++) {
		const _Atomic uint32_t *doorbell = load_acquire(&engine->watched[i].doorbell);

		if (!doorbell)
			break;
		if ((uint16_t)load_relaxed(doorbell) != load_relaxed(load_relaxed(&engine->watched[i].fetched)))
			return true;
	}
	return unlikely(load_relaxed(&engine->polls_per_scan)) && sim_engine_scan_is_due(engine);
}

/* Takes a work request through its states, with the fault rules, until it completes or has to wait. */
void sim_engine_advance(struct engine *engine, struct work_request *wr);
/* Completes a waiting work request now, with that status unless it already has one. */
void sim_engine_abort(struct engine *engine, struct work_request *wr, enum status status);
/* Frees a work request wherever it is, writing no completion. */
void sim_engine_retire(struct engine *engine, struct work_request *wr);

#endif
