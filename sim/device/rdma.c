/*
 * RDMA read and write. The initiator's process copies straight to or from the target's, a piece at a time, checking the
 * key again for each. Where the system denies that, the pieces go through the initiator's bounce buffer:
 *
 *     initiator                                 target's thread
 *     (write: fill the bounce buffer)
 *     RECORD_COPY with a ticket  ------------>  check ticket and key, copy
 *     (read: empty it)           <------------  copy_result = ticket and status
 */
#include <errno.h>
#include <infiniband/verbs.h>

#include "device/engine.h"
#include "device/memory.h"
#include "device/misuse.h"
#include "trace/trace.h"

/* The longest that a deregistration has to wait for. */
#define PIECE_SIZE (4 << 20)
#define RESULT_STATUS_BITS 8

static uint32_t access_needed(bool write)
{
	return write ? IBV_ACCESS_REMOTE_WRITE : IBV_ACCESS_REMOTE_READ;
}

static enum status check_target(struct engine *engine, const struct request *request, const struct target *target)
{
	const struct srdlab_profile *profile = &target->card->profile;
	const struct wqe_buffer *remote = &request->wqe.rdma.remote;
	const bool write = request->op != SRDLAB_OP_READ;
	enum key_verdict verdict;
	uint64_t address;

	if (!(write ? profile->rdma_write : profile->rdma_read) ||
	    (!write &&
	     (profile->device_id == FIRST_GENERATION) != (request->qp->card->profile.device_id == FIRST_GENERATION)))
		return STATUS_FEATURE_MISMATCH;
	if (request->op == SRDLAB_OP_WRITE_IMM &&
	    request->qp->unsolicited_write_recv != target->qp->unsolicited_write_recv)
		return STATUS_FEATURE_MISMATCH;
	if (ah_reverse(engine->fabric, target->card, target->qp, request->qp->card) == UNKNOWN_AH)
		return STATUS_UNKNOWN_PEER;

	verdict = mr_resolve(engine->fabric, target->card, target->qp, remote, access_needed(write), &address);
	if (verdict == KEY_OK)
		return STATUS_OK;
	misuse_by(engine, request, MISUSE_BAD_KEY, "rkey %#x %s on node %u (%u bytes at %#lx)", remote->key,
		  key_verdict_text(verdict), target->card->node, remote->length, remote->address);
	return STATUS_BAD_ADDRESS;
}

bool rdma_arrive(struct engine *engine, struct request *request)
{
	struct target target;
	enum status status;

	if (!target_find(engine, request, &target))
		return target_reject(engine, request, STATUS_BAD_DEST_QP);
	status = check_target(engine, request, &target);
	if (status != STATUS_OK)
		return target_reject(engine, request, status);
	if (request->op == SRDLAB_OP_WRITE_IMM && !target.qp->unsolicited_write_recv &&
	    (request->faults.no_receive || !receive_is_posted(engine->fabric, &target)))
		return target_refuse(engine, request);

	/* A write that lost its receive to another sender at the last moment has only its immediate left to deliver. */
	if (request->target_generation == target.qp->slot.generation) {
		request->stage = STAGE_PLACED;
		return true;
	}
	trace_request(engine, request, STATUS_OK, NULL);
	request->target_generation = target.qp->slot.generation;
	request->moved = 0;
	request->stage = STAGE_ACCEPTED;
	return true;
}

static struct wqe_buffer next_piece(const struct request *request, uint32_t limit)
{
	const struct wqe_buffer *remote = &request->wqe.rdma.remote;

	return (struct wqe_buffer){ MIN(limit, request->length - request->moved), remote->key,
				    remote->address + request->moved };
}

/*
 * Returns 0, an errno of memory_copy_remote(), or EACCES if the key has stopped working. EPERM also asks for the way
 * through the target's inbox where an earlier send to the same bytes is still staged there.
 */
static int copy_directly(struct engine *engine, struct request *request, const struct target *target)
{
	const struct wqe_buffer piece = next_piece(request, PIECE_SIZE);
	const bool write = request->op != SRDLAB_OP_READ;
	uint64_t address;
	int error = EPERM;

	if (target->process->pid_namespace != engine->self->pid_namespace || request->faults.corrupt_bytes)
		return EPERM;
	process_announce(engine->fabric, engine->self, mr_slot(engine->fabric, target->card, piece.key));
	if (mr_resolve(engine->fabric, target->card, target->qp, &piece, access_needed(write), &address) != KEY_OK)
		error = EACCES;
	else if (!inbox_overlaps(engine->fabric, target->process, address, piece.length))
		error = memory_copy_remote(load_relaxed(&target->process->tid), address,
					   as_pointer(request->local[0].address + request->moved), piece.length, write);
	process_withdraw(engine->self);
	if (!error)
		request->moved += piece.length;
	return error;
}

void rdma_abandon_copy(struct engine *engine, const struct request *request)
{
	if (engine->copier != request)
		return;
	engine->copier = NULL;
	atomic_fetch_add(&engine->self->copy_ticket, 1);
	process_await_copiers(engine->fabric, engine->self);
}

