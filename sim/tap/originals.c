/*
 * The driver's functions that the tap has replaced in each QP and CQ. libefa has different ones for wide WQEs, and for
 * CQs without a lock, and one process may use several kinds.
 */
#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "tap/tap.h"

struct hooked {
	const void *object;
	union originals originals;
};

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static void *entries;

static int compare_entries(const void *left, const void *right)
{
	const uintptr_t first = (uintptr_t) * (const void *const *)left,
			second = (uintptr_t) * (const void *const *)right;

	return (first > second) - (first < second);
}

union originals *sim_tap_originals(const void *qp_or_cq)
{
	struct hooked **found, *entry;

	pthread_rwlock_rdlock(&lock);
	found = tfind(&qp_or_cq, &entries, compare_entries);
	entry = found ? *found : NULL;
	pthread_rwlock_unlock(&lock);
	return entry ? &entry->originals : NULL;
}

union originals *sim_tap_new_originals(const void *qp_or_cq)
{
	union originals *originals = sim_tap_originals(qp_or_cq);
	struct hooked *entry;

	/* An entry outlives its object, and serves the next one at that address. */
	if (originals) {
		memset(originals, 0, sizeof(*originals));
		return originals;
	}
	entry = calloc(1, sizeof(*entry));
	if (!entry)
		abort();
	entry->object = qp_or_cq;
	pthread_rwlock_wrlock(&lock);
	if (!tsearch(entry, &entries, compare_entries))
		abort();
	pthread_rwlock_unlock(&lock);
	return &entry->originals;
}
