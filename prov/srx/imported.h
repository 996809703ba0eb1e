/*
 * An imported SRX (fi_peer(3)): an owner provider such as lnx keeps the receive queue, and we ask it for a receive as
 * each message arrives. core/cq.c and core/cntr.c import its CQ and counters.
 */
#ifndef PROV_SRX_IMPORTED_H
#define PROV_SRX_IMPORTED_H

#include "srx/match.h"
#include "srx/rx_entry.h"

struct srd_imported_srx {
	struct fid_ep fid;
	struct srd_domain *domain;
	struct fid_peer_srx *owner;
	struct srd_map waiting; /* our messages in the owner's unexpected queue, by their entry */
	size_t users;
};

int srd_imported_srx_open(struct fid_domain *domain, struct fi_rx_attr *attr, struct fid_ep **fid, void *context);
int srd_imported_srx_bind(struct fid *fid, struct srd_ep *ep, struct srd_srx *srx);
void srd_imported_srx_unbind(struct srd_srx *srx);
/* Passes the unexpected messages of our own SRX, which has no receives, on to the owner. */
void srd_imported_srx_forward(struct srd_srx *srx);
/* For an endpoint that is closing. */
void srd_imported_srx_drop_messages(struct srd_srx *srx);

#endif
