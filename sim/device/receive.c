/*
 * Receive queues. The sender's process does all that decides the outcome, so a send completes while the receiver
 * sleeps:
 *
 *     sender                                       receiver
 *     take the next receive, check keys and size
 *     stage payload and CQE in the inbox  ------>  at its next poll, command or tick:
 *     complete                                     copy the payload out, write the CQE
 */
#include <infiniband/verbs.h>

#include "device/engine.h"
#include "device/memory.h"
#include "device/misuse.h"
#include "device/packets.h"
#include "trace/trace.h"

/* How many descriptors ahead a buffer is fetched into the cache, and how much around its start. */
#define WARM_DISTANCE 2
#define WARM_BYTES_BEFORE (4 * CACHE_LINE)
#define WARM_BYTES_AFTER (2 * CACHE_LINE)

struct receive {
	uint16_t id, count;
	struct wqe_buffer buffers[MAX_RECV_SGE];
};

static uint16_t rq_rung(struct fabric *fabric, const struct card *card, const struct qp *qp)
{
	return load_acquire(&((const struct qp_doorbells *)qp_memory(fabric, card, qp))->rq);
}

static const struct rx_desc *rq_at(struct fabric *fabric, const struct card *card, const struct qp *qp,
				   uint16_t position)
{
	return (const struct rx_desc *)(qp_memory(fabric, card, qp) + card->rq_offset) +
	       (position & (qp->rq_depth - 1));
}

/* Reads the receive that starts at a position before the end. */
static void read_receive(struct fabric *fabric, const struct card *card, const struct qp *qp, uint16_t position,
			 uint16_t end, struct receive *receive)
{
	const struct rx_desc *desc;

	receive->id = rq_at(fabric, card, qp, position)->id;
	receive->count = 0;
	do {
		desc = rq_at(fabric, card, qp, position++);
		receive->buffers[receive->count++] =
			(struct wqe_buffer){ desc->length, desc->key_and_flags & KEY_MASK, desc->address };
	} while (!(desc->key_and_flags & RX_DESC_LAST) && position != end && receive->count < MAX_RECV_SGE);
}

bool receive_is_posted(struct fabric *fabric, const struct target *target)
{
	return target->qp->rq_depth && rq_rung(fabric, target->card, target->qp) != target->qp->rq_taken;
}

/* Under the inbox lock. The doorbell is on the receiver's cache line, so it is read only when it has to be. */
static bool peek_receive(struct fabric *fabric, const struct target *target, struct receive *receive)
{
	struct qp *qp = target->qp;

	if (qp->rq_rung_seen == qp->rq_taken)
		qp->rq_rung_seen = rq_rung(fabric, target->card, qp);
	if (qp->rq_rung_seen == qp->rq_taken || !qp->rq_depth)
		return false;
	read_receive(fabric, target->card, qp, qp->rq_taken, qp->rq_rung_seen, receive);
	__builtin_prefetch(rq_at(fabric, target->card, qp, qp->rq_taken + CACHE_LINE / sizeof(struct rx_desc)));
	return true;
}

/* Works out where the payload goes, and returns the receive's status. */
static enum status plan_scatter(struct engine *engine, const struct target *target, const struct receive *receive,
				uint32_t length, struct span *parts)
{
	uint32_t prefix = target->qp->datagram ? UD_PREFIX : 0;

	for (uint32_t i = 0; i < receive->count && (length || prefix); i++) {
		const struct wqe_buffer *buffer = &receive->buffers[i];
		const uint32_t skipped = MIN(prefix, buffer->length);
		uint64_t address = 0;
		const enum key_verdict verdict = buffer->length ? mr_resolve(engine->fabric, target->card, target->qp,
									     buffer, IBV_ACCESS_LOCAL_WRITE, &address) :
								  KEY_OK;

		if (verdict != KEY_OK) {
			misuse(engine,
			       &(struct culprit){ target->card, target->qp, target->qp->receives_taken + 1, true },
			       verdict == KEY_STALE ? MISUSE_MR_DESTROYED : MISUSE_BAD_KEY,
			       "lkey %#x %s (%u bytes at %#lx)", buffer->key, key_verdict_text(verdict), buffer->length,
			       buffer->address);
			return STATUS_INVALID_LKEY;
		}
		parts[i] = (struct span){ address + skipped, MIN(length, buffer->length - skipped) };
		prefix -= skipped;
		length -= parts[i].length;
	}
	return length || prefix ? STATUS_TOO_LONG : STATUS_OK;
}

