/* The forms of fi_read() and fi_write(), each turned into a struct request. */
#include "core/request.h"

/* For the forms with one remote piece, which is as long as the local ones together. */
static ssize_t transfer(struct fid_ep *ep, uint64_t flags, struct pieces local, fi_addr_t peer, uint64_t address,
			uint64_t key, uint64_t data, void *context)
{
	struct fi_rma_iov remote = { address, 0, key };

	for (size_t i = 0; local.each && i < MIN(local.count, MAX_PIECES); i++)
		remote.len += local.each[i].iov_len;
	return request_transmit(path_of(ep), ep,
				&(struct request){ .flags = FI_RMA | flags,
						   .peer = peer,
						   .context = context,
						   .data = data,
						   .local = local,
						   .remote = &remote,
						   .remote_count = 1 });
}

static ssize_t transfer_message(struct fid_ep *ep, uint64_t flags, const struct fi_msg_rma *message)
{
	if (!message)
		return -FI_EINVAL;
	return request_transmit(path_of(ep), ep,
				&(struct request){ .flags = FI_RMA | flags,
						   .peer = message->addr,
						   .context = message->context,
						   .data = message->data,
						   .local = { message->msg_iov, message->desc, message->iov_count },
						   .remote = message->rma_iov,
						   .remote_count = message->rma_iov_count });
}

static ssize_t read_vector(struct fid_ep *ep, const struct iovec *pieces, void **descriptors, size_t count,
			   fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
	return transfer(ep, FI_READ | TX_DEFAULTS(ep), (struct pieces){ pieces, descriptors, count }, peer, address,
			key, 0, context);
}

static ssize_t read_one(struct fid_ep *ep, void *start, size_t length, void *descriptor, fi_addr_t peer,
			uint64_t address, uint64_t key, void *context)
{
	return read_vector(ep, &(struct iovec){ start, length }, &descriptor, 1, peer, address, key, context);
}

static ssize_t read_message(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags)
{
	return transfer_message(ep, FI_READ | TX_FLAGS_OF(ep, flags & ~FI_REMOTE_CQ_DATA), message);
}

static ssize_t write_vector(struct fid_ep *ep, const struct iovec *pieces, void **descriptors, size_t count,
			    fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
	return transfer(ep, FI_WRITE | TX_DEFAULTS(ep), (struct pieces){ pieces, descriptors, count }, peer, address,
			key, 0, context);
}

static ssize_t write_one(struct fid_ep *ep, const void *start, size_t length, void *descriptor, fi_addr_t peer,
			 uint64_t address, uint64_t key, void *context)
{
	return write_vector(ep, &(struct iovec){ (void *)start, length }, &descriptor, 1, peer, address, key, context);
}

static ssize_t write_message(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags)
{
	return transfer_message(ep, FI_WRITE | TX_FLAGS_OF(ep, flags), message);
}

static ssize_t write_with_data(struct fid_ep *ep, const void *start, size_t length, void *descriptor, uint64_t data,
			       fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
	return transfer(ep, FI_WRITE | TX_DEFAULTS(ep) | FI_REMOTE_CQ_DATA,
			(struct pieces)ONE_PIECE(start, length, descriptor), peer, address, key, data, context);
}

static ssize_t inject(struct fid_ep *ep, const void *start, size_t length, fi_addr_t peer, uint64_t address,
		      uint64_t key)
{
	return transfer(ep, FI_WRITE | FI_INJECT, (struct pieces)ONE_PIECE(start, length, NULL), peer, address, key, 0,
			NULL);
}

static ssize_t inject_with_data(struct fid_ep *ep, const void *start, size_t length, uint64_t data, fi_addr_t peer,
				uint64_t address, uint64_t key)
{
	return transfer(ep, FI_WRITE | FI_INJECT | FI_REMOTE_CQ_DATA, (struct pieces)ONE_PIECE(start, length, NULL),
			peer, address, key, data, NULL);
}

struct fi_ops_rma rma_calls = {
	.size = sizeof(rma_calls),
	.read = read_one,
	.readv = read_vector,
	.readmsg = read_message,
	.write = write_one,
	.writev = write_vector,
	.writemsg = write_message,
	.inject = inject,
	.writedata = write_with_data,
	.injectdata = inject_with_data,
};
