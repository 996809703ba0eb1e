/*
 * Messages that go through shm. A receive is posted with our descriptors before anyone knows who will serve it, so
 * they are swapped for shm's only when it is handed over. Whatever shm cannot use goes through a bounce buffer:
 * accelerator memory that it has no twin for, and a buffer that is too short, which it would mishandle.
 */
#include <rdma/fi_tagged.h>

#include "peer/shm.h"

#define SHM_INLINE_SIZE 192
#define SHM_INJECT_SIZE 4096
#define SHM_RECORD_SIZE 512
#define SHM_BUFFER_SIZE 32768
#define LATEST_KNOWN_SHM FI_VERSION(2, 6)
#define IDLE_TURNS 16
#define PASSED_FLAGS (FI_INJECT | FI_REMOTE_CQ_DATA | FI_DELIVERY_COMPLETE)

static struct neighbour *neighbour_called(struct shm *shm, fi_addr_t id)
{
	return id < shm->neighbour_count ? &shm->neighbours[id] : NULL;
}

static void set_neighbour(struct shm_transfer *transfer, struct neighbour *neighbour)
{
	static const fi_addr_t unknown = FI_ADDR_NOTAVAIL;

	transfer->neighbour = neighbour;
	transfer->operation.source = neighbour ? &neighbour->index : &unknown;
}

static struct shm_transfer *new_transfer(struct shm *shm, struct neighbour *neighbour, uint64_t flags, uint64_t size,
					 uint64_t tag)
{
	struct shm_transfer *transfer = pool_take(&shm->pool);

	if (transfer) {
		*transfer =
			(struct shm_transfer){ .shm = shm, .operation = { .flags = flags, .size = size, .tag = tag } };
		set_neighbour(transfer, neighbour);
		list_append(&shm->transfers, &transfer->link);
	}
	return transfer;
}

static bool is_under_way(const struct shm_transfer *transfer)
{
	return !transfer->is_reported && (transfer->is_matched || !(transfer->operation.flags & FI_RECV));
}

/* shm may still write to an entry that it has let go of, so that is reused only after it has returned to us. */
static void end_if_done(struct shm_transfer *transfer)
{
	if (transfer->is_reported && transfer->is_let_go && !transfer->is_abandoned) {
		list_remove(&transfer->link);
		list_append(&transfer->shm->ended, &transfer->link);
	}
}

static void recycle(struct shm *shm, struct list *transfers)
{
	for (struct shm_transfer *transfer; (transfer = list_pop(transfers, struct shm_transfer, link));) {
		free(transfer->bounce);
		pool_give_back(&shm->pool, transfer);
	}
}

static void report(struct shm_transfer *transfer, int cause)
{
	struct operation *operation = &transfer->operation;

	if (transfer->is_reported)
		return;
	transfer->shm->under_way -= is_under_way(transfer);
	/* A small send completes whether or not anyone is there. */
	if (transfer->neighbour && (operation->flags & FI_RECV || operation->size > SHM_INJECT_SIZE))
		transfer->neighbour->showed_life = true;
	if (!cause && !buffer_is_open(&operation->buffer))
		cause = FI_SRD_ERR_MR_CLOSED;
	if (transfer->bounce && operation->flags & FI_RECV && !cause)
		cause = buffer_write(&operation->buffer, 0, transfer->bounce, operation->size);
	++*(operation->flags & FI_RECV ? &transfer->shm->received : &transfer->shm->sent);
	operation_end(transfer->shm->matcher, operation, cause, NULL);
	transfer->is_reported = true;
	end_if_done(transfer);
}

static bool shm_can_use(const struct buffer *buffer)
{
	for (const struct piece *piece = buffer->pieces; piece < buffer->pieces + buffer->count; piece++)
		if (piece->region && piece->region->accelerator && !piece->region->shm_twin)
			return false;
	return buffer_is_open(buffer);
}

static void *shm_descriptor(const struct region *region)
{
	return region && region->shm_twin ? fi_mr_desc(region->shm_twin) : NULL;
}

