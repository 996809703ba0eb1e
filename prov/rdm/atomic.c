/*
 * Atomics, which no card does: the target's CPU applies them, in the order of their msg_id.
 *
 *     WRITE_RTA, with the operands                          -->
 *                                                           <--  RECEIPT; only for DC_WRITE_RTA
 *     FETCH_RTA, or COMPARE_RTA with the compared values too  -->
 *                                                           <--  ATOMRSP, with the values from before
 */
#include "core/arithmetic.h"
#include "rdm/rdm.h"

/* A packet's length has 16 bits. */
#define MAX_PAYLOAD UINT16_MAX

static enum atomic_form form_of(uint8_t type)
{
	return type == COMPARE_RTA ? ATOMIC_COMPARE : type == FETCH_RTA ? ATOMIC_FETCH : ATOMIC_PLAIN;
}

static void gather(struct transfer *transfer, const struct pieces *pieces, size_t offset, char *to)
{
	struct buffer buffer;
	int cause;

	buffer_from(&buffer, pieces);
	cause = buffer_read(&buffer, offset, to, transfer->operation.size);
	buffer_release(&buffer);
	if (cause)
		transfer_fail(transfer, cause);
}

/* The part of the request from offset on, for the transfer's far pieces. */
static void send_request(struct transfer *transfer, const struct request *request, size_t offset)
{
	const struct atomic_request *atomic = request->atomic;
	const size_t size = transfer->operation.size;
	struct peer *peer = transfer->peer;
	char payload[MAX_PAYLOAD];
	struct header header = {
		.type = atomic->op >= FI_CSWAP		      ? COMPARE_RTA :
			request->flags & FI_READ	      ? FETCH_RTA :
			request->flags & FI_DELIVERY_COMPLETE ? DC_WRITE_RTA :
								WRITE_RTA,
		.flags = IS_ATOMIC,
		.msg_id = transfer->msg_id = peer->next_msg_id++,
		.send_id = pool_id(transfer),
		.recv_id = pool_id(transfer),
		.datatype = atomic->datatype,
		.op = atomic->op,
		.target_count = transfer->far_count,
		.targets = transfer->far,
		.payload = payload,
		.payload_size = size,
	};

	transfer->has_msg_id = true;
	transfer->awaits = request->flags & FI_READ ? AWAITS_RESULT : header.type == DC_WRITE_RTA ? AWAITS_RECEIPT : 0;
	if (atomic->op == FI_ATOMIC_READ)
		memset(payload, 0, size);
	gather(transfer, &request->local, offset, payload);
	if (header.type == COMPARE_RTA) {
		gather(transfer, &atomic->compared, offset, payload + size);
		header.payload_size += size;
	}
	if (unlikely(peer->order_lost))
		transfer_fail(transfer, peer->order_lost);
	tell(peer, transfer, &header);
}

/* libfabric's efa provider applies the first operands to every piece of a compare, so each piece gets its own request.
 */
static void send_in_parts(struct transfer *whole, const struct request *request)
{
	size_t offset = 0;

	for (const struct fi_rma_iov *far = whole->far; far < whole->far + whole->far_count; offset += far++->len) {
		struct transfer *part = far->len ? transfer_new(whole->peer, 0) : NULL;

		if (!part) {
			if (far->len)
				transfer_fail(whole, FI_SRD_ERR_NO_MEMORY);
			continue;
		}
		part->whole = transfer_hold(whole);
		part->operation.size = far->len;
		part->far[part->far_count++] = *far;
		buffer_slice(&part->operation.buffer, &whole->operation.buffer, offset, far->len);
		send_request(part, request, offset);
		transfer_put(part);
	}
}

APART int atomic_start(struct peer *peer, const struct request *request)
{
	struct transfer *transfer = transfer_for(peer, request);

	if (!transfer)
		return -FI_ENOMEM;
	if (request->atomic->op >= FI_CSWAP && request->remote_count > 1)
		send_in_parts(transfer, request);
	else
		send_request(transfer, request, 0);
	transfer_put(transfer);
	return 0;
}

bool atomic_response_arrived(struct peer *peer, const struct header *header)
{
	struct transfer *transfer = transfer_awaiting(peer, header->recv_id, AWAITS_RESULT);
	bool fits;

	if (!transfer)
		return true;
	fits = header->size == transfer->operation.size && header->size <= header->payload_size;
	if (fits) {
		transfer->awaits = 0;
		transfer_place(transfer, 0, header->payload, header->size);
	}
	transfer_put(transfer);
	return fits;
}

static bool is_sound(const struct header *header, size_t unit, uint64_t size, size_t mtu)
{
	const size_t copies = header->type == COMPARE_RTA ? 2 : header->op != FI_ATOMIC_READ;

	if (!unit || size > mtu - MIN(mtu, header_size(&(struct header){ .type = ATOMRSP })) ||
	    header->payload_size < copies * size)
		return false;
	for (size_t i = 0; i < header->target_count; i++)
		if (piece_in(header->targets, i).len % unit)
			return false;
	return true;
}

/* Accelerator memory is worked on in a copy, so there it is atomic only against this domain's other atomics. */
static int apply(const struct header *header, size_t unit, const struct buffer *target, char *before)
{
	const bool in_a_copy = buffer_is_on_accelerator(target);
	const bool only_reads = header->op == FI_ATOMIC_READ;
	char copy[MAX_PAYLOAD];
	const int cause = in_a_copy ? buffer_read(target, 0, copy, target->length) : 0;

	for (size_t offset = 0; offset < target->length && !cause; offset += unit)
		arithmetic_apply(header->datatype, header->op,
				 in_a_copy ? copy + offset : buffer_piece_at(target, offset).start,
				 only_reads ? NULL : header->payload + offset,
				 header->type == COMPARE_RTA ? header->payload + target->length + offset : NULL,
				 before + offset);
	return cause || !in_a_copy || only_reads ? cause : buffer_write(target, 0, copy, target->length);
}

bool atomic_arrived(struct peer *peer, const struct header *header)
{
	const enum atomic_form form = form_of(header->type);
	const size_t unit = arithmetic_size(header->datatype, header->op, form);
	const uint64_t size = pieces_length(header->targets, header->target_count);
	const uint64_t access =
		(form == ATOMIC_PLAIN ? 0 : FI_REMOTE_READ) | (header->op == FI_ATOMIC_READ ? 0 : FI_REMOTE_WRITE);
	const bool is_answered = header->type != WRITE_RTA;
	const uint32_t peer_id = form == ATOMIC_PLAIN ? header->send_id : header->recv_id;
	char before[MAX_PAYLOAD];
	struct buffer target;
	int cause;

	if (!is_sound(header, unit, size, peer->rdm->mtu))
		return false;
	cause = target_buffer(peer, header, access, &target) ? apply(header, unit, &target, before) :
							       FI_SRD_ERR_BAD_KEY;
	buffer_release(&target);

	if (cause && is_answered)
		failure_refuse(peer, peer_id, cause);
	else if (form != ATOMIC_PLAIN)
		tell(peer, NULL,
		     &(struct header){ .type = ATOMRSP,
				       .recv_id = peer_id,
				       .size = size,
				       .payload = before,
				       .payload_size = size });
	else if (is_answered)
		tell(peer, NULL, &(struct header){ .type = RECEIPT, .send_id = peer_id, .msg_id = header->msg_id });
	return true;
}
