#include "device/tracepoints.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "device/packet_type.h"

/* Enough for every header of protocol v4 with its options. */
#define CAPTURED_PAYLOAD 128

static struct trace_record *begin(struct engine *engine, enum trace_kind kind, const struct card *card, uint32_t qpn,
				  uint64_t *position)
{
	struct trace_record *record = sim_trace_begin(engine->fabric, &engine->model->trace, position);

	record->header = (struct trace_header){
		.version = TRACE_FORMAT_VERSION,
		.kind = kind,
		.node = card->node,
		.nic = card->nic,
		.qp = qpn,
		/* A run on the virtual clock must leave the same trace every time, and pids differ. */
		.pid = engine->fabric->virtual_clock ? engine->number : engine->self->pid,
	};
	return record;
}

void sim_trace_packet(struct engine *engine, const struct work_request *wr, enum status status, uint8_t flags,
		      const uint8_t *payload)
{
	const struct card *to = &engine->model->cards[wr->to_card];
	const bool has_immediate = wr->wqe.kind & WQE_HAS_IMM;
	struct trace_record *record;
	uint64_t position;

	if (!engine->model->trace.capacity)
		return;
	record = begin(engine, TRACE_PACKET, wr->qp->card, wr->qp->obj.index, &position);
	record->header.op = wr->op;
	record->header.status = status;
	record->header.flags =
		flags | (wr->qp->datagram ? TRACE_DATAGRAM : 0) | (has_immediate ? TRACE_HAS_IMMEDIATE : 0);
	record->header.to_node = to->node;
	record->header.to_nic = to->nic;
	record->header.to_qp = wr->wqe.qpn;
	record->header.request = wr->sequence;
	record->header.length = wr->length;
	record->header.immediate = has_immediate ? wr->wqe.immediate : 0;

	record->data_size = wr->op == SRDLAB_OP_SEND ? MIN(wr->length, CAPTURED_PAYLOAD) : 0;
	if (payload)
		memcpy(record->data, payload, record->data_size);
	else if (!sim_payload_read(engine, wr, 0, record->data, record->data_size))
		record->data_size = 0;
	if (record->data_size && !wr->packet_type && (payload || !sim_wr_read_packet_type(engine, wr)))
		record->header.flags |= TRACE_USER_DATA;
	sim_trace_commit(record, position);
	engine->last_packet_record = position;
}

void sim_trace_lose_last_packet(struct engine *engine)
{
	struct trace_record *record;

	if (!engine->model->trace.capacity)
		return;
	record = sim_trace_record_at(engine->fabric, &engine->model->trace, engine->last_packet_record);
	if (load_acquire(&record->stamp) == (uint32_t)(engine->last_packet_record + 1))
		record->header.flags |= TRACE_LOST;
}

void sim_trace_note(struct engine *engine, enum trace_kind kind, const struct card *card, uint32_t qpn,
		    const char *format, ...)
{
	struct trace_record *record;
	va_list arguments;
	uint64_t position;

	if (!engine->model->trace.capacity)
		return;
	record = begin(engine, kind, card, qpn, &position);
	va_start(arguments, format);
	vsnprintf((char *)record->data, sizeof(record->data), format, arguments);
	va_end(arguments);
	record->data_size = strlen((char *)record->data);
	sim_trace_commit(record, position);
}
