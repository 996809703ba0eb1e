/* Reading the CQ. An operation's data is checked as soon as its entry is read, to catch early completions. */
#include <string.h>
#include <unistd.h>

#include "driver.h"

/* Shorter than any provider's error text, to catch a provider that ignores err_data_size. */
#define ERR_DATA_SIZE 16

static struct hunt_data_check check_completed_data(uint16_t index, const struct fi_cq_err_entry *entry)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	const struct hunt_op *op = &hunt_ops[index];
	struct hunt_buffer target;

	if (step->action == HUNT_ACTION_RECV && !step->multi && (!is_peek(step) || (op->has_claimed && !step->discard)))
		return hunt_buffer_identify(&op->local, entry->err ? 1 : entry->len);
	if (step->action == HUNT_ACTION_READ)
		return hunt_buffer_check_data(&op->local, hunt_self, index);
	if (op->result.start)
		return hunt_buffer_check_data(&op->result, hunt_self, index);
	if (!is_rma(step) || !step->delivery)
		return (struct hunt_data_check){ .content = HUNT_CONTENT_UNCHECKED, .step = HUNT_NONE };
	target = hunt_target_of(index);
	return hunt_buffer_check_data(&target, step->peer, index);
}

/* Each message of a multi-receive becomes a step of its own, which the checker treats as any other receive. */
static void record_part(uint16_t multi, const struct fi_cq_err_entry *entry, struct hunt_event event)
{
	struct hunt_buffer rest = hunt_ops[multi].local;

	if (hunt_shared->step_count == HUNT_MAX_STEPS)
		_exit(0);
	event.step = hunt_shared->step_count++;
	hunt_shared->steps[event.step] = (struct hunt_step){
		.action = HUNT_ACTION_RECV,
		.node = hunt_self,
		.peer = hunt_shared->steps[multi].peer,
		.of_index = multi,
		.size = hunt_min_multi_recv(),
	};
	event.buffer_offset = (uintptr_t)entry->buf - (uintptr_t)rest.iov[0].iov_base;
	if (!entry->err && event.buffer_offset < rest.size) {
		rest.size -= event.buffer_offset;
		rest.iov[0] = (struct iovec){ entry->buf, rest.size };
		event.check = hunt_buffer_identify(&rest, entry->len);
	}
	hunt_record(event);
	hunt_shared->nodes[hunt_self].unreceived--;
}

static bool takes_a_message(const struct hunt_step *step, int error)
{
	if (step->action != HUNT_ACTION_RECV || step->multi || error == FI_ECANCELED || error == FI_ENOMSG)
		return false;
	return !step->peek || step->claim || step->discard;
}

static void handle_operation(uint16_t index, const struct fi_cq_err_entry *entry, struct hunt_event event)
{
	const struct hunt_step *step = &hunt_shared->steps[index];
	struct hunt_op *op = &hunt_ops[index];

	event.kind = HUNT_EVENT_COMPLETED;
	event.step = index;
	event.check = check_completed_data(index, entry);
	if (op->outstanding && step->claim && !op->has_claimed && !entry->err) {
		event.kind = HUNT_EVENT_PEEKED;
		hunt_record(event);
		return hunt_op_claim(index);
	}
	if (op->outstanding && step->multi) {
		const bool releases = entry->flags & FI_MULTI_RECV;

		if (!releases || (!entry->err && entry->flags & FI_RECV))
			record_part(index, entry, event);
		if (!releases)
			return;
	}
	hunt_record(event);
	if (!op->outstanding)
		return;
	hunt_shared->nodes[hunt_self].unreceived -= takes_a_message(step, entry->err);
	hunt_counters_expect(index);
	hunt_op_release(index, !entry->err);
}

static void handle_entry(const struct fi_cq_err_entry *entry, fi_addr_t source)
{
	const uintptr_t offset = (uintptr_t)entry->op_context - (uintptr_t)hunt_ops;
	const uint64_t index = offset / sizeof(*hunt_ops), write_index = entry->data - HUNT_DATA_BASE;
	struct hunt_event event = {
		.kind = HUNT_EVENT_BAD_CONTEXT,
		.step = HUNT_NONE,
		.source = hunt_av_find_node(source),
		.error = entry->err,
		.prov_errno = entry->prov_errno,
		.flags = entry->flags,
		.length = entry->len,
		.tag = entry->tag,
		.data = entry->data,
	};

	if (!entry->op_context || entry->flags & FI_REMOTE_WRITE) {
		event.kind = HUNT_EVENT_REMOTE_CQE;
		if (write_index < hunt_shared->step_count && hunt_ops[write_index].target.start) {
			event.step = write_index;
			event.check = hunt_buffer_check_data(&hunt_ops[write_index].target, hunt_self, write_index);
		}
	} else if (index < hunt_shared->step_count && !(offset % sizeof(*hunt_ops)) && hunt_ops[index].local.start) {
		return handle_operation(index, entry, event);
	}
	hunt_record(event);
}

static void read_error_entry(void)
{
	static char text[4096];
	struct fi_cq_err_entry entry = { .err_data = text, .err_data_size = ERR_DATA_SIZE };

	if (CALL(fi_cq_readerr, hunt_res.cq, &entry, 0) != 1)
		hunt_fail(HUNT_EVENT_CALL_FAILED, FI_EAVAIL);
	if (text[ERR_DATA_SIZE])
		hunt_record((struct hunt_event){ .kind = HUNT_EVENT_ERR_DATA_OVERRUN, .step = HUNT_NONE });
	memset(text, 0, sizeof(text));
	handle_entry(&entry, FI_ADDR_NOTAVAIL);
}

void hunt_cq_drain(void)
{
	for (;;) {
		struct fi_cq_tagged_entry entry = { 0 };
		fi_addr_t source = FI_ADDR_NOTAVAIL;
		const ssize_t result = CALL(fi_cq_readfrom, hunt_res.cq, &entry, 1, &source);

		hunt_device_errors_check();
		if (result == -FI_EAGAIN)
			return hunt_note_empty_poll();
		if (result == -FI_EAVAIL)
			read_error_entry();
		else if (result == 1)
			handle_entry(&(struct fi_cq_err_entry){ .op_context = entry.op_context,
								.flags = entry.flags,
								.len = entry.len,
								.buf = entry.buf,
								.data = entry.data,
								.tag = entry.tag },
				     source);
		else
			hunt_fail(HUNT_EVENT_CALL_FAILED, (int)-result);
	}
}
