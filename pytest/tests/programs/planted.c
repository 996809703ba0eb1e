/*
 * planted BUG planted|fixed PORT [SERVER]: small programs, each with a bug that only some runs show, and with its fix.
 * The client sends, and the server receives.
 */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "oob.h"

#define STREAM_MESSAGES 300
#define BLOCKS 6
#define BLOCK_SIZE 16384
#define REQUESTS 10
#define RECORDS 10
#define PATIENCE_SECONDS 2

static struct endpoint endpoint;
static struct oob oob = { .endpoint = &endpoint, .ranks = 2 };
static bool is_fixed;

static void post_send(const void *buffer, size_t size, void *descriptor, uint64_t tag, void *context)
{
	ssize_t result;

	while ((result = fi_tsend(endpoint.ep, buffer, size, descriptor, oob.peers[!oob.rank], tag, context)) ==
	       -FI_EAGAIN)
		endpoint_progress(&endpoint);
	check("fi_tsend", result);
}

static void post_receive(void *buffer, size_t size, uint64_t tag)
{
	check("fi_trecv", fi_trecv(endpoint.ep, buffer, size, NULL, FI_ADDR_UNSPEC, tag, 0, NULL));
}

static void *await_completion(void)
{
	struct fi_cq_msg_entry entry;
	ssize_t result;

	while ((result = fi_cq_read(endpoint.cq, &entry, 1)) == -FI_EAGAIN)
		;
	check("fi_cq_read", result);
	return entry.op_context;
}

static void receive(void *buffer, size_t size, uint64_t tag)
{
	post_receive(buffer, size, tag);
	await_completion();
}

static void send_and_wait(const void *buffer, size_t size, uint64_t tag)
{
	post_send(buffer, size, NULL, tag, NULL);
	await_completion();
}

/* A paced stream never fills the send queue of a card that keeps up, so -FI_EAGAIN is taken for an error. */
static void eagain(void)
{
	static int numbers[STREAM_MESSAGES];
	int completed = 0;

	for (int i = 0; i < STREAM_MESSAGES; i++) {
		numbers[i] = i;
		if (!oob.rank) {
			receive(&numbers[i], sizeof(int), i);
			completed++;
			continue;
		}
		if (is_fixed)
			post_send(&numbers[i], sizeof(int), NULL, i, NULL);
		else
			check("fi_tsend", fi_tsend(endpoint.ep, &numbers[i], sizeof(int), NULL, oob.peers[0], i, NULL));
		usleep(10);
		while (endpoint_poll_cq(&endpoint, "a send"))
			completed++;
	}
	for (; completed < STREAM_MESSAGES; completed++)
		await_completion();
}

/* Two buffers take turns, and a completion is taken to be the older send's. */
static void reuse(void)
{
	static char blocks[2][BLOCK_SIZE];
	struct fid_mr *mr;

	check("fi_mr_reg", fi_mr_reg(endpoint.domain, blocks, sizeof(blocks), FI_SEND, 0, 0, 0, &mr, NULL));
	for (int i = 0; i < BLOCKS; i++) {
		char *block = blocks[i % 2];

		if (!oob.rank) {
			receive(block, BLOCK_SIZE, i);
			if (block[0] != i || block[BLOCK_SIZE - 1] != i)
				fail("a block", "it has another block's data");
			continue;
		}
		if (i >= 2) {
			char *const completed = await_completion();

			block = is_fixed ? completed : block;
		}
		memset(block, i, BLOCK_SIZE);
		post_send(block, BLOCK_SIZE, fi_mr_desc(mr), i, block);
		usleep(50);
	}
	for (int i = 0; oob.rank && i < 2; i++)
		await_completion();
	check("fi_close", fi_close(&mr->fid));
}

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static bool is_pending;

static void set_pending(bool value)
{
	pthread_mutex_lock(&lock);
	is_pending = value;
	pthread_cond_signal(&changed);
	pthread_mutex_unlock(&lock);
}

static void *progress_thread(void *unused)
{
	for (int i = 0; i < REQUESTS; i++) {
		await_completion();
		set_pending(false);
	}
	return unused;
}

/* A request is marked as pending after it was posted, by when the progress thread may have completed it. */
static void race(void)
{
	pthread_t thread;
	int number;

	for (int i = 0; !oob.rank && i < REQUESTS; i++)
		receive(&number, sizeof(number), i);
	if (!oob.rank)
		return;
	pthread_create(&thread, NULL, progress_thread, NULL);
	for (int i = 0; i < REQUESTS; i++) {
		if (is_fixed)
			set_pending(true);
		post_send(&i, sizeof(i), NULL, i, NULL);
		if (!is_fixed)
			set_pending(true);
		pthread_mutex_lock(&lock);
		while (is_pending)
			pthread_cond_wait(&changed, &lock);
		pthread_mutex_unlock(&lock);
	}
	pthread_join(thread, NULL);
}

static void receive_or_give_up(int *number, uint64_t tag)
{
	const time_t end = time(NULL) + PATIENCE_SECONDS;

	post_receive(number, sizeof(*number), tag);
	while (!endpoint_poll_cq(&endpoint, "a receive"))
		if (time(NULL) > end)
			exit(0);
}

/* The server outlives a client that dies between two records, but not one that dies between a header and its body. */
static void death(void)
{
	for (int i = 0, number; i < 2 * RECORDS; i++) {
		if (oob.rank)
			send_and_wait(&i, sizeof(i), i);
		else if (i % 2 == 0 || is_fixed)
			receive_or_give_up(&number, i);
		else
			receive(&number, sizeof(number), i);
	}
}

int main(int argc, char **argv)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} bugs[] = { { "eagain", eagain }, { "reuse", reuse }, { "race", race }, { "death", death } };
	struct fi_info *info;
	char hello = 0;

	is_fixed = !strcmp(argv[2], "fixed");
	oob.rank = argc > 4;
	load_libfabric();
	info = endpoint_getinfo(&(struct endpoint_options){ .provider = "efa", .newest_api = FI_VERSION(1, 18) });
	info->domain_attr->threading = FI_THREAD_SAFE;
	endpoint = endpoint_open(info);
	oob_connect(&oob, "127.0.0.1", argv[3]);
	for (unsigned int sender = 0; sender < 2; sender++)
		if (sender == oob.rank)
			send_and_wait(&hello, 1, UINT32_MAX);
		else
			receive(&hello, 1, UINT32_MAX);
	oob_barrier(&oob);
	for (size_t i = 0; i < sizeof(bugs) / sizeof(bugs[0]); i++)
		if (!strcmp(argv[1], bugs[i].name))
			bugs[i].run();
	oob_barrier(&oob);
	endpoint_close(&endpoint);
	return 0;
}
