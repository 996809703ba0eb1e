/*
 * A process's inbox: the ring in which senders stage what the card has accepted for it, until the process places it.
 *
 *     sender:    sim_inbox_try_lock, sim_inbox_reserve, fill, sim_inbox_commit, sim_inbox_unlock
 *     receiver:  sim_inbox_committed_at, place, sim_inbox_consume
 *
 * The lock also guards the consuming end of the process's receive queues. Writing an entry's stamp is the one step that
 * commits it; if the sender dies after that, the next holder of the lock finishes its bookkeeping.
 */
#ifndef SIM_DEVICE_INBOX_H
#define SIM_DEVICE_INBOX_H

#include "device/model.h"
#include "device/rings.h"

#define INBOX_SIZE (1 << 20)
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
	};
	uint8_t payload[];
};

struct inbox_memory {
	/* An entry that starts near the end runs on into the slack, and never wraps. */
	alignas(CACHE_LINE) uint8_t ring[INBOX_SIZE + sizeof(struct inbox_entry) + MAX_MTU];
	alignas(CACHE_LINE) uint8_t bounce[BOUNCE_SIZE]; /* carries the INBOX_COPY chunks that this process asks for */
};

static inline struct inbox_memory *sim_inbox_memory_of(struct model *model, const struct inbox *inbox)
{
	return sim_fabric_element(&model->fabric, &model->inbox_memory, inbox - model->inboxes);
}

static inline struct inbox_entry *sim_inbox_entry_at(struct inbox_memory *memory, uint64_t position)
{
	return (struct inbox_entry *)&memory->ring[position % INBOX_SIZE];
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

static inline struct inbox_entry *sim_inbox_committed_at(const struct model *model, struct inbox_memory *memory,
							 uint64_t position)
{
	struct inbox_entry *entry = sim_inbox_entry_at(memory, position);

	return sim_inbox_has_stamp(entry, sim_inbox_stamp(model, position)) ? entry : NULL;
}

/* Gives the ring up to that position back to the senders. */
static inline void sim_inbox_consume(struct inbox *inbox, uint64_t position)
{
	store_release(&inbox->head, position);
}

/* Whether a payload that is staged, and not yet placed, is bound for any of these bytes. Takes no lock. */
bool sim_inbox_overlaps(struct model *model, const struct inbox *inbox, uint64_t address, uint64_t length);

void sim_inbox_lock(struct model *model, struct inbox *inbox);
/* A sender must not block: the lock's holder may be descheduled or stopped. */
bool sim_inbox_try_lock(struct model *model, struct inbox *inbox);
void sim_inbox_unlock(struct inbox *inbox);
/* NULL when the ring is full, or frozen. */
struct inbox_entry *sim_inbox_reserve(struct inbox *inbox, struct inbox_memory *memory, uint32_t payload_length);
/* qp is the one that the entry names. */
void sim_inbox_commit(const struct model *model, struct inbox *inbox, struct qp *qp, struct inbox_entry *entry);

#endif
