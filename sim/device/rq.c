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
#include "device/inbox_lock.h"
#include "device/misuse.h"
#include "device/packet_type.h"
#include "device/tracepoints.h"

/* How many descriptors ahead a buffer is fetched into the cache, and how much around its start. */
#define PREFETCH_DISTANCE 2
#define PREFETCH_BYTES_BEFORE (4 * CACHE_LINE)
#define PREFETCH_BYTES_AFTER (2 * CACHE_LINE)

/* Every inbox entry has so much, and a copy of a constant size needs no call. */
#define LEAST_PAYLOAD_ROOM 32
_Static_assert(offsetof(struct inbox_entry, payload) + LEAST_PAYLOAD_ROOM <= INBOX_ALIGNMENT, "it must fit an entry");

/* In the place of a status: the receive's buffer is frozen. */
#define TRY_AGAIN ((enum status)UINT8_MAX)

struct recv_wqe {
	uint16_t id, count;
	struct wqe_sge sgl[MAX_RECV_SGE];
};

/* memory is the QP's. */
static uint16_t rq_doorbell(const char *memory)
{
	return load_acquire(&((const struct qp_doorbells *)memory)->rq);
}

static const struct rx_desc *rq_ring(const struct card *card, const char *memory)
{
	return (const struct rx_desc *)(memory + card->rq_offset);
}

/* Returns whether the descriptor is the last of its receive. */
static ALWAYS_INLINE bool read_desc(const struct rx_desc *desc, struct wqe_sge *sge)
{
	*sge = (struct wqe_sge){ desc->length, desc->key_and_flags & KEY_MASK, desc->address };
	return desc->key_and_flags & RX_DESC_LAST;
}

/* Gathers the descriptors of the receive at position. end is the doorbell's value, which must be beyond position. */
static ALWAYS_INLINE void read_recv_wqe(const struct rx_desc *ring, uint32_t depth, uint16_t position, uint16_t end,
					struct recv_wqe *recv)
{
	const struct rx_desc *first = &ring[position & (depth - 1)];
	bool last = read_desc(first, &recv->sgl[0]);

	recv->id = first->id;
	recv->count = 1;
	while (unlikely(!last) && ++position != end && recv->count < MAX_RECV_SGE)
		last = read_desc(&ring[position & (depth - 1)], &recv->sgl[recv->count++]);
}

bool sim_rq_has_recv(struct model *model, const struct target *target)
{
	return target->qp->rq_depth && rq_doorbell(target->qp_memory) != sim_qp_rq_cursor(target->qp).consumed;
}

/* Reads the receive at the cursor, and moves past it. The doorbell is on the receiver's cache line, so it is read
 * rarely. */
static ALWAYS_INLINE bool next_recv_wqe(const struct card *card, const struct qp *qp, const char *memory,
					union rq_cursor *cursor, struct recv_wqe *recv)
{
	const struct rx_desc *ring = rq_ring(card, memory);
	const uint16_t position = cursor->consumed;
	const uint16_t end = cursor->doorbell_seen == position ? rq_doorbell(memory) : cursor->doorbell_seen;
	const uint32_t depth = qp->rq_depth;

	if (end == position || !depth)
		return false;
	read_recv_wqe(ring, depth, position, end, recv);
	__builtin_prefetch(&ring[(position + CACHE_LINE / sizeof(*ring)) & (depth - 1)]);
	*cursor = (union rq_cursor){ { position + recv->count, end, cursor->serial + 1 } };
	return true;
}

/* A receive's number in its queue, counted from 1. */
static uint32_t recv_number(const struct qp *qp, uint32_t serial)
{
	return serial - qp->rq_first_serial;
}

static __attribute__((cold)) bool is_frozen(struct engine *engine, const struct target *target,
					    const struct recv_wqe *recv)
{
	for (uint32_t i = 0; i < recv->count; i++)
		if (sim_pages_are_frozen(target->inbox, sim_mr_slot(engine->model, target->card, recv->sgl[i].key)))
			return true;
	return false;
}

