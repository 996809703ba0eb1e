/* The forms of fi_atomic(), fi_fetch_atomic() and fi_compare_atomic(), each turned into a struct srd_request. */
#include "core/arithmetic.h"
#include "core/request.h"

/* Like struct srd_iov_list, but with lengths in elements. */
struct ioc_list {
	const struct fi_ioc *ioc;
	void **descs;
	size_t count;
};

#define ONE(start, count, desc) ((struct ioc_list){ &(struct fi_ioc){ (void *)(start), count }, &(void *){ desc }, 1 })
#define SOME(ioc, descs, count) ((struct ioc_list){ ioc, descs, count })
#define NONE SOME(NULL, NULL, 0)

/* For an atomic, FI_TAGGED is not just a kind that the call implies: it asks for a tagged buffer as the target. */
#define ATOMIC_FLAGS_OF(ep, flags) (SRD_TX_FLAGS_OF(ep, flags) | ((flags)&FI_TAGGED))

static size_t in_bytes(size_t count, size_t unit)
{
	return count > SIZE_MAX / SRD_IOV_LIMIT / unit ? SIZE_MAX / SRD_IOV_LIMIT : count * unit;
}

/* A count that is too high, or a NULL array, is passed on for srd_request_transmit() to refuse. */
static struct srd_iov_list to_iovs(struct ioc_list iocs, size_t unit, struct iovec room[SRD_IOV_LIMIT])
{
	for (size_t i = 0; iocs.ioc && i < MIN(iocs.count, SRD_IOV_LIMIT); i++)
		room[i] = (struct iovec){ iocs.ioc[i].addr, in_bytes(iocs.ioc[i].count, unit) };
	return (struct srd_iov_list){ iocs.ioc ? room : NULL, iocs.descs, iocs.count };
}

static ssize_t submit(struct fid_ep *ep, enum srd_atomic_form form, const struct fi_msg_atomic *message,
		      struct ioc_list compared, struct ioc_list result, uint64_t flags)
{
	struct iovec room[3][SRD_IOV_LIMIT];
	struct fi_rma_iov rma_iov[SRD_IOV_LIMIT];
	struct ioc_list operand;
	size_t unit;

	if (!message || !message->rma_iov)
		return -FI_EINVAL;
	unit = srd_arithmetic_size(message->datatype, message->op, form);
	if (!unit || flags & FI_TAGGED)
		return -FI_EOPNOTSUPP;
	operand = SOME(message->msg_iov, message->desc, message->iov_count);
	for (size_t i = 0; i < MIN(message->rma_iov_count, SRD_IOV_LIMIT); i++) {
		const struct fi_rma_ioc *ioc = &message->rma_iov[i];

		rma_iov[i] = (struct fi_rma_iov){ ioc->addr, in_bytes(ioc->count, unit), ioc->key };
	}
	return srd_request_transmit(
		srd_path_of(ep), ep,
		&(struct srd_request){
			.flags = FI_ATOMIC | (form == SRD_ATOMIC_PLAIN ? FI_WRITE : FI_READ) | flags,
			.peer = message->addr,
			.context = message->context,
			.local = to_iovs(message->op == FI_ATOMIC_READ ? NONE : operand, unit, room[0]),
			.rma_iov = rma_iov,
			.rma_iov_count = message->rma_iov_count,
			.atomic = &(struct srd_atomic_request){ message->datatype, message->op,
								to_iovs(compared, unit, room[1]),
								to_iovs(result, unit, room[2]) },
		});
}

/* The last arguments of every form that has a single RMA iov. */
#define TARGET_PARAMETERS fi_addr_t peer, uint64_t address, uint64_t key, enum fi_datatype datatype, enum fi_op op
#define TARGET peer, address, key, datatype, op

static ssize_t submit_simple(struct fid_ep *ep, enum srd_atomic_form form, struct ioc_list operand,
			     struct ioc_list compared, struct ioc_list result, TARGET_PARAMETERS, void *context,
			     uint64_t flags)
{
	const struct ioc_list *measured = op == FI_ATOMIC_READ ? &result : &operand;
	struct fi_rma_ioc rma_iov = { address, 0, key };
	const struct fi_msg_atomic message = {
		operand.ioc, operand.descs, operand.count, peer, &rma_iov, 1, datatype, op, context, 0
	};

	for (size_t i = 0; measured->ioc && i < MIN(measured->count, SRD_IOV_LIMIT); i++)
		rma_iov.count += measured->ioc[i].count;
	return submit(ep, form, &message, compared, result, flags);
}

static ssize_t plain(struct fid_ep *ep, const void *operand, size_t count, void *desc, TARGET_PARAMETERS, void *context)
{
	return submit_simple(ep, SRD_ATOMIC_PLAIN, ONE(operand, count, desc), NONE, NONE, TARGET, context,
			     SRD_TX_DEFAULTS(ep));
}

static ssize_t plain_vector(struct fid_ep *ep, const struct fi_ioc *operand, void **descs, size_t count,
			    TARGET_PARAMETERS, void *context)
{
	return submit_simple(ep, SRD_ATOMIC_PLAIN, SOME(operand, descs, count), NONE, NONE, TARGET, context,
			     SRD_TX_DEFAULTS(ep));
}

static ssize_t plain_message(struct fid_ep *ep, const struct fi_msg_atomic *message, uint64_t flags)
{
	return submit(ep, SRD_ATOMIC_PLAIN, message, NONE, NONE, ATOMIC_FLAGS_OF(ep, flags));
}

