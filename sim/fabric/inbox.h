/*
 * A process's inbox: the ring in which senders stage what the card has accepted for it, until the process places it.
 *
 *     sender:    inbox_try_lock, inbox_reserve, fill, inbox_commit, inbox_unlock
 *     receiver:  inbox_peek, place, inbox_consume
 *
 * The lock also guards the consuming end of the process's receive queues. Writing a record's stamp is the one step that
 * commits it; if the sender dies after that, the next holder of the lock finishes its bookkeeping.
 */
#ifndef SIM_FABRIC_INBOX_H
#define SIM_FABRIC_INBOX_H

#include "device/rings.h"
#include "fabric/process.h"

#define INBOX_SIZE (1 << 20)
#define RECORD_ALIGNMENT (2 * CACHE_LINE) /* processors fetch lines in pairs */
#define BOUNCE_SIZE (1 << 18)

/* Bytes in the address space of the process that owns them. */
struct __attribute__((packed, aligned(4))) span {
	uint64_t address;
	uint32_t length;
};

enum record_kind {
	RECORD_ARRIVAL, /* a receive completion, with any payload */
	RECORD_COPY,	/* a piece of an RDMA transfer that the initiator cannot copy itself */
};

struct record {
	_Atomic uint64_t stamp;
	uint16_t size; /* with the payload and padding */
	uint16_t card, qpn, source_card;
	uint8_t kind;
	uint8_t packet_type;
	uint16_t rq_taken; /* the QP's counts after this arrival */
	uint32_t receives_taken;
	union {
		struct {
			struct cqe cqe;
			struct span parts[MAX_RECV_SGE];
			uint32_t payload_length;
		} arrival;
		struct {
			struct wqe_buffer remote;
			uint64_t ticket;
			uint32_t initiator;
			bool write;
		} copy;
	};
	uint8_t payload[];
};

struct inbox {
	/* A record that starts near the end runs on into the slack, and never wraps. */
	alignas(CACHE_LINE) uint8_t ring[INBOX_SIZE + sizeof(struct record) + MAX_MTU];
	alignas(CACHE_LINE) uint8_t bounce[BOUNCE_SIZE]; /* carries the RECORD_COPY pieces that this process asks for */
};

static inline struct inbox *inbox_of(struct fabric *fabric, const struct process *process)
{
	return array_at(fabric, &fabric->inboxes, process - fabric->processes);
}

static inline struct record *inbox_record_at(struct inbox *inbox, uint64_t position)
{
	return (struct record *)&inbox->ring[position % INBOX_SIZE];
}

/* The salt keeps old payload bytes from passing for a stamp. */
static inline uint64_t inbox_stamp(const struct fabric *fabric, uint64_t position)
{
	return (position ^ fabric->salt) | 1;
}

static inline struct record *inbox_committed_at(struct fabric *fabric, const struct process *process, uint64_t position)
{
	struct record *record = inbox_record_at(inbox_of(fabric, process), position);

	/* Even the smallest record has a second line, which should not cost a second trip to the sender's cache. */
	__builtin_prefetch((const char *)record + CACHE_LINE);
	return load_acquire(&record->stamp) == inbox_stamp(fabric, position) ? record : NULL;
}

static inline struct record *inbox_peek(struct fabric *fabric, const struct process *self)
{
	return inbox_committed_at(fabric, self, load_relaxed(&self->inbox_head));
}

static inline void inbox_consume(struct process *self, const struct record *record)
{
	store_release(&self->inbox_head, load_relaxed(&self->inbox_head) + record->size);
}

/* Whether a payload that is staged, and not yet placed, is bound for any of these bytes. Takes no lock. */
bool inbox_overlaps(struct fabric *fabric, const struct process *process, uint64_t address, uint32_t length);

void inbox_lock(struct fabric *fabric, struct process *process);
/* Senders never block: the holder may be descheduled or stopped. */
bool inbox_try_lock(struct fabric *fabric, struct process *process);
void inbox_unlock(struct process *process);
/* NULL when the ring is full. */
struct record *inbox_reserve(struct fabric *fabric, struct process *process, uint32_t payload_length);
void inbox_commit(struct fabric *fabric, struct process *process, struct record *record);

#endif
