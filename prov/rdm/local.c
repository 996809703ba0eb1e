/*
 * Within a node, packets go by the local QP's links where they can, and otherwise by the card's loopback. The protocols
 * do not care which, since they expect packets in no order. RDMA stays with the card, which alone can check and revoke
 * a key while the memory's owner makes no progress.
 *
 * libfabric's shm is for upstream processes, which send no other way. Its endpoint is a file that outlives a killed
 * process, so it is opened only once such a process is seen on the node. Until then that process gets -FI_EAGAIN.
 */
#include "rdm/local.h"

#include "rdm/protocols.h"

/* The cause of a failure to connect may pass, such as a lack of descriptors. */
#define PACKETS_BETWEEN_CONNECTS 1024
#define FULL_RING_RETRY_NS (100 * NS_PER_US)
#define SHM_SEARCH_INTERVAL_NS (200 * NS_PER_MS)

static struct srd_local_address address_of(const struct srd_peer *peer)
{
	return (struct srd_local_address){ peer->gid, peer->av_entry.qpn, peer->av_entry.qkey };
}

/* Sending */

static COLD struct srd_outbound *connect_if_due(struct srd_peer *peer)
{
	const struct srd_local_address address = address_of(peer);

	if (peer->packets_until_connect) {
		peer->packets_until_connect--;
		return NULL;
	}
	peer->packets_until_connect = PACKETS_BETWEEN_CONNECTS;
	peer->outbound = srd_local_connect(peer->rdm->local_qp, &address, peer);
	return peer->outbound;
}

struct srd_outbound *srd_peer_link(struct srd_peer *peer)
{
	return peer->outbound ?: connect_if_due(peer);
}

/* Progress runs every backlog, so the timer need only bring progress about. */
static void retry(struct srd_timer *timer)
{
}

static NOINLINE void wait_for_ring(struct srd_rdm_ep *rdm)
{
	if (!srd_timer_is_running(&rdm->ring_timer))
		srd_timer_start(&rdm->ep.timers, &rdm->ring_timer, FULL_RING_RETRY_NS, retry);
}

bool srd_peer_reserve(struct srd_peer *peer, size_t payload_size, char **pkt)
{
	const size_t size = MIN(SRD_MAX_REQUEST_HEADER_SIZE + payload_size, peer->rdm->mtu);

	*pkt = NULL;
	if (!srd_peer_link(peer) || srd_local_reserve(peer->outbound, size, pkt) != SRD_LOCAL_FULL)
		return true;
	wait_for_ring(peer->rdm);
	return false;
}

static HOT void sent(struct srd_wr *wr)
{
	srd_rdm_wr_complete(wr, SRD_WC_SUCCESS);
}

static void disconnect(struct srd_peer *peer)
{
	srd_local_disconnect(peer->outbound);
	peer->outbound = NULL;
}

/*
 * The peer has probably gone. A probe through the card makes sure, and fails only after the card has delivered what the
 * peer sent that way. The failure ends the operations that wait for the peer, and frees a peer that is not in the AV.
 */
static void hung_up(void *context)
{
	struct srd_peer *peer = context;

	disconnect(peer);
	if (!srd_peer_is_removed(peer) && (!list_empty(&peer->op_list) || peer->address == FI_ADDR_NOTAVAIL)) {
		peer->rdm->counts.probes++;
		srd_handshake_trigger(peer);
	}
}

/* Receiving */

static bool may_receive(void *rdm)
{
	return srd_flood_admits_packets(rdm);
}

static void source_closed(struct srd_local_source *source)
{
	struct srd_peer *peer = source->context;

	peer->inbound = NULL;
	source->context = NULL;
}

static NOINLINE struct srd_peer *find_sender(struct srd_rdm_ep *rdm, struct srd_local_source *source,
					     const struct srd_header *header)
{
	const struct srd_wc wc = { .has_gid = true, .gid = source->address.gid, .qpn = source->address.qpn };
	struct srd_peer *peer = srd_peer_of_packet(rdm, &wc, header);

	if (peer && !source->context && peer->av_entry.qkey == source->address.qkey) {
		if (peer->inbound)
			source_closed(peer->inbound);
		peer->inbound = source;
		source->context = peer;
	}
	return peer;
}

/* Handlers read a packet's RMA iovs again after checking them, so those must be where the sender cannot change them. */
static NOINLINE bool read_from_copy(struct srd_rdm_ep *rdm, struct srd_header *header)
{
	const size_t size = header->pkt_size;

	return srd_pkt_read(rdm, header, memcpy(rdm->local_pkt_copy, header->pkt, size), size);
}

