/* The memory that is left, as read from a made-up /proc and /sys. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <ftw.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

#include "util/memory.h"

#define MIB (1UL << 20)
#define LARGE_RESERVE(bound) (64 * MIB + (bound) / 32)

static char root[PATH_MAX / 2];

static void put(const char *name, const char *text)
{
	char path[PATH_MAX];
	FILE *file;

	snprintf(path, sizeof(path), "%s%s", root, name);
	for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = '\0';
		mkdir(path, 0700);
	}
	file = fopen(path, "w");
	assert_non_null(file);
	fputs(text, file);
	fclose(file);
}

static int set_up(void **state)
{
	snprintf(root, sizeof(root), "%s/memory-test-XXXXXX", getenv("TMPDIR") ?: "/tmp");
	assert_non_null(mkdtemp(root));
	put("/proc/meminfo", "MemTotal:  2097152 kB\nMemFree:  1 kB\nMemAvailable:  1048576 kB\n");
	return 0;
}

static int remove_one(const char *path, const struct stat *status, int type, struct FTW *place)
{
	return remove(path);
}

static int tear_down(void **state)
{
	return nftw(root, remove_one, 8, FTW_DEPTH | FTW_PHYS);
}

static size_t spare(void)
{
	return srd_memory_to_spare(root, SRD_LARGE_RESERVE);
}

static void the_node_bounds_it(void **state)
{
	assert_int_equal(spare(), 1024 * MIB - LARGE_RESERVE(2048 * MIB));
	put("/proc/meminfo", "MemTotal:  2097152 kB\nMemAvailable:  102400 kB\n");
	assert_int_equal(spare(), 0);
	assert_true(srd_memory_to_spare(root, SRD_SMALL_RESERVE) > 0);
}

static void an_ancestor_cgroup_bounds_it_and_its_page_cache_is_free(void **state)
{
	put("/proc/self/cgroup", "0::/job/step\n");
	put("/sys/fs/cgroup/job/step/memory.max", "max\n");
	put("/sys/fs/cgroup/job/memory.max", "536870912\n");
	put("/sys/fs/cgroup/job/memory.current", "419430400\n");
	put("/sys/fs/cgroup/job/memory.stat", "anon 1\ninactive_file 209715200\nactive_file 104857600\n");
	assert_int_equal(spare(), 412 * MIB - LARGE_RESERVE(512 * MIB));
}

static void a_container_has_its_cgroup_of_version_1_at_the_mount_point(void **state)
{
	put("/proc/self/cgroup", "12:cpu:/other\n11:memory:/docker/abc\n0::/\n");
	put("/sys/fs/cgroup/memory/memory.limit_in_bytes", "536870912\n");
	put("/sys/fs/cgroup/memory/memory.usage_in_bytes", "104857600\n");
	assert_int_equal(spare(), 412 * MIB - LARGE_RESERVE(512 * MIB));
}

#define WITH_FILES(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_FILES(the_node_bounds_it),
		WITH_FILES(an_ancestor_cgroup_bounds_it_and_its_page_cache_is_free),
		WITH_FILES(a_container_has_its_cgroup_of_version_1_at_the_mount_point),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