static bool ask_target_to_copy(struct engine *engine, struct request *request, const struct target *target)
{
	const struct wqe_buffer piece = next_piece(request, BOUNCE_SIZE);
	uint8_t *bounce = inbox_of(engine->fabric, engine->self)->bounce;
	const bool write = request->op != SRDLAB_OP_READ;
	struct record *record;

	if (engine->copier)
		return request_wait(request, SRDLAB_WAIT_COPY, 0);
	if (write) {
		if (!payload_read(engine, request, request->moved, bounce, piece.length))
			return request_end(request, STATUS_INVALID_LKEY);
		payload_corrupt(request, request->moved, bounce, piece.length);
	}
	record = target_reserve(engine, target, 0);
	if (!record)
		return request_wait(request, SRDLAB_WAIT_ROOM, 0);

	engine->copier = request;
	record->kind = RECORD_COPY;
	record->copy.remote = piece;
	record->copy.write = write;
	record->copy.initiator = engine->number;
	record->copy.ticket = atomic_fetch_add(&engine->self->copy_ticket, 1) + 1;
	target_commit(engine, target, record);
	return request_wait(request, SRDLAB_WAIT_COPY, 0);
}

void rdma_serve_copy(struct engine *engine, const struct record *record)
{
	struct fabric *fabric = engine->fabric;
	struct process *initiator = process_by_number(fabric, record->copy.initiator);
	const struct card *card = &fabric->cards[record->card];
	const struct qp *qp = object_find(fabric, card, OBJECT_QP, record->qpn);
	const struct wqe_buffer *piece = &record->copy.remote;
	uint8_t *bounce = inbox_of(fabric, initiator)->bounce;
	const bool write = record->copy.write;
	enum status status = STATUS_BAD_DEST_QP;
	uint64_t address;

	process_announce(fabric, engine->self, initiator);
	if (atomic_load(&initiator->copy_ticket) == record->copy.ticket) {
		if (qp && load_relaxed(&qp->slot.owner) == engine->number) {
			const bool copied =
				mr_resolve(fabric, card, qp, piece, access_needed(write), &address) == KEY_OK &&
				memory_copy_carefully(write ? as_pointer(address) : bounce,
						      write ? bounce : as_pointer(address), piece->length);

			status = copied ? STATUS_OK : STATUS_BAD_ADDRESS;
		}
		store_release(&initiator->copy_result, record->copy.ticket << RESULT_STATUS_BITS | status);
	}
	process_withdraw(engine->self);
	process_nudge(initiator);
}

static bool copy_is_done(const struct engine *engine)
{
	return load_acquire(&engine->self->copy_result) >> RESULT_STATUS_BITS ==
	       load_relaxed(&engine->self->copy_ticket);
}

static enum status collect_copy(struct engine *engine, struct request *request)
{
	const enum status status = (uint8_t)load_relaxed(&engine->self->copy_result);
	const uint32_t length = next_piece(request, BOUNCE_SIZE).length;
	uint8_t *bounce = inbox_of(engine->fabric, engine->self)->bounce;

	engine->copier = NULL;
	if (status != STATUS_OK)
		return status;
	if (request->op == SRDLAB_OP_READ) {
		payload_corrupt(request, request->moved, bounce, length);
		if (!memory_copy_carefully(as_pointer(request->local[0].address + request->moved), bounce, length))
			return STATUS_INVALID_LKEY;
	}
	request->moved += length;
	return STATUS_OK;
}

static void count_transfer(struct engine *engine, const struct request *request)
{
	struct card *here = request->qp->card, *there = &engine->fabric->cards[request->to_card];
	const bool read = request->op == SRDLAB_OP_READ;
	struct card *from = read ? there : here, *to = read ? here : there;
	const uint64_t packets = MAX(1, howmany((uint64_t)request->length, from->profile.mtu));

	count(from, tx_pkts, packets);
	count(from, tx_bytes, request->length);
	count(to, rx_pkts, packets);
	count(to, rx_bytes, request->length);
	if (read) {
		count(here, rdma_read_bytes, request->length);
		count(there, rx_pkts, 1);
		count(there, rdma_read_resp_bytes, request->length);
	} else {
		count(here, rdma_write_bytes, request->length);
		count(there, rdma_write_recv_bytes, request->length);
	}
}

bool rdma_move(struct engine *engine, struct request *request)
{
	struct target target;

	if (engine->copier == request && copy_is_done(engine)) {
		const enum status status = collect_copy(engine, request);

		if (status != STATUS_OK)
			return target_reject(engine, request, status);
	}
	while (request->moved < request->length) {
		int error = ESRCH;

		if (target_find(engine, request, &target))
			error = engine->copier == request ? EPERM : copy_directly(engine, request, &target);
		if (error == EPERM)
			return ask_target_to_copy(engine, request, &target);
		if (error == EFAULT)
			misuse_by(engine, request, MISUSE_BUFFER_UNMAPPED,
				  "its buffer, or the one on node %u, is registered but no longer mapped",
				  target.card->node);
		if (error) {
			rdma_abandon_copy(engine, request);
			return target_reject(engine, request, error == ESRCH ? STATUS_BAD_DEST_QP : STATUS_BAD_ADDRESS);
		}
	}
	count_transfer(engine, request);
	request->stage = STAGE_PLACED;
	return true;
}
