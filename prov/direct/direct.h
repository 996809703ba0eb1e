/* The direct and dgram paths. They differ only in what they describe, and so in the type of their QP. */
#ifndef PROV_DIRECT_DIRECT_H
#define PROV_DIRECT_DIRECT_H

#include "core/path.h"

extern const struct srd_path_ops srd_direct_path, srd_dgram_path;

/* The most receives that an application may post straight to a QP of this card. */
size_t srd_direct_rx_size(const struct srd_card *card);

/* prov_info.c */

void srd_direct_describe(struct srd_prov_info *prov_info);
void srd_dgram_describe(struct srd_prov_info *prov_info);

#endif
