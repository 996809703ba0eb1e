/*
 * RDMA read and write. The initiator's process copies straight to or from the target's, a chunk at a time, checking the
 * key again for each. Where the system denies that, the chunks go through the initiator's bounce buffer:
 *
 *     initiator                                 target's thread
 *     (write: fill the bounce buffer)
 *     INBOX_COPY with a ticket   ------------>  check ticket and key, copy
 *     (read: empty it)           <------------  copy_result = ticket and status
 */
#include <errno.h>
#include <infiniband/verbs.h>

#include "device/dma.h"
#include "device/engine.h"
#include "device/flight.h"
#include "device/misuse.h"
#include "device/tracepoints.h"

/* Deregistering an MR waits for at most one copy of this size. */
#define CHUNK_SIZE (4 << 20)
#define RESULT_STATUS_BITS 8

static uint32_t access_needed(bool write)
{
	return write ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
}

static bool report_stale_target(struct engine *engine, const struct work_request *wr)
{
	const struct misuse_site site = { wr->qp->card, wr->qp, wr->sequence, false };

	return sim_mr_report_stale(engine, &site, &engine->model->cards[wr->to_card], &wr->wqe.rdma.remote, true);
}

static enum status check_target(struct engine *engine, const struct work_request *wr, const struct target *target)
{
	const struct srdlab_profile *profile = &target->card->profile;
	const struct wqe_sge *remote = &wr->wqe.rdma.remote;
	const bool write = wr->op != SRDLAB_OP_READ;
	enum key_status check;
	uint64_t address;

	if (!(write ? profile->rdma_write : profile->rdma_read) ||
	    (!write &&
	     (profile->device_id == FIRST_GENERATION) != (wr->qp->card->profile.device_id == FIRST_GENERATION)))
		return STATUS_FEATURE_MISMATCH;
	if (wr->op == SRDLAB_OP_WRITE_IMM && wr->qp->unsolicited_write_recv != target->qp->unsolicited_write_recv)
		return STATUS_FEATURE_MISMATCH;
	if (sim_ah_reverse_lookup(engine->model, target->card, target->qp, wr->qp->card) == UNKNOWN_AH)
		return STATUS_UNKNOWN_PEER;

	check = sim_mr_resolve(engine->model, target->card, target->qp, remote, access_needed(write), &address);
	if (check == KEY_OK)
		return STATUS_OK;
	if (check == KEY_PAGES_REPLACED && report_stale_target(engine, wr))
		return STATUS_BAD_ADDRESS;
	report_wr_misuse(engine, wr, MISUSE_BAD_KEY, "rkey %#x %s on node %u (%u bytes at %#lx)", remote->key,
			 sim_key_status_text(check), target->card->node, remote->length, remote->address);
	return STATUS_BAD_ADDRESS;
}

bool sim_rdma_accept(struct engine *engine, struct work_request *wr)
{
	struct target target;
	enum status status;

	if (!sim_wire_find_target(engine, wr, &target))
		return sim_wire_nak(engine, wr, STATUS_BAD_DEST_QP);
	status = check_target(engine, wr, &target);
	if (status != STATUS_OK)
		return sim_wire_nak(engine, wr, status);
	if (wr->op == SRDLAB_OP_WRITE_IMM && !target.qp->unsolicited_write_recv &&
	    (wr->faults.force_rnr || !sim_rq_has_recv(engine->model, &target)))
		return sim_wire_rnr_nak(engine, wr);

	/* A write that lost its receive to another sender at the last moment has only its immediate left to deliver. */
	if (wr->target_generation == target.qp->obj.generation) {
		wr->state = WR_PLACED;
		return true;
	}
	sim_trace_outcome(engine, wr, STATUS_OK, NULL);
	wr->target_generation = target.qp->obj.generation;
	wr->copied = 0;
	wr->copy_end = wr->length;
	if (unlikely(wr->leg))
		sim_flight_cut(engine, wr);
	wr->state = WR_ACCEPTED;
	return true;
}

static struct wqe_sge next_chunk(const struct work_request *wr, uint32_t limit)
{
	const struct wqe_sge *remote = &wr->wqe.rdma.remote;

	return (struct wqe_sge){ MIN(limit, wr->copy_end - wr->copied), remote->key, remote->address + wr->copied };
}

