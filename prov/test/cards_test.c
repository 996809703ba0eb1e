/* Which cards fi_getinfo() shows. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "core/provider.h"
#include "nic/nic.h"

static struct card rxe = { .device = &(struct ibv_device){ .name = "rxe0" }, .is_stand_in = true };
static struct card efa = { .device = &(struct ibv_device){ .name = "efa_0" } };

static void a_stand_in_is_listed_only_for_want_of_an_efa_card(void **state)
{
	assert_true(card_is_listed(&rxe, &rxe, false));
	assert_true(card_is_listed(&efa, &efa, false));
	assert_false(card_is_listed(&rxe, &efa, false));
	assert_true(card_is_listed(&rxe, &efa, true));
}

static void the_tunable_chooses_by_whole_names(void **state)
{
	tunables.iface = "efa_01,rxe0";
	assert_true(card_is_listed(&rxe, &efa, false));
	assert_false(card_is_listed(&efa, &efa, true));
	tunables.iface = NULL;
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(a_stand_in_is_listed_only_for_want_of_an_efa_card),
					    cmocka_unit_test(the_tunable_chooses_by_whole_names) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
