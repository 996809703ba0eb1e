/*
 * The wire, for sends and RDMA alike: finding the target QP, NAKs, retransmission, and room in the target's inbox.
 *
 *     initiator            target
 *        | ---- packet ----> |   no receive posted
 *        | <--- RNR NAK ---- |
 *        |  (rnr_delay)      |   rnr_retry times; for ever, and ever more slowly, if that is 7
 *        | ---- packet ----> |
 */
#include <infiniband/verbs.h>

#include "device/engine.h"
#include "device/faults.h"
#include "device/inbox_lock.h"
#include "device/tracepoints.h"

#define MAX_BACKOFF_SHIFT 4
#define GOLDEN_RATIO 0x9e3779b1U /* spreads neighbouring keys over the top bits */

static bool takes_packets(uint32_t state)
{
	return state >= IBV_QPS_RTR && state <= IBV_QPS_SQE;
}

static __attribute__((noinline)) bool locate_qp(struct engine *engine, struct target *target, uint32_t key)
{
	struct card *card = &engine->model->cards[(key >> 16) - 1];
	const uint16_t qpn = key;

	if (qpn >= card->tables[OBJECT_QP].capacity)
		return false;
	*target = (struct target){
		.key = key,
		.card = card,
		.qp = sim_object_at(engine->model, card, OBJECT_QP, qpn),
		.qp_memory = sim_fabric_element(engine->fabric, &card->qp_memory, qpn),
		.received = sim_fabric_element(engine->fabric, &card->received, engine->number - 1),
	};
	return true;
}

static __attribute__((noinline)) void locate_owner(struct engine *engine, struct target *target, uint32_t owner)
{
	target->owner = owner;
	target->process = sim_process_by_number(engine->fabric, owner);
	target->inbox = sim_inbox_by_number(engine->model, owner);
}

/* 0 unless the QP exists. */
static ALWAYS_INLINE uint32_t owner_of(const struct qp *qp)
{
	return unlikely(!load_acquire(&qp->obj.live)) ? 0 : load_acquire(&qp->obj.owner);
}

static ALWAYS_INLINE bool would_take(const struct work_request *wr, const struct qp *qp, const struct process *owner)
{
	/* RDMA that was accepted by one QP does not carry on with a successor of the same number. */
	if (wr->state != WR_ON_WIRE && qp->obj.generation != wr->target_generation)
		return false;
	return takes_packets(load_acquire(&qp->state)) && load_relaxed(&qp->qkey) == wr->wqe.qkey &&
	       qp->datagram == wr->qp->datagram && sim_process_alive(owner);
}

/* If this is inlined, gcc works the entry's address out again at each use. */
__attribute__((noinline)) const struct target *sim_wire_look_up(struct engine *engine, const struct work_request *wr)
{
	const uint32_t key = (wr->to_card + 1U) << 16 | wr->wqe.qpn;
	struct target *target = &engine->targets[key * GOLDEN_RATIO >> (32 - TARGET_CACHE_BITS)];
	_Atomic bool *answered = &wr->qp->card->answered_by[wr->to_card];
	uint32_t owner;

	if (unlikely(!load_relaxed(answered)))
		store_relaxed(answered, true);
	if (unlikely(target->key != key) && !locate_qp(engine, target, key))
		return NULL;
	owner = owner_of(target->qp);
	if (unlikely(!owner))
		return NULL;
	if (unlikely(owner != target->owner))
		locate_owner(engine, target, owner);
	return would_take(wr, target->qp, target->process) ? target : NULL;
}

bool sim_wire_find_target(struct engine *engine, const struct work_request *wr, struct target *target)
{
	const struct target *found = sim_wire_look_up(engine, wr);

	if (found)
		*target = *found;
	return found;
}

ALWAYS_INLINE bool sim_wire_target_remains(const struct work_request *wr, const struct target *target)
{
	const struct qp *qp = target->qp;

	return owner_of(qp) == target->owner && would_take(wr, qp, target->process);
}

