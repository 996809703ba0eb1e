/* Bringing messages and receives together. It knows nothing of how a message travels. */
#ifndef PROV_RDM_MATCH_H
#define PROV_RDM_MATCH_H

#include "core/endpoint.h"
#include "util/pool.h"

#define TAG_BUCKETS 2048

/* What the application sees of a transfer. An incoming message gets its buffer and context when it is matched. */
struct operation {
	void *context;
	uint64_t flags;
	uint64_t size; /* of all the data; a receive's buffer may be shorter */
	uint64_t tag, data;

	/* These are for incoming messages. */
	const fi_addr_t *source; /* it changes when the sender is inserted or removed */
	/* A receive has taken it. With a cause, none ever will. */
	void (*matched)(struct operation *message, int cause);
	void *start;	       /* of the buffer, which may be empty */
	struct receive *multi; /* the multi-receive that this is a part of */

	struct buffer buffer;
	struct list in_arrival_order, in_bucket; /* while it is unexpected */
};

/* Most of an operation is room that means nothing until it is used. Only the bytes before that start as zeroes. */
#define OPERATION_HEAD_SIZE offsetof(struct operation, buffer.pieces)

/* An exact tag is looked for in one bucket. Untagged messages have a bucket of their own. */
struct matcher {
	struct endpoint *endpoint;
	struct pool receives;
	uint64_t receives_posted;
	struct list posted[TAG_BUCKETS + 1], posted_with_wildcards;
	struct list unexpected[TAG_BUCKETS + 1], unexpected_in_order;
	size_t unexpected_count, directed_count;
	size_t held_bytes;  /* the memory of messages that have no receive yet, claimed ones too */
	uint64_t overflows; /* how often that has passed its limit */
	struct map claimed; /* by the context of the peek */
};

void matcher_init(struct matcher *matcher, struct endpoint *endpoint);
/* First this, which lets go of the messages that are waiting; then, once all others have ended, the next. */
void matcher_drop_messages(struct matcher *matcher);
void matcher_destroy(struct matcher *matcher);

/* Whatever keeps an unexpected message counts its memory here, and takes it off held_bytes again. */
void matcher_hold(struct matcher *matcher, size_t bytes);

static inline bool matcher_is_full(const struct matcher *matcher)
{
	return matcher->held_bytes > tunables.max_unexpected_size;
}

/* Calls message->matched(), now or later. */
void match_message(struct matcher *matcher, struct operation *message);
/* For a message that is all there: if a plain receive waits, it is placed and reported, and need not outlast this. */
bool match_and_deliver(struct matcher *matcher, struct operation *message, const void *bytes, const struct place *peer);
/* Takes it from among the unexpected. */
void match_withdraw(struct matcher *matcher, struct operation *message);
int match_receive(struct matcher *matcher, const struct request *request);
void match_cancel(struct matcher *matcher, void *context);
/* Its index may soon mean another peer. */
void match_cancel_from(struct matcher *matcher, fi_addr_t source);

/* Writes its completion, if it is to have one, and releases its buffer. */
void operation_end(struct matcher *matcher, struct operation *operation, int cause, const struct place *peer);

#endif
