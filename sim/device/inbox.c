#include "device/inbox.h"

#include <errno.h>

#include "device/objects.h"

#define LOCK_ATTEMPTS 64
/* Fresh pages are slow, so a receiver that is only busy is waited for. */
#define PATIENCE_NS (20000 * NS_PER_US)
#define JUMP_SIZE INBOX_ALIGNMENT
#define JUMPS_SHIFT 32

_Static_assert((uint64_t)(MAX_PROCESSES + SPARE_SEGMENTS) * INBOX_SEGMENT_SIZE <= 1ULL << JUMPS_SHIFT,
	       "an offset must fit a position");

static uint32_t own_segment(const struct model *model, const struct inbox *inbox)
{
	return inbox - model->inboxes;
}

static uint32_t segment_of(uint64_t position)
{
	return (uint32_t)position / INBOX_SEGMENT_SIZE;
}

/* Where a jump at that position to that segment leads. */
static uint64_t after_jump(uint64_t position, uint32_t segment)
{
	return ((position >> JUMPS_SHIFT) + 1) << JUMPS_SHIFT | (uint64_t)segment * INBOX_SEGMENT_SIZE;
}

static struct inbox_entry *committed_at(struct model *model, uint64_t position)
{
	struct inbox_entry *entry = sim_inbox_entry_at(sim_inbox_segments(model), position);

	return sim_inbox_has_stamp(entry, sim_inbox_stamp(model, position)) ? entry : NULL;
}

static ALWAYS_INLINE void account(struct inbox *inbox, uint64_t tail, struct qp *qp, const struct inbox_entry *entry)
{
	if (entry->kind == INBOX_RECV) {
		qp->rq_consumed = entry->rq_consumed;
		qp->recvs_consumed = entry->recvs_consumed;
	}
	/* The tail moves last, so that after a death the next holder of the lock finds the entry there. */
	atomic_signal_fence(memory_order_seq_cst);
	store_relaxed(&inbox->tail, tail + entry->size);
}

