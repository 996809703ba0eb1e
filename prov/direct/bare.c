/*
 * The direct and dgram paths: one operation is one work request of the card, with no header and no state for any peer.
 * A datagram's buffer begins with a prefix, which is not sent, and which the card steps over on arrival.
 */
#include "direct/receives.h"

#define PATH (&bare_path)
#include "core/message_calls.h"

#define COMPLETIONS_PER_POLL 32

struct bare_send {
	struct nic_request request;
	struct place to;
	void *context;
	uint64_t flags;
	size_t length;
};

struct bare {
	struct endpoint endpoint;
	struct bare_receives receives;
	struct pool pool;
	size_t send_count;
	struct nic_request *first_staged, **staged_end;
	char (*copies)[NIC_MAX_INLINE]; /* registered room for each small one that must be copied */
	struct region *copies_region;
};

static struct bare *to_bare(const struct endpoint *endpoint)
{
	return container_of(endpoint, struct bare, endpoint);
}

static struct ibv_sge copy_span(const struct bare *bare, size_t index, size_t length)
{
	return (struct ibv_sge){ (uintptr_t)bare->copies[index], length, bare->copies_region->mr->lkey };
}

static void finish(struct bare *bare, struct bare_send *send, int cause, struct cq_reader *reader)
{
	struct completion completion = {
		.entry = { .op_context = send->context, .flags = send->flags & REPORTED_FLAGS, .len = send->length },
		.source = FI_ADDR_NOTAVAIL,
		.cause = cause,
	};

	endpoint_complete_for(reader, &bare->endpoint, &completion, send->flags & FI_COMPLETION, &send->to);
	host_put(send->to.host);
	pool_give_back(&bare->pool, send);
	bare->send_count--;
}

static RARE void fail_unposted(struct bare *bare, struct nic_request *request)
{
	for (struct nic_request *next; request; request = next) {
		next = request->next;
		finish(bare, container_of(request, struct bare_send, request), FI_SRD_ERR_POST, NULL);
	}
}

static void flush(struct endpoint *endpoint)
{
	struct bare *bare = to_bare(endpoint);
	struct nic_request *first = bare->first_staged;

	if (!first)
		return;
	bare->first_staged = NULL;
	bare->staged_end = &bare->first_staged;
	if (queue_call(endpoint->queue, post, first))
		fail_unposted(bare, first);
}

static bool is_on_accelerator(const struct pieces *pieces)
{
	for (size_t i = 0; i < pieces->count; i++)
		if (pieces->each[i].iov_len && pieces_region(pieces, i) && pieces_region(pieces, i)->accelerator)
			return true;
	return false;
}

static void gather(const struct pieces *pieces, size_t skipped, char *to)
{
	for (size_t i = 0; i < pieces->count; i++) {
		const struct iovec *piece = &pieces->each[i];
		const size_t lead = MIN(skipped, piece->iov_len);

		skipped -= lead;
		if (lead < piece->iov_len)
			to = mempcpy(to, (const char *)piece->iov_base + lead, piece->iov_len - lead);
	}
}

static int lay_out(const struct bare *bare, const struct request *request, struct bare_send *send)
{
	const struct offer *offer = &bare->endpoint.domain->offer;
	const size_t length = request->length - offer->prefix;
	struct nic_request *work = &send->request;
	int count;

	if (!length || (length <= offer->inject && work->op != NIC_READ && !is_on_accelerator(&request->local))) {
		work->span_count = 1;
		work->is_inline = work->op == NIC_SEND;
		if (work->is_inline && length && request->local.count == 1 && !(request->flags & FI_INJECT)) {
			/* The driver copies it, and the buffer is ours until then. */
			work->spans[0] =
				(struct ibv_sge){ (uintptr_t)request->local.each->iov_base + offer->prefix, length, 0 };
		} else {
			work->spans[0] = copy_span(bare, pool_index(send), length);
			gather(&request->local, offer->prefix, as_pointer(work->spans[0].addr));
		}
		return 0;
	}
	if (request->flags & FI_INJECT)
		return -FI_EOPNOTSUPP;
	count = spans_of(&request->local, offer->prefix, work->spans);
	work->span_count = count;
	return count < 0 || (count > 1 && work->op != NIC_SEND) ? -FI_EINVAL : 0;
}

static HOT int transmit(struct endpoint *endpoint, const struct request *request, const struct place *to)
{
	struct bare *bare = to_bare(endpoint);
	const struct fi_rma_iov remote = request->remote_count ? *request->remote : (struct fi_rma_iov){ 0 };
	struct bare_send *send;
	int error;

	if (!is_card_key(remote.key) && request->length)
		return -FI_EINVAL;
	if (bare->send_count >= endpoint->tx.size)
		return -FI_EAGAIN;
	send = pool_take(&bare->pool);
	if (!send)
		return -FI_ENOMEM;
	*send = (struct bare_send){
		.request = { .route = &to->host->route,
			     .qpn = to->qpn,
			     .qkey = to->qkey,
			     .op = request->flags & FI_SEND ? NIC_SEND :
				   request->flags & FI_READ ? NIC_READ :
							      NIC_WRITE,
			     .has_immediate = request->flags & FI_REMOTE_CQ_DATA,
			     .immediate = request->data,
			     .remote_key = remote.key,
			     .remote_address = remote.addr },
		.to = *to,
		.context = request->context,
		.flags = request->flags,
		.length = request->length,
	};
	error = lay_out(bare, request, send);
	if (error) {
		pool_give_back(&bare->pool, send);
		return error;
	}
	/* The route must outlast the request, even if the address is removed. */
	to->host->references++;
	bare->send_count++;
	*bare->staged_end = &send->request;
	bare->staged_end = &send->request.next;
	return 0;
}