/* One death in a job causes many more. The first that a work request runs into is the one to report to the user. */
static void note_if_dead(struct model *model, const struct work_request *wr)
{
	const struct card *card = &model->cards[wr->to_card];
	const struct qp *qp = sim_object_find(model, card, OBJECT_QP, wr->wqe.qpn);
	const uint32_t owner = qp ? load_acquire(&qp->obj.owner) : 0;

	if (owner ? !sim_process_alive(sim_process_by_number(&model->fabric, owner)) :
		    load_relaxed(&model->nodes[card->node].lost_processes))
		atomic_compare_exchange_strong(&model->first_dead_peer, &(uint32_t){ 0 },
					       (wr->qp->card->node + 1) << DEAD_PEER_NODE_BITS | card->node);
}

bool sim_wire_nak(struct engine *engine, struct work_request *wr, enum status status)
{
	if (status == STATUS_BAD_DEST_QP)
		note_if_dead(engine->model, wr);
	sim_trace_outcome(engine, wr, status, NULL);
	counter_add(&engine->model->cards[wr->to_card], rx_drops, 1);
	/* Nobody answers a datagram. */
	return sim_wr_finish(wr, wr->qp->datagram ? STATUS_OK : status);
}

bool sim_wire_rnr_nak(struct engine *engine, struct work_request *wr)
{
	const struct qp *qp = wr->qp;
	const bool forever = qp->rnr_retry == RNR_RETRY_FOREVER;
	const uint64_t delay_ns = qp->card->profile.rnr_delay_ns
				  << (forever ? MIN(wr->rnr_naks, MAX_BACKOFF_SHIFT) : 0);

	wr->faults.force_rnr = false;
	if (qp->datagram || (!forever && wr->rnr_naks >= qp->rnr_retry))
		return sim_wire_nak(engine, wr, STATUS_RNR);
	if (!wr->rnr_naks++) {
		sim_trace_rnr_nak(engine, wr);
		sim_payload_check_unchanged(engine, wr);
		sim_faults_note_first_rnr_nak(engine, wr);
	}
	wr->state = WR_RNR_BACKOFF;
	return sim_wr_wait(wr, SRDLAB_WAIT_RNR, sim_fabric_now_ns(engine->fabric) + delay_ns);
}

bool sim_wire_retransmit(struct work_request *wr)
{
	counter_add(wr->qp->card, retrans_pkts, 1);
	counter_add(wr->qp->card, retrans_bytes, MIN(wr->length, wr->qp->card->profile.mtu));
	wr->state = WR_ON_WIRE;
	wr->leg = LEG_NONE;
	return true;
}

void sim_wire_time_out(struct engine *engine, struct work_request *wr)
{
	struct card *card = wr->qp->card;
	const enum status status =
		load_relaxed(&card->answered_by[wr->to_card]) ? STATUS_UNRESPONSIVE : STATUS_UNREACHABLE;

	counter_add(card, retrans_timeout_events, 1);
	counter_add(card, unresponsive_remote_events, 1);
	sim_trace_outcome(engine, wr, status, NULL);
	sim_wr_finish(wr, status);
}

ALWAYS_INLINE struct inbox_entry *sim_wire_reserve(struct engine *engine, const struct target *target,
						   uint32_t payload_length)
{
	if (unlikely(engine->full_in_round[target->owner - 1] == engine->round))
		return NULL;
	return sim_inbox_reserve(engine, target->inbox, payload_length);
}

ALWAYS_INLINE bool sim_wire_commit(struct engine *engine, const struct target *target, struct inbox_entry *entry,
				   const struct rq_step *step)
{
	entry->card = target->card->index;
	entry->qpn = target->qp->obj.index;
	if (unlikely(!sim_inbox_commit(engine, target->inbox, entry, step)))
		return false;
	sim_process_wake_if_asked(target->process);
	return true;
}

__attribute__((noinline)) bool sim_wire_wait_for_room(struct engine *engine, struct work_request *wr,
						      const struct target *target)
{
	uint32_t *full_in_round = &engine->full_in_round[target->owner - 1];

	if (*full_in_round != engine->round)
		sim_process_wake_if_asked(target->process);
	*full_in_round = engine->round;
	return sim_wr_wait(wr, SRDLAB_WAIT_ROOM, 0);
}
