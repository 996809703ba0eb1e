#include "device/inbox_lock.h"

#include <sched.h>

#include "device/engine.h"

#define LOCK_ATTEMPTS 64
#define JUMP_SIZE INBOX_ALIGNMENT

/* INBOX_CLOSED comes on top of another state. */
enum inbox_state { INBOX_FREE = 0, INBOX_HELD = 1, INBOX_BROKEN = 2, INBOX_CLOSED = 4 };

static enum inbox_state state_of(uint64_t lock)
{
	return lock % INBOX_ALIGNMENT;
}

static uint64_t position_of(uint64_t lock)
{
	return lock - state_of(lock);
}

static bool change_lock(struct inbox *inbox, uint64_t from, uint64_t to)
{
	return atomic_compare_exchange_strong(&inbox->lock, &from, to);
}

/* Where the next entry may go; 0 if the lock is taken. */
static ALWAYS_INLINE uint64_t free_position(const struct inbox *inbox, uint64_t lock)
{
	const uint64_t tail = load_acquire(&inbox->tail);

	if (unlikely(state_of(lock) != INBOX_HELD))
		return state_of(lock) == INBOX_FREE ? lock : 0;
	return tail > lock ? tail : 0;
}

static bool has_stood_still(const struct model *model, struct standstill *standstill, uint64_t position)
{
	const uint64_t now_ns = sim_fabric_now_ns(&model->fabric);

	if (load_acquire(&standstill->position) != position) {
		store_relaxed(&standstill->since_ns, now_ns);
		store_release(&standstill->position, position);
	}
	return now_ns >= load_relaxed(&standstill->since_ns) + SPARE_PATIENCE_NS;
}

/* Breaking a lock. Any number of processes may be at it, and each of them may be stopped too. */

static void move_cursor_for_sender(struct model *model, const struct inbox_entry *entry)
{
	struct qp *qp = sim_object_at(model, &model->cards[entry->card], OBJECT_QP, entry->qpn);
	const union rq_cursor after = { { entry->rq_consumed, entry->rq_consumed, entry->rq_serial } };
	union rq_cursor before = sim_qp_rq_cursor(qp);

	if (entry->kind == INBOX_RECV && before.serial + 1 == after.serial)
		atomic_compare_exchange_strong(&qp->rq_cursor, &before.word, after.word);
}

/* Returns the first position outside the segment of a broken lock; 0 for want of a spare. */
static uint64_t leave_segment(struct model *model, struct inbox *inbox, uint64_t start)
{
	/* A receiver that has taken a jump may have cleared the segment. */
	const uint64_t head = atomic_load(&inbox->head);
	uint64_t position = sim_inbox_jumps(head) > sim_inbox_jumps(start) ? head : start;

	while (position && sim_inbox_segment_of(position) == sim_inbox_segment_of(start)) {
		const struct inbox_entry *entry;

		if (!sim_inbox_next(model, position))
			sim_inbox_jump_to_spare(model, inbox, position, SPARE_SEGMENTS);
		if (!sim_inbox_next(model, position))
			return 0;
		if ((entry = sim_inbox_committed_at(model, position)))
			move_cursor_for_sender(model, entry);
		position = sim_inbox_next(model, position);
	}
	return position;
}

/* On the virtual clock processes run one at a time, so a holder never finishes while another waits. */
static __attribute__((cold)) void break_if_stuck(struct model *model, struct inbox *inbox, _Atomic uint64_t *hazard)
{
	const uint64_t lock = atomic_load(&inbox->lock), start = position_of(lock);
	uint64_t next;

	if (state_of(lock) == INBOX_HELD && !free_position(inbox, lock) &&
	    (model->fabric.virtual_clock || has_stood_still(model, &inbox->held, start)))
		change_lock(inbox, lock, start | INBOX_BROKEN);
	sim_hazard_set(&model->fabric, hazard, sim_segment_at(model, sim_inbox_segment_of(start)));
	if (atomic_load(&inbox->lock) == (start | INBOX_BROKEN) && (next = leave_segment(model, inbox, start)))
		change_lock(inbox, start | INBOX_BROKEN, next | INBOX_FREE);
	sim_hazard_clear(hazard);
}

