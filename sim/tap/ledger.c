#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "device/packets.h"
#include "tap/tap.h"

struct key {
	const void *object; /* an AH, a QP, or the CQ on which a request completes */
	uint64_t wr_id;
};

struct record {
	struct key key;
	union ibv_gid gid;
	uint32_t qpn;
	uint64_t log_index, length;
	uint8_t op, packet_type;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *peers, *left_out, *requests;

static int compare_keys(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(struct key));
}

/* Replaces any record with the same key. Without memory, the log only loses a detail. */
static void remember(void **tree, struct record record)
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

static bool recall(void **tree, struct key key, bool forget, struct record *record)
{
	struct record **found;

	pthread_mutex_lock(&lock);
	found = tfind(&key, tree, compare_keys);
	if (found) {
		struct record *kept = *found;

		*record = *kept;
		if (forget) {
			tdelete(&key, tree, compare_keys);
			free(kept);
		}
	}
	pthread_mutex_unlock(&lock);
	return found;
}

void ledger_note_peer(const void *way, const union ibv_gid *gid, uint32_t qpn)
{
	remember(&peers, (struct record){ .key = { way, 0 }, .gid = *gid, .qpn = qpn });
}

void ledger_find_peer(const void *way, struct srdlab_post *post)
{
	struct record record;

	if (recall(&peers, (struct key){ way, 0 }, false, &record)) {
		memcpy(post->peer_gid, record.gid.raw, sizeof(record.gid.raw));
		post->peer_qpn = record.qpn ?: post->peer_qpn;
	}
}

void ledger_note_cq(const void *cq, bool sets_up_connections)
{
	struct record record = { .key = { cq, 0 } };

	if (sets_up_connections)
		remember(&left_out, record);
	else
		recall(&left_out, record.key, true, &record);
}

bool ledger_leaves_out(const void *cq)
{
	return recall(&left_out, (struct key){ cq, 0 }, false, &(struct record){ 0 });
}

void ledger_note_request(const void *cq, uint64_t wr_id, const struct srdlab_post *post, bool has_header)
{
	struct srdlab_tap *tap = current_tap();
	const uint8_t type = has_header ? packet_type_of(post->header, post->length) : 0;

	if (type)
		add_relaxed(&tap->packets[type], 1);
	tally_add(&tap->sent[post->op], 1, post->length);
	remember(&requests, (struct record){ .key = { cq, wr_id },
					     .log_index = tap_log(tap, post),
					     .length = post->length,
					     .op = post->op,
					     .packet_type = type });
}

void ledger_settle(const void *cq, uint64_t wr_id, bool failed, uint8_t status)
{
	struct srdlab_tap *tap = current_tap();
	struct record record;

	if (!recall(&requests, (struct key){ cq, wr_id }, true, &record) || !failed)
		return;
	tap_log_failure(tap, record.log_index, status);
	if (status == STATUS_FLUSHED)
		tally_add(&tap->sent[record.op], -1, record.length);
	else
		add_relaxed(&tap->sent[record.op].errors, 1);
	if (record.packet_type)
		atomic_fetch_sub(&tap->packets[record.packet_type], 1);
}
