/*
 * An operation's buffers, from posting to release. An operation moves its own payload into zeroed memory, unless it is
 * an atomic on a shared target; shared_state.h says what those add. Either way, one that is applied twice shows.
 */
#include "driver.h"

struct hunt_op hunt_ops[HUNT_MAX_STEPS];

void hunt_steps_clamp_to_provider(void)
{
	const struct fi_tx_attr *tx = hunt_res.info->tx_attr;
	const bool has_hmem = hunt_shared->accel && hunt_res.info->caps & FI_HMEM;

	for (struct hunt_step *step = hunt_shared->steps; step < hunt_shared->steps + hunt_shared->step_count; step++) {
		if (step->peer == hunt_self)
			step->far_accel &= has_hmem;
		if (step->node != hunt_self)
			continue;
		step->pieces = MIN(step->pieces, step->action == HUNT_ACTION_RECV ? hunt_res.info->rx_attr->iov_limit :
										    tx->iov_limit);
		step->far_pieces = MIN(step->far_pieces, MAX(tx->rma_iov_limit, 1));
		step->inject &= step->size <= tx->inject_size;
		step->completion |= step->size > tx->inject_size;
		step->accel &= has_hmem;
	}
}

void hunt_targets_register(void)
{
	for (uint32_t index = 0; index < hunt_shared->step_count; index++) {
		const struct hunt_step *step = &hunt_shared->steps[index];
		struct hunt_buffer *target = &hunt_ops[index].target;

		if (!is_rma(step) || step->peer != hunt_self || step->target_of != index)
			continue;
		*target = hunt_buffer_alloc(step->size, step->shared ? 1 : step->far_pieces, unit_of(step),
					    step->far_accel);
		if (step->action == HUNT_ACTION_READ)
			hunt_buffer_fill(target, index);
		if (step->shared)
			hunt_buffer_set_value(target, HUNT_SHARED_START);
		if (!hunt_buffer_register(target, FI_REMOTE_READ | FI_REMOTE_WRITE))
			hunt_fail(HUNT_EVENT_CALL_FAILED, FI_ENOMEM);
		hunt_shared->targets[index] = (struct hunt_target){ (uintptr_t)target->start, fi_mr_key(target->mr),
								    (uintptr_t)target->backing };
	}
}

struct hunt_buffer hunt_target_of(uint16_t index)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	const struct hunt_target *at = &hunt_shared->targets[step->target_of];
	struct hunt_buffer target =
		hunt_buffer_at(at->address, at->backing, step->size, step->far_pieces, unit_of(step));

	/* Each sharer cuts the target into its own number of iovs, so no guards lie between those. */
	for (size_t i = 0; step->shared && i < target.iov_count; i++)
		target.iov[i].iov_base = (uint8_t *)target.iov[i].iov_base - i * HUNT_GUARD_SIZE;
	return target;
}

void hunt_targets_record(void)
{
	for (uint32_t index = 0; index < hunt_shared->step_count; index++)
		if (hunt_ops[index].target.mr)
			hunt_record((struct hunt_event){
				.kind = HUNT_EVENT_TARGET_DATA,
				.step = index,
				.check = hunt_buffer_check_data(&hunt_ops[index].target, hunt_self, index),
			});
}

size_t hunt_min_multi_recv(void)
{
	size_t longest = 0;

	for (const struct hunt_step *step = hunt_shared->steps; step < hunt_shared->steps + hunt_shared->step_count;
	     step++)
		if (step->action == HUNT_ACTION_SEND && step->peer == hunt_self && !step->tagged)
			longest = MAX(longest, step->size);
	return longest;
}

static void alloc_local_buffer(uint16_t index, bool accel)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	struct hunt_buffer *local = &hunt_ops[index].local;

	*local = hunt_buffer_alloc(step->size + (step->multi ? hunt_min_multi_recv() : 0), step->pieces, unit_of(step),
				   accel);
	if (step->registered || accel || hunt_shared->direct)
		hunt_buffer_register(local, is_rma(step) ? FI_READ | FI_WRITE : FI_SEND | FI_RECV);
}

/* Returns the value that a swap on a shared target expects, which is the target's value now. */
static uint64_t alloc_buffers(uint16_t index)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	struct hunt_op *op = &hunt_ops[index];
	uint64_t expected = 0;

	alloc_local_buffer(index, step->accel);
	/* Accelerator memory is of no use without a descriptor, which a fault may have denied. */
	if (step->accel && !op->local.mr)
		alloc_local_buffer(index, false);
	if (hunt_shared->direct && !op->local.mr)
		hunt_fail(HUNT_EVENT_CALL_FAILED, FI_ENOMEM);
	if (step->action == HUNT_ACTION_FETCH || step->action == HUNT_ACTION_SWAP) {
		op->result = hunt_buffer_alloc(step->size, 1, unit_of(step), false);
		op->compare = hunt_buffer_alloc(step->size, 1, unit_of(step), false);
		hunt_buffer_fill(&op->result, index);
	}
	if (step->shared && step->action == HUNT_ACTION_SWAP) {
		const struct hunt_buffer target = hunt_target_of(index);

		expected = hunt_buffer_check_data(&target, step->peer, index).value;
		hunt_buffer_set_value(&op->compare, expected);
	}
	if (step->shared)
		hunt_buffer_set_value(&op->local, expected + (1ULL << 2 * step->sharer));
	else if (step->action != HUNT_ACTION_RECV && step->action != HUNT_ACTION_READ)
		hunt_buffer_fill(&op->local, index);
	return expected;
}

