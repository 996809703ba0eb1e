/*
 * Only a counter's owner writes its words. A write without immediate reaches the target's counter through the inbox,
 * which the progress thread drains while the target does not poll.
 */
#include "device/comp_cntr.h"

#include <errno.h>
#include <infiniband/verbs.h>

#include "device/dma.h"
#include "device/engine.h"
#include "device/inbox_lock.h"
#include "device/refusal.h"

int sim_comp_cntr_create(struct engine *engine, struct context *context,
			 const struct external_memory words[COMP_CNTR_ENTRIES], struct comp_cntr **cntr)
{
	for (int entry = 0; entry < COMP_CNTR_ENTRIES; entry++)
		if ((uintptr_t)words[entry].start % sizeof(uint64_t))
			return sim_refuse(EINVAL, "a completion counter's memory must be aligned to 8 bytes");
	*cntr = sim_object_claim(engine, &engine->model->cards[context->card], OBJECT_COMP_CNTR, context);
	if (!*cntr)
		return ENOMEM;
	for (int entry = 0; entry < COMP_CNTR_ENTRIES; entry++)
		(*cntr)->words[entry] = words[entry];
	sim_object_publish(&(*cntr)->obj);
	return 0;
}

int sim_comp_cntr_destroy(struct comp_cntr *cntr)
{
	if (cntr->users)
		return sim_refuse(EBUSY, "the completion counter is still attached to a QP");
	for (int entry = 0; entry < COMP_CNTR_ENTRIES; entry++)
		sim_external_memory_release(&cntr->words[entry]);
	sim_object_free(&cntr->obj);
	return 0;
}

/* A program that sees the new value must also see the data and the CQE that it counts. */
static void set(const struct engine *engine, struct comp_cntr *cntr, enum comp_cntr_entry entry, uint64_t value)
{
	cntr->values[entry] = value & COMP_CNTR_MAX_VALUE;
	atomic_thread_fence(memory_order_release);
	sim_dma_write((uintptr_t)cntr->words[entry].start, &cntr->values[entry], sizeof(uint64_t),
		      engine->copy_by_syscall);
}

int sim_comp_cntr_modify(struct engine *engine, struct comp_cntr *cntr, enum comp_cntr_entry entry, bool add,
			 uint64_t value)
{
	if (value > COMP_CNTR_MAX_VALUE)
		return sim_refuse(EINVAL, "a completion counter holds at most %u", COMP_CNTR_MAX_VALUE);
	set(engine, cntr, entry, add ? cntr->values[entry] + value : value);
	return 0;
}

int sim_comp_cntr_attach(struct comp_cntr *cntr, struct qp *qp, uint32_t ops)
{
	if (!ops)
		return sim_refuse(EINVAL, "the completion counter is given no operation to count");
	if (load_relaxed(&qp->state) > IBV_QPS_INIT)
		return sim_refuse(EINVAL, "a completion counter can be attached only in RESET or INIT");
	if (ops & ~COMP_CNTR_OPS)
		return sim_refuse(EOPNOTSUPP, "the card cannot count the operations %#x", ops & ~COMP_CNTR_OPS);
	if (ops & qp->counted_ops)
		return sim_refuse(EBUSY, "the QP has a counter for the operations %#x already", ops & qp->counted_ops);
	for (int op = 0; op < COUNTED_OPS; op++) {
		if (ops & 1 << op) {
			qp->cntrs[op] = cntr;
			cntr->users++;
		}
	}
	qp->counted_ops |= ops;
	return 0;
}

void sim_comp_cntr_detach_all(struct qp *qp)
{
	for (int op = 0; op < COUNTED_OPS; op++)
		if (qp->cntrs[op])
			qp->cntrs[op]->users--;
}

static void count(struct engine *engine, const struct qp *qp, enum counted_op op, bool failed)
{
	const enum comp_cntr_entry entry = failed ? COMP_CNTR_ERRORS : COMP_CNTR_SUCCESSES;
	struct comp_cntr *cntr = qp->cntrs[op];

	/* The card has no event for a failure at the target of a write. */
	if (cntr && !(failed && op == COUNTED_REMOTE_WRITE))
		set(engine, cntr, entry, cntr->values[entry] + 1);
}

static enum counted_op op_of(const struct cqe *cqe)
{
	const enum wire_op op = cqe->flags >> CQE_OP_SHIFT & CQE_OP_MASK;

	if (cqe->flags & CQE_RECV_QUEUE)
		return op == WIRE_WRITE ? COUNTED_REMOTE_WRITE : COUNTED_RECV;
	if (op == WIRE_READ)
		return COUNTED_READ;
	return op == WIRE_WRITE ? COUNTED_WRITE : COUNTED_SEND;
}

void sim_comp_cntr_count_cqe(struct engine *engine, const struct qp *qp, const struct cqe *cqe)
{
	count(engine, qp, op_of(cqe), cqe->status != STATUS_OK);
}

static bool target_counts(struct engine *engine, const struct work_request *wr, struct target *target)
{
	return wr->op == SRDLAB_OP_WRITE && sim_wire_find_target(engine, wr, target) &&
	       target->qp->counted_ops & 1 << COUNTED_REMOTE_WRITE;
}

bool sim_comp_cntr_finish_rdma(struct engine *engine, struct work_request *wr)
{
	struct target target, locked;
	struct inbox_entry *entry;

	if (!target_counts(engine, wr, &target))
		return sim_wr_finish(wr, STATUS_OK);
	entry = sim_wire_reserve(engine, &target, 0);
	if (!entry)
		return sim_wire_wait_for_room(engine, wr, &target);

	entry->kind = INBOX_WRITE_PLACED;
	/* The QP may have gone meanwhile. Only the inbox lock keeps it in place. */
	if (!target_counts(engine, wr, &locked))
		sim_inbox_unlock(engine, target.inbox);
	else if (!sim_wire_commit(engine, &target, entry, NULL))
		return sim_wire_wait_for_room(engine, wr, &target);
	return sim_wr_finish(wr, STATUS_OK);
}

void sim_comp_cntr_count_write(struct engine *engine, const struct inbox_entry *entry)
{
	count(engine, sim_object_at(engine->model, &engine->model->cards[entry->card], OBJECT_QP, entry->qpn),
	      COUNTED_REMOTE_WRITE, false);
}
