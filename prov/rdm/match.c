#include "rdm/match.h"

#define KIND_FLAGS (FI_MSG | FI_TAGGED)

struct receive {
	struct list link; /* while it can still be matched */
	uint64_t number;  /* in the order of posting */
	struct buffer buffer;
	void *start, *context;
	uint64_t flags, tag, ignore;
	fi_addr_t source;

	/* Of a multi-receive */
	size_t used, parts_under_way;
	int canceled; /* the cause */
};

static size_t bucket_of(uint64_t flags, uint64_t tag)
{
	return flags & FI_TAGGED ? hash(tag) % TAG_BUCKETS : TAG_BUCKETS;
}

static bool fits(const struct operation *message, uint64_t flags, fi_addr_t source, uint64_t tag, uint64_t ignore)
{
	return message->flags & flags & KIND_FLAGS && !((message->tag ^ tag) & ~ignore) &&
	       (source == FI_ADDR_UNSPEC || source == *message->source);
}

static void release(struct matcher *matcher, struct receive *receive)
{
	list_remove(&receive->link);
	matcher->directed_count -= receive->source != FI_ADDR_UNSPEC;
	buffer_release(&receive->buffer);
	pool_give_back(&matcher->receives, receive);
}

static void end_canceled(struct matcher *matcher, struct receive *receive)
{
	struct completion completion = {
		.entry = { receive->context, receive->flags & (REPORTED_FLAGS | FI_MULTI_RECV), .tag = receive->tag },
		.source = FI_ADDR_NOTAVAIL,
		.cause = receive->canceled,
	};

	endpoint_complete(matcher->endpoint, &completion, true, NULL);
	release(matcher, receive);
}

static void address_to(struct operation *message, const struct receive *receive)
{
	message->context = receive->context;
	message->flags |= receive->flags & FI_COMPLETION;
	message->start = receive->start;
}

/* Gives the message its place. Returns whether the receive can take another. */
static bool assign(struct matcher *matcher, struct receive *receive, struct operation *message)
{
	const size_t room = receive->buffer.length - receive->used, length = MIN(room, message->size);

	address_to(message, receive);
	buffer_slice(&message->buffer, &receive->buffer, receive->used, length);
	if (!(receive->flags & FI_MULTI_RECV)) {
		release(matcher, receive);
		return false;
	}
	message->start = (char *)receive->start + receive->used;
	message->multi = receive;
	receive->parts_under_way++;
	receive->used += length;
	if (room - length >= MAX(matcher->endpoint->options.min_multi_recv, 1))
		return true;
	list_remove(&receive->link);
	return false;
}

static void report_outgoing(struct matcher *matcher, const struct operation *operation, int cause,
			    const struct place *peer)
{
	struct completion completion = {
		.entry = { operation->context, operation->flags & REPORTED_FLAGS, cause ? 0 : operation->size, NULL,
			   operation->data, operation->tag },
		.source = FI_ADDR_NOTAVAIL,
		.cause = cause,
	};

	endpoint_complete(matcher->endpoint, &completion, operation->flags & FI_COMPLETION, peer);
}

/* A message that had so much room, or a peer's write. With FI_MULTI_RECV in more_flags, it releases that buffer. */
static void report_incoming(struct matcher *matcher, const struct operation *operation, size_t room,
			    uint64_t more_flags, int cause, const struct place *peer)
{
	const uint64_t flags = (operation->flags & (REPORTED_FLAGS | FI_REMOTE_CQ_DATA)) | more_flags;
	struct completion completion = {
		.entry = { operation->context, flags, cause ? 0 : operation->size, operation->start, operation->data,
			   operation->tag },
		.source = *operation->source,
		.cause = cause,
	};

	if (unlikely(operation->size > room) && !cause) {
		completion.cause = FI_SRD_ERR_TRUNCATED;
		completion.entry.len = room;
		completion.overflow = operation->size - room;
	}
	endpoint_complete(matcher->endpoint, &completion,
			  operation->flags & FI_COMPLETION || flags & (FI_REMOTE_CQ_DATA | FI_MULTI_RECV), peer);
}

static HOT APART void end_message(struct matcher *matcher, struct operation *message, int cause,
				  const struct place *peer)
{
	struct receive *multi = message->multi;
	const bool frees_multi = multi && !--multi->parts_under_way && list_empty(&multi->link);

	if (!(message->flags & FI_DISCARD))
		report_incoming(matcher, message, message->buffer.length,
				frees_multi && !multi->canceled ? FI_MULTI_RECV : 0, cause, peer);
	if (frees_multi)
		(multi->canceled ? end_canceled : release)(matcher, multi);
}

