/* The card's formats: work queue entries (WQEs), receive descriptors, completion queue entries (CQEs) and doorbells. */
#ifndef PROV_NIC_EFA_IO_H
#define PROV_NIC_EFA_IO_H

#include <assert.h>
#include <stdint.h>

#define EFA_UNKNOWN_AHN 0xffff
#define EFA_LKEY_MASK 0xffffff

enum efa_op { EFA_OP_SEND, EFA_OP_RDMA_READ, EFA_OP_RDMA_WRITE };

/*
 * A WQE, in little-endian 64-bit words. All bits that are not shown are 0.
 *
 *     0      request id (15:0), efa_op (19:16), flags, remote QP (47:32), inline bytes or else SGEs (63:48)
 *     1      immediate (31:0), AH number (47:32)
 *     2      Q_Key (31:0)
 *     3      the request id's upper bits (63:16), on a card with 64-bit ids
 *     4..7   inline bytes; or two SGEs; or for RDMA, the remote SGE and the local one
 *     8..15  only in a wide WQE: more inline bytes
 *
 * An SGE is two words: its length (31:0) with its key (63:32), and its address.
 */
#define EFA_WQE_WORDS 8
#define EFA_WQE_SIZE 64
#define EFA_WIDE_WQE_SIZE 128
#define EFA_WQE_OP_SHIFT 16
#define EFA_WQE_QPN_SHIFT 32
#define EFA_WQE_COUNT_SHIFT 48
#define EFA_WQE_AHN_SHIFT 32
#define EFA_SGE_KEY_SHIFT 32

enum efa_wqe_flag {
	EFA_WQE_HAS_IMM = 1 << 20,
	EFA_WQE_INLINE = 1 << 21,
	EFA_WQE_META = 1 << 23,
	EFA_WQE_PHASE = 1 << 24, /* clear in the ring's first lap, and flipped with each lap */
	EFA_WQE_FIRST = 1 << 26,
	EFA_WQE_LAST = 1 << 27,
	EFA_WQE_SIGNALED = 1 << 28,
};

/* One for each SGE of a receive. Only the first has the request id. */
struct efa_rx_desc {
	uint64_t address;
	uint16_t id, length;
	uint32_t lkey_and_flags;
};
static_assert(sizeof(struct efa_rx_desc) == 16, "receive descriptor layout");

#define EFA_RX_DESC_FIRST (1U << 30)
#define EFA_RX_DESC_LAST (1U << 31)

/* The fields from length on are a receive's. */
struct efa_cqe {
	uint16_t id;
	uint8_t status, flags;
	uint16_t qpn;
	uint16_t length, source_ahn, source_qpn;
	uint32_t immediate;
	union {
		uint8_t source_gid[16]; /* with EFA_UNKNOWN_AHN */
		uint16_t length_high;	/* of an RDMA write */
	};
};
static_assert(sizeof(struct efa_cqe) == 32, "CQE layout");

enum efa_cqe_flag {
	EFA_CQE_PHASE = 1 << 0, /* set in the ring's first lap, and flipped with each lap */
	EFA_CQE_QUEUE_MASK = 3 << 1,
	EFA_CQE_SEND_QUEUE = 1 << 1,
	EFA_CQE_RECV_QUEUE = 2 << 1,
	EFA_CQE_HAS_IMM = 1 << 3,
	EFA_CQE_OP_MASK = 7 << 4,
	EFA_CQE_RDMA_WRITE = EFA_OP_RDMA_WRITE << 4,
	EFA_CQE_UNSOLICITED = 1 << 7,
};

/* A work queue's doorbell has the count of entries posted. A CQ's has the count read (15:0), and then these. */
#define EFA_CQ_DOORBELL_EVENTS_SHIFT 29
#define EFA_CQ_DOORBELL_EVENTS_MASK 3
#define EFA_CQ_DOORBELL_ARM (1U << 31)

#endif