static ssize_t inject(struct fid_ep *ep, const void *operand, size_t count, TARGET_PARAMETERS)
{
	return submit_simple(ep, SRD_ATOMIC_PLAIN, ONE(operand, count, NULL), NONE, NONE, TARGET, NULL, FI_INJECT);
}

static ssize_t fetch(struct fid_ep *ep, const void *operand, size_t count, void *desc, void *result, void *result_desc,
		     TARGET_PARAMETERS, void *context)
{
	return submit_simple(ep, SRD_ATOMIC_FETCH, ONE(operand, count, desc), NONE, ONE(result, count, result_desc),
			     TARGET, context, SRD_TX_DEFAULTS(ep));
}

static ssize_t fetch_vector(struct fid_ep *ep, const struct fi_ioc *operand, void **descs, size_t count,
			    struct fi_ioc *result, void **result_descs, size_t result_count, TARGET_PARAMETERS,
			    void *context)
{
	return submit_simple(ep, SRD_ATOMIC_FETCH, SOME(operand, descs, count), NONE,
			     SOME(result, result_descs, result_count), TARGET, context, SRD_TX_DEFAULTS(ep));
}

static ssize_t fetch_message(struct fid_ep *ep, const struct fi_msg_atomic *message, struct fi_ioc *result,
			     void **result_descs, size_t result_count, uint64_t flags)
{
	return submit(ep, SRD_ATOMIC_FETCH, message, NONE, SOME(result, result_descs, result_count),
		      ATOMIC_FLAGS_OF(ep, flags));
}

static ssize_t compare(struct fid_ep *ep, const void *operand, size_t count, void *desc, const void *compared,
		       void *compared_desc, void *result, void *result_desc, TARGET_PARAMETERS, void *context)
{
	return submit_simple(ep, SRD_ATOMIC_COMPARE, ONE(operand, count, desc), ONE(compared, count, compared_desc),
			     ONE(result, count, result_desc), TARGET, context, SRD_TX_DEFAULTS(ep));
}

static ssize_t compare_vector(struct fid_ep *ep, const struct fi_ioc *operand, void **descs, size_t count,
			      const struct fi_ioc *compared, void **compared_descs, size_t compared_count,
			      struct fi_ioc *result, void **result_descs, size_t result_count, TARGET_PARAMETERS,
			      void *context)
{
	return submit_simple(ep, SRD_ATOMIC_COMPARE, SOME(operand, descs, count),
			     SOME(compared, compared_descs, compared_count), SOME(result, result_descs, result_count),
			     TARGET, context, SRD_TX_DEFAULTS(ep));
}

static ssize_t compare_message(struct fid_ep *ep, const struct fi_msg_atomic *message, const struct fi_ioc *compared,
			       void **compared_descs, size_t compared_count, struct fi_ioc *result, void **result_descs,
			       size_t result_count, uint64_t flags)
{
	return submit(ep, SRD_ATOMIC_COMPARE, message, SOME(compared, compared_descs, compared_count),
		      SOME(result, result_descs, result_count), ATOMIC_FLAGS_OF(ep, flags));
}

static int limits(size_t max_bytes, enum fi_datatype datatype, enum fi_op op, enum srd_atomic_form form,
		  struct fi_atomic_attr *attr)
{
	const size_t unit = srd_arithmetic_size(datatype, op, form);

	if (!unit || !max_bytes)
		return -FI_EOPNOTSUPP;
	if (attr)
		*attr = (struct fi_atomic_attr){ max_bytes / unit / (form == SRD_ATOMIC_COMPARE ? 2 : 1), unit };
	return 0;
}

int srd_atomic_query(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op, struct fi_atomic_attr *attr,
		     uint64_t flags)
{
	const size_t max_bytes = srd_to_domain(domain)->prov_info.max_atomic;

	if (flags & FI_TAGGED)
		return -FI_EOPNOTSUPP;
	if (flags && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC)
		return -FI_EBADFLAGS;
	return limits(max_bytes, datatype, op,
		      !flags		       ? SRD_ATOMIC_PLAIN :
		      flags == FI_FETCH_ATOMIC ? SRD_ATOMIC_FETCH :
						 SRD_ATOMIC_COMPARE,
		      attr);
}

#define VALIDITY(name, form) \
	static int name(struct fid_ep *ep, enum fi_datatype datatype, enum fi_op op, size_t *count) \
	{ \
		struct fi_atomic_attr found; \
		const int error = \
			limits(srd_to_ep(&ep->fid)->options.max_size[SRD_KIND_ATOMIC], datatype, op, form, &found); \
\
		if (!error && count) \
			*count = found.count; \
		return error; \
	}

VALIDITY(plain_is_valid, SRD_ATOMIC_PLAIN)
VALIDITY(fetch_is_valid, SRD_ATOMIC_FETCH)
VALIDITY(compare_is_valid, SRD_ATOMIC_COMPARE)

struct fi_ops_atomic srd_atomic_calls = {
	.size = sizeof(srd_atomic_calls),
	.write = plain,
	.writev = plain_vector,
	.writemsg = plain_message,
	.inject = inject,
	.readwrite = fetch,
	.readwritev = fetch_vector,
	.readwritemsg = fetch_message,
	.compwrite = compare,
	.compwritev = compare_vector,
	.compwritemsg = compare_message,
	.writevalid = plain_is_valid,
	.readwritevalid = fetch_is_valid,
	.compwritevalid = compare_is_valid,
};
