/* Buffers, and the payloads in them. None is ever freed, so a stray write stays there to be found. */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver.h"

/* Addresses go into packets, so they must not depend on where the kernel would put things. */
#define ARENA_ADDRESS 0x2000000000
#define ARENA_SIZE (8ULL << 30)
#define GUARD_SIZE 64
#define GUARD 0xfe /* no payload starts with it */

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

/* Two areas to work in, which last until the next call. */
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

/* It has no zero byte, and no two parts of it look alike. */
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

struct buffer buffer_at(uint64_t address, size_t size, size_t count, size_t unit)
{
	struct buffer buffer = { .start = (uint8_t *)address, .size = size, .span = GUARD_SIZE };
	size_t share;

	buffer.count = size / unit < count ? 1 : count;
	share = size / unit / buffer.count * unit;
	for (size_t i = 0; i < buffer.count; i++) {
		buffer.pieces[i] = (struct iovec){ (void *)(address + buffer.span),
						   i + 1 < buffer.count ? share : size - i * share };
		buffer.span += buffer.pieces[i].iov_len + GUARD_SIZE;
	}
	return buffer;
}

static uint8_t *guard(const struct buffer *buffer, size_t index)
{
	return (index < buffer->count ? (uint8_t *)buffer->pieces[index].iov_base : buffer->start + buffer->span) -
	       GUARD_SIZE;
}

struct buffer buffer_new(size_t size, size_t count, size_t unit)
{
	const struct buffer buffer = buffer_at((uintptr_t)allocate(size + (count + 1) * GUARD_SIZE), size, count, unit);

	for (size_t i = 0; i <= buffer.count; i++)
		memset(guard(&buffer, i), GUARD, GUARD_SIZE);
	return buffer;
}

void buffer_fill(const struct buffer *buffer, uint16_t step)
{
	const uint8_t *bytes = payload(step, buffer->size);

	for (size_t i = 0; i < buffer->count; bytes += buffer->pieces[i++].iov_len)
		memcpy(buffer->pieces[i].iov_base, bytes, buffer->pieces[i].iov_len);
}

bool buffer_register(struct buffer *buffer, uint64_t access)
{
	if (CALL(fi_mr_reg, own.domain, buffer->start, buffer->span, access, 0, 0, 0, &buffer->mr, NULL))
		buffer->mr = NULL;
	return buffer->mr;
}

void buffer_deregister(struct buffer *buffer)
{
	if (buffer->mr)
		MUST(fi_close, &buffer->mr->fid);
	buffer->mr = NULL;
}

static bool all_are(const uint8_t *bytes, size_t size, uint8_t value)
{
	return !size || (bytes[0] == value && !memcmp(bytes, bytes + 1, size - 1));
}

struct hunt_sight buffer_look(const struct buffer *buffer, uint16_t node, size_t length)
{
	struct hunt_sight sight = { .content = HUNT_UNSEEN, .step = HUNT_NONE };
	uint8_t *seen = scratch(1, buffer->size);
	const uint8_t *expected;

	length = MIN(length, buffer->size);
	for (size_t i = 0, done = 0; done < length; done += buffer->pieces[i++].iov_len) {
		const struct iovec *piece = &buffer->pieces[i];
		const size_t size = MIN(piece->iov_len, length - done);

		if (node == self)
			memcpy(seen + done, piece->iov_base, size);
		else if (!srdlab_sched_read_memory(node, (uintptr_t)piece->iov_base, seen + done, size))
			return sight;
	}
	if (!length)
		return sight;
	if (all_are(seen, length, 0))
		return (struct hunt_sight){ .content = HUNT_BLANK, .step = HUNT_NONE };
	if (!seen[0] || seen[0] > HUNT_MAX_SCRIPTED)
		return (struct hunt_sight){ .content = HUNT_GARBLED, .step = HUNT_NONE };
	sight.step = seen[0] - 1;
	expected = payload(sight.step, length);
	sight.content = memcmp(seen, expected, length) ? HUNT_GARBLED : HUNT_INTACT;
	while (sight.content == HUNT_GARBLED && seen[sight.offset] == expected[sight.offset])
		sight.offset++;
	return sight;
}

void buffer_reuse(struct buffer *buffer)
{
	for (size_t i = 0; i < buffer->count; i++)
		memset(buffer->pieces[i].iov_base, GUARD, buffer->pieces[i].iov_len);
	buffer->reused = true;
}

void buffer_audit(const struct buffer *buffer, uint16_t step)
{
	if (!buffer->start)
		return;
	for (size_t i = 0; i <= buffer->count; i++)
		if (!all_are(guard(buffer, i), GUARD_SIZE, GUARD))
			return record((struct hunt_event){ .kind = HUNT_OVERRUN, .step = step });
	if (buffer->reused && !all_are(buffer->start, buffer->span, GUARD))
		record((struct hunt_event){ .kind = HUNT_LATE_WRITE, .step = step });
}
