/* From the card's receive buffers to the handler of each packet. No buffer is kept: what must wait is copied. */
#include "peer/shm.h"
#include "rdm/rdm.h"

#define AS_ENTRY(name, id, handler, ...) [id] = (handler),
static bool (*const handlers[PACKET_TYPE_LIMIT])(struct peer *, const struct header *) = { PACKETS(AS_ENTRY) };

static RARE void count_malformed(struct rdm *rdm)
{
	if (!rdm->counts.malformed_packets++)
		log_warning(FI_LOG_EP_DATA, "dropped a malformed packet; any more will only be counted");
}

bool packet_handle(struct peer *peer, const struct header *header)
{
	if (handlers[header->type](peer, header))
		return true;
	count_malformed(peer->rdm);
	return false;
}

static void dispatch(struct rdm *rdm, const struct nic_completion *arrived, const struct packet *packet)
{
	struct header header;
	struct peer *peer;

	if (!header_read(&header, packet_bytes(packet), MIN(arrived->length, packet->span.length))) {
		count_malformed(rdm);
		return;
	}
	rdm->counts.received[header.type]++;
	peer = peer_of_packet(rdm, arrived, &header);
	if (!peer) {
		rdm->counts.stale_packets++;
		return;
	}
	peer->showed_life = true;
	/* It may be an efa neighbour, whose earlier messages are waiting for shm's turn. */
	if (unlikely(peer->address == FI_ADDR_NOTAVAIL) && rdm->shm)
		shm_progress(rdm->shm);
	handshake_answer(peer, &header);
	if (is_sequenced(header.type))
		order_arrived(peer, &header);
	else
		packet_handle(peer, &header);
	if (unlikely(!list_empty(&peer->bad_news)))
		failure_send_news(peer);
}

void packet_arrived(struct rdm *rdm, const struct nic_completion *arrived)
{
	if (unlikely(arrived->status))
		count_malformed(rdm);
	else if (arrived->op == NIC_WRITTEN)
		endpoint_written(&rdm->endpoint, arrived, NULL);
	else if (!rdm->closing)
		dispatch(rdm, arrived, arrived->request);
	if (arrived->request) {
		packet_give_back(&rdm->incoming, arrived->request);
		rdm->receives_used++;
	}
}

void receives_refill(struct rdm *rdm)
{
	struct queue *queue = rdm->endpoint.queue;
	struct ibv_recv_wr *first = NULL, *refused;
	struct packet *packet;

	while ((packet = packet_take(&rdm->incoming))) {
		packet->request.next = first;
		first = &packet->request;
	}
	rdm->receives_used = 0;
	if (!first || !queue_call(queue, post_receives, first, &refused))
		return;
	for (; refused; refused = refused->next, rdm->receives_used++)
		packet_give_back(&rdm->incoming, container_of(refused, struct packet, request));
	endpoint_complain(&rdm->endpoint, FI_SRD_ERR_POST);
}
