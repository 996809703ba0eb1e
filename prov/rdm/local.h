/* Peers on our own node: which of their packets go by a link of the local QP, and not by the card's loopback. */
#ifndef PROV_RDM_LOCAL_H
#define PROV_RDM_LOCAL_H

#include "rdm/peer.h"

/* Opens the local QP and prepares for libfabric's shm, as far as the endpoint may use shared memory. */
void srd_rdm_local_enable(struct srd_rdm_ep *rdm);
/* Once no peer is left. */
void srd_rdm_local_disable(struct srd_rdm_ep *rdm);
/* Opens libfabric's shm if the address is that of a process which will send that way. */
void srd_rdm_local_address_inserted(struct srd_rdm_ep *rdm, const struct srd_av_entry *av_entry, fi_addr_t index);

/* The rest is for peers with is_local. */

/* The link to the peer, which the first call opens. NULL if there is none. */
struct srd_outbound *srd_peer_link(struct srd_peer *peer);
/*
 * Finds the way for a packet with up to that much payload. False if the packet must wait. Otherwise *pkt is its place
 * in the link's ring, or NULL for the card.
 */
bool srd_peer_reserve(struct srd_peer *peer, size_t payload_size, char **pkt);
/* Handles the packets that the peer has left in its rings. They are older than a failure that the card reports. */
void srd_peer_drain_links(struct srd_peer *peer);
void srd_peer_close_links(struct srd_peer *peer);

#endif
