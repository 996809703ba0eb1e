#include "supervisor/world.h"

static void add_bytes(const void *bytes, size_t size)
{
	for (size_t i = 0; i < size; i++)
		sim_world.digest = mix(sim_world.digest, ((const uint8_t *)bytes)[i]);
}

static void add_record(const struct trace_record *record)
{
	const struct trace_header *header = &record->header;

	sim_world.digest = mix(sim_world.digest, record->time_ns);
	add_bytes(header, sizeof(*header));
	/* Packets hold addresses. The texts of other records may hold process ids. */
	if (header->kind == TRACE_PACKET && sim_world.addresses_repeat)
		add_bytes(record->data, record->data_size);
	sim_world.progress += header->kind == TRACE_PACKET && !header->status;
}

void sim_digest_slice(const struct thread *thread, enum ending ending)
{
	static uint64_t position;
	const struct trace *trace = &sim_world.model->trace;

	sim_world.digest = mix(mix(mix(sim_world.digest, thread->number), ending), sim_world_now_ns());
	for (; position < load_relaxed(&trace->count); position++)
		add_record(sim_trace_record_at(sim_world.fabric, trace, position));
}
