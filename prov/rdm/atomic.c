/*
 * Atomics, which no card does: the target's CPU applies them, in the order of their msg_id.
 *
 *     WRITE_RTA, with the operands                          -->
 *                                                           <--  RECEIPT; only for DC_WRITE_RTA
 *     FETCH_RTA, or COMPARE_RTA with the compared values too  -->
 *                                                           <--  ATOMRSP, with the values from before
 */
#include "core/arithmetic.h"
#include "rdm/protocols.h"

/* Bytes of accelerator memory that are changed at a time; a multiple of every element's size. */
#define CHUNK_SIZE 2048

static enum srd_atomic_form form_of(uint8_t type)
{
	return type == COMPARE_RTA ? SRD_ATOMIC_COMPARE : type == FETCH_RTA ? SRD_ATOMIC_FETCH : SRD_ATOMIC_PLAIN;
}

static void gather(struct srd_rdm_op *op, const struct srd_iov_list *iovs, size_t offset, char *to)
{
	struct srd_buffer buffer;
	int prov_errno;

	srd_buffer_from_iovs(&buffer, iovs);
	prov_errno = srd_buffer_read(&buffer, offset, to, op->base.size);
	srd_buffer_release(&buffer);
	if (prov_errno)
		srd_rdm_op_fail(op, prov_errno);
}

/* Sends the part of the request from offset on, to the operation's RMA iovs. */
static void send_request(struct srd_rdm_op *op, const struct srd_request *request, size_t offset)
{
	const struct srd_atomic_request *atomic = request->atomic;
	const size_t size = op->base.size;
	struct srd_peer *peer = op->peer;
	char payload[SRD_MAX_ATOMIC_SIZE];
	struct srd_header header = {
		.type = atomic->op >= FI_CSWAP		      ? COMPARE_RTA :
			request->flags & FI_READ	      ? FETCH_RTA :
			request->flags & FI_DELIVERY_COMPLETE ? DC_WRITE_RTA :
								WRITE_RTA,
		.flags = SRD_IS_ATOMIC,
		.msg_id = op->msg_id = peer->next_msg_id++,
		.send_id = srd_rdm_op_id(op),
		.recv_id = srd_rdm_op_id(op),
		.datatype = atomic->datatype,
		.op = atomic->op,
		.target_count = op->rma_iov_count,
		.targets = op->rma_iov,
		.payload = payload,
		.payload_size = size,
	};

	op->has_msg_id = true;
	op->awaits = request->flags & FI_READ	 ? SRD_AWAITS_RESULT :
		     header.type == DC_WRITE_RTA ? SRD_AWAITS_RECEIPT :
						   0;
	if (atomic->op == FI_ATOMIC_READ)
		memset(payload, 0, size);
	gather(op, &request->local, offset, payload);
	if (header.type == COMPARE_RTA) {
		gather(op, &atomic->compared, offset, payload + size);
		header.payload_size += size;
	}
	if (unlikely(peer->order_error))
		srd_rdm_op_fail(op, peer->order_error);
	srd_control_post(peer, op, &header);
}

/* Upstream applies the first operands to every RMA iov of a compare, so each RMA iov gets a request of its own. */
static void send_in_parts(struct srd_rdm_op *parent, const struct srd_request *request)
{
	size_t offset = 0;

	for (const struct fi_rma_iov *rma_iov = parent->rma_iov; rma_iov < parent->rma_iov + parent->rma_iov_count;
	     offset += rma_iov++->len) {
		struct srd_rdm_op *part = rma_iov->len ? srd_rdm_op_alloc(parent->peer, 0) : NULL;

		if (!part) {
			if (rma_iov->len)
				srd_rdm_op_fail(parent, FI_SRD_ERR_NO_MEMORY);
			continue;
		}
		part->parent = srd_rdm_op_hold(parent);
		part->base.size = rma_iov->len;
		part->rma_iov[part->rma_iov_count++] = *rma_iov;
		srd_buffer_slice(&part->base.buffer, &parent->base.buffer, offset, rma_iov->len);
		send_request(part, request, offset);
		srd_rdm_op_put(part);
	}
}

NOINLINE int srd_atomic_start(struct srd_peer *peer, const struct srd_request *request)
{
	struct srd_rdm_op *op = srd_rdm_op_for_request(peer, request);

	if (!op)
		return -FI_ENOMEM;
	if (request->atomic->op >= FI_CSWAP && request->rma_iov_count > 1)
		send_in_parts(op, request);
	else
		send_request(op, request, 0);
	srd_rdm_op_put(op);
	return 0;
}

bool srd_atomic_response_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op = srd_rdm_op_awaiting(peer, header->recv_id, SRD_AWAITS_RESULT);
	bool fits;

	if (!op)
		return true;
	fits = header->size == op->base.size && header->size <= header->payload_size;
	if (fits) {
		op->awaits = 0;
		srd_rdm_op_copy_in(op, 0, header->payload, header->size);
	}
	srd_rdm_op_put(op);
	return fits;
}

