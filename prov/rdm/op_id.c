/*
 * The ids by which packets name operations. Each peer has its own count, and only operations that a packet names take
 * an id from it.
 *
 * The wire has 32 bits, so the count comes round. By then no packet is left for an operation that succeeded, since the
 * card would have given up on it. But the peer may answer one that failed at any time, as when it receives a cancelled
 * message hours later. The id of a failed operation is therefore retired for as long as the peer is known.
 */
#include "rdm/operation.h"

/* Stands for the operation of a retired id. */
static char retired;

NOINLINE uint32_t srd_rdm_op_id(struct srd_rdm_op *op)
{
	struct srd_peer *peer = op->peer;

	if (op->id)
		return op->id;
	do
		peer->last_op_id++;
	while (!peer->last_op_id || srd_map_get(&peer->ops_by_id, peer->last_op_id));
	if (srd_map_put(&peer->ops_by_id, peer->last_op_id, op))
		op->id = peer->last_op_id;
	else
		srd_rdm_op_fail(op, FI_SRD_ERR_NO_MEMORY);
	return op->id;
}

NOINLINE void srd_rdm_op_release_id(struct srd_rdm_op *op)
{
	if (op->prov_errno && (op->may_have_reached_peer || op->has_remote_id))
		srd_map_put(&op->peer->ops_by_id, op->id, &retired);
	else
		srd_map_take(&op->peer->ops_by_id, op->id);
}

struct srd_rdm_op *srd_rdm_op_find(const struct srd_peer *peer, uint32_t id)
{
	void *op = srd_map_get(&peer->ops_by_id, id);

	return op == &retired ? NULL : op;
}

/* From the end of the list, where the matched operations are. */
struct srd_rdm_op *srd_rdm_op_find_by_remote_id(const struct srd_peer *peer, uint32_t remote_id)
{
	for (struct list *link = peer->op_list.prev; link != &peer->op_list; link = link->prev) {
		struct srd_rdm_op *op = container_of(link, struct srd_rdm_op, in_peer);

		if (op->has_remote_id && op->remote_id == remote_id)
			return op;
	}
	return NULL;
}

struct srd_rdm_op *srd_rdm_op_awaiting(struct srd_peer *peer, uint32_t id, enum srd_await wait)
{
	struct srd_rdm_op *op = srd_rdm_op_find(peer, id);

	if (op && op->awaits & wait)
		return srd_rdm_op_hold(op);
	peer->rdm->counts.stale_packets++;
	return NULL;
}
