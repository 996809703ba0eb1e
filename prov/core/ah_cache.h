/*
 * The cache of address handles (AHs), with one entry for each remote card.
 *
 * A card has room for few AHs, and any number of senders may reach it. Receiving needs no AH, so when the card is full,
 * an entry that no AV and no work request uses gives up its AH, and gets another when there is something to send.
 */
#ifndef PROV_CORE_AH_CACHE_H
#define PROV_CORE_AH_CACHE_H

#include "nic/nic.h"
#include "util/list.h"

struct srd_ah_entry {
	union ibv_gid gid;
	uint32_t id; /* not 0; unlike the AH's number, it lasts as long as the entry */
	bool has_ah, was_evicted;
	bool has_answered; /* with a handshake */
	struct srd_ah ah;
	size_t refcount;
	size_t av_count, wr_count; /* the users that need the AH */
	uint64_t retry_ns;	   /* 0 unless the card has refused an AH and no entry could give up its own */
	struct list link;
	struct srd_ah_cache *cache;
};

struct srd_ah_cache {
	struct srd_nic *nic;
	void *by_gid;	     /* a tsearch() tree */
	struct list holders; /* the entries with an AH, in the order in which they got it */
	uint32_t *ids;	     /* by AH number; 0 for none */
	uint32_t ids_size, last_id;
	size_t pinned_count, max_pinned; /* of entries that an AV uses */
};

void srd_ah_cache_init(struct srd_ah_cache *ah_cache, struct srd_nic *nic);
/* Once no entry is left. */
void srd_ah_cache_destroy(struct srd_ah_cache *ah_cache);

/* Finds or creates the entry for a GID, and takes a reference. The entry may have no AH. */
int srd_ah_cache_get(struct srd_ah_cache *ah_cache, const union ibv_gid *gid, struct srd_ah_entry **ah_entry);
/* The same for a GID that a packet has come from. Even if the card refuses it an AH, the packet must not be lost. */
int srd_ah_cache_get_sender(struct srd_ah_cache *ah_cache, const union ibv_gid *gid, struct srd_ah_entry **ah_entry);
void srd_ah_entry_put(struct srd_ah_entry *ah_entry);
/* The same for an AV entry, which keeps its AH, since the remote card's RDMA needs that too. */
int srd_ah_cache_pin(struct srd_ah_cache *ah_cache, const union ibv_gid *gid, struct srd_ah_entry **ah_entry);
void srd_ah_entry_unpin(struct srd_ah_entry *ah_entry);
/* Gets an AH for an entry that has none. -FI_EAGAIN if one becomes free once work requests have completed. */
int srd_ah_entry_restore(struct srd_ah_entry *ah_entry);

/* The entry's id, or 0. */
uint32_t srd_ah_cache_id_of(const struct srd_ah_cache *ah_cache, const union ibv_gid *gid);

/* The id of a work completion's source, or 0. For a moment after an AH is created, the card may still report a GID. */
static inline uint32_t srd_ah_cache_source(const struct srd_ah_cache *ah_cache, const struct srd_wc *wc)
{
	if (likely(wc->has_ah))
		return wc->ahn < ah_cache->ids_size ? ah_cache->ids[wc->ahn] : 0;
	return wc->has_gid ? srd_ah_cache_id_of(ah_cache, &wc->gid) : 0;
}

#endif
