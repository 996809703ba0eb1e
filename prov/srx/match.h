/* The shared receive context (SRX): it matches messages with receives, whether they come by the card or through shm. */
#ifndef PROV_SRX_MATCH_H
#define PROV_SRX_MATCH_H

#include "core/ep.h"
#include "util/pool.h"

#define SRD_TAG_BUCKETS 2048

/* The part of an operation that the application sees. An incoming message gets its buffer and context when matched. */
struct srd_op {
	void *context;
	uint64_t flags;
	uint64_t size; /* of all the data; a receive's buffer may be shorter */
	uint64_t tag, data;

	/* These are for incoming messages. */
	const fi_addr_t *source; /* changes when the sender is inserted or removed */
	/* Called when a receive takes the message, or with a prov_errno if none ever will. */
	void (*matched)(struct srd_op *message, int prov_errno);
	void *start;		/* of the buffer, which may be empty */
	struct srd_recv *multi; /* the multi-receive that this is a part of */

	struct srd_buffer buffer;
	struct list in_arrival_order, in_bucket; /* while it is unexpected */
};

/* Only so much of a new operation is zeroed. The rest is written before it is read. */
#define SRD_OP_HEAD_SIZE offsetof(struct srd_op, buffer.iovs)

/* Receives and messages are hashed by their tag. Untagged ones have the last bucket. */
struct srd_srx {
	struct srd_ep *ep;
	struct srd_imported_srx *imported; /* an owner's SRX, which has the receives in our stead; or NULL */
	struct srd_pool recvs;
	uint64_t receives_posted;
	struct list posted[SRD_TAG_BUCKETS + 1], posted_with_wildcards;
	struct list unexpected[SRD_TAG_BUCKETS + 1], unexpected_in_order;
	size_t unexpected_count, directed_count;
	size_t held_bytes;		      /* the memory of messages that have no receive yet, claimed ones too */
	size_t limit;			      /* of held_bytes */
	void (*on_full)(struct srd_srx *srx); /* called when held_bytes passes the limit, which it may raise */
	bool has_released;		      /* a message, since the owner last cleared this */
	bool is_stalled;		      /* no message can arrive until one is released */
	uint64_t overflows;		      /* how often held_bytes has passed its limit */
	struct srd_map claimed;		      /* by the context of the peek */
};

void srd_srx_init(struct srd_srx *srx, struct srd_ep *ep);
/* On closing, first drop the unexpected messages. Destroy the SRX once all other operations have ended. */
void srd_srx_drop_messages(struct srd_srx *srx);
void srd_srx_destroy(struct srd_srx *srx);

/* Whoever keeps an unexpected message adds its memory to held_bytes, and releases that again later. */
void srd_srx_charge(struct srd_srx *srx, size_t bytes);

static inline void srd_srx_release(struct srd_srx *srx, size_t bytes)
{
	srx->held_bytes -= bytes;
	srx->has_released = true;
	srx->is_stalled = false;
}

static inline bool srd_srx_is_full(const struct srd_srx *srx)
{
	return srx->held_bytes > srx->limit;
}

/* Calls message->matched(), now or later. */
void srd_srx_match(struct srd_srx *srx, struct srd_op *message);
/* Copies a whole message to a posted receive and completes that. False if none matches, or only a multi-receive. */
bool srd_srx_deliver(struct srd_srx *srx, struct srd_op *message, const void *bytes, const struct srd_av_entry *peer);
/* Takes a message out of the unexpected queue. */
void srd_srx_withdraw(struct srd_srx *srx, struct srd_op *message);
int srd_srx_post_recv(struct srd_srx *srx, const struct srd_request *request);
void srd_srx_cancel(struct srd_srx *srx, void *context);
/* Cancels the receives that are directed at a removed address, whose index may soon mean another peer. */
void srd_srx_cancel_from(struct srd_srx *srx, fi_addr_t source);
/* Fails the receives that were among the first count to be posted, and are still unmatched. */
void srd_srx_fail_receives(struct srd_srx *srx, uint64_t count, int prov_errno);

/* Writes the operation's completion, if it is to have one, and releases its buffer. */
void srd_op_complete(struct srd_srx *srx, struct srd_op *op, int prov_errno, const struct srd_av_entry *peer);
/* The same, for a send of at most one iov that has succeeded. */
void srd_send_succeeded(struct srd_srx *srx, struct srd_op *send);

#endif
