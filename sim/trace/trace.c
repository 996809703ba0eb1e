#include "trace/trace.h"

#include <sys/mman.h>

/* Covers the whole buffer of a trace of the default size. */
#define MAX_POPULATED_BYTES (72 << 20)

void sim_trace_init(struct fabric *fabric, struct trace *trace, uint64_t file_bytes)
{
	trace->file_bytes = file_bytes;
	trace->capacity = sim_pcapng_capacity(file_bytes);
	trace->offset = sim_fabric_add_array(fabric, trace->capacity, sizeof(struct trace_record)).offset;
}

void sim_trace_populate(struct fabric *fabric, const struct trace *trace)
{
	const uint64_t bytes = trace->capacity * sizeof(struct trace_record);

	if (bytes && !fabric->virtual_clock)
		madvise((char *)fabric + trace->offset, MIN(bytes, MAX_POPULATED_BYTES), MADV_POPULATE_WRITE);
}

uint64_t sim_trace_kept_first(const struct trace *trace)
{
	return trace->capacity / 4;
}

struct trace_record *sim_trace_record_at(struct fabric *fabric, const struct trace *trace, uint64_t position)
{
	struct trace_record *records = (struct trace_record *)((char *)fabric + trace->offset);
	const uint64_t first = sim_trace_kept_first(trace);

	return &records[position < first ? position : first + (position - first) % (trace->capacity - first)];
}

struct trace_record *sim_trace_begin(struct fabric *fabric, struct trace *trace, uint64_t *position)
{
	struct trace_record *record;

	*position = add_relaxed(&trace->count, 1);
	record = sim_trace_record_at(fabric, trace, *position);
	store_relaxed(&record->stamp, 0);
	atomic_thread_fence(memory_order_release);
	record->time_ns = sim_fabric_now_ns(fabric);
	return record;
}