/* Fills in the pieces and descriptors for shm. Returns their count, or -FI_ENOMEM. */
static int hand_over(struct shm_transfer *transfer)
{
	const struct operation *operation = &transfer->operation;
	const struct buffer *buffer = &operation->buffer;

	if (buffer->length < operation->size || !shm_can_use(buffer)) {
		transfer->bounce = malloc(operation->size ?: 1);
		transfer->pieces[0] = (struct iovec){ transfer->bounce, operation->size };
		transfer->shm->bounced++;
		return transfer->bounce ? 1 : -FI_ENOMEM;
	}
	for (size_t i = 0; i < buffer->count; i++) {
		transfer->pieces[i] = (struct iovec){ buffer->pieces[i].start, buffer->pieces[i].length };
		transfer->descriptors[i] = shm_descriptor(buffer->pieces[i].region);
	}
	return (int)buffer->count;
}

/* Receiving */

static void give_up_message(struct shm_transfer *transfer, int cause)
{
	const struct fi_ops_srx_peer *theirs = transfer->shm->own_receives.peer_ops;

	/* To discard a small message, 2.1 writes to a wrong place in the sender's memory. Closing frees it as well. */
	transfer->is_abandoned = !transfer->is_arriving && transfer->operation.size <= SHM_INJECT_SIZE;
	if (!transfer->is_arriving && !transfer->is_abandoned)
		(transfer->operation.flags & FI_TAGGED ? theirs->discard_tag :
							 theirs->discard_msg)(rx_entry_export(&transfer->rx.entry));
	transfer->is_let_go = true;
	report(transfer, cause);
}

static void matched(struct operation *operation, int cause)
{
	struct shm_transfer *transfer = container_of(operation, struct shm_transfer, operation);
	const struct fi_ops_srx_peer *theirs = transfer->shm->own_receives.peer_ops;
	struct rx_entry *entry = &transfer->rx.entry;
	const int count = cause ? 0 : hand_over(transfer);

	transfer->is_matched = true;
	transfer->shm->under_way += is_under_way(transfer);
	transfer->shm->matcher->held_bytes -= transfer->held_bytes;
	if (cause || count < 0) {
		give_up_message(transfer, cause ?: FI_SRD_ERR_NO_MEMORY);
		return;
	}
	entry->piece_count = count;
	if (!transfer->is_arriving)
		(operation->flags & FI_TAGGED ? theirs->start_tag : theirs->start_msg)(rx_entry_export(entry));
}

static int find_receive(struct fid_peer_srx *receives, uint64_t kind, const struct fi_peer_match_attr *message,
			struct fi_peer_rx_entry **result)
{
	struct shm *shm = container_of(receives, struct shm, own_receives);
	struct shm_transfer *transfer = new_transfer(shm, neighbour_called(shm, message->addr), FI_RECV | kind,
						     message->msg_size, kind == FI_TAGGED ? message->tag : 0);

	if (!transfer)
		return -FI_ENOMEM;
	shm->has_met_stranger |= !transfer->neighbour;
	/* Our completion may be unwanted, but we always need shm's. */
	transfer->rx.entry = (struct rx_entry){ .srx = receives,
						.source = message->addr,
						.size = message->msg_size,
						.tag = transfer->operation.tag,
						.flags = FI_RECV | kind | FI_COMPLETION,
						.context = transfer,
						.descriptors = transfer->descriptors,
						.pieces = transfer->pieces };
	transfer->operation.matched = matched;
	transfer->is_arriving = true;
	match_message(shm->matcher, &transfer->operation);
	transfer->is_arriving = false;
	*result = rx_entry_export(&transfer->rx.entry);
	return transfer->is_reported ? -FI_ENOMEM : transfer->is_matched ? 0 : -FI_ENOENT;
}

static int get_message(struct fid_peer_srx *receives, struct fi_peer_match_attr *message,
		       struct fi_peer_rx_entry **result)
{
	return find_receive(receives, FI_MSG, message, result);
}

static int get_tagged(struct fid_peer_srx *receives, struct fi_peer_match_attr *message,
		      struct fi_peer_rx_entry **result)
{
	return find_receive(receives, FI_TAGGED, message, result);
}

static struct shm_transfer *transfer_of(struct fi_peer_rx_entry *exported)
{
	return container_of(rx_entry_import(exported), struct shm_transfer, rx.entry);
}

