/* Send queues: fetching and checking a work request's WQE, sending it off, and writing its CQE. */
#include <infiniband/verbs.h>
#include <string.h>

#include "device/engine.h"
#include "device/misuse.h"
#include "device/tracepoints.h"

static struct work_request *wr_alloc(struct qp *qp)
{
	struct work_request *wr = qp->free_wrs;

	if (wr)
		qp->free_wrs = wr->next_free;
	else if (qp->wrs_used < qp->sq_depth)
		wr = &qp->wrs[qp->wrs_used++];
	return wr;
}

void sim_wr_free(struct work_request *wr)
{
	wr->state = WR_COMPLETED;
	wr->wait.reason = SRDLAB_WAIT_NONE;
	wr->next_free = wr->qp->free_wrs;
	wr->qp->free_wrs = wr;
}

static bool decode_op(struct work_request *wr)
{
	const struct srdlab_profile *profile = &wr->qp->card->profile;
	const uint8_t kind = wr->wqe.kind;

	switch (kind & WQE_OP_MASK) {
	case WIRE_SEND:
		wr->op = SRDLAB_OP_SEND;
		return true;
	case WIRE_READ:
		wr->op = SRDLAB_OP_READ;
		return profile->rdma_read && !wr->qp->datagram && !(kind & (WQE_INLINE | WQE_HAS_IMM));
	case WIRE_WRITE:
		wr->op = kind & WQE_HAS_IMM ? SRDLAB_OP_WRITE_IMM : SRDLAB_OP_WRITE;
		return profile->rdma_write && !wr->qp->datagram;
	default:
		return false;
	}
}

static enum status decode_inline(struct work_request *wr)
{
	const uint8_t *bytes = wr->op == SRDLAB_OP_SEND ? wr->wqe.bytes : wr->wqe.rdma.bytes;
	const size_t room = (const uint8_t *)&wr->wqe + wr->qp->wqe_size - bytes;

	if (wr->op != SRDLAB_OP_SEND && wr->qp->wqe_size == WQE_SIZE)
		return STATUS_UNSUPPORTED_OP;
	if (wr->wqe.count > MIN(room, MAX_WIDE_INLINE))
		return STATUS_TOO_LONG;
	wr->length = wr->wqe.count;
	wr->sgl[0] = (struct sge){ (uintptr_t)bytes, wr->length };
	return STATUS_OK;
}

static enum status decode_sgl(struct engine *engine, struct work_request *wr)
{
	const struct card *card = wr->qp->card;
	const uint32_t access = wr->op == SRDLAB_OP_READ ? IBV_ACCESS_LOCAL_WRITE : 0;
	uint32_t count;
	const struct wqe_sge *sgl = sim_wr_wqe_sgl(wr, &count);
	uint64_t total = 0;

	if (count != wr->wqe.count)
		return STATUS_QP_INTERNAL_ERROR;
	for (uint32_t i = 0; i < count; i++) {
		/* Unlike InfiniBand, the card checks the SGE of a zero-length RDMA too. */
		const bool checked = sgl[i].length || wr->op != SRDLAB_OP_SEND;
		uint64_t address = 0;
		const enum key_status check =
			checked ? sim_mr_resolve(engine->model, card, wr->qp, &sgl[i], access, &address) : KEY_OK;

		if (check != KEY_OK) {
			if (check == KEY_PAGES_REPLACED && !sim_payload_check_pages(engine, wr))
				return STATUS_INVALID_LKEY;
			report_wr_misuse(engine, wr, MISUSE_BAD_KEY, "lkey %#x %s (%u bytes at %#lx)",
					 sgl[i].key & KEY_MASK, sim_key_status_text(check), sgl[i].length,
					 sgl[i].address);
			return STATUS_INVALID_LKEY;
		}
		wr->sgl[i] = (struct sge){ address, sgl[i].length };
		total += sgl[i].length;
	}
	wr->length = MIN(total, UINT32_MAX);
	return STATUS_OK;
}

/* Reports what is wrong with the bits that mark a WQE as whole and new, if anything is. */
static __attribute__((cold)) bool check_marks(struct engine *engine, struct work_request *wr)
{
	const uint8_t control = wr->wqe.control;
	struct qp *qp = wr->qp;

	/* libefa keeps its phase through RESET, and another program may well start again from 0. */
	if (qp->sequence_at_reset && wr->sequence == qp->sequence_at_reset + 1)
		qp->sq_phase = control & WQE_PHASE;

	if (!(wr->wqe.kind & WQE_VALID))
		report_wr_misuse(engine, wr, MISUSE_BAD_WQE, "its WQE lacks the meta_desc bit, as if never written");
	else if ((control & WQE_PHASE) != qp->sq_phase)
		report_wr_misuse(engine, wr, MISUSE_BAD_WQE, "its WQE has phase %u, in a lap of the ring with phase %u",
				 control & WQE_PHASE, qp->sq_phase);
	else if (~control & (WQE_FIRST | WQE_LAST))
		report_wr_misuse(engine, wr, MISUSE_BAD_WQE, "its WQE lacks the %s bit",
				 control & WQE_FIRST ? "last" : "first");
	else
		return true;
	return false;
}

