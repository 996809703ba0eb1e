/* Which cards fi_getinfo() shows. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "nic/nic.h"
#include "util/tunables.h"

static struct srd_card rxe = { .device = &(struct ibv_device){ .name = "rxe0" }, .is_fallback = true };
static struct srd_card efa = { .device = &(struct ibv_device){ .name = "efa_0" } };

static void a_fallback_is_listed_only_for_want_of_an_efa_card(void **state)
{
	assert_true(srd_card_is_listed(&rxe, &rxe, false));
	assert_true(srd_card_is_listed(&efa, &efa, false));
	assert_false(srd_card_is_listed(&rxe, &efa, false));
	assert_true(srd_card_is_listed(&rxe, &efa, true));
}

static void the_tunable_chooses_by_whole_names(void **state)
{
	srd_tunables.iface = "efa_01,rxe0";
	assert_true(srd_card_is_listed(&rxe, &efa, false));
	assert_false(srd_card_is_listed(&efa, &efa, true));
	srd_tunables.iface = NULL;
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(a_fallback_is_listed_only_for_want_of_an_efa_card),
					    cmocka_unit_test(the_tunable_chooses_by_whole_names) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
