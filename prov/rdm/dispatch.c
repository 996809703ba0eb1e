/*
 * From the receive queue to the handler of each packet type. A handler copies what it must keep, so that every packet
 * buffer can be reposted.
 */
#include "rdm/protocols.h"

#define AS_ENTRY(name, id, handler, ...) [id] = (handler),
static bool (*const handlers[SRD_PACKET_TYPE_LIMIT])(struct srd_peer *,
						     const struct srd_header *) = { SRD_PACKETS(AS_ENTRY) };

static COLD void count_malformed(struct srd_rdm_ep *rdm)
{
	if (!rdm->counts.malformed_packets++)
		srd_warn(FI_LOG_EP_DATA, "dropped a malformed packet; any more will only be counted");
}

bool srd_pkt_handle(struct srd_peer *peer, const struct srd_header *header)
{
	if (handlers[header->type](peer, header))
		return true;
	count_malformed(peer->rdm);
	return false;
}

bool srd_pkt_read(struct srd_rdm_ep *rdm, struct srd_header *header, const void *pkt, size_t size)
{
	if (srd_header_read(header, pkt, size))
		return true;
	count_malformed(rdm);
	return false;
}

void srd_pkt_dispatch(struct srd_rdm_ep *rdm, struct srd_peer *peer, const struct srd_header *header)
{
	rdm->counts.received[header->type]++;
	if (!peer) {
		rdm->counts.stale_packets++;
		return;
	}
	peer->was_active = true;
	/* The sender may be a local upstream peer, whose earlier messages are still in shm's queue. */
	if (unlikely(peer->address == FI_ADDR_NOTAVAIL) && rdm->shm)
		srd_shm_progress(rdm->shm);
	srd_handshake_answer(peer, header);
	/* What a closing endpoint still has to send may be waiting for the HANDSHAKE. */
	if (unlikely(rdm->ep.closing) && header->type != HANDSHAKE) {
		peer->awaits_refusal |= header->type != PEER_ERROR;
		return;
	}
	if (srd_pkt_is_sequenced(header->type))
		srd_sequence_arrived(peer, header);
	else
		srd_pkt_handle(peer, header);
	if (unlikely(!list_empty(&peer->pending_errors)))
		srd_peer_error_post_pending(peer);
}

/* Each test stands for a step of srd_pkt_dispatch() or srd_sequence_arrived() that would have something to do. */
bool srd_pkt_deliver_usual(struct srd_peer *peer, const struct srd_header *header)
{
	if (unlikely(!peer || srd_peer_is_removed(peer) || peer->address == FI_ADDR_NOTAVAIL ||
		     peer->handshake != SRD_HANDSHAKE_DONE || peer->rdm->ep.closing ||
		     peer->sequence != SRD_SEQUENCE_ESTABLISHED || header->msg_id != peer->expected_msg_id ||
		     peer->unfinished.count | peer->early.count || !list_empty(&peer->pending_errors)) ||
	    !srd_message_deliver_at_once(peer, header))
		return false;
	peer->rdm->counts.received[header->type]++;
	peer->was_active = true;
	peer->expected_msg_id++;
	return true;
}

static HOT NOINLINE void dispatch_any(struct srd_rdm_ep *rdm, const struct srd_wc *wc, const void *pkt, size_t size)
{
	struct srd_header header;

	if (srd_pkt_read(rdm, &header, pkt, size))
		srd_pkt_dispatch(rdm, srd_peer_of_packet(rdm, wc, &header), &header);
}

static void dispatch(struct srd_rdm_ep *rdm, const struct srd_wc *wc, const struct srd_pkt *pkt)
{
	const size_t size = MIN(wc->length, pkt->sge.length);
	struct srd_header header;

	if (!srd_header_read_plain_eager(&header, srd_pkt_bytes(pkt), size) ||
	    !srd_pkt_deliver_usual(srd_peer_by_source(rdm, wc, &header), &header))
		dispatch_any(rdm, wc, srd_pkt_bytes(pkt), size);
}

/* The sender's work request fails too, so it is the sender who ends the operation that a packet belonged to. */
static COLD void receive_failed(struct srd_rdm_ep *rdm, const struct srd_wc *wc)
{
	if (wc->status == SRD_WC_FLUSHED)
		srd_watchdog_ask(&rdm->ep.watchdog);
	if (wc->opcode == SRD_OPCODE_RECV_RDMA_IMM)
		srd_ep_complete_remote_write(&rdm->ep, wc, NULL);
	if (wc->opcode == SRD_OPCODE_RECV && wc->status == SRD_WC_BAD_LENGTH)
		count_malformed(rdm);
	else
		rdm->counts.device_errors++;
}

void srd_pkt_arrived(struct srd_rdm_ep *rdm, const struct srd_wc *wc)
{
	if (unlikely(wc->status))
		receive_failed(rdm, wc);
	else if (wc->opcode == SRD_OPCODE_RECV_RDMA_IMM)
		srd_ep_complete_remote_write(&rdm->ep, wc, NULL);
	else
		dispatch(rdm, wc, wc->wr);
	if (wc->wr) {
		srd_pkt_free(&rdm->rx_pkts, wc->wr);
		rdm->receives_used++;
	}
}

void srd_rdm_refill_rq(struct srd_rdm_ep *rdm)
{
	struct srd_qp *qp = rdm->ep.qp;
	struct ibv_recv_wr *first = NULL, *bad_wr;
	struct srd_pkt *pkt;

	if (unlikely(rdm->ep.watchdog.state != SRD_CARD_WORKS))
		return;
	while ((pkt = srd_pkt_alloc(&rdm->rx_pkts))) {
		pkt->wr.next = first;
		first = &pkt->wr;
	}
	rdm->receives_used = 0;
	if (!first || !SRD_QP_CALL(qp, post_recv, first, &bad_wr))
		return;
	for (; bad_wr; bad_wr = bad_wr->next, rdm->receives_used++)
		srd_pkt_free(&rdm->rx_pkts, container_of(bad_wr, struct srd_pkt, wr));
	srd_ep_report_error(&rdm->ep, FI_SRD_ERR_POST);
}
