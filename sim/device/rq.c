/*
 * Receive queues. The sender's process does all that decides the outcome, so a send completes while the receiver
 * sleeps:
 *
 *     sender                                       receiver
 *     take the next receive, check keys and size
 *     stage payload and CQE in the inbox  ------>  at its next poll, command or wake-up:
 *     complete                                     copy the payload out, write the CQE
 */
#include <infiniband/verbs.h>

#include "device/dma.h"
#include "device/engine.h"
#include "device/misuse.h"
#include "device/packet_type.h"
#include "device/tracepoints.h"

/* How many descriptors ahead a buffer is fetched into the cache, and how much around its start. */
#define PREFETCH_DISTANCE 2
#define PREFETCH_BYTES_BEFORE (4 * CACHE_LINE)
#define PREFETCH_BYTES_AFTER (2 * CACHE_LINE)

struct recv_wqe {
	uint16_t id, count;
	struct wqe_sge sgl[MAX_RECV_SGE];
};

static uint16_t rq_doorbell(struct model *model, const struct card *card, const struct qp *qp)
{
	return load_acquire(&((const struct qp_doorbells *)sim_qp_memory(model, card, qp))->rq);
}

static const struct rx_desc *rq_at(struct model *model, const struct card *card, const struct qp *qp, uint16_t position)
{
	return (const struct rx_desc *)(sim_qp_memory(model, card, qp) + card->rq_offset) +
	       (position & (qp->rq_depth - 1));
}

/* Gathers the descriptors of the receive at position. end is the doorbell's value, which must be beyond position. */
static void read_recv_wqe(struct model *model, const struct card *card, const struct qp *qp, uint16_t position,
			  uint16_t end, struct recv_wqe *recv)
{
	const struct rx_desc *desc;

	recv->id = rq_at(model, card, qp, position)->id;
	recv->count = 0;
	do {
		desc = rq_at(model, card, qp, position++);
		recv->sgl[recv->count++] =
			(struct wqe_sge){ desc->length, desc->key_and_flags & KEY_MASK, desc->address };
	} while (!(desc->key_and_flags & RX_DESC_LAST) && position != end && recv->count < MAX_RECV_SGE);
}

bool sim_rq_has_recv(struct model *model, const struct target *target)
{
	return target->qp->rq_depth && rq_doorbell(model, target->card, target->qp) != target->qp->rq_consumed;
}

/* Under the inbox lock. The doorbell is on the receiver's cache line, so it is read only when it has to be. */
static bool peek_recv_wqe(struct model *model, const struct target *target, struct recv_wqe *recv)
{
	struct qp *qp = target->qp;

	if (qp->rq_doorbell_seen == qp->rq_consumed)
		qp->rq_doorbell_seen = rq_doorbell(model, target->card, qp);
	if (qp->rq_doorbell_seen == qp->rq_consumed || !qp->rq_depth)
		return false;
	read_recv_wqe(model, target->card, qp, qp->rq_consumed, qp->rq_doorbell_seen, recv);
	__builtin_prefetch(rq_at(model, target->card, qp, qp->rq_consumed + CACHE_LINE / sizeof(struct rx_desc)));
	return true;
}

/* Works out where the payload goes, and returns the receive's status. */
static enum status resolve_recv_sgl(struct engine *engine, const struct target *target, const struct recv_wqe *recv,
				    uint32_t length, struct sge *sgl)
{
	uint32_t prefix = target->qp->datagram ? UD_PREFIX : 0;

	for (uint32_t i = 0; i < recv->count && (length || prefix); i++) {
		const struct wqe_sge *sge = &recv->sgl[i];
		const uint32_t skipped = MIN(prefix, sge->length);
		uint64_t address = 0;
		enum key_status check = KEY_OK;

		if (sge->length)
			check = sim_mr_resolve(engine->model, target->card, target->qp, sge, IBV_ACCESS_LOCAL_WRITE,
					       &address);
		if (check != KEY_OK) {
			const struct misuse_site site = { target->card, target->qp, target->qp->recvs_consumed + 1,
							  true };

			if (check == KEY_PAGES_REPLACED && sim_mr_report_stale(engine, &site, target->card, sge, false))
				return STATUS_INVALID_LKEY;
			sim_report_misuse(engine, &site, check == KEY_STALE ? MISUSE_MR_DESTROYED : MISUSE_BAD_KEY,
					  "lkey %#x %s (%u bytes at %#lx)", sge->key, sim_key_status_text(check),
					  sge->length, sge->address);
			return STATUS_INVALID_LKEY;
		}
		sgl[i] = (struct sge){ address + skipped, MIN(length, sge->length - skipped) };
		prefix -= skipped;
		length -= sgl[i].length;
	}
	return length || prefix ? STATUS_TOO_LONG : STATUS_OK;
}

