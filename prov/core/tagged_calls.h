/* The forms of fi_tsend() and fi_trecv(), each turned into a struct srd_request. Used as msg_calls.h is. */
#ifndef PROV_CORE_TAGGED_CALLS_H
#define PROV_CORE_TAGGED_CALLS_H

#include <rdma/fi_tagged.h>

#include "core/request.h"

static HOT ssize_t tagged_receive_vector(struct fid_ep *ep, const struct iovec *iovs, void **descs, size_t count,
					 fi_addr_t from, uint64_t tag, uint64_t ignore, void *context)
{
	return SRD_RECEIVE(FI_TAGGED, SRD_RX_DEFAULTS(ep) & ~FI_MULTI_RECV, from, .context = context, .tag = tag,
			   .ignore = ignore, .local = { iovs, descs, count });
}

static HOT ssize_t tagged_receive(struct fid_ep *ep, void *start, size_t length, void *desc, fi_addr_t from,
				  uint64_t tag, uint64_t ignore, void *context)
{
	return tagged_receive_vector(ep, &(struct iovec){ start, length }, &desc, 1, from, tag, ignore, context);
}

static HOT ssize_t tagged_receive_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags)
{
	if (!message)
		return -FI_EINVAL;
	return SRD_RECEIVE(FI_TAGGED, SRD_RX_FLAGS_OF(ep, flags), message->addr, .context = message->context,
			   .tag = message->tag, .ignore = message->ignore,
			   .local = { message->msg_iov, message->desc, message->iov_count });
}

static HOT ssize_t tagged_send_vector(struct fid_ep *ep, const struct iovec *iovs, void **descs, size_t count,
				      fi_addr_t to, uint64_t tag, void *context)
{
	return SRD_SEND(FI_TAGGED, SRD_TX_DEFAULTS(ep), to, .context = context, .tag = tag,
			.local = { iovs, descs, count });
}

static HOT ssize_t tagged_send(struct fid_ep *ep, const void *start, size_t length, void *desc, fi_addr_t to,
			       uint64_t tag, void *context)
{
	return tagged_send_vector(ep, &(struct iovec){ (void *)start, length }, &desc, 1, to, tag, context);
}

static HOT ssize_t tagged_send_message(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags)
{
	if (!message)
		return -FI_EINVAL;
	return SRD_SEND(FI_TAGGED, SRD_TX_FLAGS_OF(ep, flags), message->addr, .context = message->context,
			.data = message->data, .tag = message->tag,
			.local = { message->msg_iov, message->desc, message->iov_count });
}

static HOT ssize_t tagged_send_with_data(struct fid_ep *ep, const void *start, size_t length, void *desc, uint64_t data,
					 fi_addr_t to, uint64_t tag, void *context)
{
	return SRD_SEND(FI_TAGGED, SRD_TX_DEFAULTS(ep) | FI_REMOTE_CQ_DATA, to, .context = context, .data = data,
			.tag = tag, .local = SRD_ONE_IOV(start, length, desc));
}

static HOT ssize_t tagged_inject(struct fid_ep *ep, const void *start, size_t length, fi_addr_t to, uint64_t tag)
{
	return SRD_SEND(FI_TAGGED, FI_INJECT, to, .tag = tag, .local = SRD_ONE_IOV(start, length, NULL));
}

static HOT ssize_t tagged_inject_with_data(struct fid_ep *ep, const void *start, size_t length, uint64_t data,
					   fi_addr_t to, uint64_t tag)
{
	return SRD_SEND(FI_TAGGED, FI_INJECT | FI_REMOTE_CQ_DATA, to, .data = data, .tag = tag,
			.local = SRD_ONE_IOV(start, length, NULL));
}

static struct fi_ops_tagged tagged_calls = {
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

#endif
