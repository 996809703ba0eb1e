/* Buffers and their payloads. No buffer is ever freed, so a stray write is still there at the end of the run. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "accel/accel.h"
#include "driver.h"

/* Addresses go into packets, so they must not depend on where the kernel would put things. */
#define ARENA_ADDRESS 0x2000000000
#define ARENA_SIZE (8ULL << 30)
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

/* Through CUDA, so that the thread has the context that an application would have. */
static uint8_t *allocate_accel(size_t size)
{
	void *library = dlopen("libcudart.so", RTLD_LAZY), *address = NULL;
	int (*cuda_malloc)(void **, size_t) = library ? dlsym(library, "cudaMalloc") : NULL;

	if (!cuda_malloc || cuda_malloc(&address, size) || !srdlab_accel_backing((uintptr_t)address)) {
		fputs("cannot allocate the model accelerator's memory\n", stderr);
		exit(1);
	}
	return address;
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

/*
 * A step's payload. The first byte names the step, no byte is zero, and each word depends on its offset.
 * hunt/delivery.py makes the same bytes.
 */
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

struct hunt_buffer hunt_buffer_at(uint64_t address, uint64_t backing, size_t size, size_t iov_count, size_t unit)
{
	struct hunt_buffer buffer = {
		.start = (uint8_t *)address, .backing = (uint8_t *)backing, .size = size, .total_size = HUNT_GUARD_SIZE
	};
	size_t iov_len;

	buffer.iov_count = size / unit < iov_count ? 1 : iov_count;
	iov_len = size / unit / buffer.iov_count * unit;
	for (size_t i = 0; i < buffer.iov_count; i++) {
		buffer.iov[i] = (struct iovec){ (void *)(address + buffer.total_size),
						i + 1 < buffer.iov_count ? iov_len : size - i * iov_len };
		buffer.total_size += buffer.iov[i].iov_len + HUNT_GUARD_SIZE;
	}
	return buffer;
}

static uint8_t *backing_of(const struct hunt_buffer *buffer, size_t iov)
{
	return buffer->backing + ((uint8_t *)buffer->iov[iov].iov_base - buffer->start);
}

static uint8_t *guard(const struct hunt_buffer *buffer, size_t index)
{
	return (index < buffer->iov_count ? backing_of(buffer, index) : buffer->backing + buffer->total_size) -
	       HUNT_GUARD_SIZE;
}

struct hunt_buffer hunt_buffer_alloc(size_t size, size_t iov_count, size_t unit, bool accel)
{
	const size_t total_size = size + (iov_count + 1) * HUNT_GUARD_SIZE;
	const uint64_t address = (uintptr_t)(accel ? allocate_accel(total_size) : allocate(total_size));
	const struct hunt_buffer buffer =
		hunt_buffer_at(address, accel ? srdlab_accel_backing(address) : address, size, iov_count, unit);

	for (size_t i = 0; i <= buffer.iov_count; i++)
		memset(guard(&buffer, i), GUARD, HUNT_GUARD_SIZE);
	return buffer;
}

static void scatter(const struct hunt_buffer *buffer, const uint8_t *bytes)
{
	for (size_t i = 0; i < buffer->iov_count; bytes += buffer->iov[i++].iov_len)
		memcpy(backing_of(buffer, i), bytes, buffer->iov[i].iov_len);
}

/* The words of a shared target that has this value. */
static const uint8_t *words_of(uint64_t value, size_t size)
{
	uint8_t *bytes = scratch(0, size);

	for (size_t word = 0; word < size / 8; word++)
		memcpy(bytes + 8 * word, &(uint64_t){ (2 * word + 1) * value }, 8);
	return bytes;
}

void hunt_buffer_fill(const struct hunt_buffer *buffer, uint16_t step)
{
	scatter(buffer, payload(step, buffer->size));
}

void hunt_buffer_set_value(const struct hunt_buffer *buffer, uint64_t value)
{
	scatter(buffer, words_of(value, buffer->size));
}

bool hunt_buffer_register(struct hunt_buffer *buffer, uint64_t access)
{
	const struct fi_mr_attr attr = {
		.mr_iov = &(struct iovec){ buffer->start, buffer->total_size },
		.iov_count = 1,
		.access = access,
		.iface = buffer->start == buffer->backing ? FI_HMEM_SYSTEM : FI_HMEM_CUDA,
	};

	if (CALL(fi_mr_regattr, hunt_res.domain, &attr, 0, &buffer->mr))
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

/* The first length bytes of the data, in one piece. NULL if there are none, or their node has died. */
static const uint8_t *gather(const struct hunt_buffer *buffer, uint16_t node, size_t length)
{
	uint8_t *bytes = scratch(1, length);

	for (size_t i = 0, done = 0; done < length; done += buffer->iov[i++].iov_len) {
		const size_t size = MIN(buffer->iov[i].iov_len, length - done);

		if (node == hunt_self)
			memcpy(bytes + done, backing_of(buffer, i), size);
		else if (!srdlab_sched_read_memory(node, (uintptr_t)backing_of(buffer, i), bytes + done, size))
			return NULL;
	}
	return length ? bytes : NULL;
}

static struct hunt_data_check compare(const uint8_t *actual, const uint8_t *expected, size_t length, uint16_t step)
{
	struct hunt_data_check check = { .content = HUNT_CONTENT_INTACT, .step = step };

	if (!memcmp(actual, expected, length))
		return check;
	if (all_are(actual, length, 0))
		return (struct hunt_data_check){ .content = HUNT_CONTENT_ZEROS, .step = HUNT_NONE };
	for (size_t i = 0; i < length && check.content != HUNT_CONTENT_CORRUPT; i++) {
		if (actual[i] != expected[i] && (actual[i] || check.content == HUNT_CONTENT_INTACT)) {
			check.content = actual[i] ? HUNT_CONTENT_CORRUPT : HUNT_CONTENT_PARTIAL;
			check.offset = i;
		}
	}
	return check;
}

struct hunt_data_check hunt_buffer_identify(const struct hunt_buffer *buffer, size_t length)
{
	const size_t size = MIN(length, buffer->size);
	const uint8_t *actual = gather(buffer, hunt_self, size);
	struct hunt_data_check unknown = { .content = HUNT_CONTENT_UNCHECKED, .step = HUNT_NONE };

	if (actual && actual[0] && actual[0] <= HUNT_MAX_PLANNED)
		return compare(actual, payload(actual[0] - 1, size), size, actual[0] - 1);
	if (actual)
		unknown.content = all_are(actual, size, 0) ? HUNT_CONTENT_ZEROS : HUNT_CONTENT_CORRUPT;
	return unknown;
}

struct hunt_data_check hunt_buffer_check_data(const struct hunt_buffer *buffer, uint16_t node, uint16_t step)
{
	const uint8_t *actual = gather(buffer, node, buffer->size);
	struct hunt_data_check check;
	uint64_t value;

	if (!actual)
		return (struct hunt_data_check){ .content = HUNT_CONTENT_UNCHECKED, .step = HUNT_NONE };
	if (!hunt_shared->steps[step].shared)
		return compare(actual, payload(step, buffer->size), buffer->size, step);
	memcpy(&value, actual, sizeof(value));
	check = compare(actual, words_of(value, buffer->size), buffer->size, step);
	check.value = value;
	return check;
}

void hunt_buffer_poison(struct hunt_buffer *buffer)
{
	for (size_t i = 0; i < buffer->iov_count; i++)
		memset(backing_of(buffer, i), GUARD, buffer->iov[i].iov_len);
	buffer->poisoned = true;
}

void hunt_buffer_check_guards(const struct hunt_buffer *buffer, uint16_t step)
{
	if (!buffer->start)
		return;
	for (size_t i = 0; i <= buffer->iov_count; i++)
		if (!all_are(guard(buffer, i), HUNT_GUARD_SIZE, GUARD))
			return hunt_record((struct hunt_event){ .kind = HUNT_EVENT_OVERRUN, .step = step });
	if (buffer->poisoned && !all_are(buffer->backing, buffer->total_size, GUARD))
		hunt_record((struct hunt_event){ .kind = HUNT_EVENT_LATE_WRITE, .step = step });
}
