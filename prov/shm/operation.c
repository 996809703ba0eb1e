/*
 * Messages that go through shm. A receive is posted with our descriptors before anyone knows which transport will serve
 * it, so they are swapped for shm's only once it is matched. A bounce buffer stands in for a buffer that shm cannot
 * use: accelerator memory that it could not register, or a receive that is too short, which it would mishandle.
 */
#include <rdma/fi_tagged.h>

#include "shm/shm.h"

#define SHM_INLINE_SIZE 192
#define SHM_INJECT_SIZE 4096
#define SHM_RECORD_SIZE 512
#define SHM_BUFFER_SIZE 32768
#define LATEST_KNOWN_SHM FI_VERSION(2, 6)
#define IDLE_POLL_INTERVAL 16
#define PASSED_FLAGS (FI_INJECT | FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE)

static struct srd_shm_peer *local_peer_at(struct srd_shm *shm, fi_addr_t id)
{
	return id < shm->local_peer_count ? &shm->local_peers[id] : NULL;
}

static void set_local_peer(struct srd_shm_op *op, struct srd_shm_peer *local_peer)
{
	static const fi_addr_t unknown = FI_ADDR_NOTAVAIL;

	op->local_peer = local_peer;
	op->base.source = local_peer ? &local_peer->index : &unknown;
}

static struct srd_shm_op *new_op(struct srd_shm *shm, struct srd_shm_peer *local_peer, uint64_t flags, uint64_t size,
				 uint64_t tag)
{
	struct srd_shm_op *op = srd_pool_alloc(&shm->pool);

	if (op) {
		*op = (struct srd_shm_op){ .shm = shm, .base = { .flags = flags, .size = size, .tag = tag } };
		set_local_peer(op, local_peer);
		list_append(&shm->op_list, &op->link);
	}
	return op;
}

static bool is_under_way(const struct srd_shm_op *op)
{
	return !op->is_reported && (op->is_matched || !(op->base.flags & FI_RECV));
}

/* shm may still write to an entry after free_entry(), so the operation is recycled only once shm has returned. */
static void end_if_done(struct srd_shm_op *op)
{
	if (op->is_reported && op->is_freed_by_shm && !op->is_abandoned) {
		list_remove(&op->link);
		list_append(&op->shm->ended, &op->link);
	}
}

static void recycle(struct srd_shm *shm, struct list *op_list)
{
	for (struct srd_shm_op *op; (op = list_pop(op_list, struct srd_shm_op, link));) {
		free(op->bounce);
		srd_pool_free(&shm->pool, op);
	}
}

static void report(struct srd_shm_op *op, int prov_errno)
{
	struct srd_op *base = &op->base;

	if (op->is_reported)
		return;
	op->shm->under_way -= is_under_way(op);
	/* A small send completes even if the peer is dead, so it is no sign of life. */
	if (op->local_peer && (base->flags & FI_RECV || base->size > SHM_INJECT_SIZE))
		op->local_peer->was_active = true;
	if (!prov_errno && !srd_buffer_is_open(&base->buffer))
		prov_errno = FI_SRD_ERR_MR_CLOSED;
	if (op->bounce && base->flags & FI_RECV && !prov_errno)
		prov_errno = srd_buffer_write(&base->buffer, 0, op->bounce, base->size);
	++*(base->flags & FI_RECV ? &op->shm->received : &op->shm->sent);
	srd_op_complete(op->shm->srx, base, prov_errno, NULL);
	op->is_reported = true;
	end_if_done(op);
}

static bool shm_can_use(const struct srd_buffer *buffer)
{
	for (const struct srd_iov *iov = buffer->iovs; iov < buffer->iovs + buffer->count; iov++)
		if (iov->mr && iov->mr->hmem && !iov->mr->peer_mr)
			return false;
	return srd_buffer_is_open(buffer);
}

static void *shm_desc(const struct srd_mr *mr)
{
	return mr && mr->peer_mr ? fi_mr_desc(mr->peer_mr) : NULL;
}

