/*
 * What a failed control packet, a dead peer or a lost card does to the operations that wait.
 *
 * A dead peer sends nothing, so a peer that stays silent while operations wait for it is probed with an empty packet.
 */
#include "rdm/protocols.h"

/* Dormant peers are swept when they are more than this many, and twice as many as the last sweep has left. */
#define MIN_DORMANT_TO_SWEEP 4096
#define SWEEP_BATCH 16
#define SWEEP_INTERVAL_NS NS_PER_MS

static void fail_each(struct srd_peer *peer, void (*fail)(struct srd_rdm_op *op, int prov_errno), int prov_errno)
{
	struct srd_rdm_op *op;
	struct list all;

	/* The end of one operation can end another, so list_for_each() is not safe here. */
	list_move(&all, &peer->op_list);
	while ((op = list_pop(&all, struct srd_rdm_op, in_peer))) {
		list_append(&peer->op_list, &srd_rdm_op_hold(op)->in_peer);
		fail(op, prov_errno);
		srd_rdm_op_put(op);
	}
}

void srd_peer_fail_ops(struct srd_peer *peer, int prov_errno)
{
	fail_each(peer, srd_rdm_op_abandon, prov_errno);
}

static void fail_if_transmit(struct srd_rdm_op *op, int prov_errno)
{
	if (op->base.flags & (FI_SEND | FI_READ | FI_WRITE))
		srd_rdm_op_fail(op, prov_errno);
}

void srd_peer_fail_transmits(struct srd_peer *peer, int prov_errno)
{
	fail_each(peer, fail_if_transmit, prov_errno);
}

static bool means_death(int status)
{
	return status == SRD_WC_BAD_DEST_QPN || status == SRD_WC_UNRESPONSIVE || status == SRD_WC_UNREACHABLE ||
	       status == SRD_WC_RESET;
}

void srd_failure_of_control(struct srd_peer *peer, const void *pkt, size_t size, int status)
{
	struct srd_header header;

	if (!srd_header_read(&header, pkt, size))
		return;
	srd_info(FI_LOG_EP_DATA, "a packet of type %u failed: %s", header.type, srd_strerror(status, NULL, NULL, 0));
	if (header.type == PEER_ERROR)
		srd_peer_error_failed(peer, &header, status);
	srd_handshake_advance(peer, header.type == HANDSHAKE ? SRD_ON_HANDSHAKE_FAILED : SRD_ON_CONTROL_FAILED);

	/* The peer's operation is waiting for this final ack. */
	if (status != SRD_WC_BAD_DEST_QPN && (header.type == EOR || header.type == RECEIPT || header.type == ATOMRSP))
		srd_peer_error_refuse(peer, header.type == ATOMRSP ? header.recv_id : header.send_id, status);
	if (means_death(status) || header.type == EAGER_RTW)
		srd_peer_fail_ops(peer, status);
	if (means_death(status) && peer->rdm->shm)
		srd_shm_peer_died(peer->rdm->shm, &peer->av_entry, status);
	if (status != SRD_WC_BAD_DEST_QPN)
		return;
	peer->is_gone = true;
	if (peer->address == FI_ADDR_NOTAVAIL) {
		if (!srd_peer_is_removed(peer))
			srd_sequence_skip_gaps(peer);
		srd_peer_remove(peer, status);
		peer->state = SRD_PEER_DEAD; /* also if it had been removed before */
	}
}

COLD void srd_failure_card_lost(struct srd_ep *ep)
{
	struct srd_rdm_ep *rdm = srd_to_rdm_ep(ep);

	srd_rdm_wr_fail_posted(rdm);
	list_for_each(struct srd_peer, peer, &rdm->peers, link) {
		srd_peer_hold(peer);
		/* The sends of the messages behind a gap have succeeded. A local peer can still close its gaps. */
		if (!peer->is_local && !srd_peer_is_removed(peer))
			srd_sequence_skip_gaps(peer);
		srd_peer_fail_ops(peer, FI_SRD_ERR_CARD_LOST);
		srd_peer_put(peer);
	}
	if (rdm->zero_copy_qp)
		srd_direct_rq_fail_all(&rdm->zero_copy_rq, FI_SRD_ERR_CARD_LOST);
	srd_srx_fail_receives(&rdm->srx, UINT64_MAX, FI_SRD_ERR_CARD_LOST);
	srd_rdm_ring_doorbell(rdm);
}

/* Early packets wait for a message, or for the PEER_ERROR that stands for it. A probe makes the peer repeat that. */
static bool has_gap(const struct srd_peer *peer)
{
	return peer->early.count;
}

static bool is_waited_for(const struct srd_peer *peer)
{
	if (has_gap(peer))
		return true;
	list_for_each(const struct srd_rdm_op, op, &peer->op_list, in_peer)
		if (op->awaits || op->step)
			return true;
	return false;
}

static void probe_local_peers(struct srd_rdm_ep *rdm)
{
	const struct srd_shm_peer *silent[SRD_SHM_MAX_PEERS];

	for (size_t count = srd_shm_silent_peers(rdm->shm, silent); count--;) {
		const struct srd_address *address = &silent[count]->address;
		struct srd_av_entry av_entry = { .qkey = address->qkey, .qpn = address->qpn };
		struct srd_peer *peer;

		if (srd_ah_cache_get(&rdm->ep.domain->ah_cache, &address->gid, &av_entry.ah_entry))
			continue;
		peer = srd_peer_get_or_create(rdm, &av_entry, silent[count]->index);
		srd_ah_entry_put(av_entry.ah_entry);
		if (peer && !peer->posted_count && !srd_backlog_is_backing_off(peer)) {
			rdm->counts.probes++;
			srd_handshake_trigger(peer);
		}
	}
}

