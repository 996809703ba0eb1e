/*
 * Posting operations, and taking their memory back. Every operation moves its own payload into blank memory, so an
 * atomic that is applied twice shows too. A fetching one gets blanks back, over a copy of the payload.
 */
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "driver.h"

struct operation operations[HUNT_MAX_STEPS];

void steps_keep_to_limits(void)
{
	const struct fi_tx_attr *tx = own.info->tx_attr;

	for (struct hunt_step *step = board->steps; step < board->steps + board->step_count; step++) {
		if (step->node != self)
			continue;
		step->pieces =
			MIN(step->pieces, step->action == HUNT_RECV ? own.info->rx_attr->iov_limit : tx->iov_limit);
		step->far_pieces = MIN(step->far_pieces, MAX(tx->rma_iov_limit, 1));
		step->inject &= step->size <= tx->inject_size;
	}
}

void targets_offer(void)
{
	for (uint32_t index = 0; index < board->step_count; index++) {
		const struct hunt_step *step = &board->steps[index];
		struct buffer *target = &operations[index].target;

		if (!is_rma(step) || step->peer != self)
			continue;
		*target = buffer_new(step->size, step->far_pieces, unit_of(step));
		if (step->action == HUNT_READ)
			buffer_fill(target, index);
		if (!buffer_register(target, FI_REMOTE_READ | FI_REMOTE_WRITE))
			give_up(HUNT_FAILED, FI_ENOMEM);
		board->targets[index] = (struct hunt_target){ (uintptr_t)target->start, fi_mr_key(target->mr) };
	}
}

/* A buffer, as the calls take it. */
struct vector {
	void *descriptors[HUNT_MAX_PIECES];
	struct fi_ioc elements[HUNT_MAX_PIECES];
};

static struct vector vector_of(const struct buffer *buffer)
{
	struct vector vector = { 0 };

	for (size_t i = 0; i < buffer->count; i++) {
		vector.descriptors[i] = buffer->mr ? fi_mr_desc(buffer->mr) : NULL;
		vector.elements[i] =
			(struct fi_ioc){ buffer->pieces[i].iov_base, buffer->pieces[i].iov_len / sizeof(uint64_t) };
	}
	return vector;
}

static ssize_t post_message(uint16_t index, fi_addr_t peer, uint64_t flags)
{
	const struct hunt_step *step = &board->steps[index];
	struct operation *operation = &operations[index];
	const struct buffer *local = &operation->local;
	struct vector vector = vector_of(local);
	const struct fi_msg plain = { local->pieces, vector.descriptors, local->count,
				      peer,	     operation,		 HUNT_DATA_BASE + index };
	const struct fi_msg_tagged tagged = { local->pieces, vector.descriptors, local->count, peer,
					      step->tag,     step->ignore,	 operation,    HUNT_DATA_BASE + index };

	if (step->action == HUNT_SEND)
		return step->tagged ? CALL(fi_tsendmsg, own.ep, &tagged, flags) :
				      CALL(fi_sendmsg, own.ep, &plain, flags);
	return step->tagged ? CALL(fi_trecvmsg, own.ep, &tagged, flags) : CALL(fi_recvmsg, own.ep, &plain, flags);
}

static ssize_t post_atomic(uint16_t index, const struct fi_msg_rma *rma, uint64_t flags)
{
	struct operation *operation = &operations[index];
	struct vector local = vector_of(&operation->local), result = vector_of(&operation->result),
		      compared = vector_of(&operation->compared);
	struct fi_rma_ioc far[HUNT_MAX_PIECES];
	struct fi_msg_atomic message = { local.elements,     local.descriptors, rma->iov_count, rma->addr, far,
					 rma->rma_iov_count, FI_UINT64,		FI_SUM,		operation, 0 };

	for (size_t i = 0; i < rma->rma_iov_count; i++)
		far[i] = (struct fi_rma_ioc){ rma->rma_iov[i].addr, rma->rma_iov[i].len / sizeof(uint64_t),
					      rma->rma_iov[i].key };
	if (board->steps[index].action == HUNT_ADD)
		return CALL(fi_atomicmsg, own.ep, &message, flags);
	if (board->steps[index].action == HUNT_FETCH)
		return CALL(fi_fetch_atomicmsg, own.ep, &message, result.elements, result.descriptors, 1, flags);
	message.op = FI_CSWAP;
	return CALL(fi_compare_atomicmsg, own.ep, &message, compared.elements, compared.descriptors, 1, result.elements,
		    result.descriptors, 1, flags);
}

static ssize_t post_rma(uint16_t index, fi_addr_t peer, uint64_t flags)
{
	const struct hunt_step *step = &board->steps[index];
	const struct buffer *local = &operations[index].local;
	const struct buffer target =
		buffer_at(board->targets[index].address, step->size, step->far_pieces, unit_of(step));
	struct vector vector = vector_of(local);
	struct fi_rma_iov far[HUNT_MAX_PIECES];
	const struct fi_msg_rma message = { local->pieces, vector.descriptors, local->count,	      peer, far,
					    target.count,  &operations[index], HUNT_DATA_BASE + index };

	for (size_t i = 0; i < target.count; i++)
		far[i] = (struct fi_rma_iov){ (uintptr_t)target.pieces[i].iov_base, target.pieces[i].iov_len,
					      board->targets[index].key };
	if (step->action == HUNT_WRITE)
		return CALL(fi_writemsg, own.ep, &message, flags);
	return step->action == HUNT_READ ? CALL(fi_readmsg, own.ep, &message, flags) :
					   post_atomic(index, &message, flags);
}

