/* Processes that meet over TCP, to learn each other's addresses and to wait for each other. Rank 0 is the host. */
#ifndef PYTEST_PROGRAMS_PARTY_H
#define PYTEST_PROGRAMS_PARTY_H

#include "link.h"

#define PARTY_MAX_RANKS 256

struct party {
	const struct link *link; /* kept going during every wait */
	unsigned int rank, ranks;
	int sockets[PARTY_MAX_RANKS]; /* by rank; a guest has only the host's */
	fi_addr_t peers[PARTY_MAX_RANKS];
};

/* Needs the link, rank and ranks. Returns once this process has inserted all the others. */
void party_join(struct party *party, const char *host, const char *port);
void party_barrier(const struct party *party);

#endif