/*
 * Returns 0, ESRCH, EACCES if the key has stopped working, or EPERM if the chunk must go through the target's inbox.
 * That is so where the system denies the copy, an earlier send to the same bytes is still staged, the target is
 * replacing pages, or a buffer is protected: each process can get past its own protection.
 */
static int copy_directly(struct engine *engine, struct work_request *wr, const struct target *target)
{
	const struct wqe_sge chunk = next_chunk(wr, CHUNK_SIZE);
	const bool write = wr->op != SRDLAB_OP_READ;
	uint64_t address;
	int error = EPERM;

	if (target->process->pid_namespace != engine->self->pid_namespace || wr->faults.corrupt_bytes)
		return EPERM;
	sim_hazard_set(engine->fabric, engine->self, sim_mr_slot(engine->model, target->card, chunk.key));
	if (load_acquire(&target->inbox->freezes))
		error = EPERM;
	else if (sim_mr_resolve(engine->model, target->card, target->qp, &chunk, access_needed(write), &address) !=
		 KEY_OK)
		error = EACCES;
	else if (!sim_inbox_overlaps(engine->model, target->inbox, address, chunk.length))
		error = sim_dma_copy_remote(load_relaxed(&target->process->tid), address,
					    as_pointer(wr->sgl[0].address + wr->copied), chunk.length, write);
	sim_hazard_clear(engine->self);
	if (!error)
		wr->copied += chunk.length;
	return error == EFAULT ? EPERM : error;
}

void sim_rdma_abandon_copy(struct engine *engine, const struct work_request *wr)
{
	if (engine->bounce_owner != wr)
		return;
	engine->bounce_owner = NULL;
	atomic_fetch_add(&engine->inbox->copy_ticket, 1);
	sim_hazard_wait(engine->fabric, engine->inbox);
}

static bool ask_target_to_copy(struct engine *engine, struct work_request *wr, const struct target *target)
{
	const struct wqe_sge chunk = next_chunk(wr, BOUNCE_SIZE);
	uint8_t *bounce = sim_bounce_buffer(engine->model, engine->number);
	const bool write = wr->op != SRDLAB_OP_READ;
	struct inbox_entry *entry;

	if (engine->bounce_owner)
		return sim_wr_wait(wr, SRDLAB_WAIT_COPY, 0);
	if (write) {
		if (!sim_payload_read(engine, wr, wr->copied, bounce, chunk.length))
			return sim_wr_finish(wr, STATUS_INVALID_LKEY);
		sim_payload_corrupt(wr, wr->copied, bounce, chunk.length);
	}
	entry = sim_wire_reserve(engine, target, 0);
	if (!entry)
		return sim_wr_wait(wr, SRDLAB_WAIT_ROOM, 0);

	engine->bounce_owner = wr;
	entry->kind = INBOX_COPY;
	entry->copy.remote = chunk;
	entry->copy.write = write;
	entry->copy.initiator = engine->number;
	entry->copy.ticket = atomic_fetch_add(&engine->inbox->copy_ticket, 1) + 1;
	sim_wire_commit(engine, target, entry);
	return sim_wr_wait(wr, SRDLAB_WAIT_COPY, 0);
}

void sim_rdma_serve_copy(struct engine *engine, const struct inbox_entry *entry)
{
	struct model *model = engine->model;
	struct inbox *initiator = sim_inbox_by_number(model, entry->copy.initiator);
	const struct card *card = &model->cards[entry->card];
	const struct qp *qp = sim_object_find(model, card, OBJECT_QP, entry->qpn);
	const struct wqe_sge *chunk = &entry->copy.remote;
	uint8_t *bounce = sim_bounce_buffer(model, entry->copy.initiator);
	const bool write = entry->copy.write;
	enum status status = STATUS_BAD_DEST_QP;
	uint64_t address;

	sim_hazard_set(&model->fabric, engine->self, initiator);
	if (atomic_load(&initiator->copy_ticket) == entry->copy.ticket) {
		if (qp && load_relaxed(&qp->obj.owner) == engine->number) {
			const bool copied =
				sim_mr_resolve(model, card, qp, chunk, access_needed(write), &address) == KEY_OK &&
				(write ? sim_dma_write(address, bounce, chunk->length, true) :
					 sim_dma_read(bounce, address, chunk->length, true));

			status = copied ? STATUS_OK : STATUS_BAD_ADDRESS;
		}
		store_release(&initiator->copy_result, entry->copy.ticket << RESULT_STATUS_BITS | status);
	}
	sim_hazard_clear(engine->self);
	sim_process_wake_if_asked(sim_process_by_number(engine->fabric, entry->copy.initiator));
}