/* As measured: a record for each, and a whole buffer for one that neither fits in there nor waits at its sender. */
static size_t memory_in_shm(uint64_t size)
{
	return SHM_RECORD_SIZE + (size > SHM_INLINE_SIZE && size <= SHM_INJECT_SIZE ? SHM_BUFFER_SIZE : 0);
}

/*
 * It is among the unexpected already. Only now is its CQ data known, which a peek reports.
 *
 * shm goes on for as long as a sender keeps up. An error from here is the only way to end its turn that loses nothing:
 * it lets go of the entry, but keeps the message, and we can still start that.
 */
static int queue_message(struct fi_peer_rx_entry *exported)
{
	struct shm_transfer *transfer = transfer_of(exported);

	transfer->operation.flags |= transfer->rx.entry.flags & FI_REMOTE_CQ_DATA;
	transfer->operation.data = transfer->rx.entry.data;
	transfer->held_bytes = sizeof(*transfer) + memory_in_shm(transfer->operation.size);
	matcher_hold(transfer->shm->matcher, transfer->held_bytes);
	transfer->ends_the_turn =
		matcher_is_full(transfer->shm->matcher) && FI_VERSION_GE(LATEST_KNOWN_SHM, fi_version());
	return transfer->ends_the_turn ? -FI_EAGAIN : 0;
}

static void name_unknown_senders(struct fid_peer_srx *receives, fi_addr_t (*source_of)(struct fi_peer_rx_entry *))
{
	struct shm *shm = container_of(receives, struct shm, own_receives);

	list_for_each(struct shm_transfer, transfer, &shm->transfers, link)
		if (!transfer->neighbour && !transfer->is_matched)
			set_neighbour(transfer, neighbour_called(shm, source_of(rx_entry_export(&transfer->rx.entry))));
}

static void let_go(struct fi_peer_rx_entry *exported)
{
	struct shm_transfer *transfer = transfer_of(exported);

	transfer->is_let_go = !transfer->ends_the_turn;
	transfer->ends_the_turn = false;
	end_if_done(transfer);
}

struct fi_ops_srx_owner shm_receive_ops = {
	sizeof(shm_receive_ops), get_message, get_tagged, queue_message, queue_message, name_unknown_senders, let_go,
};

/* Completions */

static ssize_t completed(struct fid_peer_cq *cq, void *context, uint64_t flags, size_t length, void *start,
			 uint64_t data, uint64_t tag, fi_addr_t source)
{
	struct shm *shm = container_of(cq, struct shm, own_cq);
	struct shm_transfer *transfer = context;

	/* For a neighbour's write, some releases give no direction, and a context that means nothing. */
	if (!(flags & (FI_SEND | FI_RECV | FI_READ | FI_WRITE))) {
		struct completion written = {
			.entry = { .flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA, .len = length, .data = data },
			.source = neighbour_called(shm, source) ? shm->neighbours[source].index : FI_ADDR_NOTAVAIL
		};

		if (flags & FI_REMOTE_CQ_DATA)
			endpoint_complete(shm->owner, &written, true, NULL);
	} else if (transfer) {
		if (flags & FI_RECV && flags & FI_REMOTE_CQ_DATA) {
			transfer->operation.flags |= FI_REMOTE_CQ_DATA;
			transfer->operation.data = data;
		}
		report(transfer, 0);
	}
	return 0;
}

static ssize_t failed(struct fid_peer_cq *cq, const struct fi_cq_err_entry *error)
{
	log_info(FI_LOG_EP_DATA, "shm reports: %s", fi_strerror(abs(error->err)));
	if (error->op_context && !(error->flags & (FI_REMOTE_WRITE | FI_REMOTE_READ)))
		report(error->op_context, FI_SRD_ERR_SHM);
	else
		endpoint_complain(container_of(cq, struct shm, own_cq)->owner, FI_SRD_ERR_SHM);
	return 0;
}

struct fi_ops_cq_owner shm_completion_ops = { sizeof(shm_completion_ops), completed, failed };

bool shm_has_turn(struct shm *shm)
{
	const bool may_sleep = shm->owner->queue->event_fd >= 0;

	return shm->neighbour_count || shm->has_met_stranger || may_sleep || ++shm->idle_turns % IDLE_TURNS == 0;
}

