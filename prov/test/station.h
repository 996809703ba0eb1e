/* An rdm endpoint on a memory card, with all that it needs, opened through libfabric's own calls. */
#ifndef PROV_TEST_STATION_H
#define PROV_TEST_STATION_H

#include <rdma/fi_atomic.h>
#include <rdma/fi_tagged.h>

#include "core/provider.h"
#include "test/memory_card.h"

/* Sizes at which the protocols change, so that a few packets show each. */
#define MAX_MEDIUM_SIZE 1500
#define MIN_READ_SIZE 3000

struct station {
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
};

/* A new world, and the tunables' values for it. The test may change both before it opens a station. */
void stations_reset(void);
void station_open(struct station *station, size_t card);
/* Returns what the station then calls the other. */
fi_addr_t station_meet(struct station *station, const struct station *other);
/* Makes progress, and takes a completion or an error. False if there is neither. */
bool station_next(struct station *station, struct fi_cq_err_entry *entry);
uint64_t station_stat(const struct station *station, const char *name);
void station_close_endpoint(struct station *station);
/* Once its regions are closed. */
void station_close(struct station *station);

#endif
