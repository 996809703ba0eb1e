/*
 * A card's objects, in tables that all processes of its node share. Only an object's owner changes it. Pointers in
 * an object are the owner's and mean nothing elsewhere.
 *
 * Calls that stand for a control command return 0 or a positive errno, as the kernel's would leave in errno.
 */
#ifndef SIM_DEVICE_OBJECTS_H
#define SIM_DEVICE_OBJECTS_H

#include <sys/mman.h>
#include <sys/queue.h>

#include "device/model.h"
#include "device/pages.h"
#include "device/ring_trap.h"
#include "device/rings.h"

struct comp_cntr;
struct engine;
struct misuse_site;
struct work_request;

/* The head of every object. */
struct object {
	_Atomic uint32_t owner; /* a process number; 0 while free */
	_Atomic bool live;	/* set once the rest is filled in */
	uint32_t index, generation;
	uint32_t context; /* index of the context that made it */
	uint32_t pd;	  /* sim_pd_id() of the PD that it belongs to, or 0 */
};

/* How the program drives a ring, as far as the hooks have seen. Every ring starts out as RING_DIRECT or RING_EXPOSED.
 */
enum ring_access {
	RING_DIRECT,  /* the program may write WQEs or read CQEs itself, so only the ring's memory shows what it does */
	RING_EXPOSED, /* the same, for a CQ whose ring the program has asked for, or has supplied */
	RING_DOORBELL, /* the same, for a CQ whose reader puts its count of CQEs in the doorbell */
	RING_VERBS,    /* through libefa's functions, whose hooks report every doorbell and every CQE read */
} __attribute__((packed));

static inline bool sim_ring_is_direct(const _Atomic enum ring_access *access)
{
	return load_relaxed(access) != RING_VERBS;
}

/* Memory that the program supplies for the card to write to. */
struct external_memory {
	char *start;
	void *mapping; /* the card's own, of a dmabuf; otherwise NULL */
	size_t mapping_size;
};

static inline void sim_external_memory_release(const struct external_memory *memory)
{
	if (memory->mapping)
		munmap(memory->mapping, memory->mapping_size);
}

struct context {
	struct object obj;
	uint32_t card;
	uint32_t file_id; /* shared with the contexts that forked children make from the same descriptor */
	_Atomic uint64_t pinned_pages;
};

struct pd {
	struct object obj;
	uint32_t file_id;
	_Atomic bool has_duplicate_ahs; /* two processes have each made one for the same card */
	_Atomic uint16_t ahn_by_card[]; /* a hint, checked against the AH itself */
};

struct ah {
	struct object obj;
	uint32_t card; /* the destination */
	uint32_t references;
};

struct mr {
	struct object obj;
	_Atomic uint32_t lkey; /* 0 once revoked */
	uint16_t access;
	bool owns_mapping;	     /* of a dmabuf */
	_Atomic bool has_lost_pages; /* set once replacement is filled in */
	uint64_t iova, length;
	uint64_t address;		/* where the owner process has these bytes */
	uint64_t budget_pages;		/* its share of max_mr_pages */
	struct interval pages;		/* of host memory; empty for an accelerator's */
	struct replacement replacement; /* the first of a list */
	struct backing backing;		/* as of the last time that it had all its pages */
	_Atomic bool was_frozen;	/* a freeze, now or earlier, has been for some of its pages */
	uint64_t moved_by;		/* what mremap() has added to address */
	LIST_ENTRY(mr) moved_link;	/* le_prev is NULL outside the list */
};

/* The first CQE that may have overwritten an unread one. */
struct cq_suspicion {
	const struct qp *qp; /* NULL while there is none */
	uint32_t sequence;
	bool receive;
	uint32_t sub;
	uint64_t since_ns;
};

/* How far a program has read a CQ's ring, by the entry that it was last caught looking at. */
struct cq_sampling {
	struct ring_trap trap;
	bool is_given_up;
	uint32_t position, produced_when_set;
	struct cq_suspicion latest; /* CQE written since the trap was set */
};

