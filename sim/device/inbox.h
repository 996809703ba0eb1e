/*
 * A process's inbox, in which senders stage what the card has accepted for it, until the process places it.
 *
 *     sender:    sim_inbox_try_lock, sim_inbox_reserve, fill, sim_inbox_commit, sim_inbox_unlock
 *     receiver:  sim_inbox_has_stamp, place, sim_inbox_consume
 *
 * The lock also guards the consuming end of the process's receive queues. Writing an entry's stamp is the one step that
 * commits it; if the sender dies after that, the next holder of the lock finishes its bookkeeping.
 *
 * Entries lie in segments, each of which ends with a jump. Normally that leads back to the start of the process's own
 * segment, which is thus a ring. But a card goes on receiving for a stopped process, so once a full inbox has not moved
 * for a while, the jump leads to one of the run's spare segments:
 *
 *     own segment <--+      own segment --> spare --> spare --> own segment, once the receiver has caught up
 *          +---------+
 *
 * A position is an offset into the inboxes' memory in its low half, and counts the jumps in its high half.
 */
#ifndef SIM_DEVICE_INBOX_H
#define SIM_DEVICE_INBOX_H

#include "device/model.h"
#include "device/rings.h"

#define INBOX_SEGMENT_SIZE (1 << 20)
#define BOUNCE_SIZE (1 << 18)

struct qp;

/* An SGE whose key has been resolved: bytes in the address space of the MR's owner. */
struct __attribute__((packed, aligned(4))) sge {
	uint64_t address;
	uint32_t length;
};

enum inbox_entry_kind {
	INBOX_RECV,	    /* a receive completion, with any payload */
	INBOX_COPY,	    /* a chunk of an RDMA transfer that the initiator cannot copy itself */
	INBOX_WRITE_PLACED, /* for a completion counter: the data of a write without immediate has arrived */
	INBOX_JUMP,	    /* the end of a segment's entries */
};

struct inbox_entry {
	_Atomic uint64_t stamp;
	uint16_t size; /* with the payload and padding */
	uint16_t card, qpn, source_card;
	uint8_t kind;
	uint8_t packet_type;
	uint16_t rq_consumed; /* the QP's counts after this entry */
	uint32_t recvs_consumed;
	union {
		struct {
			struct cqe cqe;
			struct sge sgl[MAX_RECV_SGE];
			uint32_t payload_length;
		} recv;
		struct {
			struct wqe_sge remote;
			uint64_t ticket;
			uint32_t initiator;
			bool write;
		} copy;
		uint64_t jump_to;
	};
	uint8_t payload[];
};

/* The first segments are the processes' own, and the rest are spare. */
static inline char *sim_inbox_segments(struct model *model)
{
	return sim_fabric_element(&model->fabric, &model->inbox_segments, 0);
}

static inline struct inbox_entry *sim_inbox_entry_at(char *segments, uint64_t position)
{
	return (struct inbox_entry *)(segments + (uint32_t)position);
}

/* It carries the INBOX_COPY chunks that the process of that number asks for. */
static inline uint8_t *sim_bounce_buffer(struct model *model, uint32_t number)
{
	return sim_fabric_element(&model->fabric, &model->bounce_buffers, number - 1);
}

/* The salt keeps old payload bytes from passing for a stamp. */
static inline uint64_t sim_inbox_stamp(const struct model *model, uint64_t position)
{
	return (position ^ model->inbox_salt) | 1;
}

static inline bool sim_inbox_has_stamp(const struct inbox_entry *entry, uint64_t stamp)
{
	/* Every entry has a second cache line, which should not cost a second trip to the sender's cache. */
	__builtin_prefetch((const char *)entry + CACHE_LINE);
	return load_acquire(&entry->stamp) == stamp;
}

/* Gives the inbox up to that position back to the senders. */
static inline void sim_inbox_consume(struct inbox *inbox, uint64_t position)
{
	store_release(&inbox->head, position);
}

/* The same for a jump at the head. Returns the new head. */
uint64_t sim_inbox_consume_jump(struct model *model, struct inbox *inbox, const struct inbox_entry *jump);

/* For a new fabric. */
void sim_inbox_init(struct model *model, struct inbox *inbox);
/* Drops what was staged for a dead process. Under the lock, and safe to repeat. */
void sim_inbox_clear(struct model *model, struct inbox *inbox);

/* Whether a payload that is staged, and not yet placed, is bound for any of these bytes. Takes no lock. */
bool sim_inbox_overlaps(struct model *model, const struct inbox *inbox, uint64_t address, uint64_t length);

void sim_inbox_lock(struct model *model, struct inbox *inbox);
/* A sender must not block: the lock's holder may be descheduled or stopped. */
bool sim_inbox_try_lock(struct model *model, struct inbox *inbox);
void sim_inbox_unlock(struct inbox *inbox);
/* NULL when the inbox is full, or frozen. */
struct inbox_entry *sim_inbox_reserve(struct model *model, struct inbox *inbox, char *segments,
				      uint32_t payload_length);
/* qp is the one that the entry names. */
void sim_inbox_commit(const struct model *model, struct inbox *inbox, struct qp *qp, struct inbox_entry *entry);

#endif
