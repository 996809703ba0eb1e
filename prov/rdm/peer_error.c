/*
 * When an operation fails here, the peer may be waiting: for that operation's next packet, or for its msg_id before it
 * delivers later messages. A PEER_ERROR ends the wait. Only srd gets one. Any other peer cannot get past a lost
 * message, so we fail our later messages to it, which would otherwise seem sent and never be received.
 */
#include "rdm/protocols.h"

/* Half way to the distance at which the peer would take a past msg_id for a future one. */
#define MAX_MSG_ID_AGE (1U << 30)
/*
 * With FI_RM_DISABLED, a peer that refuses everything fails any number of sends. It refuses their PEER_ERRORs too, so
 * those may take only this share of its places in the send queue and the backlog.
 */
#define SEND_QUEUE_SHARES 8

/* PEER_ERROR packets for `count` consecutive ids. */
struct pending_error {
	struct list link;
	uint32_t id, count;
	enum srd_error_ref reference;
	int prov_errno;
	bool is_unused; /* these are msg_ids of which no packet can have reached the peer */
};

/* Returns whether all of them are posted. */
static bool post(struct srd_peer *peer, struct pending_error *pending)
{
	for (; pending->count; pending->id++, pending->count--, peer->posted_errors++)
		if (peer->posted_errors >= MAX(peer->rdm->ep.tx.size / SEND_QUEUE_SHARES, 1) ||
		    !srd_control_post(peer, NULL,
				      &(struct srd_header){ .type = PEER_ERROR,
							    .send_id = pending->id,
							    .op = pending->reference,
							    .prov_errno = pending->prov_errno }))
			return false;
	return true;
}

COLD void srd_peer_error_post_pending(struct srd_peer *peer)
{
	const bool is_srd = peer->features & SRD_FEATURE_SRD;
	struct pending_error *pending;

	while (srd_handshake_received(peer) &&
	       (pending = list_pop(&peer->pending_errors, struct pending_error, link))) {
		if (is_srd && !post(peer, pending)) {
			list_prepend(&peer->pending_errors, &pending->link);
			return;
		}
		if (!is_srd && pending->reference == SRD_BY_MSG_ID_NEVER_SEEN && !peer->order_error)
			peer->order_error = pending->prov_errno == SRD_WC_BAD_DEST_QPN ? SRD_WC_BAD_DEST_QPN :
											 FI_SRD_ERR_ORDER_LOST;
		free(pending);
	}
}

static struct pending_error *enqueue(struct srd_peer *peer, uint32_t id, enum srd_error_ref reference, int prov_errno)
{
	struct pending_error *pending = malloc(sizeof(*pending));

	if (!pending) {
		peer->order_error = FI_SRD_ERR_ORDER_LOST;
		return NULL;
	}
	*pending = (struct pending_error){ .id = id, .count = 1, .reference = reference, .prov_errno = prov_errno };
	list_append(&peer->pending_errors, &pending->link);
	srd_failure_watch_peers(peer->rdm);
	return pending;
}

/* The last pending error, if it is for unused msg_ids that end just before this one. */
static struct pending_error *unused_before(const struct srd_peer *peer, uint32_t msg_id)
{
	struct pending_error *last = container_of(peer->pending_errors.prev, struct pending_error, link);

	return !list_empty(&peer->pending_errors) && last->is_unused && last->id + last->count == msg_id ? last : NULL;
}

/* The next messages reuse the latest msg_ids, and the peer need not hear of those. */
static void give_up_msg_id(struct srd_peer *peer, uint64_t msg_id, int prov_errno)
{
	struct pending_error *last = unused_before(peer, msg_id);

	if (msg_id + 1 == peer->next_msg_id) {
		peer->next_msg_id--;
		if (last) {
			peer->next_msg_id -= last->count;
			list_remove(&last->link);
			free(last);
		}
	} else if (last && last->prov_errno == prov_errno) {
		last->count++;
	} else if ((last = enqueue(peer, msg_id, SRD_BY_MSG_ID_NEVER_SEEN, prov_errno))) {
		last->is_unused = true;
	}
}

size_t srd_peer_error_count_queued(const struct srd_peer *peer)
{
	size_t count = 0;

	list_for_each(const struct pending_error, pending, &peer->pending_errors, link)
		count += pending->count;
	return peer->posted_errors ? count : 0;
}

