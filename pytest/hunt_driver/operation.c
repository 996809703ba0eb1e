/*
 * Posting operations, and releasing their buffers. Every operation moves its own payload into zeroed memory, so an
 * atomic that is applied twice leaves wrong data. A fetching atomic must overwrite its result buffer with zeros.
 */
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "driver.h"

struct hunt_op hunt_ops[HUNT_MAX_STEPS];

void hunt_steps_clamp_to_provider(void)
{
	const struct fi_tx_attr *tx = hunt_res.info->tx_attr;

	for (struct hunt_step *step = hunt_shared->steps; step < hunt_shared->steps + hunt_shared->step_count; step++) {
		if (step->node != hunt_self)
			continue;
		step->pieces = MIN(step->pieces, step->action == HUNT_ACTION_RECV ? hunt_res.info->rx_attr->iov_limit :
										    tx->iov_limit);
		step->far_pieces = MIN(step->far_pieces, MAX(tx->rma_iov_limit, 1));
		step->inject &= step->size <= tx->inject_size;
	}
}

void hunt_targets_register(void)
{
	for (uint32_t index = 0; index < hunt_shared->step_count; index++) {
		const struct hunt_step *step = &hunt_shared->steps[index];
		struct hunt_buffer *target = &hunt_ops[index].target;

		if (!is_rma(step) || step->peer != hunt_self)
			continue;
		*target = hunt_buffer_alloc(step->size, step->far_pieces, unit_of(step));
		if (step->action == HUNT_ACTION_READ)
			hunt_buffer_fill(target, index);
		if (!hunt_buffer_register(target, FI_REMOTE_READ | FI_REMOTE_WRITE))
			hunt_fail(HUNT_EVENT_CALL_FAILED, FI_ENOMEM);
		hunt_shared->targets[index] = (struct hunt_target){ (uintptr_t)target->start, fi_mr_key(target->mr) };
	}
}

/* What libfabric's calls need beside a buffer's iov: MR descriptors, and for atomics lengths in words. */
struct iov_args {
	void *desc[HUNT_MAX_IOV];
	struct fi_ioc ioc[HUNT_MAX_IOV];
};

static struct iov_args iov_args_of(const struct hunt_buffer *buffer)
{
	struct iov_args args = { 0 };

	for (size_t i = 0; i < buffer->iov_count; i++) {
		args.desc[i] = buffer->mr ? fi_mr_desc(buffer->mr) : NULL;
		args.ioc[i] = (struct fi_ioc){ buffer->iov[i].iov_base, buffer->iov[i].iov_len / sizeof(uint64_t) };
	}
	return args;
}

static ssize_t post_message(uint16_t index, fi_addr_t peer, uint64_t flags)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	struct hunt_op *op = &hunt_ops[index];
	const struct hunt_buffer *local = &op->local;
	struct iov_args args = iov_args_of(local);
	const struct fi_msg plain = {
		.msg_iov = local->iov,
		.desc = args.desc,
		.iov_count = local->iov_count,
		.addr = peer,
		.context = op,
		.data = HUNT_DATA_BASE + index,
	};
	const struct fi_msg_tagged tagged = {
		.msg_iov = local->iov,
		.desc = args.desc,
		.iov_count = local->iov_count,
		.addr = peer,
		.tag = step->tag,
		.ignore = step->ignore,
		.context = op,
		.data = HUNT_DATA_BASE + index,
	};

	if (step->action == HUNT_ACTION_SEND)
		return step->tagged ? CALL(fi_tsendmsg, hunt_res.ep, &tagged, flags) :
				      CALL(fi_sendmsg, hunt_res.ep, &plain, flags);
	return step->tagged ? CALL(fi_trecvmsg, hunt_res.ep, &tagged, flags) :
			      CALL(fi_recvmsg, hunt_res.ep, &plain, flags);
}

