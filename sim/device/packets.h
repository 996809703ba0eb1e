/* Recognising packets of libfabric's EFA RDM protocol. The card treats them as any other bytes; this is for its users.
 */
#ifndef SIM_DEVICE_PACKETS_H
#define SIM_DEVICE_PACKETS_H

#include <stdint.h>

/* Reads at most two bytes of a payload of that length. Returns 0 unless it is a version 4 packet. */
uint8_t packet_type_of(const uint8_t *payload, uint32_t length);

#endif
