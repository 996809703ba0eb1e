/* What all paths have in common on a card. Each adds the rest itself. */
#include <stdio.h>

#include "entry/entry.h"

#define COMMON_CAPS (FI_MSG | FI_SEND | FI_RECV | FI_SOURCE | SRD_COMM_CAPS)

struct srd_prov_info srd_prov_info_of(const struct srd_card *card, const struct srd_path_ops *path)
{
	struct srd_prov_info prov_info = {
		.card = card,
		.path = path,
		.caps = COMMON_CAPS,
		.mr_mode = SRD_MR_KEY_MODES,
		.tx_size = MIN(srd_tunables.tx_size ?: SIZE_MAX,
			       MIN(card->max_send_wr, (size_t)card->dev_attr.max_cqe / 2)),
	};

	path->describe(&prov_info);
	snprintf(prov_info.domain_name, sizeof(prov_info.domain_name), "%s-%s", card->device->name,
		 prov_info.type == FI_EP_DGRAM ? "dgrm" : "rdm");
	return prov_info;
}

int srd_prov_info_find(const struct fi_info *info, struct srd_prov_info *prov_info)
{
	static const struct srd_path_ops *const paths[] = { &srd_direct_path, &srd_dgram_path, &srd_rdm_path };

	if (!info || !info->fabric_attr || !info->fabric_attr->name || !info->domain_attr || !info->domain_attr->name)
		return -FI_EINVAL;
	for (const struct srd_card *card = srd_card_list(); card; card = card->next) {
		for (size_t i = 0; i < ARRAY_SIZE(paths); i++) {
			*prov_info = srd_prov_info_of(card, paths[i]);
			if (srd_fabric_is_named(info->fabric_attr->name, prov_info->fabric_name) &&
			    !strcmp(info->domain_attr->name, prov_info->domain_name))
				return 0;
		}
	}
	return -FI_ENODEV;
}