/* A peer's request is reported only if it succeeds and brings CQ data. */
void operation_end(struct matcher *matcher, struct operation *operation, int cause, const struct place *peer)
{
	if (operation->flags & (FI_SEND | FI_READ | FI_WRITE))
		report_outgoing(matcher, operation, cause, peer);
	else if (operation->flags & FI_RECV)
		end_message(matcher, operation, cause, peer);
	else if (operation->flags & FI_REMOTE_CQ_DATA && !cause)
		report_incoming(matcher, operation, SIZE_MAX, 0, 0, peer);
	buffer_release(&operation->buffer);
}

static struct receive *first_receive_for(struct list *receives, const struct operation *message, uint64_t before)
{
	list_for_each(struct receive, receive, receives, link) {
		if (receive->number > before)
			break;
		if (fits(message, receive->flags, receive->source, receive->tag, receive->ignore))
			return receive;
	}
	return NULL;
}

static struct receive *receive_for(struct matcher *matcher, const struct operation *message)
{
	struct receive *exact =
		first_receive_for(&matcher->posted[bucket_of(message->flags, message->tag)], message, UINT64_MAX);

	return first_receive_for(&matcher->posted_with_wildcards, message, exact ? exact->number : UINT64_MAX) ?: exact;
}

bool match_and_deliver(struct matcher *matcher, struct operation *message, const void *bytes, const struct place *peer)
{
	struct receive *receive = receive_for(matcher, message);
	int cause;

	if (!receive || receive->flags & FI_MULTI_RECV)
		return false;
	address_to(message, receive);
	cause = message->size ? buffer_write(&receive->buffer, 0, bytes, message->size) : 0;
	report_incoming(matcher, message, receive->buffer.length, 0, cause, peer);
	release(matcher, receive);
	return true;
}

void matcher_hold(struct matcher *matcher, size_t bytes)
{
	const bool was_full = matcher_is_full(matcher);

	matcher->held_bytes += bytes;
	if (!was_full && matcher_is_full(matcher) && !matcher->overflows++)
		log_warning(FI_LOG_EP_DATA,
			    "unexpected messages have passed FI_SRD_MAX_UNEXPECTED_SIZE (%zu bytes); "
			    "senders must wait until some are received",
			    tunables.max_unexpected_size);
}

void match_message(struct matcher *matcher, struct operation *message)
{
	struct receive *receive = receive_for(matcher, message);

	if (receive) {
		assign(matcher, receive, message);
		message->matched(message, 0);
		return;
	}
	list_append(&matcher->unexpected[bucket_of(message->flags, message->tag)], &message->in_bucket);
	list_append(&matcher->unexpected_in_order, &message->in_arrival_order);
	matcher->unexpected_count++;
}

static struct operation *first_message_for(struct matcher *matcher, const struct request *request)
{
	if (request->ignore) {
		list_for_each(struct operation, message, &matcher->unexpected_in_order, in_arrival_order)
			if (fits(message, request->flags, request->peer, request->tag, request->ignore))
				return message;
		return NULL;
	}
	list_for_each(struct operation, message, &matcher->unexpected[bucket_of(request->flags, request->tag)],
		      in_bucket)
		if (fits(message, request->flags, request->peer, request->tag, 0))
			return message;
	return NULL;
}

void match_withdraw(struct matcher *matcher, struct operation *message)
{
	list_remove(&message->in_bucket);
	list_remove(&message->in_arrival_order);
	matcher->unexpected_count--;
}

/* For a peek or a discard, neither of which counts as a receive. */
static void describe(struct matcher *matcher, const struct request *request, const struct operation *message)
{
	struct completion completion = { .entry = { request->context, FI_TAGGED | FI_RECV, .tag = request->tag },
					 .source = FI_ADDR_NOTAVAIL,
					 .cause = FI_SRD_ERR_NO_MESSAGE };

	if (message)
		completion = (struct completion){
			.entry = { request->context, message->flags & (REPORTED_FLAGS | FI_REMOTE_CQ_DATA),
				   message->size, NULL, message->data, message->tag },
			.source = av_user_id(matcher->endpoint->av, *message->source),
		};
	if (matcher->endpoint->rx.cq)
		cq_write(matcher->endpoint->rx.cq, &completion, NULL);
}

/* Its protocol still runs to the end, into an empty buffer, so that the sender completes. */
static void discard(struct operation *message, int cause)
{
	message->flags |= FI_DISCARD;
	message->matched(message, cause);
}

static APART int peek(struct matcher *matcher, const struct request *request)
{
	struct operation *message = first_message_for(matcher, request);
	const uint64_t key = (uintptr_t)request->context;

	if (request->flags & FI_CLAIM && !(request->flags & FI_DISCARD)) {
		if (!key || map_get(&matcher->claimed, key))
			return -FI_EINVAL;
		if (message && !map_put(&matcher->claimed, key, message))
			return -FI_ENOMEM;
	}
	describe(matcher, request, message);
	if (message && request->flags & (FI_CLAIM | FI_DISCARD))
		match_withdraw(matcher, message);
	if (message && request->flags & FI_DISCARD)
		discard(message, 0);
	return 0;
}

