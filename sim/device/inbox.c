#include "device/inbox.h"

#include <errno.h>

#include "device/objects.h"

#define LOCK_ATTEMPTS 64

static ALWAYS_INLINE void account(struct inbox *inbox, struct qp *qp, const struct inbox_entry *entry)
{
	if (entry->kind == INBOX_RECV) {
		qp->rq_consumed = entry->rq_consumed;
		qp->recvs_consumed = entry->recvs_consumed;
	}
	/* The tail moves last, so that after a death the next holder of the lock finds the entry there. */
	atomic_signal_fence(memory_order_seq_cst);
	inbox->tail += entry->size;
}

static __attribute__((cold)) void repair(struct model *model, struct inbox *inbox)
{
	const struct inbox_entry *entry = sim_inbox_committed_at(model, sim_inbox_memory_of(model, inbox), inbox->tail);

	if (entry)
		account(inbox, sim_object_at(model, &model->cards[entry->card], OBJECT_QP, entry->qpn), entry);
	pthread_mutex_consistent(&inbox->lock);
}

static bool acquired(struct model *model, struct inbox *inbox, int result)
{
	if (result == EOWNERDEAD)
		repair(model, inbox);
	return !result || result == EOWNERDEAD;
}

void sim_inbox_lock(struct model *model, struct inbox *inbox)
{
	acquired(model, inbox, pthread_mutex_lock(&inbox->lock));
}

static __attribute__((noinline)) bool try_again(struct model *model, struct inbox *inbox, int result)
{
	for (int attempt = 1; attempt < LOCK_ATTEMPTS && result == EBUSY; attempt++)
		result = pthread_mutex_trylock(&inbox->lock);
	return acquired(model, inbox, result);
}

ALWAYS_INLINE bool sim_inbox_try_lock(struct model *model, struct inbox *inbox)
{
	const int result = pthread_mutex_trylock(&inbox->lock);

	return !unlikely(result) || try_again(model, inbox, result);
}

void sim_inbox_unlock(struct inbox *inbox)
{
	pthread_mutex_unlock(&inbox->lock);
}

ALWAYS_INLINE struct inbox_entry *sim_inbox_reserve(struct inbox *inbox, struct inbox_memory *memory,
						    uint32_t payload_length)
{
	const uint64_t size = align_up(sizeof(struct inbox_entry) + payload_length, INBOX_ALIGNMENT);
	const uint64_t end = inbox->tail + size;
	struct inbox_entry *entry;

	if (unlikely(atomic_load(&inbox->freezes)))
		return NULL;
	/* The head is on the receiver's cache line, so it is read only when the cached copy leaves no room. */
	if (end - inbox->head_seen > INBOX_SIZE) {
		inbox->head_seen = load_acquire(&inbox->head);
		if (end - inbox->head_seen > INBOX_SIZE)
			return NULL;
	}
	entry = sim_inbox_entry_at(memory, inbox->tail);
	entry->size = size;
	/* The receiver is about to poll the next entry, so the first that is worth fetching is the one after that. */
	prefetch_to_write((char *)entry + size + INBOX_ALIGNMENT);
	prefetch_to_write((char *)entry + size + INBOX_ALIGNMENT + CACHE_LINE);
	return entry;
}

ALWAYS_INLINE void sim_inbox_commit(const struct model *model, struct inbox *inbox, struct qp *qp,
				    struct inbox_entry *entry)
{
	store_release(&entry->stamp, sim_inbox_stamp(model, inbox->tail));
	atomic_signal_fence(memory_order_seq_cst);
	account(inbox, qp, entry);
}

static bool scatters_into(const struct inbox_entry *entry, uint64_t address, uint64_t length)
{
	uint32_t left = entry->kind == INBOX_RECV ? entry->recv.payload_length : 0;

	for (int i = 0; i < MAX_RECV_SGE && left; i++) {
		const struct sge sge = entry->recv.sgl[i];

		if (sge.address < address + length && address < sge.address + sge.length)
			return true;
		left -= MIN(left, sge.length);
	}
	return false;
}

bool sim_inbox_overlaps(struct model *model, const struct inbox *inbox, uint64_t address, uint64_t length)
{
	uint64_t position = load_acquire(&inbox->head);

	for (const uint64_t end = position + INBOX_SIZE; position < end;) {
		const struct inbox_entry *entry =
			sim_inbox_committed_at(model, sim_inbox_memory_of(model, inbox), position);
		const bool overlaps = entry && scatters_into(entry, address, length);
		const uint32_t size = entry ? entry->size : 0;
		uint64_t head;

		/* An entry that the head has passed is placed, and may have been overwritten while it was read. */
		atomic_thread_fence(memory_order_acquire);
		head = load_acquire(&inbox->head);
		if (head <= position && (overlaps || !entry))
			return overlaps;
		position = head > position ? head : position + size;
	}
	return false;
}