static __attribute__((cold)) void repair(struct model *model, struct inbox *inbox)
{
	const uint64_t tail = load_relaxed(&inbox->tail);
	const struct inbox_entry *committed = committed_at(model, tail);
	const struct inbox_entry entry = committed ? *committed : (struct inbox_entry){ 0 };
	uint64_t head;

	/* A receiver that has taken the jump may have cleared the segment, even while the entry was read. */
	atomic_thread_fence(memory_order_acquire);
	head = load_acquire(&inbox->head);
	if (head >> JUMPS_SHIFT > tail >> JUMPS_SHIFT)
		store_relaxed(&inbox->tail, head);
	else if (committed && entry.kind == INBOX_JUMP)
		store_relaxed(&inbox->tail, entry.jump_to);
	else if (committed)
		account(inbox, tail, sim_object_at(model, &model->cards[entry.card], OBJECT_QP, entry.qpn), &entry);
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

/* Senders */

static uint64_t limit_for(uint64_t tail, uint64_t head)
{
	const uint32_t ahead = (uint32_t)head - (uint32_t)tail;
	const bool is_behind_head = segment_of(head) == segment_of(tail) && (uint32_t)head > (uint32_t)tail;

	return tail + (is_behind_head ? ahead : INBOX_SEGMENT_SIZE - tail % INBOX_SEGMENT_SIZE) - JUMP_SIZE;
}

static void jump(struct model *model, struct inbox *inbox, uint32_t segment)
{
	const uint64_t tail = load_relaxed(&inbox->tail);
	struct inbox_entry *entry = sim_inbox_entry_at(sim_inbox_segments(model), tail);
	const uint64_t to = after_jump(tail, segment);

	entry->kind = INBOX_JUMP;
	entry->jump_to = to;
	store_release(&entry->stamp, sim_inbox_stamp(model, tail));
	atomic_signal_fence(memory_order_seq_cst);
	store_relaxed(&inbox->tail, to);
}

static bool has_stood_still(const struct model *model, struct inbox *inbox, uint64_t head)
{
	const uint64_t now_ns = sim_fabric_now_ns(&model->fabric);

	if (inbox->full_at_head != head) {
		inbox->full_since_ns = now_ns;
		inbox->full_at_head = head;
	}
	return now_ns - inbox->full_since_ns >= PATIENCE_NS;
}

/* If the sender dies before it jumps there, the segment stays unused until the receiver dies too. */
static bool jump_to_spare(struct model *model, struct inbox *inbox)
{
	for (uint32_t spare = 0; spare < SPARE_SEGMENTS; spare++) {
		_Atomic uint32_t *owner = &model->spare_segment_owners[spare];

		if (!load_relaxed(owner) &&
		    atomic_compare_exchange_strong(owner, &(uint32_t){ 0 }, own_segment(model, inbox) + 1)) {
			jump(model, inbox, MAX_PROCESSES + spare);
			return true;
		}
	}
	return false;
}

/* The head is on the receiver's cache line, so it is read only here, when the limit leaves no room. */
static __attribute__((noinline)) bool make_room(struct model *model, struct inbox *inbox, uint32_t size)
{
	const uint64_t head = load_acquire(&inbox->head), tail = load_relaxed(&inbox->tail);
	const uint32_t own = own_segment(model, inbox);

	inbox->limit = limit_for(tail, head);
	if (tail + size <= inbox->limit)
		return true;
	/* With no jump between head and tail, nothing is staged before the head, or in any other segment. */
	if (head >> JUMPS_SHIFT == tail >> JUMPS_SHIFT &&
	    (segment_of(head) != own || head % INBOX_SEGMENT_SIZE >= size + JUMP_SIZE))
		jump(model, inbox, own);
	else if (!has_stood_still(model, inbox, head) || !jump_to_spare(model, inbox))
		return false;
	inbox->limit = limit_for(load_relaxed(&inbox->tail), head);
	return true;
}

ALWAYS_INLINE struct inbox_entry *sim_inbox_reserve(struct model *model, struct inbox *inbox, char *segments,
						    uint32_t payload_length)
{
	const uint64_t size = align_up(sizeof(struct inbox_entry) + payload_length, INBOX_ALIGNMENT);
	uint64_t tail = load_relaxed(&inbox->tail);
	struct inbox_entry *entry;

	if (unlikely(atomic_load(&inbox->freezes)))
		return NULL;
	if (unlikely(tail + size > inbox->limit)) {
		if (!make_room(model, inbox, size))
			return NULL;
		tail = load_relaxed(&inbox->tail);
	}
	entry = sim_inbox_entry_at(segments, tail);
	entry->size = size;
	/* The receiver is about to poll the next entry, so the first that is worth fetching is the one after that. */
	prefetch_to_write((char *)entry + size + INBOX_ALIGNMENT);
	prefetch_to_write((char *)entry + size + INBOX_ALIGNMENT + CACHE_LINE);
	return entry;
}

ALWAYS_INLINE void sim_inbox_commit(const struct model *model, struct inbox *inbox, struct qp *qp,
				    struct inbox_entry *entry)
{
	const uint64_t tail = load_relaxed(&inbox->tail);

	store_release(&entry->stamp, sim_inbox_stamp(model, tail));
	atomic_signal_fence(memory_order_seq_cst);
	account(inbox, tail, qp, entry);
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

	for (const uint64_t end = load_relaxed(&inbox->tail); position <= end;) {
		const struct inbox_entry *entry = committed_at(model, position);
		const bool overlaps = entry && scatters_into(entry, address, length);
		const uint64_t next = !entry ? 0 : entry->kind == INBOX_JUMP ? entry->jump_to : position + entry->size;
		uint64_t head;

		/* An entry that the head has passed is placed, and may have been overwritten while it was read. */
		atomic_thread_fence(memory_order_acquire);
		head = load_acquire(&inbox->head);
		if (head <= position && (overlaps || !entry))
			return overlaps;
		position = head > position ? head : next;
	}
	return false;
}

/* The receiver */

/* Another inbox may come to use the same positions, so no stamp may stay. */
static void release_spare(struct model *model, uint32_t spare)
{
	sim_fabric_clear_element(&model->fabric, &model->inbox_segments, MAX_PROCESSES + spare);
	store_release(&model->spare_segment_owners[spare], 0);
}

uint64_t sim_inbox_consume_jump(struct model *model, struct inbox *inbox, const struct inbox_entry *jump)
{
	const uint32_t left = segment_of(load_relaxed(&inbox->head));
	const uint64_t head = jump->jump_to;

	sim_inbox_consume(inbox, head);
	if (left >= MAX_PROCESSES)
		release_spare(model, left - MAX_PROCESSES);
	return head;
}

static void start_at(struct inbox *inbox, uint64_t position)
{
	store_relaxed(&inbox->tail, position);
	store_relaxed(&inbox->head, position);
}

void sim_inbox_init(struct model *model, struct inbox *inbox)
{
	sim_fabric_init_mutex(&inbox->lock);
	start_at(inbox, after_jump(0, own_segment(model, inbox)));
}

void sim_inbox_clear(struct model *model, struct inbox *inbox)
{
	const uint32_t own = own_segment(model, inbox);

	start_at(inbox, after_jump(load_relaxed(&inbox->tail), own));
	sim_fabric_clear_element(&model->fabric, &model->inbox_segments, own);
	for (uint32_t spare = 0; spare < SPARE_SEGMENTS; spare++)
		if (load_relaxed(&model->spare_segment_owners[spare]) == own + 1)
			release_spare(model, spare);
}