/* A failed operation ends only after its jobs have run, and they may be behind a job that cannot be posted. */
static void run_each_job(struct srd_peer *peer)
{
	struct srd_job *job;
	struct list jobs;

	list_move(&jobs, &peer->backlog);
	while ((job = list_pop(&jobs, struct srd_job, link))) {
		peer->backlog_size--;
		if (job->run(job))
			continue;
		list_append(&peer->backlog, &job->link);
		peer->backlog_size++;
	}
}

/* The card has refused the peer's AH for a whole round, so the answers that its operations need cannot be sent. */
static void fail_if_unanswerable(struct srd_peer *peer)
{
	const bool lacks_ah = peer->av_entry.ah_entry->retry_ns;

	if (lacks_ah && peer->lacked_ah) {
		srd_peer_fail_ops(peer, FI_SRD_ERR_NO_AH);
		if (!srd_backlog_is_backing_off(peer))
			run_each_job(peer);
	}
	peer->lacked_ah = lacks_ah;
}

/* Not at once, since the peer's last packets may have come another way than the one that says that it has closed. */
static void fail_if_closed(struct srd_peer *peer)
{
	if (peer->had_closed)
		srd_peer_fail_ops(peer, SRD_WC_BAD_DEST_QPN);
	peer->had_closed = peer->has_closed;
}

static void probe(struct srd_timer *timer)
{
	struct srd_rdm_ep *rdm = container_of(timer, struct srd_rdm_ep, probe_timer);
	bool goes_on = rdm->op_count;

	list_for_each(struct srd_peer, peer, &rdm->peers, link) {
		fail_if_unanswerable(srd_peer_hold(peer));
		fail_if_closed(peer);
		srd_peer_error_post_pending(peer);
		/* Not as soon as a probe fails, since the missing message's completion may be behind the probe's. */
		if (peer->is_gone && !peer->was_active && !srd_peer_is_removed(peer))
			srd_sequence_skip_gaps(peer);
		if (!peer->was_active && !peer->posted_count && !srd_backlog_is_backing_off(peer) &&
		    is_waited_for(peer)) {
			rdm->counts.probes++;
			srd_handshake_trigger(peer);
		}
		peer->was_active = false;
		goes_on |= has_gap(peer);
		srd_peer_put(peer);
	}
	if (rdm->shm)
		probe_local_peers(rdm);
	if (goes_on)
		srd_failure_watch_peers(rdm);
}

/* The peer becomes dormant again, at the end of the list, unless the probe finds its QP gone. */
static void probe_dormant(struct srd_peer *dormant)
{
	struct srd_rdm_ep *rdm = dormant->rdm;
	struct srd_av_entry av_entry = dormant->av_entry;
	struct srd_peer *peer;

	list_remove(&dormant->link);
	list_append(&rdm->dormant_peers, &dormant->link);
	if (srd_ah_cache_get(&rdm->ep.domain->ah_cache, &dormant->gid, &av_entry.ah_entry))
		return;
	peer = srd_peer_get_or_create(rdm, &av_entry, FI_ADDR_NOTAVAIL);
	srd_ah_entry_put(av_entry.ah_entry);
	if (peer) {
		rdm->counts.probes++;
		srd_handshake_trigger(peer);
		srd_peer_remove(peer, FI_SRD_ERR_ADDRESS_REMOVED);
	}
}

static void sweep(struct srd_timer *timer)
{
	struct srd_rdm_ep *rdm = container_of(timer, struct srd_rdm_ep, sweep_timer);

	if (!rdm->dormant_to_probe || list_empty(&rdm->dormant_peers) || rdm->ep.closing) {
		rdm->dormant_kept = rdm->dormant_by_key.count;
		return;
	}
	srd_timer_start(&rdm->ep.timers, timer, SWEEP_INTERVAL_NS, sweep);
	for (int i = 0; i < SWEEP_BATCH && rdm->dormant_to_probe && !list_empty(&rdm->dormant_peers); i++) {
		rdm->dormant_to_probe--;
		probe_dormant(container_of(rdm->dormant_peers.next, struct srd_peer, link));
	}
}

void srd_failure_sweep_dormant(struct srd_rdm_ep *rdm)
{
	const size_t count = rdm->dormant_by_key.count;

	if (count <= MAX(MIN_DORMANT_TO_SWEEP, 2 * rdm->dormant_kept) || srd_timer_is_running(&rdm->sweep_timer))
		return;
	rdm->dormant_to_probe = count;
	srd_timer_start(&rdm->ep.timers, &rdm->sweep_timer, SWEEP_INTERVAL_NS, sweep);
}

COLD void srd_failure_start_probing(struct srd_rdm_ep *rdm)
{
	if (srd_tunables.peer_probe_interval)
		srd_timer_start(&rdm->ep.timers, &rdm->probe_timer,
				MIN(srd_tunables.peer_probe_interval, UINT32_MAX) * NS_PER_MS, probe);
}
