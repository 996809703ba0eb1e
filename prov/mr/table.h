/* The MRs of one protection domain: the application's, by key and by descriptor, and the provider's own in a cache. */
#ifndef PROV_MR_TABLE_H
#define PROV_MR_TABLE_H

#include "mr/cache.h"
#include "nic/nic.h"
#include "util/map.h"

struct srd_mr_table {
	struct srd_nic *nic;
	struct srd_map by_key;
	struct srd_map by_desc;	  /* tells our descriptors from another provider's */
	uint64_t keyless_count;	  /* of MRs that the card does not know, from which their keys are made */
	size_t hmem_call_permits; /* enabled endpoints that let us call an accelerator's library */
	struct srd_mr_cache cache;
	enum { SRD_P2P_UNTRIED, SRD_P2P_WORKS, SRD_P2P_FAILS } p2p;
};

void srd_mr_table_init(struct srd_mr_table *table, struct srd_nic *nic);
void srd_mr_table_destroy(struct srd_mr_table *table);

/* For an MR of the application's, which has its key. False for want of memory. */
bool srd_mr_table_insert(struct srd_mr_table *table, struct srd_mr *mr);
void srd_mr_table_remove(struct srd_mr_table *table, struct srd_mr *mr);
/* The application's MR that allows a peer this access, or NULL. */
struct srd_mr *srd_mr_table_verify(struct srd_mr_table *table, uint64_t key, uint64_t address, uint64_t length,
				   uint64_t access);
/* Copies up to SRD_IOV_LIMIT descriptors to own, with NULL for each that is another provider's. Returns own. */
void **srd_mr_table_filter_descs(const struct srd_mr_table *table, void **given, size_t count,
				 void *own[SRD_IOV_LIMIT]);

/*
 * While there is a permit, copies to every MR of accelerator memory are synchronous. These return -FI_EINVAL if that
 * cannot be arranged.
 */
int srd_mr_table_permit_hmem_calls(struct srd_mr_table *table);
int srd_mr_table_synchronize_copies(const struct srd_mr_table *table, const struct srd_mr *mr);

static inline void srd_mr_table_withdraw_permit(struct srd_mr_table *table)
{
	table->hmem_call_permits--;
}

/* Whether the card can reach accelerator memory. The first call probes, which starts the accelerator. */
bool srd_mr_table_has_p2p(struct srd_mr_table *table);

#endif
