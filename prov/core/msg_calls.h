/*
 * The forms of fi_send() and fi_recv(), each turned into a struct srd_request. A path defines PATH as the address of
 * its struct srd_path_ops and includes this file, so that the compiler can inline the path into its own copy of these
 * calls.
 */
#ifndef PROV_CORE_MSG_CALLS_H
#define PROV_CORE_MSG_CALLS_H

#include "core/request.h"

static HOT ssize_t receive_vector(struct fid_ep *ep, const struct iovec *iovs, void **descs, size_t count,
				  fi_addr_t from, void *context)
{
	return SRD_RECEIVE(FI_MSG, SRD_RX_DEFAULTS(ep), from, .context = context, .local = { iovs, descs, count });
}

static HOT ssize_t receive_one(struct fid_ep *ep, void *start, size_t length, void *desc, fi_addr_t from, void *context)
{
	return receive_vector(ep, &(struct iovec){ start, length }, &desc, 1, from, context);
}

static HOT ssize_t receive_message(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags)
{
	if (!message)
		return -FI_EINVAL;
	return SRD_RECEIVE(FI_MSG, SRD_RX_FLAGS_OF(ep, flags), message->addr, .context = message->context,
			   .local = { message->msg_iov, message->desc, message->iov_count });
}

static HOT ssize_t send_vector(struct fid_ep *ep, const struct iovec *iovs, void **descs, size_t count, fi_addr_t to,
			       void *context)
{
	return SRD_SEND(FI_MSG, SRD_TX_DEFAULTS(ep), to, .context = context, .local = { iovs, descs, count });
}

static HOT ssize_t send_one(struct fid_ep *ep, const void *start, size_t length, void *desc, fi_addr_t to,
			    void *context)
{
	return send_vector(ep, &(struct iovec){ (void *)start, length }, &desc, 1, to, context);
}

static HOT ssize_t send_message(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags)
{
	if (!message)
		return -FI_EINVAL;
	return SRD_SEND(FI_MSG, SRD_TX_FLAGS_OF(ep, flags), message->addr, .context = message->context,
			.data = message->data, .local = { message->msg_iov, message->desc, message->iov_count });
}

static HOT ssize_t send_with_data(struct fid_ep *ep, const void *start, size_t length, void *desc, uint64_t data,
				  fi_addr_t to, void *context)
{
	return SRD_SEND(FI_MSG, SRD_TX_DEFAULTS(ep) | FI_REMOTE_CQ_DATA, to, .context = context, .data = data,
			.local = SRD_ONE_IOV(start, length, desc));
}

static HOT ssize_t inject(struct fid_ep *ep, const void *start, size_t length, fi_addr_t to)
{
	return SRD_SEND(FI_MSG, FI_INJECT, to, .local = SRD_ONE_IOV(start, length, NULL));
}

static HOT ssize_t inject_with_data(struct fid_ep *ep, const void *start, size_t length, uint64_t data, fi_addr_t to)
{
	return SRD_SEND(FI_MSG, FI_INJECT | FI_REMOTE_CQ_DATA, to, .data = data,
			.local = SRD_ONE_IOV(start, length, NULL));
}

static struct fi_ops_msg msg_calls = {
	.size = sizeof(msg_calls),
	.recv = receive_one,
	.recvv = receive_vector,
	.recvmsg = receive_message,
	.send = send_one,
	.sendv = send_vector,
	.sendmsg = send_message,
	.inject = inject,
	.senddata = send_with_data,
	.injectdata = inject_with_data,
};

#endif
