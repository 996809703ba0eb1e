/*
 * An operation is this endpoint's side of one send, receive, RMA or atomic. It ends when it awaits no packet and has no
 * reference, so none of its work requests can outlive it. Packets name it by an id (op_id.c).
 */
#ifndef PROV_RDM_OPERATION_H
#define PROV_RDM_OPERATION_H

#include "rdm/peer.h"

/* What an operation is waiting for. */
enum srd_await {
	SRD_AWAITS_CTS = 1 << 0,      /* a window in which to send more data */
	SRD_AWAITS_RECEIPT = 1 << 1,  /* the final ack of delivery-complete */
	SRD_AWAITS_EOR = 1 << 2,      /* the final ack of a long read, or READ_NACK */
	SRD_AWAITS_SEGMENTS = 1 << 3, /* the other packets of a medium message or a runt */
	SRD_AWAITS_DATA = 1 << 4,     /* the packets that a CTS or a read request has asked for */
	SRD_AWAITS_FALLBACK = 1 << 5, /* the long CTS request that answers our READ_NACK */
	SRD_AWAITS_RESULT = 1 << 6,   /* the values that an atomic fetched */
	SRD_AWAITS_BUFFER = 1 << 7,   /* a receive to read into, for which the peer must stay alive */
};

/* All that comes before base starts as zeroes. */
struct srd_rdm_op {
	struct srd_job job;
	bool (*step)(struct srd_rdm_op *op); /* what job runs next; NULL unless scheduled */
	struct srd_peer *peer;
	struct list in_peer;
	uint32_t refcount; /* its WRs and jobs, any function that is using it, and the SRX */
	uint8_t awaits;
	uint8_t final_ack; /* EOR or RECEIPT, to send on success; or 0 */
	int prov_errno;	   /* 0 until it fails */

	uint64_t msg_id;    /* a sender's has more bits than the wire */
	uint32_t id;	    /* 0 until a packet names the operation */
	uint32_t remote_id; /* remote_id names the peer's side of the operation */
	bool has_msg_id, has_remote_id;
	bool reached_peer, may_have_reached_peer; /* said of its REQ packets */
	bool started_remote_op;			  /* its emulated read or write makes the peer start an operation */
	bool unmatched;
	bool lends_buffer; /* one of its WRs reads or writes the buffer after it is posted */

	uint64_t position; /* the next byte to post */
	uint64_t missing;  /* bytes that have yet to come in packets */
	uint64_t window;   /* long CTS: bytes that are granted, and have not come or gone yet */
	uint64_t window_start, window_end;
	uint64_t runt_size;
	bool cannot_read, peer_closed_mr;

	size_t rma_iov_count;
	struct srd_segment *early_data; /* payloads that came before the message was matched */
	size_t held_bytes;		/* charged to the SRX */
	void (*when_matched)(struct srd_rdm_op *op);
	void *inject_copy;	   /* of injected data that had to wait */
	struct srd_bounce *bounce; /* stands in for the buffer of a receive that is to be placed in order; or NULL */
	struct srd_grant *grant;   /* lets a local peer copy from the buffer; or NULL */
	struct srd_rdm_op *parent; /* of one part of a compare; held */
	struct srd_op base;
	struct fi_rma_iov rma_iov[SRD_IOV_LIMIT]; /* the peer's memory */
};

/* operation.c */

/* The caller gets a reference, to drop with srd_rdm_op_put(). NULL for want of memory. */
struct srd_rdm_op *srd_rdm_op_alloc(struct srd_peer *peer, uint64_t flags);
/* The same, filled in from the application's request. */
struct srd_rdm_op *srd_rdm_op_for_request(struct srd_peer *peer, const struct srd_request *request);
void srd_rdm_op_put(struct srd_rdm_op *op);
/* Runs step, now or from the backlog, until it returns true. */
void srd_rdm_op_schedule(struct srd_rdm_op *op, bool (*step)(struct srd_rdm_op *op));
/* The caller must hold the operation. Only the first prov_errno counts. */
void srd_rdm_op_fail(struct srd_rdm_op *op, int prov_errno);
/* The same, unless the operation needs nothing more from its peer and can end as it would have. */
void srd_rdm_op_abandon(struct srd_rdm_op *op, int prov_errno);
/*
 * A short send is one packet with a copy of all its data. Nearly all succeed at once, so only the base of the operation
 * is filled in, and no peer lists it. Its WR makes it a whole operation on RNR, on failure and on closing.
 */
