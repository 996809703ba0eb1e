/* The top layer, the only one that knows every path: fi_getinfo(), and opening fabrics and domains. */
#ifndef PROV_ENTRY_ENTRY_H
#define PROV_ENTRY_ENTRY_H

#include "direct/direct.h"
#include "rdm/ep.h"

/* as_efa.c */

/* Call it once srd_provider is filled in. */
struct fi_provider *srd_as_efa(void);
/* Whether a caller's name for a fabric means ours of that name. */
bool srd_fabric_is_named(const char *given, const char *own);

/* prov_info.c */

struct srd_prov_info srd_prov_info_of(const struct srd_card *card, const struct srd_path_ops *path);
/* Finds the card and the path that a result of fi_getinfo() came from. */
int srd_prov_info_find(const struct fi_info *info, struct srd_prov_info *prov_info);

/* getinfo.c */

int srd_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
		struct fi_info **results);

/* nic_info.c */

/* NULL for want of memory. */
struct fid_nic *srd_nic_info_of(const struct srd_card *card);
struct fi_bus_attr srd_bus_of(const struct srd_card *card);

/* fabric.c and domain.c */

int srd_fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **fid, void *context);
int srd_domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **fid, void *context);
/* The oldest fabric of that name that is open, or NULL. If wanted is not NULL, no other will do. */
struct fid_fabric *srd_fabric_find_open(const char *name, const struct fid_fabric *wanted);
/* The same for a domain on that card and path. It must be in *fabric, or if that is NULL, sets it. */
struct fid_domain *srd_domain_find_open(const struct srd_prov_info *prov_info, struct fid_fabric **fabric,
					const struct fid_domain *wanted, bool needs_lock);

#endif
