/* Reading the CQ. Memory is looked at the moment that an entry says it is ready. */
#include <string.h>

#include "driver.h"

/* Less than any provider has to say, as a program may offer. */
#define ERROR_TEXT_SIZE 16

static struct hunt_sight look_at_outcome(uint16_t index, const struct fi_cq_err_entry *entry)
{
	const struct hunt_step *step = &board->steps[index];
	const struct operation *operation = &operations[index];
	struct buffer target;

	if (step->action == HUNT_RECV)
		return buffer_look(&operation->local, self, entry->err ? 1 : entry->len);
	if (step->action == HUNT_READ)
		return buffer_look(&operation->local, self, SIZE_MAX);
	if (operation->result.start)
		return buffer_look(&operation->result, self, SIZE_MAX);
	if (!is_rma(step) || !step->delivery)
		return (struct hunt_sight){ .content = HUNT_UNSEEN, .step = HUNT_NONE };
	target = buffer_at(board->targets[index].address, step->size, step->far_pieces, unit_of(step));
	return buffer_look(&target, step->peer, SIZE_MAX);
}

static void take(const struct fi_cq_err_entry *entry, fi_addr_t source)
{
	const uintptr_t offset = (uintptr_t)entry->op_context - (uintptr_t)operations;
	const uint64_t index = offset / sizeof(*operations), written = entry->data - HUNT_DATA_BASE;
	struct hunt_event event = {
		.kind = HUNT_FOREIGN,
		.step = HUNT_NONE,
		.source = contact_at(source),
		.error = entry->err,
		.provider_error = entry->prov_errno,
		.flags = entry->flags,
		.length = entry->len,
		.tag = entry->tag,
		.data = entry->data,
	};

	if (!entry->op_context || entry->flags & FI_REMOTE_WRITE) {
		event.kind = HUNT_NOTIFIED;
		if (written < board->step_count && operations[written].target.start) {
			event.step = written;
			event.sight = buffer_look(&operations[written].target, self, SIZE_MAX);
		}
	} else if (index < board->step_count && !(offset % sizeof(*operations)) && operations[index].local.start) {
		event.kind = HUNT_ENDED;
		event.step = index;
		event.sight = look_at_outcome(index, entry);
	}
	record(event);
	if (event.kind != HUNT_ENDED || !operations[index].open)
		return;
	if (board->steps[index].action == HUNT_RECV && entry->err != FI_ECANCELED)
		board->nodes[self].unreceived--;
	operation_end(index, !entry->err);
}

static void take_error(void)
{
	static char text[4096];
	struct fi_cq_err_entry entry = { .err_data = text, .err_data_size = ERROR_TEXT_SIZE };

	if (CALL(fi_cq_readerr, own.cq, &entry, 0) != 1)
		give_up(HUNT_FAILED, FI_EAVAIL);
	if (text[ERROR_TEXT_SIZE])
		record((struct hunt_event){ .kind = HUNT_ERROR_TEXT, .step = HUNT_NONE });
	memset(text, 0, sizeof(text));
	take(&entry, FI_ADDR_NOTAVAIL);
}

void completions_read(void)
{
	for (;;) {
		struct fi_cq_tagged_entry entry = { 0 };
		fi_addr_t source = FI_ADDR_NOTAVAIL;
		const ssize_t result = CALL(fi_cq_readfrom, own.cq, &entry, 1, &source);

		if (result == -FI_EAGAIN)
			return;
		if (result == -FI_EAVAIL)
			take_error();
		else if (result == 1)
			take(&(struct fi_cq_err_entry){ .op_context = entry.op_context,
							.flags = entry.flags,
							.len = entry.len,
							.data = entry.data,
							.tag = entry.tag },
			     source);
		else
			give_up(HUNT_FAILED, (int)-result);
	}
}
