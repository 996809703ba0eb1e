/* An operation's life. It ends only in srd_rdm_op_put(), and so has exactly one completion. */
#include "rdm/protocols.h"

static bool run_step(struct srd_job *job)
{
	struct srd_rdm_op *op = container_of(job, struct srd_rdm_op, job);

	if (!op->prov_errno && !op->step(op) && !op->prov_errno)
		return false;
	op->step = NULL;
	srd_rdm_op_put(op);
	return true;
}

/* Sets up all but op->base. */
static void start(struct srd_rdm_op *op, struct srd_peer *peer)
{
	memset(op, 0, offsetof(struct srd_rdm_op, base));
	op->job.run = run_step;
	op->peer = srd_peer_hold(peer);
	op->refcount = 1;
	list_init(&op->job.link);
	list_append(&peer->op_list, &op->in_peer);
	srd_failure_watch_peers(peer->rdm);
}

struct srd_rdm_op *srd_rdm_op_alloc(struct srd_peer *peer, uint64_t flags)
{
	struct srd_rdm_op *op = srd_pool_alloc(&peer->rdm->op_pool);

	if (!op)
		return NULL;
	memset(&op->base, 0, SRD_OP_HEAD_SIZE);
	op->base.flags = flags;
	op->base.source = &peer->address;
	start(op, peer);
	peer->rdm->op_count++;
	return op;
}

COLD struct srd_rdm_op *srd_short_send_to_op(struct srd_peer *peer, struct srd_op *send, uint64_t msg_id)
{
	struct srd_rdm_op *op = container_of(send, struct srd_rdm_op, base);

	start(op, peer);
	op->msg_id = msg_id;
	op->has_msg_id = true;
	op->position = send->size;
	return op;
}

struct srd_op *srd_short_send_alloc(struct srd_rdm_ep *rdm)
{
	struct srd_rdm_op *op = srd_pool_alloc(&rdm->op_pool);

	rdm->op_count += op != NULL;
	return op ? &op->base : NULL;
}

void srd_short_send_free(struct srd_rdm_ep *rdm, struct srd_op *send)
{
	srd_pool_free(&rdm->op_pool, container_of(send, struct srd_rdm_op, base));
	rdm->op_count--;
}

struct srd_rdm_op *srd_rdm_op_for_request(struct srd_peer *peer, const struct srd_request *request)
{
	struct srd_rdm_op *op = srd_rdm_op_alloc(peer, request->flags);

	if (!op)
		return NULL;
	op->base.context = request->context;
	op->base.size = request->length;
	op->base.tag = request->tag;
	op->base.data = request->data;
	srd_buffer_from_iovs(&op->base.buffer, request->atomic ? &request->atomic->result : &request->local);
	for (; op->rma_iov_count < request->rma_iov_count; op->rma_iov_count++)
		op->rma_iov[op->rma_iov_count] = request->rma_iov[op->rma_iov_count];
	return op;
}

/* With FI_INJECT, the application may reuse its buffer as soon as the call returns. */
static void copy_inject_data(struct srd_rdm_op *op)
{
	struct srd_buffer *buffer = &op->base.buffer;
	const size_t length = buffer->length;

	op->inject_copy = malloc(length + 1);
	if (!op->inject_copy) {
		srd_rdm_op_fail(op, FI_SRD_ERR_NO_MEMORY);
		return;
	}
	if (srd_buffer_read(buffer, 0, op->inject_copy, length))
		srd_rdm_op_fail(op, FI_SRD_ERR_ACCELERATOR);
	srd_buffer_release(buffer);
	srd_buffer_add(buffer, op->inject_copy, length, NULL);
}

NOINLINE void srd_rdm_op_schedule(struct srd_rdm_op *op, bool (*step)(struct srd_rdm_op *op))
{
	const bool is_waiting = op->step;

	op->step = step;
	if (!is_waiting)
		srd_backlog_submit(op->peer, &srd_rdm_op_hold(op)->job, false);
	/* An inject needs a copy while any byte is unposted, which with long CTS outlasts the first packet. */
	if (unlikely(op->base.flags & FI_INJECT && srd_rdm_op_left(op)) && !op->inject_copy)
		copy_inject_data(op);
}

