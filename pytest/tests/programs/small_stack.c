/* small_stack KIB: each form of atomic, at its largest, on a thread with that much stack. The endpoint is its own peer.
 */
#include <pthread.h>
#include <rdma/fi_atomic.h>

#include "checked.h"

#define MAX_COUNT 512
/* So large that no frame can step over it. */
#define GUARD_SIZE (1 << 20)

static struct fixture fixture;
static uint64_t target[MAX_COUNT], operands[MAX_COUNT], compared[MAX_COUNT], results[MAX_COUNT];

static void wait_for_completion(void)
{
	struct fi_cq_entry entry;
	ssize_t result;

	while ((result = fi_cq_read(fixture.cq, &entry, 1)) == -FI_EAGAIN)
		;
	CHECK(result);
}

static void *run_atomics(void *mr)
{
	const uint64_t address = (uintptr_t)target, key = fi_mr_key(mr);
	struct fid_ep *ep = fixture.endpoint;

	CHECK(fi_atomic(ep, operands, MAX_COUNT, NULL, 0, address, key, FI_UINT64, FI_SUM, NULL));
	wait_for_completion();
	CHECK(fi_fetch_atomic(ep, operands, MAX_COUNT, NULL, results, NULL, 0, address, key, FI_UINT64, FI_SUM, NULL));
	wait_for_completion();
	CHECK(fi_compare_atomic(ep, operands, MAX_COUNT / 2, NULL, compared, NULL, results, NULL, 0, address, key,
				FI_UINT64, FI_CSWAP_NE, NULL));
	wait_for_completion();
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_attr_t attributes;
	struct fid_mr *mr;
	pthread_t thread;

	fixture = fixture_open(FI_MSG | FI_ATOMIC, (struct fi_av_attr){ 0 }, (struct fi_cq_attr){ 0 });
	CHECK(fi_av_insert(fixture.av, fixture.name, 1, NULL, 0, NULL));
	CHECK(fi_mr_reg(fixture.domain, target, sizeof(target), FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &mr, NULL));
	for (size_t i = 0; i < MAX_COUNT; i++)
		operands[i] = 5;

	pthread_attr_init(&attributes);
	CHECK(-pthread_attr_setstacksize(&attributes, strtoul(argv[1], NULL, 10) << 10));
	CHECK(-pthread_attr_setguardsize(&attributes, GUARD_SIZE));
	CHECK(-pthread_create(&thread, &attributes, run_atomics, mr));
	pthread_join(thread, NULL);
	printf("target %lu %lu, results %lu %lu\n", target[0], target[MAX_COUNT - 1], results[0],
	       results[MAX_COUNT - 1]);
	return fi_close(&fixture.endpoint->fid);
}
