/*
 * Back-pressure on a flood of unexpected messages. The protocol has no credits for them, so past the limit we stop
 * reposting receive buffers:
 *
 *     a packet                                  -->
 *                                               <--  RNR, from the card
 *     the same again, after a back-off          -->
 *
 * The sender's backlog then fills, and its application gets -FI_EAGAIN. RNR stops every kind of packet, so the limit is
 * lifted while an operation that has started waits for a packet: the application may post no receive until that
 * operation ends. It is also lifted for packets that wait for an earlier message, which only that message can release.
 *
 * The default limit is the memory that the process has left. It is found in steps, as messages come, so it allows for
 * the application's own use, and for other endpoints and processes.
 *
 * An application that makes progress at the limit and takes none of the messages is waiting for one that cannot come.
 * After a while its receives fail. So do its transmits to a peer that refuses them all that while: the peer may be in
 * the same state, and then neither would ever receive.
 */
#include "rdm/operation.h"
#include "util/memory.h"

#define LIMIT_STEP (16 << 20)
/* Each round needs a call of the application's, so time that it spends elsewhere counts as one round. */
#define ROUND_NS (250 * NS_PER_MS)
#define ROUNDS_OF_A_STALL 8

static bool owes_a_packet(const struct srd_peer *peer)
{
	for (const struct list *link = peer->op_list.prev; link != &peer->op_list; link = link->prev) {
		const struct srd_rdm_op *op = container_of(link, struct srd_rdm_op, in_peer);

		if (op->unmatched)
			break;
		if (op->awaits || (op->step && !srd_handshake_received(peer) && !srd_backlog_is_backing_off(peer)))
			return true;
	}
	return false;
}

static COLD bool any_owes_a_packet(const struct srd_rdm_ep *rdm)
{
	list_for_each(const struct srd_peer, peer, &rdm->peers, link)
		if (owes_a_packet(peer))
			return true;
	return false;
}

/* Even a lifted limit must not let a flood take the last of the memory. */
static COLD bool has_memory_left(struct srd_rdm_ep *rdm)
{
	struct srd_flood *flood = &rdm->flood;
	const size_t held = rdm->srx.held_bytes;

	if (held > flood->ceiling && !flood->is_out_of_memory) {
		const size_t spare = srd_memory_to_spare("", SRD_SMALL_RESERVE);

		flood->is_out_of_memory = !spare;
		if (spare)
			flood->ceiling = held + MIN(spare, LIMIT_STEP);
	}
	return held <= flood->ceiling;
}

static COLD bool is_limit_lifted(const struct srd_rdm_ep *rdm)
{
	return rdm->srx.held_bytes - rdm->flood.early_bytes <= rdm->srx.limit || any_owes_a_packet(rdm);
}

bool srd_flood_admits_packets(struct srd_rdm_ep *rdm)
{
	return !srd_srx_is_full(&rdm->srx) || (is_limit_lifted(rdm) && has_memory_left(rdm));
}

void srd_flood_charge_early(struct srd_rdm_ep *rdm, size_t bytes)
{
	rdm->flood.early_bytes += bytes;
	srd_srx_charge(&rdm->srx, bytes);
}

void srd_flood_release_early(struct srd_rdm_ep *rdm, size_t bytes)
{
	rdm->flood.early_bytes -= bytes;
	srd_srx_release(&rdm->srx, bytes);
}

static bool raise_limit(struct srd_srx *srx)
{
	const size_t spare =
		srd_tunables.max_unexpected_size == SRD_UNSET ? srd_memory_to_spare("", SRD_LARGE_RESERVE) : 0;

	if (spare)
		srx->limit = srx->held_bytes + MIN(spare, LIMIT_STEP);
	return spare;
}