/* Fills in op->iovs and op->descs for shm. Returns their count, or -FI_ENOMEM. */
static int translate_buffer(struct srd_shm_op *op)
{
	const struct srd_op *base = &op->base;
	const struct srd_buffer *buffer = &base->buffer;

	if (buffer->length < base->size || !shm_can_use(buffer)) {
		op->bounce = malloc(base->size ?: 1);
		op->iovs[0] = (struct iovec){ op->bounce, base->size };
		op->shm->bounced++;
		return op->bounce ? 1 : -FI_ENOMEM;
	}
	for (size_t i = 0; i < buffer->count; i++) {
		op->iovs[i] = (struct iovec){ buffer->iovs[i].start, buffer->iovs[i].length };
		op->descs[i] = shm_desc(buffer->iovs[i].mr);
	}
	return (int)buffer->count;
}

/* Receiving */

static void give_up_message(struct srd_shm_op *op, int prov_errno)
{
	const struct fi_ops_srx_peer *peer_ops = op->shm->peer_srx.peer_ops;

	/* shm 2.1 corrupts the sender's memory when it discards a small message. Leave that one until shm closes. */
	op->is_abandoned = !op->is_arriving && op->base.size <= SHM_INJECT_SIZE;
	if (!op->is_arriving && !op->is_abandoned)
		(op->base.flags & FI_TAGGED ? peer_ops->discard_tag :
					      peer_ops->discard_msg)(srd_rx_entry_export(&op->rx.entry));
	op->is_freed_by_shm = true;
	report(op, prov_errno);
}

static void matched(struct srd_op *base, int prov_errno)
{
	struct srd_shm_op *op = container_of(base, struct srd_shm_op, base);
	const struct fi_ops_srx_peer *peer_ops = op->shm->peer_srx.peer_ops;
	struct srd_rx_entry *entry = &op->rx.entry;
	const int count = prov_errno ? 0 : translate_buffer(op);

	op->is_matched = true;
	op->shm->under_way += is_under_way(op);
	if (op->held_bytes)
		srd_srx_release(op->shm->srx, op->held_bytes);
	if (prov_errno || count < 0) {
		give_up_message(op, prov_errno ?: FI_SRD_ERR_NO_MEMORY);
		return;
	}
	entry->iov_count = count;
	if (!op->is_arriving)
		(base->flags & FI_TAGGED ? peer_ops->start_tag : peer_ops->start_msg)(srd_rx_entry_export(entry));
}

static int find_receive(struct fid_peer_srx *peer_srx, uint64_t kind, const struct fi_peer_match_attr *message,
			struct fi_peer_rx_entry **result)
{
	struct srd_shm *shm = container_of(peer_srx, struct srd_shm, peer_srx);
	struct srd_shm_op *op = new_op(shm, local_peer_at(shm, message->addr), FI_RECV | kind, message->msg_size,
				       kind == FI_TAGGED ? message->tag : 0);

	if (!op)
		return -FI_ENOMEM;
	shm->has_unknown_peer |= !op->local_peer;
	/* We need shm's completion even if the application does not want ours. */
	op->rx.entry = (struct srd_rx_entry){ .srx = peer_srx,
					      .source = message->addr,
					      .size = message->msg_size,
					      .tag = op->base.tag,
					      .flags = FI_RECV | kind | FI_COMPLETION,
					      .context = op,
					      .descs = op->descs,
					      .iovs = op->iovs };
	op->base.matched = matched;
	op->is_arriving = true;
	srd_srx_match(shm->srx, &op->base);
	op->is_arriving = false;
	*result = srd_rx_entry_export(&op->rx.entry);
	return op->is_reported ? -FI_ENOMEM : op->is_matched ? 0 : -FI_ENOENT;
}

static int get_message(struct fid_peer_srx *peer_srx, struct fi_peer_match_attr *message,
		       struct fi_peer_rx_entry **result)
{
	return find_receive(peer_srx, FI_MSG, message, result);
}

static int get_tagged(struct fid_peer_srx *peer_srx, struct fi_peer_match_attr *message,
		      struct fi_peer_rx_entry **result)
{
	return find_receive(peer_srx, FI_TAGGED, message, result);
}

static struct srd_shm_op *op_of(struct fi_peer_rx_entry *exported)
{
	return container_of(srd_rx_entry_import(exported), struct srd_shm_op, rx.entry);
}

/*
 * What shm keeps for an unexpected message, as measured: a record, and a whole buffer if the data neither fits in the
 * record nor stays with the sender.
 */
