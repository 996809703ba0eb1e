/* The commands of the older write() interface, which rdma-core wraps in the ioctl method INVOKE_WRITE. */
#include <errno.h>
#include <rdma/ib_user_ioctl_cmds.h>

#include "uverbs/attributes.h"

#define CMD_SIZE(name) sizeof(struct ib_uverbs_##name)

static const struct write_command {
	uint32_t number;
	enum verb verb;
	size_t cmd_size, driver_cmd_size;
} write_commands[] = {
	{ IB_USER_VERBS_CMD_GET_CONTEXT, VERB_open_device, CMD_SIZE(get_context), sizeof(struct efa_context_cmd) },
	{ IB_USER_VERBS_CMD_QUERY_DEVICE, VERB_query_device, CMD_SIZE(query_device), 0 },
	{ IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE, VERB_query_device,
	  CMD_SIZE(ex_query_device), 0 },
	{ IB_USER_VERBS_CMD_QUERY_PORT, VERB_query_port, CMD_SIZE(query_port), 0 },
	{ IB_USER_VERBS_CMD_ALLOC_PD, VERB_alloc_pd, CMD_SIZE(alloc_pd), 0 },
	{ IB_USER_VERBS_CMD_DEALLOC_PD, VERB_dealloc_pd, CMD_SIZE(dealloc_pd), 0 },
	{ IB_USER_VERBS_CMD_REG_MR, VERB_reg_mr, CMD_SIZE(reg_mr), 0 },
	{ IB_USER_VERBS_CMD_DEREG_MR, VERB_dereg_mr, CMD_SIZE(dereg_mr), 0 },
	{ IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, VERB_create_comp_channel, CMD_SIZE(create_comp_channel), 0 },
	{ IB_USER_VERBS_CMD_CREATE_CQ, VERB_create_cq, CMD_SIZE(create_cq), offsetof(struct efa_cq_cmd, reserved) },
	{ IB_USER_VERBS_CMD_DESTROY_CQ, VERB_destroy_cq, CMD_SIZE(destroy_cq), 0 },
	{ IB_USER_VERBS_CMD_CREATE_QP, VERB_create_qp, CMD_SIZE(create_qp), offsetof(struct efa_qp_cmd, reserved) },
	{ IB_USER_VERBS_CMD_MODIFY_QP, VERB_modify_qp, CMD_SIZE(modify_qp), 0 },
	{ IB_USER_VERBS_CMD_QUERY_QP, VERB_query_qp, CMD_SIZE(query_qp), 0 },
	{ IB_USER_VERBS_CMD_DESTROY_QP, VERB_destroy_qp, CMD_SIZE(destroy_qp), 0 },
	{ IB_USER_VERBS_CMD_CREATE_AH, VERB_create_ah, CMD_SIZE(create_ah), 0 },
	{ IB_USER_VERBS_CMD_DESTROY_AH, VERB_destroy_ah, CMD_SIZE(destroy_ah), 0 },
};

int sim_uverbs_invoke_write(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	const uint64_t number = attribute(header, UVERBS_ATTR_WRITE_CMD)->data;
	const struct ib_uverbs_attr *in = attribute(header, UVERBS_ATTR_CORE_IN);
	const struct ib_uverbs_attr *driver_in = attribute(header, UVERBS_ATTR_UHW_IN);
	struct ib_uverbs_attr *out = attribute(header, UVERBS_ATTR_CORE_OUT);
	const struct write_command *command = write_commands;
	int error;

	while (command->number != number)
		if (++command == write_commands + ARRAY_SIZE(write_commands))
			return EOPNOTSUPP;
	/* libibverbs probes for this method with an empty request, and expects just this answer. */
	if (in->len < command->cmd_size)
		return ENOSPC;
	if (!read_input(driver_in, &call->driver_in, command->driver_cmd_size) && command->verb != VERB_open_device)
		return EINVAL;
	memcpy(&call->in, input_bytes(in), command->cmd_size);

	error = sim_call_execute(call, command->verb);
	if (error)
		return error;
	if (number & IB_USER_VERBS_CMD_FLAG_EXTENDED)
		call->out.device.response_length = MIN(out->len, sizeof(call->out.device));
	write_output(out, &call->out, sizeof(call->out));
	write_output(attribute(header, UVERBS_ATTR_UHW_OUT), &call->driver_out, sizeof(call->driver_out));
	return 0;
}
