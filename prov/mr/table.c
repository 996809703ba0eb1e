#include "mr/table.h"

#include "util/log.h"
#include "util/tunables.h"

void srd_mr_table_init(struct srd_mr_table *table, struct srd_nic *nic)
{
	*table = (struct srd_mr_table){ .nic = nic };
	srd_mr_cache_init(&table->cache, table);
}

void srd_mr_table_destroy(struct srd_mr_table *table)
{
	srd_mr_cache_destroy(&table->cache);
	srd_map_clear(&table->by_key, NULL);
	srd_map_clear(&table->by_desc, NULL);
}

bool srd_mr_table_insert(struct srd_mr_table *table, struct srd_mr *mr)
{
	if (srd_map_put(&table->by_desc, (uintptr_t)mr, mr) &&
	    (mr->fid.key == SRD_KEY_NO_ACCESS || srd_map_put(&table->by_key, mr->fid.key, mr)))
		return true;
	srd_map_take(&table->by_desc, (uintptr_t)mr);
	return false;
}

void srd_mr_table_remove(struct srd_mr_table *table, struct srd_mr *mr)
{
	srd_map_take(&table->by_key, mr->fid.key);
	srd_map_take(&table->by_desc, (uintptr_t)mr);
}

struct srd_mr *srd_mr_table_verify(struct srd_mr_table *table, uint64_t key, uint64_t address, uint64_t length,
				   uint64_t access)
{
	struct srd_mr *mr = srd_map_get(&table->by_key, key);

	return mr && (mr->access & access) == access && srd_mr_covers(mr, address, length) ? mr : NULL;
}

NOINLINE void **srd_mr_table_filter_descs(const struct srd_mr_table *table, void **given, size_t count,
					  void *own[SRD_IOV_LIMIT])
{
	for (size_t i = 0; i < MIN(count, SRD_IOV_LIMIT); i++)
		own[i] = given ? srd_map_get(&table->by_desc, (uintptr_t)given[i]) : NULL;
	return own;
}

int srd_mr_table_synchronize_copies(const struct srd_mr_table *table, const struct srd_mr *mr)
{
	if (!table->hmem_call_permits || !mr->hmem || mr->start == mr->end || mr->hmem->synchronize_copies(mr->start))
		return 0;
	srd_warn(FI_LOG_MR, "cannot make copies to accelerator memory synchronous, so the card could send stale bytes");
	return -FI_EINVAL;
}

int srd_mr_table_permit_hmem_calls(struct srd_mr_table *table)
{
	int error = 0;

	if (table->hmem_call_permits++)
		return 0;
	for (size_t i = 0; i < table->by_desc.capacity && !error; i++)
		if (table->by_desc.slots[i].value)
			error = srd_mr_table_synchronize_copies(table, table->by_desc.slots[i].value);
	if (error)
		srd_mr_table_withdraw_permit(table);
	return error;
}

bool srd_mr_table_has_p2p(struct srd_mr_table *table)
{
	if (table->p2p == SRD_P2P_UNTRIED)
		table->p2p =
			!srd_tunables.forbids_p2p && srd_hmem_has_p2p(table->nic->pd) ? SRD_P2P_WORKS : SRD_P2P_FAILS;
	return table->p2p == SRD_P2P_WORKS;
}
