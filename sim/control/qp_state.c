/*
 * The control API: the state of every QP, read from outside its process for the hang report. No lock is taken, so the
 * fields of a busy QP may not agree.
 */
#include "control/processes.h"
#include "device/work_request.h"

/* A work request that is this late on the wire belongs to a process that does not run. */
#define OVERDUE_NS NS_PER_S

/* WQEs of the current lap that lie beyond the doorbell: the open batch of a program that writes the ring itself. */
static uint32_t written_but_unrung(const struct qp *qp, const char *ring, uint16_t unfetched)
{
	const uint32_t fetched = qp->sq_fetched & (qp->sq_depth - 1);
	uint32_t found = 0;

	for (uint32_t position = fetched + unfetched; position < fetched + qp->sq_depth; position++, found++) {
		const struct wqe *wqe =
			(const struct wqe *)(ring + (size_t)(position & (qp->sq_depth - 1)) * qp->wqe_size);
		const uint8_t phase = position < qp->sq_depth ? qp->sq_phase : qp->sq_phase ^ WQE_PHASE;

		if (!(wqe->kind & WQE_VALID) || (wqe->control & WQE_PHASE) != phase)
			break;
	}
	return found;
}

/* A request in RNR retry counts as such also while one of its attempts is on the wire. */
static enum srdlab_wait wait_of(const struct work_request *wr)
{
	const bool retrying = wr->wait.reason == SRDLAB_WAIT_WIRE && wr->state == WR_ON_WIRE && wr->rnr_naks;

	return retrying ? SRDLAB_WAIT_RNR : wr->wait.reason;
}

static void describe_waiting(struct model *model, const struct work_request *wrs, uint32_t used,
			     struct srdlab_qp_state *state)
{
	const uint64_t now_ns = sim_fabric_now_ns(&model->fabric);
	uint32_t oldest = UINT32_MAX;

	for (const struct work_request *wr = wrs; wr < wrs + used; wr++) {
		const enum srdlab_wait wait = wait_of(wr);

		if (wait == SRDLAB_WAIT_NONE)
			continue;
		state->waiting[wait]++;
		if (wait == SRDLAB_WAIT_WIRE && wr->wait.due_ns + OVERDUE_NS > now_ns)
			continue;
		if (wr->sequence < oldest) {
			oldest = wr->sequence;
			state->oldest_wait = wait;
			state->oldest_fault = wr->wait.rule_id;
			state->oldest_node = model->cards[wr->to_card].node;
			state->oldest_nic = model->cards[wr->to_card].nic;
			state->oldest_qpn = wr->wqe.qpn;
		}
	}
}

static void describe_recent(struct model *model, struct recent_packet packet, uint32_t index,
			    struct srdlab_qp_state *state)
{
	const struct card *peer = &model->cards[packet.peer_card];

	state->recent_nics[index] = peer->nic;
	state->recent[index] = (struct srdlab_recent_packet){
		.length = packet.length,
		.peer_node = peer->node,
		.peer_qpn = packet.peer_qpn,
		.op = packet.op,
		.type = packet.type,
		.status = packet.status,
		.received = packet.received,
	};
}

static void describe_cq(struct model *model, const struct card *card, uint32_t index, struct srdlab_qp_state *state)
{
	const struct cq *cq = sim_object_at(model, card, OBJECT_CQ, index);

	if (!sim_ring_is_direct(&cq->access))
		state->unread += sim_cq_unread(cq);
	else if (load_relaxed(&cq->produced_total))
		state->unread_unknown = true;
	state->overflowed |= cq->overflowed;
}

static void describe(struct model *model, const struct card *card, const struct qp *qp, uint32_t owner,
		     struct srdlab_qp_state *state)
{
	const char *memory = sim_qp_memory(model, card, qp);
	const uint16_t unfetched = load_acquire(&((const struct qp_doorbells *)memory)->sq) - qp->sq_fetched;
	const uint32_t seen = qp->recent_count;

	*state = (struct srdlab_qp_state){
		.node = card->node,
		.nic = card->nic,
		.qpn = qp->obj.index,
		.pid = sim_process_visible_pid(sim_process_by_number(&model->fabric, owner)),
		.state = load_relaxed(&qp->state),
		.datagram = qp->datagram,
		.receives_posted = sim_rq_count_posted(model, card, qp),
		.unrung =
			load_relaxed(&qp->unrung) + written_but_unrung(qp, memory + model->fabric.page_size, unfetched),
		.unfetched = unfetched,
		.errors = qp->errors,
		.last_error = qp->last_error,
		.recent_count = MIN(seen, SRDLAB_RECENT_PACKETS),
	};
	for (uint32_t i = 0; i < state->recent_count; i++)
		describe_recent(model, qp->recent[(seen - state->recent_count + i) % SRDLAB_RECENT_PACKETS], i, state);
	describe_waiting(model, (const struct work_request *)(memory + card->wrs_offset), qp->wrs_used, state);
	describe_cq(model, card, qp->send_cq_index, state);
	if (qp->recv_cq_index != qp->send_cq_index)
		describe_cq(model, card, qp->recv_cq_index, state);
}

size_t srdlab_list_qps(struct srdlab_fabric *fabric, struct srdlab_qp_state *entries, size_t capacity)
{
	struct model *model = fabric->model;
	const struct qp *qp;
	size_t total = 0;

	sim_reap_dead_processes(model);
	for (const struct card *card = model->cards; card < model->cards + model->card_count; card++) {
		for (uint32_t index = 0; (qp = sim_object_next(model, card, OBJECT_QP, &index));) {
			const uint32_t owner = load_acquire(&qp->obj.owner);

			if (owner && total++ < capacity)
				describe(model, card, qp, owner, entries++);
		}
	}
	return total;
}