void sim_inbox_await_sender(struct model *model, struct inbox *inbox, _Atomic uint64_t *hazard)
{
	atomic_thread_fence(memory_order_seq_cst);
	for (uint64_t first = sim_inbox_last_position(inbox), attempt = 0;; attempt++) {
		const uint64_t lock = atomic_load(&inbox->lock);

		if (position_of(lock) != first || free_position(inbox, lock))
			return;
		if (attempt >= LOCK_ATTEMPTS) {
			break_if_stuck(model, inbox, hazard);
			sched_yield();
		}
	}
}

/* Senders */

/* The compare-and-swap also publishes the hazard pointer. */
static ALWAYS_INLINE bool lock_at(struct engine *engine, struct inbox *inbox, uint64_t lock, uint64_t position)
{
	store_relaxed(&engine->self->hazard, engine->model->segments.offset + (uint32_t)position);
	engine->locked_position = position;
	return change_lock(inbox, lock, position | INBOX_HELD);
}

static ALWAYS_INLINE bool try_lock(struct engine *engine, struct inbox *inbox)
{
	const uint64_t lock = load_acquire(&inbox->lock), position = free_position(inbox, lock);

	return position && lock_at(engine, inbox, lock, position);
}

static __attribute__((noinline)) bool try_again(struct engine *engine, struct inbox *inbox)
{
	for (int attempt = 0; attempt < LOCK_ATTEMPTS; attempt++)
		if (try_lock(engine, inbox))
			return true;
	break_if_stuck(engine->model, inbox, &engine->self->hazard);
	if (try_lock(engine, inbox))
		return true;
	sim_hazard_clear(&engine->self->hazard);
	return false;
}

bool sim_inbox_is_still_locked(const struct engine *engine, const struct inbox *inbox)
{
	atomic_thread_fence(memory_order_acquire);
	return load_relaxed(&inbox->lock) == (engine->locked_position | INBOX_HELD);
}

void sim_inbox_unlock(struct engine *engine, struct inbox *inbox)
{
	/* The next holder has the same position, and starts its time afresh. */
	store_relaxed(&inbox->held.position, 0);
	change_lock(inbox, engine->locked_position | INBOX_HELD, engine->locked_position | INBOX_FREE);
	sim_hazard_clear(&engine->self->hazard);
}

static uint64_t limit_for(uint64_t tail, uint64_t head)
{
	const uint32_t ahead = (uint32_t)head - (uint32_t)tail;
	const bool is_behind_head =
		sim_inbox_segment_of(head) == sim_inbox_segment_of(tail) && (uint32_t)head > (uint32_t)tail;

	return tail + (is_behind_head ? ahead : SEGMENT_SIZE - tail % SEGMENT_SIZE) - JUMP_SIZE;
}

static void jump_if_possible(struct model *model, struct inbox *inbox, uint64_t tail, uint64_t head, uint32_t size)
{
	const uint32_t own = sim_inbox_own_segment(model, inbox), current = sim_inbox_segment_of(tail);
	/* With no jump between head and tail, nothing is staged before the head, or in any other segment. */
	const bool has_caught_up = sim_inbox_jumps(head) == sim_inbox_jumps(tail);

	if (has_caught_up && current != own && !sim_segment_has_hazard(model, own))
		sim_inbox_jump(model, tail, own);
	else if (has_caught_up && head % SEGMENT_SIZE >= size + JUMP_SIZE)
		sim_inbox_jump(model, tail, current);
	else if (has_stood_still(model, &inbox->full, head))
		sim_inbox_jump_to_spare(model, inbox, tail, SPARES_FOR_FULL_INBOXES);
}

