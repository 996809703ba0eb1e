/* A peer: a remote endpoint that this one has exchanged packets with, and all that is kept for it. */
#ifndef PROV_RDM_PEER_H
#define PROV_RDM_PEER_H

#include "rdm/ep.h"

enum srd_peer_state {
	SRD_PEER_ACTIVE,  /* it holds a reference to itself */
	SRD_PEER_REMOVED, /* its operations are cancelled; with its last reference it becomes dormant */
	SRD_PEER_DEAD,	  /* removed because its QP is gone; with its last reference it is freed */
};

/* Each side sends one HANDSHAKE, in answer to the other's first packet. handshake.c has the table of transitions. */
enum srd_handshake_state {
	SRD_HANDSHAKE_NONE,	    /* neither is sent, and no packet of ours is asking for the peer's */
	SRD_HANDSHAKE_AWAITED,	    /* a packet of ours is posted, which the peer will answer with its HANDSHAKE */
	SRD_HANDSHAKE_SENT,	    /* ours is sent, but is still in the backlog or a packet has failed */
	SRD_HANDSHAKE_SENT_AWAITED, /* ours is sent, and the peer's is awaited */
	/* From here on, the peer's has been received. */
	SRD_HANDSHAKE_OWED,	  /* ours has failed, and is sent again after the peer's next packet */
	SRD_HANDSHAKE_DONE,	  /* both are exchanged, so requests need no raw address */
	SRD_HANDSHAKE_STALE,	  /* the peer may have forgotten us, so requests carry the raw address again */
	SRD_HANDSHAKE_STALE_OWED, /* stale, and ours has failed */
};

enum srd_handshake_event {
	SRD_ON_WR_POSTED,      /* any work request for the peer */
	SRD_ON_HANDSHAKE_SENT, /* ours is posted, or is in the backlog */
	SRD_ON_HANDSHAKE_RECEIVED,
	SRD_ON_CONTROL_FAILED, /* a control packet other than our HANDSHAKE */
	SRD_ON_HANDSHAKE_FAILED,
	SRD_ON_PEER_RESET, /* the peer is taken to have dropped its state for us */
	SRD_HANDSHAKE_EVENTS,
};

/*
 * An old msg_id with a raw address normally means that the peer has restarted its count. These states say whether to
 * believe that, and whether our own count has been reset for it already.
 */
enum srd_sequence_state {
	SRD_SEQUENCE_OPENING,		/* every request so far has had the raw address */
	SRD_SEQUENCE_ESTABLISHED,	/* one has come without it, so a loss can no longer mimic a restart */
	SRD_SEQUENCE_OPENING_RESET,	/* opening, and fi_av_remove() has done our side of a restart */
	SRD_SEQUENCE_ESTABLISHED_RESET, /* established, and fi_av_remove() has done the same */
	SRD_SEQUENCE_AMBIGUOUS, /* a lost message may have packets that look like a restart, so no restart is believed
				 */
};

/* An entry of a peer's backlog: something to post. It holds a reference to its peer. */
struct srd_job {
	struct list link;
	/* False if the job must wait and be run again. */
	bool (*run)(struct srd_job *job);
};

/* pacing.c */
struct srd_pacing {
	size_t window;	  /* how many packets may be in flight; 0 unless the peer is paced */
	size_t in_flight; /* of those that were posted under a window */
	size_t successes;
	struct list held; /* the jobs of packets that wait for room in the window */
	size_t held_count;
	struct list *last_refused; /* the latest of them that met RNR, during a back-off; or NULL */
};

struct srd_peer {
	struct srd_rdm_ep *rdm;
	struct srd_av_entry av_entry;
	fi_addr_t address;	/* FI_ADDR_NOTAVAIL unless it is in the AV */
	struct srd_peer *older; /* an earlier endpoint with the same AH and QP number */
	struct list link, in_busy;
	size_t refcount;
	enum srd_peer_state state;
	union ibv_gid gid; /* outlasts the AH, which a dormant peer gives up */

	/* local.c */
	bool is_local; /* on our node, and we have a local QP */
	uint16_t packets_until_connect;
	struct srd_outbound *outbound;	  /* or NULL */
	struct srd_local_source *inbound; /* or NULL */

	/* handshake.c */
	enum srd_handshake_state handshake;
	uint64_t features;
	uint32_t device_version;
	bool lacks_p2p;				/* its card may not be able to reach the memory behind its keys */
	uint32_t zero_copy_qpn, zero_copy_qkey; /* of its QP for zero-copy receive */

