/* One control command, between the ioctl's decoder and the handlers. */
#ifndef SIM_UVERBS_CALL_H
#define SIM_UVERBS_CALL_H

#include <rdma/ib_user_verbs.h>

#include "device/comp_cntr.h"
#include "device/faults.h"
#include "uverbs/core_abi.h"
#include "uverbs/efa_abi.h"
#include "uverbs/uverbs.h"

struct dmabuf_cmd {
	uint64_t offset, length, iova;
	uint32_t pd_handle, access;
	int fd;
};

/* The kernel's structs end in an empty array that marks where the driver's data would follow. */
#ifdef __clang__
#pragma clang diagnostic ignored "-Wgnu-variable-sized-type-not-at-end"
#endif

/* The older command's input comes first, where INVOKE_WRITE puts it. */
struct create_cq_cmd {
	struct ib_uverbs_create_cq legacy;
	uint64_t flags;
	bool has_buffer;
	struct uverbs_buffer buffer;
};

struct modify_comp_cntr_cmd {
	uint32_t handle;
	uint64_t entry, op, value;
};

struct attach_comp_cntr_cmd {
	uint32_t handle, qp_handle, ops;
};

/* Handlers work on these copies, which are zero wherever the program passed nothing. */
struct call {
	struct engine *engine;
	struct uverbs_file *file;
	struct card *card;
	struct qp *modified;
	char detail[96]; /* for the trace */

	union {
		uint32_t handle;
		struct ib_uverbs_ex_query_device query_device;
		struct ib_uverbs_query_port query_port;
		struct ib_uverbs_reg_mr reg_mr;
		struct dmabuf_cmd reg_dmabuf_mr;
		struct create_cq_cmd create_cq;
		struct ib_uverbs_destroy_cq destroy_cq;
		struct ib_uverbs_create_qp create_qp;
		struct ib_uverbs_modify_qp modify_qp;
		struct ib_uverbs_query_qp query_qp;
		struct ib_uverbs_destroy_qp destroy_qp;
		struct ib_uverbs_create_ah create_ah;
		struct uverbs_buffer create_comp_cntr[COMP_CNTR_ENTRIES];
		struct modify_comp_cntr_cmd modify_comp_cntr;
		struct attach_comp_cntr_cmd attach_comp_cntr;
	} in;
	union {
		struct efa_context_cmd context;
		struct efa_cq_cmd cq;
		struct efa_qp_cmd qp;
	} driver_in;
	union {
		uint32_t handle;
		struct ib_uverbs_get_context_resp context;
		struct ib_uverbs_ex_query_device_resp device;
		struct uverbs_port_resp port;
		struct ib_uverbs_reg_mr_resp mr;
		struct ib_uverbs_create_comp_channel_resp channel;
		struct ib_uverbs_create_cq_resp cq;
		struct ib_uverbs_destroy_cq_resp cq_events;
		struct ib_uverbs_create_qp_resp qp;
		struct ib_uverbs_query_qp_resp qp_attributes;
	} out;
	union {
		struct efa_context_resp context;
		struct efa_device_resp device;
		struct efa_number_resp number;
		struct efa_cq_resp cq;
		struct efa_qp_resp qp;
	} driver_out;
};

/* call.c */

/* Runs a command whose input has been filled in. Returns 0 or an errno. */
int sim_call_execute(struct call *call, enum verb verb);
/* The object that a handle names on this descriptor, or NULL. Of a forked parent's objects, only PDs can be used. */
void *sim_call_object(const struct call *call, enum object_kind kind, uint32_t handle);
__attribute__((format(printf, 2, 3))) void sim_call_describe(struct call *call, const char *format, ...);

/* Each returns 0 or an errno. */

/* device_commands.c */
int sim_uverbs_open_device(struct call *call);
int sim_uverbs_query_device(struct call *call);
int sim_uverbs_query_port(struct call *call);
int sim_uverbs_alloc_pd(struct call *call);
int sim_uverbs_dealloc_pd(struct call *call);
int sim_uverbs_create_ah(struct call *call);
int sim_uverbs_destroy_ah(struct call *call);

/* memory_commands.c */
int sim_uverbs_reg_mr(struct call *call);
int sim_uverbs_reg_dmabuf_mr(struct call *call);
int sim_uverbs_query_mr(struct call *call);
int sim_uverbs_dereg_mr(struct call *call);
/* Adds what fault rules may ask about a registration. */
void sim_uverbs_describe_registration(struct call *call, struct command_info *info);

/* comp_cntr_commands.c */
int sim_uverbs_create_comp_cntr(struct call *call);
int sim_uverbs_modify_comp_cntr(struct call *call);
int sim_uverbs_attach_comp_cntr(struct call *call);
int sim_uverbs_destroy_comp_cntr(struct call *call);

/* queue_commands.c */
int sim_uverbs_create_comp_channel(struct call *call);
int sim_uverbs_create_cq(struct call *call);
int sim_uverbs_destroy_cq(struct call *call);
int sim_uverbs_create_qp(struct call *call);
int sim_uverbs_modify_qp(struct call *call);
int sim_uverbs_query_qp(struct call *call);
int sim_uverbs_destroy_qp(struct call *call);

#endif
