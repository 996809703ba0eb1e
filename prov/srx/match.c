#include "srx/match.h"

#define KIND_FLAGS (FI_MSG | FI_TAGGED)

struct srd_recv {
	struct list link; /* while it can still be matched */
	uint64_t number;  /* in the order of posting */
	struct srd_buffer buffer;
	void *start, *context;
	uint64_t flags, tag, ignore;
	fi_addr_t source;

	/* Of a multi-receive */
	size_t used, parts_under_way;
	int canceled; /* 0, or the prov_errno */
};

static size_t bucket_of(uint64_t flags, uint64_t tag)
{
	return flags & FI_TAGGED ? srd_hash(tag) % SRD_TAG_BUCKETS : SRD_TAG_BUCKETS;
}

static bool fits(const struct srd_op *message, uint64_t flags, fi_addr_t source, uint64_t tag, uint64_t ignore)
{
	return message->flags & flags & KIND_FLAGS && !((message->tag ^ tag) & ~ignore) &&
	       (source == FI_ADDR_UNSPEC || source == *message->source);
}

static void release(struct srd_srx *srx, struct srd_recv *receive)
{
	list_remove(&receive->link);
	srx->directed_count -= receive->source != FI_ADDR_UNSPEC;
	srd_buffer_release(&receive->buffer);
	srd_pool_free(&srx->recvs, receive);
}

static void end_canceled(struct srd_srx *srx, struct srd_recv *receive)
{
	struct srd_completion completion = {
		.entry = { receive->context, receive->flags & (SRD_REPORTED_FLAGS | FI_MULTI_RECV),
			   .tag = receive->tag },
		.source = FI_ADDR_NOTAVAIL,
		.prov_errno = receive->canceled,
	};

	srd_ep_complete(srx->ep, &completion, true, NULL);
	release(srx, receive);
}

static void bind_to_receive(struct srd_op *message, const struct srd_recv *receive)
{
	message->context = receive->context;
	message->flags |= receive->flags & FI_COMPLETION;
	message->start = receive->start;
}

/* Gives the message its part of the receive's buffer. Returns whether the receive can take another message. */
static bool assign(struct srd_srx *srx, struct srd_recv *receive, struct srd_op *message)
{
	const size_t room = receive->buffer.length - receive->used, length = MIN(room, message->size);

	bind_to_receive(message, receive);
	srd_buffer_slice(&message->buffer, &receive->buffer, receive->used, length);
	if (!(receive->flags & FI_MULTI_RECV)) {
		release(srx, receive);
		return false;
	}
	message->start = (char *)receive->start + receive->used;
	message->multi = receive;
	receive->parts_under_way++;
	receive->used += length;
	if (room - length >= MAX(srx->ep->options.min_multi_recv, 1))
		return true;
	list_remove(&receive->link);
	return false;
}

static void report_outgoing(struct srd_srx *srx, const struct srd_op *op, int prov_errno,
			    const struct srd_av_entry *peer)
{
	struct srd_completion completion = {
		.entry = { op->context, op->flags & SRD_REPORTED_FLAGS, prov_errno ? 0 : op->size, NULL, op->data,
			   op->tag },
		.source = FI_ADDR_NOTAVAIL,
		.prov_errno = prov_errno,
	};

	srd_ep_complete(srx->ep, &completion, op->flags & FI_COMPLETION, peer);
}

/*
 * Reports a received message, truncated if it is longer than room, or a peer's write. FI_MULTI_RECV in more_flags tells
 * the application that its multi-receive buffer is released.
 */
static void report_incoming(struct srd_srx *srx, const struct srd_op *op, size_t room, uint64_t more_flags,
			    int prov_errno, const struct srd_av_entry *peer)
{
	const uint64_t flags = (op->flags & (SRD_REPORTED_FLAGS | FI_REMOTE_CQ_DATA)) | more_flags;
	struct srd_completion completion = {
		.entry = { op->context, flags, prov_errno ? 0 : op->size, op->start, op->data, op->tag },
		.source = *op->source,
		.prov_errno = prov_errno,
	};

	if (unlikely(op->size > room) && !prov_errno) {
		completion.prov_errno = FI_SRD_ERR_TRUNCATED;
		completion.entry.len = room;
		completion.overflow = op->size - room;
	}
	srd_ep_complete(srx->ep, &completion, op->flags & FI_COMPLETION || flags & (FI_REMOTE_CQ_DATA | FI_MULTI_RECV),
			peer);
}

