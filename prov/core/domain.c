#include "core/domain.h"

void srd_domain_share(struct srd_domain *domain)
{
	if (!domain->shared)
		pthread_mutex_lock(&domain->lock);
	domain->shared = true;
}

void srd_domain_put(struct srd_domain *domain)
{
	if (--domain->refcount)
		return;
	srd_mr_table_destroy(&domain->mr_table);
	srd_ah_cache_destroy(&domain->ah_cache);
	srd_nic_close(&domain->nic);
	pthread_mutex_destroy(&domain->lock);
	free(domain);
}
