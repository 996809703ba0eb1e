#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "device/packets.h"
#include "tap/tap.h"

struct key {
	const void *object; /* an AH, or the CQ on which a request completes */
	uint64_t wr_id;
};

struct record {
	struct key key;
	union ibv_gid gid;
	uint64_t log_index;
	uint8_t packet_type;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *address_handles, *requests;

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

void ledger_note_ah(const struct ibv_ah *ah, const union ibv_gid *gid)
{
	remember(&address_handles, (struct record){ .key = { ah, 0 }, .gid = *gid });
}

void ledger_find_gid(const struct ibv_ah *ah, uint8_t *gid)
{
	struct record record;

	if (recall(&address_handles, (struct key){ ah, 0 }, false, &record))
		memcpy(gid, record.gid.raw, sizeof(record.gid.raw));
}

void ledger_note_request(const void *cq, uint64_t wr_id, const struct srdlab_post *post, bool has_header)
{
	struct srdlab_tap *tap = current_tap();
	const uint8_t type = has_header ? packet_type_of(post->header, post->length) : 0;

	if (type)
		add_relaxed(&tap->packets[type], 1);
	remember(&requests,
		 (struct record){ .key = { cq, wr_id }, .log_index = tap_log(tap, post), .packet_type = type });
}

void ledger_settle(const void *cq, uint64_t wr_id, bool failed, uint8_t status)
{
	struct srdlab_tap *tap = current_tap();
	struct record record;

	if (!recall(&requests, (struct key){ cq, wr_id }, true, &record) || !failed)
		return;
	tap_log_failure(tap, record.log_index, status);
	if (record.packet_type)
		atomic_fetch_sub(&tap->packets[record.packet_type], 1);
}
