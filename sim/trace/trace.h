/*
 * The trace buffer. It lies in the fabric, so records outlast the process that made them. When more come than fit, the
 * first quarter stays and the rest is a ring of the latest: how a run began, and how it ended.
 */
#ifndef SIM_TRACE_TRACE_H
#define SIM_TRACE_TRACE_H

#include <assert.h>

#include "fabric/fabric.h"
#include "trace/format.h"

#define TRACE_DATA_SIZE 208

static_assert(sizeof(struct trace_header) == 32, "trace file format");

struct trace_record {
	_Atomic uint32_t stamp; /* its position plus one, once written */
	uint32_t data_size;
	uint64_t time_ns;
	struct trace_header header;
	uint8_t data[TRACE_DATA_SIZE];
};

struct trace {
	uint64_t file_bytes;			    /* the bound on the pcapng file */
	uint64_t capacity;			    /* in records; 0 if the run is not traced */
	uint64_t offset;			    /* of the records in the fabric */
	alignas(CACHE_LINE) _Atomic uint64_t count; /* of records begun */
};

/* Adds the buffer to a fabric that is being laid out. */
void sim_trace_init(struct fabric *fabric, struct trace *trace, uint64_t file_bytes);
/* Faults the buffer in. Each process does so as it attaches, so that its packets do not wait for fresh pages. */
void sim_trace_populate(struct fabric *fabric, const struct trace *trace);

/* How many of the first records are kept, whatever follows. */
uint64_t sim_trace_kept_first(const struct trace *trace);
struct trace_record *sim_trace_record_at(struct fabric *fabric, const struct trace *trace, uint64_t position);

/* Takes the next record and dates it. The caller fills in the rest, and commits it. */
struct trace_record *sim_trace_begin(struct fabric *fabric, struct trace *trace, uint64_t *position);

static inline void sim_trace_commit(struct trace_record *record, uint64_t position)
{
	store_release(&record->stamp, position + 1);
}

/* The count is in the cache of whoever traced last, and the next record in none. This fetches both ahead of use. */
static inline void sim_trace_prefetch(struct fabric *fabric, const struct trace *trace)
{
	if (unlikely(trace->capacity)) {
		const char *record;

		prefetch_to_write(&trace->count);
		record = (const char *)sim_trace_record_at(fabric, trace, load_relaxed(&trace->count));
		prefetch_to_write(record);
		prefetch_to_write(record + CACHE_LINE);
	}
}

/* pcapng.c */

/* How many records a file of that size is sure to hold. */
uint64_t sim_pcapng_capacity(uint64_t file_bytes);
/* As srdlab_write_trace(). */
int sim_pcapng_write(struct fabric *fabric, const struct trace *trace, const char *path, uint64_t *dropped);

#endif
