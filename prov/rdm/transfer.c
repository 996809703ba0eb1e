/* A transfer's life. It ends in one place, transfer_put(), and so has exactly one completion. */
#include "rdm/rdm.h"

static bool run_step(struct job *job)
{
	struct transfer *transfer = container_of(job, struct transfer, job);

	if (!transfer->cause && !transfer->step(transfer) && !transfer->cause)
		return false;
	transfer->step = NULL;
	transfer_put(transfer);
	return true;
}

struct transfer *transfer_new(struct peer *peer, uint64_t flags)
{
	struct transfer *transfer = pool_take(&peer->rdm->transfers);

	if (!transfer)
		return NULL;
	memset(transfer, 0, offsetof(struct transfer, operation) + OPERATION_HEAD_SIZE);
	transfer->job.run = run_step;
	transfer->peer = peer_hold(peer);
	transfer->holds = 1;
	transfer->operation.flags = flags;
	transfer->operation.source = &peer->address;
	list_init(&transfer->job.link);
	list_append(&peer->transfers, &transfer->in_peer);
	peer->rdm->transfer_count++;
	return transfer;
}

struct transfer *transfer_for(struct peer *peer, const struct request *request)
{
	struct transfer *transfer = transfer_new(peer, request->flags);

	if (!transfer)
		return NULL;
	transfer->operation.context = request->context;
	transfer->operation.size = request->length;
	transfer->operation.tag = request->tag;
	transfer->operation.data = request->data;
	buffer_from(&transfer->operation.buffer, request->atomic ? &request->atomic->result : &request->local);
	for (; transfer->far_count < request->remote_count; transfer->far_count++)
		transfer->far[transfer->far_count] = request->remote[transfer->far_count];
	return transfer;
}

struct transfer *transfer_awaiting(struct peer *peer, uint32_t id, enum wait wait)
{
	struct transfer *transfer = pool_find(&peer->rdm->transfers, id);

	if (transfer && transfer->peer == peer && transfer->awaits & wait)
		return transfer_hold(transfer);
	peer->rdm->counts.stale_packets++;
	return NULL;
}

/* The caller gets its buffer back when the call returns. */
static void keep_own_copy(struct transfer *transfer)
{
	struct buffer *buffer = &transfer->operation.buffer;
	const size_t length = buffer->length;

	transfer->own_copy = malloc(length + 1);
	if (!transfer->own_copy) {
		transfer_fail(transfer, FI_SRD_ERR_NO_MEMORY);
		return;
	}
	if (buffer_read(buffer, 0, transfer->own_copy, length))
		transfer_fail(transfer, FI_SRD_ERR_ACCELERATOR);
	buffer_release(buffer);
	buffer_add(buffer, transfer->own_copy, length, NULL);
}

APART void transfer_schedule(struct transfer *transfer, bool (*step)(struct transfer *transfer))
{
	const bool is_waiting = transfer->step;

	transfer->step = step;
	if (!is_waiting)
		backlog_submit(transfer->peer, &transfer_hold(transfer)->job, false);
	/* Even after its first packet, a long CTS has more to read from the buffer. */
	if (unlikely(transfer->operation.flags & FI_INJECT && transfer_left(transfer)) && !transfer->own_copy)
		keep_own_copy(transfer);
}

RARE void transfer_fail(struct transfer *transfer, int cause)
{
	/* The application may be about to reuse the buffer, so the key that the peer has must stop working. */
	if (transfer->awaits & AWAITS_END_OF_READ)
		for (size_t i = 0; i < transfer->operation.buffer.count; i++)
			mr_cache_forget(transfer->operation.buffer.pieces[i].region);
	transfer->cause = transfer->cause ?: cause;
	transfer->awaits = 0;
	/* It cannot end before a receive takes it, and its sender is not to wait for that. */
	if (transfer->unmatched) {
		failure_report(transfer);
		transfer->has_peer_id = false;
	}
	if (!list_empty(&transfer->job.link)) {
		backlog_withdraw(transfer->peer, &transfer->job);
		transfer->step = NULL;
		transfer->holds--;
	}
}

void transfer_abandon(struct transfer *transfer, int cause)
{
	const bool is_reading = transfer->farewell == EOR;

	if (transfer->awaits || transfer->step || is_reading)
		transfer_fail(transfer, cause);
}

static APART void say_farewell(struct transfer *transfer)
{
	tell(transfer->peer, NULL,
	     &(struct header){ .type = transfer->farewell,
			       .send_id = transfer->peer_id,
			       .recv_id = pool_id(transfer),
			       .msg_id = transfer->msg_id });
}

static HOT APART void end(struct transfer *transfer)
{
	struct transfer *whole = transfer->whole;
	struct peer *peer = transfer->peer;
	const int cause = transfer->cause;

	list_remove(&transfer->in_peer);
	if (transfer->operation.flags & FI_RECV) {
		if (map_get(&peer->unfinished, transfer->msg_id) == transfer)
			map_take(&peer->unfinished, transfer->msg_id);
		if (cause && transfer->missing)
			order_lose_message(peer);
	} else {
		peer->runt_bytes -= transfer->runt_size;
	}
	if (unlikely(cause))
		failure_report(transfer);
	else if (transfer->farewell)
		say_farewell(transfer);
	operation_end(&peer->rdm->matcher, &transfer->operation, cause, &peer->place);

	if (unlikely(transfer->own_copy))
		free(transfer->own_copy);
	pool_give_back(&peer->rdm->transfers, transfer);
	peer->rdm->transfer_count--;
	if (whole && cause)
		transfer_fail(whole, cause);
	if (whole)
		transfer_put(whole);
	peer_put(peer);
}

void transfer_put(struct transfer *transfer)
{
	if (!--transfer->holds && !transfer->awaits)
		end(transfer);
}

void transfer_take_sources(struct transfer *transfer, const struct header *header)
{
	for (transfer->far_count = 0; transfer->far_count < header->source_count; transfer->far_count++)
		transfer->far[transfer->far_count] = piece_in(header->sources, transfer->far_count);
}

bool receipt_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer = transfer_awaiting(peer, header->send_id, AWAITS_RECEIPT);

	if (transfer) {
		transfer->awaits &= ~AWAITS_RECEIPT;
		transfer_put(transfer);
	}
	return true;
}
