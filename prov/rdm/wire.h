/*
 * The packets of the EFA RDM protocol, version 4, in host byte order:
 *
 *     type, version, flags | its fields | targets | raw address | CQ data | connid | sources | payload
 *
 * Only a request has the parts between its fields and its payload, and each only if a count or a flag says so.
 */
#ifndef PROV_RDM_WIRE_H
#define PROV_RDM_WIRE_H

#include <rdma/fi_rma.h>

#include "core/address.h"
#include "core/info.h"

/* X(name, id, handler, fields...), where a field is its name in struct header and its width in bytes. */
// clang-format off
#define MESSAGE_PACKETS(X, name, id, handler, ...) \
	X(name##_MSGRTM, id, handler, F(msg_id, 4), ##__VA_ARGS__) \
	X(name##_TAGRTM, (id) + 1, handler, F(msg_id, 4), ##__VA_ARGS__, F(tag, 8))
#define DC_FIELDS F(send_id, 4), F(padding, 4)
#define MEDIUM_FIELDS F(size, 8), F(offset, 8)
#define LONGCTS_FIELDS F(size, 8), F(send_id, 4), F(credits, 4)
#define LONGREAD_FIELDS F(size, 8), F(send_id, 4), F(source_count, 4)
#define RTR_FIELDS F(target_count, 4), F(size, 8), F(recv_id, 4), F(window, 4)
#define RTA_FIELDS F(msg_id, 4), F(target_count, 4), F(datatype, 4), F(op, 4)

#define PACKETS(X) \
	X(CTS, 3, cts_arrived, F(connid, 4), F(send_id, 4), F(recv_id, 4), F(window, 8)) \
	X(CTSDATA, 4, cts_data_arrived, F(recv_id, 4), F(size, 8), F(offset, 8)) \
	X(READRSP, 5, read_response_arrived, F(connid, 4), F(recv_id, 4), F(send_id, 4), F(size, 8)) \
	X(EOR, 7, end_of_read_arrived, F(send_id, 4), F(recv_id, 4), F(connid, 4)) \
	X(ATOMRSP, 8, atomic_response_arrived, F(connid, 4), F(padding, 4), F(recv_id, 4), F(size, 8)) \
	X(HANDSHAKE, 9, handshake_arrived, F(feature_words_plus_3, 4)) \
	X(RECEIPT, 10, receipt_arrived, F(send_id, 4), F(msg_id, 4), F(connid, 4)) \
	X(READ_NACK, 11, read_nack_arrived, F(send_id, 4), F(recv_id, 4), F(connid, 4)) \
	X(PEER_ERROR, 12, peer_error_arrived, F(send_id, 4), F(op, 4), F(cause, 4), F(connid, 4)) \
	MESSAGE_PACKETS(X, EAGER, 64, eager_arrived) \
	MESSAGE_PACKETS(X, MEDIUM, 66, medium_arrived, MEDIUM_FIELDS) \
	MESSAGE_PACKETS(X, LONGCTS, 68, long_cts_arrived, LONGCTS_FIELDS) \
	X(EAGER_RTW, 70, eager_write_arrived, F(target_count, 4)) \
	X(LONGCTS_RTW, 71, long_cts_write_arrived, F(target_count, 4), LONGCTS_FIELDS) \
	X(SHORT_RTR, 72, read_arrived, RTR_FIELDS) \
	X(LONGCTS_RTR, 73, read_arrived, RTR_FIELDS) \
	X(WRITE_RTA, 74, atomic_arrived, RTA_FIELDS, F(padding, 4)) \
	X(FETCH_RTA, 75, atomic_arrived, RTA_FIELDS, F(recv_id, 4)) \
	X(COMPARE_RTA, 76, atomic_arrived, RTA_FIELDS, F(recv_id, 4)) \
	MESSAGE_PACKETS(X, LONGREAD, 128, long_read_arrived, LONGREAD_FIELDS) \
	X(LONGREAD_RTW, 130, long_read_write_arrived, F(target_count, 4), LONGREAD_FIELDS) \
	MESSAGE_PACKETS(X, DC_EAGER, 133, eager_arrived, DC_FIELDS) \
	MESSAGE_PACKETS(X, DC_MEDIUM, 135, medium_arrived, DC_FIELDS, MEDIUM_FIELDS) \
	MESSAGE_PACKETS(X, DC_LONGCTS, 137, long_cts_arrived, LONGCTS_FIELDS) \
	X(DC_EAGER_RTW, 139, eager_write_arrived, F(target_count, 4), DC_FIELDS) \
	X(DC_LONGCTS_RTW, 140, long_cts_write_arrived, F(target_count, 4), LONGCTS_FIELDS) \
	X(DC_WRITE_RTA, 141, atomic_arrived, RTA_FIELDS, F(send_id, 4)) \
	MESSAGE_PACKETS(X, RUNTREAD, 145, long_read_arrived, LONGREAD_FIELDS, F(offset, 8), F(runt_size, 8))
// clang-format on

#define AS_TYPE(name, id, ...) name = (id),
enum packet_type { PACKETS(AS_TYPE) PACKET_TYPE_LIMIT };
#undef AS_TYPE

enum packet_flag {
	HAS_RAW_ADDRESS = 0x1,
	HAS_CQ_DATA = 0x2,
	IS_MESSAGE = 0x4,
	IS_TAGGED = 0x8,
	IS_ATOMIC = 0x20,
	CTS_OF_A_READ = 0x80,
	ANSWERS_NACK = 0x2000,
	HAS_CONNID = 0x8000,
	/* Of a handshake */
	HAS_HOST_ID = 0x1,
	HAS_DEVICE_VERSION = 0x2,
	HAS_USER_QUEUE = 0x4,
};

enum feature {
	READS = 1 << 0,
	DELIVERY_COMPLETE = 1 << 1,
	WANTS_CONSTANT_HEADER = 1 << 2,
	WANTS_CONNID = 1 << 3,
	RUNTS = 1 << 4,
	WRITES = 1 << 5,
	NACKS = 1 << 6,
	WANTS_BARE_PAYLOADS = 1 << 7,
	WRITES_WITHOUT_RECEIVE = 1 << 8,
	HEARS_OF_ERRORS = 1 << 9,
};

/* A feature of our own: the peer is srd, and knows BY_SENDERS_ID. Others ignore bits that they do not know. */
#define IS_SRD (1ULL << 63)

/* In the op field of a PEER_ERROR: what its send_id field holds. */
enum error_reference { BY_TRANSFER_ID, BY_MSG_ID, BY_MSG_ID_NEVER_SEEN, BY_SENDERS_ID };

/* The most that can come before a payload: the fields of a runt, all optional parts, and a list of pieces. */
#define MAX_REQUEST_HEADER_SIZE (48 + 40 + 8 + MAX_PIECES * sizeof(struct fi_rma_iov))

/* Any packet, unpacked. */
struct header {
	uint8_t type;
	uint16_t flags;
	uint64_t msg_id, tag, size, offset, runt_size, window, credits, send_id, recv_id, connid, cq_data;
	uint64_t datatype, op, cause, padding;
	uint64_t feature_words_plus_3, features, device_version, user_queue;
	uint64_t target_count, source_count;
	const void *targets; /* struct fi_rma_iov, perhaps unaligned: where an RMA or atomic request is to act */
	const void *sources; /* the same: where the receiver is to read the data */
	const void *raw_address;
	const char *payload;
	size_t payload_size;
	const void *packet; /* of one that has arrived */
	size_t packet_size;
};

static inline bool is_request(uint8_t type)
{
	return type >= EAGER_MSGRTM;
}

static inline bool is_delivery_complete(uint8_t type)
{
	return type >= DC_EAGER_MSGRTM && type <= DC_WRITE_RTA;
}

static inline struct fi_rma_iov piece_in(const void *pieces, size_t index)
{
	struct fi_rma_iov piece;

	memcpy(&piece, (const char *)pieces + index * sizeof(piece), sizeof(piece));
	return piece;
}

/* Messages and atomics are handled in the order of their msg_id. */
bool is_sequenced(uint8_t type);
bool is_tagged(uint8_t type);

/* These two leave out the payload. */
size_t header_size(const struct header *header);
size_t header_write(const struct header *header, void *packet);
/* False if it is malformed. Otherwise all parts lie within the packet, and counts are at most MAX_PIECES. */
bool header_read(struct header *header, const void *packet, size_t size);

#endif
