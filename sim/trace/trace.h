/*
 * Recording a run. Records go into the fabric, so they outlast the process that made them. When more come than fit, the
 * first quarter stays and the rest is a ring of the latest: how a run began, and how it ended.
 */
#ifndef SIM_TRACE_TRACE_H
#define SIM_TRACE_TRACE_H

#include "device/engine.h"

#define TRACE_FORMAT_VERSION 1
#define TRACE_DATA_SIZE 208
#define NO_QP 0xffff

enum trace_kind { TRACE_PACKET, TRACE_COMMAND, TRACE_FAULT, TRACE_MISUSE, TRACE_GAP };

enum { /* in trace_header.flags */
       TRACE_DATAGRAM = 0x01,
       TRACE_HAS_IMM = 0x02,
       TRACE_WILL_RETRY = 0x04,
       TRACE_LOST = 0x08,
};

/* Starts every frame of a trace file, little-endian; docs/tracing.md has the table. Payload or text follows. */
struct trace_header {
	uint8_t version, kind, op, status;
	uint8_t flags, nic, to_nic, reserved;
	uint16_t node, qpn, to_node, to_qpn;
	uint32_t pid, request, length, immediate;
};
static_assert(sizeof(struct trace_header) == 32, "trace file format");

struct trace_record {
	_Atomic uint32_t stamp; /* its position plus one, once written */
	uint32_t data_size;
	uint64_t time_ns;
	struct trace_header header;
	uint8_t data[TRACE_DATA_SIZE];
};

/* How many records a file of that size is sure to hold. */
uint64_t trace_capacity(uint64_t file_bytes);
/* How many of the first records are kept, whatever follows. */
uint64_t trace_kept_first(const struct fabric *fabric);
struct trace_record *trace_record_at(struct fabric *fabric, uint64_t position);

/* Called as a process joins, so that its packets do not wait for fresh pages. */
void trace_fault_in(struct fabric *fabric);

/* The count is in the cache of whoever sent last, and the record in none. Both can come while the request is checked.
 */
static inline void trace_expect_packet(struct fabric *fabric)
{
	if (unlikely(fabric->trace_capacity)) {
		const char *record;

		prefetch_to_write(&fabric->trace_count);
		record = (const char *)trace_record_at(fabric, load_relaxed(&fabric->trace_count));
		prefetch_to_write(record);
		prefetch_to_write(record + CACHE_LINE);
	}
}

void trace_packet(struct engine *engine, const struct request *request, enum status status, uint8_t flags,
		  const uint8_t *payload);
__attribute__((format(printf, 5, 6))) void trace_note(struct engine *engine, enum trace_kind kind,
						      const struct card *card, uint32_t qpn, const char *format, ...);

/* A request's outcome. payload is the send as it arrived, or NULL. */
static inline void trace_request(struct engine *engine, const struct request *request, enum status status,
				 const uint8_t *payload)
{
	if (unlikely(engine->fabric->trace_capacity))
		trace_packet(engine, request, status, 0, payload);
}

static inline void trace_refusal(struct engine *engine, const struct request *request)
{
	trace_packet(engine, request, STATUS_RNR, TRACE_WILL_RETRY, NULL);
}

static inline void trace_loss(struct engine *engine, const struct request *request)
{
	trace_packet(engine, request, STATUS_OK, TRACE_LOST, NULL);
}

#endif
