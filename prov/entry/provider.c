/* The entry point that libfabric looks for. */
#include "core/closing.h"
#include "entry/entry.h"
#include "mr/monitor.h"

static bool is_loaded;

static void clean_up(void)
{
	is_loaded = false;
	srd_closing_wait_for_all();
	srd_monitor_stop();
	srd_card_list_free();
}

struct fi_provider *fi_prov_ini(void);

/* libfabric calls this each time that FI_PROVIDER_PATH leads to srd, and takes one provider from each call. */
FI_EXT_INI
{
	if (is_loaded)
		return &srd_provider;
	is_loaded = true;
	/* libfabric passes over a provider that claims less than its caller asks for. We use nothing newer than 2.1. */
	srd_provider.fi_version = fi_version();
	srd_provider.getinfo = srd_getinfo;
	srd_provider.fabric = srd_fabric_open;
	srd_provider.cleanup = clean_up;
	srd_tunables_init();
	return srd_tunables.as_efa ? srd_as_efa() : &srd_provider;
}