static HOT NOINLINE void end_message(struct srd_srx *srx, struct srd_op *message, int prov_errno,
				     const struct srd_av_entry *peer)
{
	struct srd_recv *multi = message->multi;
	const bool frees_multi = multi && !--multi->parts_under_way && list_empty(&multi->link);

	if (!(message->flags & FI_DISCARD))
		report_incoming(srx, message, message->buffer.length,
				frees_multi && !multi->canceled ? FI_MULTI_RECV : 0, prov_errno, peer);
	if (frees_multi)
		(multi->canceled ? end_canceled : release)(srx, multi);
}

void srd_send_succeeded(struct srd_srx *srx, struct srd_op *send)
{
	report_outgoing(srx, send, 0, NULL);
	if (send->buffer.count)
		srd_mr_put(send->buffer.iovs[0].mr);
}

/* A peer's request is reported only if it succeeds and brings CQ data. */
void srd_op_complete(struct srd_srx *srx, struct srd_op *op, int prov_errno, const struct srd_av_entry *peer)
{
	if (op->flags & (FI_SEND | FI_READ | FI_WRITE))
		report_outgoing(srx, op, prov_errno, peer);
	else if (op->flags & FI_RECV)
		end_message(srx, op, prov_errno, peer);
	else if (op->flags & FI_REMOTE_CQ_DATA && !prov_errno)
		report_incoming(srx, op, SIZE_MAX, 0, 0, peer);
	srd_buffer_release(&op->buffer);
}

static struct srd_recv *first_receive_for(struct list *recvs, const struct srd_op *message, uint64_t before)
{
	list_for_each(struct srd_recv, receive, recvs, link) {
		if (receive->number > before)
			break;
		if (fits(message, receive->flags, receive->source, receive->tag, receive->ignore))
			return receive;
	}
	return NULL;
}

static struct srd_recv *receive_for(struct srd_srx *srx, const struct srd_op *message)
{
	struct srd_recv *exact =
		first_receive_for(&srx->posted[bucket_of(message->flags, message->tag)], message, UINT64_MAX);

	return first_receive_for(&srx->posted_with_wildcards, message, exact ? exact->number : UINT64_MAX) ?: exact;
}

bool srd_srx_deliver(struct srd_srx *srx, struct srd_op *message, const void *bytes, const struct srd_av_entry *peer)
{
	struct srd_recv *receive = receive_for(srx, message);
	int prov_errno;

	if (!receive || receive->flags & FI_MULTI_RECV)
		return false;
	bind_to_receive(message, receive);
	prov_errno = message->size ? srd_buffer_write(&receive->buffer, 0, bytes, message->size) : 0;
	report_incoming(srx, message, receive->buffer.length, 0, prov_errno, peer);
	release(srx, receive);
	return true;
}

void srd_srx_charge(struct srd_srx *srx, size_t bytes)
{
	const bool was_full = srd_srx_is_full(srx);

	srx->held_bytes += bytes;
	if (!was_full && srd_srx_is_full(srx))
		srx->on_full(srx);
}

void srd_srx_match(struct srd_srx *srx, struct srd_op *message)
{
	struct srd_recv *receive = receive_for(srx, message);

	if (receive) {
		assign(srx, receive, message);
		message->matched(message, 0);
		return;
	}
	list_append(&srx->unexpected[bucket_of(message->flags, message->tag)], &message->in_bucket);
	list_append(&srx->unexpected_in_order, &message->in_arrival_order);
	srx->unexpected_count++;
}

