/*
 * libfabric's shm provider, by which an upstream process on our node sends. We send that way only with SEND_BY_SHM,
 * since shm can lose messages and hang. In the terms of fi_peer(3) we are its owner: shm asks our SRX for receives, and
 * writes its completions to us. It knows only its own descriptors, so each MR is registered in its domain too.
 */
#ifndef PROV_SHM_SHM_H
#define PROV_SHM_SHM_H

#include "srx/match.h"
#include "srx/rx_entry.h"

#define SRD_SHM_MAX_PEERS 256 /* shm's limit */

struct srd_shm_domain {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
};

/* A local peer stays in shm's AV for good: shm crashes if a removed peer has operations under way, or sends again. */
struct srd_shm_peer {
	struct srd_address address;
	fi_addr_t index; /* in our AV, or FI_ADDR_NOTAVAIL */
	fi_addr_t shm_address;
	bool was_active, was_refused, is_dead;
};

struct srd_shm {
	struct srd_ep *owner;
	struct srd_srx *srx;
	struct fid_peer_cq peer_cq;
	struct fid_peer_srx peer_srx;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *srx_ep, *ep;
	struct srd_shm_peer local_peers[SRD_SHM_MAX_PEERS]; /* the index is its user id in shm's AV */
	size_t local_peer_count;
	struct srd_map by_index;
	struct srd_pool pool;
	struct list op_list, ended;
	size_t under_way; /* sends and matched messages that are not reported yet */
	uint64_t sent, received, bounced;
	unsigned int idle_polls;
	bool has_unknown_peer;
};

/* One send or receive through shm. */
struct srd_shm_op {
	struct srd_shm *shm;
	struct list link;
	struct srd_shm_peer *local_peer; /* NULL for an unknown sender */
	struct srd_op base;
	struct iovec iovs[SRD_IOV_LIMIT];
	void *descs[SRD_IOV_LIMIT];
	char *bounce; /* given to shm for a buffer that it cannot use */
	struct srd_owned_rx_entry rx;
	size_t held_bytes; /* charged to the SRX */
	bool is_arriving, is_matched, is_reported, is_freed_by_shm, is_abandoned, stops_progress;
};

/* setup.c. Where shm is absent or fails, the open calls return NULL. */

struct srd_shm_domain *srd_shm_domain_open(const struct fi_info *info);
void srd_shm_domain_close(struct srd_shm_domain *shm);
void srd_shm_register(const struct srd_shm_domain *shm, struct srd_mr *mr, const struct fi_mr_attr *attr,
		      uint64_t flags);
/* Whether that endpoint, or any on this node, has a file of shm's and may send through it. */
bool srd_shm_is_used_by(const struct srd_av_entry *av_entry);
bool srd_shm_has_users(void);
struct srd_shm *srd_shm_open(const struct srd_shm_domain *domain, struct srd_ep *owner, struct srd_srx *srx);
/* After srd_srx_drop_messages(). */
void srd_shm_close(struct srd_shm *shm);
/* Also finds a peer whose address has been removed. */
struct srd_shm_peer *srd_shm_find_peer(struct srd_shm *shm, const struct srd_address *address);
void srd_shm_address_inserted(struct srd_shm *shm, const struct srd_av_entry *av_entry, fi_addr_t index);
void srd_shm_address_removed(struct srd_shm *shm, fi_addr_t index);

/* operation.c */

extern struct fi_ops_cq_owner srd_shm_cq_ops;
extern struct fi_ops_srx_owner srd_shm_srx_ops;

/* Whether this request is for shm to carry. */
bool srd_shm_takes(const struct srd_shm *shm, const struct srd_request *request);
int srd_shm_transmit(struct srd_shm *shm, const struct srd_request *request);
void srd_shm_progress(struct srd_shm *shm);
/* Polling shm costs more than polling the card, so it is done seldom while only an unknown peer could have sent. */
bool srd_shm_should_poll(struct srd_shm *shm);
/* shm does not notice a death. This lists the peers that we wait for and have not heard from since the last call. */
size_t srd_shm_silent_peers(struct srd_shm *shm, const struct srd_shm_peer *silent[SRD_SHM_MAX_PEERS]);
void srd_shm_peer_died(struct srd_shm *shm, const struct srd_av_entry *av_entry, int prov_errno);
/* Once shm's endpoint is closed. */
void srd_shm_drop_ops(struct srd_shm *shm);

#endif