static void describe_arrival(struct engine *engine, const struct request *request, const struct target *target,
			     struct cqe *cqe)
{
	const struct card *source = request->qp->card;

	*cqe = (struct cqe){
		.flags = CQE_RECV_QUEUE,
		.qpn = target->qp->slot.index,
		.length = request->length + (target->qp->datagram ? UD_PREFIX : 0),
		.source_ahn = ah_reverse(engine->fabric, target->card, target->qp, source),
		.source_qpn = request->qp->slot.index,
	};
	if (request->wqe.kind & WQE_HAS_IMM) {
		cqe->flags |= CQE_HAS_IMM;
		cqe->immediate = request->wqe.immediate;
	}
	if (request->op != SRDLAB_OP_SEND) {
		cqe->flags |= WIRE_WRITE << CQE_OP_SHIFT;
		cqe->length_high = request->length >> 16;
	}
}

/* Before the commit, so that counters and trace never lag behind what the receiver can see. */
static void account_for_send(struct engine *engine, struct request *request, const struct target *target,
			     const struct record *record)
{
	struct tally *there = array_at(engine->fabric, &target->card->tallies, target->qp->slot.index);
	/* Reading back from the record would wait until its line has come from the receiver's cache. */
	const bool same_in_wqe = request_is_inline(request) && !request->faults.corrupt_bytes;
	const uint8_t *payload = same_in_wqe ? request->wqe.bytes : record->payload;

	request->packet_type = target->qp->datagram ? 0 : packet_type_of(payload, request->length);
	if (request->packet_type)
		tally_add(&request->qp->tally->delivered_by_type[request->packet_type], 1);
	tally_packet(&there->received, request->length);
	trace_request(engine, request, STATUS_OK, payload);
}

/* Fills the record under the inbox lock, and returns what the sender is told. */
static enum status stage(struct engine *engine, struct request *request, const struct target *target,
			 struct record *record)
{
	struct cqe *cqe = &record->arrival.cqe;
	struct receive receive;

	describe_arrival(engine, request, target, cqe);
	record->kind = RECORD_ARRIVAL;
	record->source_card = request->qp->card->index;
	record->packet_type = 0;
	record->rq_taken = target->qp->rq_taken;
	record->receives_taken = target->qp->receives_taken;
	record->arrival.payload_length = 0;
	if (request->op != SRDLAB_OP_SEND && target->qp->unsolicited_write_recv) {
		cqe->flags |= CQE_UNSOLICITED;
		return STATUS_OK;
	}

	if (request->faults.no_receive || !peek_receive(engine->fabric, target, &receive))
		return STATUS_RNR;
	cqe->id = receive.id;
	record->rq_taken += receive.count;
	record->receives_taken++;
	if (request->op != SRDLAB_OP_SEND)
		return STATUS_OK;

	cqe->status = plan_scatter(engine, target, &receive, request->length, record->arrival.parts);
	if (cqe->status != STATUS_OK)
		return cqe->status == STATUS_TOO_LONG ? STATUS_SHORT_RECEIVE : STATUS_BAD_RESPONSE;
	if (!payload_read(engine, request, 0, record->payload, request->length))
		return STATUS_INVALID_LKEY;
	if (unlikely(request->faults.corrupt_bytes))
		payload_corrupt(request, 0, record->payload, request->length);
	account_for_send(engine, request, target, record);
	record->packet_type = request->packet_type;
	record->arrival.payload_length = request->length;
	return STATUS_OK;
}

