/* Registered memory for packets: buffers that stay posted to the card, and a supply of buffers for sending. */
#ifndef PROV_RDM_PACKETS_H
#define PROV_RDM_PACKETS_H

#include "core/domain.h"

struct packet {
	struct packet *next;
	struct ibv_recv_wr request; /* of one for receiving */
	struct ibv_sge span;
};

/* It grows by slabs, and never shrinks. */
struct packets {
	struct domain *domain;
	struct slab *slabs;
	struct packet *first_free;
};

static inline char *packet_bytes(const struct packet *packet)
{
	return as_pointer(packet->span.addr);
}

int packets_grow(struct packets *packets, size_t count);
void packets_destroy(struct packets *packets);

/* NULL if none is free. */
static inline struct packet *packet_take(struct packets *packets)
{
	struct packet *packet = packets->first_free;

	if (packet)
		packets->first_free = packet->next;
	return packet;
}

static inline void packet_give_back(struct packets *packets, struct packet *packet)
{
	packet->next = packets->first_free;
	packets->first_free = packet;
}

#endif
