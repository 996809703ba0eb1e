/* The address vector (AV). It holds only addresses: each rdm endpoint keeps its own state for a peer. */
#ifndef PROV_CORE_AV_H
#define PROV_CORE_AV_H

#include "core/domain.h"
#include "util/list.h"

struct srd_av {
	struct fid_av fid;
	struct srd_domain *domain;
	struct srd_av_entry *entries; /* by fi_addr_t; an entry without an AH is free */
	size_t count, capacity;
	uint32_t *holes; /* the free indices below count, as a heap with the lowest first */
	size_t hole_count;
	struct srd_map by_qp;	 /* from srd_qp_key() to the latest index for that QP, plus 1 */
	struct srd_map user_ids; /* from an index to its user id, if any, plus 2 so that none is NULL */
	struct list eps;
	bool has_only_user_ids; /* opened with FI_AV_USER_ID, so completions never show an index */
};

int srd_av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **fid, void *context);

static inline const struct srd_av_entry *srd_av_entry_at(const struct srd_av *av, fi_addr_t index)
{
	return index < av->count && av->entries[index].ah_entry ? &av->entries[index] : NULL;
}

/* The index that was inserted last for that srd_qp_key(), or FI_ADDR_NOTAVAIL. */
static inline fi_addr_t srd_av_find(const struct srd_av *av, uint64_t key)
{
	return (fi_addr_t)(uintptr_t)srd_map_get(&av->by_qp, key) - 1;
}

/* The index of that very address, also if a later endpoint with its QP number has been inserted since. */
fi_addr_t srd_av_index_of(const struct srd_av *av, const struct srd_av_entry *av_entry);

/* The source that completions show for an index. */
static inline fi_addr_t srd_av_user_id(const struct srd_av *av, fi_addr_t index)
{
	const void *id = srd_map_get(&av->user_ids, index);

	return id ? (uintptr_t)id - 2 : av->has_only_user_ids ? FI_ADDR_NOTAVAIL : index;
}

/* The index of a work completion's source, or FI_ADDR_NOTAVAIL. */
fi_addr_t srd_av_source(const struct srd_av *av, const struct srd_wc *wc);

#endif