/* In a flood shm's queue is left to fill, so its senders get -FI_EAGAIN; but what has started must be able to end. */
APART void shm_progress(struct shm *shm)
{
	if (!matcher_is_full(shm->matcher) || shm->under_way)
		fi_cq_read(shm->cq, NULL, 0);
	recycle(shm, &shm->ended);
}

void shm_drop_transfers(struct shm *shm)
{
	list_for_each(struct shm_transfer, transfer, &shm->transfers, link)
		if (!transfer->is_reported)
			operation_end(shm->matcher, &transfer->operation, FI_SRD_ERR_CANCELED, NULL);
	recycle(shm, &shm->transfers);
	recycle(shm, &shm->ended);
}

/* Deaths */

size_t shm_silent_neighbours(struct shm *shm, const struct neighbour *silent[MAX_NEIGHBOURS])
{
	bool is_waited_for[MAX_NEIGHBOURS] = { false };
	size_t count = 0;

	list_for_each(const struct shm_transfer, transfer, &shm->transfers, link)
		if (transfer->neighbour && is_under_way(transfer))
			is_waited_for[transfer->neighbour - shm->neighbours] = true;
	for (size_t i = 0; i < shm->neighbour_count; i++) {
		struct neighbour *neighbour = &shm->neighbours[i];

		if ((is_waited_for[i] || neighbour->was_refused) && !neighbour->showed_life)
			silent[count++] = neighbour;
		neighbour->showed_life = neighbour->was_refused = false;
	}
	return count;
}

/* shm still has pointers to these transfers, so they are never reused. Later operations go to the card, and fail. */
void shm_neighbour_died(struct shm *shm, const struct place *place, int cause)
{
	const struct address address = place_address(place);
	struct neighbour *neighbour = shm_find_neighbour(shm, &address);

	if (!neighbour)
		return;
	neighbour->is_dead = true;
	list_for_each(struct shm_transfer, transfer, &shm->transfers, link) {
		if (transfer->neighbour == neighbour && is_under_way(transfer)) {
			transfer->is_abandoned = true;
			report(transfer, cause);
		}
	}
}

/* Transmitting */

/* Given RMA or an atomic with a bad key, shm would use the memory all the same, or hang. The card checks keys. */
bool shm_takes(const struct shm *shm, const struct request *request)
{
	const struct neighbour *neighbour = map_get(&shm->by_index, request->peer);

	return neighbour && !neighbour->is_dead && request->flags & FI_SEND;
}

static ssize_t post(struct shm_transfer *transfer, const struct request *request)
{
	const fi_addr_t to = transfer->neighbour->theirs;
	const uint64_t flags = FI_COMPLETION | (request->flags & PASSED_FLAGS);
	struct fid_ep *endpoint = transfer->shm->endpoint;
	int count;

	buffer_from(&transfer->operation.buffer, &request->local);
	count = hand_over(transfer);
	if (count < 0)
		return count;
	if (transfer->bounce && buffer_read(&transfer->operation.buffer, 0, transfer->bounce, request->length))
		return -FI_EIO;
	if (request->flags & FI_TAGGED)
		return fi_tsendmsg(endpoint,
				   &(struct fi_msg_tagged){ transfer->pieces, transfer->descriptors, count, to,
							    request->tag, 0, transfer, request->data },
				   flags);
	return fi_sendmsg(
		endpoint,
		&(struct fi_msg){ transfer->pieces, transfer->descriptors, count, to, transfer, request->data }, flags);
}

APART int shm_transmit(struct shm *shm, const struct request *request)
{
	struct shm_transfer *transfer;
	int error;

	recycle(shm, &shm->ended);
	transfer = new_transfer(shm, map_get(&shm->by_index, request->peer), request->flags, request->length,
				request->tag);
	if (!transfer)
		return -FI_ENOMEM;
	transfer->operation.context = request->context;
	transfer->is_let_go = true;
	shm->under_way++;
	error = (int)post(transfer, request);
	if (!error || transfer->is_reported)
		return 0;
	shm->under_way--;
	transfer->neighbour->was_refused = true;
	buffer_release(&transfer->operation.buffer);
	transfer->is_reported = true;
	end_if_done(transfer);
	return error;
}
