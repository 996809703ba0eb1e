/* The CQ's ring against two counts: it grows wherever its head is, and errors stay in order. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "core/cq.h"
#include "test/fixture.h"

#define SEEDS 50
#define STEPS 4000
#define MAX_BATCH 12

static bool is_error(uint64_t number)
{
	return number % 37 == 0;
}

/* Returns the number of the first entry that is left. */
static uint64_t read_some(struct fid_cq *cq, size_t count, uint64_t next, uint64_t end)
{
	struct fi_cq_tagged_entry entries[MAX_BATCH];
	struct fi_cq_err_entry error = { 0 };
	ssize_t ready = 0;

	while ((size_t)ready < count && next + ready < end && !is_error(next + ready))
		ready++;
	assert_int_equal(fi_cq_read(cq, entries, count), ready ?: next == end ? -FI_EAGAIN : -FI_EAVAIL);
	for (ssize_t i = 0; i < ready; i++)
		assert_int_equal(entries[i].tag, next++);
	if (next == end || !is_error(next)) {
		assert_int_equal(fi_cq_readerr(cq, &error, 0), -FI_EAGAIN);
	} else if (!ready) {
		assert_int_equal(fi_cq_readerr(cq, &error, 0), 1);
		assert_int_equal(error.tag, next++);
	}
	return next;
}

static void entries_leave_in_the_order_that_they_came(void **state)
{
	for (unsigned int first = 1; first <= SEEDS; first++) {
		unsigned int seed = first;
		uint64_t written = 0, read = 0;
		struct srd_fixture fixture;
		struct srd_cq *cq;
		size_t first_capacity;

		srd_fixture_reset();
		srd_fixture_open(&fixture, 0);
		cq = srd_to_cq(&fixture.cq->fid);
		first_capacity = cq->capacity;
		for (int step = 0; step < STEPS || read < written; step++) {
			for (int left = step < STEPS ? rand_r(&seed) % (MAX_BATCH + 1) : 0; left; left--, written++)
				srd_cq_write(cq,
					     &(struct srd_completion){
						     .entry.tag = written,
						     .prov_errno = is_error(written) ? FI_SRD_ERR_CANCELED : 0 },
					     NULL);
			read = read_some(fixture.cq, 1 + rand_r(&seed) % MAX_BATCH, read, written);
		}
		assert_true(cq->capacity > 2 * first_capacity);
		srd_fixture_close(&fixture);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(entries_leave_in_the_order_that_they_came) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
