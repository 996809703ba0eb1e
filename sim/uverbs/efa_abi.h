/* The driver-specific data of EFA's uverbs commands, ABI version 1. System headers are often too old to have it all. */
#ifndef SIM_UVERBS_EFA_ABI_H
#define SIM_UVERBS_EFA_ABI_H

#include <stdint.h>

#define EFA_VENDOR_ID 0x1d0f
#define EFA_QP_TYPE_DRIVER 0xff

enum { EFA_COMP_TX_BATCH = 1, EFA_COMP_MIN_SQ_WR = 2 };
enum { EFA_UDATA_QUERY_DEVICE = 1, EFA_UDATA_CREATE_AH = 2 };

struct efa_context_cmd {
	uint32_t comp_mask, reserved;
};

struct efa_context_resp {
	uint32_t mask, udata_commands;
	uint16_t sub_cqs, inline_size;
	uint32_t max_llq_size;
	uint16_t max_tx_batch, min_sq_wr, inline_size_ex, reserved;
};

enum {
	EFA_CAP_RDMA_READ = 0x01,
	EFA_CAP_RNR_RETRY = 0x02,
	EFA_CAP_CQ_NOTIFICATIONS = 0x04,
	EFA_CAP_CQ_WITH_SGID = 0x08,
	EFA_CAP_IN_ORDER_128 = 0x10,
	EFA_CAP_RDMA_WRITE = 0x20,
	EFA_CAP_UNSOLICITED_WRITE_RECV = 0x40,
	EFA_CAP_CQ_EXTERNAL_MEMORY = 0x80,
	EFA_CAP_COMP_CNTR = 0x100,
	EFA_CAP_REQUEST_ID_64 = 0x200,
};

struct efa_device_resp {
	uint32_t mask, max_sq_wr, max_rq_wr;
	uint16_t max_sq_sge, max_rq_sge;
	uint32_t max_rdma_size, capabilities;
};

/* For a PD and for an AH. */
struct efa_number_resp {
	uint32_t mask;
	uint16_t number, reserved;
};

enum { EFA_CQ_WITH_CHANNEL = 1, EFA_CQ_WITH_SGID = 2, EFA_CQ_REQUEST_ID_64 = 4 };
enum { EFA_CQ_HAS_DOORBELL = 1 };

struct efa_cq_cmd {
	uint32_t mask, entry_size;
	uint16_t sub_cqs;
	uint8_t flags, reserved[5];
};

struct efa_cq_resp {
	uint64_t mask, ring_key, ring_size;
	uint16_t index, reserved;
	uint32_t doorbell_offset;
	uint64_t doorbell_key;
};

enum { EFA_QP_UNSOLICITED_WRITE_RECV = 1, EFA_QP_REQUEST_ID_64 = 2 };

struct efa_qp_cmd {
	uint32_t mask, rq_ring_size, sq_ring_size, driver_type;
	uint16_t flags;
	uint8_t service_level, reserved[5];
};

struct efa_qp_resp {
	uint32_t mask, rq_doorbell_offset, sq_doorbell_offset, sq_ring_offset;
	uint64_t rq_ring_key, rq_ring_size, rq_doorbell_key, sq_doorbell_key, sq_ring_key;
	uint16_t send_sub_cq, recv_sub_cq;
	uint32_t reserved;
};

/* efadv_query_mr: a method of the MR object, in the driver's namespace. */
enum { EFA_METHOD_QUERY_MR = 0x1000 };
enum { EFA_ATTR_QUERY_MR_HANDLE = 0x1000, EFA_ATTR_QUERY_MR_VALIDITY };

/* The driver's attributes for creating a completion counter, each a struct uverbs_buffer. */
enum { EFA_ATTR_COMP_CNTR_SUCCESSES = 0x1000, EFA_ATTR_COMP_CNTR_ERRORS };

#endif
