/*
 * srdlab-write-flag [--fixed] PORT [SERVER]: a program with a planted bug, for the demo. The client writes a record
 * into the server's memory, and then a flag which says that the record is there. But EFA does not keep writes in order.
 * With --fixed, the client writes the flag only when the record has been delivered.
 */
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <string.h>

#include "oob.h"

#define NEWEST_API FI_VERSION(1, 18)
#define RECORD 0x5eed5eed5eed5eed
#define WORK_POLLS 8

struct window {
	uint64_t address, key;
};

static volatile struct mailbox {
	uint64_t record, flag;
} mailbox;

static void await_completion(const struct endpoint *endpoint)
{
	while (!endpoint_poll_cq(endpoint, "an operation"))
		;
}

/* The server tells the client where its mailbox is. */
static void share_window(const struct oob *oob, struct window *window)
{
	const struct endpoint *endpoint = oob->endpoint;
	ssize_t result;

	while ((result = oob->rank ? fi_trecv(endpoint->ep, window, sizeof(*window), NULL, FI_ADDR_UNSPEC, 0, 0, NULL) :
				     fi_tsend(endpoint->ep, window, sizeof(*window), NULL, oob->peers[1], 0, NULL)) ==
	       -FI_EAGAIN)
		endpoint_progress(endpoint);
	check("sharing the window", result);
	await_completion(endpoint);
	oob_barrier(oob);
}

static void post_write(const struct oob *oob, const struct window *window, size_t offset, struct fid_mr *mr)
{
	const struct iovec local = { (char *)&mailbox + offset, sizeof(uint64_t) };
	const struct fi_rma_iov remote = { window->address + offset, sizeof(uint64_t), window->key };
	void *descriptor = fi_mr_desc(mr);
	const struct fi_msg_rma message = { .msg_iov = &local,
					    .desc = &descriptor,
					    .iov_count = 1,
					    .addr = oob->peers[0],
					    .rma_iov = &remote,
					    .rma_iov_count = 1 };
	ssize_t result;

	while ((result = fi_writemsg(oob->endpoint->ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE)) == -FI_EAGAIN)
		endpoint_progress(oob->endpoint);
	check("fi_writemsg", result);
}

static void publish(const struct oob *oob, const struct window *window, struct fid_mr *mr, bool is_fixed)
{
	mailbox = (struct mailbox){ RECORD, 1 };
	post_write(oob, window, offsetof(struct mailbox, record), mr);
	if (is_fixed)
		await_completion(oob->endpoint);
	for (int i = 0; i < WORK_POLLS; i++)
		endpoint_progress(oob->endpoint);
	post_write(oob, window, offsetof(struct mailbox, flag), mr);
	if (!is_fixed)
		await_completion(oob->endpoint);
	await_completion(oob->endpoint);
}

static void consume(const struct endpoint *endpoint)
{
	while (!mailbox.flag)
		endpoint_progress(endpoint);
	if (mailbox.record != RECORD)
		fail("the flag is set", "but the record has not arrived");
	puts("the record came before its flag");
}

int main(int argc, char **argv)
{
	const struct endpoint_options options = { .provider = "efa", .newest_api = NEWEST_API, .rma = true };
	const bool is_fixed = argc > 1 && !strcmp(argv[1], "--fixed");
	struct endpoint endpoint;
	struct oob oob = { .endpoint = &endpoint, .ranks = 2, .rank = argc > 2 + is_fixed };
	struct window window;
	struct fid_mr *mr;

	if (argc < 2 + is_fixed)
		fail("usage", "srdlab-write-flag [--fixed] PORT [SERVER]");
	load_libfabric();
	endpoint = endpoint_open_with_eq(endpoint_getinfo(&options));
	check("fi_mr_reg", fi_mr_reg(endpoint.domain, (void *)&mailbox, sizeof(mailbox), FI_WRITE | FI_REMOTE_WRITE, 0,
				     0, 0, &mr, NULL));
	window = (struct window){ (uintptr_t)&mailbox, fi_mr_key(mr) };
	oob_connect(&oob, oob.rank ? argv[2 + is_fixed] : "127.0.0.1", argv[1 + is_fixed]);
	share_window(&oob, &window);
	if (oob.rank)
		publish(&oob, &window, mr, is_fixed);
	else
		consume(&endpoint);
	oob_barrier(&oob);
	check("fi_close", fi_close(&mr->fid));
	endpoint_close(&endpoint);
	return 0;
}
