/*
 * A card's objects, in tables that all processes of its node share. Only an object's owner changes it. Pointers in
 * an object are the owner's and mean nothing elsewhere.
 *
 * Calls that stand for a control command return 0 or a positive errno, as the kernel's would leave in errno.
 */
#ifndef SIM_DEVICE_OBJECTS_H
#define SIM_DEVICE_OBJECTS_H

#include <sys/queue.h>

#include "device/rings.h"
#include "fabric/fabric.h"

struct engine;
struct request;

/* The head of every object. */
struct slot {
	_Atomic uint32_t owner; /* a process number; 0 while free */
	_Atomic bool live;	/* set once the rest is filled in */
	uint32_t index, generation;
	uint32_t context; /* index of the context that made it */
	uint32_t pd;	  /* pd_id() of the PD that it belongs to, or 0 */
};

struct context {
	struct slot slot;
	uint32_t card;
	uint32_t family; /* shared with the contexts that forked children make from the same descriptor */
	_Atomic uint64_t pinned_pages;
};

struct pd {
	struct slot slot;
	uint32_t family;
	_Atomic bool has_twin_ahs;	/* two of the family have made one for the same card */
	_Atomic uint16_t ahn_by_card[]; /* a hint, checked against the AH itself */
};

struct ah {
	struct slot slot;
	uint32_t card; /* the destination */
	uint32_t references;
};

struct mr {
	struct slot slot;
	_Atomic uint32_t lkey; /* 0 once revoked */
	uint16_t access;
	bool owns_mapping; /* of a dmabuf */
	uint64_t iova, length;
	uint64_t address; /* where the owner process has these bytes */
};

struct cq {
	struct slot slot;
	uint32_t depth, entry_size, sub_count; /* depth is that of each sub-CQ */
	bool with_sgid, armed, overflowed;
	uint32_t users, queues_assigned;
	uint32_t produced[MAX_SUB_CQS];
	_Atomic uint16_t produced_total;
	/*
	 * A poll that runs dry rings no doorbell, so only the hooks can count what has been read. For a program that
	 * reads the ring itself there is no telling.
	 */
	_Atomic bool by_verbs;
	_Atomic uint16_t polled;
	uint32_t events;
	int event_fd, channel_fd; /* both ends of its completion channel, or -1 */
	uint64_t user_handle;
	char *rings;
	_Atomic uint32_t *doorbell;
	LIST_ENTRY(cq) link;
};

/* For the hang report. */
struct recent_packet {
	uint32_t length;
	uint16_t peer_card, peer_qpn;
	uint8_t op, type, status;
	bool received;
};

struct qp {
	/* Read by senders */
	struct slot slot;
	_Atomic uint32_t state, qkey;
	uint32_t rq_depth; /* in descriptors */
	bool datagram, unsolicited_write_recv;

	/* Written by senders, under the owner's inbox lock */
	alignas(CACHE_LINE) uint16_t rq_taken, rq_rung_seen;
	uint32_t receives_taken;

	/* The owner's */
	alignas(CACHE_LINE) struct card *card;
	struct qp_doorbells *doorbells;
	struct tally *tally;
	const char *sq_ring;
	struct request *requests, *free_requests;
	struct request *stalled; /* the request that a fault stopped the queue at */
	struct cq *send_cq, *recv_cq;
	uint32_t send_cq_index, recv_cq_index, send_sub_cq, recv_sub_cq;
	uint32_t sq_depth, wqe_size, requests_used;
	uint32_t sequence; /* requests fetched so far */
	uint16_t sq_fetched;
	uint8_t sq_phase, rnr_retry;
	uint32_t sq_psn;
	uint64_t rung_in_sweep; /* see engine_sweep() */
	struct qp_limits {
		uint32_t send_wr, recv_wr, send_sge, recv_sge, inline_data;
	} limits;
	_Atomic bool posts_by_verbs;
	_Atomic uint32_t unrung; /* requests in libefa's open batch */
	uint64_t user_handle;
	uint64_t errors;
	uint32_t last_error, recent_count;
	struct recent_packet recent[SRDLAB_RECENT_PACKETS];
	LIST_ENTRY(qp) link;
};

/* Tables (objects.c) */

static inline void *object_at(struct fabric *fabric, const struct card *card, enum object_kind kind, uint32_t index)
{
	return array_at(fabric, &card->tables[kind].slots, index);
}

/* NULL unless index names a live object. */
static inline void *object_find(struct fabric *fabric, const struct card *card, enum object_kind kind, uint32_t index)
{
	struct slot *slot;

	if (index >= card->tables[kind].capacity)
		return NULL;
	slot = object_at(fabric, card, kind, index);
	return load_acquire(&slot->live) ? slot : NULL;
}

