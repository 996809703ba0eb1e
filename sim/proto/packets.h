/* Packets of libfabric's EFA RDM protocol. To the card they are bytes; only faults, counts and traces look inside. */
#ifndef SIM_PROTO_PACKETS_H
#define SIM_PROTO_PACKETS_H

#include <stdint.h>

/* Reads at most two bytes of a payload of that length. Returns 0 unless it is a version 4 packet. */
uint8_t sim_packet_type_of(const uint8_t *payload, uint32_t length);

#endif