static void build_recv_cqe(struct engine *engine, const struct work_request *wr, const struct target *target,
			   struct cqe *cqe)
{
	const struct card *source = wr->qp->card;

	*cqe = (struct cqe){
		.status = wr->faults.recv_status,
		.flags = CQE_RECV_QUEUE,
		.qpn = target->qp->obj.index,
		.length = wr->length + (target->qp->datagram ? UD_PREFIX : 0),
		.source_ahn = sim_ah_reverse_lookup(engine->model, target->card, target->qp, source),
		.source_qpn = wr->qp->obj.index,
	};
	if (unlikely(wr->faults.hides_ah))
		cqe->source_ahn = UNKNOWN_AH;
	if (wr->wqe.kind & WQE_HAS_IMM) {
		cqe->flags |= CQE_HAS_IMM;
		cqe->immediate = wr->wqe.immediate;
	}
	if (wr->op != SRDLAB_OP_SEND) {
		cqe->flags |= WIRE_WRITE << CQE_OP_SHIFT;
		cqe->length_high = wr->length >> 16;
	}
}

/* Before the commit, so that counters and trace never lag behind what the receiver can see. */
static void account_for_send(struct engine *engine, struct work_request *wr, const struct target *target,
			     const struct inbox_entry *entry)
{
	struct qp_counters *counters =
		sim_fabric_element(engine->fabric, &target->card->qp_counters, target->qp->obj.index);
	/* Reading back from the inbox entry would wait until its line has come from the receiver's cache. */
	const bool same_in_wqe = sim_wr_is_inline(wr) && !wr->faults.corrupt_bytes;
	const uint8_t *payload = same_in_wqe ? wr->wqe.bytes : entry->payload;

	wr->packet_type = sim_wr_packet_type(wr, payload);
	if (wr->packet_type)
		sim_counter_add_exclusive(&wr->qp->counters->delivered_by_type[wr->packet_type], 1);
	sim_count_packet(&counters->received, wr->length);
	sim_trace_outcome(engine, wr, STATUS_OK, payload);
}

/* What the sender hears of a receive that ends with this status. */
static enum status status_for_sender(enum status recv_status)
{
	if (recv_status == STATUS_OK)
		return STATUS_OK;
	return recv_status == STATUS_TOO_LONG ? STATUS_SHORT_RECEIVE : STATUS_BAD_RESPONSE;
}

/* Fills the inbox entry, under the inbox lock. Returns the status of the sender's completion. */
static enum status stage_recv(struct engine *engine, struct work_request *wr, const struct target *target,
			      struct inbox_entry *entry)
{
	struct cqe *cqe = &entry->recv.cqe;
	struct recv_wqe recv;

	build_recv_cqe(engine, wr, target, cqe);
	entry->kind = INBOX_RECV;
	entry->source_card = wr->qp->card->index;
	entry->packet_type = 0;
	entry->rq_consumed = target->qp->rq_consumed;
	entry->recvs_consumed = target->qp->recvs_consumed;
	entry->recv.payload_length = 0;
	if (wr->op != SRDLAB_OP_SEND && target->qp->unsolicited_write_recv) {
		cqe->flags |= CQE_UNSOLICITED;
		return status_for_sender(cqe->status);
	}

	if (wr->faults.force_rnr || !peek_recv_wqe(engine->model, target, &recv))
		return STATUS_RNR;
	cqe->id = recv.id;
	entry->rq_consumed += recv.count;
	entry->recvs_consumed++;
	if (wr->op != SRDLAB_OP_SEND || unlikely(wr->faults.recv_status))
		return status_for_sender(cqe->status);

	cqe->status = resolve_recv_sgl(engine, target, &recv, wr->length, entry->recv.sgl);
	if (cqe->status != STATUS_OK)
		return status_for_sender(cqe->status);
	if (!sim_payload_read(engine, wr, 0, entry->payload, wr->length))
		return STATUS_INVALID_LKEY;
	if (unlikely(wr->faults.corrupt_bytes))
		sim_payload_corrupt(wr, 0, entry->payload, wr->length);
	account_for_send(engine, wr, target, entry);
	entry->packet_type = wr->packet_type;
	entry->recv.payload_length = wr->length;
	return STATUS_OK;
}