static size_t memory_in_shm(uint64_t size)
{
	return SHM_RECORD_SIZE + (size > SHM_INLINE_SIZE && size <= SHM_INJECT_SIZE ? SHM_BUFFER_SIZE : 0);
}

/*
 * The message is in our unexpected queue already, but only now is its CQ data known, which a peek must report.
 *
 * shm's progress loop runs for as long as a sender keeps up. An error from this callback is the only way to stop the
 * loop that loses nothing: shm then frees the entry but keeps the message, which we can still start.
 */
static int queue_message(struct fi_peer_rx_entry *exported)
{
	struct srd_shm_op *op = op_of(exported);

	op->base.flags |= op->rx.entry.flags & FI_REMOTE_CQ_DATA;
	op->base.data = op->rx.entry.data;
	op->held_bytes = sizeof(*op) + memory_in_shm(op->base.size);
	srd_srx_charge(op->shm->srx, op->held_bytes);
	op->stops_progress = srd_srx_is_full(op->shm->srx) && FI_VERSION_GE(LATEST_KNOWN_SHM, fi_version());
	return op->stops_progress ? -FI_EAGAIN : 0;
}

static void name_unknown_senders(struct fid_peer_srx *peer_srx, fi_addr_t (*source_of)(struct fi_peer_rx_entry *))
{
	struct srd_shm *shm = container_of(peer_srx, struct srd_shm, peer_srx);

	list_for_each(struct srd_shm_op, op, &shm->op_list, link)
		if (!op->local_peer && !op->is_matched)
			set_local_peer(op, local_peer_at(shm, source_of(srd_rx_entry_export(&op->rx.entry))));
}

static void free_entry(struct fi_peer_rx_entry *exported)
{
	struct srd_shm_op *op = op_of(exported);

	op->is_freed_by_shm = !op->stops_progress;
	op->stops_progress = false;
	end_if_done(op);
}

struct fi_ops_srx_owner srd_shm_srx_ops = {
	sizeof(srd_shm_srx_ops), get_message,	       get_tagged, queue_message,
	queue_message,		 name_unknown_senders, free_entry,
};

/* Completions */

static ssize_t completed(struct fid_peer_cq *cq, void *context, uint64_t flags, size_t length, void *start,
			 uint64_t data, uint64_t tag, fi_addr_t source)
{
	struct srd_shm *shm = container_of(cq, struct srd_shm, peer_cq);
	struct srd_shm_op *op = context;

	/* For a peer's write, some releases give no direction flag, and a context that means nothing. */
	if (!(flags & (FI_SEND | FI_RECV | FI_READ | FI_WRITE))) {
		struct srd_completion written = {
			.entry = { .flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, .len = length, .data = data },
			.source = local_peer_at(shm, source) ? shm->local_peers[source].index : FI_ADDR_NOTAVAIL
		};

		if (flags & FI_REMOTE_CQ_DATA)
			srd_ep_complete(shm->owner, &written, true, NULL);
	} else if (op) {
		if (flags & FI_RECV && flags & FI_REMOTE_CQ_DATA) {
			op->base.flags |= FI_REMOTE_CQ_DATA;
			op->base.data = data;
		}
		report(op, 0);
	}
	return 0;
}

static ssize_t failed(struct fid_peer_cq *cq, const struct fi_cq_err_entry *error)
{
	srd_info(FI_LOG_EP_DATA, "shm reports: %s", fi_strerror(abs(error->err)));
	if (error->op_context && !(error->flags & (FI_REMOTE_WRITE | FI_REMOTE_READ)))
		report(error->op_context, FI_SRD_ERR_SHM);
	else
		srd_ep_report_error(container_of(cq, struct srd_shm, peer_cq)->owner, FI_SRD_ERR_SHM);
	return 0;
}

struct fi_ops_cq_owner srd_shm_cq_ops = { sizeof(srd_shm_cq_ops), completed, failed };

bool srd_shm_should_poll(struct srd_shm *shm)
{
	const bool may_sleep = shm->owner->qp->event_fd >= 0;

	return shm->local_peer_count || shm->has_unknown_peer || may_sleep ||
	       ++shm->idle_polls % IDLE_POLL_INTERVAL == 0;
}

