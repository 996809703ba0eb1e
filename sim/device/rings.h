/* The formats that the card shares with libefa: work queue entries, receive descriptors, completions, doorbells. */
#ifndef SIM_DEVICE_RINGS_H
#define SIM_DEVICE_RINGS_H

#include <assert.h>
#include <stddef.h>

#include "proto/status.h"
#include "util/util.h"

#define WQE_SIZE 64
#define MAX_INLINE 32
#define MAX_WIDE_INLINE 80
#define MAX_SEND_SGE 2
#define MAX_RECV_SGE 3
#define MAX_SUB_CQS 4
#define MAX_MTU 16384
#define KEY_MASK 0xffffff
#define UNKNOWN_AH 0xffff
#define UD_PREFIX 40
#define RNR_RETRY_FOREVER 7
#define FIRST_GENERATION 0xefa0

enum wire_op { WIRE_SEND, WIRE_READ, WIRE_WRITE };

struct wqe_sge {
	uint32_t length, key;
	uint64_t address;
};

enum { WQE_OP_MASK = 0x0f, WQE_HAS_IMM = 0x10, WQE_INLINE = 0x20, WQE_VALID = 0x80 }; /* in wqe.kind */
enum { WQE_PHASE = 0x01, WQE_FIRST = 0x04, WQE_LAST = 0x08 };			      /* in wqe.control */

/* The wide form. The usual one is its first WQE_SIZE bytes. */
struct wqe {
	uint16_t id;
	uint8_t kind, control;
	uint16_t qpn;
	uint16_t count; /* of inline bytes, or else of SGEs */
	uint32_t immediate;
	uint16_t ahn, hints;
	uint32_t qkey;
	uint8_t reserved[6];
	uint16_t id_high[3]; /* on a QP with 64-bit request ids */
	union {
		struct wqe_sge sgl[MAX_SEND_SGE];
		uint8_t bytes[MAX_WIDE_INLINE];
		struct {
			struct wqe_sge remote;
			union {
				struct wqe_sge local;
				uint8_t bytes[MAX_WIDE_INLINE];
			};
		} rdma;
	};
};
static_assert(sizeof(struct wqe) == 128 && offsetof(struct wqe, sgl) == 32, "WQE layout");

#define RX_DESC_LAST 0x80000000

struct rx_desc {
	uint64_t address;
	uint16_t id, length;
	uint32_t key_and_flags;
};
static_assert(sizeof(struct rx_desc) == 16, "receive descriptor layout");

enum { /* in cqe.flags */
       CQE_PHASE = 0x01,
       CQE_SEND_QUEUE = 0x02,
       CQE_RECV_QUEUE = 0x04,
       CQE_HAS_IMM = 0x08,
       CQE_OP_SHIFT = 4,
       CQE_OP_MASK = 0x07, /* after the shift */
       CQE_UNSOLICITED = 0x80,
};

#define SHORT_CQE_SIZE 16

struct cqe {
	uint16_t id;
	uint8_t status, flags;
	uint16_t qpn;
	union {
		struct {
			uint16_t length, source_ahn, source_qpn;
		};
		uint16_t id_high[3]; /* of a send queue's work request */
	};
	uint32_t immediate;
	union {
		uint8_t source_gid[16];
		uint16_t length_high; /* of an RDMA write */
	};
};
static_assert(sizeof(struct cqe) == 32, "CQE layout");

/* The first page of a QP's memory. Both words hold a free-running 16-bit count. */
struct qp_doorbells {
	_Atomic uint32_t sq;
	_Alignas(CACHE_LINE) _Atomic uint32_t rq;
};

/* A CQ's doorbell: entries consumed in bits 15:0, then these. */
#define CQ_DOORBELL_EVENTS_SHIFT 29
#define CQ_DOORBELL_EVENTS_MASK 3
#define CQ_DOORBELL_ARM 0x80000000

#endif
