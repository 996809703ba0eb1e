#include "oob.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static int open_socket(const char *host, const char *port, bool listening)
{
	struct addrinfo *addresses;
	const int error = getaddrinfo(host, port, &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &addresses);

	if (error)
		fail(host, gai_strerror(error));
	for (const struct addrinfo *address = addresses; address; address = address->ai_next) {
		const int fd = socket(address->ai_family, SOCK_STREAM, 0);

		if (fd < 0)
			continue;
		/* Accepted sockets inherit this. */
		setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
		if (listening ? !bind(fd, address->ai_addr, address->ai_addrlen) && !listen(fd, OOB_MAX_RANKS) :
				!connect(fd, address->ai_addr, address->ai_addrlen)) {
			freeaddrinfo(addresses);
			return fd;
		}
		close(fd);
	}
	fail(listening ? "cannot listen" : "cannot reach the other side", strerror(errno));
}

static void send_all(int fd, const void *bytes, size_t size)
{
	if (send(fd, bytes, size, MSG_NOSIGNAL) != (ssize_t)size)
		fail("the other side", "it has gone away");
}

static void receive_all(const struct oob *oob, int fd, void *bytes, size_t size)
{
	while (!poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 1))
		endpoint_progress(oob->endpoint);
	if (recv(fd, bytes, size, MSG_WAITALL) != (ssize_t)size)
		fail("the other side", "it has gone away");
}

/* Each rank fills in its own item, and receives all the others'. */
static void allgather(const struct oob *oob, void *items, size_t item_size)
{
	char *const bytes = items;

	if (oob->rank) {
		send_all(oob->sockets[0], bytes + oob->rank * item_size, item_size);
		receive_all(oob, oob->sockets[0], bytes, oob->ranks * item_size);
		return;
	}
	for (unsigned int rank = 1; rank < oob->ranks; rank++)
		receive_all(oob, oob->sockets[rank], bytes + rank * item_size, item_size);
	for (unsigned int rank = 1; rank < oob->ranks; rank++)
		send_all(oob->sockets[rank], bytes, oob->ranks * item_size);
}

static void accept_ranks(struct oob *oob, int listener)
{
	for (unsigned int connected = 1; connected < oob->ranks; connected++) {
		const int fd = accept(listener, NULL, NULL);
		unsigned int rank;

		if (fd < 0)
			fail("cannot reach the other side", strerror(errno));
		receive_all(oob, fd, &rank, sizeof(rank));
		if (!rank || rank >= oob->ranks || oob->sockets[rank])
			fail("the other side", "it is not one that was expected");
		oob->sockets[rank] = fd;
	}
	close(listener);
}

void oob_connect(struct oob *oob, const char *host, const char *port)
{
	struct endpoint_name names[OOB_MAX_RANKS];

	if (oob->rank) {
		oob->sockets[0] = open_socket(host, port, false);
		send_all(oob->sockets[0], &oob->rank, sizeof(oob->rank));
	} else {
		accept_ranks(oob, open_socket(host, port, true));
	}
	names[oob->rank] = endpoint_getname(oob->endpoint);
	allgather(oob, names, sizeof(names[0]));
	for (unsigned int rank = 0; rank < oob->ranks; rank++)
		if (rank != oob->rank)
			oob->peers[rank] = endpoint_av_insert(oob->endpoint, &names[rank]);
}

void oob_barrier(const struct oob *oob)
{
	char nothing[OOB_MAX_RANKS] = "";

	allgather(oob, nothing, 1);
}