static HOT NOINLINE void receive_any(struct srd_rdm_ep *rdm, struct srd_local_source *source, const void *pkt,
				     size_t size)
{
	struct srd_peer *peer = source->context;
	struct srd_header header;

	if (!srd_pkt_read(rdm, &header, pkt, size) ||
	    (header.target_count | header.source_count && !read_from_copy(rdm, &header)))
		return;
	if (unlikely(!peer || srd_peer_is_removed(peer)))
		peer = find_sender(rdm, source, &header);
	srd_pkt_dispatch(rdm, peer, &header);
}

static HOT void received(void *owner, struct srd_local_source *source, const void *pkt, size_t size)
{
	struct srd_rdm_ep *rdm = owner;
	struct srd_header header;

	rdm->local_counts.received++;
	if (!srd_header_read_plain_eager(&header, pkt, size) || !srd_pkt_deliver_usual(source->context, &header))
		receive_any(rdm, source, pkt, size);
}

void srd_peer_drain_links(struct srd_peer *peer)
{
	const struct srd_local_address address = address_of(peer);

	srd_local_drain(peer->rdm->local_qp, &address);
}

void srd_peer_close_links(struct srd_peer *peer)
{
	if (peer->outbound)
		disconnect(peer);
	if (peer->inbound)
		source_closed(peer->inbound);
	peer->packets_until_connect = 0;
}

/* libfabric's shm */

static void open_shm(struct srd_rdm_ep *rdm)
{
	rdm->may_open_shm = false;
	rdm->shm = srd_shm_open(srd_to_rdm_domain(rdm->ep.domain)->shm, &rdm->ep, &rdm->srx);
}

/* An upstream process may send to us although we never insert its address. */
static void search_for_shm_users(void *owner, uint64_t time_ns)
{
	struct srd_rdm_ep *rdm = owner;
	struct srd_rdm_domain *domain = srd_to_rdm_domain(rdm->ep.domain);

	if (!rdm->may_open_shm)
		return;
	if (time_ns >= domain->next_shm_search_ns) {
		domain->next_shm_search_ns = time_ns + SHM_SEARCH_INTERVAL_NS;
		domain->has_found_shm_users = srd_shm_has_users();
	}
	if (domain->has_found_shm_users)
		open_shm(rdm);
}

void srd_rdm_local_address_inserted(struct srd_rdm_ep *rdm, const struct srd_av_entry *av_entry, fi_addr_t index)
{
	if (rdm->shm)
		srd_shm_address_inserted(rdm->shm, av_entry, index);
	else if (rdm->may_open_shm && srd_shm_is_used_by(av_entry))
		open_shm(rdm);
	else
		return;
	srd_ep_wake_sleepers(&rdm->ep); /* which may have to poll shm from now on */
}

/* The endpoint */

static const struct srd_local_handlers handlers = {
	.may_receive = may_receive,
	.received = received,
	.sent = sent,
	.returned = srd_rdm_wr_divert,
	.hung_up = hung_up,
	.source_closed = source_closed,
	.idle_work = search_for_shm_users,
};

static int open_qp(struct srd_rdm_ep *rdm)
{
	const struct srd_address *own = &rdm->ep.address;
	const struct srd_local_init_attr attr = { .address = { own->gid, own->qpn, own->qkey },
						  .mtu = rdm->mtu,
						  .notifies = srd_ep_may_have_sleepers(&rdm->ep),
						  .handlers = &handlers,
						  .owner = rdm };
	int error;

	rdm->local_pkt_copy = malloc(rdm->mtu);
	error = rdm->local_pkt_copy ? srd_local_create_qp(&attr, &rdm->local_qp) : -FI_ENOMEM;
	if (!error)
		srd_ep_add_to_waits(&rdm->ep, rdm->local_qp->event_fd);
	return error;
}

void srd_rdm_local_enable(struct srd_rdm_ep *rdm)
{
	const struct srd_ep *ep = &rdm->ep;
	int error;

	if (!srd_tunables.enable_shm_transfer || !ep->options.shm_permitted || !(ep->caps & FI_LOCAL_COMM) ||
	    rdm->srx.imported || rdm->zero_copy_qp)
		return;
	error = open_qp(rdm);
	if (error)
		srd_info(FI_LOG_EP_CTRL, "cannot open a local QP (%s), so the card carries traffic within this node",
			 strerror(-error));
	/* libfabric's shm fills a receive's buffer itself, in no order. */
	rdm->may_open_shm = srd_to_rdm_domain(ep->domain)->shm && !ep->options.messages_in_order;
	/* Without a local QP, nothing would search for shm's users later. */
	if (rdm->may_open_shm && (error || srd_tunables.send_by_shm || srd_shm_has_users()))
		open_shm(rdm);
}

void srd_rdm_local_disable(struct srd_rdm_ep *rdm)
{
	srd_timer_stop(&rdm->ring_timer);
	if (rdm->local_qp)
		rdm->local_qp->ops->destroy_qp(rdm->local_qp);
	rdm->local_qp = NULL;
	free(rdm->local_pkt_copy);
}
