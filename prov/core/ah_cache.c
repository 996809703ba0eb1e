#include "core/ah_cache.h"

#include <search.h>

/* Other processes may free an AH at any time, but each attempt is a command to the card. */
#define RETRY_INTERVAL_NS (10 * NS_PER_MS)

void srd_ah_cache_init(struct srd_ah_cache *ah_cache, struct srd_nic *nic)
{
	*ah_cache = (struct srd_ah_cache){ .nic = nic, .max_pinned = SIZE_MAX };
	list_init(&ah_cache->holders);
}

void srd_ah_cache_destroy(struct srd_ah_cache *ah_cache)
{
	free(ah_cache->ids);
}

/* An entry starts with its GID, so a plain GID can serve as the search key. */
static int compare_gids(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(union ibv_gid));
}

static struct srd_ah_entry *find_entry(const struct srd_ah_cache *ah_cache, const union ibv_gid *gid)
{
	struct srd_ah_entry **found = tfind(gid, &ah_cache->by_gid, compare_gids);

	return found ? *found : NULL;
}

NOINLINE uint32_t srd_ah_cache_id_of(const struct srd_ah_cache *ah_cache, const union ibv_gid *gid)
{
	const struct srd_ah_entry *ah_entry = find_entry(ah_cache, gid);

	return ah_entry ? ah_entry->id : 0;
}

static bool make_room_for_id(struct srd_ah_cache *ah_cache, uint32_t ahn)
{
	const uint32_t size = 2 * ahn + 1;
	uint32_t *ids;

	if (ahn < ah_cache->ids_size)
		return true;
	ids = reallocarray(ah_cache->ids, size, sizeof(*ids));
	if (!ids)
		return false;
	memset(ids + ah_cache->ids_size, 0, (size - ah_cache->ids_size) * sizeof(*ids));
	ah_cache->ids = ids;
	ah_cache->ids_size = size;
	return true;
}

static int create_ah(struct srd_ah_entry *ah_entry)
{
	struct srd_ah_cache *ah_cache = ah_entry->cache;
	const struct srd_nic_ops *ops = ah_cache->nic->card->ops;
	const int error = ops->create_ah(ah_cache->nic, &ah_entry->gid, &ah_entry->ah);

	if (error)
		return error;
	if (!make_room_for_id(ah_cache, ah_entry->ah.ahn)) {
		ops->destroy_ah(&ah_entry->ah);
		return -FI_ENOMEM;
	}
	ah_cache->ids[ah_entry->ah.ahn] = ah_entry->id;
	list_append(&ah_cache->holders, &ah_entry->link);
	ah_entry->has_ah = true;
	ah_entry->retry_ns = 0;
	return 0;
}

static void destroy_ah(struct srd_ah_entry *ah_entry)
{
	ah_entry->has_ah = false;
	list_remove(&ah_entry->link);
	ah_entry->cache->ids[ah_entry->ah.ahn] = 0;
	ah_entry->cache->nic->card->ops->destroy_ah(&ah_entry->ah);
}

/* -FI_EAGAIN if only work requests stand in the way. */
static int evict_one(struct srd_ah_cache *ah_cache)
{
	int error = -FI_ENOMEM;

	list_for_each(struct srd_ah_entry, ah_entry, &ah_cache->holders, link) {
		if (ah_entry->av_count)
			continue;
		if (!ah_entry->wr_count) {
			destroy_ah(ah_entry);
			ah_entry->was_evicted = true;
			return 0;
		}
		error = -FI_EAGAIN;
	}
	return error;
}

static int create_or_evict(struct srd_ah_entry *ah_entry)
{
	int error;

	while ((error = create_ah(ah_entry)) == -FI_ENOMEM && !(error = evict_one(ah_entry->cache)))
		continue;
	return error;
}

int srd_ah_entry_restore(struct srd_ah_entry *ah_entry)
{
	int error;

	if (now_ns() < ah_entry->retry_ns)
		return -FI_ENOMEM;
	error = create_or_evict(ah_entry);
	if (error && error != -FI_EAGAIN)
		ah_entry->retry_ns = now_ns() + RETRY_INTERVAL_NS;
	return error;
}

static COLD void destroy_entry(struct srd_ah_entry *ah_entry)
{
	tdelete(ah_entry, &ah_entry->cache->by_gid, compare_gids);
	if (ah_entry->has_ah)
		destroy_ah(ah_entry);
	free(ah_entry);
}

/* A GID that the card rejects gets no entry, unless it is known to be a card's. */
static int create_entry(struct srd_ah_cache *ah_cache, const union ibv_gid *gid, bool is_known,
			struct srd_ah_entry **result)
{
	struct srd_ah_entry *ah_entry = malloc(sizeof(*ah_entry));
	int error;

	if (!ah_entry)
		return -FI_ENOMEM;
	ah_cache->last_id = ah_cache->last_id + 1 ?: 1;
	*ah_entry = (struct srd_ah_entry){ .gid = *gid, .id = ah_cache->last_id, .cache = ah_cache };
	if (!tsearch(ah_entry, &ah_cache->by_gid, compare_gids)) {
		free(ah_entry);
		return -FI_ENOMEM;
	}
	error = create_ah(ah_entry);
	if (error && error != -FI_ENOMEM && !is_known) {
		destroy_entry(ah_entry);
		return error;
	}
	*result = ah_entry;
	return 0;
}

static int get_entry(struct srd_ah_cache *ah_cache, const union ibv_gid *gid, bool is_known,
		     struct srd_ah_entry **result)
{
	int error = 0;

	*result = find_entry(ah_cache, gid);
	if (!*result)
		error = create_entry(ah_cache, gid, is_known, result);
	if (!error)
		(*result)->refcount++;
	return error;
}

int srd_ah_cache_get(struct srd_ah_cache *ah_cache, const union ibv_gid *gid, struct srd_ah_entry **result)
{
	return get_entry(ah_cache, gid, false, result);
}

int srd_ah_cache_get_sender(struct srd_ah_cache *ah_cache, const union ibv_gid *gid, struct srd_ah_entry **result)
{
	return get_entry(ah_cache, gid, true, result);
}

void srd_ah_entry_put(struct srd_ah_entry *ah_entry)
{
	if (!--ah_entry->refcount)
		destroy_entry(ah_entry);
}

int srd_ah_cache_pin(struct srd_ah_cache *ah_cache, const union ibv_gid *gid, struct srd_ah_entry **result)
{
	int error = srd_ah_cache_get(ah_cache, gid, result);

	if (error)
		return error;
	if (!(*result)->av_count && ah_cache->pinned_count == ah_cache->max_pinned)
		error = -FI_ENOMEM;
	else if (!(*result)->has_ah)
		error = create_or_evict(*result);
	if (error)
		srd_ah_entry_put(*result);
	else
		ah_cache->pinned_count += !(*result)->av_count++;
	return error;
}

void srd_ah_entry_unpin(struct srd_ah_entry *ah_entry)
{
	ah_entry->cache->pinned_count -= !--ah_entry->av_count;
	srd_ah_entry_put(ah_entry);
}