/* Works out where the payload goes, and returns the receive's status. */
static __attribute__((noinline)) enum status resolve_recv_sgl(struct engine *engine, const struct target *target,
							      const struct recv_wqe *recv, uint32_t length,
							      struct sge *sgl)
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
			const struct misuse_site site = {
				target->card, target->qp,
				recv_number(target->qp, sim_qp_rq_cursor(target->qp).serial + 1), true
			};

			if (!sim_inbox_is_still_locked(engine, target->inbox))
				return STATUS_INVALID_LKEY;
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

/* The usual case of resolve_recv_sgl(): the payload fits the first buffer, whose key is good. */
static ALWAYS_INLINE bool resolve_first_sge(struct engine *engine, const struct target *target,
					    const struct wqe_sge *sge, uint32_t length, struct sge *resolved)
{
	uint64_t address;

	if (target->qp->datagram || !length || length > sge->length ||
	    sim_mr_resolve(engine->model, target->card, target->qp, sge, IBV_ACCESS_LOCAL_WRITE, &address) != KEY_OK)
		return false;
	*resolved = (struct sge){ address, length };
	return true;
}

static ALWAYS_INLINE void build_recv_cqe(struct engine *engine, const struct work_request *wr,
					 const struct target *target, struct cqe *cqe)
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
static ALWAYS_INLINE void account_for_send(struct engine *engine, struct work_request *wr, const struct target *target,
					   const struct inbox_entry *entry)
{
	/* Reading back from the inbox entry would wait until its line has come from the receiver's cache. */
	const bool same_in_wqe = sim_wr_is_inline(wr) && !wr->faults.corrupt_bytes;
	const uint8_t *payload = same_in_wqe ? wr->wqe.bytes : entry->payload;

	wr->packet_type = sim_wr_packet_type(wr, payload);
	if (wr->packet_type)
		sim_counter_add_exclusive(&wr->qp->counters->delivered_by_type[wr->packet_type], 1);
	sim_count_packet(target->received, wr->length);
	sim_trace_outcome(engine, wr, STATUS_OK, payload);
}

/* The inbox lock was broken, so the send is delivered again. */
static __attribute__((cold)) void undo_accounting(struct engine *engine, const struct work_request *wr,
						  const struct target *target)
{
	if (wr->packet_type)
		sim_counter_add_exclusive(&wr->qp->counters->delivered_by_type[wr->packet_type], -1ULL);
	sim_counter_add_exclusive(&target->received->packets, -1ULL);
	sim_counter_add_exclusive(&target->received->bytes, -(uint64_t)wr->length);
	sim_trace_lose_last_packet(engine);
}

/* What the sender hears of a receive that ends with this status. */
static enum status status_for_sender(enum status recv_status)
{
	if (recv_status == STATUS_OK)
		return STATUS_OK;
	return recv_status == STATUS_TOO_LONG ? STATUS_SHORT_RECEIVE : STATUS_BAD_RESPONSE;
}

/* Fills the inbox entry, under the inbox lock. Returns the status of the sender's completion, or TRY_AGAIN. */
static ALWAYS_INLINE enum status stage_recv(struct engine *engine, struct work_request *wr, const struct target *target,
					    struct inbox_entry *entry, union rq_cursor *cursor)
{
	struct cqe *cqe = &entry->recv.cqe;
	struct recv_wqe recv;

	build_recv_cqe(engine, wr, target, cqe);
	entry->kind = INBOX_RECV;
	entry->source_card = wr->qp->card->index;
	entry->packet_type = 0;
	entry->recv.payload_length = 0;
	if (wr->op != SRDLAB_OP_SEND && target->qp->unsolicited_write_recv) {
		entry->rq_consumed = cursor->consumed;
		entry->rq_serial = cursor->serial;
		cqe->flags |= CQE_UNSOLICITED;
		return status_for_sender(cqe->status);
	}

	if (wr->faults.force_rnr || !next_recv_wqe(target->card, target->qp, target->qp_memory, cursor, &recv))
		return STATUS_RNR;
	cqe->id = recv.id;
	entry->rq_consumed = cursor->consumed;
	entry->rq_serial = cursor->serial;
	if (wr->op != SRDLAB_OP_SEND || unlikely(wr->faults.recv_status))
		return status_for_sender(cqe->status);

