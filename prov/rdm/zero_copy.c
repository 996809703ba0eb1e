/*
 * Zero-copy receive. An endpoint that needs nothing of a header posts the application's buffers straight to a second
 * queue, and names that queue in its handshake. Messages then go there as bare payloads, with any CQ data as the
 * immediate:
 *
 *                                            <--  HANDSHAKE, with the second queue
 *     the payload alone, to that queue       -->
 *
 * The first queue goes on serving handshakes and RMA from the provider's own buffers. Each queue stages its own
 * receives, so a refill of the one can neither flush nor misdirect what FI_MORE keeps back for the other.
 */
#include "rdm/rdm.h"

#define COMPLETIONS_PER_POLL 32

bool sends_only_bare_messages(const struct rdm *rdm)
{
	return !(rdm->endpoint.caps & FI_TAGGED) && rdm->endpoint.options.max_size[KIND_MSG] <= rdm->mtu;
}

/* The conditions of libfabric 2.1, which sends bare payloads only if it receives them too. */
static bool is_suited(struct rdm *rdm)
{
	const struct endpoint *endpoint = &rdm->endpoint;
	const bool may_use_shm =
		endpoint->options.shm_permitted && tunables.enable_shm_transfer && endpoint->caps & FI_LOCAL_COMM;

	if (!tunables.use_zcpy_rx || endpoint->imported || !sends_only_bare_messages(rdm) || endpoint->keeps_order ||
	    may_use_shm || endpoint->caps & (FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV) ||
	    !endpoint->gets_descriptors)
		return false;
	return !(endpoint->caps & FI_HMEM) ||
	       (endpoint->options.p2p != FI_HMEM_P2P_DISABLED && domain_has_p2p(endpoint->domain));
}

int zero_copy_enable(struct rdm *rdm)
{
	struct endpoint *endpoint = &rdm->endpoint;
	const struct offer bare = offer_of(endpoint->domain->nic.card, PATH_DIRECT);
	struct ibv_sge nothing = rdm->outgoing.first_free->span;
	int error;

	if (!is_suited(rdm))
		return 0;
	endpoint->rx.size = MIN(endpoint->rx.size, bare.rx_size);
	error = endpoint_open_queue(
		endpoint,
		(struct queue_wishes){ .sends = 1, .receives = endpoint->rx.size, .receive_spans = bare.rx_pieces },
		&endpoint->second_queue);
	nothing.length = 0;
	if (!error)
		bare_receives_init(&rdm->zero_copy, endpoint, endpoint->second_queue, nothing);
	return error;
}

void zero_copy_disable(struct rdm *rdm)
{
	struct queue *queue = rdm->endpoint.second_queue;

	if (!queue)
		return;
	queue->driver->close_queue(queue);
	rdm->endpoint.second_queue = NULL;
	bare_receives_destroy(&rdm->zero_copy);
}

HOT APART bool zero_copy_progress(struct rdm *rdm)
{
	struct nic_completion completions[COMPLETIONS_PER_POLL];
	struct queue *queue = rdm->endpoint.second_queue;
	const size_t count = queue->driver->poll(queue, completions, ARRAY_SIZE(completions));

	for (size_t i = 0; i < count; i++)
		bare_receives_complete(&rdm->zero_copy, &completions[i], NULL);
	return count;
}

/* The card's acknowledgement says that the data is in the receive's buffer, which is all that delivery-complete asks.
 */
bool zero_copy_send(struct transfer *transfer)
{
	if (transfer->operation.flags & FI_TAGGED || transfer->operation.size > transfer->peer->rdm->mtu) {
		transfer_fail(transfer, FI_SRD_ERR_NOT_BARE);
		return true;
	}
	return post_data(transfer, NULL, transfer->operation.size);
}