static struct srd_op *first_message_for(struct srd_srx *srx, const struct srd_request *request)
{
	if (request->ignore) {
		list_for_each(struct srd_op, message, &srx->unexpected_in_order, in_arrival_order)
			if (fits(message, request->flags, request->peer, request->tag, request->ignore))
				return message;
		return NULL;
	}
	list_for_each(struct srd_op, message, &srx->unexpected[bucket_of(request->flags, request->tag)], in_bucket)
		if (fits(message, request->flags, request->peer, request->tag, 0))
			return message;
	return NULL;
}

void srd_srx_withdraw(struct srd_srx *srx, struct srd_op *message)
{
	list_remove(&message->in_bucket);
	list_remove(&message->in_arrival_order);
	srx->unexpected_count--;
}

/* Writes the completion of a peek or a discard. Neither moves a counter. */
static void describe(struct srd_srx *srx, const struct srd_request *request, const struct srd_op *message)
{
	struct srd_completion completion = { .entry = { request->context, FI_TAGGED | FI_RECV, .tag = request->tag },
					     .source = FI_ADDR_NOTAVAIL,
					     .prov_errno = srd_ep_has_lost_card(srx->ep) ? FI_SRD_ERR_CARD_LOST :
							   srx->is_stalled		 ? FI_SRD_ERR_FLOODED :
											   FI_SRD_ERR_NO_MESSAGE };

	if (message)
		completion = (struct srd_completion){
			.entry = { request->context, message->flags & (SRD_REPORTED_FLAGS | FI_REMOTE_CQ_DATA),
				   message->size, NULL, message->data, message->tag },
			.source = srd_av_user_id(srx->ep->av, *message->source),
		};
	if (srx->ep->rx.cq)
		srd_cq_write(srx->ep->rx.cq, &completion, NULL);
}

/* The message's protocol still runs to its end, into an empty buffer, so that the sender completes. */
static void discard(struct srd_op *message, int prov_errno)
{
	message->flags |= FI_DISCARD;
	message->matched(message, prov_errno);
}

static NOINLINE int peek(struct srd_srx *srx, const struct srd_request *request)
{
	struct srd_op *message = first_message_for(srx, request);
	const uint64_t key = (uintptr_t)request->context;

	if (request->flags & FI_CLAIM && !(request->flags & FI_DISCARD)) {
		if (!key || srd_map_get(&srx->claimed, key))
			return -FI_EINVAL;
		if (message && !srd_map_put(&srx->claimed, key, message))
			return -FI_ENOMEM;
	}
	describe(srx, request, message);
	if (message && request->flags & (FI_CLAIM | FI_DISCARD))
		srd_srx_withdraw(srx, message);
	if (message && request->flags & FI_DISCARD)
		discard(message, 0);
	return 0;
}

static struct srd_recv *new_receive(struct srd_srx *srx, const struct srd_request *request)
{
	struct srd_recv *receive = srd_pool_alloc(&srx->recvs);

	if (!receive)
		return NULL;
	receive->number = srx->receives_posted++;
	receive->start = request->local.count ? request->local.iov->iov_base : NULL;
	receive->context = request->context;
	receive->flags = request->flags;
	receive->tag = request->tag;
	receive->ignore = request->ignore;
	receive->source = request->peer;
	srx->directed_count += receive->source != FI_ADDR_UNSPEC;
	receive->used = receive->parts_under_way = 0;
	receive->canceled = 0;
	srd_buffer_from_iovs(&receive->buffer, &request->local);
	list_append(request->ignore ? &srx->posted_with_wildcards :
				      &srx->posted[bucket_of(request->flags, request->tag)],
		    &receive->link);
	return receive;
}

static NOINLINE int receive_claimed(struct srd_srx *srx, const struct srd_request *request)
{
	struct srd_op *message = srd_map_get(&srx->claimed, (uintptr_t)request->context);
	struct srd_recv *receive;

	if (!message)
		return -FI_EINVAL;
	receive = request->flags & FI_DISCARD ? NULL : new_receive(srx, request);
	if (!receive && !(request->flags & FI_DISCARD))
		return -FI_ENOMEM;
	srd_map_take(&srx->claimed, (uintptr_t)request->context);
	if (receive) {
		assign(srx, receive, message);
		message->matched(message, 0);
	} else {
		describe(srx, request, message);
		discard(message, 0);
	}
	return 0;
}

