/* The initiator's side of a request: fetching and checking its WQE, sending it off, and writing its completion. */
#include <infiniband/verbs.h>
#include <string.h>

#include "device/engine.h"
#include "device/misuse.h"
#include "trace/trace.h"

static struct request *request_allocate(struct qp *qp)
{
	struct request *request = qp->free_requests;

	if (request)
		qp->free_requests = request->next_free;
	else if (qp->requests_used < qp->sq_depth)
		request = &qp->requests[qp->requests_used++];
	return request;
}

void request_free(struct request *request)
{
	request->stage = STAGE_COMPLETED;
	request->wait = SRDLAB_WAIT_NONE;
	request->next_free = request->qp->free_requests;
	request->qp->free_requests = request;
}

static bool decode_op(struct request *request)
{
	const struct srdlab_profile *profile = &request->qp->card->profile;
	const uint8_t kind = request->wqe.kind;

	switch (kind & WQE_OP_MASK) {
	case WIRE_SEND:
		request->op = SRDLAB_OP_SEND;
		return true;
	case WIRE_READ:
		request->op = SRDLAB_OP_READ;
		return profile->rdma_read && !request->qp->datagram && !(kind & (WQE_INLINE | WQE_HAS_IMM));
	case WIRE_WRITE:
		request->op = kind & WQE_HAS_IMM ? SRDLAB_OP_WRITE_IMM : SRDLAB_OP_WRITE;
		return profile->rdma_write && !request->qp->datagram;
	default:
		return false;
	}
}

static enum status decode_inline(struct request *request)
{
	const uint8_t *bytes = request->op == SRDLAB_OP_SEND ? request->wqe.bytes : request->wqe.rdma.bytes;
	const size_t room = (const uint8_t *)&request->wqe + request->qp->wqe_size - bytes;

	if (request->op != SRDLAB_OP_SEND && request->qp->wqe_size == WQE_SIZE)
		return STATUS_UNSUPPORTED_OP;
	if (request->wqe.count > MIN(room, MAX_WIDE_INLINE))
		return STATUS_TOO_LONG;
	request->length = request->wqe.count;
	request->local[0] = (struct span){ (uintptr_t)bytes, request->length };
	return STATUS_OK;
}

static enum status decode_buffers(struct engine *engine, struct request *request)
{
	const struct card *card = request->qp->card;
	const uint32_t access = request->op == SRDLAB_OP_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
	uint32_t count;
	const struct wqe_buffer *buffers = request_buffers(request, &count);
	uint64_t total = 0;

	if (count != request->wqe.count)
		return STATUS_QP_INTERNAL_ERROR;
	for (uint32_t i = 0; i < count; i++) {
		/* Unlike InfiniBand, the card checks the buffers of RDMA that moves nothing. */
		const bool checked = buffers[i].length || request->op != SRDLAB_OP_SEND;
		uint64_t address = 0;
		const enum key_verdict verdict =
			checked ? mr_resolve(engine->fabric, card, request->qp, &buffers[i], access, &address) : KEY_OK;

		if (verdict != KEY_OK) {
			misuse_by(engine, request, MISUSE_BAD_KEY, "lkey %#x %s (%u bytes at %#lx)",
				  buffers[i].key & KEY_MASK, key_verdict_text(verdict), buffers[i].length,
				  buffers[i].address);
			return STATUS_INVALID_LKEY;
		}
		request->local[i] = (struct span){ address, buffers[i].length };
		total += buffers[i].length;
	}
	request->length = MIN(total, UINT32_MAX);
	return STATUS_OK;
}

static enum status decode(struct engine *engine, struct request *request)
{
	const struct qp *qp = request->qp;
	const struct ah *ah = object_find(engine->fabric, qp->card, OBJECT_AH, request->wqe.ahn);
	const bool supported = decode_op(request);
	enum status status;

	if (load_relaxed(&qp->state) == IBV_QPS_ERR)
		return STATUS_FLUSHED;
	if (!(request->wqe.kind & WQE_VALID))
		return STATUS_QP_INTERNAL_ERROR;
	if (!supported)
		return STATUS_UNSUPPORTED_OP;
	if (!ah || ah->slot.pd != qp->slot.pd)
		return STATUS_INVALID_AH;
	request->to_card = ah->card;

	status = request_is_inline(request) ? decode_inline(request) : decode_buffers(engine, request);
	if (status != STATUS_OK)
		return status;
	if (request->op == SRDLAB_OP_SEND)
		return request->length > qp->card->profile.mtu ? STATUS_TOO_LONG : STATUS_OK;
	if (request->length > qp->card->profile.max_rdma_size || request->length != request->wqe.rdma.remote.length)
		return STATUS_TOO_LONG;
	return STATUS_OK;
}

struct request *request_fetch(struct engine *engine, struct qp *qp)
{
	struct request *request = request_allocate(qp);
	const uint32_t index = qp->sq_fetched & (qp->sq_depth - 1);

	if (!request)
		return NULL;
	memset(request, 0, offsetof(struct request, wqe));
	memcpy(&request->wqe, qp->sq_ring + (size_t)index * qp->wqe_size, qp->wqe_size);
	qp->sq_fetched++;
	if (index == qp->sq_depth - 1)
		qp->sq_phase ^= WQE_PHASE;

	request->qp = qp;
	request->sequence = ++qp->sequence;
	request->to_card = qp->card->index;
	request->status = decode(engine, request);
	request->stage = STAGE_FETCHED;
	return request;
}

bool request_transmit(struct engine *engine, struct request *request)
{
	struct card *card = request->qp->card;

	if (unlikely(request->status != STATUS_OK)) {
		trace_request(engine, request, request->status, NULL);
		return request_end(request, request->status);
	}
	if (request->op == SRDLAB_OP_SEND) {
		tally_packet(&request->qp->tally->sent, request->length);
	} else if (request->op == SRDLAB_OP_READ) {
		count(card, rdma_read_wrs, 1);
		count(card, tx_pkts, 1);
	} else {
		count(card, rdma_write_wrs, 1);
	}
	request->stage = STAGE_ON_WIRE;
	return true;
}

bool request_complete(struct engine *engine, struct request *request)
{
	struct qp *qp = request->qp;
	const struct cqe cqe = {
		.id = request->wqe.id,
		.status = request->status,
		.flags = CQE_SEND_QUEUE | (request->wqe.kind & 0x7) << CQE_OP_SHIFT,
		.qpn = qp->slot.index,
	};

	if (unlikely(request->status != STATUS_OK)) {
		if (request->op == SRDLAB_OP_READ)
			count(qp->card, rdma_read_wr_err, 1);
		else if (request->op != SRDLAB_OP_SEND)
			count(qp->card, rdma_write_wr_err, 1);
	}
	qp_remember(qp, (struct recent_packet){
				.length = request->length,
				.peer_card = request->to_card,
				.peer_qpn = request->wqe.qpn,
				.op = request->op,
				.type = request->packet_type,
				.status = request->status,
			});
	cq_write(engine, qp, &cqe, request->sequence);
	request->stage = STAGE_COMPLETED;
	return true;
}