COLD void srd_rdm_op_fail(struct srd_rdm_op *op, int prov_errno)
{
	/* The application may be about to reuse the buffer, so the rkey that the peer has must stop working. */
	if (op->awaits & SRD_AWAITS_EOR)
		for (size_t i = 0; i < op->base.buffer.count; i++)
			srd_mr_cache_forget(op->base.buffer.iovs[i].mr);
	if (op->grant)
		srd_one_copy_revoke(op);
	op->prov_errno = op->prov_errno ?: prov_errno;
	op->awaits = 0;
	/* An unexpected message cannot end until a receive takes it, so tell its sender now. */
	if (op->unmatched) {
		srd_peer_error_report(op);
		op->has_remote_id = false;
	}
	if (!list_empty(&op->job.link)) {
		srd_backlog_withdraw(op->peer, &op->job);
		op->step = NULL;
		op->refcount--;
	}
}

void srd_rdm_op_abandon(struct srd_rdm_op *op, int prov_errno)
{
	const bool is_reading = op->final_ack == EOR;

	if (op->awaits || op->step || is_reading)
		srd_rdm_op_fail(op, prov_errno);
}

static NOINLINE void post_final_ack(struct srd_rdm_op *op)
{
	srd_control_post(
		op->peer, NULL,
		&(struct srd_header){
			.type = op->final_ack, .send_id = op->remote_id, .recv_id = op->id, .msg_id = op->msg_id });
}

/* To the peer, and to the EQ if a peer's write has failed here: its initiator may have had its completion already. */
static COLD void report_failure(struct srd_rdm_op *op)
{
	struct srd_ep *ep = &op->peer->rdm->ep;

	srd_peer_error_report(op);
	srd_ep_note_failure(ep, op->base.flags, op->prov_errno);
	if (op->base.flags & FI_REMOTE_WRITE &&
	    (op->prov_errno == FI_SRD_ERR_MR_CLOSED || op->prov_errno == FI_SRD_ERR_ACCELERATOR))
		srd_ep_report_error(ep, op->prov_errno);
}

static HOT NOINLINE void end(struct srd_rdm_op *op)
{
	struct srd_rdm_op *parent = op->parent;
	struct srd_peer *peer = op->peer;
	int prov_errno;

	if (unlikely(op->bounce))
		srd_in_order_finish_receive(op);
	prov_errno = op->prov_errno;
	list_remove(&op->in_peer);
	if (unlikely(op->grant))
		srd_one_copy_revoke(op);
	if (op->base.flags & FI_RECV) {
		if (srd_map_get(&peer->unfinished, op->msg_id) == op)
			srd_map_take(&peer->unfinished, op->msg_id);
		if (prov_errno && op->missing)
			srd_sequence_lose_message(peer);
	} else {
		peer->runt_bytes -= op->runt_size;
	}
	if (unlikely(prov_errno))
		report_failure(op);
	else if (op->final_ack)
		post_final_ack(op);
	if (op->id)
		srd_rdm_op_release_id(op);
	srd_op_complete(&peer->rdm->srx, &op->base, prov_errno ? srd_abort_errno_to_report(op) : 0, &peer->av_entry);

	if (unlikely(op->inject_copy))
		free(op->inject_copy);
	srd_pool_free(&peer->rdm->op_pool, op);
	peer->rdm->op_count--;
	if (parent && prov_errno)
		srd_rdm_op_fail(parent, prov_errno);
	if (parent)
		srd_rdm_op_put(parent);
	srd_peer_put(peer);
}

void srd_rdm_op_put(struct srd_rdm_op *op)
{
	if (!--op->refcount && (!op->awaits || op->prov_errno))
		end(op);
}

void srd_rdm_op_take_sources(struct srd_rdm_op *op, const struct srd_header *header)
{
	for (op->rma_iov_count = 0; op->rma_iov_count < header->source_count; op->rma_iov_count++)
		op->rma_iov[op->rma_iov_count] = srd_rma_iov_at(header->sources, op->rma_iov_count);
}

bool srd_receipt_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op = srd_rdm_op_awaiting(peer, header->send_id, SRD_AWAITS_RECEIPT);

	if (op) {
		op->awaits &= ~SRD_AWAITS_RECEIPT;
		srd_rdm_op_put(op);
	}
	return true;
}
