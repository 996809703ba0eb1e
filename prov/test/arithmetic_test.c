/* The datatypes that the scenarios' Python has no arithmetic for, and wrapping. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <complex.h>
#include <rdma/fi_domain.h>

#include "core/arithmetic.h"

/* At an odd address, as a payload may be. */
#define EXPECT(datatype, type, op, old, operand, compared, expected) \
	do { \
		const type given[] = { old, operand, compared }; \
		char target[sizeof(type) + 1]; \
		type before, after; \
\
		memcpy(target + 1, &given[0], sizeof(type)); \
		srd_arithmetic_apply(datatype, op, target + 1, &given[1], &given[2], &before); \
		memcpy(&after, target + 1, sizeof(type)); \
		assert_true(before == (old) && after == (expected)); \
	} while (0)

static void wide_and_complex_types(void **state)
{
	const __int128 large = (__int128)1 << 100;

	EXPECT(FI_INT128, __int128, FI_MIN, large, -large, 0, -large);
	EXPECT(FI_UINT128, unsigned __int128, FI_MSWAP, 3, large + 4, large + 1, (unsigned __int128)large + 2);
	EXPECT(FI_LONG_DOUBLE, long double, FI_CSWAP_GT, 1.5L, 7, 2, 7);
	EXPECT(FI_DOUBLE_COMPLEX, double complex, FI_PROD, 1 + 2 * I, 3 + 4 * I, 0, -5 + 10 * I);
	EXPECT(FI_LONG_DOUBLE_COMPLEX, long double complex, FI_CSWAP, I, 5, 0, I);
	EXPECT(FI_INT8, int8_t, FI_SUM, INT8_MAX, 1, 0, INT8_MIN);
	EXPECT(FI_UINT16, uint16_t, FI_PROD, UINT16_MAX, UINT16_MAX, 0, 1);
}

static void only_meaningful_operations_exist(void **state)
{
	assert_int_equal(srd_arithmetic_size(FI_LONG_DOUBLE_COMPLEX, FI_SUM, SRD_ATOMIC_PLAIN),
			 sizeof(long double complex));
	assert_int_equal(srd_arithmetic_size(FI_FLOAT, FI_BOR, SRD_ATOMIC_PLAIN), 0);
	assert_int_equal(srd_arithmetic_size(FI_FLOAT_COMPLEX, FI_CSWAP_LE, SRD_ATOMIC_COMPARE), 0);
	assert_int_equal(srd_arithmetic_size(FI_INT8, FI_ATOMIC_READ, SRD_ATOMIC_PLAIN), 0);
	assert_int_equal(srd_arithmetic_size(FI_INT8, FI_CSWAP, SRD_ATOMIC_FETCH), 0);
	assert_int_equal(srd_arithmetic_size(FI_INT8, FI_SUM, SRD_ATOMIC_COMPARE), 0);
	assert_int_equal(srd_arithmetic_size(UINT32_MAX, FI_SUM, SRD_ATOMIC_PLAIN), 0);
	assert_int_equal(srd_arithmetic_size(FI_INT8, 32 + FI_SUM, SRD_ATOMIC_PLAIN), 0);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(wide_and_complex_types),
		cmocka_unit_test(only_meaningful_operations_exist),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
