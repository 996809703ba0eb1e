/* The hash table against a plain array, and the pool's ids. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "util/map.h"
#include "util/pool.h"

#define KEYS 300

static void map_agrees_with_an_array(void **state)
{
	void *expected[KEYS] = { 0 };
	unsigned int seed = 1;
	struct srd_map map = { 0 };

	for (uint64_t step = 1; step < 200000; step++) {
		const uint64_t key = rand_r(&seed) % KEYS, probe = rand_r(&seed) % KEYS;

		if (rand_r(&seed) % 2) {
			expected[key] = as_pointer(step);
			assert_true(srd_map_put(&map, key << 16, expected[key]));
		} else {
			assert_ptr_equal(srd_map_take(&map, key << 16), expected[key]);
			expected[key] = NULL;
		}
		assert_ptr_equal(srd_map_get(&map, probe << 16), expected[probe]);
	}
	srd_map_clear(&map, NULL);
}

static void a_pool_finds_only_what_is_allocated(void **state)
{
	struct srd_pool pool = { .object_size = 8 };
	void *object = srd_pool_alloc(&pool);
	const uint32_t index = srd_pool_index(object);

	assert_ptr_equal(srd_pool_at(&pool, index), object);
	assert_null(srd_pool_at(&pool, index + 1));
	srd_pool_free(&pool, object);
	assert_null(srd_pool_at(&pool, index));
	assert_ptr_equal(srd_pool_alloc(&pool), object);
	srd_pool_free(&pool, object);
	srd_pool_destroy(&pool);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(map_agrees_with_an_array),
		cmocka_unit_test(a_pool_finds_only_what_is_allocated),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
