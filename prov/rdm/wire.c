#include "rdm/wire.h"

#define PROTOCOL_VERSION 4
#define BASE_SIZE 4
#define RAW_ADDRESS_SIZE 36 /* the address, and filler up to a multiple of 8 with its own length */
#define WORD 8

/* A case of a switch on the type, which does F() with each of its fields in turn. */
#define AS_CASE(name, id, handler, ...) \
	case id: \
		__VA_ARGS__; \
		break;

static inline bool has_field(uint8_t type, size_t place)
{
	bool found = false;

#define F(name, width) found |= offsetof(struct header, name) == place
	switch (type) {
		PACKETS(AS_CASE) // NOLINT(bugprone-branch-clone): several types share their fields
	default:
		break;
	}
#undef F
	return found;
}

bool is_sequenced(uint8_t type)
{
	return is_request(type) && has_field(type, offsetof(struct header, msg_id));
}

bool is_tagged(uint8_t type)
{
	return has_field(type, offsetof(struct header, tag));
}

/* Without a packet, it only measures. */
struct writer {
	char *packet;
	size_t size;
};

static inline void put(struct writer *writer, const void *bytes, size_t size)
{
	if (writer->packet && size)
		memcpy(writer->packet + writer->size, bytes, size);
	writer->size += size;
}

static inline void put_number(struct writer *writer, uint64_t value, size_t width)
{
	if (width == WORD)
		put(writer, &value, WORD);
	else
		put(writer, &(uint32_t){ value }, sizeof(uint32_t));
}

static inline void put_request_parts(struct writer *writer, const struct header *header)
{
	put(writer, header->targets, header->target_count * sizeof(struct fi_rma_iov));
	if (header->flags & HAS_RAW_ADDRESS) {
		put_number(writer, RAW_ADDRESS_SIZE, sizeof(uint32_t));
		put(writer, header->raw_address, sizeof(struct address));
		put_number(writer, 0, sizeof(uint32_t));
	}
	if (header->flags & HAS_CQ_DATA)
		put_number(writer, header->cq_data, WORD);
	if (header->flags & HAS_CONNID)
		put_number(writer, header->connid, sizeof(uint32_t));
	put(writer, header->sources, header->source_count * sizeof(struct fi_rma_iov));
}

static inline size_t put_header(const struct header *header, char *packet)
{
	struct writer writer = { packet, 0 };

	put(&writer, (uint8_t[]){ header->type, PROTOCOL_VERSION, header->flags, header->flags >> 8 }, BASE_SIZE);
#define F(name, width) put_number(&writer, header->name, width)
	switch (header->type) {
		PACKETS(AS_CASE) // NOLINT(bugprone-branch-clone)
	default:
		break;
	}
#undef F

	if (is_request(header->type)) {
		put_request_parts(&writer, header);
	} else if (header->type == HANDSHAKE) {
		put_number(&writer, header->features, WORD);
		put_number(&writer, header->connid, WORD);
		put_number(&writer, header->device_version, WORD);
		if (header->flags & HAS_USER_QUEUE)
			put_number(&writer, header->user_queue, WORD);
	} else if (header->type == CTSDATA && header->flags & HAS_CONNID) {
		put_number(&writer, header->connid, WORD);
	}
	return writer.size;
}

HOT APART size_t header_size(const struct header *header)
{
	return put_header(header, NULL);
}

HOT APART __attribute__((nonnull)) size_t header_write(const struct header *header, void *restrict packet)
{
	return put_header(header, packet);
}

/* Once it has run past the end, everything reads as nothing. */
struct reader {
	const char *at;
	size_t left;
	bool overran;
};

static inline const void *take(struct reader *reader, uint64_t size)
{
	const char *start = reader->at;

	if (unlikely(size > reader->left)) {
		*reader = (struct reader){ start, 0, true };
		return NULL;
	}
	reader->at += size;
	reader->left -= size;
	return start;
}

static inline uint64_t take_number(struct reader *reader, size_t width)
{
	const void *bytes = take(reader, width);
	uint64_t wide;
	uint32_t narrow;

	if (!bytes)
		return 0;
	if (width == WORD)
		return *(uint64_t *)memcpy(&wide, bytes, sizeof(wide));
	return *(uint32_t *)memcpy(&narrow, bytes, sizeof(narrow));
}

static inline bool take_request_parts(struct reader *reader, struct header *header)
{
	header->targets = take(reader, header->target_count * sizeof(struct fi_rma_iov));
	if (header->flags & HAS_RAW_ADDRESS) {
		const uint64_t size = take_number(reader, sizeof(uint32_t));

		if (size < sizeof(struct address))
			return false;
		header->raw_address = take(reader, size);
	}
	if (header->flags & HAS_CQ_DATA)
		header->cq_data = take_number(reader, WORD);
	if (header->flags & HAS_CONNID)
		header->connid = take_number(reader, sizeof(uint32_t));
	header->sources = take(reader, header->source_count * sizeof(struct fi_rma_iov));
	return header->target_count <= MAX_PIECES && header->source_count <= MAX_PIECES;
}

/* Later releases add feature words and options; we take the ones that we know. */
static bool take_handshake(struct reader *reader, struct header *header)
{
	if (header->feature_words_plus_3 < 3)
		return false;
	if (header->feature_words_plus_3 > 3) {
		header->features = take_number(reader, WORD);
		take(reader, (header->feature_words_plus_3 - 4) * WORD);
	}
	if (header->flags & HAS_CONNID)
		header->connid = (uint32_t)take_number(reader, WORD);
	if (header->flags & HAS_HOST_ID)
		take(reader, WORD);
	if (header->flags & HAS_DEVICE_VERSION)
		header->device_version = (uint32_t)take_number(reader, WORD);
	if (header->flags & HAS_USER_QUEUE)
		header->user_queue = take_number(reader, WORD);
	return true;
}

HOT APART bool header_read(struct header *header, const void *packet, size_t size)
{
	struct reader reader = { packet, size, false };
	const uint8_t *base = take(&reader, BASE_SIZE);
	bool sound = true;

	if (!base || base[1] != PROTOCOL_VERSION)
		return false;
	*header = (struct header){
		.type = base[0], .flags = base[2] | base[3] << 8, .packet = packet, .packet_size = size
	};
#define F(name, width) header->name = take_number(&reader, width)
	switch (header->type) {
		PACKETS(AS_CASE) // NOLINT(bugprone-branch-clone)
	default:
		return false;
	}
#undef F

	if (is_request(header->type))
		sound = take_request_parts(&reader, header);
	else if (header->type == HANDSHAKE)
		sound = take_handshake(&reader, header);
	else if (header->type == CTSDATA && header->flags & HAS_CONNID)
		header->connid = (uint32_t)take_number(&reader, WORD);
	header->payload = reader.at;
	header->payload_size = reader.left;
	return sound && !reader.overran && header->size != UINT64_MAX;
}
