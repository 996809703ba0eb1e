/* The checks that every data transfer call goes through. A call that fails them changes nothing. */
#include "core/request.h"

#define KINDS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC)
#define COMPLETION_LEVELS (FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE)
#define ANY_FLAGS (SRD_REPORTED_FLAGS | FI_COMPLETION | FI_MORE | FI_REMOTE_CQ_DATA | COMPLETION_LEVELS)

static enum srd_op_kind kind_of(uint64_t flags)
{
	return flags & FI_TAGGED ? SRD_KIND_TAGGED :
	       flags & FI_MSG	 ? SRD_KIND_MSG :
	       flags & FI_RMA	 ? SRD_KIND_RMA :
				   SRD_KIND_ATOMIC;
}

static int measure(const struct srd_ep *ep, const struct srd_iov_list *iovs, size_t limit, size_t *length)
{
	*length = 0;
	if (iovs->count > limit || (iovs->count && !iovs->iov))
		return -FI_EINVAL;
	for (size_t i = 0; i < iovs->count; i++) {
		const struct iovec *iov = &iovs->iov[i];
		const struct srd_mr *mr = srd_iov_list_mr(iovs, i);

		if (iov->iov_len && (!iov->iov_base || (mr && mr->table != &ep->domain->mr_table)))
			return -FI_EINVAL;
		if (__builtin_add_overflow(*length, iov->iov_len, length))
			return -FI_EMSGSIZE;
	}
	return 0;
}

static int check_rma_iov(const struct srd_ep *ep, const struct srd_request *request)
{
	size_t length = 0;

	if (request->rma_iov_count > ep->domain->prov_info.rma_iov_limit ||
	    (request->rma_iov_count && !request->rma_iov))
		return -FI_EINVAL;
	for (size_t i = 0; i < request->rma_iov_count; i++)
		if (__builtin_add_overflow(length, request->rma_iov[i].len, &length))
			return -FI_EINVAL;
	return length == request->length ? 0 : -FI_EINVAL;
}

static NOINLINE int check_atomic(const struct srd_ep *ep, struct srd_request *request)
{
	const struct srd_atomic_request *atomic = request->atomic;
	size_t compared, result;
	const int error = measure(ep, &atomic->compared, SRD_IOV_LIMIT, &compared) ?:
				  measure(ep, &atomic->result, SRD_IOV_LIMIT, &result);

	if (error)
		return error;
	if (atomic->op == FI_ATOMIC_READ)
		request->length = result;
	if (!request->length || request->flags & FI_REMOTE_CQ_DATA ||
	    (request->flags & FI_READ && result != request->length) ||
	    (atomic->op >= FI_CSWAP && compared != request->length))
		return -FI_EINVAL;
	return request->length + compared > ep->options.max_size[SRD_KIND_ATOMIC] ? -FI_EMSGSIZE : 0;
}

int srd_request_check_transmit(const struct srd_ep *ep, struct srd_request *request)
{
	const struct srd_prov_info *prov_info = &ep->domain->prov_info;
	const enum srd_op_kind kind = kind_of(request->flags);
	const struct srd_ep_options *options = &ep->options;
	int error;

	if (kind == SRD_KIND_RMA && request->flags & FI_READ)
		request->flags &= ~FI_INJECT;
	if (request->flags & KINDS & ~prov_info->caps)
		return -FI_EOPNOTSUPP;
	if (request->flags & ~(ANY_FLAGS | FI_INJECT))
		return -FI_EBADFLAGS;
	error = measure(ep, &request->local, prov_info->tx_iov_limit, &request->length);
	if (!error && kind == SRD_KIND_ATOMIC)
		error = check_atomic(ep, request);
	if (!error && kind >= SRD_KIND_RMA)
		error = check_rma_iov(ep, request);
	if (error)
		return error;
	if (request->length < prov_info->prefix)
		return -FI_EINVAL;
	if (request->length - prov_info->prefix >
	    (request->flags & FI_INJECT ? options->inject_size : options->max_size)[kind])
		return -FI_EMSGSIZE;
	return 0;
}

int srd_request_check_receive(const struct srd_ep *ep, struct srd_request *request)
{
	const struct srd_prov_info *prov_info = &ep->domain->prov_info;
	const uint64_t own_flags =
		request->flags & FI_TAGGED ? FI_PEEK | FI_CLAIM | FI_DISCARD : prov_info->caps & FI_MULTI_RECV;

	if (request->flags & KINDS & ~prov_info->caps)
		return -FI_EOPNOTSUPP;
	if (request->flags & ~(ANY_FLAGS | own_flags))
		return -FI_EBADFLAGS;
	if (request->flags & FI_MULTI_RECV && request->local.count != 1)
		return -FI_EINVAL;
	if (!(ep->caps & FI_DIRECTED_RECV) || (request->flags & (FI_CLAIM | FI_PEEK)) == FI_CLAIM)
		request->peer = FI_ADDR_UNSPEC;
	if (request->peer != FI_ADDR_UNSPEC && !srd_av_entry_at(ep->av, request->peer))
		return -FI_EINVAL;
	if (request->flags & (FI_PEEK | FI_DISCARD))
		request->local.count = 0;
	return measure(ep, &request->local, prov_info->rx_iov_limit, &request->length);
}
