/* The forms of fi_send(), fi_recv(), fi_tsend() and fi_trecv(), each turned into a struct request. */
#include <rdma/fi_tagged.h>

#include "core/endpoint.h"

#define SEND(kind, flags_, to, ...) \
	request_transmit(ep, &(struct request){ .flags = (kind) | FI_SEND | (flags_), .peer = (to), __VA_ARGS__ })
#define RECEIVE(kind, flags_, from, ...) \
	request_receive(ep, &(struct request){ .flags = (kind) | FI_RECV | (flags_), .peer = (from), __VA_ARGS__ })

static ssize_t receive_vector(struct fid_ep *ep, const struct iovec *pieces, void **descriptors, size_t count,
			      fi_addr_t from, void *context)
{
	return RECEIVE(FI_MSG, RX_DEFAULTS(ep), from, .context = context, .local = { pieces, descriptors, count });
}

static ssize_t receive(struct fid_ep *ep, void *start, size_t length, void *descriptor, fi_addr_t from, void *context)
{
	return receive_vector(ep, &(struct iovec){ start, length }, &descriptor, 1, from, context);
}

static ssize_t receive_message(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags)
{
	if (!message)
		return -FI_EINVAL;
	return RECEIVE(FI_MSG, RX_FLAGS_OF(ep, flags), message->addr, .context = message->context,
		       .local = { message->msg_iov, message->desc, message->iov_count });
}

static ssize_t send_vector(struct fid_ep *ep, const struct iovec *pieces, void **descriptors, size_t count,
			   fi_addr_t to, void *context)
{
	return SEND(FI_MSG, TX_DEFAULTS(ep), to, .context = context, .local = { pieces, descriptors, count });
}

static ssize_t send_one(struct fid_ep *ep, const void *start, size_t length, void *descriptor, fi_addr_t to,
			void *context)
{
	return send_vector(ep, &(struct iovec){ (void *)start, length }, &descriptor, 1, to, context);
}

static ssize_t send_message(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags)
{
	if (!message)
		return -FI_EINVAL;
	return SEND(FI_MSG, TX_FLAGS_OF(ep, flags), message->addr, .context = message->context, .data = message->data,
		    .local = { message->msg_iov, message->desc, message->iov_count });
}

static ssize_t send_with_data(struct fid_ep *ep, const void *start, size_t length, void *descriptor, uint64_t data,
			      fi_addr_t to, void *context)
{
	return SEND(FI_MSG, TX_DEFAULTS(ep) | FI_REMOTE_CQ_DATA, to, .context = context, .data = data,
		    .local = ONE_PIECE(start, length, descriptor));
}

static ssize_t inject(struct fid_ep *ep, const void *start, size_t length, fi_addr_t to)
{
	return SEND(FI_MSG, FI_INJECT, to, .local = ONE_PIECE(start, length, NULL));
}

static ssize_t inject_with_data(struct fid_ep *ep, const void *start, size_t length, uint64_t data, fi_addr_t to)
{
	return SEND(FI_MSG, FI_INJECT | FI_REMOTE_CQ_DATA, to, .data = data, .local = ONE_PIECE(start, length, NULL));
}

struct fi_ops_msg message_calls = {
	.size = sizeof(message_calls),
	.recv = receive,
	.recvv = receive_vector,
	.recvmsg = receive_message,
	.send = send_one,
	.sendv = send_vector,
	.sendmsg = send_message,
	.inject = inject,
	.senddata = send_with_data,
	.injectdata = inject_with_data,
};

static ssize_t tagged_receive_vector(struct fid_ep *ep, const struct iovec *pieces, void **descriptors, size_t count,
				     fi_addr_t from, uint64_t tag, uint64_t ignore, void *context)
{
	return RECEIVE(FI_TAGGED, RX_DEFAULTS(ep) & ~FI_MULTI_RECV, from, .context = context, .tag = tag,
		       .ignore = ignore, .local = { pieces, descriptors, count });
}

static ssize_t tagged_receive(struct fid_ep *ep, void *start, size_t length, void *descriptor, fi_addr_t from,
			      uint64_t tag, uint64_t ignore, void *context)
{
	return tagged_receive_vector(ep, &(struct iovec){ start, length }, &descriptor, 1, from, tag, ignore, context);
}

static ssize_t tagged_receive_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags)
{
	if (!message)
		return -FI_EINVAL;
	return RECEIVE(FI_TAGGED, RX_FLAGS_OF(ep, flags), message->addr, .context = message->context,
		       .tag = message->tag, .ignore = message->ignore,
		       .local = { message->msg_iov, message->desc, message->iov_count });
}

static ssize_t tagged_send_vector(struct fid_ep *ep, const struct iovec *pieces, void **descriptors, size_t count,
				  fi_addr_t to, uint64_t tag, void *context)
{
	return SEND(FI_TAGGED, TX_DEFAULTS(ep), to, .context = context, .tag = tag,
		    .local = { pieces, descriptors, count });
}

static ssize_t tagged_send(struct fid_ep *ep, const void *start, size_t length, void *descriptor, fi_addr_t to,
			   uint64_t tag, void *context)
{
	return tagged_send_vector(ep, &(struct iovec){ (void *)start, length }, &descriptor, 1, to, tag, context);
}

static ssize_t tagged_send_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags)
{
	if (!message)
		return -FI_EINVAL;
	return SEND(FI_TAGGED, TX_FLAGS_OF(ep, flags), message->addr, .context = message->context,
		    .data = message->data, .tag = message->tag,
		    .local = { message->msg_iov, message->desc, message->iov_count });
}

static ssize_t tagged_send_with_data(struct fid_ep *ep, const void *start, size_t length, void *descriptor,
				     uint64_t data, fi_addr_t to, uint64_t tag, void *context)
{
	return SEND(FI_TAGGED, TX_DEFAULTS(ep) | FI_REMOTE_CQ_DATA, to, .context = context, .data = data, .tag = tag,
		    .local = ONE_PIECE(start, length, descriptor));
}

static ssize_t tagged_inject(struct fid_ep *ep, const void *start, size_t length, fi_addr_t to, uint64_t tag)
{
	return SEND(FI_TAGGED, FI_INJECT, to, .tag = tag, .local = ONE_PIECE(start, length, NULL));
}

static ssize_t tagged_inject_with_data(struct fid_ep *ep, const void *start, size_t length, uint64_t data, fi_addr_t to,
				       uint64_t tag)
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