static bool is_valid(const struct srd_header *header, size_t unit, uint64_t size, size_t mtu)
{
	const size_t copies = header->type == COMPARE_RTA ? 2 : header->op != FI_ATOMIC_READ;

	if (!unit || size > mtu - MIN(mtu, srd_header_size(&(struct srd_header){ .type = ATOMRSP })) ||
	    header->payload_size < copies * size)
		return false;
	for (size_t i = 0; i < header->target_count; i++)
		if (srd_rma_iov_at(header->targets, i).len % unit)
			return false;
	return true;
}

/* Applies the operation to length bytes of elements, which lie at that offset in a request of size bytes. */
static void apply_to(char *elements, size_t length, const struct srd_header *header, size_t unit, size_t offset,
		     size_t size, char *results)
{
	char ignored[SRD_MAX_ELEMENT_SIZE];

	for (const size_t end = offset + length; offset < end; offset += unit, elements += unit)
		srd_arithmetic_apply(header->datatype, header->op, elements,
				     header->op == FI_ATOMIC_READ ? NULL : header->payload + offset,
				     header->type == COMPARE_RTA ? header->payload + size + offset : NULL,
				     results ? results + offset : ignored);
}

/* Accelerator memory is changed in a host copy, so the change is atomic only against this domain's other atomics. */
static NOINLINE int apply_in_a_copy(const struct srd_header *header, size_t unit, const struct srd_buffer *target,
				    char *results)
{
	char copy[CHUNK_SIZE];
	int prov_errno = 0;

	for (size_t offset = 0; offset < target->length && !prov_errno; offset += sizeof(copy)) {
		const size_t length = MIN(target->length - offset, sizeof(copy));

		prov_errno = srd_buffer_read(target, offset, copy, length);
		if (prov_errno)
			break;
		apply_to(copy, length, header, unit, offset, target->length, results);
		if (header->op != FI_ATOMIC_READ)
			prov_errno = srd_buffer_write(target, offset, copy, length);
	}
	return prov_errno;
}

/* results gets the values from before, and is NULL for an atomic that does not fetch. Returns 0 or a prov_errno. */
static int apply(struct srd_peer *peer, const struct srd_header *header, size_t unit, char *results)
{
	const uint64_t access = (results ? FI_REMOTE_READ : 0) | (header->op == FI_ATOMIC_READ ? 0 : FI_REMOTE_WRITE);
	struct srd_buffer target;
	int prov_errno = 0;

	if (!srd_target_buffer(peer, header, access, &target))
		return FI_SRD_ERR_BAD_KEY;
	if (srd_buffer_is_hmem(&target))
		prov_errno = apply_in_a_copy(header, unit, &target, results);
	else
		for (size_t i = 0, offset = 0; i < target.count; offset += target.iovs[i++].length)
			apply_to(target.iovs[i].start, target.iovs[i].length, header, unit, offset, target.length,
				 results);
	srd_buffer_release(&target);
	return prov_errno;
}

static void serve_write(struct srd_peer *peer, const struct srd_header *header, size_t unit)
{
	const int prov_errno = apply(peer, header, unit, NULL);

	if (header->type != DC_WRITE_RTA)
		return;
	if (prov_errno)
		srd_peer_error_refuse(peer, header->send_id, prov_errno);
	else
		srd_control_post(
			peer, NULL,
			&(struct srd_header){ .type = RECEIPT, .send_id = header->send_id, .msg_id = header->msg_id });
}

/* Upstream may fetch as much as a packet holds, which is too much for the stack. */
static void serve_fetch(struct srd_peer *peer, const struct srd_header *header, size_t unit, size_t size)
{
	char room[SRD_MAX_ATOMIC_SIZE];
	char *results = size <= sizeof(room) ? room : malloc(size);
	const int prov_errno = results ? apply(peer, header, unit, results) : FI_SRD_ERR_NO_MEMORY;

	if (prov_errno)
		srd_peer_error_refuse(peer, header->recv_id, prov_errno);
	else
		srd_control_post(peer, NULL,
				 &(struct srd_header){ .type = ATOMRSP,
						       .recv_id = header->recv_id,
						       .size = size,
						       .payload = results,
						       .payload_size = size });
	if (results != room)
		free(results);
}

bool srd_atomic_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	const enum srd_atomic_form form = form_of(header->type);
	const size_t unit = srd_arithmetic_size(header->datatype, header->op, form);
	const uint64_t size = srd_rma_iov_length(header->targets, header->target_count);

	if (!is_valid(header, unit, size, peer->rdm->mtu))
		return false;
	if (form == SRD_ATOMIC_PLAIN)
		serve_write(peer, header, unit);
	else
		serve_fetch(peer, header, unit, size);
	return true;
}