static int receive(struct endpoint *endpoint, const struct request *request)
{
	return bare_receives_post(&to_bare(endpoint)->receives, request);
}

static void complete(struct bare *bare, const struct nic_completion *done, struct cq_reader *reader)
{
	if (done->op == NIC_SEND)
		finish(bare, container_of(done->request, struct bare_send, request), done->status, reader);
	else
		bare_receives_complete(&bare->receives, done, reader);
}

static HOT bool progress(struct endpoint *endpoint)
{
	struct nic_completion completions[COMPLETIONS_PER_POLL];
	size_t count;

	if (unlikely(to_bare(endpoint)->first_staged))
		endpoint->path->flush(endpoint);
	count = queue_call(endpoint->queue, poll, completions, ARRAY_SIZE(completions));
	for (size_t i = 0; i < count; i++)
		complete(to_bare(endpoint), &completions[i], NULL);
	return count;
}

/* Stops when the reader has its count, or at an entry that must wait in the ring, such as an error. */
static void hand_over_completions(struct bare *bare, struct cq_reader *reader, size_t count)
{
	struct queue *queue = bare->endpoint.queue;
	struct nic_completion done;

	if (!efa_poll_first(queue))
		return;
	do {
		efa_poll_read(queue, &done);
		complete(bare, &done, reader);
	} while (reader->taken < count && cq_is_empty(reader->cq) && efa_poll_next(queue));
	efa_poll_end(queue);
}

/* The usual case is a CQ with one endpoint, whose entries can then go from the card straight to the caller. */
HOT ssize_t bare_read_cq(struct fid_cq *fid, void *buffer, size_t count)
{
	struct cq *cq = to_cq(&fid->fid);
	struct cq_reader reader = { cq, buffer, 0 };
	LOCK(cq->driven.domain);
	struct endpoint *endpoint = cq->driven.only_endpoint;

	if (unlikely(!endpoint || !endpoint->queue || to_bare(endpoint)->first_staged || !cq_is_empty(cq) || !buffer ||
		     !count))
		return cq_read(cq, buffer, count);
	hand_over_completions(to_bare(endpoint), &reader, count);
	return reader.taken ? (ssize_t)reader.taken : cq_why_none(cq);
}

static uint64_t due_ns(const struct endpoint *endpoint)
{
	return NEVER;
}

static void add_stats(const struct endpoint *endpoint, struct stats *stats)
{
	stats_add(stats, "operations", to_bare(endpoint)->send_count + to_bare(endpoint)->receives.count);
	stats_add(stats, "peers", 0);
}

static int enable(struct endpoint *endpoint)
{
	struct bare *bare = to_bare(endpoint);
	const struct queue_wishes wishes = { .sends = endpoint->tx.size,
					     .receives = endpoint->rx.size,
					     .receive_spans = endpoint->domain->offer.rx_pieces,
					     .hides_senders = !(endpoint->caps & FI_SOURCE) };
	int error;

	bare->copies = calloc(endpoint->tx.size, sizeof(*bare->copies));
	if (!bare->copies)
		return -FI_ENOMEM;
	error = region_create(endpoint->domain, (uintptr_t)bare->copies, (uintptr_t)(bare->copies + endpoint->tx.size),
			      IBV_ACCESS_LOCAL_WRITE, &bare->copies_region);
	if (error)
		goto free_copies;
	error = endpoint_open_queue(endpoint, wishes, &endpoint->queue);
	if (error)
		goto deregister;
	bare_receives_init(&bare->receives, endpoint, endpoint->queue, copy_span(bare, 0, 0));
	bare->pool.object_size = sizeof(struct bare_send);
	bare->staged_end = &bare->first_staged;
	return 0;

deregister:
	region_put(bare->copies_region);
free_copies:
	free(bare->copies);
	return error;
}

static void disable(struct endpoint *endpoint)
{
	struct bare *bare = to_bare(endpoint);

	endpoint->queue->driver->close_queue(endpoint->queue);
	pool_for_each(struct bare_send, send, &bare->pool)
		finish(bare, send, NIC_FLUSHED, NULL);
	bare_receives_destroy(&bare->receives);
	pool_destroy(&bare->pool);
	region_put(bare->copies_region);
	free(bare->copies);
}

const struct path_ops bare_path = {
	.size = sizeof(struct bare),
	.message_calls = &message_calls,
	.enable = enable,
	.disable = disable,
	.progress = progress,
	.due_ns = due_ns,
	.transmit = transmit,
	.receive = receive,
	.flush = flush,
	.add_stats = add_stats,
};
