/* An rdm endpoint on the mock NIC, with its domain, AV and CQ, opened through libfabric's own calls. */
#ifndef PROV_TEST_FIXTURE_H
#define PROV_TEST_FIXTURE_H

#include <rdma/fi_atomic.h>
#include <rdma/fi_tagged.h>

#include "test/mock_nic.h"
#include "util/tunables.h"

/* Sizes at which the protocols change, so that a few packets show each. */
#define MAX_MEDIUM_SIZE 1500
#define MIN_READ_SIZE 3000

struct srd_fixture {
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
};

/* Resets the mock NIC and the tunables. The test may change both before it opens a fixture. */
void srd_fixture_reset(void);
void srd_fixture_open(struct srd_fixture *fixture, size_t card);
/* Inserts the other's address into the fixture's AV. */
fi_addr_t srd_fixture_insert(struct srd_fixture *fixture, const struct srd_fixture *other);
/* Makes progress, and takes a completion or an error. False if there is neither. */
bool srd_fixture_next(struct srd_fixture *fixture, struct fi_cq_err_entry *entry);
uint64_t srd_fixture_stat(const struct srd_fixture *fixture, const char *name);
void srd_fixture_close_ep(struct srd_fixture *fixture);
/* Once its MRs are closed. */
void srd_fixture_close(struct srd_fixture *fixture);

#endif