static enum status decode(struct engine *engine, struct work_request *wr)
{
	const struct qp *qp = wr->qp;
	const struct ah *ah = sim_object_find(engine->model, qp->card, OBJECT_AH, wr->wqe.ahn);
	const bool supported = decode_op(wr);
	const uint8_t marks = (wr->wqe.control ^ qp->sq_phase) & (WQE_PHASE | WQE_FIRST | WQE_LAST);
	enum status status;

	if (load_relaxed(&qp->state) == IBV_QPS_ERR)
		return STATUS_FLUSHED;
	if (unlikely(marks != (WQE_FIRST | WQE_LAST) || !(wr->wqe.kind & WQE_VALID)) && !check_marks(engine, wr))
		return STATUS_QP_INTERNAL_ERROR;
	if (!supported)
		return STATUS_UNSUPPORTED_OP;
	if (!ah || ah->obj.pd != qp->obj.pd)
		return STATUS_INVALID_AH;
	wr->to_card = ah->card;

	status = sim_wr_is_inline(wr) ? decode_inline(wr) : decode_sgl(engine, wr);
	if (status != STATUS_OK)
		return status;
	if (wr->op == SRDLAB_OP_SEND)
		return wr->length > qp->card->profile.mtu ? STATUS_TOO_LONG : STATUS_OK;
	if (wr->length > qp->card->profile.max_rdma_size || wr->length != wr->wqe.rdma.remote.length)
		return STATUS_TOO_LONG;
	return STATUS_OK;
}

struct work_request *sim_sq_fetch(struct engine *engine, struct qp *qp)
{
	struct work_request *wr = wr_alloc(qp);
	const uint32_t index = qp->sq_fetched & (qp->sq_depth - 1);
	const char *slot = qp->sq_ring + (size_t)index * qp->wqe_size;

	if (!wr)
		return NULL;
	memset(wr, 0, offsetof(struct work_request, wqe));
	memcpy(&wr->wqe, slot, WQE_SIZE);
	if (unlikely(qp->wqe_size > WQE_SIZE))
		memcpy((char *)&wr->wqe + WQE_SIZE, slot + WQE_SIZE, sizeof(wr->wqe) - WQE_SIZE);
	wr->qp = qp;
	wr->sequence = ++qp->sequence;
	wr->to_card = qp->card->index;
	wr->status = decode(engine, wr);
	wr->state = WR_FETCHED;

	qp->sq_fetched++;
	if (index == qp->sq_depth - 1)
		qp->sq_phase ^= WQE_PHASE;
	return wr;
}

ALWAYS_INLINE bool sim_sq_transmit(struct engine *engine, struct work_request *wr)
{
	struct card *card = wr->qp->card;

	if (unlikely(wr->status != STATUS_OK)) {
		sim_trace_outcome(engine, wr, wr->status, NULL);
		return sim_wr_finish(wr, wr->status);
	}
	if (wr->op == SRDLAB_OP_SEND) {
		sim_count_packet(&wr->qp->counters->sent, wr->length);
	} else if (wr->op == SRDLAB_OP_READ) {
		counter_add(card, rdma_read_wrs, 1);
		counter_add(card, tx_pkts, 1);
	} else {
		counter_add(card, rdma_write_wrs, 1);
	}
	wr->state = WR_ON_WIRE;
	return true;
}

ALWAYS_INLINE bool sim_sq_complete(struct engine *engine, struct work_request *wr)
{
	struct qp *qp = wr->qp;
	struct cqe cqe = {
		.id = wr->wqe.id,
		.status = wr->status,
		.flags = CQE_SEND_QUEUE | (wr->wqe.kind & CQE_OP_MASK) << CQE_OP_SHIFT,
		.qpn = qp->obj.index,
	};

	if (qp->request_id_64)
		memcpy(cqe.id_high, wr->wqe.id_high, sizeof(cqe.id_high));
	if (unlikely(wr->status != STATUS_OK)) {
		if (wr->op == SRDLAB_OP_READ)
			counter_add(qp->card, rdma_read_wr_err, 1);
		else if (wr->op != SRDLAB_OP_SEND)
			counter_add(qp->card, rdma_write_wr_err, 1);
	}
	sim_qp_log_packet(qp, (struct recent_packet){
				      .length = wr->length,
				      .peer_card = wr->to_card,
				      .peer_qpn = wr->wqe.qpn,
				      .op = wr->op,
				      .type = wr->packet_type,
				      .status = wr->status,
			      });
	sim_cq_write(engine, qp, &cqe, wr->sequence);
	wr->state = WR_COMPLETED;
	return true;
}
