/*
 * threaded_transfer PROVIDER PORT [SERVER]: four threads a side share one endpoint and one CQ. Each exchanges messages
 * with its opposite number, and checks every byte.
 */
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "oob.h"

#define THREADS 4
#define LARGEST (1 << 20)

static const size_t sizes[] = { 8, 4000, 30000, 100000, LARGEST, 8 };
static struct endpoint endpoint;
static struct oob oob = { .endpoint = &endpoint, .ranks = 2 };
static atomic_uint threads_started, intact;

/* An operation's context counts its completions, whichever thread reads them. */
static void progress(void)
{
	struct fi_cq_msg_entry entry;
	const ssize_t result = fi_cq_read(endpoint.cq, &entry, 1);

	if (result == -FI_EAGAIN)
		return;
	check("fi_cq_read", result);
	++*(atomic_uint *)entry.op_context;
}

static void fill(uint8_t *bytes, size_t size, uint64_t tag, unsigned int sender)
{
	for (size_t i = 0; i < size; i++)
		bytes[i] = (i + 2 * tag + sender) % 251;
}

static void exchange(uint8_t *out, uint8_t *in, size_t size, uint64_t tag)
{
	atomic_uint completions = 0;
	ssize_t result;

	fill(out, size, tag, oob.rank);
	check("fi_trecv", fi_trecv(endpoint.ep, in, size, NULL, FI_ADDR_UNSPEC, tag, 0, &completions));
	while ((result = fi_tsend(endpoint.ep, out, size, NULL, oob.peers[!oob.rank], tag, &completions)) == -FI_EAGAIN)
		progress();
	check("fi_tsend", result);
	while (completions < 2)
		progress();
	fill(out, size, tag, !oob.rank);
	if (memcmp(in, out, size) != 0)
		fail("a message", "its bytes are wrong");
	intact++;
}

static void *work(void *unused)
{
	const uint64_t thread = threads_started++;
	uint8_t *buffers = malloc(2 * (size_t)LARGEST);

	for (size_t i = 0; i < sizeof(sizes) / sizeof(sizes[0]); i++)
		exchange(buffers, buffers + LARGEST, sizes[i], i * THREADS + thread);
	free(buffers);
	return unused;
}

int main(int argc, char **argv)
{
	pthread_t threads[THREADS];
	struct fi_info *info;

	oob.rank = argc > 3;
	load_libfabric();
	info = endpoint_getinfo(&(struct endpoint_options){ .provider = argv[1], .newest_api = FI_VERSION(1, 18) });
	info->domain_attr->threading = FI_THREAD_SAFE;
	endpoint = endpoint_open(info);
	oob_connect(&oob, "127.0.0.1", argv[2]);
	for (int i = 0; i < THREADS; i++)
		pthread_create(&threads[i], NULL, work, NULL);
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);
	oob_barrier(&oob);
	endpoint_close(&endpoint);
	printf("%u messages intact\n", intact);
	return 0;
}