struct cq {
	struct object obj;
	uint32_t depth, entry_size, sub_count; /* depth is that of each sub-CQ */
	bool with_sgid, request_id_64, armed, overflowed;
	bool was_rung;			    /* its doorbell has been seen to differ from 0 */
	bool hooked;			    /* its verbs struct has the polling hooks */
	uint8_t send_sub_cqs, recv_sub_cqs; /* a bit for each that such a queue has ever had */
	uint32_t users, queues_assigned;    /* send and receive queues: now, and ever */
	uint32_t produced[MAX_SUB_CQS];
	_Atomic uint16_t produced_total;
	_Atomic enum ring_access access;
	/* CQEs read so far. Only the verbs hooks can count them, since a poll need not ring the doorbell. */
	_Atomic uint16_t polled;
	uint32_t writes_until_check; /* for overflow */
	uint32_t events, doorbell_when_sampled;
	int event_fd, channel_fd; /* both ends of its completion channel, or -1 */
	uint64_t user_handle;
	char *rings;
	_Atomic uint32_t *doorbell;
	struct external_memory external;
	LIST_ENTRY(cq) link;

	/* For cq_overflow.c */
	_Atomic uint32_t polled_by_sub[MAX_SUB_CQS]; /* of the polled CQEs, those whose sub-CQ is known */
	const void *exposed_ring;		     /* the program's mapping of the rings */
	uint32_t produced_when_seen[MAX_SUB_CQS];    /* when the program was last found to have looked there */
	uint32_t doorbell_when_seen;
	bool read_by_provider;	/* of libfabric's, whose QPs split their batches */
	bool doorbell_is_stale; /* always, as libfabric's is */
	struct cq_suspicion suspicion;
	const _Atomic uint16_t *consumed; /* libfabric's own count of the CQEs that it has read, or NULL */
	bool is_handed_on; /* libfabric has asked for the ring again, for a caller who reads it instead */
	struct cq_sampling sampling;
};

/* What a completion counter can count, in the order of the kernel's bits. */
enum counted_op {
	COUNTED_SEND,
	COUNTED_RECV,
	COUNTED_READ,
	COUNTED_REMOTE_READ,
	COUNTED_WRITE,
	COUNTED_REMOTE_WRITE,
	COUNTED_OPS,
};

/* For the hang report. */
struct recent_packet {
	uint32_t length;
	uint16_t peer_card, peer_qpn;
	uint8_t op, type, status;
	bool received;
};

/* How far senders have consumed a receive queue. */
union rq_cursor {
	struct {
		uint16_t consumed, doorbell_seen; /* in descriptors, of which a receive has one for each SGE */
		/* Counts receives from a random start, so that no stopped sender finds the cursor as it left it. */
		uint32_t serial;
	};
	uint64_t word;
};

/* What taking one receive does to a cursor. */
struct rq_step {
	_Atomic uint64_t *cursor;
	union rq_cursor before, after;
};

struct qp {
	/* Read by senders */
	struct object obj;
	_Atomic uint32_t state, qkey;
	uint32_t rq_depth; /* in descriptors */
	uint32_t rq_first_serial;
	bool datagram, unsolicited_write_recv;
	uint8_t counted_ops; /* a bit for each of its cntrs */

	/* Written by senders, under the owner's inbox lock */
	alignas(CACHE_LINE) _Atomic uint64_t rq_cursor;

	/* The owner's */
	alignas(CACHE_LINE) struct card *card;
	struct qp_doorbells *doorbells;
	struct qp_counters *counters;
	const char *sq_ring;
	struct work_request *wrs, *free_wrs;
	struct work_request *stalled; /* the work request that a fault stopped the queue at */
	struct cq *send_cq, *recv_cq;
	uint32_t send_cq_index, recv_cq_index, send_sub_cq, recv_sub_cq;
	uint32_t sq_depth, wqe_size, wrs_used;
	uint32_t sequence; /* work requests fetched so far */
	uint16_t sq_fetched;
	uint8_t sq_phase, rnr_retry;
	bool request_id_64;
	uint32_t sequence_at_reset;
	uint32_t sq_psn;
	uint64_t next_turn_ns;	 /* on a wire that takes time, when its next packet may leave */
	uint64_t last_busy_scan; /* see sim_engine_scan_sqs() */
	struct qp_limits {
		uint32_t send_wr, recv_wr, send_sge, recv_sge, inline_data;
	} limits;
	_Atomic enum ring_access sq_access;
	_Atomic uint32_t unrung; /* work requests in libefa's open batch */
	uint64_t user_handle;
	uint64_t errors;
	uint32_t last_error, recent_count;
	struct recent_packet recent[SRDLAB_RECENT_PACKETS];
	struct comp_cntr *cntrs[COUNTED_OPS];
	LIST_ENTRY(qp) link;
};

