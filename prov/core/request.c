/* The checks that every data transfer call goes through. One that fails them changes nothing. */
#include "core/request.h"

#define KINDS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC)
#define COMPLETION_LEVELS (FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE)
#define ANY_FLAGS (REPORTED_FLAGS | FI_COMPLETION | FI_MORE | FI_REMOTE_CQ_DATA | COMPLETION_LEVELS)

static enum kind kind_of(uint64_t flags)
{
	return flags & FI_TAGGED ? KIND_TAGGED : flags & FI_MSG ? KIND_MSG : flags & FI_RMA ? KIND_RMA : KIND_ATOMIC;
}

static int measure(const struct endpoint *endpoint, const struct pieces *pieces, size_t limit, size_t *length)
{
	*length = 0;
	if (pieces->count > limit || (pieces->count && !pieces->each))
		return -FI_EINVAL;
	for (size_t i = 0; i < pieces->count; i++) {
		const struct iovec *piece = &pieces->each[i];
		const struct region *region = pieces_region(pieces, i);

		if (piece->iov_len && (!piece->iov_base || (region && region->domain != endpoint->domain)))
			return -FI_EINVAL;
		if (__builtin_add_overflow(*length, piece->iov_len, length))
			return -FI_EMSGSIZE;
	}
	return 0;
}

static int check_remote(const struct endpoint *endpoint, const struct request *request)
{
	size_t length = 0;

	if (request->remote_count > endpoint->domain->offer.remote_pieces ||
	    (request->remote_count && !request->remote))
		return -FI_EINVAL;
	for (size_t i = 0; i < request->remote_count; i++)
		if (__builtin_add_overflow(length, request->remote[i].len, &length))
			return -FI_EINVAL;
	return length == request->length ? 0 : -FI_EINVAL;
}

static APART int check_atomic(const struct endpoint *endpoint, struct request *request)
{
	const struct atomic_request *atomic = request->atomic;
	size_t compared, result;
	const int error = measure(endpoint, &atomic->compared, MAX_PIECES, &compared) ?:
				  measure(endpoint, &atomic->result, MAX_PIECES, &result);

	if (error)
		return error;
	if (atomic->op == FI_ATOMIC_READ)
		request->length = result;
	if (!request->length || request->flags & FI_REMOTE_CQ_DATA ||
	    (request->flags & FI_READ && result != request->length) ||
	    (atomic->op >= FI_CSWAP && compared != request->length))
		return -FI_EINVAL;
	return request->length + compared > endpoint->options.max_size[KIND_ATOMIC] ? -FI_EMSGSIZE : 0;
}

int request_check_transmit(const struct endpoint *endpoint, struct request *request)
{
	const struct offer *offer = &endpoint->domain->offer;
	const enum kind kind = kind_of(request->flags);
	const struct options *options = &endpoint->options;
	int error;

	if (kind == KIND_RMA && request->flags & FI_READ)
		request->flags &= ~FI_INJECT;
	if (request->flags & KINDS & ~offer->caps)
		return -FI_EOPNOTSUPP;
	if (request->flags & ~(ANY_FLAGS | FI_INJECT))
		return -FI_EBADFLAGS;
	error = measure(endpoint, &request->local, offer->tx_pieces, &request->length);
	if (!error && kind == KIND_ATOMIC)
		error = check_atomic(endpoint, request);
	if (!error && kind >= KIND_RMA)
		error = check_remote(endpoint, request);
	if (error)
		return error;
	if (request->length < offer->prefix)
		return -FI_EINVAL;
	if (request->length - offer->prefix >
	    (request->flags & FI_INJECT ? options->inject_size : options->max_size)[kind])
		return -FI_EMSGSIZE;
	return av_place(endpoint->av, request->peer) ? 0 : -FI_EINVAL;
}

int request_check_receive(const struct endpoint *endpoint, struct request *request)
{
	const struct offer *offer = &endpoint->domain->offer;
	const uint64_t own_flags =
		request->flags & FI_TAGGED ? FI_PEEK | FI_CLAIM | FI_DISCARD : offer->caps & FI_MULTI_RECV;

	if (request->flags & KINDS & ~offer->caps)
		return -FI_EOPNOTSUPP;
	if (request->flags & ~(ANY_FLAGS | own_flags))
		return -FI_EBADFLAGS;
	if (request->flags & FI_MULTI_RECV && request->local.count != 1)
		return -FI_EINVAL;
	if (!(endpoint->caps & FI_DIRECTED_RECV) || (request->flags & (FI_CLAIM | FI_PEEK)) == FI_CLAIM)
		request->peer = FI_ADDR_UNSPEC;
	if (request->peer != FI_ADDR_UNSPEC && !av_place(endpoint->av, request->peer))
		return -FI_EINVAL;
	if (request->flags & (FI_PEEK | FI_DISCARD))
		request->local.count = 0;
	return measure(endpoint, &request->local, offer->rx_pieces, &request->length);
}
