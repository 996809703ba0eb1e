/* One control command, between the ioctl's decoder and the handlers. */
#ifndef SIM_UVERBS_CALL_H
#define SIM_UVERBS_CALL_H

#include <rdma/ib_user_verbs.h>

#include "fault/fault.h"
#include "uverbs/efa_abi.h"
#include "uverbs/uverbs.h"

struct dmabuf_request {
	uint64_t offset, length, iova;
	uint32_t pd_handle, access;
	int fd;
};

/* The kernel's structs end in an empty array that marks where the driver's data would follow. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wgnu-variable-sized-type-not-at-end"
#endif

/* Handlers work on these copies, which are zero wherever the program passed nothing. */
struct call {
	struct engine *engine;
	struct file *file;
	struct card *card;
	struct qp *modified;
	char detail[96]; /* for the trace */

	union {
		uint32_t handle;
		struct ib_uverbs_ex_query_device query_device;
		struct ib_uverbs_query_port query_port;
		struct ib_uverbs_reg_mr reg_mr;
		struct dmabuf_request reg_dmabuf_mr;
		struct ib_uverbs_create_cq create_cq;
		struct ib_uverbs_destroy_cq destroy_cq;
		struct ib_uverbs_create_qp create_qp;
		struct ib_uverbs_modify_qp modify_qp;
		struct ib_uverbs_query_qp query_qp;
		struct ib_uverbs_destroy_qp destroy_qp;
		struct ib_uverbs_create_ah create_ah;
	} in;
	union {
		struct efa_context_request context;
		struct efa_cq_request cq;
		struct efa_qp_request qp;
	} driver_in;
	union {
		uint32_t handle;
		struct ib_uverbs_get_context_resp context;
		struct ib_uverbs_ex_query_device_resp device;
		struct ib_uverbs_query_port_resp port;
		struct ib_uverbs_reg_mr_resp mr;
		struct ib_uverbs_create_comp_channel_resp channel;
		struct ib_uverbs_create_cq_resp cq;
		struct ib_uverbs_destroy_cq_resp cq_events;
		struct ib_uverbs_create_qp_resp qp;
		struct ib_uverbs_query_qp_resp qp_attributes;
	} out;
	union {
		struct efa_context_reply context;
		struct efa_device_reply device;
		struct efa_number_reply number;
		struct efa_cq_reply cq;
		struct efa_qp_reply qp;
	} driver_out;
};

/* The object that a handle names on this descriptor, or NULL. Of a forked parent's objects, only PDs can be used. */
void *call_object(const struct call *call, enum object_kind kind, uint32_t handle);
__attribute__((format(printf, 2, 3))) void call_describe(struct call *call, const char *format, ...);

/* Each returns 0 or an errno. */

/* device_commands.c */
int command_open_device(struct call *call);
int command_query_device(struct call *call);
int command_query_port(struct call *call);
int command_alloc_pd(struct call *call);
int command_dealloc_pd(struct call *call);
int command_create_ah(struct call *call);
int command_destroy_ah(struct call *call);

/* memory_commands.c */
int command_reg_mr(struct call *call);
int command_reg_dmabuf_mr(struct call *call);
int command_query_mr(struct call *call);
int command_dereg_mr(struct call *call);
/* Adds what fault rules may ask about a registration. */
void registration_facts(struct call *call, struct command_facts *facts);

/* queue_commands.c */
int command_create_comp_channel(struct call *call);
int command_create_cq(struct call *call);
int command_destroy_cq(struct call *call);
int command_create_qp(struct call *call);
int command_modify_qp(struct call *call);
int command_query_qp(struct call *call);
int command_destroy_qp(struct call *call);

#endif