struct srd_op *srd_short_send_alloc(struct srd_rdm_ep *rdm);
void srd_short_send_free(struct srd_rdm_ep *rdm, struct srd_op *send);
/* The caller gets a reference. */
struct srd_rdm_op *srd_short_send_to_op(struct srd_peer *peer, struct srd_op *send, uint64_t msg_id);
/* Copies the header's sources to op->rma_iov. */
void srd_rdm_op_take_sources(struct srd_rdm_op *op, const struct srd_header *header);

static inline struct srd_rdm_op *srd_rdm_op_hold(struct srd_rdm_op *op)
{
	if (op)
		op->refcount++;
	return op;
}

static inline void srd_rdm_op_set_remote_id(struct srd_rdm_op *op, uint32_t id)
{
	op->remote_id = id;
	op->has_remote_id = true;
}

static inline uint64_t srd_rdm_op_left(const struct srd_rdm_op *op)
{
	return op->base.size - op->position;
}

/* abort.c */

/* Call before the PEER_ERROR fails the operation, which may be NULL. */
void srd_abort_note_peer_error(struct srd_rdm_op *op, const struct srd_header *header);
/* The prov_errno that the application sees for a failed operation. */
int srd_abort_errno_to_report(const struct srd_rdm_op *op);

/* op_id.c */

/* The id to put into a packet. For want of memory it is 0, and the operation has failed. */
uint32_t srd_rdm_op_id(struct srd_rdm_op *op);
/* For an operation that has an id and is ending. */
void srd_rdm_op_release_id(struct srd_rdm_op *op);
struct srd_rdm_op *srd_rdm_op_find(const struct srd_peer *peer, uint32_t id);
struct srd_rdm_op *srd_rdm_op_find_by_remote_id(const struct srd_peer *peer, uint32_t remote_id);
/* Finds and holds the peer's operation with that id, if it awaits such a packet. Otherwise counts a stale packet. */
struct srd_rdm_op *srd_rdm_op_awaiting(struct srd_peer *peer, uint32_t id, enum srd_await wait);

/* peer_error.c */

/* Sends a PEER_ERROR for a failed operation, if the peer may be waiting and knows that packet. */
void srd_peer_error_report(struct srd_rdm_op *op);

/* work_request.c. A post returns false if it must wait. It may also fail the operation, and then returns true. */

void srd_rdm_wr_init(struct srd_rdm_ep *rdm);
/* Whether the send queue has room for one more WR to this peer. */
bool srd_peer_may_post(const struct srd_peer *peer);
/* Stages a WR for a header and header->payload. op may be NULL. */
bool srd_rdm_post_pkt(struct srd_peer *peer, struct srd_rdm_op *op, const struct srd_header *header);
/*
 * Stages a WR for length bytes at op->position, and advances that. Without a header, the WR goes to the zero-copy QP.
 */
bool srd_rdm_post_data(struct srd_rdm_op *op, const struct srd_header *header, size_t length);
/* Stages a WR for a header and header->payload, which has the peer's next msg_id. The WR ends the short send. */
bool srd_rdm_post_short_send(struct srd_peer *peer, struct srd_op *send, const struct srd_header *header);
/* The same as srd_rdm_post_data() for an RDMA read or write. Unregistered memory goes through a packet buffer, so at
 * most an MTU of it. */
bool srd_rdm_post_rdma(struct srd_rdm_op *op, enum srd_opcode opcode, const struct fi_rma_iov *rma_iov, size_t length);
/* Posts all staged WRs. */
void srd_rdm_ring_doorbell(struct srd_rdm_ep *rdm);
void srd_rdm_wr_complete(struct srd_wr *wr, int status);
/* Stages a WR for the card, after a link has returned it. */
void srd_rdm_wr_divert(struct srd_wr *wr);
/* Makes whole operations of the short sends that are posted. */
void srd_rdm_wr_list_short_sends(struct srd_rdm_ep *rdm);
/* Fails the WRs that the card had, after the QP is stopped. */
void srd_rdm_wr_fail_posted(struct srd_rdm_ep *rdm);
/* Completes every posted WR as flushed, after the QP is destroyed. */
void srd_rdm_wr_flush_all(struct srd_rdm_ep *rdm);

/* control.c */

/*
 * Posts one packet, now or from the backlog, with a copy of all that the header points to. op may be NULL. False for
 * want of memory, which it reports.
 */
bool srd_control_post(struct srd_peer *peer, struct srd_rdm_op *op, const struct srd_header *header);

#endif
