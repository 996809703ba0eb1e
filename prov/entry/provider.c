/* The entry point that libfabric looks for. */
#include "entry/entry.h"
#include "mr/monitor.h"

static void clean_up(void)
{
	srd_monitor_stop();
	srd_card_list_free();
}

struct fi_provider *fi_prov_ini(void);

FI_EXT_INI
{
	/* libfabric passes over a provider that claims less than its caller asks for. We use nothing newer than 2.1. */
	srd_provider.fi_version = fi_version();
	srd_provider.getinfo = srd_getinfo;
	srd_provider.fabric = srd_fabric_open;
	srd_provider.cleanup = clean_up;
	srd_tunables_init();
	return &srd_provider;
}