static bool copy_is_done(const struct engine *engine)
{
	return load_acquire(&engine->inbox->copy_result) >> RESULT_STATUS_BITS ==
	       load_relaxed(&engine->inbox->copy_ticket);
}

/* A key that was deregistered during the transfer is the target's right, and no misuse. */
static void report_failed_chunk(struct engine *engine, const struct work_request *wr)
{
	struct target target;
	uint64_t address;

	if (!report_stale_target(engine, wr) && sim_wire_find_target(engine, wr, &target) &&
	    sim_mr_resolve(engine->model, target.card, target.qp, &wr->wqe.rdma.remote,
			   access_needed(wr->op != SRDLAB_OP_READ), &address) == KEY_OK)
		report_wr_misuse(engine, wr, MISUSE_BUFFER_UNMAPPED,
				 "the buffer at %#lx on node %u is registered, but can no longer be reached", address,
				 target.card->node);
}

static enum status collect_copy(struct engine *engine, struct work_request *wr)
{
	const enum status status = (uint8_t)load_relaxed(&engine->inbox->copy_result);
	const uint32_t length = next_chunk(wr, BOUNCE_SIZE).length;
	uint8_t *bounce = sim_bounce_buffer(engine->model, engine->number);

	engine->bounce_owner = NULL;
	if (status == STATUS_BAD_ADDRESS)
		report_failed_chunk(engine, wr);
	if (status != STATUS_OK)
		return status;
	if (wr->op == SRDLAB_OP_READ) {
		sim_payload_corrupt(wr, wr->copied, bounce, length);
		if (!sim_dma_write(wr->sgl[0].address + wr->copied, bounce, length, true)) {
			report_wr_misuse(engine, wr, MISUSE_BUFFER_UNMAPPED,
					 "its buffer at %#lx can no longer be written", (uint64_t)wr->sgl[0].address);
			return STATUS_INVALID_LKEY;
		}
	}
	wr->copied += length;
	return STATUS_OK;
}

static void count_transfer(struct engine *engine, const struct work_request *wr)
{
	struct card *initiator = wr->qp->card, *target = &engine->model->cards[wr->to_card];
	const bool read = wr->op == SRDLAB_OP_READ;
	struct card *from = read ? target : initiator, *to = read ? initiator : target;
	const uint64_t packets = MAX(1, howmany((uint64_t)wr->length, from->profile.mtu));

	counter_add(from, tx_pkts, packets);
	counter_add(from, tx_bytes, wr->length);
	counter_add(to, rx_pkts, packets);
	counter_add(to, rx_bytes, wr->length);
	if (read) {
		counter_add(initiator, rdma_read_bytes, wr->length);
		counter_add(target, rx_pkts, 1);
		counter_add(target, rdma_read_resp_bytes, wr->length);
	} else {
		counter_add(initiator, rdma_write_bytes, wr->length);
		counter_add(target, rdma_write_recv_bytes, wr->length);
	}
}

bool sim_rdma_copy(struct engine *engine, struct work_request *wr)
{
	struct target target;

	if (unlikely(wr->wait.queued) && !sim_payload_find_again(engine, wr, wr->sgl)) {
		sim_rdma_abandon_copy(engine, wr);
		return sim_wire_nak(engine, wr, STATUS_INVALID_LKEY);
	}
	if (engine->bounce_owner == wr && copy_is_done(engine)) {
		const enum status status = collect_copy(engine, wr);

		if (status != STATUS_OK)
			return sim_wire_nak(engine, wr, status);
	}
	while (wr->copied < wr->copy_end) {
		int error = ESRCH;

		if (sim_wire_find_target(engine, wr, &target))
			error = engine->bounce_owner == wr ? EPERM : copy_directly(engine, wr, &target);
		if (error == EPERM)
			return ask_target_to_copy(engine, wr, &target);
		if (error == EACCES)
			report_stale_target(engine, wr);
		if (error) {
			sim_rdma_abandon_copy(engine, wr);
			return sim_wire_nak(engine, wr, error == ESRCH ? STATUS_BAD_DEST_QP : STATUS_BAD_ADDRESS);
		}
	}
	if (unlikely(wr->leg) && wr->pieces.bytes_left)
		return sim_flight_next_piece(engine, wr);
	count_transfer(engine, wr);
	wr->state = WR_PLACED;
	return true;
}