/* The head is on the receiver's cache line, so it is read only here, when the limit leaves no room. */
static __attribute__((noinline)) bool make_room(struct engine *engine, struct inbox *inbox, uint32_t size)
{
	const uint64_t head = load_acquire(&inbox->head), tail = engine->locked_position;
	uint64_t next;

	if (tail + size > limit_for(tail, head)) {
		jump_if_possible(engine->model, inbox, tail, head, size);
		next = sim_inbox_next(engine->model, tail);
		if (!next) {
			sim_inbox_unlock(engine, inbox);
			return false;
		}
		if (!lock_at(engine, inbox, tail | INBOX_HELD, next)) {
			sim_hazard_clear(&engine->self->hazard);
			return false;
		}
	}
	store_release(&inbox->limit, limit_for(engine->locked_position, head));
	return true;
}

ALWAYS_INLINE struct inbox_entry *sim_inbox_reserve(struct engine *engine, struct inbox *inbox, uint32_t payload_length)
{
	const uint64_t size = align_up(sizeof(struct inbox_entry) + payload_length, INBOX_ALIGNMENT);
	/* Before the lock, since one that is broken would leave us the limit of another segment. */
	const uint64_t limit = load_acquire(&inbox->limit);
	struct inbox_entry *entry;

	if (unlikely(!try_lock(engine, inbox)) && !try_again(engine, inbox))
		return NULL;
	if (unlikely(engine->locked_position + size > limit) && !make_room(engine, inbox, size))
		return NULL;
	entry = sim_inbox_entry_at(engine->segments, engine->locked_position);
	entry->size = size;
	/* The receiver is about to poll the next entry, so the first that is worth fetching is the one after that. */
	prefetch_to_write((char *)entry + size + INBOX_ALIGNMENT);
	prefetch_to_write((char *)entry + size + INBOX_ALIGNMENT + CACHE_LINE);
	return entry;
}

ALWAYS_INLINE bool sim_inbox_commit(struct engine *engine, struct inbox *inbox, struct inbox_entry *entry,
				    const struct rq_step *step)
{
	const uint64_t position = engine->locked_position, end = position + entry->size;
	const bool is_committed =
		sim_inbox_write_stamp(entry, sim_inbox_stamp_base(engine->model, position), STAMP_ENTRY);

	if (likely(is_committed)) {
		if (step)
			atomic_compare_exchange_strong(step->cursor, &(uint64_t){ step->before.word },
						       step->after.word);
		store_release(&inbox->tail, end);
	}
	sim_hazard_clear(&engine->self->hazard);
	return is_committed;
}

/* The owner's life */

static void start_at(struct inbox *inbox, uint64_t position)
{
	store_relaxed(&inbox->head, position);
	store_release(&inbox->lock, position | INBOX_FREE);
}

void sim_inbox_init(struct model *model, struct inbox *inbox)
{
	start_at(inbox, sim_inbox_after_jump(0, sim_inbox_own_segment(model, inbox)));
}

void sim_inbox_close(struct model *model, struct inbox *inbox)
{
	const uint64_t lock = atomic_fetch_or(&inbox->lock, INBOX_CLOSED), position = position_of(lock);

	/* A stopped holder must not commit, or it could take a receive of the next owner's. */
	if (lock & (INBOX_HELD | INBOX_BROKEN) && atomic_load(&inbox->head) <= position)
		sim_inbox_jump(model, position, sim_inbox_own_segment(model, inbox));
	atomic_store(&inbox->lock, position | INBOX_CLOSED);
}

void sim_inbox_reopen(struct model *model, struct inbox *inbox)
{
	const uint64_t position = sim_inbox_last_position(inbox);
	const uint32_t own = sim_inbox_own_segment(model, inbox);
	uint32_t spare = 0;

	while (sim_segment_has_hazard(model, own) && !(spare = sim_spare_take(model, own + 1, SPARE_SEGMENTS)))
		sched_yield();
	if (!spare)
		sim_fabric_clear_element(&model->fabric, &model->segments, own);
	start_at(inbox, sim_inbox_after_jump(position, spare ?: own));
}
