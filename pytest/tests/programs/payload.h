/* Benchmarks send whatever is in their buffers, and never look at what arrives. A preloaded library does, with this. */
#ifndef PAYLOAD_H
#define PAYLOAD_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

static unsigned long checked_bytes, wrong_messages;

/* No two messages, senders or nearby places agree for long. */
static inline uint8_t payload_byte(uint64_t message, uint64_t sender, size_t offset)
{
	return (offset + 1) * (2 * (message << 8 | sender) + 1) * 0x9e3779b97f4a7c15 >> 56;
}

static inline void payload_fill(const void *buffer, size_t size, uint64_t message, uint64_t sender)
{
	for (size_t i = 0; i < size; i++)
		((uint8_t *)buffer)[i] = payload_byte(message, sender, i);
}

static inline void payload_count(size_t size, size_t wrong)
{
	checked_bytes += size;
	wrong_messages += wrong > 0;
}

static inline void payload_check(const void *buffer, size_t size, uint64_t message, uint64_t sender)
{
	size_t wrong = 0;

	for (size_t i = 0; i < size; i++)
		wrong += ((const uint8_t *)buffer)[i] != payload_byte(message, sender, i);
	payload_count(size, wrong);
}

static inline void payload_report(void)
{
	dprintf(1, "\nnode %s checked %lu bytes: %lu wrong\n", getenv("SRDLAB_NODE"), checked_bytes, wrong_messages);
}

#endif