static ssize_t post_atomic(uint16_t index, const struct fi_msg_rma *rma, uint64_t flags)
{
	struct hunt_op *op = &hunt_ops[index];
	struct iov_args local = iov_args_of(&op->local), result = iov_args_of(&op->result),
			compare = iov_args_of(&op->compare);
	struct fi_rma_ioc rma_iov[HUNT_MAX_IOV];
	struct fi_msg_atomic message = {
		.msg_iov = local.ioc,
		.desc = local.desc,
		.iov_count = rma->iov_count,
		.addr = rma->addr,
		.rma_iov = rma_iov,
		.rma_iov_count = rma->rma_iov_count,
		.datatype = FI_UINT64,
		.op = FI_SUM,
		.context = op,
	};

	for (size_t i = 0; i < rma->rma_iov_count; i++)
		rma_iov[i] = (struct fi_rma_ioc){ rma->rma_iov[i].addr, rma->rma_iov[i].len / sizeof(uint64_t),
						  rma->rma_iov[i].key };
	if (hunt_shared->steps[index].action == HUNT_ACTION_ADD)
		return CALL(fi_atomicmsg, hunt_res.ep, &message, flags);
	if (hunt_shared->steps[index].action == HUNT_ACTION_FETCH)
		return CALL(fi_fetch_atomicmsg, hunt_res.ep, &message, result.ioc, result.desc, 1, flags);
	message.op = FI_CSWAP;
	return CALL(fi_compare_atomicmsg, hunt_res.ep, &message, compare.ioc, compare.desc, 1, result.ioc, result.desc,
		    1, flags);
}

static ssize_t post_rma(uint16_t index, fi_addr_t peer, uint64_t flags)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	const struct hunt_buffer *local = &hunt_ops[index].local;
	const struct hunt_buffer target =
		hunt_buffer_at(hunt_shared->targets[index].address, step->size, step->far_pieces, unit_of(step));
	struct iov_args args = iov_args_of(local);
	struct fi_rma_iov rma_iov[HUNT_MAX_IOV];
	const struct fi_msg_rma message = {
		.msg_iov = local->iov,
		.desc = args.desc,
		.iov_count = local->iov_count,
		.addr = peer,
		.rma_iov = rma_iov,
		.rma_iov_count = target.iov_count,
		.context = &hunt_ops[index],
		.data = HUNT_DATA_BASE + index,
	};

	for (size_t i = 0; i < target.iov_count; i++)
		rma_iov[i] = (struct fi_rma_iov){ (uintptr_t)target.iov[i].iov_base, target.iov[i].iov_len,
						  hunt_shared->targets[index].key };
	if (step->action == HUNT_ACTION_WRITE)
		return CALL(fi_writemsg, hunt_res.ep, &message, flags);
	return step->action == HUNT_ACTION_READ ? CALL(fi_readmsg, hunt_res.ep, &message, flags) :
						  post_atomic(index, &message, flags);
}

static void alloc_buffers(uint16_t index)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	struct hunt_op *op = &hunt_ops[index];

	op->local = hunt_buffer_alloc(step->size, step->pieces, unit_of(step));
	if (step->action != HUNT_ACTION_RECV && step->action != HUNT_ACTION_READ)
		hunt_buffer_fill(&op->local, index);
	if (step->registered || hunt_shared->direct)
		hunt_buffer_register(&op->local, is_rma(step) ? FI_READ | FI_WRITE : FI_SEND | FI_RECV);
	if (hunt_shared->direct && !op->local.mr)
		hunt_fail(HUNT_EVENT_CALL_FAILED, FI_ENOMEM);
	if (step->action == HUNT_ACTION_FETCH || step->action == HUNT_ACTION_SWAP) {
		op->result = hunt_buffer_alloc(step->size, 1, unit_of(step));
		op->compare = hunt_buffer_alloc(step->size, 1, unit_of(step));
		hunt_buffer_fill(&op->result, index);
	}
}

static void set_outstanding(uint16_t index, bool outstanding)
{
	const struct hunt_step *step = &hunt_shared->steps[index];

	hunt_ops[index].outstanding = outstanding;
	if (step->peer != HUNT_NONE)
		hunt_shared->nodes[hunt_self].outstanding_with[step->peer] += outstanding ? 1 : -1;
}

