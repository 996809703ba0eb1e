/* Which packet of protocol v4 a work request sends: 0 for user data, a datagram or RDMA. */
#ifndef SIM_DEVICE_PACKET_TYPE_H
#define SIM_DEVICE_PACKET_TYPE_H

#include "device/work_request.h"
#include "proto/packets.h"

static inline uint8_t sim_wr_packet_type(const struct work_request *wr, const uint8_t *payload)
{
	return wr->qp->datagram ? 0 : sim_packet_type_of(payload, wr->length, load_relaxed(&wr->qp->qkey));
}

/* From the send buffers, for a work request that has not been delivered. */
static inline uint8_t sim_wr_read_packet_type(struct engine *engine, const struct work_request *wr)
{
	uint8_t start[PACKET_CONNID_REACH];

	if (wr->op != SRDLAB_OP_SEND || !sim_payload_read(engine, wr, 0, start, MIN(sizeof(start), wr->length)))
		return 0;
	return sim_wr_packet_type(wr, start);
}

#endif