	if (unlikely(atomic_load(&target->inbox->freezes)) && is_frozen(engine, target, &recv))
		return TRY_AGAIN;
	if (unlikely(!resolve_first_sge(engine, target, recv.sgl, wr->length, entry->recv.sgl))) {
		cqe->status = resolve_recv_sgl(engine, target, &recv, wr->length, entry->recv.sgl);
		if (cqe->status != STATUS_OK)
			return status_for_sender(cqe->status);
	}
	if (sim_wr_is_inline(wr) && wr->length <= LEAST_PAYLOAD_ROOM)
		memcpy(entry->payload, wr->wqe.bytes, LEAST_PAYLOAD_ROOM);
	else if (!sim_payload_read(engine, wr, 0, entry->payload, wr->length))
		return STATUS_INVALID_LKEY;
	if (unlikely(wr->faults.corrupt_bytes))
		sim_payload_corrupt(wr, 0, entry->payload, wr->length);
	account_for_send(engine, wr, target, entry);
	entry->packet_type = wr->packet_type;
	entry->recv.payload_length = wr->length;
	return STATUS_OK;
}

static __attribute__((noinline)) bool fail_delivery(struct engine *engine, struct work_request *wr,
						    const struct target *target, struct inbox_entry *entry,
						    struct rq_step step, enum status status)
{
	const bool is_final = status != TRY_AGAIN && sim_inbox_is_still_locked(engine, target->inbox);

	if (!is_final || (status != STATUS_SHORT_RECEIVE && status != STATUS_BAD_RESPONSE))
		sim_inbox_unlock(engine, target->inbox);
	else if (!sim_wire_commit(engine, target, entry, &step))
		return sim_wire_wait_for_room(engine, wr, target);
	/* The sender could not read its buffer, which it learns of even for a datagram. */
	if (status == STATUS_INVALID_LKEY) {
		sim_trace_outcome(engine, wr, status, NULL);
		return sim_wr_finish(wr, status);
	}
	if (!is_final)
		return sim_wire_wait_for_room(engine, wr, target);
	return status == STATUS_RNR ? sim_wire_rnr_nak(engine, wr) : sim_wire_nak(engine, wr, status);
}

ALWAYS_INLINE bool sim_rq_deliver(struct engine *engine, struct work_request *wr)
{
	const struct target *target = sim_wire_look_up(engine, wr);
	struct inbox_entry *entry;
	enum status status = STATUS_BAD_DEST_QP;
	struct rq_step step = { 0 };

	if (unlikely(!target))
		return sim_wire_nak(engine, wr, STATUS_BAD_DEST_QP);
	entry = sim_wire_reserve(engine, target, wr->op == SRDLAB_OP_SEND ? wr->length : 0);
	if (unlikely(!entry))
		return sim_wire_wait_for_room(engine, wr, target);

	/* The QP may have gone meanwhile. Only the inbox lock keeps it in place. */
	if (sim_wire_target_remains(wr, target)) {
		step.cursor = &target->qp->rq_cursor;
		step.before = step.after = sim_qp_rq_cursor(target->qp);
		status = stage_recv(engine, wr, target, entry, &step.after);
	}
	if (unlikely(status != STATUS_OK))
		return fail_delivery(engine, wr, target, entry, step, status);
	if (likely(sim_wire_commit(engine, target, entry, &step)))
		return sim_wr_finish(wr, STATUS_OK);
	if (wr->op == SRDLAB_OP_SEND)
		undo_accounting(engine, wr, target);
	return sim_wire_wait_for_room(engine, wr, target);
}

static __attribute__((cold)) bool report_unwritable(struct engine *engine, const struct qp *qp,
						    const struct inbox_entry *entry, uint64_t address)
{
	sim_report_misuse(engine, &(struct misuse_site){ qp->card, qp, recv_number(qp, entry->rq_serial), true },
			  MISUSE_BUFFER_UNMAPPED, "its buffer at %#lx can no longer be written", address);
	return false;
}

/* In the QP's own process. Only for prefetching: the program may not have posted that descriptor yet. */
static uint64_t buffer_at(const struct qp *qp, uint16_t position)
{
	return rq_ring(qp->card, (const char *)qp->doorbells)[position & (qp->rq_depth - 1)].address;
}

