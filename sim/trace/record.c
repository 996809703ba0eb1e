#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "trace/trace.h"

/* Enough for every header of protocol v4 with its options. */
#define CAPTURED_PAYLOAD 128
/* The whole of a trace of the default size. */
#define FAULTED_IN_BYTES (72 << 20)

uint64_t trace_kept_first(const struct fabric *fabric)
{
	return fabric->trace_capacity / 4;
}

struct trace_record *trace_record_at(struct fabric *fabric, uint64_t position)
{
	struct trace_record *records = (struct trace_record *)((char *)fabric + fabric->trace_offset);
	const uint64_t first = trace_kept_first(fabric);

	return &records[position < first ? position : first + (position - first) % (fabric->trace_capacity - first)];
}

void trace_fault_in(struct fabric *fabric)
{
	const uint64_t bytes = fabric->trace_capacity * sizeof(struct trace_record);

	if (bytes)
		madvise((char *)fabric + fabric->trace_offset, MIN(bytes, FAULTED_IN_BYTES), MADV_POPULATE_WRITE);
}

static struct trace_record *begin(struct engine *engine, enum trace_kind kind, const struct card *card, uint32_t qpn,
				  uint64_t *position)
{
	struct trace_record *record;

	*position = add_relaxed(&engine->fabric->trace_count, 1);
	record = trace_record_at(engine->fabric, *position);
	store_relaxed(&record->stamp, 0);
	atomic_thread_fence(memory_order_release);
	record->time_ns = fabric_now_ns(engine->fabric);
	record->header = (struct trace_header){
		.version = TRACE_FORMAT_VERSION,
		.kind = kind,
		.node = card->node,
		.nic = card->nic,
		.qpn = qpn,
		.pid = engine->fabric->virtual_clock ? engine->number : engine->self->pid, /* the same in every run */
	};
	return record;
}

void trace_packet(struct engine *engine, const struct request *request, enum status status, uint8_t flags,
		  const uint8_t *payload)
{
	const struct card *to = &engine->fabric->cards[request->to_card];
	const bool has_immediate = request->wqe.kind & WQE_HAS_IMM;
	struct trace_record *record;
	uint64_t position;

	if (!engine->fabric->trace_capacity)
		return;
	record = begin(engine, TRACE_PACKET, request->qp->card, request->qp->slot.index, &position);
	record->header.op = request->op;
	record->header.status = status;
	record->header.flags =
		flags | (request->qp->datagram ? TRACE_DATAGRAM : 0) | (has_immediate ? TRACE_HAS_IMM : 0);
	record->header.to_node = to->node;
	record->header.to_nic = to->nic;
	record->header.to_qpn = request->wqe.qpn;
	record->header.request = request->sequence;
	record->header.length = request->length;
	record->header.immediate = has_immediate ? request->wqe.immediate : 0;

	record->data_size = request->op == SRDLAB_OP_SEND ? MIN(request->length, CAPTURED_PAYLOAD) : 0;
	if (payload)
		memcpy(record->data, payload, record->data_size);
	else if (!payload_read(engine, request, 0, record->data, record->data_size))
		record->data_size = 0;
	store_release(&record->stamp, position + 1);
}

void trace_note(struct engine *engine, enum trace_kind kind, const struct card *card, uint32_t qpn, const char *format,
		...)
{
	struct trace_record *record;
	va_list arguments;
	uint64_t position;

	if (!engine->fabric->trace_capacity)
		return;
	record = begin(engine, kind, card, qpn, &position);
	va_start(arguments, format);
	vsnprintf((char *)record->data, sizeof(record->data), format, arguments);
	va_end(arguments);
	record->data_size = strlen((char *)record->data);
	store_release(&record->stamp, position + 1);
}
