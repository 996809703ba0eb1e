#include "util/tunables.h"

#include "util/log.h"

struct srd_tunables srd_tunables;

/* Whose variable gives the tunable: srd's, or as efa, efa's if srd's is not set. */
static struct fi_provider *source_of(const char *name, enum fi_param_type kind)
{
	size_t unused;

	if (!srd_tunables.as_efa || fi_param_get(&srd_provider, name, &unused) != -FI_ENODATA)
		return &srd_provider;
	fi_param_define(&srd_efa_provider, name, kind, "As srd's variable of this name, which comes first");
	return &srd_efa_provider;
}

static size_t read_tunable(const char *name, enum fi_param_type kind, size_t fallback, const char *meaning)
{
	size_t size = fallback;
	int flag;

	if (fallback == SRD_UNSET)
		fi_param_define(&srd_provider, name, kind, "%s", meaning);
	else
		fi_param_define(&srd_provider, name, kind, "%s (default: %zu)", meaning, fallback);
	if (kind == FI_PARAM_BOOL)
		return fi_param_get_bool(source_of(name, kind), name, &flag) ? fallback : (size_t)flag;
	fi_param_get_size_t(source_of(name, kind), name, &size);
	return size;
}

static bool is_set(const char *name)
{
	size_t unused;

	return !fi_param_get(&srd_provider, name, &unused) || !fi_param_get(&srd_efa_provider, name, &unused);
}

/* libfabric's variables for all providers. Our own tunable overrides each, if it is set. */
static void read_common_variables(void)
{
	char *monitor = NULL;
	int flag = 0;

	srd_tunables.forbids_p2p = !fi_param_get_bool(NULL, "hmem_disable_p2p", &flag) && flag;
	if (!is_set("mr_max_cached_count"))
		fi_param_get_size_t(NULL, "mr_cache_max_count", &srd_tunables.mr_max_cached_count);
	if (!is_set("mr_max_cached_size"))
		fi_param_get_size_t(NULL, "mr_cache_max_size", &srd_tunables.mr_max_cached_size);
	if (!is_set("mr_cache_enable") && !fi_param_get_str(NULL, "mr_cache_monitor", &monitor))
		srd_tunables.mr_cache_enable = strcmp(monitor, "disabled") != 0;
}

void srd_tunables_init(void)
{
#define AS_READING(name, kind, fallback, meaning) \
	srd_tunables.name = read_tunable(#name, FI_PARAM_##kind, fallback, meaning);
	SRD_TUNABLES(AS_READING)
	fi_param_define(&srd_provider, "iface", FI_PARAM_STRING, "%s",
			"The cards to list, with commas (default: all EFA cards, or else all plain verbs cards)");
	fi_param_get_str(source_of("iface", FI_PARAM_STRING), "iface", &srd_tunables.iface);
	read_common_variables();
}
