/* The one table of packet types: counts, the pkt selector, the ladder diagram and the dissector all come from it. */
#include "proto/packets.h"

#include <srdlab.h>
#include <string.h>

#include "util/util.h"

#define BASE_HEADER_SIZE 4
#define HAS_RAW_ADDRESS 0x0001 /* a flag of requests; the address has the connid in it */
#define HAS_CONNID 0x8000
#define FIRST_REQUEST 64

#define TAG " tag:8"
#define MEDIUM "msg_length:8 seg_offset:8"
#define LONGCTS "msg_length:8 send_id:4 credit_request:4"
#define LONGREAD "msg_length:8 send_id:4 read_iov_count:4"
#define RUNT " seg_offset:8 runt_length:8"
#define RTR "rma_iov_count:4 msg_length:8 recv_id:4 recv_length:4"
#define RTA "msg_id:4 rma_iov_count:4 datatype:4 atomic_op:4"
#define DC "send_id:4 -:4"

#define TYPE(id, name, size, fields) [id] = { id, size, #name, fields }
/* An untagged message type, and the tagged one after it. */
#define MESSAGE(id, name, size, fields) \
	TYPE(id, name##_MSGRTM, size, "msg_id:4 " fields), \
		TYPE((id) + 1, name##_TAGRTM, (size) + 8, "msg_id:4 " fields TAG)

static const struct srdlab_packet_type types[256] = {
	TYPE(3, CTS, 24, "connid:4 send_id:4 recv_id:4 recv_length:8"),
	TYPE(4, CTSDATA, 24, "recv_id:4 seg_length:8 seg_offset:8"),
	TYPE(5, READRSP, 24, "connid:4 recv_id:4 send_id:4 seg_length:8"),
	TYPE(7, EOR, 16, "send_id:4 recv_id:4 connid:4"),
	TYPE(8, ATOMRSP, 24, "connid:4 -:4 recv_id:4 seg_length:8"),
	TYPE(9, HANDSHAKE, 8, "nextra_p3:4"),
	TYPE(10, RECEIPT, 16, "send_id:4 msg_id:4 connid:4"),
	TYPE(11, READ_NACK, 16, "send_id:4 recv_id:4 connid:4"),
	TYPE(12, PEER_ERROR, 20, "op_id:4 ref_kind:4 prov_errno:4 connid:4"),
	MESSAGE(64, EAGER, 8, ""),
	MESSAGE(66, MEDIUM, 24, MEDIUM),
	MESSAGE(68, LONGCTS, 24, LONGCTS),
	TYPE(70, EAGER_RTW, 8, "rma_iov_count:4"),
	TYPE(71, LONGCTS_RTW, 24, "rma_iov_count:4 " LONGCTS),
	TYPE(72, SHORT_RTR, 24, RTR),
	TYPE(73, LONGCTS_RTR, 24, RTR),
	TYPE(74, WRITE_RTA, 24, RTA " -:4"),
	TYPE(75, FETCH_RTA, 24, RTA " recv_id:4"),
	TYPE(76, COMPARE_RTA, 24, RTA " recv_id:4"),
	MESSAGE(128, LONGREAD, 24, LONGREAD),
	TYPE(130, LONGREAD_RTW, 24, "rma_iov_count:4 " LONGREAD),
	MESSAGE(133, DC_EAGER, 16, DC),
	MESSAGE(135, DC_MEDIUM, 32, DC " " MEDIUM),
	MESSAGE(137, DC_LONGCTS, 24, LONGCTS),
	TYPE(139, DC_EAGER_RTW, 16, "rma_iov_count:4 " DC),
	TYPE(140, DC_LONGCTS_RTW, 24, "rma_iov_count:4 " LONGCTS),
	TYPE(141, DC_WRITE_RTA, 24, RTA " send_id:4"),
	MESSAGE(145, RUNTREAD, 40, LONGREAD RUNT),
};

/* Optional headers move the connid, and releases add more of them, so every aligned word is tried. */
static bool has_connid(const uint8_t *payload, uint32_t length, uint32_t qkey)
{
	const uint8_t *last = payload + MIN(length, PACKET_CONNID_REACH) - sizeof(qkey);

	for (const uint8_t *word = payload + BASE_HEADER_SIZE; word <= last; word += sizeof(qkey))
		if (!memcmp(word, &qkey, sizeof(qkey)))
			return qkey;
	return qkey == PACKET_ANY_CONNID;
}

ALWAYS_INLINE uint8_t sim_packet_type_of(const uint8_t *payload, uint32_t length, uint32_t qkey)
{
	uint16_t flags;

	if (length < BASE_HEADER_SIZE || payload[1] != SRDLAB_PROTOCOL_VERSION ||
	    length < types[payload[0]].header_size)
		return 0;
	memcpy(&flags, payload + 2, sizeof(flags));
	if (!(flags & (payload[0] >= FIRST_REQUEST ? HAS_CONNID | HAS_RAW_ADDRESS : HAS_CONNID)))
		return 0;
	return has_connid(payload, length, qkey) ? types[payload[0]].id : 0;
}

const struct srdlab_packet_type *srdlab_packet_type(uint32_t index)
{
	for (size_t id = 0; id < ARRAY_SIZE(types); id++)
		if (types[id].name && !index--)
			return &types[id];
	return NULL;
}
