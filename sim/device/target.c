/*
 * What sends and RDMA have in common at the far end: finding the QP, being turned away, and waiting for room.
 *
 *     initiator            target
 *        | ---- packet ----> |   no receive posted
 *        | <---- RNR ------- |
 *        |  (rnr_delay)      |   rnr_retry times; for ever, and ever more slowly, if that is 7
 *        | ---- packet ----> |
 */
#include <infiniband/verbs.h>

#include "device/engine.h"
#include "trace/trace.h"

#define MAX_BACKOFF_SHIFT 4

static bool takes_packets(uint32_t state)
{
	return state >= IBV_QPS_RTR && state <= IBV_QPS_SQE;
}

bool target_find(struct engine *engine, const struct request *request, struct target *target)
{
	struct card *source = request->qp->card;
	struct qp *qp;
	uint32_t owner;

	target->card = &engine->fabric->cards[request->to_card];
	if (unlikely(!load_relaxed(&source->answered_by[request->to_card])))
		store_relaxed(&source->answered_by[request->to_card], true);

	qp = object_find(engine->fabric, target->card, OBJECT_QP, request->wqe.qpn);
	owner = qp ? load_acquire(&qp->slot.owner) : 0;
	if (!owner)
		return false;
	target->qp = qp;
	target->process = process_by_number(engine->fabric, owner);
	/* RDMA that was accepted by one QP does not carry on with a successor of the same number. */
	if (request->stage != STAGE_ON_WIRE && qp->slot.generation != request->target_generation)
		return false;
	return takes_packets(load_acquire(&qp->state)) && load_relaxed(&qp->qkey) == request->wqe.qkey &&
	       qp->datagram == request->qp->datagram && process_alive(target->process);
}

/* One death in a job is followed by many, and the first that anybody ran into is the one to tell the user of. */
static void note_if_dead(struct fabric *fabric, const struct request *request)
{
	const struct card *card = &fabric->cards[request->to_card];
	const struct qp *qp = object_find(fabric, card, OBJECT_QP, request->wqe.qpn);
	const uint32_t owner = qp ? load_acquire(&qp->slot.owner) : 0;

	if (owner ? !process_alive(process_by_number(fabric, owner)) :
		    load_relaxed(&fabric->nodes[card->node].lost_processes))
		atomic_compare_exchange_strong(&fabric->first_miss, &(uint32_t){ 0 },
					       (request->qp->card->node + 1) << MISS_NODE_BITS | card->node);
}

bool target_reject(struct engine *engine, struct request *request, enum status status)
{
	if (status == STATUS_BAD_DEST_QP)
		note_if_dead(engine->fabric, request);
	trace_request(engine, request, status, NULL);
	count(&engine->fabric->cards[request->to_card], rx_drops, 1);
	/* Nobody answers a datagram. */
	return request_end(request, request->qp->datagram ? STATUS_OK : status);
}

bool target_refuse(struct engine *engine, struct request *request)
{
	const struct qp *qp = request->qp;
	const bool forever = qp->rnr_retry == RNR_RETRY_FOREVER;
	const uint64_t delay_ns = qp->card->profile.rnr_delay_ns
				  << (forever ? MIN(request->refusals, MAX_BACKOFF_SHIFT) : 0);

	request->faults.no_receive = false;
	if (qp->datagram || (!forever && request->refusals >= qp->rnr_retry))
		return target_reject(engine, request, STATUS_RNR);
	if (!request->refusals++) {
		trace_refusal(engine, request);
		payload_watch(engine, request);
	}
	request->stage = STAGE_REFUSED;
	return request_wait(request, SRDLAB_WAIT_RNR, fabric_now_ns(engine->fabric) + delay_ns);
}

bool request_retry(struct request *request)
{
	count(request->qp->card, retrans_pkts, 1);
	count(request->qp->card, retrans_bytes, MIN(request->length, request->qp->card->profile.mtu));
	request->stage = STAGE_ON_WIRE;
	return true;
}

struct record *target_reserve(struct engine *engine, const struct target *target, uint32_t payload_length)
{
	uint32_t *full_in_round = &engine->full_in_round[target->process - engine->fabric->processes];
	struct record *record;

	if (unlikely(*full_in_round == engine->round))
		return NULL;
	if (inbox_try_lock(engine->fabric, target->process)) {
		record = inbox_reserve(engine->fabric, target->process, payload_length);
		if (record)
			return record;
		inbox_unlock(target->process);
	}
	*full_in_round = engine->round;
	process_nudge(target->process);
	return NULL;
}

void target_commit(struct engine *engine, const struct target *target, struct record *record)
{
	record->card = target->card->index;
	record->qpn = target->qp->slot.index;
	inbox_commit(engine->fabric, target->process, record);
	inbox_unlock(target->process);
	process_nudge(target->process);
}
