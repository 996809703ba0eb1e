/* What the rdm path can do, and its part of a domain: the domain of libfabric's shm provider. */
#include "core/arithmetic.h"
#include "rdm/ep.h"

#define RDM_ORDER (FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW)
#define MAX_INJECT 4096 /* shm's limit */
#define RX_SIZE 65536	/* not enforced: posted receives cost the card nothing */
/* An atomic request is one packet, and every one is ordered. */
#define ATOMIC_HEADER_SIZE (24 + sizeof(struct srd_address) + SRD_IOV_LIMIT * sizeof(struct fi_rma_iov))

void srd_rdm_describe(struct srd_prov_info *prov_info)
{
	const size_t payload = prov_info->card->mtu - MIN(prov_info->card->mtu, SRD_MAX_REQUEST_HEADER_SIZE);

	prov_info->fabric_name = "srd";
	prov_info->type = FI_EP_RDM;
	prov_info->has_protocol = true;
	prov_info->caps |=
		FI_TAGGED | FI_ATOMIC | SRD_RMA_CAPS | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_PEER | FI_AV_USER_ID;
	if (srd_hmem_is_present())
		prov_info->caps |= FI_HMEM;
	prov_info->order = RDM_ORDER;
	prov_info->max_message = prov_info->max_rma = SIZE_MAX;
	prov_info->max_atomic = MIN(payload, SRD_MAX_ATOMIC_SIZE);
	prov_info->inject = MIN(payload, MAX_INJECT);
	prov_info->max_ordered = prov_info->card->mtu - MIN(prov_info->card->mtu, ATOMIC_HEADER_SIZE);
	prov_info->rx_size = RX_SIZE;
	prov_info->tx_iov_limit = prov_info->rx_iov_limit = prov_info->rma_iov_limit = SRD_IOV_LIMIT;
}

void srd_rdm_domain_init(struct srd_domain *domain, const struct fi_info *info)
{
	const int max_ah = domain->nic.card->dev_attr.max_ah;

	/* A sender that is not in the AV must be answered too, so the AV leaves one AH. */
	if (max_ah > 1)
		domain->ah_cache.max_pinned = max_ah - 1;
	srd_to_rdm_domain(domain)->shm = srd_shm_domain_open(info);
	list_init(&srd_to_rdm_domain(domain)->grants);
}

void srd_rdm_domain_destroy(struct srd_domain *domain)
{
	struct srd_shm_domain *shm = srd_to_rdm_domain(domain)->shm;

	if (shm)
		srd_shm_domain_close(shm);
}

void srd_rdm_mr_registered(struct srd_domain *domain, struct srd_mr *mr, const struct fi_mr_attr *attr, uint64_t flags)
{
	const struct srd_shm_domain *shm = srd_to_rdm_domain(domain)->shm;

	if (shm)
		srd_shm_register(shm, mr, attr, flags);
}
