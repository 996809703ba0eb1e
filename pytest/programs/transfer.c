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

#include "party.h"

#define NEWEST_API FI_VERSION(1, 18)
#define TAG_GREETING 1
#define TAG_MESSAGE 2

static void transfer(const struct party *party, bool sending, void *buffer, size_t size, uint64_t tag)
{
	const struct link *link = party->link;
	const fi_addr_t peer = party->peers[!party->rank];
	ssize_t result;

	while ((result = sending ? fi_tsend(link->ep, buffer, size, NULL, peer, tag, NULL) :
				   fi_trecv(link->ep, buffer, size, NULL, FI_ADDR_UNSPEC, tag, 0, NULL)) == -FI_EAGAIN)
		link_progress(link);
	check(sending ? "fi_tsend" : "fi_trecv", result);
	while (!link_poll(link, sending ? "the send" : "the receive"))
		;
}

/* No two pieces of the message look alike, so data in the wrong place is noticed too. */
static uint8_t pattern(size_t offset)
{
	return (offset + 1) * 0x9e3779b97f4a7c15 >> 56;
}

int main(int argc, char **argv)
{
	struct link_wishes wishes = { .provider = "efa", .newest_api = NEWEST_API };
	const char *own_address = "127.0.0.1", *server;
	size_t size = 4 << 20;
	struct link link;
	struct party party = { .link = &link, .ranks = 2 };
	char greeting = 0;
	uint8_t *message;
	int option;

	while ((option = getopt(argc, argv, "p:s:l:")) != -1 && option != '?') {
		if (option == 'p')
			wishes.provider = optarg;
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

	link_load_libfabric();
	link = link_open(link_find(&wishes));
	party.rank = server != NULL;
	party_join(&party, server ? server : own_address, argv[optind]);
	party_barrier(&party);
	/* A greeting each way gets the handshakes done, so that the sender knows what the receiver can do. */
	transfer(&party, server, &greeting, 1, TAG_GREETING);
	transfer(&party, !server, &greeting, 1, TAG_GREETING);
	transfer(&party, server, message, size, TAG_MESSAGE);
	party_barrier(&party);
	link_close(&link);

	for (size_t i = 0; i < size; i++)
		if (message[i] != pattern(i))
			fail("the message", "it arrived damaged");
	if (!server)
		printf("received %zu bytes intact\n", size);
	free(message);
	return 0;
}