/* The first live object at or after *index, which moves past it. */
void *object_next(struct fabric *fabric, const struct card *card, enum object_kind kind, uint32_t *index);
/* Takes a free slot for this process, zeroed past its head. NULL when the card's limit is reached. */
void *object_claim(struct engine *engine, struct card *card, enum object_kind kind, const struct context *context);
void object_publish(struct slot *slot);
void object_free(struct slot *slot);
void objects_reap(struct fabric *fabric, uint32_t owner);

/* Contexts, protection domains and address handles (domain.c) */

static inline uint32_t pd_id(const struct pd *pd)
{
	return pd->slot.generation << 16 | pd->slot.index;
}

/* A family of 0 starts a new one. */
int context_create(struct engine *engine, struct card *card, uint32_t family, struct context **context);
/* Destroys whatever the context still has. */
void context_destroy(struct engine *engine, struct context *context);
int pd_create(struct engine *engine, struct context *context, struct pd **pd);
int pd_destroy(struct engine *engine, struct card *card, struct pd *pd);
int ah_create(struct engine *engine, struct context *context, struct pd *pd, const uint8_t gid[16], struct ah **ah);
void ah_destroy(struct engine *engine, struct card *card, struct ah *ah);
/* The AH that a QP's PD holds for the source card, or UNKNOWN_AH. */
uint16_t ah_reverse(struct fabric *fabric, const struct card *card, const struct qp *qp, const struct card *source);

/* Memory regions (mr.c) */

/* Remote keys differ from local ones, so that a program which mixes them up fails here as it may on a card. */
#define RKEY_TAG 0x01000000

struct mr_range {
	uint64_t iova, length, address;
	uint32_t access;
	bool owns_mapping;
};

enum key_verdict { KEY_OK, KEY_UNKNOWN, KEY_STALE, KEY_OTHER_PD, KEY_NO_ACCESS, KEY_OUT_OF_BOUNDS };

int mr_check_access(const struct card *card, uint32_t access);
int mr_create(struct engine *engine, struct context *context, struct pd *pd, const struct mr_range *range,
	      struct mr **mr);
void mr_destroy(struct engine *engine, struct card *card, struct mr *mr);
/* Makes the keys of this process's regions within that memory stop working. */
void mr_revoke_range(struct engine *engine, uint64_t address, uint64_t length);

/* The slot that a key of either kind points into, whatever is in it; NULL if none. */
static inline struct mr *mr_slot(struct fabric *fabric, const struct card *card, uint32_t key)
{
	uint32_t index = key & ((1U << card->key_index_bits) - 1);

	return index < card->tables[OBJECT_MR].capacity ? object_at(fabric, card, OBJECT_MR, index) : NULL;
}

/* Checks a buffer for use by a QP, and gives its address in the QP's process. Remote access takes a remote key. */
enum key_verdict mr_resolve(struct fabric *fabric, const struct card *card, const struct qp *qp,
			    const struct wqe_buffer *buffer, uint32_t access, uint64_t *address);
const char *key_verdict_text(enum key_verdict verdict);

/* Completion queues (cq.c) */

struct cq_config {
	uint32_t entries, entry_size, sub_count;
	bool with_sgid;
	int event_fd, channel_fd; /* borrowed; -1 without a channel */
	uint64_t user_handle;
};

int cq_create(struct engine *engine, struct context *context, const struct cq_config *config, struct cq **cq);
int cq_destroy(struct engine *engine, struct card *card, struct cq *cq, uint32_t *events_read);
/* request counts the queue's requests from 1, for the finding if the CQ overflows. */
void cq_write(struct engine *engine, struct qp *qp, const struct cqe *entry, uint32_t request);
/* Acts on an arming doorbell. */
void cq_notify(struct fabric *fabric, struct cq *cq);

/* Means nothing unless the CQ is read by verbs. */
static inline uint16_t cq_unread(const struct cq *cq)
{
	return load_relaxed(&cq->produced_total) - load_relaxed(&cq->polled);
}

/* Queue pairs (qp.c) */

struct qp_config {
	struct cq *send_cq, *recv_cq;
	struct qp_limits limits;
	uint32_t sq_ring_size, rq_ring_size;
	bool datagram, unsolicited_write_recv;
	uint64_t user_handle;
};

struct qp_change {
	uint32_t mask; /* enum ibv_qp_attr_mask */
	uint32_t state, current_state, port, pkey_index, qkey, sq_psn, rnr_retry;
};

int qp_create(struct engine *engine, struct context *context, struct pd *pd, const struct qp_config *config,
	      struct qp **qp);
int qp_modify(struct engine *engine, struct qp *qp, const struct qp_change *change);
void qp_destroy(struct engine *engine, struct qp *qp);

static inline char *qp_memory(struct fabric *fabric, const struct card *card, const struct qp *qp)
{
	return array_at(fabric, &card->qp_memory, qp->slot.index);
}

static inline void qp_remember(struct qp *qp, struct recent_packet packet)
{
	qp->recent[qp->recent_count++ % SRDLAB_RECENT_PACKETS] = packet;
}

#endif