/* In a flood, shm's queue is left to fill so that senders get -FI_EAGAIN, unless an operation needs shm to finish. */
NOINLINE void srd_shm_progress(struct srd_shm *shm)
{
	if (!srd_srx_is_full(shm->srx) || shm->under_way)
		fi_cq_read(shm->cq, NULL, 0);
	recycle(shm, &shm->ended);
}

void srd_shm_drop_ops(struct srd_shm *shm)
{
	list_for_each(struct srd_shm_op, op, &shm->op_list, link)
		if (!op->is_reported)
			srd_op_complete(shm->srx, &op->base, FI_SRD_ERR_CANCELED, NULL);
	recycle(shm, &shm->op_list);
	recycle(shm, &shm->ended);
}

/* Dead peers */

size_t srd_shm_silent_peers(struct srd_shm *shm, const struct srd_shm_peer *silent[SRD_SHM_MAX_PEERS])
{
	bool is_waited_for[SRD_SHM_MAX_PEERS] = { false };
	size_t count = 0;

	list_for_each(const struct srd_shm_op, op, &shm->op_list, link)
		if (op->local_peer && is_under_way(op))
			is_waited_for[op->local_peer - shm->local_peers] = true;
	for (size_t i = 0; i < shm->local_peer_count; i++) {
		struct srd_shm_peer *local_peer = &shm->local_peers[i];

		if ((is_waited_for[i] || local_peer->was_refused) && !local_peer->was_active)
			silent[count++] = local_peer;
		local_peer->was_active = local_peer->was_refused = false;
	}
	return count;
}

/* shm still points to the failed operations, so they are never reused. Later sends avoid shm, and fail. */
void srd_shm_peer_died(struct srd_shm *shm, const struct srd_av_entry *av_entry, int prov_errno)
{
	const struct srd_address address = srd_av_entry_address(av_entry);
	struct srd_shm_peer *local_peer = srd_shm_find_peer(shm, &address);

	if (!local_peer)
		return;
	local_peer->is_dead = true;
	list_for_each(struct srd_shm_op, op, &shm->op_list, link) {
		if (op->local_peer == local_peer && is_under_way(op)) {
			op->is_abandoned = true;
			report(op, prov_errno);
		}
	}
}

/* Transmitting */

/* Messages only: given RMA or an atomic with a bad key, shm would use the memory all the same, or hang. */
bool srd_shm_takes(const struct srd_shm *shm, const struct srd_request *request)
{
	const struct srd_shm_peer *local_peer =
		srd_tunables.send_by_shm ? srd_map_get(&shm->by_index, request->peer) : NULL;

	return local_peer && !local_peer->is_dead && request->flags & FI_SEND;
}

static ssize_t post(struct srd_shm_op *op, const struct srd_request *request)
{
	const fi_addr_t to = op->local_peer->shm_address;
	const uint64_t flags = FI_COMPLETION | (request->flags & PASSED_FLAGS);
	struct fid_ep *ep = op->shm->ep;
	int count;

	srd_buffer_from_iovs(&op->base.buffer, &request->local);
	count = translate_buffer(op);
	if (count < 0)
		return count;
	if (op->bounce && srd_buffer_read(&op->base.buffer, 0, op->bounce, request->length))
		return -FI_EIO;
	if (request->flags & FI_TAGGED)
		return fi_tsendmsg(
			ep,
			&(struct fi_msg_tagged){ op->iovs, op->descs, count, to, request->tag, 0, op, request->data },
			flags);
	return fi_sendmsg(ep, &(struct fi_msg){ op->iovs, op->descs, count, to, op, request->data }, flags);
}

NOINLINE int srd_shm_transmit(struct srd_shm *shm, const struct srd_request *request)
{
	struct srd_shm_op *op;
	int error;

	recycle(shm, &shm->ended);
	op = new_op(shm, srd_map_get(&shm->by_index, request->peer), request->flags, request->length, request->tag);
	if (!op)
		return -FI_ENOMEM;
	op->base.context = request->context;
	op->is_freed_by_shm = true;
	shm->under_way++;
	error = (int)post(op, request);
	if (!error || op->is_reported)
		return 0;
	shm->under_way--;
	op->local_peer->was_refused = true;
	srd_buffer_release(&op->base.buffer);
	op->is_reported = true;
	end_if_done(op);
	return error;
}