static struct receive *new_receive(struct matcher *matcher, const struct request *request)
{
	struct receive *receive = pool_take(&matcher->receives);

	if (!receive)
		return NULL;
	receive->number = matcher->receives_posted++;
	receive->start = request->local.count ? request->local.each->iov_base : NULL;
	receive->context = request->context;
	receive->flags = request->flags;
	receive->tag = request->tag;
	receive->ignore = request->ignore;
	receive->source = request->peer;
	matcher->directed_count += receive->source != FI_ADDR_UNSPEC;
	receive->used = receive->parts_under_way = 0;
	receive->canceled = 0;
	buffer_from(&receive->buffer, &request->local);
	list_append(request->ignore ? &matcher->posted_with_wildcards :
				      &matcher->posted[bucket_of(request->flags, request->tag)],
		    &receive->link);
	return receive;
}

static APART int receive_claimed(struct matcher *matcher, const struct request *request)
{
	struct operation *message = map_get(&matcher->claimed, (uintptr_t)request->context);
	struct receive *receive;

	if (!message)
		return -FI_EINVAL;
	receive = request->flags & FI_DISCARD ? NULL : new_receive(matcher, request);
	if (!receive && !(request->flags & FI_DISCARD))
		return -FI_ENOMEM;
	map_take(&matcher->claimed, (uintptr_t)request->context);
	if (receive) {
		assign(matcher, receive, message);
		message->matched(message, 0);
	} else {
		describe(matcher, request, message);
		discard(message, 0);
	}
	return 0;
}

int match_receive(struct matcher *matcher, const struct request *request)
{
	struct operation *message;
	struct receive *receive;

	if (unlikely(request->flags & (FI_PEEK | FI_CLAIM | FI_DISCARD))) {
		if (request->flags & FI_PEEK)
			return peek(matcher, request);
		return request->flags & FI_CLAIM ? receive_claimed(matcher, request) : -FI_EBADFLAGS;
	}
	receive = new_receive(matcher, request);
	if (!receive)
		return -FI_ENOMEM;
	for (bool has_room = matcher->unexpected_count; has_room && (message = first_message_for(matcher, request));) {
		match_withdraw(matcher, message);
		has_room = assign(matcher, receive, message);
		message->matched(message, 0);
	}
	return 0;
}

static struct list *posted_list(struct matcher *matcher, size_t index)
{
	return index < ARRAY_SIZE(matcher->posted) ? &matcher->posted[index] : &matcher->posted_with_wildcards;
}

/* A multi-receive gives its buffer back only when the messages that are under way in it have ended. */
static void cancel(struct matcher *matcher, struct receive *receive, int cause)
{
	list_remove(&receive->link);
	receive->canceled = cause;
	if (!receive->parts_under_way)
		end_canceled(matcher, receive);
}

void match_cancel(struct matcher *matcher, void *context)
{
	for (size_t i = 0; i <= ARRAY_SIZE(matcher->posted); i++) {
		list_for_each(struct receive, receive, posted_list(matcher, i), link) {
			if (receive->context == context) {
				cancel(matcher, receive, FI_SRD_ERR_CANCELED);
				return;
			}
		}
	}
}

void match_cancel_from(struct matcher *matcher, fi_addr_t source)
{
	for (size_t i = 0; matcher->directed_count && i <= ARRAY_SIZE(matcher->posted); i++)
		list_for_each(struct receive, receive, posted_list(matcher, i), link)
			if (receive->source == source)
				cancel(matcher, receive, FI_SRD_ERR_ADDRESS_REMOVED);
}

void matcher_init(struct matcher *matcher, struct endpoint *endpoint)
{
	matcher->endpoint = endpoint;
	matcher->receives.object_size = sizeof(struct receive);
	for (size_t i = 0; i < ARRAY_SIZE(matcher->posted); i++) {
		list_init(&matcher->posted[i]);
		list_init(&matcher->unexpected[i]);
	}
	list_init(&matcher->posted_with_wildcards);
	list_init(&matcher->unexpected_in_order);
}

static void drop_message(void *message)
{
	discard(message, FI_SRD_ERR_CANCELED);
}

void matcher_drop_messages(struct matcher *matcher)
{
	list_for_each(struct operation, message, &matcher->unexpected_in_order, in_arrival_order) {
		match_withdraw(matcher, message);
		drop_message(message);
	}
	map_clear(&matcher->claimed, drop_message);
}

void matcher_destroy(struct matcher *matcher)
{
	for (size_t i = 0; i <= ARRAY_SIZE(matcher->posted); i++)
		list_for_each(struct receive, receive, posted_list(matcher, i), link)
			release(matcher, receive);
	pool_destroy(&matcher->receives);
}
