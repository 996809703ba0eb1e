/*
 * RDMA read and write. The initiator's process copies straight to or from the target's, a chunk at a time, checking the
 * key again for each. Where the system denies that, the chunks go through a bounce buffer of the initiator's:
 *
 *     initiator                                 target's thread
 *     (write: fill the bounce buffer)
 *     INBOX_COPY with a ticket   ------------>  check ticket and key, copy
 *     (read: empty it)           <------------  a status, in the bounce buffer
 */
#include <errno.h>
#include <infiniband/verbs.h>

#include "device/bounce.h"
#include "device/dma.h"
#include "device/engine.h"
#include "device/flight.h"
#include "device/inbox_lock.h"
#include "device/misuse.h"
#include "device/tracepoints.h"

/* Deregistering an MR waits for at most one copy of this size. */
#define CHUNK_SIZE (4 << 20)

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
	const struct mr *mr = sim_mr_slot(engine->model, target->card, chunk.key);
	struct shared_iovec *remote = &engine->self->remote_iov;
	const bool write = wr->op != SRDLAB_OP_READ;
	int error = EPERM;

	if (target->process->pid_namespace != engine->self->pid_namespace || wr->faults.corrupt_bytes)
		return EPERM;
	sim_hazard_begin_copy(engine->fabric, engine->self, mr, chunk.length);
	if (sim_pages_are_frozen(target->inbox, mr))
		error = EPERM;
	else if (sim_mr_resolve(engine->model, target->card, target->qp, &chunk, access_needed(write),
				&remote->address) != KEY_OK)
		error = EACCES;
	else if (!sim_inbox_overlaps(engine->model, target->inbox, remote->address, chunk.length))
		error = sim_dma_copy_remote(load_relaxed(&target->process->tid), remote,
					    as_pointer(wr->sgl[0].address + wr->copied), chunk.length, write);
	sim_hazard_clear(&engine->self->hazard);
	if (!error)
		wr->copied += chunk.length;
	/* If the target has called the copy off, the next attempt finds the reason. */
	if (error == EFAULT)
		return load_relaxed(&remote->length) ? EPERM : 0;
	return error;
}

static bool stage_chunk(struct engine *engine, const struct work_request *wr, const struct target *target,
			struct wqe_sge chunk)
{
	struct inbox_entry *entry = sim_wire_reserve(engine, target, 0);

	if (!entry)
		return false;
	if (sim_pages_are_frozen(target->inbox, sim_mr_slot(engine->model, target->card, chunk.key))) {
		sim_inbox_unlock(engine, target->inbox);
		return false;
	}
	entry->kind = INBOX_COPY;
	entry->copy.remote = chunk;
	entry->copy.write = wr->op != SRDLAB_OP_READ;
	entry->copy.initiator = engine->number;
	entry->copy.initiator_tid = load_relaxed(&engine->self->tid);
	entry->copy.bounce_offset = (const char *)wr->bounce - (const char *)engine->fabric;
	entry->copy.ticket = load_relaxed(&wr->bounce->ticket);
	return sim_wire_commit(engine, target, entry, NULL);
}

static bool ask_target_to_copy(struct engine *engine, struct work_request *wr, const struct target *target)
{
	const struct wqe_sge chunk = next_chunk(wr, BOUNCE_SIZE);

	if (wr->bounce || !sim_bounce_take(engine, wr, target->owner))
		return sim_wr_wait(wr, SRDLAB_WAIT_COPY, 0);
	if (wr->op != SRDLAB_OP_READ) {
		if (!sim_payload_read(engine, wr, wr->copied, wr->bounce->data, chunk.length)) {
			sim_bounce_release(engine, wr);
			return sim_wr_finish(wr, STATUS_INVALID_LKEY);
		}
		sim_payload_corrupt(wr, wr->copied, wr->bounce->data, chunk.length);
	}
	if (stage_chunk(engine, wr, target, chunk))
		return sim_wr_wait(wr, SRDLAB_WAIT_COPY, 0);
	sim_bounce_release(engine, wr);
	return sim_wire_wait_for_room(engine, wr, target);
}

static enum status copy_chunk(struct engine *engine, const struct inbox_entry *entry, struct bounce *bounce)
{
	const struct card *card = &engine->model->cards[entry->card];
	const struct qp *qp = sim_object_find(engine->model, card, OBJECT_QP, entry->qpn);
	const struct wqe_sge *chunk = &entry->copy.remote;
	const bool write = entry->copy.write;
	uint64_t address;

	if (!qp || load_relaxed(&qp->obj.owner) != engine->number)
		return STATUS_BAD_DEST_QP;
	if (sim_mr_resolve(engine->model, card, qp, chunk, access_needed(write), &address) != KEY_OK)
		return STATUS_BAD_ADDRESS;
	if (write)
		return sim_dma_write(address, bounce->data, chunk->length, true) ? STATUS_OK : STATUS_BAD_ADDRESS;
	return sim_dma_read(bounce->data, address, chunk->length, true) ? STATUS_OK : STATUS_BAD_ADDRESS;
}

void sim_rdma_serve_copy(struct engine *engine, const struct inbox_entry *entry)
{
	struct bounce *bounce = sim_bounce_open(engine, entry);

	if (bounce) {
		bounce->status = copy_chunk(engine, entry, bounce);
		store_release(&bounce->is_answered, true);
	}
	sim_hazard_clear(&engine->self->hazard);
	sim_process_wake_if_asked(sim_process_by_number(engine->fabric, entry->copy.initiator));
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
	const enum status status = wr->bounce->status;
	const uint32_t length = next_chunk(wr, BOUNCE_SIZE).length;
	uint8_t *bounce = wr->bounce->data;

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
		sim_bounce_release(engine, wr);
		return sim_wire_nak(engine, wr, STATUS_INVALID_LKEY);
	}
	if (wr->bounce && load_acquire(&wr->bounce->is_answered)) {
		const enum status status = collect_copy(engine, wr);

		sim_bounce_release(engine, wr);
		if (status != STATUS_OK)
			return sim_wire_nak(engine, wr, status);
	}
	while (wr->copied < wr->copy_end) {
		int error = ESRCH;

		if (sim_wire_find_target(engine, wr, &target))
			error = wr->bounce ? EPERM : copy_directly(engine, wr, &target);
		if (error == EPERM)
			return ask_target_to_copy(engine, wr, &target);
		if (error == EACCES)
			report_stale_target(engine, wr);
		if (error) {
			sim_bounce_release(engine, wr);
			return sim_wire_nak(engine, wr, error == ESRCH ? STATUS_BAD_DEST_QP : STATUS_BAD_ADDRESS);
		}
	}
	if (unlikely(wr->leg) && wr->pieces.bytes_left)
		return sim_flight_next_piece(engine, wr);
	count_transfer(engine, wr);
	wr->state = WR_PLACED;
	return true;
}