/* Tables (objects.c) */

static inline void *sim_object_at(struct model *model, const struct card *card, enum object_kind kind, uint32_t index)
{
	return sim_fabric_element(&model->fabric, &card->tables[kind].slots, index);
}

/* NULL unless index names a live object. */
static inline void *sim_object_find(struct model *model, const struct card *card, enum object_kind kind, uint32_t index)
{
	struct object *obj;

	if (index >= card->tables[kind].capacity)
		return NULL;
	obj = sim_object_at(model, card, kind, index);
	return load_acquire(&obj->live) ? obj : NULL;
}

/* The first live object at or after *index, which moves past it. */
void *sim_object_next(struct model *model, const struct card *card, enum object_kind kind, uint32_t *index);
/* Takes a free slot for this process, zeroed past its head. NULL when the card's limit is reached. */
void *sim_object_claim(struct engine *engine, struct card *card, enum object_kind kind, const struct context *context);
void sim_object_publish(struct object *obj);
void sim_object_free(struct object *obj);
void sim_objects_reap(struct model *model, uint32_t owner);

/* Contexts and protection domains (context.c) */

static inline uint32_t sim_pd_id(const struct pd *pd)
{
	return pd->obj.generation << 16 | pd->obj.index;
}

/* file_id is 0 for a new descriptor, and the parent's in a forked child. */
int sim_context_create(struct engine *engine, struct card *card, uint32_t file_id, struct context **context);
/* Destroys whatever the context still has. */
void sim_context_destroy(struct engine *engine, struct context *context);
int sim_pd_create(struct engine *engine, struct context *context, struct pd **pd);
int sim_pd_destroy(struct engine *engine, struct card *card, struct pd *pd);

/* Address handles (ah.c) */

int sim_ah_create(struct engine *engine, struct context *context, struct pd *pd, const uint8_t gid[16], struct ah **ah);
void sim_ah_destroy(struct engine *engine, struct card *card, struct ah *ah);
/* The AH that a QP's PD holds for the source card, or UNKNOWN_AH. */
uint16_t sim_ah_reverse_lookup(struct model *model, const struct card *card, const struct qp *qp,
			       const struct card *source);

/* Memory regions (mr.c) */

/* Remote keys differ from local ones, so that a program which mixes them up fails here as it may on a card. */
#define RKEY_TAG 0x01000000

struct mr_range {
	uint64_t iova, length, address;
	uint64_t page_size; /* 0 for the system's */
	uint32_t access;
	bool owns_mapping, is_host_memory;
};

enum key_status { KEY_OK, KEY_UNKNOWN, KEY_STALE, KEY_OTHER_PD, KEY_NO_ACCESS, KEY_OUT_OF_BOUNDS, KEY_PAGES_REPLACED };

int sim_mr_check_access(const struct card *card, uint32_t access);
int sim_mr_create(struct engine *engine, struct context *context, struct pd *pd, const struct mr_range *range,
		  struct mr **mr);
void sim_mr_destroy(struct engine *engine, struct card *card, struct mr *mr);
/* Makes the keys of this process's MRs within that memory stop working. */
void sim_mr_revoke_range(struct engine *engine, uint64_t address, uint64_t length);

/* The slot that a key of either kind points into, whatever is in it; NULL if none. */
static inline struct mr *sim_mr_slot(struct model *model, const struct card *card, uint32_t key)
{
	uint32_t index = key & ((1U << card->key_index_bits) - 1);

	return index < card->tables[OBJECT_MR].capacity ? sim_object_at(model, card, OBJECT_MR, index) : NULL;
}

/* Checks an SGE for use by a QP, and gives its address in the QP's process. Remote access takes a remote key. */
enum key_status sim_mr_resolve(struct model *model, const struct card *card, const struct qp *qp,
			       const struct wqe_sge *sge, uint32_t access, uint64_t *address);
