/* Reading a request's send buffers, which the card may do at any time until it completes. */
#include "device/engine.h"
#include "device/memory.h"
#include "device/misuse.h"

bool payload_read(struct engine *engine, const struct request *request, uint32_t offset, void *into, uint32_t length)
{
	if (length && request_is_inline(request)) {
		memcpy(into, as_pointer(request->local[0].address + offset), length);
		return true;
	}
	for (const struct span *part = request->local; length; part++) {
		const uint32_t skipped = MIN(offset, part->length), size = MIN(length, part->length - skipped);

		if (size && !memory_copy(into, as_pointer(part->address + skipped), size, engine->careful)) {
			misuse_by(engine, request, MISUSE_BUFFER_UNMAPPED,
				  "its send buffer at %#lx is no longer mapped", (uint64_t)part->address);
			return false;
		}
		into = (char *)into + size;
		offset -= skipped;
		length -= size;
	}
	return true;
}

void payload_corrupt(const struct request *request, uint32_t offset, uint8_t *bytes, uint32_t length)
{
	const uint64_t start = request->faults.corrupt_offset, end = start + request->faults.corrupt_bytes;

	for (uint64_t at = MAX(start, offset); at < MIN(end, (uint64_t)offset + length); at++)
		bytes[at - offset] ^= 0xff;
}

static bool take_fingerprint(struct engine *engine, const struct request *request, uint64_t *fingerprint)
{
	uint64_t words[1024];

	*fingerprint = 0;
	for (uint32_t offset = 0, size; offset < request->length; offset += size) {
		size = MIN(sizeof(words), request->length - offset);
		words[(size - 1) / sizeof(words[0])] = 0;
		if (!payload_read(engine, request, offset, words, size))
			return false;
		for (size_t i = 0; i * sizeof(words[0]) < size; i++)
			*fingerprint = mix(*fingerprint, words[i]);
	}
	return true;
}

void payload_watch(struct engine *engine, struct request *request)
{
	const bool was_careful = engine->careful;
	uint64_t fingerprint;
	bool readable;

	if (request->op == SRDLAB_OP_READ || request_is_inline(request) || request->status != STATUS_OK)
		return;
	engine->careful = true;
	readable = take_fingerprint(engine, request, &fingerprint);
	engine->careful = was_careful;

	if (readable && request->faults.fingerprinted && fingerprint != request->faults.fingerprint)
		misuse_by(engine, request, MISUSE_BUFFER_CHANGED,
			  "its send buffer (%u bytes at %#lx) changed before it completed", request->length,
			  (uint64_t)request->local[0].address);
	request->faults.fingerprint = fingerprint;
	request->faults.fingerprinted = readable;
}
