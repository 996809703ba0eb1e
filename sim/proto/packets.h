/* Packets of libfabric's EFA RDM protocol. To the card they are bytes; only faults, counts and traces look inside. */
#ifndef SIM_PROTO_PACKETS_H
#define SIM_PROTO_PACKETS_H

#include <stdint.h>

/* The longest header up to the end of its connid: a request with four RMA iovs and a raw address. */
#define PACKET_CONNID_REACH 176
/* For a QP that has no Q_Key, such as an RC one. */
#define PACKET_ANY_CONNID UINT32_MAX

/*
 * The type of a version 4 packet, or 0 for other data. Reads at most PACKET_CONNID_REACH bytes of the payload.
 * User data can start with any type and version, but only a header carries the sending QP's Q_Key, as its connid.
 */
uint8_t sim_packet_type_of(const uint8_t *payload, uint32_t length, uint32_t qkey);

#endif