static void set_outstanding(uint16_t index, bool outstanding)
{
	const struct hunt_step *step = &hunt_shared->steps[index];

	hunt_ops[index].outstanding = outstanding;
	if (step->peer != HUNT_NONE)
		hunt_shared->nodes[hunt_self].outstanding_with[step->peer] += outstanding ? 1 : -1;
}

static uint64_t flags_of(const struct hunt_step *step)
{
	if (is_peek(step))
		return FI_COMPLETION | FI_PEEK | (step->claim ? FI_CLAIM : step->discard ? FI_DISCARD : 0);
	return (step->completion ? FI_COMPLETION : 0) | (step->delivery ? FI_DELIVERY_COMPLETE : 0) |
	       (step->data ? FI_REMOTE_CQ_DATA : 0) | (step->inject ? FI_INJECT : 0) |
	       (step->multi ? FI_MULTI_RECV : 0);
}

static bool is_gone(uint16_t peer)
{
	return peer != HUNT_NONE && (!srdlab_sched_rank_alive(peer) ||
				     hunt_res.av_entries[peer].ep_generation != hunt_shared->nodes[peer].ep_generation);
}

void hunt_op_post(uint16_t index, bool more)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	const uint64_t flags = flags_of(step) | (more ? FI_MORE : 0), expected = alloc_buffers(index);
	struct hunt_buffer *local = &hunt_ops[index].local;
	ssize_t result;

	hunt_record((struct hunt_event){ .kind = HUNT_EVENT_STARTED,
					 .step = index,
					 .flags = flags | (local->start == local->backing ? 0 : FI_HMEM),
					 .length = local->size,
					 .data = expected,
					 .peer_is_gone = is_gone(step->peer) });
	set_outstanding(index, true);
	if (step->action == HUNT_ACTION_SEND)
		hunt_shared->nodes[step->peer].unreceived++;
	/* A receive is not retried: its queue may stay full, and the checker must know the order of posting. */
	while ((result = hunt_post(index, flags)) == -FI_EAGAIN && step->action != HUNT_ACTION_RECV &&
	       !hunt_is_stuck()) {
		hunt_shared->retries++;
		hunt_progress();
	}
	if (result) {
		hunt_record((struct hunt_event){ .kind = HUNT_EVENT_REFUSED, .step = index, .error = (int)-result });
		set_outstanding(index, false);
		hunt_buffer_deregister(local);
		return;
	}
	if (step->inject || !step->completion)
		hunt_buffer_poison(local);
	if (!step->completion)
		hunt_counters_expect(index);
}

void hunt_op_claim(uint16_t index)
{
	const ssize_t result =
		hunt_post(index, FI_COMPLETION | FI_CLAIM | (hunt_shared->steps[index].discard ? FI_DISCARD : 0));

	hunt_ops[index].has_claimed = true;
	if (result)
		hunt_fail(HUNT_EVENT_CALL_FAILED, (int)-result);
}

void hunt_op_cancel(uint16_t index)
{
	/* The direct path posts receives to the card, which cannot cancel them. */
	if (hunt_ops[index].outstanding && !hunt_shared->direct && !is_peek(&hunt_shared->steps[index]))
		CALL(fi_cancel, &hunt_res.ep->fid, &hunt_ops[index]);
}

void hunt_op_close_mr(uint16_t index)
{
	struct hunt_op *op = &hunt_ops[index];

	hunt_buffer_deregister(&op->local);
	if (op->target.mr) {
		hunt_buffer_deregister(&op->target);
		hunt_buffer_poison(&op->target);
	}
}

void hunt_op_release(uint16_t index, bool succeeded)
{
	const bool is_source = hunt_shared->steps[index].action != HUNT_ACTION_RECV &&
			       hunt_shared->steps[index].action != HUNT_ACTION_READ;
	struct hunt_op *op = &hunt_ops[index];

	set_outstanding(index, false);
	hunt_buffer_deregister(&op->local);
	if (is_source && op->local.size && !op->local.poisoned &&
	    hunt_buffer_check_data(&op->local, hunt_self, index).content != HUNT_CONTENT_INTACT)
		hunt_record((struct hunt_event){ .kind = HUNT_EVENT_SOURCE_CHANGED, .step = index });
	/* After a failure the peer's card may still read the source. srd's local transport must not deliver it then. */
	if (succeeded || !is_source || hunt_has_local_transport())
		hunt_buffer_poison(&op->local);
	hunt_buffer_poison(&op->result);
}

void hunt_ops_discard(void)
{
	for (uint32_t index = 0; index < hunt_shared->step_count; index++) {
		if (hunt_ops[index].outstanding) {
			hunt_record((struct hunt_event){ .kind = HUNT_EVENT_DISCARDED, .step = index });
			hunt_op_release(index, false);
		}
	}
}

void hunt_ops_check_memory(void)
{
	for (uint32_t index = 0; index < hunt_shared->step_count; index++) {
		struct hunt_op *op = &hunt_ops[index];

		hunt_buffer_deregister(&op->target);
		hunt_buffer_check_guards(&op->local, index);
		hunt_buffer_check_guards(&op->result, index);
		hunt_buffer_check_guards(&op->compare, index);
		hunt_buffer_check_guards(&op->target, index);
	}
}
