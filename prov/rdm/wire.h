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
#include "mr/mr.h"

/* X(name, id, handler, fields...), where a field is its name in struct srd_header and its width in bytes. */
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

#define SRD_PACKETS(X) \
	X(CTS, 3, srd_cts_arrived, F(connid, 4), F(send_id, 4), F(recv_id, 4), F(window, 8)) \
	X(CTSDATA, 4, srd_cts_data_arrived, F(recv_id, 4), F(size, 8), F(offset, 8)) \
	X(READRSP, 5, srd_read_response_arrived, F(connid, 4), F(recv_id, 4), F(send_id, 4), F(size, 8)) \
	X(EOR, 7, srd_eor_arrived, F(send_id, 4), F(recv_id, 4), F(connid, 4)) \
	X(ATOMRSP, 8, srd_atomic_response_arrived, F(connid, 4), F(padding, 4), F(recv_id, 4), F(size, 8)) \
	X(HANDSHAKE, 9, srd_handshake_arrived, F(feature_words_plus_3, 4)) \
	X(RECEIPT, 10, srd_receipt_arrived, F(send_id, 4), F(msg_id, 4), F(connid, 4)) \
	X(READ_NACK, 11, srd_read_nack_arrived, F(send_id, 4), F(recv_id, 4), F(connid, 4)) \
	X(PEER_ERROR, 12, srd_peer_error_arrived, F(send_id, 4), F(op, 4), F(prov_errno, 4), F(connid, 4)) \
	MESSAGE_PACKETS(X, EAGER, 64, srd_eager_arrived) \
	MESSAGE_PACKETS(X, MEDIUM, 66, srd_medium_arrived, MEDIUM_FIELDS) \
	MESSAGE_PACKETS(X, LONGCTS, 68, srd_long_cts_arrived, LONGCTS_FIELDS) \
	X(EAGER_RTW, 70, srd_eager_write_arrived, F(target_count, 4)) \
	X(LONGCTS_RTW, 71, srd_long_cts_write_arrived, F(target_count, 4), LONGCTS_FIELDS) \
	X(SHORT_RTR, 72, srd_read_arrived, RTR_FIELDS) \
	X(LONGCTS_RTR, 73, srd_read_arrived, RTR_FIELDS) \
	X(WRITE_RTA, 74, srd_atomic_arrived, RTA_FIELDS, F(padding, 4)) \
	X(FETCH_RTA, 75, srd_atomic_arrived, RTA_FIELDS, F(recv_id, 4)) \
	X(COMPARE_RTA, 76, srd_atomic_arrived, RTA_FIELDS, F(recv_id, 4)) \
	MESSAGE_PACKETS(X, LONGREAD, 128, srd_long_read_arrived, LONGREAD_FIELDS) \
	X(LONGREAD_RTW, 130, srd_long_read_write_arrived, F(target_count, 4), LONGREAD_FIELDS) \
	MESSAGE_PACKETS(X, DC_EAGER, 133, srd_eager_arrived, DC_FIELDS) \
	MESSAGE_PACKETS(X, DC_MEDIUM, 135, srd_medium_arrived, DC_FIELDS, MEDIUM_FIELDS) \
	MESSAGE_PACKETS(X, DC_LONGCTS, 137, srd_long_cts_arrived, LONGCTS_FIELDS) \
	X(DC_EAGER_RTW, 139, srd_eager_write_arrived, F(target_count, 4), DC_FIELDS) \
	X(DC_LONGCTS_RTW, 140, srd_long_cts_write_arrived, F(target_count, 4), LONGCTS_FIELDS) \
	X(DC_WRITE_RTA, 141, srd_atomic_arrived, RTA_FIELDS, F(send_id, 4)) \
	MESSAGE_PACKETS(X, RUNTREAD, 145, srd_long_read_arrived, LONGREAD_FIELDS, F(offset, 8), F(runt_size, 8))
// clang-format on

#define AS_TYPE(name, id, ...) name = (id),
enum srd_pkt_type { SRD_PACKETS(AS_TYPE) SRD_PACKET_TYPE_LIMIT };
#undef AS_TYPE

