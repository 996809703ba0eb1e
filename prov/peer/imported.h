/*
 * Being a peer: an owner such as lnx keeps the receive queue, and we ask it for a receive as each message arrives. Its
 * CQ and counters come in through FI_PEER in cq.c and counter.c.
 */
#ifndef PROV_PEER_IMPORTED_H
#define PROV_PEER_IMPORTED_H

#include "peer/rx_entry.h"
#include "rdm/match.h"

struct imported_receives {
	struct fid_ep fid;
	struct domain *domain;
	struct fid_peer_srx *owner;
	struct map waiting; /* our messages that are in its unexpected queue, by their entry */
	size_t users;
};

int imported_open(struct fid_domain *domain, struct fi_rx_attr *attributes, struct fid_ep **fid, void *context);
/* Our own matcher gets no receives. This passes its messages on to the owner. */
void imported_offer_messages(struct matcher *matcher);
/* An owner may pass another peer's descriptors. This returns own, filled with ours and with NULL for others. */
void **imported_sift_descriptors(const struct domain *domain, void **given, size_t count, void *own[MAX_PIECES]);
/* For an endpoint that is closing. */
void imported_drop_messages(struct endpoint *endpoint);

#endif