static __attribute__((noinline)) bool scatter(struct engine *engine, const struct qp *qp,
					      const struct inbox_entry *entry)
{
	const uint8_t *from = entry->payload, *end = from + entry->recv.payload_length;

	for (const struct sge *sge = entry->recv.sgl; from < end; from += sge->length, sge++) {
		if (sge->length >= DMA_STREAM_MIN && !engine->copy_by_syscall &&
		    sim_dma_stream(as_pointer(sge->address), from, sge->length, buffer_at(qp, entry->rq_consumed)))
			continue;
		if (sge->length && !sim_dma_write(sge->address, from, sge->length, engine->copy_by_syscall))
			return report_unwritable(engine, qp, entry, sge->address);
	}
	return true;
}

static bool place_payload(struct engine *engine, const struct qp *qp, const struct inbox_entry *entry)
{
	const uint32_t length = entry->recv.payload_length;
	const struct sge *first = entry->recv.sgl;

	if (unlikely(!length || length >= DMA_STREAM_MIN || length != first->length))
		return scatter(engine, qp, entry);
	return sim_dma_write(first->address, entry->payload, length, engine->copy_by_syscall) ||
	       report_unwritable(engine, qp, entry, first->address);
}

/*
 * Programs use thousands of receive buffers in turn, so the next is not in the cache, nor is what they keep just before
 * it. Even a prefetch stalls for the page walk, so it is put off until no completion is waiting behind it.
 */
void sim_rq_prefetch(struct engine *engine)
{
	const uint64_t start = buffer_at(engine->prefetch_qp, engine->prefetch_position);

	engine->prefetch_qp = NULL;
#pragma GCC unroll 8
	for (int offset = -PREFETCH_BYTES_BEFORE; offset < PREFETCH_BYTES_AFTER; offset += CACHE_LINE)
		prefetch_to_write(as_pointer(start + offset));
}

void sim_rq_place(struct engine *engine, const struct inbox_entry *entry)
{
	struct qp *qp = sim_object_at(engine->model, &engine->model->cards[entry->card], OBJECT_QP, entry->qpn);
	const bool placed = place_payload(engine, qp, entry);
	struct cqe cqe = entry->recv.cqe;
	const bool write = cqe.flags & WIRE_WRITE << CQE_OP_SHIFT;

	if (unlikely(!placed))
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
		memcpy(cqe.source_gid, engine->model->cards[entry->source_card].gid, sizeof(cqe.source_gid));
	sim_cq_write(engine, qp, &cqe, recv_number(qp, entry->rq_serial));
	if (engine->prefetch_qp)
		sim_rq_prefetch(engine);
	engine->prefetch_qp = qp->rq_depth ? qp : NULL;
	engine->prefetch_position = entry->rq_consumed + PREFETCH_DISTANCE;
}

void sim_rq_reset(struct qp *qp)
{
	const uint32_t count = recv_number(qp, sim_qp_rq_cursor(qp).serial);

	qp->rq_first_serial = mix(qp->rq_first_serial, qp->obj.generation);
	store_relaxed(&qp->rq_cursor, ((union rq_cursor){ .serial = qp->rq_first_serial + count }).word);
}

void sim_rq_flush(struct engine *engine, struct qp *qp)
{
	union rq_cursor cursor = sim_qp_rq_cursor(qp);
	struct recv_wqe recv;

	while (next_recv_wqe(qp->card, qp, sim_qp_memory(engine->model, qp->card, qp), &cursor, &recv)) {
		const struct cqe cqe = {
			.id = recv.id, .status = STATUS_FLUSHED, .flags = CQE_RECV_QUEUE, .qpn = qp->obj.index
		};

		store_relaxed(&qp->rq_cursor, cursor.word);
		sim_cq_write(engine, qp, &cqe, recv_number(qp, cursor.serial));
	}
}

uint32_t sim_rq_count_posted(struct model *model, const struct card *card, const struct qp *qp)
{
	const char *memory = sim_qp_memory(model, card, qp);
	uint16_t position = sim_qp_rq_cursor(qp).consumed;
	const uint16_t end = rq_doorbell(memory);
	struct recv_wqe recv;
	uint32_t posted = 0;

	for (; qp->rq_depth && position != end; position += recv.count, posted++)
		read_recv_wqe(rq_ring(card, memory), qp->rq_depth, position, end, &recv);
	return posted;
}