bool receive_deliver(struct engine *engine, struct request *request)
{
	struct target target, locked;
	struct record *record;
	enum status status;

	if (!target_find(engine, request, &target))
		return target_reject(engine, request, STATUS_BAD_DEST_QP);
	record = target_reserve(engine, &target, request->op == SRDLAB_OP_SEND ? request->length : 0);
	if (!record)
		return request_wait(request, SRDLAB_WAIT_ROOM, 0);

	/* Only under the lock is the QP sure to stay. */
	if (target_find(engine, request, &locked) && locked.process == target.process)
		status = stage(engine, request, &target, record);
	else
		status = STATUS_BAD_DEST_QP;

	if (status == STATUS_OK || status == STATUS_SHORT_RECEIVE || status == STATUS_BAD_RESPONSE)
		target_commit(engine, &target, record);
	else
		inbox_unlock(target.process);

	if (status == STATUS_OK)
		return request_end(request, STATUS_OK);
	return status == STATUS_RNR ? target_refuse(engine, request) : target_reject(engine, request, status);
}

/* A buffer that has been unmapped is passed over: a card would write to the pinned pages, and nobody would see it. */
static void scatter(const struct engine *engine, const struct record *record)
{
	const uint8_t *from = record->payload, *end = from + record->arrival.payload_length;

	for (const struct span *part = record->arrival.parts; from < end; from += part->length, part++)
		if (part->length)
			memory_copy(as_pointer(part->address), from, part->length, engine->careful);
}

/*
 * Thousands of buffers are used in turn, so each is far from the cache, and so is what programs keep just before it.
 * Even a prefetch waits for the page walk, so this is left until the last arrival is no longer waiting for it.
 */
void receive_warm(struct engine *engine)
{
	const struct qp *qp = engine->cold_qp;
	const uint64_t start = rq_at(engine->fabric, qp->card, qp, engine->cold_position)->address;

	engine->cold_qp = NULL;
	for (int offset = -WARM_BYTES_BEFORE; offset < WARM_BYTES_AFTER; offset += CACHE_LINE)
		prefetch_to_write(as_pointer(start + offset));
}

void receive_place(struct engine *engine, const struct record *record)
{
	const struct card *source = &engine->fabric->cards[record->source_card];
	struct qp *qp = object_at(engine->fabric, &engine->fabric->cards[record->card], OBJECT_QP, record->qpn);
	struct cqe cqe = record->arrival.cqe;
	const bool write = cqe.flags & WIRE_WRITE << CQE_OP_SHIFT;

	scatter(engine, record);
	qp_remember(qp, (struct recent_packet){
				.length = write ? (uint32_t)cqe.length_high << 16 | cqe.length :
						  record->arrival.payload_length,
				.peer_card = record->source_card,
				.peer_qpn = cqe.source_qpn,
				.op = write ? SRDLAB_OP_WRITE_IMM : SRDLAB_OP_SEND,
				.type = record->packet_type,
				.status = cqe.status,
				.received = true,
			});
	if (cqe.source_ahn == UNKNOWN_AH && qp->recv_cq->with_sgid && !write)
		memcpy(cqe.source_gid, source->gid, sizeof(cqe.source_gid));
	cq_write(engine, qp, &cqe, record->receives_taken);
	if (engine->cold_qp)
		receive_warm(engine);
	engine->cold_qp = qp->rq_depth ? qp : NULL;
	engine->cold_position = record->rq_taken + WARM_DISTANCE;
}

void receive_flush(struct engine *engine, struct qp *qp)
{
	const struct target self = { qp->card, qp, engine->self };
	struct receive receive;

	while (peek_receive(engine->fabric, &self, &receive)) {
		const struct cqe cqe = {
			.id = receive.id, .status = STATUS_FLUSHED, .flags = CQE_RECV_QUEUE, .qpn = qp->slot.index
		};

		qp->rq_taken += receive.count;
		cq_write(engine, qp, &cqe, ++qp->receives_taken);
	}
}

uint32_t receive_count_posted(struct fabric *fabric, const struct card *card, const struct qp *qp)
{
	uint16_t position = qp->rq_taken;
	const uint16_t end = rq_rung(fabric, card, qp);
	struct receive receive;
	uint32_t posted = 0;

	for (; qp->rq_depth && position != end; position += receive.count, posted++)
		read_receive(fabric, card, qp, position, end, &receive);
	return posted;
}
