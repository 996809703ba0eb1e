/*
 * Messages within a node, through libfabric's shm provider. We are its owner: it asks our matcher for receives, and
 * hands its completions to us. It knows only its own descriptors, so each of our regions has a twin in its domain.
 */
#ifndef PROV_PEER_SHM_H
#define PROV_PEER_SHM_H

#include "peer/rx_entry.h"
#include "rdm/match.h"

#define MAX_NEIGHBOURS 256 /* shm's limit */

struct shm_domain {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
};

/* It stays in shm's AV for good: shm does not survive the removal of one that it has work with, or that sends again. */
struct neighbour {
	struct address address;
	fi_addr_t index; /* in our AV, or FI_ADDR_NOTAVAIL */
	fi_addr_t theirs;
	bool showed_life, was_refused, is_dead;
};

struct shm {
	struct endpoint *owner;
	struct matcher *matcher;
	struct fid_peer_cq own_cq;
	struct fid_peer_srx own_receives;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *receives, *endpoint;
	struct neighbour neighbours[MAX_NEIGHBOURS]; /* shm calls each by its place here */
	size_t neighbour_count;
	struct map by_index;
	struct pool pool;
	struct list transfers, ended;
	size_t under_way; /* the sends and matched messages among them that are not reported yet */
	uint64_t sent, received, bounced;
	unsigned int idle_turns;
	bool has_met_stranger;
};

/* One message, either way. */
struct shm_transfer {
	struct shm *shm;
	struct list link;
	struct neighbour *neighbour; /* NULL for an unknown sender */
	struct operation operation;
	struct iovec pieces[MAX_PIECES];
	void *descriptors[MAX_PIECES];
	char *bounce; /* what shm is given in the place of a buffer that it cannot use */
	struct own_rx_entry rx;
	size_t held_bytes; /* that it has told the matcher of */
	bool is_arriving, is_matched, is_reported, is_let_go, is_abandoned, ends_the_turn;
};

/* shm_setup.c. Where shm is absent or fails, these leave NULL, and the card's loopback serves. */

void shm_domain_open(struct domain *domain, const struct fi_info *info);
void shm_domain_close(struct domain *domain);
void shm_register(struct region *region, const struct fi_mr_attr *attributes, uint64_t flags);
struct shm *shm_open_for(struct endpoint *owner, struct matcher *matcher);
/* After the matcher has dropped its messages. */
void shm_close(struct shm *shm);
/* Also one whose address has been removed. */
struct neighbour *shm_find_neighbour(struct shm *shm, const struct address *address);
void shm_address_inserted(struct shm *shm, const struct place *place, fi_addr_t index);
void shm_address_removed(struct shm *shm, fi_addr_t index);

/* shm_transfer.c */

extern struct fi_ops_cq_owner shm_completion_ops;
extern struct fi_ops_srx_owner shm_receive_ops;

/* Whether this request is for shm to carry. */
bool shm_takes(const struct shm *shm, const struct request *request);
int shm_transmit(struct shm *shm, const struct request *request);
void shm_progress(struct shm *shm);
/* A look at shm costs more than one at the card, so it has few turns while only a stranger could have sent anything. */
bool shm_has_turn(struct shm *shm);
/* shm does not notice a death. This names those that are waited for, and have been silent since the last call. */
size_t shm_silent_neighbours(struct shm *shm, const struct neighbour *silent[MAX_NEIGHBOURS]);
void shm_neighbour_died(struct shm *shm, const struct place *place, int cause);
/* Once shm's endpoint is closed. */
void shm_drop_transfers(struct shm *shm);

#endif
