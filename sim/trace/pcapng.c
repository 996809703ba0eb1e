/* Writing the recorded trace as pcapng: one interface of link type USER0, a frame for each record, and a drop count. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "trace/trace.h"

enum { BLOCK_INTERFACE = 1, BLOCK_STATISTICS = 5, BLOCK_PACKET = 6, BLOCK_SECTION = 0x0a0d0d0a };
enum { OPTION_END, OPTION_COMMENT, OPTION_APPLICATION = 4, OPTION_DROPPED = 5, OPTION_TIME_RESOLUTION = 9 };

#define BYTE_ORDER_MAGIC 0x1a2b3c4d
/* The largest frame is a note: framing, header, and its text both as data and as a comment. */
#define MAX_BLOCK (48 + sizeof(struct trace_header) + TRACE_DATA_SIZE + TRACE_DATA_SIZE)
#define FILE_OVERHEAD (2 * MAX_BLOCK)
#define MIN_RECORDS 4

struct block {
	uint32_t size;
	uint8_t body[MAX_BLOCK];
};

uint64_t sim_pcapng_capacity(uint64_t file_bytes)
{
	if (!file_bytes)
		return 0;
	return file_bytes < FILE_OVERHEAD + MIN_RECORDS * MAX_BLOCK ? MIN_RECORDS :
								      (file_bytes - FILE_OVERHEAD) / MAX_BLOCK;
}

/* Blocks start out zeroed, which is their padding. */
static void put(struct block *block, const void *bytes, size_t size)
{
	memcpy(block->body + block->size, bytes, size);
	block->size = align_up(block->size + size, 4);
}

static void put_word(struct block *block, uint32_t word)
{
	put(block, &word, sizeof(word));
}

static void put_last_option(struct block *block, uint16_t code, const void *value, uint16_t size)
{
	put_word(block, code | (uint32_t)size << 16);
	put(block, value, size);
	put_word(block, OPTION_END);
}

static void put_interface_and_time(struct block *block, const struct fabric *fabric, uint64_t time_ns)
{
	put_word(block, 0);
	put_word(block, (fabric->start_realtime_ns + time_ns) >> 32);
	put_word(block, fabric->start_realtime_ns + time_ns);
}

static void write_block(FILE *file, uint32_t type, const struct block *block)
{
	const uint32_t head[2] = { type, block->size + 3 * sizeof(uint32_t) };

	fwrite(head, sizeof(head), 1, file);
	fwrite(block->body, block->size, 1, file);
	fwrite(&head[1], sizeof(head[1]), 1, file);
}

static void write_preamble(FILE *file)
{
	static const char application[] = "srdlab";
	const uint8_t nanoseconds = 9;
	struct block section = { 0 }, interface = { 0 };

	put_word(&section, BYTE_ORDER_MAGIC);
	put_word(&section, 1);		/* version 1.0 */
	put_word(&section, UINT32_MAX); /* of unknown length */
	put_word(&section, UINT32_MAX);
	put_last_option(&section, OPTION_APPLICATION, application, strlen(application));
	write_block(file, BLOCK_SECTION, &section);

	put_word(&interface, TRACE_LINKTYPE);
	put_word(&interface, sizeof(struct trace_header) + TRACE_DATA_SIZE);
	put_last_option(&interface, OPTION_TIME_RESOLUTION, &nanoseconds, sizeof(nanoseconds));
	write_block(file, BLOCK_INTERFACE, &interface);
}

static void write_frame(FILE *file, const struct fabric *fabric, const struct trace_record *record)
{
	const struct trace_header *header = &record->header;
	const bool send = header->kind == TRACE_PACKET && header->op == SRDLAB_OP_SEND;
	struct block block = { 0 };

	put_interface_and_time(&block, fabric, record->time_ns);
	put_word(&block, sizeof(*header) + record->data_size);
	put_word(&block, sizeof(*header) + (send ? MIN(header->length, INT32_MAX / 2) : record->data_size));
	put(&block, header, sizeof(*header));
	put(&block, record->data, record->data_size);
	if (header->kind != TRACE_PACKET)
		put_last_option(&block, OPTION_COMMENT, record->data, record->data_size);
	write_block(file, BLOCK_PACKET, &block);
}

static void write_gap(FILE *file, const struct fabric *fabric, uint64_t time_ns, uint64_t dropped)
{
	struct trace_record gap = {
		.time_ns = time_ns,
		.header = { .version = TRACE_FORMAT_VERSION, .kind = TRACE_GAP, .qp = TRACE_NO_QP },
	};

	gap.data_size = snprintf((char *)gap.data, sizeof(gap.data),
				 "%lu records dropped here to bound the trace's size", dropped);
	write_frame(file, fabric, &gap);
}

static void write_statistics(FILE *file, const struct fabric *fabric, uint64_t time_ns, uint64_t dropped)
{
	struct block block = { 0 };

	put_interface_and_time(&block, fabric, time_ns);
	put_last_option(&block, OPTION_DROPPED, &dropped, sizeof(dropped));
	write_block(file, BLOCK_STATISTICS, &block);
}

/* False if the record's writer died before finishing it, or is overwriting it now. */
static bool copy_record(struct fabric *fabric, const struct trace *trace, uint64_t position, struct trace_record *copy)
{
	const struct trace_record *record = sim_trace_record_at(fabric, trace, position);

	if (load_acquire(&record->stamp) != (uint32_t)(position + 1))
		return false;
	memcpy(copy, record, sizeof(*copy));
	atomic_thread_fence(memory_order_acquire);
	return load_relaxed(&record->stamp) == (uint32_t)(position + 1) && copy->data_size <= TRACE_DATA_SIZE;
}

int sim_pcapng_write(struct fabric *fabric, const struct trace *trace, const char *path, uint64_t *dropped)
{
	const uint64_t total = load_acquire(&trace->count);
	struct trace_record record;
	uint64_t time_ns = 0;
	FILE *file;
	int error;

	if (!trace->capacity)
		return -ENODATA;
	file = fopen(path, "wbe");
	if (!file)
		return -errno;
	*dropped = total - MIN(total, trace->capacity);

	write_preamble(file);
	for (uint64_t position = 0; position < total; position++) {
		if (*dropped && position == sim_trace_kept_first(trace)) {
			write_gap(file, fabric, time_ns, *dropped);
			position += *dropped;
		}
		if (copy_record(fabric, trace, position, &record)) {
			/* A writer can be descheduled between taking its position and reading the clock. */
			record.time_ns = time_ns = MAX(time_ns, record.time_ns);
			write_frame(file, fabric, &record);
		}
	}
	write_statistics(file, fabric, time_ns, *dropped);

	error = fflush(file) || ferror(file) ? -errno : 0;
	return fclose(file) && !error ? -errno : error;
}