void hunt_op_post(uint16_t index, bool more)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	const fi_addr_t peer = step->peer == HUNT_NONE ? FI_ADDR_UNSPEC : hunt_res.av_entries[step->peer].address;
	const uint64_t flags = FI_COMPLETION | (more ? FI_MORE : 0) | (step->delivery ? FI_DELIVERY_COMPLETE : 0) |
			       (step->data ? FI_REMOTE_CQ_DATA : 0) | (step->inject ? FI_INJECT : 0);
	ssize_t result;

	alloc_buffers(index);
	hunt_record((struct hunt_event){ .kind = HUNT_EVENT_STARTED, .step = index, .flags = flags });
	set_outstanding(index, true);
	if (step->action == HUNT_ACTION_SEND)
		hunt_shared->nodes[step->peer].unreceived++;
	/* A receive is not retried: its queue may stay full, and the checker must know the order of posting. */
	while ((result = (is_rma(step) ? post_rma : post_message)(index, peer, flags)) == -FI_EAGAIN &&
	       step->action != HUNT_ACTION_RECV && !hunt_is_stuck()) {
		hunt_shared->retries++;
		hunt_progress();
	}
	if (result) {
		hunt_record((struct hunt_event){ .kind = HUNT_EVENT_REFUSED, .step = index, .error = (int)-result });
		set_outstanding(index, false);
		hunt_buffer_deregister(&hunt_ops[index].local);
	} else if (step->inject) {
		hunt_buffer_poison(&hunt_ops[index].local);
	}
}

void hunt_op_cancel(uint16_t index)
{
	/* The direct path posts receives to the card, which cannot cancel them. */
	if (hunt_ops[index].outstanding && !hunt_shared->direct)
		CALL(fi_cancel, &hunt_res.ep->fid, &hunt_ops[index]);
}

void hunt_op_close_mr(uint16_t index)
{
	struct hunt_op *op = &hunt_ops[index];

	hunt_buffer_deregister(&op->local);
	if (op->target.mr) {
		hunt_buffer_deregister(&op->target);
		hunt_buffer_poison(&op->target);
	}
}

void hunt_op_release(uint16_t index, bool succeeded)
{
	const bool is_source = hunt_shared->steps[index].action != HUNT_ACTION_RECV &&
			       hunt_shared->steps[index].action != HUNT_ACTION_READ;
	struct hunt_op *op = &hunt_ops[index];

	set_outstanding(index, false);
	hunt_buffer_deregister(&op->local);
	if (is_source && op->local.size && !op->local.poisoned &&
	    hunt_buffer_check_data(&op->local, hunt_self, SIZE_MAX).content != HUNT_CONTENT_INTACT)
		hunt_record((struct hunt_event){ .kind = HUNT_EVENT_SOURCE_CHANGED, .step = index });
	/* After a failure the peer's card may still read the source. srd's local transport must not deliver it then. */
	if (succeeded || !is_source || hunt_has_local_transport())
		hunt_buffer_poison(&op->local);
	hunt_buffer_poison(&op->result);
}

void hunt_ops_discard(void)
{
	for (uint32_t index = 0; index < hunt_shared->step_count; index++) {
		if (hunt_ops[index].outstanding) {
			hunt_record((struct hunt_event){ .kind = HUNT_EVENT_DISCARDED, .step = index });
			hunt_op_release(index, false);
		}
	}
}

void hunt_ops_check_memory(void)
{
	for (uint32_t index = 0; index < hunt_shared->step_count; index++) {
		struct hunt_op *op = &hunt_ops[index];

		if (op->target.mr)
			hunt_record((struct hunt_event){
				.kind = HUNT_EVENT_TARGET_DATA,
				.step = index,
				.check = hunt_buffer_check_data(&op->target, hunt_self, SIZE_MAX),
			});
		hunt_buffer_deregister(&op->target);
		hunt_buffer_check_guards(&op->local, index);
		hunt_buffer_check_guards(&op->result, index);
		hunt_buffer_check_guards(&op->compare, index);
		hunt_buffer_check_guards(&op->target, index);
	}
}
