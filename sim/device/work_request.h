/*
 * A work request on its way through the card.
 *
 *     FETCHED --> ON_WIRE --> ACCEPTED --> PLACED --> ACKED --> COMPLETED
 *                  ^   |
 *                  |   v             A send goes from ON_WIRE straight to ACKED, and so does an error in any state.
 *               RNR_BACKOFF
 *
 * A healthy work request passes through its states in one call, unless the wire takes time (flight.h). Any other waits
 * where it is (wait_queue.h).
 */
#ifndef SIM_DEVICE_WORK_REQUEST_H
#define SIM_DEVICE_WORK_REQUEST_H

#include "device/due_heap.h"
#include "device/inbox.h"
#include "device/objects.h"

enum wr_state {
	WR_COMPLETED,	/* its CQE is written, and it is free for reuse */
	WR_FETCHED,	/* read from the send queue, with the local checks done */
	WR_ON_WIRE,	/* sent; the target has not seen it yet */
	WR_RNR_BACKOFF, /* the target had no receive posted */
	WR_ACCEPTED,	/* the target's checks passed, and RDMA data is moving */
	WR_PLACED,	/* the data has arrived; a write's immediate has not */
	WR_ACKED,	/* the status is known */
};

/* How far the current attempt has got, on a wire that takes time. */
enum leg {
	LEG_NONE,
	LEG_TURN,      /* behind the QP's earlier packets */
	LEG_OUT,       /* its first packet is on the way */
	LEG_AT_TARGET, /* that packet has arrived */
	LEG_BACK,      /* the acknowledgement is on the way, or has arrived */
} __attribute__((packed));

/* An RDMA transfer on that wire. The stride shares no factor with the count, so it reaches every piece once. */
struct pieces {
	uint32_t size, count;
	uint32_t lead; /* the first piece is this much shorter, to align the others */
	uint32_t next, stride;
	uint32_t bytes_left;
};

struct work_request {
	enum wr_state state;
	enum srdlab_op op;
	enum status status;
	uint8_t packet_type;
	enum leg leg;
	uint16_t to_card;
	uint32_t sequence; /* counts its QP's work requests from 1 */
	uint32_t length;
	uint32_t copied, copy_end; /* offsets: what is left to copy of an RDMA transfer, or of its current piece */
	uint32_t rnr_naks;
	uint32_t target_generation;   /* of the QP that accepted it */
	struct sge sgl[MAX_SEND_SGE]; /* its local buffers, with their keys resolved */
	struct qp *qp;

	/* Why it waits, and what ends the wait (wait_queue.c) */
	struct {
		uint64_t due_ns;
		uint64_t tail_ns,
			tail_end_ns; /* in chaos's long tail: its time, and the latest that due_ns may become */
		enum srdlab_wait reason;
		uint32_t releases;    /* the rule table's count when a rule's wait began */
		uint32_t passes_left; /* later work requests that must overtake it; 0 if that is no condition */
		uint16_t rule_id;     /* of the rule that makes it wait, or 0 */
		bool overtaken;	      /* passes_left has run out */
		bool queued;	      /* it is in the wait queue */
	} wait;

	/* What faults have done to it (fault_points.c) */
	struct {
		enum wr_state seen_through; /* every rule has seen it in this state and the earlier ones */
		uint32_t last_rule;	    /* the rules up to this id have seen it in its current state */
		enum status status;	    /* to report in place of success */
		uint32_t corrupt_offset, corrupt_bytes;
		uint8_t recv_status; /* for the receiver's CQE */
		bool hides_ah;	     /* the receiver's CQE does not name the sender's AH */
		bool force_rnr;	     /* the next attempt gets an RNR NAK */
		bool has_checksum;
		uint16_t resends;    /* how often the program has posted it before, and had RNR */
		uint64_t first_draw; /* the first random number that a rule drew for it, or 0 */
		uint64_t checksum;   /* of its send buffers, when it first had to wait */
	} faults;

	/* Fetching a WQE zeroes all that is above. */
	struct wqe wqe;
	struct work_request *next_free;
	struct pieces pieces;
	struct bounce *bounce; /* or NULL (bounce.h) */
	uint16_t bounce_target, bounce_spare;
	uint64_t blocked_since_ns; /* since when passes have found no room for it; or 0 */

	/* Its places in the wait queue. A work request that is not in the queue is neither blocked nor timed. */
	TAILQ_ENTRY(work_request) link, blocked_link;
	struct due_node timer;
	bool is_blocked, is_timed;
};

static inline bool sim_wr_is_inline(const struct work_request *wr)
{
	return wr->wqe.kind & WQE_INLINE;
}

/* The local SGEs of its WQE; none if it is inline. */
static inline const struct wqe_sge *sim_wr_wqe_sgl(const struct work_request *wr, uint32_t *count)
{
	const bool send = wr->op == SRDLAB_OP_SEND;

	*count = sim_wr_is_inline(wr) ? 0 : MIN(wr->wqe.count, send ? MAX_SEND_SGE : 1);
	return send ? wr->wqe.sgl : &wr->wqe.rdma.local;
}

