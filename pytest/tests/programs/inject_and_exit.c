/*
 * A child injects until it is refused, closes everything and exits. Its parent makes no progress until the child has
 * closed, and then receives.
 */
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "checked.h"

/* More than the receiver has room for, in its ring and on its card. */
#define COUNT 6000

static struct {
	char names[2][FI_NAME_MAX];
	atomic_int named;
	atomic_bool has_closed;
} * shared;
static struct fixture own;

static bool completes(void)
{
	const ssize_t result = fi_cq_read(own.cq, &(struct fi_cq_entry){ 0 }, 1);

	if (result == -FI_EAGAIN)
		sched_yield();
	else
		CHECK(result);
	return result == 1;
}

static void close_all(void)
{
	struct fid *const fids[] = { &own.endpoint->fid, &own.cq->fid, &own.av->fid, &own.domain->fid,
				     &own.fabric->fid };

	for (size_t i = 0; i < sizeof(fids) / sizeof(void *); i++)
		CHECK(fi_close(fids[i]));
	fi_freeinfo(own.info);
}

static void inject_all(void)
{
	for (long number = 0; number < COUNT; number++) {
		ssize_t result;

		while ((result = fi_inject(own.endpoint, &number, sizeof(number), 0)) == -FI_EAGAIN)
			completes();
		CHECK(result);
	}
	close_all();
	shared->has_closed = true;
}

static void receive_all(void)
{
	long number, right = 0;

	while (!shared->has_closed)
		usleep(1000);
	for (long expected = 0; expected < COUNT; expected++) {
		CHECK(fi_recv(own.endpoint, &number, sizeof(number), NULL, FI_ADDR_UNSPEC, NULL));
		while (!completes())
			;
		right += number == expected;
	}
	printf("%ld of %d in order\n", right, COUNT);
	close_all();
}

int main(void)
{
	bool is_sender;
	int status = 0;

	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	is_sender = !fork();
	own = fixture_open(FI_MSG, (struct fi_av_attr){ 0 }, (struct fi_cq_attr){ 0 });
	memcpy(shared->names[is_sender], own.name, sizeof(own.name));
	for (shared->named++; shared->named < 2;)
		sched_yield();
	CHECK(fi_av_insert(own.av, shared->names[!is_sender], 1, NULL, 0, NULL));
	(is_sender ? inject_all : receive_all)();
	wait(&status);
	return status != 0;
}
