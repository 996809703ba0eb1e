/*
 * A process's inbox, in which senders stage what the card has accepted for it, until the process places it.
 *
 *     sender:    sim_inbox_reserve, fill, sim_inbox_commit or sim_inbox_unlock     (inbox_lock.h)
 *     receiver:  sim_inbox_read_stamp, place, sim_inbox_consume
 *
 * Entries lie in segments, each of which ends with a jump. Normally that leads back to the start of the process's own
 * segment, which is thus a ring. But a card goes on receiving for a stopped process, so once a full inbox has not moved
 * for a while, the jump leads to one of the run's spare segments:
 *
 *     own segment <--+      own segment --> spare --> spare --> own segment, once the receiver has caught up
 *          +---------+
 *
 * A position is an offset into the segments in its low half, and counts the jumps in its high half. The first word at a
 * position is its stamp. It is written once, by compare-and-swap, and says whether an entry or a jump is there.
 */
#ifndef SIM_DEVICE_INBOX_H
#define SIM_DEVICE_INBOX_H

#include "device/rings.h"
#include "device/spares.h"

#define INBOX_JUMPS_SHIFT 32
/* What a stamp can say. Any greater value means that nothing is there yet. */
#define STAMP_ENTRY 0
#define STAMP_JUMP_TO(segment) ((segment) + 1)
#define STAMP_LAST STAMP_JUMP_TO(SEGMENTS - 1)

_Static_assert((uint64_t)SEGMENTS *SEGMENT_SIZE <= 1ULL << INBOX_JUMPS_SHIFT, "an offset must fit a position");

/* An SGE whose key has been resolved: bytes in the address space of the MR's owner. */
struct __attribute__((packed, aligned(4))) sge {
	uint64_t address;
	uint32_t length;
};

enum inbox_entry_kind {
	INBOX_RECV,	    /* a receive completion, with any payload */
	INBOX_COPY,	    /* a chunk of an RDMA transfer that the initiator cannot copy itself */
	INBOX_WRITE_PLACED, /* for a completion counter: the data of a write without immediate has arrived */
};

struct inbox_entry {
	_Atomic uint64_t stamp;
	uint16_t size; /* with the payload and padding */
	uint16_t card, qpn, source_card;
	uint8_t kind;
	uint8_t packet_type;
	uint16_t rq_consumed; /* of the QP's cursor after this entry */
	uint32_t rq_serial;
	union {
		struct {
			struct cqe cqe;
			struct sge sgl[MAX_RECV_SGE];
			uint32_t payload_length;
		} recv;
		struct {
			struct wqe_sge remote;
			uint64_t bounce_offset, ticket;
			uint32_t initiator, initiator_tid;
			bool write;
		} copy;
	};
	uint8_t payload[];
};

static inline struct inbox_entry *sim_inbox_entry_at(char *segments, uint64_t position)
{
	return (struct inbox_entry *)(segments + (uint32_t)position);
}

static inline uint32_t sim_inbox_own_segment(const struct model *model, const struct inbox *inbox)
{
	return inbox - model->inboxes;
}

static inline uint32_t sim_inbox_segment_of(uint64_t position)
{
	return (uint32_t)position / SEGMENT_SIZE;
}

static inline uint64_t sim_inbox_jumps(uint64_t position)
{
	return position >> INBOX_JUMPS_SHIFT;
}

/* Where a jump at that position to that segment leads. */
static inline uint64_t sim_inbox_after_jump(uint64_t position, uint32_t segment)
{
	return (sim_inbox_jumps(position) + 1) << INBOX_JUMPS_SHIFT | (uint64_t)segment * SEGMENT_SIZE;
}

/* A stamp is this plus what it says. The salt keeps old payload bytes from passing for a stamp. */
static inline uint64_t sim_inbox_stamp_base(const struct model *model, uint64_t position)
{
	return position ^ model->inbox_salt;
}

static inline uint64_t sim_inbox_read_stamp(const struct inbox_entry *entry, uint64_t base)
{
	/* Every entry has a second cache line, which should not cost a second trip to the sender's cache. */
	__builtin_prefetch((const char *)entry + CACHE_LINE);
	return load_acquire(&entry->stamp) - base;
}

/* False if the position has a stamp already. */
static inline bool sim_inbox_write_stamp(struct inbox_entry *entry, uint64_t base, uint64_t stamp)
{
	uint64_t old = load_relaxed(&entry->stamp);

	return old - base > STAMP_LAST && atomic_compare_exchange_strong(&entry->stamp, &old, base + stamp);
}

/* Gives the inbox up to that position back to the senders. */
static inline void sim_inbox_consume(struct inbox *inbox, uint64_t position)
{
	store_release(&inbox->head, position);
}

/* The same for a jump at the head. Returns the new head. */
uint64_t sim_inbox_consume_jump(struct model *model, struct inbox *inbox);

/* The entry that is committed at that position; NULL for a jump or nothing. */
const struct inbox_entry *sim_inbox_committed_at(struct model *model, uint64_t position);
/* The position after the entry or jump at this one; 0 if neither is there yet. */
uint64_t sim_inbox_next(struct model *model, uint64_t position);
/* False if the position has a stamp already. */
bool sim_inbox_jump(struct model *model, uint64_t position, uint32_t segment);
/* Leaves a stamp at the position, unless it needs one of the first `among` spares and none is free. */
void sim_inbox_jump_to_spare(struct model *model, const struct inbox *inbox, uint64_t position, uint32_t among);

/* No entry is committed after the one at this position. */
static inline uint64_t sim_inbox_last_position(const struct inbox *inbox)
{
	return load_acquire(&inbox->lock) & -(uint64_t)INBOX_ALIGNMENT;
}

/* Whether a payload that is staged, and not yet placed, is bound for any of these bytes. Takes no lock. */
bool sim_inbox_overlaps(struct model *model, const struct inbox *inbox, uint64_t address, uint64_t length);

#endif
