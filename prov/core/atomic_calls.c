/* The forms of fi_atomic(), fi_fetch_atomic() and fi_compare_atomic(), each turned into a struct request. */
#include "core/arithmetic.h"
#include "core/request.h"

/* As struct pieces, but counted in elements. */
struct elements {
	const struct fi_ioc *each;
	void **descriptors;
	size_t count;
};

#define ONE(start, count, descriptor) \
	((struct elements){ &(struct fi_ioc){ (void *)(start), count }, &(void *){ descriptor }, 1 })
#define SOME(each, descriptors, count) ((struct elements){ each, descriptors, count })
#define NONE SOME(NULL, NULL, 0)

/* For an atomic, FI_TAGGED is not just a kind that the call implies: it asks for a tagged buffer as the target. */
#define ATOMIC_FLAGS_OF(ep, flags) (TX_FLAGS_OF(ep, flags) | ((flags)&FI_TAGGED))

static size_t in_bytes(size_t count, size_t unit)
{
	return count > SIZE_MAX / MAX_PIECES / unit ? SIZE_MAX / MAX_PIECES : count * unit;
}

/* Too many pieces, or none where some are promised, are passed on for request_transmit() to refuse. */
static struct pieces to_pieces(struct elements elements, size_t unit, struct iovec room[MAX_PIECES])
{
	for (size_t i = 0; elements.each && i < MIN(elements.count, MAX_PIECES); i++)
		room[i] = (struct iovec){ elements.each[i].addr, in_bytes(elements.each[i].count, unit) };
	return (struct pieces){ elements.each ? room : NULL, elements.descriptors, elements.count };
}

static ssize_t submit(struct fid_ep *ep, enum atomic_form form, const struct fi_msg_atomic *message,
		      struct elements compared, struct elements result, uint64_t flags)
{
	struct iovec room[3][MAX_PIECES];
	struct fi_rma_iov remote[MAX_PIECES];
	struct elements operand;
	size_t unit;

	if (!message || !message->rma_iov)
		return -FI_EINVAL;
	unit = arithmetic_size(message->datatype, message->op, form);
	if (!unit || flags & FI_TAGGED)
		return -FI_EOPNOTSUPP;
	operand = SOME(message->msg_iov, message->desc, message->iov_count);
	for (size_t i = 0; i < MIN(message->rma_iov_count, MAX_PIECES); i++) {
		const struct fi_rma_ioc *piece = &message->rma_iov[i];

		remote[i] = (struct fi_rma_iov){ piece->addr, in_bytes(piece->count, unit), piece->key };
	}
	return request_transmit(
		path_of(ep), ep,
		&(struct request){
			.flags = FI_ATOMIC | (form == ATOMIC_PLAIN ? FI_WRITE : FI_READ) | flags,
			.peer = message->addr,
			.context = message->context,
			.local = to_pieces(message->op == FI_ATOMIC_READ ? NONE : operand, unit, room[0]),
			.remote = remote,
			.remote_count = message->rma_iov_count,
			.atomic = &(struct atomic_request){ message->datatype, message->op,
							    to_pieces(compared, unit, room[1]),
							    to_pieces(result, unit, room[2]) },
		});
}

/* The arguments that all forms with one remote piece end in. */
#define TARGET_PARAMETERS fi_addr_t peer, uint64_t address, uint64_t key, enum fi_datatype datatype, enum fi_op op
#define TARGET peer, address, key, datatype, op

static ssize_t submit_simple(struct fid_ep *ep, enum atomic_form form, struct elements operand,
			     struct elements compared, struct elements result, TARGET_PARAMETERS, void *context,
			     uint64_t flags)
{
	const struct elements *measured = op == FI_ATOMIC_READ ? &result : &operand;
	struct fi_rma_ioc remote = { address, 0, key };
	const struct fi_msg_atomic message = {
		operand.each, operand.descriptors, operand.count, peer, &remote, 1, datatype, op, context, 0
	};

	for (size_t i = 0; measured->each && i < MIN(measured->count, MAX_PIECES); i++)
		remote.count += measured->each[i].count;
	return submit(ep, form, &message, compared, result, flags);
}

static ssize_t plain(struct fid_ep *ep, const void *operand, size_t count, void *descriptor, TARGET_PARAMETERS,
		     void *context)
{
	return submit_simple(ep, ATOMIC_PLAIN, ONE(operand, count, descriptor), NONE, NONE, TARGET, context,
			     TX_DEFAULTS(ep));
}

static ssize_t plain_vector(struct fid_ep *ep, const struct fi_ioc *operand, void **descriptors, size_t count,
			    TARGET_PARAMETERS, void *context)
{
	return submit_simple(ep, ATOMIC_PLAIN, SOME(operand, descriptors, count), NONE, NONE, TARGET, context,
			     TX_DEFAULTS(ep));
}

static ssize_t plain_message(struct fid_ep *ep, const struct fi_msg_atomic *message, uint64_t flags)
{
	return submit(ep, ATOMIC_PLAIN, message, NONE, NONE, ATOMIC_FLAGS_OF(ep, flags));
}

