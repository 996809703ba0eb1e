/* The frames of a trace file; docs/tracing.md describes the file. Python reads this header through cffi. */
#ifndef SIM_TRACE_FORMAT_H
#define SIM_TRACE_FORMAT_H

#include <stdint.h>

#define TRACE_FORMAT_VERSION 1
#define TRACE_LINKTYPE 147 /* USER0 */
#define TRACE_NO_QP 0xffff

enum trace_kind { TRACE_PACKET, TRACE_COMMAND, TRACE_FAULT, TRACE_MISUSE, TRACE_GAP };

enum trace_flag {
	TRACE_DATAGRAM = 0x01,
	TRACE_HAS_IMMEDIATE = 0x02,
	TRACE_WILL_RETRY = 0x04,
	TRACE_LOST = 0x08,
	TRACE_USER_DATA = 0x10, /* the payload has no header of protocol v4, whatever it looks like */
};

/* Starts every frame, little-endian. Payload or text follows. The dissector's fields have these names. */
struct trace_header {
	uint8_t version, kind, op, status;
	uint8_t flags, nic, to_nic, reserved;
	uint16_t node, qp, to_node, to_qp;
	uint32_t pid, request, length, immediate;
};

#endif
