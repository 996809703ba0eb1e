/*
 * srdlab-transfer [-p PROVIDER] [-s BYTES] [-l ADDRESS] PORT [SERVER]: one message from a client to a server, checked
 * byte for byte. The server listens on loopback, or on ADDRESS.
 *
 * The buffers are left unregistered, so the provider must register them itself to use RDMA.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "oob.h"

#define NEWEST_API FI_VERSION(1, 18)
#define TAG_WARM_UP 1
#define TAG_MESSAGE 2

static void transfer(const struct oob *oob, bool sending, void *buffer, size_t size, uint64_t tag)
{
	const struct endpoint *endpoint = oob->endpoint;
	const fi_addr_t peer = oob->peers[!oob->rank];
	ssize_t result;

	while ((result = sending ? fi_tsend(endpoint->ep, buffer, size, NULL, peer, tag, NULL) :
				   fi_trecv(endpoint->ep, buffer, size, NULL, FI_ADDR_UNSPEC, tag, 0, NULL)) ==
	       -FI_EAGAIN)
		endpoint_progress(endpoint);
	check(sending ? "fi_tsend" : "fi_trecv", result);
	while (!endpoint_poll_cq(endpoint, sending ? "the send" : "the receive"))
		;
}

/* The pattern depends on the offset, so misplaced data is noticed too. */
static uint8_t pattern(size_t offset)
{
	return (offset + 1) * 0x9e3779b97f4a7c15 >> 56;
}

int main(int argc, char **argv)
{
	struct endpoint_options options = { .provider = "efa", .newest_api = NEWEST_API };
	const char *own_address = "127.0.0.1", *server;
	size_t size = 4 << 20;
	struct endpoint endpoint;
	struct oob oob = { .endpoint = &endpoint, .ranks = 2 };
	char warm_up = 0;
	uint8_t *message;
	int option;

	while ((option = getopt(argc, argv, "p:s:l:")) != -1 && option != '?') {
		if (option == 'p')
			options.provider = optarg;
		else if (option == 'l')
			own_address = optarg;
		else
			size = strtoull(optarg, NULL, 10);
	}
	if (option != -1 || optind == argc)
		fail("usage", "srdlab-transfer [-p PROVIDER] [-s BYTES] [-l ADDRESS] PORT [SERVER]");
	server = argv[optind + 1];
	message = calloc(size + 1, 1);
	if (!message)
		fail("the message", strerror(ENOMEM));
	for (size_t i = 0; server && i < size; i++)
		message[i] = pattern(i);

	load_libfabric();
	endpoint = endpoint_open(endpoint_getinfo(&options));
	oob.rank = server != NULL;
	oob_connect(&oob, server ? server : own_address, argv[optind]);
	oob_barrier(&oob);
	/* One byte each way completes the handshakes, so that the sender knows the receiver's capabilities. */
	transfer(&oob, server, &warm_up, 1, TAG_WARM_UP);
	transfer(&oob, !server, &warm_up, 1, TAG_WARM_UP);
	transfer(&oob, server, message, size, TAG_MESSAGE);
	oob_barrier(&oob);
	endpoint_close(&endpoint);

	for (size_t i = 0; i < size; i++)
		if (message[i] != pattern(i))
			fail("the message", "it arrived damaged");
	if (!server)
		printf("received %zu bytes intact\n", size);
	free(message);
	return 0;
}
