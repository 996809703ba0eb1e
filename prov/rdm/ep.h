/*
 * The rdm path: ordered messages of any size, RMA and atomics, over a card that carries single packets in no order.
 *
 * An endpoint has peers (peer.h), and a peer has operations (operation.h), which its protocols (protocols.h) turn into
 * work requests. Whatever cannot be posted now, for any reason, is a job in its peer's backlog.
 */
#ifndef PROV_RDM_EP_H
#define PROV_RDM_EP_H

#include "core/path.h"
#include "direct/rq.h"
#include "nic/local/local.h"
#include "rdm/pkt_pool.h"
#include "rdm/wire.h"
#include "shm/shm.h"

struct srd_rdm_domain {
	struct srd_domain domain;
	struct srd_shm_domain *shm; /* or NULL */
	struct list grants;	    /* of one_copy.c */
	/* One search for upstream processes serves all endpoints. */
	uint64_t next_shm_search_ns;
	bool has_found_shm_users;
};

struct srd_peer;

// clang-format off
#define SRD_RDM_STATS(X) \
	X(peers) X(rdma_reads) X(rdma_writes) X(bare_sends) X(rnr_retries) X(device_errors) X(registration_fallbacks) \
	X(early_packets) X(stale_packets) X(malformed_packets) X(probes)
// clang-format on

/* flood.c */
struct srd_flood {
	struct srd_timer timer;
	size_t receive_buffers;
	size_t early_bytes; /* the part of the SRX's held_bytes that waits for an earlier message */
	size_t ceiling;	    /* of unexpected bytes, while the limit is lifted */
	bool is_out_of_memory;
	unsigned int stalled_rounds;
	uint64_t receives_before; /* how many had been posted when the first of those rounds began */
};

/* zero_copy.c: the empty packet that takes a receive back from the zero-copy QP. */
struct srd_reclaim {
	struct srd_wr wr;
	struct srd_ah_entry *own_ah; /* or NULL */
	struct srd_timer retry_timer;
	bool is_posted, is_awaited;
};

struct srd_rdm_ep {
	struct srd_ep ep;
	size_t mtu, max_inline, short_send_limit;
	uint64_t features;

	struct srd_map peers_by_qp; /* from srd_qp_key() to the latest peer with that QP number */
	struct list peers;
	struct list busy_peers; /* those with a backlog */
	struct srd_map dormant_by_key;
	struct list dormant_peers;	       /* the oldest first */
	size_t dormant_kept, dormant_to_probe; /* by the last sweep; in this one */
	struct srd_timer probe_timer, sweep_timer;
	struct srd_timer memory_timer; /* to run the backlogs again after an allocation has failed */

	struct srd_pool op_pool, wr_pool;
	size_t op_count;
	size_t posted_count;
	struct srd_wr *first_staged, **staged_end;
	struct srd_pkt_pool tx_pkts, rx_pkts;
	struct srd_timer trim_timer; /* of tx_pkts */
	size_t receives_used, refill_threshold;
	struct srd_flood flood;
	struct srd_qp *zero_copy_qp;	   /* or NULL */
	struct srd_direct_rq zero_copy_rq; /* of zero_copy_qp */
	struct srd_reclaim reclaim;

	/* local.c */
	struct srd_qp *local_qp; /* NULL if shared memory is off, as it is with a zero_copy_qp */
	struct srd_timer ring_timer;
	char *local_pkt_copy;
	struct {
		uint64_t sent, received, copies;
	} local_counts;
	struct srd_shm *shm; /* or NULL */
	bool may_open_shm;

#define AS_FIELD(name) uint64_t name;
	struct {
		SRD_RDM_STATS(AS_FIELD)
		uint64_t sent[SRD_PACKET_TYPE_LIMIT], received[SRD_PACKET_TYPE_LIMIT];
	} counts;
#undef AS_FIELD
	struct srd_srx srx;
};

extern const struct srd_path_ops srd_rdm_path;

static inline struct srd_rdm_domain *srd_to_rdm_domain(struct srd_domain *domain)
{
	return container_of(domain, struct srd_rdm_domain, domain);
}

static inline struct srd_rdm_ep *srd_to_rdm_ep(const struct srd_ep *ep)
{
	return container_of(ep, struct srd_rdm_ep, ep);
}

/* domain.c: entries of srd_rdm_path */

void srd_rdm_describe(struct srd_prov_info *prov_info);
void srd_rdm_domain_init(struct srd_domain *domain, const struct fi_info *info);
void srd_rdm_domain_destroy(struct srd_domain *domain);
void srd_rdm_mr_registered(struct srd_domain *domain, struct srd_mr *mr, const struct fi_mr_attr *attr, uint64_t flags);

/* dispatch.c */

/* Unpacks a packet's header, or counts the packet as malformed. */
bool srd_pkt_read(struct srd_rdm_ep *rdm, struct srd_header *header, const void *pkt, size_t size);
/* peer is NULL if the sender cannot be told. */
void srd_pkt_dispatch(struct srd_rdm_ep *rdm, struct srd_peer *peer, const struct srd_header *header);
/*
 * The short way for the usual packet: a plain eager message that is next in order, and has a receive. False, with
 * nothing changed, if the packet needs srd_pkt_dispatch().
 */
bool srd_pkt_deliver_usual(struct srd_peer *peer, const struct srd_header *header);
void srd_pkt_arrived(struct srd_rdm_ep *rdm, const struct srd_wc *wc);
void srd_rdm_refill_rq(struct srd_rdm_ep *rdm);

/* flood.c */

void srd_flood_init(struct srd_rdm_ep *rdm, size_t receive_buffers);
/* Whether used packet buffers may be reposted to the receive queue. */
bool srd_flood_admits_packets(struct srd_rdm_ep *rdm);
/* For the copy of a packet that has overtaken an earlier message. */
void srd_flood_charge_early(struct srd_rdm_ep *rdm, size_t bytes);
void srd_flood_release_early(struct srd_rdm_ep *rdm, size_t bytes);

/* linger.c */

/* Cancels the operations of a closing endpoint, but for what it owes its peers. */
void srd_rdm_begin_to_linger(struct srd_rdm_ep *rdm);
struct srd_debt srd_rdm_review_debt(struct srd_ep *ep);

#endif
