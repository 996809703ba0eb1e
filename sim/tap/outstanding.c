/* The outstanding work requests, and the peers, Q_Keys and ignored CQs that logging them needs, in search trees. */
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "proto/packets.h"
#include "tap/tap.h"

struct key {
	const void *object; /* an AH, a QP, or the CQ on which a work request completes */
	uint64_t wr_id;
};

struct record {
	struct key key;
	union ibv_gid gid;
	uint32_t qpn, qkey;
	uint64_t log_index, length;
	uint8_t op, packet_type;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *peers, *qkeys, *ignored_cqs, *outstanding_wrs;

static int compare_keys(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(struct key));
}

/* Replaces any record with the same key. Without memory, the log only loses a detail. */
static void tree_put(void **tree, struct record record)
{
	struct record *copy = malloc(sizeof(*copy)), **found;

	if (!copy)
		return;
	*copy = record;
	pthread_mutex_lock(&lock);
	found = tsearch(copy, tree, compare_keys);
	if (found)
		**found = record;
	if (!found || *found != copy)
		free(copy);
	pthread_mutex_unlock(&lock);
}

static bool tree_get(void **tree, struct key key, bool take, struct record *record)
{
	struct record **found;

	pthread_mutex_lock(&lock);
	found = tfind(&key, tree, compare_keys);
	if (found) {
		struct record *kept = *found;

		*record = *kept;
		if (take) {
			tdelete(&key, tree, compare_keys);
			free(kept);
		}
	}
	pthread_mutex_unlock(&lock);
	return found;
}

void sim_tap_set_peer(const void *ah_or_qp, const union ibv_gid *gid, uint32_t qpn)
{
	tree_put(&peers, (struct record){ .key = { ah_or_qp, 0 }, .gid = *gid, .qpn = qpn });
}

void sim_tap_get_peer(const void *ah_or_qp, struct srdlab_post *post)
{
	struct record record;

	if (tree_get(&peers, (struct key){ ah_or_qp, 0 }, false, &record)) {
		memcpy(post->peer_gid, record.gid.raw, sizeof(record.gid.raw));
		post->peer_qpn = record.qpn ?: post->peer_qpn;
	}
}

void sim_tap_set_qkey(const struct ibv_qp *qp, uint32_t qkey)
{
	tree_put(&qkeys, (struct record){ .key = { qp, 0 }, .qkey = qkey });
}

uint32_t sim_tap_get_qkey(const struct ibv_qp *qp)
{
	struct record record;

	return qp->qp_type != IBV_QPT_RC && tree_get(&qkeys, (struct key){ qp, 0 }, false, &record) ? record.qkey :
												      PACKET_ANY_CONNID;
}

void sim_tap_set_cq_ignored(const void *cq, bool ignored)
{
	struct record record = { .key = { cq, 0 } };

	if (ignored)
		tree_put(&ignored_cqs, record);
	else
		tree_get(&ignored_cqs, record.key, true, &record);
}

bool sim_tap_cq_is_ignored(const void *cq)
{
	return tree_get(&ignored_cqs, (struct key){ cq, 0 }, false, &(struct record){ 0 });
}

void sim_tap_wr_posted(const void *cq, uint64_t wr_id, const struct srdlab_post *post)
{
	struct srdlab_tap *tap = sim_tap_get();
	const uint8_t type = post->packet_type;

	if (type)
		add_relaxed(&tap->packets[type], 1);
	sim_tap_count(&tap->sent[post->op], 1, post->length);
	tree_put(&outstanding_wrs, (struct record){ .key = { cq, wr_id },
						    .log_index = sim_tap_log(tap, post),
						    .length = post->length,
						    .op = post->op,
						    .packet_type = type });
}

void sim_tap_wr_completed(const void *cq, uint64_t wr_id, bool failed, uint8_t status)
{
	struct srdlab_tap *tap = sim_tap_get();
	struct record record;

	if (!tree_get(&outstanding_wrs, (struct key){ cq, wr_id }, true, &record) || !failed)
		return;
	sim_tap_log_failure(tap, record.log_index, status);
	if (status == STATUS_FLUSHED)
		sim_tap_count(&tap->sent[record.op], -1, record.length);
	else
		add_relaxed(&tap->sent[record.op].errors, 1);
	if (record.packet_type)
		atomic_fetch_sub(&tap->packets[record.packet_type], 1);
}
