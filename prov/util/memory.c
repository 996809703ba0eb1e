#include "util/memory.h"

#include <stdio.h>
#include <sys/resource.h>

#define UNKNOWN SIZE_MAX
#define KIB 1024
#define FIXED_RESERVE (32 << 20)
#define RESERVED_SHARE 64
#define MAX_PATH 1024

/* The files of a cgroup, and the lines of its memory.stat for the page cache, which the kernel can take back. */
static const struct cgroup_version {
	const char *controller, *mount, *limit, *usage, *active_cache, *inactive_cache;
} cgroup_versions[] = {
	{ "::", "/sys/fs/cgroup", "/memory.max", "/memory.current", "active_file ", "inactive_file " },
	{ ":memory:", "/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes", "total_active_file ",
	  "total_inactive_file " },
};

static FILE *open_in(const char *folder, const char *name)
{
	char path[MAX_PATH];

	return snprintf(path, sizeof(path), "%s%s", folder, name) < MAX_PATH ? fopen(path, "re") : NULL;
}

/* The number on the first line that begins with label, in bytes. */
static size_t read_size(const char *folder, const char *name, const char *label, size_t unit)
{
	FILE *file = open_in(folder, name);
	size_t size = UNKNOWN;
	char line[128], *end;

	if (!file)
		return UNKNOWN;
	while (fgets(line, sizeof(line), file)) {
		if (!strncmp(line, label, strlen(label))) {
			const size_t number = strtoull(line + strlen(label), &end, 10);

			size = end == line + strlen(label) ? UNKNOWN : number * unit;
			break;
		}
	}
	fclose(file);
	return size;
}

static size_t known_or_0(size_t size)
{
	return size == UNKNOWN ? 0 : size;
}

static size_t spare_under(size_t bound, size_t used, enum srd_reserve reserve)
{
	const size_t taken = known_or_0(used) + reserve * (FIXED_RESERVE + bound / RESERVED_SHARE);

	return bound == UNKNOWN ? SIZE_MAX : bound - MIN(bound, taken);
}

static size_t spare_on_node(const char *root, enum srd_reserve reserve)
{
	const size_t total = read_size(root, "/proc/meminfo", "MemTotal:", KIB);
	const size_t available = read_size(root, "/proc/meminfo", "MemAvailable:", KIB);

	return spare_under(total, total - MIN(total, available), reserve);
}

static size_t spare_under_rlimit(const char *root, int resource, const char *label, enum srd_reserve reserve)
{
	struct rlimit limit;

	if (getrlimit(resource, &limit) || limit.rlim_cur == RLIM_INFINITY)
		return SIZE_MAX;
	return spare_under(limit.rlim_cur, read_size(root, "/proc/self/status", label, KIB), reserve);
}

static size_t spare_in_cgroup(const char *folder, const struct cgroup_version *version, enum srd_reserve reserve)
{
	const size_t limit = read_size(folder, version->limit, "", 1);
	size_t usage, cache;

	if (limit == UNKNOWN)
		return SIZE_MAX;
	usage = known_or_0(read_size(folder, version->usage, "", 1));
	cache = known_or_0(read_size(folder, "/memory.stat", version->active_cache, 1)) +
		known_or_0(read_size(folder, "/memory.stat", version->inactive_cache, 1));
	return spare_under(limit, usage - MIN(usage, cache), reserve);
}

/* Every ancestor has a limit of its own. A container may see only its own cgroup, which is then at the mount point. */
static size_t spare_in_ancestry(const char *root, const struct cgroup_version *version, const char *cgroup,
				enum srd_reserve reserve)
{
	const size_t mount_length = strlen(root) + strlen(version->mount);
	char folder[MAX_PATH], *slash;
	size_t spare = SIZE_MAX;

	if (snprintf(folder, sizeof(folder), "%s%s%s/", root, version->mount, cgroup) >= MAX_PATH)
		return spare;
	while ((slash = strrchr(folder + mount_length, '/'))) {
		size_t own;

		*slash = '\0';
		own = spare_in_cgroup(folder, version, reserve);
		spare = MIN(spare, own);
	}
	return spare;
}

static size_t spare_in_cgroups(const char *root, enum srd_reserve reserve)
{
	FILE *file = open_in(root, "/proc/self/cgroup");
	size_t spare = SIZE_MAX;
	char line[MAX_PATH];

	if (!file)
		return spare;
	while (fgets(line, sizeof(line), file)) {
		const char *rest = line + strspn(line, "0123456789");

		line[strcspn(line, "\n")] = '\0';
		for (size_t i = 0; i < ARRAY_SIZE(cgroup_versions); i++) {
			const struct cgroup_version *version = &cgroup_versions[i];
			const size_t length = strlen(version->controller);
			const size_t own = strncmp(rest, version->controller, length) != 0 ?
						   SIZE_MAX :
						   spare_in_ancestry(root, version, rest + length, reserve);

			spare = MIN(spare, own);
		}
	}
	fclose(file);
	return spare;
}

COLD size_t srd_memory_to_spare(const char *root, enum srd_reserve reserve)
{
	const size_t each[] = {
		spare_on_node(root, reserve),
		spare_in_cgroups(root, reserve),
		spare_under_rlimit(root, RLIMIT_AS, "VmSize:", reserve),
		spare_under_rlimit(root, RLIMIT_DATA, "VmData:", reserve),
	};
	size_t spare = SIZE_MAX;

	for (size_t i = 0; i < ARRAY_SIZE(each); i++)
		spare = MIN(spare, each[i]);
	return spare;
}
