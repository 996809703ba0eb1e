/* The entry point that libfabric looks for. */
#include "core/provider.h"

#include "core/domain.h"
#include "core/info.h"
#include "core/watcher.h"

struct tunables tunables;

static size_t read_tunable(const char *name, enum fi_param_type kind, size_t fallback, const char *meaning)
{
	size_t size = fallback;
	int flag;

	if (fallback == UNSET)
		fi_param_define(&provider, name, kind, "%s", meaning);
	else
		fi_param_define(&provider, name, kind, "%s (default: %zu)", meaning, fallback);
	if (kind == FI_PARAM_BOOL)
		return fi_param_get_bool(&provider, name, &flag) ? fallback : (size_t)flag;
	fi_param_get_size_t(&provider, name, &size);
	return size;
}

/* What libfabric's own variables say to all providers. Where we have one of our own, and it is set, that counts. */
static void read_common_variables(void)
{
	char *monitor = NULL;
	size_t own_size;
	int flag = 0;

	tunables.forbids_p2p = !fi_param_get_bool(NULL, "hmem_disable_p2p", &flag) && flag;
	if (fi_param_get_size_t(&provider, "mr_max_cached_count", &own_size))
		fi_param_get_size_t(NULL, "mr_cache_max_count", &tunables.mr_max_cached_count);
	if (fi_param_get_size_t(&provider, "mr_max_cached_size", &own_size))
		fi_param_get_size_t(NULL, "mr_cache_max_size", &tunables.mr_max_cached_size);
	if (fi_param_get_bool(&provider, "mr_cache_enable", &flag) &&
	    !fi_param_get_str(NULL, "mr_cache_monitor", &monitor))
		tunables.mr_cache_enable = strcmp(monitor, "disabled") != 0;
}

static void clean_up(void)
{
	watcher_stop();
	cards_forget();
}

struct fi_provider provider = {
	.version = FI_VERSION(0, 1),
	.name = "srd",
	.getinfo = info_get,
	.fabric = fabric_open,
	.cleanup = clean_up,
};

struct fi_provider *fi_prov_ini(void);

FI_EXT_INI
{
	/* libfabric passes over a provider that claims less than its caller asks for. We use nothing newer than 2.1. */
	provider.fi_version = fi_version();
#define AS_READING(name, kind, fallback, meaning) \
	tunables.name = read_tunable(#name, FI_PARAM_##kind, fallback, meaning);
	TUNABLES(AS_READING)
	fi_param_define(&provider, "iface", FI_PARAM_STRING, "%s",
			"The cards to list, with commas (default: all EFA cards, or else all plain verbs cards)");
	fi_param_get_str(&provider, "iface", &tunables.iface);
	read_common_variables();
	return &provider;
}
