/* Buffers and their payloads. No buffer is ever freed, so a stray write is still there at the end of the run. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver.h"

/* Addresses go into packets, so they must not depend on where the kernel would put things. */
#define ARENA_ADDRESS 0x2000000000
#define ARENA_SIZE (8ULL << 30)
#define GUARD_SIZE 64
#define GUARD 0xfe /* also the poison; no payload starts with this byte */

static uint8_t *allocate(size_t size)
{
	static uint8_t *next;

	if (!next)
		next = mmap((void *)ARENA_ADDRESS, ARENA_SIZE, PROT_READ | PROT_WRITE,
			    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	if (next == MAP_FAILED) {
		perror("cannot map memory for buffers");
		exit(1);
	}
	next += (size + 7) / 8 * 8;
	return next - (size + 7) / 8 * 8;
}

/* Returns scratch area 0 or 1. The contents last until the next call for the same area. */
static uint8_t *scratch(int which, size_t size)
{
	static uint8_t *areas[2];
	static size_t sizes[2];

	if (sizes[which] < size + 8) {
		sizes[which] = 2 * size + 8;
		areas[which] = allocate(sizes[which]);
	}
	return areas[which];
}

/* A step's payload. The first byte names the step, no byte is zero, and each word depends on its offset. */
static const uint8_t *payload(uint16_t step, size_t size)
{
	uint8_t *bytes = scratch(0, size);

	for (uint64_t offset = 0; offset < size; offset += 8) {
		const uint64_t word =
			(offset + ((uint64_t)step << 32) + step + 1) * 0x9e3779b97f4a7c15 | 0x0101010101010101;

		memcpy(bytes + offset, &word, 8);
	}
	bytes[0] = step + 1;
	return bytes;
}

struct hunt_buffer hunt_buffer_at(uint64_t address, size_t size, size_t iov_count, size_t unit)
{
	struct hunt_buffer buffer = { .start = (uint8_t *)address, .size = size, .total_size = GUARD_SIZE };
	size_t iov_len;

	buffer.iov_count = size / unit < iov_count ? 1 : iov_count;
	iov_len = size / unit / buffer.iov_count * unit;
	for (size_t i = 0; i < buffer.iov_count; i++) {
		buffer.iov[i] = (struct iovec){ (void *)(address + buffer.total_size),
						i + 1 < buffer.iov_count ? iov_len : size - i * iov_len };
		buffer.total_size += buffer.iov[i].iov_len + GUARD_SIZE;
	}
	return buffer;
}

static uint8_t *guard(const struct hunt_buffer *buffer, size_t index)
{
	return (index < buffer->iov_count ? (uint8_t *)buffer->iov[index].iov_base :
					    buffer->start + buffer->total_size) -
	       GUARD_SIZE;
}

struct hunt_buffer hunt_buffer_alloc(size_t size, size_t iov_count, size_t unit)
{
	const struct hunt_buffer buffer =
		hunt_buffer_at((uintptr_t)allocate(size + (iov_count + 1) * GUARD_SIZE), size, iov_count, unit);

	for (size_t i = 0; i <= buffer.iov_count; i++)
		memset(guard(&buffer, i), GUARD, GUARD_SIZE);
	return buffer;
}

void hunt_buffer_fill(const struct hunt_buffer *buffer, uint16_t step)
{
	const uint8_t *bytes = payload(step, buffer->size);

	for (size_t i = 0; i < buffer->iov_count; bytes += buffer->iov[i++].iov_len)
		memcpy(buffer->iov[i].iov_base, bytes, buffer->iov[i].iov_len);
}

bool hunt_buffer_register(struct hunt_buffer *buffer, uint64_t access)
{
	if (CALL(fi_mr_reg, hunt_res.domain, buffer->start, buffer->total_size, access, 0, 0, 0, &buffer->mr, NULL))
		buffer->mr = NULL;
	return buffer->mr;
}

void hunt_buffer_deregister(struct hunt_buffer *buffer)
{
	if (buffer->mr)
		MUST(fi_close, &buffer->mr->fid);
	buffer->mr = NULL;
}

static bool all_are(const uint8_t *bytes, size_t size, uint8_t value)
{
	return !size || (bytes[0] == value && !memcmp(bytes, bytes + 1, size - 1));
}

struct hunt_data_check hunt_buffer_check_data(const struct hunt_buffer *buffer, uint16_t node, size_t length)
{
	struct hunt_data_check check = { .content = HUNT_CONTENT_UNCHECKED, .step = HUNT_NONE };
	uint8_t *actual = scratch(1, buffer->size);
	const uint8_t *expected;

	length = MIN(length, buffer->size);
	for (size_t i = 0, done = 0; done < length; done += buffer->iov[i++].iov_len) {
		const struct iovec *iov = &buffer->iov[i];
		const size_t size = MIN(iov->iov_len, length - done);

		if (node == hunt_self)
			memcpy(actual + done, iov->iov_base, size);
		else if (!srdlab_sched_read_memory(node, (uintptr_t)iov->iov_base, actual + done, size))
			return check;
	}
	if (!length)
		return check;
	if (all_are(actual, length, 0))
		return (struct hunt_data_check){ .content = HUNT_CONTENT_ZEROS, .step = HUNT_NONE };
	if (!actual[0] || actual[0] > HUNT_MAX_PLANNED)
		return (struct hunt_data_check){ .content = HUNT_CONTENT_CORRUPT, .step = HUNT_NONE };
	check.step = actual[0] - 1;
	expected = payload(check.step, length);
	check.content = memcmp(actual, expected, length) ? HUNT_CONTENT_CORRUPT : HUNT_CONTENT_INTACT;
	while (check.content == HUNT_CONTENT_CORRUPT && actual[check.offset] == expected[check.offset])
		check.offset++;
	return check;
}

void hunt_buffer_poison(struct hunt_buffer *buffer)
{
	for (size_t i = 0; i < buffer->iov_count; i++)
		memset(buffer->iov[i].iov_base, GUARD, buffer->iov[i].iov_len);
	buffer->poisoned = true;
}

void hunt_buffer_check_guards(const struct hunt_buffer *buffer, uint16_t step)
{
	if (!buffer->start)
		return;
	for (size_t i = 0; i <= buffer->iov_count; i++)
		if (!all_are(guard(buffer, i), GUARD_SIZE, GUARD))
			return hunt_record((struct hunt_event){ .kind = HUNT_EVENT_OVERRUN, .step = step });
	if (buffer->poisoned && !all_are(buffer->start, buffer->total_size, GUARD))
		hunt_record((struct hunt_event){ .kind = HUNT_EVENT_LATE_WRITE, .step = step });
}
