#include "party.h"

#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static int open_socket(const char *host, const char *port, bool listening)
{
	struct addrinfo *places;
	const int problem = getaddrinfo(host, port, &(struct addrinfo){ .ai_socktype = SOCK_STREAM }, &places);

	if (problem)
		fail(host, gai_strerror(problem));
	for (const struct addrinfo *place = places; place; place = place->ai_next) {
		const int fd = socket(place->ai_family, SOCK_STREAM, 0);

		if (fd < 0)
			continue;
		/* Accepted sockets inherit this. */
		setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
		if (listening ? !bind(fd, place->ai_addr, place->ai_addrlen) && !listen(fd, PARTY_MAX_RANKS) :
				!connect(fd, place->ai_addr, place->ai_addrlen)) {
			freeaddrinfo(places);
			return fd;
		}
		close(fd);
	}
	fail(listening ? "cannot listen" : "cannot reach the other side", strerror(errno));
}

static void tell(int fd, const void *bytes, size_t size)
{
	if (send(fd, bytes, size, MSG_NOSIGNAL) != (ssize_t)size)
		fail("the other side", "it has gone away");
}

static void hear(const struct party *party, int fd, void *bytes, size_t size)
{
	while (!poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 1))
		link_progress(party->link);
	if (recv(fd, bytes, size, MSG_WAITALL) != (ssize_t)size)
		fail("the other side", "it has gone away");
}

/* Each process fills in its own item, and is given the others'. */
static void share(const struct party *party, void *items, size_t item_size)
{
	char *const bytes = items;

	if (party->rank) {
		tell(party->sockets[0], bytes + party->rank * item_size, item_size);
		hear(party, party->sockets[0], bytes, party->ranks * item_size);
		return;
	}
	for (unsigned int rank = 1; rank < party->ranks; rank++)
		hear(party, party->sockets[rank], bytes + rank * item_size, item_size);
	for (unsigned int rank = 1; rank < party->ranks; rank++)
		tell(party->sockets[rank], bytes, party->ranks * item_size);
}

static void admit_guests(struct party *party, int door)
{
	for (unsigned int guests = 1; guests < party->ranks; guests++) {
		const int fd = accept(door, NULL, NULL);
		unsigned int rank;

		if (fd < 0)
			fail("cannot reach the other side", strerror(errno));
		hear(party, fd, &rank, sizeof(rank));
		if (!rank || rank >= party->ranks || party->sockets[rank])
			fail("the other side", "it is not one that was expected");
		party->sockets[rank] = fd;
	}
	close(door);
}

void party_join(struct party *party, const char *host, const char *port)
{
	struct link_name names[PARTY_MAX_RANKS];

	if (party->rank) {
		party->sockets[0] = open_socket(host, port, false);
		tell(party->sockets[0], &party->rank, sizeof(party->rank));
	} else {
		admit_guests(party, open_socket(host, port, true));
	}
	names[party->rank] = link_name(party->link);
	share(party, names, sizeof(names[0]));
	for (unsigned int rank = 0; rank < party->ranks; rank++)
		if (rank != party->rank)
			party->peers[rank] = link_insert(party->link, &names[rank]);
}

void party_barrier(const struct party *party)
{
	char nothing[PARTY_MAX_RANKS] = "";

	share(party, nothing, 1);
}