const char *sim_key_status_text(enum key_status check);
/* Reports stale-mr if the SGE's MR, which is on that card, has lost pages under it. Returns whether it has. */
__attribute__((cold)) bool sim_mr_report_stale(struct engine *engine, const struct misuse_site *site,
					       const struct card *card, const struct wqe_sge *sge, bool remote);

/* Completion queues (cq.c) */

struct cq_config {
	uint32_t entries, entry_size, sub_count;
	bool with_sgid;
	int event_fd, channel_fd; /* borrowed; -1 without a channel */
	uint64_t user_handle;
	bool request_id_64;
	struct external_memory external; /* for the rings, if any; the CQ takes over the mapping */
};

int sim_cq_create(struct engine *engine, struct context *context, const struct cq_config *config, struct cq **cq);
int sim_cq_destroy(struct engine *engine, struct card *card, struct cq *cq, uint32_t *events_read);
/* sequence is the work request's number in its queue, for the misuse if the CQ overflows. */
void sim_cq_write(struct engine *engine, struct qp *qp, const struct cqe *cqe, uint32_t sequence);
/* Acts on an arming doorbell. */
void sim_cq_notify(struct engine *engine, struct cq *cq);
/* Around a libfabric call that may arm a CQ. may_sleep says that the program now relies on that arming. */
void sim_cq_begin_provider_wait(struct engine *engine);
void sim_cq_end_provider_wait(struct engine *engine, bool may_sleep);

static inline size_t sim_cq_ring_size(const struct cq *cq)
{
	return (size_t)cq->depth * cq->sub_count * cq->entry_size;
}

/* Means nothing unless the CQ's access is RING_VERBS. */
static inline uint16_t sim_cq_unread(const struct cq *cq)
{
	return load_relaxed(&cq->produced_total) - load_relaxed(&cq->polled);
}

/* CQ overflow (cq_overflow.c) */

/* Called before a CQE is written to that sub-CQ, when writes_until_check has run out. */
__attribute__((cold)) void sim_cq_check_overflow(struct engine *engine, struct cq *cq, uint32_t sub,
						 const struct misuse_site *site);
/* Reports or drops a suspected overflow, if enough is known by now. last_chance ends any wait for the doorbell. */
void sim_cq_review_suspicion(struct engine *engine, struct cq *cq, bool last_chance);
/* The program knows where its mapping of the CQ's rings is. A stale doorbell says nothing of what it has read. */
void sim_cq_expose(struct cq *cq, const void *ring, bool doorbell_is_stale);

/* Queue pairs (qp.c) */

struct qp_config {
	struct cq *send_cq, *recv_cq;
	struct qp_limits limits;
	uint32_t sq_ring_size, rq_ring_size;
	bool datagram, unsolicited_write_recv, request_id_64;
	uint64_t user_handle;
};

struct qp_change {
	uint32_t mask; /* enum ibv_qp_attr_mask */
	uint32_t state, current_state, port, pkey_index, qkey, sq_psn, rnr_retry;
};

int sim_qp_create(struct engine *engine, struct context *context, struct pd *pd, const struct qp_config *config,
		  struct qp **qp);
int sim_qp_modify(struct engine *engine, struct qp *qp, const struct qp_change *change);
void sim_qp_destroy(struct engine *engine, struct qp *qp);

static inline union rq_cursor sim_qp_rq_cursor(const struct qp *qp)
{
	return (union rq_cursor){ .word = load_relaxed(&qp->rq_cursor) };
}

static inline char *sim_qp_memory(struct model *model, const struct card *card, const struct qp *qp)
{
	return sim_fabric_element(&model->fabric, &card->qp_memory, qp->obj.index);
}

/* Field by field, since a wide load of what was just stored in pieces stalls the processor. */
static inline void sim_qp_log_packet(struct qp *qp, struct recent_packet packet)
{
	struct recent_packet *slot = &qp->recent[qp->recent_count++ % SRDLAB_RECENT_PACKETS];

	slot->length = packet.length;
	slot->peer_card = packet.peer_card;
	slot->peer_qpn = packet.peer_qpn;
	slot->op = packet.op;
	slot->type = packet.type;
	slot->status = packet.status;
	slot->received = packet.received;
}

#endif