/* A flood that ends just past the limit leaves receive buffers, by which other messages still arrive. */
static bool stops_senders(struct srd_rdm_ep *rdm)
{
	const bool uses_shm = rdm->shm && (rdm->shm->local_peer_count || rdm->shm->has_unknown_peer);
	const bool ring_waits = rdm->local_qp && srd_local_has_unread(rdm->local_qp);

	return (rdm->receives_used >= rdm->flood.receive_buffers || ring_waits || uses_shm) &&
	       !srd_flood_admits_packets(rdm);
}

/* The EQ serves those who wait without a receive of ours: for a peer's write, or under an owner provider. */
static void report_stall(struct srd_rdm_ep *rdm)
{
	if (!rdm->srx.is_stalled)
		srd_ep_report_error(&rdm->ep, FI_SRD_ERR_FLOODED);
	srd_srx_fail_receives(&rdm->srx, rdm->flood.receives_before, FI_SRD_ERR_FLOODED);
	list_for_each(struct srd_peer, peer, &rdm->peers, link) {
		if (owes_a_packet(srd_peer_hold(peer)))
			srd_peer_fail_ops(peer, FI_SRD_ERR_FLOODED);
		srd_peer_put(peer);
	}
	rdm->srx.is_stalled = true;
}

static void watch_refusing_peers(struct srd_rdm_ep *rdm, bool is_stalled)
{
	list_for_each(struct srd_peer, peer, &rdm->peers, link) {
		const bool refuses =
			is_stalled && peer->back_off_ns && (srd_peer_waiting_count(peer) || peer->posted_count);

		peer->refusing_rounds = refuses ? peer->refusing_rounds + 1 : 0;
		if (peer->refusing_rounds == ROUNDS_OF_A_STALL) {
			peer->refusing_rounds = 0;
			srd_peer_fail_transmits(srd_peer_hold(peer), FI_SRD_ERR_FLOODED);
			srd_peer_put(peer);
		}
	}
}

static void end_round(struct srd_timer *timer)
{
	struct srd_rdm_ep *rdm = container_of(timer, struct srd_rdm_ep, flood.timer);
	struct srd_flood *flood = &rdm->flood;
	struct srd_srx *srx = &rdm->srx;
	const bool is_full = srd_srx_is_full(srx) && !raise_limit(srx);
	bool is_stalled;

	flood->is_out_of_memory = false;
	is_stalled = is_full && !srx->has_released && stops_senders(rdm);
	watch_refusing_peers(rdm, is_stalled);
	if (!is_stalled) {
		flood->stalled_rounds = 0;
		srx->is_stalled = false;
	} else if (!flood->stalled_rounds++) {
		flood->receives_before = srx->receives_posted;
	} else if (flood->stalled_rounds == ROUNDS_OF_A_STALL) {
		flood->stalled_rounds = 0;
		report_stall(rdm);
	}
	srx->has_released = false;
	if (is_full)
		srd_timer_start(&rdm->ep.timers, timer, ROUND_NS, end_round);
}

static void on_full(struct srd_srx *srx)
{
	struct srd_rdm_ep *rdm = container_of(srx, struct srd_rdm_ep, srx);

	/* While there are rounds, those look for more memory. */
	if (!srd_timer_is_running(&rdm->flood.timer) && raise_limit(srx))
		return;
	if (!srx->overflows++)
		srd_warn(FI_LOG_EP_DATA,
			 "unexpected messages have passed their limit (%zu bytes, see FI_SRD_MAX_UNEXPECTED_SIZE); "
			 "senders must wait until some are received",
			 srx->limit);
	srd_timer_start(&rdm->ep.timers, &rdm->flood.timer, ROUND_NS, end_round);
}

void srd_flood_init(struct srd_rdm_ep *rdm, size_t receive_buffers)
{
	rdm->flood = (struct srd_flood){ .receive_buffers = receive_buffers, .ceiling = LIMIT_STEP };
	rdm->srx.limit = srd_tunables.max_unexpected_size == SRD_UNSET ? LIMIT_STEP : srd_tunables.max_unexpected_size;
	rdm->srx.on_full = on_full;
}
