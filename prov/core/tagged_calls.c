/* The forms of fi_tsend() and fi_trecv(), each turned into a struct request. */
#include <rdma/fi_tagged.h>

#include "core/request.h"

#define PATH path_of(ep)

static HOT ssize_t tagged_receive_vector(struct fid_ep *ep, const struct iovec *pieces, void **descriptors,
					 size_t count, fi_addr_t from, uint64_t tag, uint64_t ignore, void *context)
{
	return RECEIVE(FI_TAGGED, RX_DEFAULTS(ep) & ~FI_MULTI_RECV, from, .context = context, .tag = tag,
		       .ignore = ignore, .local = { pieces, descriptors, count });
}

static HOT ssize_t tagged_receive(struct fid_ep *ep, void *start, size_t length, void *descriptor, fi_addr_t from,
				  uint64_t tag, uint64_t ignore, void *context)
{
	return tagged_receive_vector(ep, &(struct iovec){ start, length }, &descriptor, 1, from, tag, ignore, context);
}

static HOT ssize_t tagged_receive_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags)
{
	if (!message)
		return -FI_EINVAL;
	return RECEIVE(FI_TAGGED, RX_FLAGS_OF(ep, flags), message->addr, .context = message->context,
		       .tag = message->tag, .ignore = message->ignore,
		       .local = { message->msg_iov, message->desc, message->iov_count });
}

static HOT ssize_t tagged_send_vector(struct fid_ep *ep, const struct iovec *pieces, void **descriptors, size_t count,
				      fi_addr_t to, uint64_t tag, void *context)
{
	return SEND(FI_TAGGED, TX_DEFAULTS(ep), to, .context = context, .tag = tag,
		    .local = { pieces, descriptors, count });
}

static HOT ssize_t tagged_send(struct fid_ep *ep, const void *start, size_t length, void *descriptor, fi_addr_t to,
			       uint64_t tag, void *context)
{
	return tagged_send_vector(ep, &(struct iovec){ (void *)start, length }, &descriptor, 1, to, tag, context);
}

static HOT ssize_t tagged_send_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags)
{
	if (!message)
		return -FI_EINVAL;
	return SEND(FI_TAGGED, TX_FLAGS_OF(ep, flags), message->addr, .context = message->context,
		    .data = message->data, .tag = message->tag,
		    .local = { message->msg_iov, message->desc, message->iov_count });
}

static HOT ssize_t tagged_send_with_data(struct fid_ep *ep, const void *start, size_t length, void *descriptor,
					 uint64_t data, fi_addr_t to, uint64_t tag, void *context)
{
	return SEND(FI_TAGGED, TX_DEFAULTS(ep) | FI_REMOTE_CQ_DATA, to, .context = context, .data = data, .tag = tag,
		    .local = ONE_PIECE(start, length, descriptor));
}

static HOT ssize_t tagged_inject(struct fid_ep *ep, const void *start, size_t length, fi_addr_t to, uint64_t tag)
{
	return SEND(FI_TAGGED, FI_INJECT, to, .tag = tag, .local = ONE_PIECE(start, length, NULL));
}

static HOT ssize_t tagged_inject_with_data(struct fid_ep *ep, const void *start, size_t length, uint64_t data,
					   fi_addr_t to, uint64_t tag)
{
	return SEND(FI_TAGGED, FI_INJECT | FI_REMOTE_CQ_DATA, to, .data = data, .tag = tag,
		    .local = ONE_PIECE(start, length, NULL));
}

struct fi_ops_tagged tagged_calls = {
	.size = sizeof(tagged_calls),
	.recv = tagged_receive,
	.recvv = tagged_receive_vector,
	.recvmsg = tagged_receive_message,
	.send = tagged_send,
	.sendv = tagged_send_vector,
	.sendmsg = tagged_send_message,
	.inject = tagged_inject,
	.senddata = tagged_send_with_data,
	.injectdata = tagged_inject_with_data,
};