	/* sequence.c */
	enum srd_sequence_state sequence;
	uint64_t next_msg_id; /* the wire has its low 32 bits */
	uint32_t expected_msg_id;
	struct srd_map early;	   /* packets that are ahead of their turn, by msg_id */
	struct srd_map unfinished; /* the peer's messages that need more packets, by msg_id */
	int order_error;	   /* a prov_errno, if the peer waits for ever for a message of ours that was lost */

	/* backlog.c */
	struct list backlog;
	struct list *last_refused; /* the latest job that met RNR, during a back-off */
	size_t backlog_size, posted_count;
	struct srd_timer back_off_timer;
	uint64_t back_off_ns;
	unsigned int refusing_rounds; /* of flood.c's, in which the peer has taken no refused packet */

	struct srd_pacing pacing;

	/* peer_error.c */
	struct list pending_errors; /* PEER_ERROR packets that are yet to be posted */
	size_t posted_errors;	    /* with the card, or waiting for it */

	/* failure.c */
	bool is_gone;		     /* its QP was gone at the last probe */
	bool has_closed, had_closed; /* it has said so: by now; by the last round of probes */
	bool awaits_refusal;	     /* we are closing, and have dropped a packet of its */
	bool lacked_ah;		     /* the card had refused its AH at the last round of probes */
	bool was_active;	     /* a packet has arrived or been acknowledged since the last round of probes */

	/* op_id.c */
	struct srd_map ops_by_id;
	uint32_t last_op_id;

	struct list op_list; /* the unmatched ones first */
	size_t runt_bytes;   /* in flight */
};

/* peer.c */

struct srd_peer *srd_peer_find(const struct srd_rdm_ep *rdm, const struct srd_av_entry *av_entry);
/* address is the peer's index in the AV, or FI_ADDR_NOTAVAIL. NULL for want of memory. */
struct srd_peer *srd_peer_get_or_create(struct srd_rdm_ep *rdm, const struct srd_av_entry *av_entry, fi_addr_t address);
/* The peer, perhaps a removed one, that has the packet's source and any connid of its header; or NULL. */
struct srd_peer *srd_peer_by_source(const struct srd_rdm_ep *rdm, const struct srd_wc *wc,
				    const struct srd_header *header);
/* The sender of a packet. NULL if that cannot be told. */
struct srd_peer *srd_peer_of_packet(struct srd_rdm_ep *rdm, const struct srd_wc *wc, const struct srd_header *header);
/* Fails the peer's operations. The peer lives on until they and its WRs have ended. */
void srd_peer_remove(struct srd_peer *peer, int prov_errno);
void srd_peer_put(struct srd_peer *peer);
/* Frees the dormant peers, once no others are left. */
void srd_peers_destroy(struct srd_rdm_ep *rdm);

static inline bool srd_peer_is_removed(const struct srd_peer *peer)
{
	return peer->state != SRD_PEER_ACTIVE;
}

static inline struct srd_peer *srd_peer_hold(struct srd_peer *peer)
{
	peer->refcount++;
	return peer;
}

/* handshake.c */

uint64_t srd_rdm_features(const struct srd_rdm_ep *rdm);
/* Sends our HANDSHAKE if it is due. Called for every packet that arrives. */
void srd_handshake_answer(struct srd_peer *peer, const struct srd_header *header);
void srd_handshake_send(struct srd_peer *peer);
/* A HANDSHAKE of ours is in the peer's receive queue. */
void srd_handshake_delivered(struct srd_peer *peer, const void *pkt, size_t size);
void srd_handshake_advance(struct srd_peer *peer, enum srd_handshake_event event);
/* Adds our raw address or our connid, which changes the size of the header. */
void srd_header_set_source(const struct srd_peer *peer, struct srd_header *header);
/* True once the peer's features are known. Until then it triggers the handshake, unless a packet has done so. */
bool srd_handshake_require(struct srd_peer *peer);
bool srd_peer_supports(const struct srd_peer *peer, enum srd_feature feature);
/* Sends an empty EAGER_RTW, which any peer accepts and ignores. It also serves as the probe. */
void srd_handshake_trigger(struct srd_peer *peer);

/* Whether the peer's features are known from its HANDSHAKE. */
static inline bool srd_handshake_received(const struct srd_peer *peer)
{
	return peer->handshake >= SRD_HANDSHAKE_OWED;
}

/* backlog.c */

/* Runs the job now if it can, or queues it. An urgent job goes ahead of others, and waits only for a back-off. */
void srd_backlog_submit(struct srd_peer *peer, struct srd_job *job, bool urgent);
void srd_backlog_withdraw(struct srd_peer *peer, struct srd_job *job);
/* After RNR. Starts a back-off, after which the refused jobs go first, in the order of their refusal. */
void srd_backlog_retry(struct srd_peer *peer, struct srd_job *job);
/* Starts a back-off, unless one is running. */
void srd_backlog_back_off(struct srd_peer *peer);
/* Makes srd_backlog_progress() look at the peer. */
void srd_backlog_mark_busy(struct srd_peer *peer);
void srd_backlog_progress(struct srd_rdm_ep *rdm);
/* A job waits for memory, and no completion will announce that. */
void srd_backlog_wait_for_memory(struct srd_rdm_ep *rdm);

