/* An address vector: a table of places. State for talking to one belongs to each rdm endpoint that does so. */
#ifndef PROV_CORE_AV_H
#define PROV_CORE_AV_H

#include "core/domain.h"
#include "util/list.h"

struct av {
	struct fid_av fid;
	struct domain *domain;
	struct place *places; /* by fi_addr_t; one without a host is free */
	size_t count, capacity;
	uint32_t *holes; /* the free indices below count, as a heap with the lowest first */
	size_t hole_count;
	struct map by_queue; /* queue_key() to the index, plus 1, that was inserted last */
	struct map user_ids; /* by index, plus 2 so that none is NULL; only those that were given one */
	struct list endpoints;
	bool has_only_user_ids; /* it was opened with FI_AV_USER_ID, so completions never show an index */
};

int av_open(struct fid_domain *domain, struct fi_av_attr *attributes, struct fid_av **fid, void *context);

static inline const struct place *av_place(const struct av *av, fi_addr_t index)
{
	return index < av->count && av->places[index].host ? &av->places[index] : NULL;
}

/* The latest entry for that queue_key(), or FI_ADDR_NOTAVAIL. */
static inline fi_addr_t av_find(const struct av *av, uint64_t key)
{
	return (fi_addr_t)(uintptr_t)map_get(&av->by_queue, key) - 1;
}

/* What completions call that index. */
static inline fi_addr_t av_user_id(const struct av *av, fi_addr_t index)
{
	const void *id = map_get(&av->user_ids, index);

	return id ? (uintptr_t)id - 2 : av->has_only_user_ids ? FI_ADDR_NOTAVAIL : index;
}

/* Who sent it, as far as the card can tell. */
fi_addr_t av_sender(const struct av *av, const struct nic_completion *completion);

#endif
