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
	return &provider;
}
