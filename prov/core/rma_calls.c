/* The forms of fi_read() and fi_write(), each turned into a struct srd_request. */
#include "core/request.h"

/* For the forms with a single RMA iov, which is as long as the local iovs together. */
static ssize_t submit(struct fid_ep *ep, uint64_t flags, struct srd_iov_list local, fi_addr_t peer, uint64_t address,
		      uint64_t key, uint64_t data, void *context)
{
	struct fi_rma_iov rma_iov = { address, 0, key };

	for (size_t i = 0; local.iov && i < MIN(local.count, SRD_IOV_LIMIT); i++)
		rma_iov.len += local.iov[i].iov_len;
	return srd_request_transmit(srd_path_of(ep), ep,
				    &(struct srd_request){ .flags = FI_RMA | flags,
							   .peer = peer,
							   .context = context,
							   .data = data,
							   .local = local,
							   .rma_iov = &rma_iov,
							   .rma_iov_count = 1 });
}

static ssize_t submit_message(struct fid_ep *ep, uint64_t flags, const struct fi_msg_rma *message)
{
	if (!message)
		return -FI_EINVAL;
	return srd_request_transmit(
		srd_path_of(ep), ep,
		&(struct srd_request){ .flags = FI_RMA | flags,
				       .peer = message->addr,
				       .context = message->context,
				       .data = message->data,
				       .local = { message->msg_iov, message->desc, message->iov_count },
				       .rma_iov = message->rma_iov,
				       .rma_iov_count = message->rma_iov_count });
}

static ssize_t read_vector(struct fid_ep *ep, const struct iovec *iovs, void **descs, size_t count, fi_addr_t peer,
			   uint64_t address, uint64_t key, void *context)
{
	return submit(ep, FI_READ | SRD_TX_DEFAULTS(ep), (struct srd_iov_list){ iovs, descs, count }, peer, address,
		      key, 0, context);
}

static ssize_t read_one(struct fid_ep *ep, void *start, size_t length, void *desc, fi_addr_t peer, uint64_t address,
			uint64_t key, void *context)
{
	return read_vector(ep, &(struct iovec){ start, length }, &desc, 1, peer, address, key, context);
}

static ssize_t read_message(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags)
{
	return submit_message(ep, FI_READ | SRD_TX_FLAGS_OF(ep, flags & ~FI_REMOTE_CQ_DATA), message);
}

static ssize_t write_vector(struct fid_ep *ep, const struct iovec *iovs, void **descs, size_t count, fi_addr_t peer,
			    uint64_t address, uint64_t key, void *context)
{
	return submit(ep, FI_WRITE | SRD_TX_DEFAULTS(ep), (struct srd_iov_list){ iovs, descs, count }, peer, address,
		      key, 0, context);
}

static ssize_t write_one(struct fid_ep *ep, const void *start, size_t length, void *desc, fi_addr_t peer,
			 uint64_t address, uint64_t key, void *context)
{
	return write_vector(ep, &(struct iovec){ (void *)start, length }, &desc, 1, peer, address, key, context);
}

static ssize_t write_message(struct fid_ep *ep, const struct fi_msg_rma *message, uint64_t flags)
{
	return submit_message(ep, FI_WRITE | SRD_TX_FLAGS_OF(ep, flags), message);
}

static ssize_t write_with_data(struct fid_ep *ep, const void *start, size_t length, void *desc, uint64_t data,
			       fi_addr_t peer, uint64_t address, uint64_t key, void *context)
{
	return submit(ep, FI_WRITE | SRD_TX_DEFAULTS(ep) | FI_REMOTE_CQ_DATA,
		      (struct srd_iov_list)SRD_ONE_IOV(start, length, desc), peer, address, key, data, context);
}

static ssize_t inject(struct fid_ep *ep, const void *start, size_t length, fi_addr_t peer, uint64_t address,
		      uint64_t key)
{
	return submit(ep, FI_WRITE | FI_INJECT, (struct srd_iov_list)SRD_ONE_IOV(start, length, NULL), peer, address,
		      key, 0, NULL);
}

static ssize_t inject_with_data(struct fid_ep *ep, const void *start, size_t length, uint64_t data, fi_addr_t peer,
				uint64_t address, uint64_t key)
{
	return submit(ep, FI_WRITE | FI_INJECT | FI_REMOTE_CQ_DATA,
		      (struct srd_iov_list)SRD_ONE_IOV(start, length, NULL), peer, address, key, data, NULL);
}

struct fi_ops_rma srd_rma_calls = {
	.size = sizeof(srd_rma_calls),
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