int srd_srx_post_recv(struct srd_srx *srx, const struct srd_request *request)
{
	struct srd_op *message;
	struct srd_recv *receive;

	if (unlikely(request->flags & (FI_PEEK | FI_CLAIM | FI_DISCARD))) {
		if (request->flags & FI_PEEK)
			return peek(srx, request);
		return request->flags & FI_CLAIM ? receive_claimed(srx, request) : -FI_EBADFLAGS;
	}
	receive = new_receive(srx, request);
	if (!receive)
		return -FI_ENOMEM;
	for (bool has_room = srx->unexpected_count; has_room && (message = first_message_for(srx, request));) {
		srd_srx_withdraw(srx, message);
		has_room = assign(srx, receive, message);
		message->matched(message, 0);
	}
	return 0;
}

static struct list *posted_list(struct srd_srx *srx, size_t index)
{
	return index < ARRAY_SIZE(srx->posted) ? &srx->posted[index] : &srx->posted_with_wildcards;
}

/* A multi-receive gives its buffer back only when the messages that are under way in it have ended. */
static void cancel(struct srd_srx *srx, struct srd_recv *receive, int prov_errno)
{
	list_remove(&receive->link);
	receive->canceled = prov_errno;
	if (!receive->parts_under_way)
		end_canceled(srx, receive);
}

void srd_srx_cancel(struct srd_srx *srx, void *context)
{
	for (size_t i = 0; i <= ARRAY_SIZE(srx->posted); i++) {
		list_for_each(struct srd_recv, receive, posted_list(srx, i), link) {
			if (receive->context == context) {
				cancel(srx, receive, FI_SRD_ERR_CANCELED);
				return;
			}
		}
	}
}

void srd_srx_cancel_from(struct srd_srx *srx, fi_addr_t source)
{
	for (size_t i = 0; srx->directed_count && i <= ARRAY_SIZE(srx->posted); i++)
		list_for_each(struct srd_recv, receive, posted_list(srx, i), link)
			if (receive->source == source)
				cancel(srx, receive, FI_SRD_ERR_ADDRESS_REMOVED);
}

void srd_srx_fail_receives(struct srd_srx *srx, uint64_t count, int prov_errno)
{
	/* An owner keeps its receives for its other peers, but whoever waits for one must learn of the failure. */
	if (srx->imported)
		srd_ep_complete(srx->ep,
				&(struct srd_completion){
					.entry.flags = FI_RECV, .source = FI_ADDR_NOTAVAIL, .prov_errno = prov_errno },
				true, NULL);
	for (size_t i = 0; i <= ARRAY_SIZE(srx->posted); i++)
		list_for_each(struct srd_recv, receive, posted_list(srx, i), link)
			if (receive->number < count)
				cancel(srx, receive, prov_errno);
}

void srd_srx_init(struct srd_srx *srx, struct srd_ep *ep)
{
	srx->ep = ep;
	srx->recvs.object_size = sizeof(struct srd_recv);
	for (size_t i = 0; i < ARRAY_SIZE(srx->posted); i++) {
		list_init(&srx->posted[i]);
		list_init(&srx->unexpected[i]);
	}
	list_init(&srx->posted_with_wildcards);
	list_init(&srx->unexpected_in_order);
}

static void drop_message(void *message)
{
	discard(message, FI_SRD_ERR_CANCELED);
}

void srd_srx_drop_messages(struct srd_srx *srx)
{
	list_for_each(struct srd_op, message, &srx->unexpected_in_order, in_arrival_order) {
		srd_srx_withdraw(srx, message);
		drop_message(message);
	}
	srd_map_clear(&srx->claimed, drop_message);
}

void srd_srx_destroy(struct srd_srx *srx)
{
	for (size_t i = 0; i <= ARRAY_SIZE(srx->posted); i++)
		list_for_each(struct srd_recv, receive, posted_list(srx, i), link)
			release(srx, receive);
	srd_pool_destroy(&srx->recvs);
}
