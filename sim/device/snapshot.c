/*
 * A look at every QP from outside its process, for the hang report. It takes no lock, so a busy QP may come out
 * blurred.
 */
#include "device/request.h"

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

static void describe_waiting(struct fabric *fabric, const struct request *requests, uint32_t used,
			     struct srdlab_qp_state *state)
{
	uint32_t oldest = UINT32_MAX;

	for (const struct request *request = requests; request < requests + used; request++) {
		const enum srdlab_wait wait = request->wait;

		if (wait == SRDLAB_WAIT_NONE)
			continue;
		state->waiting[wait]++;
		if (request->sequence < oldest) {
			oldest = request->sequence;
			state->oldest_wait = wait;
			state->oldest_fault = request->faults.waiting_for;
			state->oldest_node = fabric->cards[request->to_card].node;
			state->oldest_nic = fabric->cards[request->to_card].nic;
			state->oldest_qpn = request->wqe.qpn;
		}
	}
}

static void describe_recent(struct fabric *fabric, struct recent_packet packet, uint32_t index,
			    struct srdlab_qp_state *state)
{
	const struct card *peer = &fabric->cards[packet.peer_card];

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

static void describe_cq(struct fabric *fabric, const struct card *card, uint32_t index, struct srdlab_qp_state *state)
{
	const struct cq *cq = object_at(fabric, card, OBJECT_CQ, index);

	if (load_relaxed(&cq->by_verbs))
		state->unread += cq_unread(cq);
	else if (load_relaxed(&cq->produced_total))
		state->unread_unknown = true;
	state->overflowed |= cq->overflowed;
}

static void describe(struct fabric *fabric, const struct card *card, const struct qp *qp, uint32_t owner,
		     struct srdlab_qp_state *state)
{
	const char *memory = qp_memory(fabric, card, qp);
	const uint16_t unfetched = load_acquire(&((const struct qp_doorbells *)memory)->sq) - qp->sq_fetched;
	const uint32_t seen = qp->recent_count;

	*state = (struct srdlab_qp_state){
		.node = card->node,
		.nic = card->nic,
		.qpn = qp->slot.index,
		.pid = process_by_number(fabric, owner)->pid,
		.state = load_relaxed(&qp->state),
		.datagram = qp->datagram,
		.receives_posted = receive_count_posted(fabric, card, qp),
		.unrung = load_relaxed(&qp->unrung) + written_but_unrung(qp, memory + fabric->page_size, unfetched),
		.unfetched = unfetched,
		.errors = qp->errors,
		.last_error = qp->last_error,
		.recent_count = MIN(seen, SRDLAB_RECENT_PACKETS),
	};
	for (uint32_t i = 0; i < state->recent_count; i++)
		describe_recent(fabric, qp->recent[(seen - state->recent_count + i) % SRDLAB_RECENT_PACKETS], i, state);
	describe_waiting(fabric, (const struct request *)(memory + card->requests_offset), qp->requests_used, state);
	describe_cq(fabric, card, qp->send_cq_index, state);
	if (qp->recv_cq_index != qp->send_cq_index)
		describe_cq(fabric, card, qp->recv_cq_index, state);
}

size_t srdlab_list_qps(struct srdlab_fabric *fabric, struct srdlab_qp_state *entries, size_t capacity)
{
	struct fabric *shared = fabric->shared;
	const struct qp *qp;
	size_t total = 0;

	process_reap_dead(shared);
	for (const struct card *card = shared->cards; card < shared->cards + shared->card_count; card++) {
		for (uint32_t index = 0; (qp = object_next(shared, card, OBJECT_QP, &index));) {
			const uint32_t owner = load_acquire(&qp->slot.owner);

			if (owner && total++ < capacity)
				describe(shared, card, qp, owner, entries++);
		}
	}
	return total;
}
