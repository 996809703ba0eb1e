/* From a data transfer call to its path. These are inline, so that a caller that knows the path calls it directly. */
#ifndef PROV_CORE_REQUEST_H
#define PROV_CORE_REQUEST_H

#include "core/endpoint.h"
#include "peer/imported.h"

/* They also complete the request: its length, and what the endpoint ignores of it. */
int request_check_transmit(const struct endpoint *endpoint, struct request *request);
int request_check_receive(const struct endpoint *endpoint, struct request *request);

static inline const struct path_ops *path_of(struct fid_ep *fid)
{
	return to_endpoint(&fid->fid)->path;
}

/* These copy the request once they have the lock, so the compiler still knows what is constant in it. */
static inline ssize_t request_transmit(const struct path_ops *path, struct fid_ep *fid, const struct request *given)
{
	struct endpoint *endpoint = to_endpoint(&fid->fid);
	void *own_descriptors[MAX_PIECES];
	int error;
	LOCK(endpoint->domain);
	void **descriptors = path != &bare_path && unlikely(endpoint->imported) ?
				     imported_sift_descriptors(endpoint->domain, given->local.descriptors,
							       given->local.count, own_descriptors) :
				     given->local.descriptors;
	struct request request = *given;

	if (unlikely(!endpoint->enabled))
		return -FI_EOPBADSTATE;
	request.local.descriptors = descriptors;
	error = request_check_transmit(endpoint, &request) ?:
			path->transmit(endpoint, &request, av_place(endpoint->av, request.peer));
	if (error || !(given->flags & FI_MORE))
		path->flush(endpoint);
	return error;
}

static inline ssize_t request_receive(const struct path_ops *path, struct fid_ep *fid, const struct request *given)
{
	struct endpoint *endpoint = to_endpoint(&fid->fid);
	LOCK(endpoint->domain);
	struct request request = *given;

	if (unlikely(!endpoint->enabled))
		return -FI_EOPBADSTATE;
	return request_check_receive(endpoint, &request) ?: path->receive(endpoint, &request);
}

/* The flags of a call that takes none, and of one that does. */
static inline uint64_t default_flags(const struct side *side)
{
	return side->default_flags | side->always;
}

#define TX_DEFAULTS(ep) (default_flags(&to_endpoint(&(ep)->fid)->tx) & TX_OP_FLAGS)
#define RX_DEFAULTS(ep) (default_flags(&to_endpoint(&(ep)->fid)->rx) & RX_OP_FLAGS)
#define TX_FLAGS_OF(ep, flags) (((flags) | to_endpoint(&(ep)->fid)->tx.always) & ~REPORTED_FLAGS)
#define RX_FLAGS_OF(ep, flags) (((flags) | to_endpoint(&(ep)->fid)->rx.always) & ~REPORTED_FLAGS)
#define SEND(kind, flags_, to, ...) \
	request_transmit(PATH, ep, &(struct request){ .flags = (kind) | FI_SEND | (flags_), .peer = (to), __VA_ARGS__ })
#define RECEIVE(kind, flags_, from, ...) \
	request_receive(PATH, ep, \
			&(struct request){ .flags = (kind) | FI_RECV | (flags_), .peer = (from), __VA_ARGS__ })
#define ONE_PIECE(start, length, descriptor) \
	{ \
		&(struct iovec){ (void *)(start), length }, &(void *){ descriptor }, 1 \
	}

#endif
