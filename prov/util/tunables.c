#include "util/tunables.h"

#include "util/log.h"

struct srd_tunables srd_tunables;

static size_t read_tunable(const char *name, enum fi_param_type kind, size_t fallback, const char *meaning)
{
	size_t size = fallback;
	int flag;

	if (fallback == SRD_UNSET)
		fi_param_define(&srd_provider, name, kind, "%s", meaning);
	else
		fi_param_define(&srd_provider, name, kind, "%s (default: %zu)", meaning, fallback);
	if (kind == FI_PARAM_BOOL)
		return fi_param_get_bool(&srd_provider, name, &flag) ? fallback : (size_t)flag;
	fi_param_get_size_t(&srd_provider, name, &size);
	return size;
}

/* libfabric's variables for all providers. Our own tunable overrides each, if it is set. */
static void read_common_variables(void)
{
	char *monitor = NULL;
	size_t own_size;
	int flag = 0;

	srd_tunables.forbids_p2p = !fi_param_get_bool(NULL, "hmem_disable_p2p", &flag) && flag;
	if (fi_param_get_size_t(&srd_provider, "mr_max_cached_count", &own_size))
		fi_param_get_size_t(NULL, "mr_cache_max_count", &srd_tunables.mr_max_cached_count);
	if (fi_param_get_size_t(&srd_provider, "mr_max_cached_size", &own_size))
		fi_param_get_size_t(NULL, "mr_cache_max_size", &srd_tunables.mr_max_cached_size);
	if (fi_param_get_bool(&srd_provider, "mr_cache_enable", &flag) &&
	    !fi_param_get_str(NULL, "mr_cache_monitor", &monitor))
		srd_tunables.mr_cache_enable = strcmp(monitor, "disabled") != 0;
}

void srd_tunables_init(void)
{
#define AS_READING(name, kind, fallback, meaning) \
	srd_tunables.name = read_tunable(#name, FI_PARAM_##kind, fallback, meaning);
	SRD_TUNABLES(AS_READING)
	fi_param_define(&srd_provider, "iface", FI_PARAM_STRING, "%s",
			"The cards to list, with commas (default: all EFA cards, or else all plain verbs cards)");
	fi_param_get_str(&srd_provider, "iface", &srd_tunables.iface);
	read_common_variables();
}
