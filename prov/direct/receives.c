#include "direct/receives.h"

struct bare_receive {
	void *context;
	uint64_t flags;
	struct ibv_recv_wr request;
	struct ibv_sge spans[NIC_MAX_RECEIVE_SPANS];
};

int spans_of(const struct pieces *pieces, size_t skipped, struct ibv_sge *spans)
{
	int count = 0;

	for (size_t i = 0; i < pieces->count; i++) {
		const struct iovec *piece = &pieces->each[i];
		const struct region *region = pieces_region(pieces, i);
		const size_t lead = MIN(skipped, piece->iov_len);

		skipped -= lead;
		if (lead == piece->iov_len)
			continue;
		if (!region || !region->mr)
			return -FI_EINVAL;
		spans[count++] = (struct ibv_sge){ (uintptr_t)piece->iov_base + lead,
						   MIN(piece->iov_len - lead, UINT32_MAX), region->mr->lkey };
	}
	return count;
}

void bare_receives_init(struct bare_receives *receives, struct endpoint *endpoint, struct queue *queue,
			struct ibv_sge nothing)
{
	*receives = (struct bare_receives){ .endpoint = endpoint,
					    .queue = queue,
					    .nothing = nothing,
					    .max_spans = (int)endpoint->domain->nic.card->max_receive_spans,
					    .pool = { .object_size = sizeof(struct bare_receive) },
					    .staged_end = &receives->first_staged };
}

static void release(struct bare_receives *receives, struct bare_receive *receive)
{
	pool_give_back(&receives->pool, receive);
	receives->count--;
}

void bare_receives_destroy(struct bare_receives *receives)
{
	pool_for_each(struct bare_receive, receive, &receives->pool)
		release(receives, receive);
	pool_destroy(&receives->pool);
}

static void finish(struct bare_receives *receives, struct bare_receive *receive, struct completion *completion,
		   struct cq_reader *reader)
{
	completion->entry.op_context = receive->context;
	completion->entry.buf = as_pointer(receive->spans[0].addr);
	endpoint_complete_for(reader, receives->endpoint, completion, receive->flags & FI_COMPLETION, NULL);
	release(receives, receive);
}

static RARE void fail_refused(struct bare_receives *receives, struct ibv_recv_wr *refused)
{
	for (struct ibv_recv_wr *next; refused; refused = next) {
		next = refused->next;
		finish(receives, container_of(refused, struct bare_receive, request),
		       &(struct completion){
			       .entry.flags = FI_MSG | FI_RECV, .source = FI_ADDR_NOTAVAIL, .cause = FI_SRD_ERR_POST },
		       NULL);
	}
}

static void post_staged(struct bare_receives *receives)
{
	struct ibv_recv_wr *first = receives->first_staged, *refused;

	if (!first)
		return;
	receives->first_staged = NULL;
	receives->staged_end = &receives->first_staged;
	if (unlikely(queue_call(receives->queue, post_receives, first, &refused)))
		fail_refused(receives, refused);
}

static int stage(struct bare_receives *receives, const struct request *request)
{
	struct ibv_sge spans[MAX_PIECES];
	const int span_count = spans_of(&request->local, 0, spans);
	struct bare_receive *receive;

	if (span_count < 0 || span_count > receives->max_spans)
		return -FI_EINVAL;
	if (receives->count >= receives->endpoint->rx.size)
		return -FI_EAGAIN;
	receive = pool_take(&receives->pool);
	if (!receive)
		return -FI_ENOMEM;
	receive->context = request->context;
	receive->flags = request->flags;
	receive->request = (struct ibv_recv_wr){ (uintptr_t)receive, NULL, receive->spans, MAX(span_count, 1) };
	if (!span_count)
		receive->spans[0] = receives->nothing;
	for (int i = 0; i < span_count; i++)
		receive->spans[i] = spans[i];
	receives->count++;
	*receives->staged_end = &receive->request;
	receives->staged_end = &receive->request.next;
	return 0;
}

/* After an error the caller may never post another, so what was staged must go now. */
int bare_receives_post(struct bare_receives *receives, const struct request *request)
{
	const int error = stage(receives, request);

	if (error || !(request->flags & FI_MORE))
		post_staged(receives);
	return error;
}

void bare_receives_complete(struct bare_receives *receives, const struct nic_completion *arrived,
			    struct cq_reader *reader)
{
	const uint64_t with_data = arrived->has_immediate ? FI_REMOTE_CQ_DATA : 0;
	const uint64_t kind = unlikely(arrived->op == NIC_WRITTEN) ? FI_RMA | FI_REMOTE_WRITE : FI_MSG | FI_RECV;

	if (!arrived->request) {
		endpoint_written(receives->endpoint, arrived, reader);
		return;
	}
	finish(receives, arrived->request,
	       &(struct completion){ .entry = { .flags = kind | with_data,
						.len = arrived->status ? 0 : arrived->length,
						.data = arrived->immediate },
				     .source = endpoint_sender(receives->endpoint, arrived),
				     .cause = arrived->status },
	       reader);
}
