/* Out-of-band address exchange and barriers over TCP. Rank 0 listens, and every other rank connects to it. */
#ifndef PYTEST_PROGRAMS_OOB_H
#define PYTEST_PROGRAMS_OOB_H

#include "endpoint.h"

#define OOB_MAX_RANKS 256

struct oob {
	const struct endpoint *endpoint; /* progressed during every wait */
	unsigned int rank, ranks;
	int sockets[OOB_MAX_RANKS]; /* by rank; ranks other than 0 have only sockets[0] */
	fi_addr_t peers[OOB_MAX_RANKS];
};

/* The caller sets endpoint, rank and ranks. Returns once every other rank is in this process's AV. */
void oob_connect(struct oob *oob, const char *host, const char *port);
void oob_barrier(const struct oob *oob);

#endif
