/* The libfabric calls that post operations. */
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include "driver.h"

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
		.iov_count = flags & (FI_PEEK | FI_DISCARD) ? 0 : local->iov_count,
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
	const struct hunt_buffer target = hunt_target_of(index);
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
						  hunt_shared->targets[step->target_of].key };
	if (step->action == HUNT_ACTION_WRITE)
		return CALL(fi_writemsg, hunt_res.ep, &message, flags);
	return step->action == HUNT_ACTION_READ ? CALL(fi_readmsg, hunt_res.ep, &message, flags) :
						  post_atomic(index, &message, flags);
}

static ssize_t inject(uint16_t index, fi_addr_t peer)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	const void *bytes = hunt_ops[index].local.iov[0].iov_base;
	const uint64_t data = HUNT_DATA_BASE + index, size = step->size;
	struct fid_ep *ep = hunt_res.ep;
	uint64_t address, key;

	if (step->action == HUNT_ACTION_SEND && step->tagged)
		return step->data ? CALL(fi_tinjectdata, ep, bytes, size, data, peer, step->tag) :
				    CALL(fi_tinject, ep, bytes, size, peer, step->tag);
	if (step->action == HUNT_ACTION_SEND)
		return step->data ? CALL(fi_injectdata, ep, bytes, size, data, peer) :
				    CALL(fi_inject, ep, bytes, size, peer);
	address = (uintptr_t)hunt_target_of(index).iov[0].iov_base;
	key = hunt_shared->targets[step->target_of].key;
	if (step->action == HUNT_ACTION_ADD)
		return CALL(fi_inject_atomic, ep, bytes, size / sizeof(uint64_t), peer, address, key, FI_UINT64,
			    FI_SUM);
	return step->data ? CALL(fi_inject_writedata, ep, bytes, size, data, peer, address, key) :
			    CALL(fi_inject_write, ep, bytes, size, peer, address, key);
}

ssize_t hunt_post(uint16_t index, uint64_t flags)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	const fi_addr_t peer = step->peer == HUNT_NONE ? FI_ADDR_UNSPEC : hunt_res.av_entries[step->peer].address;

	if (!(flags & FI_COMPLETION))
		return inject(index, peer);
	return (is_rma(step) ? post_rma : post_message)(index, peer, flags);
}