bool sim_rq_deliver(struct engine *engine, struct work_request *wr)
{
	struct target target, locked;
	struct inbox_entry *entry;
	enum status status;

	if (!sim_wire_find_target(engine, wr, &target))
		return sim_wire_nak(engine, wr, STATUS_BAD_DEST_QP);
	entry = sim_wire_reserve(engine, &target, wr->op == SRDLAB_OP_SEND ? wr->length : 0);
	if (!entry)
		return sim_wr_wait(wr, SRDLAB_WAIT_ROOM, 0);

	/* The QP may have gone meanwhile. Only the inbox lock keeps it in place. */
	if (sim_wire_find_target(engine, wr, &locked) && locked.process == target.process)
		status = stage_recv(engine, wr, &target, entry);
	else
		status = STATUS_BAD_DEST_QP;

	if (status == STATUS_OK || status == STATUS_SHORT_RECEIVE || status == STATUS_BAD_RESPONSE)
		sim_wire_commit(engine, &target, entry);
	else
		sim_inbox_unlock(target.inbox);

	if (status == STATUS_OK)
		return sim_wr_finish(wr, STATUS_OK);
	/* The sender could not read its buffer, which it learns of even for a datagram. */
	if (unlikely(status == STATUS_INVALID_LKEY)) {
		sim_trace_outcome(engine, wr, status, NULL);
		return sim_wr_finish(wr, status);
	}
	return status == STATUS_RNR ? sim_wire_rnr_nak(engine, wr) : sim_wire_nak(engine, wr, status);
}

static bool scatter(struct engine *engine, const struct qp *qp, const struct inbox_entry *entry)
{
	const uint8_t *from = entry->payload, *end = from + entry->recv.payload_length;

	for (const struct sge *sge = entry->recv.sgl; from < end; from += sge->length, sge++) {
		if (sge->length && unlikely(!sim_dma_write(sge->address, from, sge->length, engine->copy_by_syscall))) {
			sim_report_misuse(engine, &(struct misuse_site){ qp->card, qp, entry->recvs_consumed, true },
					  MISUSE_BUFFER_UNMAPPED, "its buffer at %#lx can no longer be written",
					  (uint64_t)sge->address);
			return false;
		}
	}
	return true;
}

/*
 * Programs use thousands of receive buffers in turn, so the next is not in the cache, nor is what they keep just before
 * it. Even a prefetch stalls for the page walk, so it is put off until no completion is waiting behind it.
 */
void sim_rq_prefetch(struct engine *engine)
{
	const struct qp *qp = engine->prefetch_qp;
	const uint64_t start = rq_at(engine->model, qp->card, qp, engine->prefetch_position)->address;

	engine->prefetch_qp = NULL;
	for (int offset = -PREFETCH_BYTES_BEFORE; offset < PREFETCH_BYTES_AFTER; offset += CACHE_LINE)
		prefetch_to_write(as_pointer(start + offset));
}

void sim_rq_place(struct engine *engine, const struct inbox_entry *entry)
{
	const struct card *source = &engine->model->cards[entry->source_card];
	struct qp *qp = sim_object_at(engine->model, &engine->model->cards[entry->card], OBJECT_QP, entry->qpn);
	struct cqe cqe = entry->recv.cqe;
	const bool write = cqe.flags & WIRE_WRITE << CQE_OP_SHIFT;

	if (!scatter(engine, qp, entry))
		cqe.status = STATUS_INVALID_LKEY;
	sim_qp_log_packet(
		qp, (struct recent_packet){
			    .length = write ? (uint32_t)cqe.length_high << 16 | cqe.length : entry->recv.payload_length,
			    .peer_card = entry->source_card,
			    .peer_qpn = cqe.source_qpn,
			    .op = write ? SRDLAB_OP_WRITE_IMM : SRDLAB_OP_SEND,
			    .type = entry->packet_type,
			    .status = cqe.status,
			    .received = true,
		    });
	if (cqe.source_ahn == UNKNOWN_AH && qp->recv_cq->with_sgid && !write)
		memcpy(cqe.source_gid, source->gid, sizeof(cqe.source_gid));
	sim_cq_write(engine, qp, &cqe, entry->recvs_consumed);
	if (engine->prefetch_qp)
		sim_rq_prefetch(engine);
	engine->prefetch_qp = qp->rq_depth ? qp : NULL;
	engine->prefetch_position = entry->rq_consumed + PREFETCH_DISTANCE;
}

void sim_rq_flush(struct engine *engine, struct qp *qp)
{
	const struct target self = { qp->card, qp, engine->self, engine->inbox };
	struct recv_wqe recv;

	while (peek_recv_wqe(engine->model, &self, &recv)) {
		const struct cqe cqe = {
			.id = recv.id, .status = STATUS_FLUSHED, .flags = CQE_RECV_QUEUE, .qpn = qp->obj.index
		};

		qp->rq_consumed += recv.count;
		sim_cq_write(engine, qp, &cqe, ++qp->recvs_consumed);
	}
}

uint32_t sim_rq_count_posted(struct model *model, const struct card *card, const struct qp *qp)
{
	uint16_t position = qp->rq_consumed;
	const uint16_t end = rq_doorbell(model, card, qp);
	struct recv_wqe recv;
	uint32_t posted = 0;

	for (; qp->rq_depth && position != end; position += recv.count, posted++)
		read_recv_wqe(model, card, qp, position, end, &recv);
	return posted;
}
