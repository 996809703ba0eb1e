/* flood COUNT SIZE LIMIT: a child sends as fast as it can, and its parent receives only once that is stopped. */
#include <fi_ext_srd.h>
#include <malloc.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/wait.h>
#include <unistd.h>

#include "checked.h"

#define TURNS_OF_A_STOP 10
#define MAX_STATS 256

static struct {
	char names[2][FI_NAME_MAX];
	atomic_ulong named, accepted, refused, received;
} * shared;
static struct fixture own;
static unsigned long count, size, limit;
static unsigned char *message;

static uint64_t statistic(const char *name)
{
	struct fi_srd_stat stats[MAX_STATS];
	struct fi_srd_stats_ops *ops;

	CHECK(fi_open_ops(&own.endpoint->fid, FI_SRD_STATS_OPS, 0, (void **)&ops, NULL));
	for (size_t i = ops->query(own.endpoint, stats, MAX_STATS); i--;)
		if (!strcmp(stats[i].name, name))
			return stats[i].value;
	abort();
}

static bool completes(void)
{
	const ssize_t result = fi_cq_read(own.cq, &(struct fi_cq_entry){ 0 }, 1);

	if (result == -FI_EAGAIN)
		sched_yield();
	else
		CHECK(result);
	return result == 1;
}

static void fill(unsigned char *bytes, unsigned long number)
{
	memset(bytes, (int)number, size);
	memcpy(bytes, &number, sizeof(number));
}

static void send_all(void)
{
	while (shared->accepted < count) {
		ssize_t result;

		fill(message, shared->accepted);
		result = fi_inject(own.endpoint, message, size, 0);
		if (result == -FI_EAGAIN) {
			completes();
			shared->refused++;
		} else {
			CHECK(result);
			shared->accepted++;
		}
	}
	while (shared->received < count)
		completes();
}

/* It is stopped if it is refused again and again, though we make progress in between. */
static bool sender_gets_stopped(void)
{
	for (unsigned long turns = 0, accepted = 0; shared->accepted < count; accepted = shared->accepted) {
		const unsigned long refused = shared->refused;

		while (shared->refused == refused && shared->accepted < count)
			completes();
		completes();
		turns = shared->accepted == accepted && statistic("unexpected_bytes") > limit ? turns + 1 : 0;
		if (turns == TURNS_OF_A_STOP)
			return true;
	}
	return false;
}

static size_t heap_bytes(void)
{
	return mallinfo2().uordblks + mallinfo2().hblkhd;
}

static void receive_all(void)
{
	unsigned char *expected = malloc(size);
	const size_t heap_before = heap_bytes();
	size_t stops = 0, most_held = 0, most_heap = 0, wrong = 0;

	while (shared->received < count) {
		stops += sender_gets_stopped();
		most_held = MAX(most_held, statistic("unexpected_bytes"));
		most_heap = MAX(most_heap, heap_bytes() - heap_before);
		for (const unsigned long accepted = shared->accepted; shared->received < accepted; shared->received++) {
			CHECK(fi_recv(own.endpoint, message, size, NULL, FI_ADDR_UNSPEC, NULL));
			while (!completes())
				;
			fill(expected, shared->received);
			wrong += memcmp(message, expected, size) != 0;
		}
	}
	printf("stops=%zu held=%zu heap=%zu wrong=%zu left=%zu by_shm=%zu\n", stops, most_held, most_heap, wrong,
	       (size_t)statistic("unexpected_bytes"), (size_t)statistic("shm.received"));
	free(expected);
}

int main(int argc, char **argv)
{
	bool is_sender;
	int status = 0;

	count = strtoul(argv[1], NULL, 10);
	size = strtoul(argv[2], NULL, 10);
	limit = strtoul(argv[3], NULL, 10);
	message = malloc(size);
	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	is_sender = !fork();
	own = fixture_open(FI_MSG, (struct fi_av_attr){ 0 }, (struct fi_cq_attr){ 0 });
	memcpy(shared->names[is_sender], own.name, sizeof(own.name));
	for (shared->named++; shared->named < 2;)
		sched_yield();
	CHECK(fi_av_insert(own.av, shared->names[!is_sender], 1, NULL, 0, NULL));
	(is_sender ? send_all : receive_all)();
	CHECK(fi_close(&own.endpoint->fid));
	wait(&status);
	return status != 0;
}