void srd_peer_error_forget(struct srd_peer *peer)
{
	for (struct pending_error *pending; (pending = list_pop(&peer->pending_errors, struct pending_error, link));)
		free(pending);
}

COLD void srd_peer_error_delivered(struct srd_peer *peer)
{
	peer->posted_errors--;
	srd_peer_error_post_pending(peer);
}

/* It is sent again with the next traffic, in case the peer is still there. */
void srd_peer_error_failed(struct srd_peer *peer, const struct srd_header *header, int status)
{
	peer->posted_errors--;
	if (status != SRD_WC_BAD_DEST_QPN)
		enqueue(peer, header->send_id, header->op, (int)header->prov_errno);
}

void srd_peer_error_refuse(struct srd_peer *peer, uint32_t id, int prov_errno)
{
	enqueue(peer, id, SRD_BY_OP_ID, prov_errno);
	srd_peer_error_post_pending(peer);
}

void srd_peer_error_refuse_all(struct srd_peer *peer)
{
	enqueue(peer, 0, SRD_ALL_OPS, SRD_WC_BAD_DEST_QPN);
	srd_peer_error_post_pending(peer);
}

COLD void srd_peer_error_report(struct srd_rdm_op *op)
{
	struct srd_peer *peer = op->peer;

	if (op->prov_errno == FI_SRD_ERR_PEER_GAVE_UP ||
	    (op->prov_errno == FI_SRD_ERR_BAD_KEY && op->base.flags & (FI_READ | FI_WRITE)))
		return;
	if (op->has_remote_id) {
		enqueue(peer, op->remote_id, SRD_BY_OP_ID, op->prov_errno);
	} else if (!op->has_msg_id) {
		if (op->may_have_reached_peer && op->base.flags & FI_RMA && op->started_remote_op)
			enqueue(peer, op->id, SRD_BY_SENDERS_ID, op->prov_errno);
	} else if (!op->may_have_reached_peer) {
		give_up_msg_id(peer, op->msg_id, op->prov_errno);
	} else if (op->reached_peer && peer->next_msg_id - op->msg_id > MAX_MSG_ID_AGE) {
		enqueue(peer, op->id, SRD_BY_SENDERS_ID, op->prov_errno);
	} else {
		enqueue(peer, op->msg_id, op->reached_peer ? SRD_BY_MSG_ID : SRD_BY_MSG_ID_NEVER_SEEN, op->prov_errno);
	}
	srd_peer_error_post_pending(peer);
}

static struct srd_rdm_op *op_named_in(struct srd_peer *peer, const struct srd_header *header)
{
	return (header->op == SRD_BY_OP_ID ? srd_rdm_op_find : srd_rdm_op_find_by_remote_id)(peer, header->send_id);
}

/* Among homogeneous peers, libfabric's efa sends its own PEER_ERROR, which is longer, whatever our features. */
static bool is_from_srd(const struct srd_peer *peer, const struct srd_header *header)
{
	return srd_handshake_received(peer) ? peer->features & SRD_FEATURE_SRD : !header->payload_size;
}

bool srd_peer_error_arrived(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_rdm_op *op;

	if (header->op > SRD_ALL_OPS)
		return false;
	if (!is_from_srd(peer, header)) {
		peer->rdm->counts.stale_packets++;
		return true;
	}
	srd_info(FI_LOG_EP_DATA, "the peer gave up an operation: %s",
		 srd_strerror((int)header->prov_errno, NULL, NULL, 0));
	if (header->op == SRD_ALL_OPS) {
		peer->has_closed = true;
		peer->order_error = SRD_WC_BAD_DEST_QPN;
	} else if (header->op == SRD_BY_MSG_ID || header->op == SRD_BY_MSG_ID_NEVER_SEEN) {
		srd_abort_note_peer_error(srd_map_get(&peer->unfinished, header->send_id), header);
		srd_sequence_skip(peer, header->send_id);
	} else if ((op = srd_rdm_op_hold(op_named_in(peer, header)))) {
		srd_abort_note_peer_error(op, header);
		srd_rdm_op_abandon(op, header->prov_errno == FI_SRD_ERR_BAD_KEY ? FI_SRD_ERR_BAD_KEY :
										  FI_SRD_ERR_PEER_GAVE_UP);
		srd_rdm_op_put(op);
	} else {
		peer->rdm->counts.stale_packets++;
	}
	return true;
}