static inline bool srd_backlog_is_backing_off(const struct srd_peer *peer)
{
	return srd_timer_is_running(&peer->back_off_timer);
}

/*
 * With FI_RM_DISABLED the application's requests must meet the RNR that is to fail them. So a back-off then stops the
 * backlog only if refused jobs are in it, and not if pacing holds them all.
 */
static inline bool srd_backlog_is_paused(const struct srd_peer *peer)
{
	return srd_backlog_is_backing_off(peer) &&
	       (peer->rdm->ep.manages_resources || peer->last_refused != &peer->backlog);
}

static inline bool srd_backlog_is_clear(const struct srd_peer *peer)
{
	return !peer->backlog_size && !srd_backlog_is_backing_off(peer);
}

/* How many jobs wait to be posted, in the backlog or for the pacing window. */
static inline size_t srd_peer_waiting_count(const struct srd_peer *peer)
{
	return peer->backlog_size + peer->pacing.held_count;
}

/* pacing.c */

/* Keeps a packet's job until the window has room. An urgent job goes ahead of the others. */
void srd_pacing_hold(struct srd_peer *peer, struct srd_job *job, bool urgent);
/* After RNR. Starts a back-off and pacing, and holds the job. */
void srd_pacing_refused(struct srd_peer *peer, struct srd_job *job);
/* For a packet that counts in in_flight. */
void srd_pacing_completed(struct srd_peer *peer, int status);
void srd_pacing_progress(struct srd_peer *peer);

static inline bool srd_pacing_has_room(const struct srd_pacing *pacing)
{
	return !pacing->window || pacing->in_flight < pacing->window;
}

/* sequence.c */

/* Handles a message or an atomic if it is next by msg_id, and otherwise keeps a copy until it is. */
void srd_sequence_arrived(struct srd_peer *peer, const struct srd_header *header);
/* The peer's message with that msg_id will never come, or never be whole. */
void srd_sequence_skip(struct srd_peer *peer, uint32_t msg_id);
/* For a peer that has gone: delivers what overtook the messages that will never come. Those sends had completed. */
void srd_sequence_skip_gaps(struct srd_peer *peer);
void srd_sequence_lose_message(struct srd_peer *peer);
void srd_sequence_address_removed(struct srd_peer *peer);
void srd_sequence_forget(struct srd_peer *peer);

/* peer_error.c */

/* Sends a PEER_ERROR for a request that we refuse outright. id names the peer's operation. */
void srd_peer_error_refuse(struct srd_peer *peer, uint32_t id, int prov_errno);
/* Tells the peer that this endpoint is closed. */
void srd_peer_error_refuse_all(struct srd_peer *peer);
void srd_peer_error_post_pending(struct srd_peer *peer);
/* How many PEER_ERRORs wait for the posted ones to be delivered. */
size_t srd_peer_error_count_queued(const struct srd_peer *peer);
void srd_peer_error_forget(struct srd_peer *peer);
/* The work request of a PEER_ERROR has ended. */
void srd_peer_error_delivered(struct srd_peer *peer);
void srd_peer_error_failed(struct srd_peer *peer, const struct srd_header *header, int status);

/* failure.c */

/* Fails the operations that need more of the peer. Those that are wholly with the card end as they would have. */
void srd_peer_fail_ops(struct srd_peer *peer, int prov_errno);
/* Fails the sends, RMA and atomics that we have started, those whose packets the peer has refused too. */
void srd_peer_fail_transmits(struct srd_peer *peer, int prov_errno);
/* The path's card_lost(). */
void srd_failure_card_lost(struct srd_ep *ep);
/* Handles the failed work completion of a control packet that belongs to no operation. */
void srd_failure_of_control(struct srd_peer *peer, const void *pkt, size_t size, int status);
/* Probes the dormant peers, so that those that have gone can be freed. */
void srd_failure_sweep_dormant(struct srd_rdm_ep *rdm);
void srd_failure_start_probing(struct srd_rdm_ep *rdm);

/* Called when something begins to wait for a peer. Rounds of probes go on until nothing does. */
static inline void srd_failure_watch_peers(struct srd_rdm_ep *rdm)
{
	if (unlikely(!srd_timer_is_running(&rdm->probe_timer)))
		srd_failure_start_probing(rdm);
}

#endif
