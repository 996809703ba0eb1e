/* From a data transfer call to its path. These are inline, so that a caller that knows the path calls it directly. */
#ifndef PROV_CORE_REQUEST_H
#define PROV_CORE_REQUEST_H

#include "core/path.h"

/* These also finish the request: they set its length, and clear the fields that the endpoint ignores. */
int srd_request_check_transmit(const struct srd_ep *ep, struct srd_request *request);
int srd_request_check_receive(const struct srd_ep *ep, struct srd_request *request);

static inline const struct srd_path_ops *srd_path_of(struct fid_ep *fid)
{
	return srd_to_ep(&fid->fid)->path;
}

/* These copy the request after taking the lock, so that the compiler still knows which of its fields are constant. */
static inline ssize_t srd_request_transmit(const struct srd_path_ops *path, struct fid_ep *fid,
					   const struct srd_request *given)
{
	struct srd_ep *ep = srd_to_ep(&fid->fid);
	void *own_descs[SRD_IOV_LIMIT];
	int error;
	SRD_LOCK(ep->domain);
	/* Where the path is a constant without an SRX, the second test lets the compiler drop the first. */
	void **descs = unlikely(ep->has_foreign_descs) && path->bind_srx ?
			       srd_mr_table_filter_descs(&ep->domain->mr_table, given->local.descs, given->local.count,
							 own_descs) :
			       given->local.descs;
	struct srd_request request = *given;

	if (unlikely(!ep->enabled))
		return -FI_EOPBADSTATE;
	if (unlikely(ep->is_idle))
		srd_wait_activate(ep);
	request.local.descs = descs;
	error = srd_request_check_transmit(ep, &request);
	if (likely(!error)) {
		const struct srd_av_entry *to = srd_av_entry_at(ep->av, request.peer);

		error = likely(to) ? path->transmit(ep, &request, to) : -FI_EINVAL;
	}
	if (error || !(given->flags & FI_MORE))
		path->flush(ep);
	return error;
}

static inline ssize_t srd_request_receive(const struct srd_path_ops *path, struct fid_ep *fid,
					  const struct srd_request *given)
{
	struct srd_ep *ep = srd_to_ep(&fid->fid);
	SRD_LOCK(ep->domain);
	struct srd_request request = *given;

	if (unlikely(!ep->enabled))
		return -FI_EOPBADSTATE;
	return srd_request_check_receive(ep, &request) ?: path->receive(ep, &request);
}

/* The _DEFAULTS macros give the flags for a call without a flags argument, and _FLAGS_OF for a call with one. */
static inline uint64_t srd_default_flags(const struct srd_ep_side *side)
{
	return side->default_flags | side->forced_flags;
}

#define SRD_TX_DEFAULTS(ep) (srd_default_flags(&srd_to_ep(&(ep)->fid)->tx) & SRD_TX_OP_FLAGS)
#define SRD_RX_DEFAULTS(ep) (srd_default_flags(&srd_to_ep(&(ep)->fid)->rx) & SRD_RX_OP_FLAGS)
/* FI_EFA_WR_HIGH_PPS, which came after the headers of libfabric 2.1. It is a hint, and is dropped. */
#define SRD_HIGH_PPS (1ULL << 60)
#define SRD_TX_FLAGS_OF(ep, flags) \
	(((flags) | srd_to_ep(&(ep)->fid)->tx.forced_flags) & ~(SRD_REPORTED_FLAGS | SRD_HIGH_PPS))
#define SRD_RX_FLAGS_OF(ep, flags) (((flags) | srd_to_ep(&(ep)->fid)->rx.forced_flags) & ~SRD_REPORTED_FLAGS)
#define SRD_SEND(kind, flags_, to, ...) \
	srd_request_transmit(PATH, ep, \
			     &(struct srd_request){ .flags = (kind) | FI_SEND | (flags_), .peer = (to), __VA_ARGS__ })
#define SRD_RECEIVE(kind, flags_, from, ...) \
	srd_request_receive( \
		PATH, ep, &(struct srd_request){ .flags = (kind) | FI_RECV | (flags_), .peer = (from), __VA_ARGS__ })
#define SRD_ONE_IOV(start, length, desc) \
	{ \
		&(struct iovec){ (void *)(start), length }, &(void *){ desc }, 1 \
	}

#endif
