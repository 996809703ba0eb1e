#include "rdm/wire.h"

#define PROTOCOL_VERSION 4
#define BASE_SIZE 4
#define RAW_ADDRESS_SIZE 36 /* with padding, so that it and its length field fill 40 bytes */
#define WORD 8

/* A case of a switch on the packet type, which applies F() to each of the type's fields in turn. */
#define AS_CASE(name, id, handler, ...) \
	case id: \
		__VA_ARGS__; \
		break;

static inline bool has_field(uint8_t type, size_t field_offset)
{
	bool found = false;

#define F(name, width) found |= offsetof(struct srd_header, name) == field_offset
	switch (type) {
		SRD_PACKETS(AS_CASE) // NOLINT(bugprone-branch-clone): several types share their fields
	default:
		break;
	}
#undef F
	return found;
}

bool srd_pkt_is_sequenced(uint8_t type)
{
	return srd_pkt_is_req(type) && has_field(type, offsetof(struct srd_header, msg_id));
}

bool srd_pkt_is_tagged(uint8_t type)
{
	return has_field(type, offsetof(struct srd_header, tag));
}

/* If pkt is NULL, the writer only counts bytes. */
struct writer {
	char *pkt;
	size_t size;
};

static inline void put(struct writer *writer, const void *bytes, size_t size)
{
	if (writer->pkt && size)
		memcpy(writer->pkt + writer->size, bytes, size);
	writer->size += size;
}

static inline void put_number(struct writer *writer, uint64_t value, size_t width)
{
	if (width == WORD)
		put(writer, &value, WORD);
	else
		put(writer, &(uint32_t){ value }, sizeof(uint32_t));
}

static inline void put_request_parts(struct writer *writer, const struct srd_header *header)
{
	put(writer, header->targets, header->target_count * sizeof(struct fi_rma_iov));
	if (header->flags & SRD_HAS_RAW_ADDRESS) {
		put_number(writer, RAW_ADDRESS_SIZE, sizeof(uint32_t));
		put(writer, header->raw_address, sizeof(struct srd_address));
		put_number(writer, 0, sizeof(uint32_t));
	}
	if (header->flags & SRD_HAS_CQ_DATA)
		put_number(writer, header->cq_data, WORD);
	if (header->flags & SRD_HAS_CONNID)
		put_number(writer, header->connid, sizeof(uint32_t));
	put(writer, header->sources, header->source_count * sizeof(struct fi_rma_iov));
}

static inline size_t put_header(const struct srd_header *header, char *pkt)
{
	struct writer writer = { pkt, 0 };

	put_number(&writer, header->type | PROTOCOL_VERSION << 8 | (uint32_t)header->flags << 16, BASE_SIZE);
#define F(name, width) put_number(&writer, header->name, width)
	switch (header->type) {
		SRD_PACKETS(AS_CASE) // NOLINT(bugprone-branch-clone)
	default:
		break;
	}
#undef F

	if (srd_pkt_is_req(header->type)) {
		put_request_parts(&writer, header);
	} else if (header->type == HANDSHAKE) {
		put_number(&writer, header->features, WORD);
		put_number(&writer, header->connid, WORD);
		put_number(&writer, header->device_version, WORD);
		if (header->flags & SRD_HAS_USER_RECV_QP)
			put_number(&writer, header->user_recv_qp, WORD);
		if (header->flags & SRD_HAS_P2P)
			put_number(&writer, !header->lacks_p2p, WORD);
	} else if (header->type == CTSDATA && header->flags & SRD_HAS_CONNID) {
		put_number(&writer, header->connid, WORD);
	}
	return writer.size;
}

HOT NOINLINE size_t srd_header_size(const struct srd_header *header)
{
	return put_header(header, NULL);
}

HOT __attribute__((nonnull)) size_t srd_header_write(const struct srd_header *header, void *restrict pkt)
{
	return put_header(header, pkt);
}

/* After an overrun, every further field reads as 0 or NULL. */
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

static inline bool take_request_parts(struct reader *reader, struct srd_header *header)
{
	header->targets = take(reader, header->target_count * sizeof(struct fi_rma_iov));
	if (header->flags & SRD_HAS_RAW_ADDRESS) {
		const uint64_t size = take_number(reader, sizeof(uint32_t));

		if (size < sizeof(struct srd_address))
			return false;
		header->raw_address = take(reader, size);
	}
	if (header->flags & SRD_HAS_CQ_DATA)
		header->cq_data = take_number(reader, WORD);
	if (header->flags & SRD_HAS_CONNID)
		header->connid = take_number(reader, sizeof(uint32_t));
	header->sources = take(reader, header->source_count * sizeof(struct fi_rma_iov));
	return header->target_count <= SRD_IOV_LIMIT && header->source_count <= SRD_IOV_LIMIT;
}

/* Later releases add feature words and options; we take the ones that we know. */
static bool take_handshake(struct reader *reader, struct srd_header *header)
{
	if (header->feature_words_plus_3 < 3)
		return false;
	if (header->feature_words_plus_3 > 3) {
		header->features = take_number(reader, WORD);
		take(reader, (header->feature_words_plus_3 - 4) * WORD);
	}
	if (header->flags & SRD_HAS_CONNID)
		header->connid = (uint32_t)take_number(reader, WORD);
	if (header->flags & SRD_HAS_HOST_ID)
		take(reader, WORD);
	if (header->flags & SRD_HAS_DEVICE_VERSION)
		header->device_version = (uint32_t)take_number(reader, WORD);
	if (header->flags & SRD_HAS_USER_RECV_QP)
		header->user_recv_qp = take_number(reader, WORD);
	if (header->flags & SRD_HAS_P2P)
		header->lacks_p2p = !(uint8_t)take_number(reader, WORD);
	return true;
}

static inline bool take_header(struct srd_header *header, const void *pkt, size_t size, bool only_plain_eager)
{
	struct reader reader = { pkt, size, false };
	const uint8_t *base = take(&reader, BASE_SIZE);
	bool is_valid = true;

	if (!base || base[1] != PROTOCOL_VERSION)
		return false;
	*header = (struct srd_header){ .type = base[0], .flags = base[2] | base[3] << 8, .pkt = pkt, .pkt_size = size };
	if (only_plain_eager &&
	    (header->type < EAGER_MSGRTM || header->type > EAGER_TAGRTM || header->flags & SRD_HAS_RAW_ADDRESS))
		return false;
#define F(name, width) header->name = take_number(&reader, width)
	switch (header->type) {
		SRD_PACKETS(AS_CASE) // NOLINT(bugprone-branch-clone)
	default:
		return false;
	}
#undef F

	if (srd_pkt_is_req(header->type))
		is_valid = take_request_parts(&reader, header);
	else if (header->type == HANDSHAKE)
		is_valid = take_handshake(&reader, header);
	else if (header->type == CTSDATA && header->flags & SRD_HAS_CONNID)
		header->connid = (uint32_t)take_number(&reader, WORD);
	header->payload = reader.at;
	header->payload_size = reader.left;
	return is_valid && !reader.overran && header->size != UINT64_MAX;
}

HOT NOINLINE bool srd_header_read(struct srd_header *header, const void *pkt, size_t size)
{
	return take_header(header, pkt, size, false);
}

bool srd_header_read_plain_eager(struct srd_header *header, const void *pkt, size_t size)
{
	return take_header(header, pkt, size, true);
}
