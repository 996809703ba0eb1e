/*
 * A work request on its way through the card.
 *
 *     FETCHED --> ON_WIRE --> ACCEPTED --> PLACED --> ACKNOWLEDGED --> COMPLETED
 *                  ^   |
 *                  |   v             An error at any stage leads straight to ACKNOWLEDGED.
 *                 REFUSED
 *
 * A healthy request passes through all of them in one call. Otherwise it waits where it is, on its engine's waiting
 * list, and later ones go by.
 */
#ifndef SIM_DEVICE_REQUEST_H
#define SIM_DEVICE_REQUEST_H

#include "device/objects.h"
#include "fabric/inbox.h"

enum stage {
	STAGE_COMPLETED,    /* its CQE is written, and the slot is free */
	STAGE_FETCHED,	    /* read from the send queue, with the local checks done */
	STAGE_ON_WIRE,	    /* sent; the target has not seen it yet */
	STAGE_REFUSED,	    /* the target had no receive posted */
	STAGE_ACCEPTED,	    /* the target's checks passed, and RDMA data is moving */
	STAGE_PLACED,	    /* the data has arrived; a write's immediate has yet to */
	STAGE_ACKNOWLEDGED, /* the status is known */
};

struct request {
	enum stage stage;
	enum srdlab_op op;
	enum status status;
	enum srdlab_wait wait;
	bool queued; /* on the waiting list */
	uint8_t packet_type;
	uint16_t to_card;
	uint32_t sequence; /* counts its QP's requests from 1 */
	uint32_t length, moved;
	uint32_t refusals;
	uint32_t target_generation; /* of the QP that accepted it */
	uint64_t due_ns;
	struct qp *qp;

	/* What faults have done to it */
	struct request_faults {
		enum stage cleared;   /* the rules of this stage have all had their say */
		uint32_t last_rule;   /* and at the current stage, those up to this id */
		uint32_t waiting_for; /* id of the rule that makes it wait */
		uint32_t releases;    /* the fabric's count when the wait began */
		uint32_t passes_left; /* later requests that must go by; 0 if that is no condition */
		enum status status;   /* to report in place of success */
		bool no_receive;      /* the next attempt is refused */
		bool overtaken;	      /* enough have gone by */
		bool fingerprinted;
		uint32_t corrupt_offset, corrupt_bytes;
		uint64_t fingerprint; /* of its send buffer */
	} faults;

	struct span local[MAX_SEND_SGE];
	struct wqe wqe;
	TAILQ_ENTRY(request) link;
	struct request *next_free;
};

static inline bool request_is_inline(const struct request *request)
{
	return request->wqe.kind & WQE_INLINE;
}

/* The buffers that its WQE names by local key. */
static inline const struct wqe_buffer *request_buffers(const struct request *request, uint32_t *count)
{
	const bool send = request->op == SRDLAB_OP_SEND;

	*count = request_is_inline(request) ? 0 : MIN(request->wqe.count, send ? MAX_SEND_SGE : 1);
	return send ? request->wqe.buffers : &request->wqe.rdma.local;
}

/* Stage handlers return one of these two, or true after moving the request on themselves. */

static inline bool request_end(struct request *request, enum status status)
{
	request->status = status;
	request->stage = STAGE_ACKNOWLEDGED;
	return true;
}

static inline bool request_wait(struct request *request, enum srdlab_wait reason, uint64_t due_ns)
{
	request->wait = reason;
	request->due_ns = due_ns;
	return false;
}

/* send_queue.c */
/* Takes the QP's next WQE. NULL if every request slot is in use. */
struct request *request_fetch(struct engine *engine, struct qp *qp);
bool request_transmit(struct engine *engine, struct request *request);
bool request_complete(struct engine *engine, struct request *request);
void request_free(struct request *request);

/* payload.c */
/* Copies part of the send buffers. False, with a finding, if the program has unmapped them. */
bool payload_read(struct engine *engine, const struct request *request, uint32_t offset, void *into, uint32_t length);
/* Applies the corrupt fault to bytes that are at that offset in the payload. */
void payload_corrupt(const struct request *request, uint32_t offset, uint8_t *bytes, uint32_t length);
/* Notes what the send buffers hold, or makes a finding if that has changed since the first note. */
void payload_watch(struct engine *engine, struct request *request);

/* target.c */
struct target {
	struct card *card;
	struct qp *qp;
	struct process *process;
};

/* False if no live process has a QP that would take this request. */
bool target_find(struct engine *engine, const struct request *request, struct target *target);
/* The target's answer to a request that it has not taken. */
bool target_reject(struct engine *engine, struct request *request, enum status status);
bool target_refuse(struct engine *engine, struct request *request);
bool request_retry(struct request *request);
/* Locks the target's inbox and reserves a record. NULL, with nothing locked, if the request must wait for room. */
struct record *target_reserve(struct engine *engine, const struct target *target, uint32_t payload_length);
void target_commit(struct engine *engine, const struct target *target, struct record *record);

/* receive.c */
bool receive_is_posted(struct fabric *fabric, const struct target *target);
/* Hands a send, or a write's immediate, to the target's receive queue. */
bool receive_deliver(struct engine *engine, struct request *request);
void receive_warm(struct engine *engine);
void receive_place(struct engine *engine, const struct record *record);
void receive_flush(struct engine *engine, struct qp *qp);
uint32_t receive_count_posted(struct fabric *fabric, const struct card *card, const struct qp *qp);

/* rdma.c */
bool rdma_arrive(struct engine *engine, struct request *request);
bool rdma_move(struct engine *engine, struct request *request);
void rdma_serve_copy(struct engine *engine, const struct record *record);
/* Gives up a piece that the request has asked its target to copy. */
void rdma_abandon_copy(struct engine *engine, const struct request *request);

#endif
