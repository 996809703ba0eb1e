/*
 * srd under the names of libfabric's efa provider, for programs that ask for those. Of two providers with one name,
 * libfabric hides the one with the lower version. Inside srd, and in its log, the names stay srd's own.
 */
#include <stdio.h>

#include "entry/entry.h"

#define NAME_LENGTH 3
#define LAST_REVISION 9999

/* "srd" and "srd-direct" differ from efa's fabrics in their first three letters alone. */
static bool rename_fabric(char *name, const char *from, const char *to)
{
	if (strncasecmp(name, from, NAME_LENGTH) != 0)
		return false;
	memcpy(name, to, NAME_LENGTH);
	return true;
}

bool srd_fabric_is_named(const char *given, const char *own)
{
	const bool is_efas = srd_tunables.as_efa && !strncmp(given, srd_efa_provider.name, NAME_LENGTH);

	return is_efas ? !strcmp(given + NAME_LENGTH, own + NAME_LENGTH) : !strcmp(given, own);
}

static int getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *given,
		   struct fi_info **results)
{
	struct fi_fabric_attr fabric_attr;
	struct fi_info hints;
	char name[FI_NAME_MAX];
	int error;

	if (given && given->fabric_attr) {
		hints = *given;
		fabric_attr = *given->fabric_attr;
		hints.fabric_attr = &fabric_attr;
		if (fabric_attr.prov_name && !strcasecmp(fabric_attr.prov_name, srd_efa_provider.name))
			fabric_attr.prov_name = (char *)srd_provider.name;
		snprintf(name, sizeof(name), "%s", fabric_attr.name ?: "");
		if (rename_fabric(name, srd_efa_provider.name, srd_provider.name))
			fabric_attr.name = name;
		given = &hints;
	}
	error = srd_getinfo(version, node, service, flags, given, results);
	for (struct fi_info *info = *results; info; info = info->next)
		rename_fabric(info->fabric_attr->name, srd_provider.name, srd_efa_provider.name);
	return error;
}

struct fi_provider *srd_as_efa(void)
{
	const uint32_t release = fi_version();

	/* libfabric 2.6.1 gives its own providers the version 206.10. */
	srd_efa_provider.version = FI_VERSION(100 * FI_MAJOR(release) + FI_MINOR(release), LAST_REVISION);
	srd_efa_provider.fi_version = release;
	srd_efa_provider.getinfo = getinfo;
	srd_efa_provider.fabric = srd_provider.fabric;
	srd_efa_provider.cleanup = srd_provider.cleanup;
	return &srd_efa_provider;
}
