/*
 * Decoding the uverbs ioctl. Told that a method is not supported, rdma-core falls back to the older commands and wraps
 * them in INVOKE_WRITE; so the model serves only that, and the two methods which have no fallback.
 */
#include <errno.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <string.h>

#include "uverbs/call.h"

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

/* An absent attribute reads as empty, and swallows what is written to it. */
static struct ib_uverbs_attr *attribute(struct ib_uverbs_ioctl_hdr *header, uint16_t id)
{
	static struct ib_uverbs_attr absent;

	for (uint16_t i = 0; i < header->num_attrs; i++)
		if (header->attrs[i].attr_id == id)
			return &header->attrs[i];
	absent = (struct ib_uverbs_attr){ .data = UINT32_MAX };
	return &absent;
}

static const uint8_t *input_bytes(const struct ib_uverbs_attr *input)
{
	return input->len <= sizeof(input->data) ? (const uint8_t *)&input->data : as_pointer(input->data);
}

static bool zero_from(const struct ib_uverbs_attr *input, size_t start)
{
	for (size_t i = start; i < input->len; i++)
		if (input_bytes(input)[i])
			return false;
	return true;
}

static void write_output(struct ib_uverbs_attr *output, const void *bytes, size_t size)
{
	if (!output->len)
		return;
	memset(as_pointer(output->data), 0, output->len);
	memcpy(as_pointer(output->data), bytes, MIN(size, output->len));
	output->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
}

static int invoke_write(struct call *call, struct ib_uverbs_ioctl_hdr *header)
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
	if (command->verb != VERB_open_device && !zero_from(driver_in, command->driver_cmd_size))
		return EINVAL;
	memcpy(&call->in, input_bytes(in), command->cmd_size);
	memcpy(&call->driver_in, input_bytes(driver_in), MIN(driver_in->len, command->driver_cmd_size));

	error = sim_call_execute(call, command->verb);
	if (error)
		return error;
	if (number & IB_USER_VERBS_CMD_FLAG_EXTENDED)
		call->out.device.response_length = MIN(out->len, sizeof(call->out.device));
	write_output(out, &call->out, sizeof(call->out));
	write_output(attribute(header, UVERBS_ATTR_UHW_OUT), &call->driver_out, sizeof(call->driver_out));
	return 0;
}

static int register_dmabuf(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	int error;

	call->in.reg_dmabuf_mr = (struct dmabuf_cmd){
		.offset = attribute(header, UVERBS_ATTR_REG_DMABUF_MR_OFFSET)->data,
		.length = attribute(header, UVERBS_ATTR_REG_DMABUF_MR_LENGTH)->data,
		.iova = attribute(header, UVERBS_ATTR_REG_DMABUF_MR_IOVA)->data,
		.pd_handle = attribute(header, UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)->data,
		.access = attribute(header, UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS)->data,
		.fd = (int)attribute(header, UVERBS_ATTR_REG_DMABUF_MR_FD)->data,
	};
	error = sim_call_execute(call, VERB_reg_dmabuf_mr);
	if (error)
		return error;
	attribute(header, UVERBS_ATTR_REG_DMABUF_MR_HANDLE)->data = call->out.mr.mr_handle;
	write_output(attribute(header, UVERBS_ATTR_REG_DMABUF_MR_RESP_LKEY), &call->out.mr.lkey, sizeof(uint32_t));
	write_output(attribute(header, UVERBS_ATTR_REG_DMABUF_MR_RESP_RKEY), &call->out.mr.rkey, sizeof(uint32_t));
	return 0;
}

static int query_mr(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	const uint16_t no_interconnect_ids = 0;

	call->in.handle = attribute(header, EFA_ATTR_QUERY_MR_HANDLE)->data;
	write_output(attribute(header, EFA_ATTR_QUERY_MR_VALIDITY), &no_interconnect_ids, sizeof(no_interconnect_ids));
	return sim_call_execute(call, VERB_query_mr);
}

static const struct method {
	uint16_t object_id, method_id;
	int (*decode)(struct call *call, struct ib_uverbs_ioctl_hdr *header);
} methods[] = {
	{ UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE, invoke_write },
	{ UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, register_dmabuf },
	{ UVERBS_OBJECT_MR, EFA_METHOD_QUERY_MR, query_mr },
};

static int dispatch(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	if (header->length != sizeof(*header) + header->num_attrs * sizeof(header->attrs[0]))
		return EINVAL;
	for (const struct method *method = methods; method < methods + ARRAY_SIZE(methods); method++)
		if (method->object_id == header->object_id && method->method_id == header->method_id)
			return method->decode(call, header);
	return EPROTONOSUPPORT;
}

int sim_uverbs_ioctl(struct engine *engine, struct uverbs_file *file, struct ib_uverbs_ioctl_hdr *header,
		     struct qp **modified)
{
	struct call call;
	int error;

	memset(&call, 0, sizeof(call));
	call.engine = engine;
	call.file = file;
	call.card = file->card;
	error = dispatch(&call, header);
	*modified = call.modified;
	return error;
}
