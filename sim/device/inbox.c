#include "device/inbox.h"

static struct inbox_entry *entry_at(struct model *model, uint64_t position)
{
	return sim_inbox_entry_at(sim_segment_at(model, 0), position);
}

static uint64_t stamp_at(struct model *model, uint64_t position)
{
	return sim_inbox_read_stamp(entry_at(model, position), sim_inbox_stamp_base(model, position));
}

const struct inbox_entry *sim_inbox_committed_at(struct model *model, uint64_t position)
{
	return stamp_at(model, position) == STAMP_ENTRY ? entry_at(model, position) : NULL;
}

uint64_t sim_inbox_next(struct model *model, uint64_t position)
{
	const uint64_t stamp = stamp_at(model, position);

	if (stamp == STAMP_ENTRY)
		return position + entry_at(model, position)->size;
	return stamp <= STAMP_LAST ? sim_inbox_after_jump(position, stamp - STAMP_JUMP_TO(0)) : 0;
}

bool sim_inbox_jump(struct model *model, uint64_t position, uint32_t segment)
{
	return sim_inbox_write_stamp(entry_at(model, position), sim_inbox_stamp_base(model, position),
				     STAMP_JUMP_TO(segment));
}

/* If the caller dies before it jumps there, the segment stays unused until the receiver dies too. */
void sim_inbox_jump_to_spare(struct model *model, const struct inbox *inbox, uint64_t position, uint32_t among)
{
	const uint64_t holder = sim_inbox_jumps(position) << 32 | (sim_inbox_own_segment(model, inbox) + 1);
	const uint32_t segment = sim_spare_take(model, holder, among);

	if (segment && !sim_inbox_jump(model, position, segment))
		sim_spare_put_back(model, segment, holder);
}

uint64_t sim_inbox_consume_jump(struct model *model, struct inbox *inbox)
{
	const uint64_t jump = load_relaxed(&inbox->head), head = sim_inbox_next(model, jump);
	const uint32_t left = sim_inbox_segment_of(jump);

	sim_inbox_consume(inbox, head);
	if (left >= MAX_PROCESSES && left != sim_inbox_segment_of(head))
		sim_spare_release(model, left);
	return head;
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

	for (const uint64_t last = sim_inbox_last_position(inbox); position <= last;) {
		const uint64_t next = sim_inbox_next(model, position);
		const struct inbox_entry *entry = sim_inbox_committed_at(model, position);
		const bool overlaps = entry && scatters_into(entry, address, length);
		uint64_t head;

		/* An entry that the head has passed is placed, and may have been overwritten while it was read. */
		atomic_thread_fence(memory_order_acquire);
		head = load_acquire(&inbox->head);
		if (head <= position && (overlaps || !next))
			return overlaps;
		position = head > position ? head : next;
	}
	return false;
}
