/* The parts of the RDMA core's ioctl interface that system headers are too old to have, under names of our own. */
#ifndef SIM_UVERBS_CORE_ABI_H
#define SIM_UVERBS_CORE_ABI_H

#include <rdma/ib_user_verbs.h>
#include <stdint.h>

enum { CORE_OBJECT_COMP_CNTR = 19 };

/* Methods of the device */
enum { CORE_METHOD_QUERY_PORT_SPEED = 7, CORE_METHOD_QUERY_COMP_CNTR_CAPS };
enum { CORE_ATTR_PORT_SPEED_PORT, CORE_ATTR_PORT_SPEED_RESP };
enum { CORE_ATTR_CAPS_MAX_COUNTERS, CORE_ATTR_CAPS_MAX_VALUE, CORE_ATTR_CAPS_OPS };

struct uverbs_port_resp {
	struct ib_uverbs_query_port_resp legacy;
	uint16_t more_capabilities, reserved;
	uint32_t active_speed; /* the legacy field is too narrow for XDR */
};

/* Further attributes for creating a CQ */
enum { CORE_ATTR_CQ_POINTER = 8, CORE_ATTR_CQ_LENGTH, CORE_ATTR_CQ_FD, CORE_ATTR_CQ_OFFSET, CORE_ATTR_CQ_BUFFER };

/* A method of the QP */
enum { CORE_METHOD_ATTACH_COMP_CNTR = 2 };
enum { CORE_ATTR_ATTACH_QP, CORE_ATTR_ATTACH_COMP_CNTR, CORE_ATTR_ATTACH_OPS };

/* Methods of the completion counter. Each has the handle first. */
enum { CORE_METHOD_COMP_CNTR_CREATE, CORE_METHOD_COMP_CNTR_DESTROY, CORE_METHOD_COMP_CNTR_MODIFY };
enum { CORE_ATTR_COMP_CNTR_HANDLE, CORE_ATTR_COMP_CNTR_ENTRY, CORE_ATTR_COMP_CNTR_OP, CORE_ATTR_COMP_CNTR_VALUE };
enum { UVERBS_COMP_CNTR_SET, UVERBS_COMP_CNTR_ADD };

enum { UVERBS_BUFFER_DMABUF, UVERBS_BUFFER_POINTER };

struct uverbs_buffer {
	uint32_t type;
	int32_t fd;
	uint32_t flags, optional_flags;
	uint64_t address; /* in a dmabuf, the offset */
	uint64_t length;
};

#endif