static void make_buffers(uint16_t index)
{
	const struct hunt_step *step = &board->steps[index];
	struct operation *operation = &operations[index];

	operation->local = buffer_new(step->size, step->pieces, unit_of(step));
	if (step->action != HUNT_RECV && step->action != HUNT_READ)
		buffer_fill(&operation->local, index);
	if (step->registered || board->direct)
		buffer_register(&operation->local, is_rma(step) ? FI_READ | FI_WRITE : FI_SEND | FI_RECV);
	if (board->direct && !operation->local.mr)
		give_up(HUNT_FAILED, FI_ENOMEM);
	if (step->action == HUNT_FETCH || step->action == HUNT_SWAP) {
		operation->result = buffer_new(step->size, 1, unit_of(step));
		operation->compared = buffer_new(step->size, 1, unit_of(step));
		buffer_fill(&operation->result, index);
	}
}

static void set_open(uint16_t index, bool open)
{
	const struct hunt_step *step = &board->steps[index];

	operations[index].open = open;
	if (step->peer != HUNT_NONE)
		board->nodes[self].open_with[step->peer] += open ? 1 : -1;
}

void operation_post(uint16_t index, bool more)
{
	const struct hunt_step *step = &board->steps[index];
	const fi_addr_t peer = step->peer == HUNT_NONE ? FI_ADDR_UNSPEC : own.contacts[step->peer].address;
	const uint64_t flags = FI_COMPLETION | (more ? FI_MORE : 0) | (step->delivery ? FI_DELIVERY_COMPLETE : 0) |
			       (step->data ? FI_REMOTE_CQ_DATA : 0) | (step->inject ? FI_INJECT : 0);
	ssize_t result;

	make_buffers(index);
	record((struct hunt_event){ .kind = HUNT_BEGAN, .step = index, .flags = flags });
	set_open(index, true);
	if (step->action == HUNT_SEND)
		board->nodes[step->peer].unreceived++;
	/* A receive queue may well stay full, and a retry would blur the order in which receives were posted. */
	while ((result = (is_rma(step) ? post_rma : post_message)(index, peer, flags)) == -FI_EAGAIN &&
	       step->action != HUNT_RECV && !is_stuck()) {
		board->retries++;
		progress();
	}
	if (result) {
		record((struct hunt_event){ .kind = HUNT_REFUSED, .step = index, .error = (int)-result });
		set_open(index, false);
		buffer_deregister(&operations[index].local);
	} else if (step->inject) {
		buffer_reuse(&operations[index].local);
	}
}

void operation_cancel(uint16_t index)
{
	/* The direct path's receives belong to the card. */
	if (operations[index].open && !board->direct)
		CALL(fi_cancel, &own.ep->fid, &operations[index]);
}

void operation_close_mr(uint16_t index)
{
	struct operation *operation = &operations[index];

	buffer_deregister(&operation->local);
	if (operation->target.mr) {
		buffer_deregister(&operation->target);
		buffer_reuse(&operation->target);
	}
}

void operation_end(uint16_t index, bool succeeded)
{
	const bool is_source = board->steps[index].action != HUNT_RECV && board->steps[index].action != HUNT_READ;
	struct operation *operation = &operations[index];

	set_open(index, false);
	buffer_deregister(&operation->local);
	if (is_source && operation->local.size && !operation->local.reused &&
	    buffer_look(&operation->local, self, SIZE_MAX).content != HUNT_INTACT)
		record((struct hunt_event){ .kind = HUNT_SOURCE_CHANGED, .step = index });
	/* A peer that has not heard of a failure may still read the source, and must not be given something else. */
	if (succeeded || !is_source)
		buffer_reuse(&operation->local);
	buffer_reuse(&operation->result);
}

void operations_drop(void)
{
	for (uint32_t index = 0; index < board->step_count; index++) {
		if (operations[index].open) {
			record((struct hunt_event){ .kind = HUNT_DROPPED, .step = index });
			operation_end(index, false);
		}
	}
}

void operations_audit(void)
{
	for (uint32_t index = 0; index < board->step_count; index++) {
		struct operation *operation = &operations[index];

		if (operation->target.mr)
			record((struct hunt_event){ .kind = HUNT_TARGET,
						    .step = index,
						    .sight = buffer_look(&operation->target, self, SIZE_MAX) });
		buffer_deregister(&operation->target);
		buffer_audit(&operation->local, index);
		buffer_audit(&operation->result, index);
		buffer_audit(&operation->compared, index);
		buffer_audit(&operation->target, index);
	}
}
