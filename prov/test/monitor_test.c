/* When the memory monitor must decline, for a reason that the running kernel may not give. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <infiniband/verbs.h>

#include "mr/monitor.h"

/* As after ibv_fork_init() on a kernel that needs it. */
enum ibv_fork_status ibv_is_fork_initialized(void)
{
	return IBV_FORK_ENABLED;
}

static void nothing_is_cached_that_a_child_would_lack(void **state)
{
	char *buffer = test_malloc(1);

	assert_false(srd_monitor_subscribe((uintptr_t)buffer, (uintptr_t)buffer + 1));
	test_free(buffer);
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(nothing_is_cached_that_a_child_would_lack) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
