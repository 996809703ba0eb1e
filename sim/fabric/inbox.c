#include "fabric/inbox.h"

#include <errno.h>

#include "device/objects.h"

#define LOCK_ATTEMPTS 64

static void account(struct fabric *fabric, struct process *process, const struct record *record)
{
	if (record->kind == RECORD_ARRIVAL) {
		struct qp *qp = object_at(fabric, &fabric->cards[record->card], OBJECT_QP, record->qpn);

		qp->rq_taken = record->rq_taken;
		qp->receives_taken = record->receives_taken;
	}
	/* The tail moves last, since it tells a repair whether there is anything left to do. */
	atomic_signal_fence(memory_order_seq_cst);
	process->inbox_tail += record->size;
}

static bool acquired(struct fabric *fabric, struct process *process, int result)
{
	if (unlikely(result == EOWNERDEAD)) {
		const struct record *record = inbox_committed_at(fabric, process, process->inbox_tail);

		if (record)
			account(fabric, process, record);
		pthread_mutex_consistent(&process->inbox_lock);
		return true;
	}
	return result == 0;
}

void inbox_lock(struct fabric *fabric, struct process *process)
{
	acquired(fabric, process, pthread_mutex_lock(&process->inbox_lock));
}

bool inbox_try_lock(struct fabric *fabric, struct process *process)
{
	for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++)
		if (acquired(fabric, process, pthread_mutex_trylock(&process->inbox_lock)))
			return true;
	return false;
}

void inbox_unlock(struct process *process)
{
	pthread_mutex_unlock(&process->inbox_lock);
}

struct record *inbox_reserve(struct fabric *fabric, struct process *process, uint32_t payload_length)
{
	const uint64_t size = align_up(sizeof(struct record) + payload_length, RECORD_ALIGNMENT);
	const uint64_t end = process->inbox_tail + size;
	struct record *record;

	/* The head is on the receiver's cache line, so it is read only when the last sight of it leaves no room. */
	if (end - process->inbox_head_seen > INBOX_SIZE) {
		process->inbox_head_seen = load_acquire(&process->inbox_head);
		if (end - process->inbox_head_seen > INBOX_SIZE)
			return NULL;
	}
	record = inbox_record_at(inbox_of(fabric, process), process->inbox_tail);
	record->size = size;
	return record;
}

void inbox_commit(struct fabric *fabric, struct process *process, struct record *record)
{
	store_release(&record->stamp, inbox_stamp(fabric, process->inbox_tail));
	atomic_signal_fence(memory_order_seq_cst);
	account(fabric, process, record);
}

static bool bound_for(const struct record *record, uint64_t address, uint32_t length)
{
	uint32_t left = record->kind == RECORD_ARRIVAL ? record->arrival.payload_length : 0;

	for (int i = 0; i < MAX_RECV_SGE && left; i++) {
		const struct span part = record->arrival.parts[i];

		if (part.address < address + length && address < part.address + part.length)
			return true;
		left -= MIN(left, part.length);
	}
	return false;
}

bool inbox_overlaps(struct fabric *fabric, const struct process *process, uint64_t address, uint32_t length)
{
	uint64_t position = load_acquire(&process->inbox_head);

	for (const uint64_t end = position + INBOX_SIZE; position < end;) {
		const struct record *record = inbox_committed_at(fabric, process, position);
		const bool overlaps = record && bound_for(record, address, length);
		const uint32_t size = record ? record->size : 0;
		uint64_t head;

		/* Once the head has passed a record, it has been placed, and may have been overwritten as it was read.
		 */
		atomic_thread_fence(memory_order_acquire);
		head = load_acquire(&process->inbox_head);
		if (head <= position && (overlaps || !record))
			return overlaps;
		position = head > position ? head : position + size;
	}
	return false;
}