/* Each state's handler returns true once it has set the next state, or false to wait. These two do that for it. */

static inline bool sim_wr_finish(struct work_request *wr, enum status status)
{
	wr->status = status;
	wr->state = WR_ACKED;
	return true;
}

static inline bool sim_wr_wait(struct work_request *wr, enum srdlab_wait reason, uint64_t due_ns)
{
	wr->wait.reason = reason;
	wr->wait.due_ns = due_ns;
	return false;
}

/* sq.c */
/* Takes the QP's next WQE. NULL if all of its work requests are in use. */
struct work_request *sim_sq_fetch(struct engine *engine, struct qp *qp);
bool sim_sq_transmit(struct engine *engine, struct work_request *wr);
bool sim_sq_complete(struct engine *engine, struct work_request *wr);
void sim_wr_free(struct work_request *wr);

/* payload.c */
/* False, and a misuse, if the program has replaced pages of the local buffers. */
bool sim_payload_check_pages(struct engine *engine, const struct work_request *wr);
/* The same for a request that has waited. Also updates the addresses in sgl, since the pages may have moved. */
bool sim_payload_find_again(struct engine *engine, const struct work_request *wr, struct sge *sgl);
/* Copies part of the send buffers. False, and a misuse, if the card cannot reach them. */
bool sim_payload_read(struct engine *engine, const struct work_request *wr, uint32_t offset, void *into,
		      uint32_t length);
/* Applies the corrupt fault to bytes that are at that offset in the payload. */
void sim_payload_corrupt(const struct work_request *wr, uint32_t offset, uint8_t *bytes, uint32_t length);
/* Takes a checksum of the send buffers, and reports a misuse if it differs from the one taken before. */
void sim_payload_check_unchanged(struct engine *engine, struct work_request *wr);

/* wire.c */
/* Where the parts of a work request's target lie in this process. It holds none of their state, so it can be cached. */
struct target {
	uint32_t key;	/* of its card and QPN; 0 for none */
	uint32_t owner; /* the process whose parts the last three are */
	struct card *card;
	struct qp *qp;
	const char *qp_memory;
	struct traffic *received; /* by that card from this process */
	struct process *process;
	struct inbox *inbox;
};

/* NULL if no live process has a QP that would take this work request. The result lasts until the next look-up. */
const struct target *sim_wire_look_up(struct engine *engine, const struct work_request *wr);
/* The same, for a caller that keeps the target. */
bool sim_wire_find_target(struct engine *engine, const struct work_request *wr, struct target *target);
/* Whether the same process still has such a QP there. */
bool sim_wire_target_remains(const struct work_request *wr, const struct target *target);
/* The target refuses the work request for good. */
bool sim_wire_nak(struct engine *engine, struct work_request *wr, enum status status);
/* The target has no receive posted. The work request backs off, or fails if it has used up rnr_retry. */
bool sim_wire_rnr_nak(struct engine *engine, struct work_request *wr);
bool sim_wire_retransmit(struct work_request *wr);
/* Fails a work request that no card has answered within the transport timeout. */
void sim_wire_time_out(struct engine *engine, struct work_request *wr);
/* Locks the target's inbox and reserves an entry. NULL, with nothing locked, if the inbox is busy or full. */
struct inbox_entry *sim_wire_reserve(struct engine *engine, const struct target *target, uint32_t payload_length);
/* As sim_inbox_commit(), for an entry that names the target's QP. */
bool sim_wire_commit(struct engine *engine, const struct target *target, struct inbox_entry *entry,
		     const struct rq_step *step);
/* The work request could not be staged. It waits, and so do the later ones for that inbox. */
bool sim_wire_wait_for_room(struct engine *engine, struct work_request *wr, const struct target *target);

/* rq.c */
bool sim_rq_has_recv(struct model *model, const struct target *target);
/* Hands a send, or a write's immediate, to the target's receive queue. */
bool sim_rq_deliver(struct engine *engine, struct work_request *wr);
void sim_rq_prefetch(struct engine *engine);
/* In the target's process: scatters the payload and writes the CQE. */
void sim_rq_place(struct engine *engine, const struct inbox_entry *entry);
/* For a new QP, or one that senders no longer reach. Its receives go on being numbered. */
void sim_rq_reset(struct qp *qp);
void sim_rq_flush(struct engine *engine, struct qp *qp);
uint32_t sim_rq_count_posted(struct model *model, const struct card *card, const struct qp *qp);

/* rdma.c */
bool sim_rdma_accept(struct engine *engine, struct work_request *wr);
bool sim_rdma_copy(struct engine *engine, struct work_request *wr);
/* In the target's process: copies a chunk to or from the initiator's bounce buffer. */
void sim_rdma_serve_copy(struct engine *engine, const struct inbox_entry *entry);

#endif