enum srd_pkt_flag {
	SRD_HAS_RAW_ADDRESS = 0x1,
	SRD_HAS_CQ_DATA = 0x2,
	SRD_IS_MESSAGE = 0x4,
	SRD_IS_TAGGED = 0x8,
	SRD_IS_ATOMIC = 0x20,
	SRD_CTS_OF_A_READ = 0x80,
	SRD_ANSWERS_NACK = 0x2000,
	SRD_HAS_CONNID = 0x8000,
	/* Of a handshake */
	SRD_HAS_HOST_ID = 0x1,
	SRD_HAS_DEVICE_VERSION = 0x2,
	SRD_HAS_USER_RECV_QP = 0x4,
	SRD_HAS_P2P = 0x8,
};

enum srd_feature {
	SRD_FEATURE_RDMA_READ = 1 << 0,
	SRD_FEATURE_DELIVERY_COMPLETE = 1 << 1,
	SRD_FEATURE_CONSTANT_HEADER = 1 << 2,
	SRD_FEATURE_CONNID = 1 << 3,
	SRD_FEATURE_RUNT = 1 << 4,
	SRD_FEATURE_RDMA_WRITE = 1 << 5,
	SRD_FEATURE_READ_NACK = 1 << 6,
	SRD_FEATURE_USER_RECV_QP = 1 << 7,
	SRD_FEATURE_UNSOLICITED_WRITE_RECV = 1 << 8,
	SRD_FEATURE_PEER_ERROR = 1 << 9, /* only for an earlier srd; see handshake.c */
};

/* A feature of our own: the peer is srd, and knows our PEER_ERROR. Others ignore bits that they do not know. */
#define SRD_FEATURE_SRD (1ULL << 63)

/* The op field of a PEER_ERROR, which says what kind of id its send_id field holds. */
enum srd_error_ref {
	SRD_BY_OP_ID,
	SRD_BY_MSG_ID,
	SRD_BY_MSG_ID_NEVER_SEEN,
	SRD_BY_SENDERS_ID,
	SRD_ALL_OPS, /* no id: the sender is closed, although its QP lingers for other peers */
};

/* The most that can come before a payload: the fields of a runt, all optional parts, and the RMA iovs. */
#define SRD_MAX_REQUEST_HEADER_SIZE (48 + 40 + 8 + SRD_IOV_LIMIT * sizeof(struct fi_rma_iov))

/* The header of any packet, unpacked. */
struct srd_header {
	uint8_t type;
	bool lacks_p2p; /* in a handshake: the card cannot reach the sender's accelerator memory */
	uint16_t flags;
	uint64_t msg_id, tag, size, offset, runt_size, window, credits, send_id, recv_id, connid, cq_data;
	uint64_t datatype, op, prov_errno, padding;
	uint64_t feature_words_plus_3, features, device_version, user_recv_qp;
	uint64_t target_count, source_count;
	const void *targets; /* struct fi_rma_iov, perhaps unaligned: where an RMA or atomic request is to act */
	const void *sources; /* the same: where the receiver is to read the data */
	const void *raw_address;
	const char *payload;
	size_t payload_size;
	const void *pkt; /* the whole packet, if it is one that has arrived */
	size_t pkt_size;
};

static inline bool srd_pkt_is_req(uint8_t type)
{
	return type >= EAGER_MSGRTM;
}

static inline bool srd_pkt_is_delivery_complete(uint8_t type)
{
	return type >= DC_EAGER_MSGRTM && type <= DC_WRITE_RTA;
}

static inline struct fi_rma_iov srd_rma_iov_at(const void *rma_iov, size_t index)
{
	struct fi_rma_iov entry;

	memcpy(&entry, (const char *)rma_iov + index * sizeof(entry), sizeof(entry));
	return entry;
}

/* Messages and atomics are handled in the order of their msg_id. */
bool srd_pkt_is_sequenced(uint8_t type);
bool srd_pkt_is_tagged(uint8_t type);

/* These two leave out the payload. */
size_t srd_header_size(const struct srd_header *header);
size_t srd_header_write(const struct srd_header *header, void *pkt);
/* False if the packet is malformed. Otherwise all parts lie within it, and no count exceeds SRD_IOV_LIMIT. */
bool srd_header_read(struct srd_header *header, const void *pkt, size_t size);
/* The same, to be inlined, for an EAGER_MSGRTM or EAGER_TAGRTM without a raw address. False for any other packet. */
bool srd_header_read_plain_eager(struct srd_header *header, const void *pkt, size_t size);

#endif