static ssize_t inject(struct fid_ep *ep, const void *operand, size_t count, TARGET_PARAMETERS)
{
	return submit_simple(ep, ATOMIC_PLAIN, ONE(operand, count, NULL), NONE, NONE, TARGET, NULL, FI_INJECT);
}

static ssize_t fetch(struct fid_ep *ep, const void *operand, size_t count, void *descriptor, void *result,
		     void *result_descriptor, TARGET_PARAMETERS, void *context)
{
	return submit_simple(ep, ATOMIC_FETCH, ONE(operand, count, descriptor), NONE,
			     ONE(result, count, result_descriptor), TARGET, context, TX_DEFAULTS(ep));
}

static ssize_t fetch_vector(struct fid_ep *ep, const struct fi_ioc *operand, void **descriptors, size_t count,
			    struct fi_ioc *result, void **result_descriptors, size_t result_count, TARGET_PARAMETERS,
			    void *context)
{
	return submit_simple(ep, ATOMIC_FETCH, SOME(operand, descriptors, count), NONE,
			     SOME(result, result_descriptors, result_count), TARGET, context, TX_DEFAULTS(ep));
}

static ssize_t fetch_message(struct fid_ep *ep, const struct fi_msg_atomic *message, struct fi_ioc *result,
			     void **result_descriptors, size_t result_count, uint64_t flags)
{
	return submit(ep, ATOMIC_FETCH, message, NONE, SOME(result, result_descriptors, result_count),
		      ATOMIC_FLAGS_OF(ep, flags));
}

static ssize_t compare(struct fid_ep *ep, const void *operand, size_t count, void *descriptor, const void *compared,
		       void *compared_descriptor, void *result, void *result_descriptor, TARGET_PARAMETERS,
		       void *context)
{
	return submit_simple(ep, ATOMIC_COMPARE, ONE(operand, count, descriptor),
			     ONE(compared, count, compared_descriptor), ONE(result, count, result_descriptor), TARGET,
			     context, TX_DEFAULTS(ep));
}

static ssize_t compare_vector(struct fid_ep *ep, const struct fi_ioc *operand, void **descriptors, size_t count,
			      const struct fi_ioc *compared, void **compared_descriptors, size_t compared_count,
			      struct fi_ioc *result, void **result_descriptors, size_t result_count, TARGET_PARAMETERS,
			      void *context)
{
	return submit_simple(ep, ATOMIC_COMPARE, SOME(operand, descriptors, count),
			     SOME(compared, compared_descriptors, compared_count),
			     SOME(result, result_descriptors, result_count), TARGET, context, TX_DEFAULTS(ep));
}

static ssize_t compare_message(struct fid_ep *ep, const struct fi_msg_atomic *message, const struct fi_ioc *compared,
			       void **compared_descriptors, size_t compared_count, struct fi_ioc *result,
			       void **result_descriptors, size_t result_count, uint64_t flags)
{
	return submit(ep, ATOMIC_COMPARE, message, SOME(compared, compared_descriptors, compared_count),
		      SOME(result, result_descriptors, result_count), ATOMIC_FLAGS_OF(ep, flags));
}

static int limits(size_t max_bytes, enum fi_datatype datatype, enum fi_op op, enum atomic_form form,
		  struct fi_atomic_attr *attributes)
{
	const size_t unit = arithmetic_size(datatype, op, form);

	if (!unit || !max_bytes)
		return -FI_EOPNOTSUPP;
	if (attributes)
		*attributes = (struct fi_atomic_attr){ max_bytes / unit / (form == ATOMIC_COMPARE ? 2 : 1), unit };
	return 0;
}

int atomic_query(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op, struct fi_atomic_attr *attributes,
		 uint64_t flags)
{
	const size_t max_bytes = to_domain(domain)->offer.max_atomic;

	if (flags & FI_TAGGED)
		return -FI_EOPNOTSUPP;
	if (flags && flags != FI_FETCH_ATOMIC && flags != FI_COMPARE_ATOMIC)
		return -FI_EBADFLAGS;
	return limits(max_bytes, datatype, op,
		      !flags		       ? ATOMIC_PLAIN :
		      flags == FI_FETCH_ATOMIC ? ATOMIC_FETCH :
						 ATOMIC_COMPARE,
		      attributes);
}

#define VALIDITY(name, form) \
	static int name(struct fid_ep *ep, enum fi_datatype datatype, enum fi_op op, size_t *count) \
	{ \
		struct fi_atomic_attr found; \
		const int error = \
			limits(to_endpoint(&ep->fid)->options.max_size[KIND_ATOMIC], datatype, op, form, &found); \
\
		if (!error && count) \
			*count = found.count; \
		return error; \
	}

VALIDITY(plain_is_valid, ATOMIC_PLAIN)
VALIDITY(fetch_is_valid, ATOMIC_FETCH)
VALIDITY(compare_is_valid, ATOMIC_COMPARE)

struct fi_ops_atomic atomic_calls = {
	.size = sizeof(atomic_calls),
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
