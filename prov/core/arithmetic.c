#include "core/arithmetic.h"

#include <rdma/fi_domain.h>

#define OP(op) (1U << (op))
#define ANY_OPS \
	(OP(FI_SUM) | OP(FI_PROD) | OP(FI_LOR) | OP(FI_LAND) | OP(FI_LXOR) | OP(FI_ATOMIC_READ) | \
	 OP(FI_ATOMIC_WRITE) | OP(FI_CSWAP) | OP(FI_CSWAP_NE))
#define ORDER_OPS (OP(FI_MIN) | OP(FI_MAX) | OP(FI_CSWAP_LE) | OP(FI_CSWAP_LT) | OP(FI_CSWAP_GE) | OP(FI_CSWAP_GT))
#define BIT_OPS (OP(FI_BOR) | OP(FI_BAND) | OP(FI_BXOR) | OP(FI_MSWAP))
#define COMPLEX_OPS ANY_OPS
#define REAL_OPS (ANY_OPS | ORDER_OPS)
#define INTEGER_OPS (REAL_OPS | BIT_OPS)

// clang-format off
#define RESULT(op, expression) case op: old = (expression); break;
#define ANY_CASES \
	RESULT(FI_LOR, old || new) \
	RESULT(FI_LAND, old && new) \
	RESULT(FI_LXOR, !old != !new) \
	RESULT(FI_ATOMIC_WRITE, new) \
	RESULT(FI_CSWAP, other == old ? new : old) \
	RESULT(FI_CSWAP_NE, other != old ? new : old)
#define ORDER_CASES \
	RESULT(FI_MIN, new < old ? new : old) \
	RESULT(FI_MAX, new > old ? new : old) \
	RESULT(FI_CSWAP_LE, other <= old ? new : old) \
	RESULT(FI_CSWAP_LT, other < old ? new : old) \
	RESULT(FI_CSWAP_GE, other >= old ? new : old) \
	RESULT(FI_CSWAP_GT, other > old ? new : old)
#define COMPLEX_CASES ANY_CASES RESULT(FI_SUM, old + new) RESULT(FI_PROD, old * new)
#define REAL_CASES COMPLEX_CASES ORDER_CASES
/* Signed sums and products wrap, as they would on a card. */
#define INTEGER_CASES ANY_CASES ORDER_CASES \
	case FI_SUM: __builtin_add_overflow(old, new, &old); break; \
	case FI_PROD: __builtin_mul_overflow(old, new, &old); break; \
	RESULT(FI_BOR, old | new) \
	RESULT(FI_BAND, old & new) \
	RESULT(FI_BXOR, old ^ new) \
	RESULT(FI_MSWAP, (new & other) | (old & ~other))

#define DATATYPES(X) \
	X(INT8, int8_t, INTEGER) X(INT16, int16_t, INTEGER) X(INT32, int32_t, INTEGER) X(INT64, int64_t, INTEGER) \
	X(UINT8, uint8_t, INTEGER) X(UINT16, uint16_t, INTEGER) X(UINT32, uint32_t, INTEGER) X(UINT64, uint64_t, INTEGER) \
	X(INT128, __int128, INTEGER) X(UINT128, unsigned __int128, INTEGER) \
	X(FLOAT, float, REAL) X(DOUBLE, double, REAL) X(LONG_DOUBLE, long double, REAL) \
	X(FLOAT_COMPLEX, float _Complex, COMPLEX) X(DOUBLE_COMPLEX, double _Complex, COMPLEX) \
	X(LONG_DOUBLE_COMPLEX, long double _Complex, COMPLEX)
// clang-format on

#define AS_FUNCTION(name, type, family) \
	static void combine_##name(enum fi_op op, void *value, const void *operand, const void *compared) \
	{ \
		type old, new, other = 0; \
\
		memcpy(&old, value, sizeof(old)); \
		memcpy(&new, operand, sizeof(new)); \
		if (compared) \
			memcpy(&other, compared, sizeof(other)); \
		switch (op) { \
			family##_CASES default : break; \
		} \
		memcpy(value, &old, sizeof(old)); \
	}
DATATYPES(AS_FUNCTION) // NOLINT(bugprone-narrowing-conversions): C widens the small types, and they are to wrap

#define AS_ENTRY(name, type, family) [FI_##name] = { sizeof(type), family##_OPS, combine_##name },
static const struct datatype {
	size_t size;
	uint32_t ops;
	void (*combine)(enum fi_op op, void *value, const void *operand, const void *compared);
} datatypes[] = { DATATYPES(AS_ENTRY) };

size_t srd_arithmetic_size(uint64_t datatype, uint64_t op, enum srd_atomic_form form)
{
	if (datatype >= ARRAY_SIZE(datatypes) || op > FI_MSWAP || !(datatypes[datatype].ops & OP(op)))
		return 0;
	if ((op >= FI_CSWAP) != (form == SRD_ATOMIC_COMPARE) || (op == FI_ATOMIC_READ && form != SRD_ATOMIC_FETCH))
		return 0;
	return datatypes[datatype].size;
}

#define SWAP_AS(type) \
	case sizeof(type): { \
		type expected, desired; \
\
		memcpy(&expected, before, sizeof(type)); \
		memcpy(&desired, after, sizeof(type)); \
		return __atomic_compare_exchange_n((type *)target, &expected, desired, false, __ATOMIC_SEQ_CST, \
						   __ATOMIC_SEQ_CST); \
	}

/*
 * Another domain or the application may be changing the element too. Where the CPU has a compare-and-swap of that size,
 * this returns false on such a race, and the caller tries again.
 */
static bool swap(void *target, const void *before, const void *after, size_t size)
{
	switch ((uintptr_t)target % size ? 0 : size) {
		SWAP_AS(uint8_t)
		SWAP_AS(uint16_t)
		SWAP_AS(uint32_t)
		SWAP_AS(uint64_t)
	default:
		memcpy(target, after, size);
		return true;
	}
}

void srd_arithmetic_apply(uint64_t datatype, uint64_t op, void *target, const void *operand, const void *compared,
			  void *before)
{
	const struct datatype *type = &datatypes[datatype];
	char after[SRD_MAX_ELEMENT_SIZE];

	do {
		memcpy(before, target, type->size);
		if (op == FI_ATOMIC_READ)
			return;
		memcpy(after, before, type->size);
		type->combine(op, after, operand, compared);
	} while (!swap(target, before, after, type->size));
}
