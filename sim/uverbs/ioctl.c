/*
 * Decoding the uverbs ioctl. Told that a method is not supported, rdma-core falls back to the older commands and wraps
 * them in INVOKE_WRITE; so the model serves only that, and the methods which can do what no older command can.
 */
#include <errno.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <string.h>

#include "uverbs/attributes.h"

static int query_port(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	int error;

	call->in.query_port.port_num = MIN(attribute(header, UVERBS_ATTR_QUERY_PORT_PORT_NUM)->data, UINT8_MAX);
	error = sim_call_execute(call, VERB_query_port);
	if (!error)
		write_output(attribute(header, UVERBS_ATTR_QUERY_PORT_RESP), &call->out.port, sizeof(call->out.port));
	return error;
}

static int query_port_speed(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	const uint64_t in_100_mbps = call->card->profile.link_gbps * 10;
	int error;

	call->in.query_port.port_num = MIN(attribute(header, CORE_ATTR_PORT_SPEED_PORT)->data, UINT8_MAX);
	error = sim_call_execute(call, VERB_query_port);
	if (!error)
		write_output(attribute(header, CORE_ATTR_PORT_SPEED_RESP), &in_100_mbps, sizeof(in_100_mbps));
	return error;
}

static void decode_cq_buffer(struct create_cq_cmd *cmd, struct ib_uverbs_ioctl_hdr *header)
{
	const bool is_dmabuf = attribute_or_null(header, CORE_ATTR_CQ_FD);

	cmd->has_buffer = is_dmabuf || attribute_or_null(header, CORE_ATTR_CQ_POINTER) ||
			  attribute_or_null(header, CORE_ATTR_CQ_BUFFER);
	cmd->buffer.type = is_dmabuf ? UVERBS_BUFFER_DMABUF : UVERBS_BUFFER_POINTER;
	cmd->buffer.fd = (int)attribute(header, CORE_ATTR_CQ_FD)->data;
	cmd->buffer.address = attribute(header, CORE_ATTR_CQ_OFFSET)->data;
	cmd->buffer.length = attribute(header, CORE_ATTR_CQ_LENGTH)->data;
}

static int create_cq(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	struct create_cq_cmd *cmd = &call->in.create_cq;
	int error;

	cmd->legacy.user_handle = attribute(header, UVERBS_ATTR_CREATE_CQ_USER_HANDLE)->data;
	cmd->legacy.cqe = attribute(header, UVERBS_ATTR_CREATE_CQ_CQE)->data;
	cmd->legacy.comp_vector = attribute(header, UVERBS_ATTR_CREATE_CQ_COMP_VECTOR)->data;
	cmd->legacy.comp_channel = (int)attribute(header, UVERBS_ATTR_CREATE_CQ_COMP_CHANNEL)->data;
	decode_cq_buffer(cmd, header);
	if (!read_input(attribute(header, UVERBS_ATTR_CREATE_CQ_FLAGS), &cmd->flags, sizeof(cmd->flags)) ||
	    !read_input(attribute(header, UVERBS_ATTR_UHW_IN), &call->driver_in, offsetof(struct efa_cq_cmd, reserved)))
		return EINVAL;

	error = sim_call_execute(call, VERB_create_cq);
	if (error)
		return error;
	attribute(header, UVERBS_ATTR_CREATE_CQ_HANDLE)->data = call->out.cq.cq_handle;
	write_output(attribute(header, UVERBS_ATTR_CREATE_CQ_RESP_CQE), &call->out.cq.cqe, sizeof(uint32_t));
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

static int query_comp_cntr_caps(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	const bool offered = call->card->profile.comp_counters;
	const uint32_t counters = offered ? MAX_COMP_CNTRS : 0, ops = offered ? COMP_CNTR_OPS : 0;
	const uint64_t max_value = offered ? COMP_CNTR_MAX_VALUE : 0;

	write_output(attribute(header, CORE_ATTR_CAPS_MAX_COUNTERS), &counters, sizeof(counters));
	write_output(attribute(header, CORE_ATTR_CAPS_MAX_VALUE), &max_value, sizeof(max_value));
	write_output(attribute(header, CORE_ATTR_CAPS_OPS), &ops, sizeof(ops));
	return sim_call_execute(call, VERB_query_device);
}

static int create_comp_cntr(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	struct uverbs_buffer *buffers = call->in.create_comp_cntr;
	int error;

	if (!read_input(attribute(header, EFA_ATTR_COMP_CNTR_SUCCESSES), &buffers[COMP_CNTR_SUCCESSES],
			sizeof(*buffers)) ||
	    !read_input(attribute(header, EFA_ATTR_COMP_CNTR_ERRORS), &buffers[COMP_CNTR_ERRORS], sizeof(*buffers)))
		return EINVAL;
	error = sim_call_execute(call, VERB_create_comp_cntr);
	if (!error)
		attribute(header, CORE_ATTR_COMP_CNTR_HANDLE)->data = call->out.handle;
	return error;
}

static int modify_comp_cntr(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	struct modify_comp_cntr_cmd *cmd = &call->in.modify_comp_cntr;

	cmd->handle = attribute(header, CORE_ATTR_COMP_CNTR_HANDLE)->data;
	cmd->entry = attribute(header, CORE_ATTR_COMP_CNTR_ENTRY)->data;
	cmd->op = attribute(header, CORE_ATTR_COMP_CNTR_OP)->data;
	cmd->value = attribute(header, CORE_ATTR_COMP_CNTR_VALUE)->data;
	return sim_call_execute(call, VERB_modify_comp_cntr);
}

static int attach_comp_cntr(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	struct attach_comp_cntr_cmd *cmd = &call->in.attach_comp_cntr;

	cmd->handle = attribute(header, CORE_ATTR_ATTACH_COMP_CNTR)->data;
	cmd->qp_handle = attribute(header, CORE_ATTR_ATTACH_QP)->data;
	cmd->ops = attribute(header, CORE_ATTR_ATTACH_OPS)->data;
	return sim_call_execute(call, VERB_attach_comp_cntr);
}

static int destroy_comp_cntr(struct call *call, struct ib_uverbs_ioctl_hdr *header)
{
	call->in.handle = attribute(header, CORE_ATTR_COMP_CNTR_HANDLE)->data;
	return sim_call_execute(call, VERB_destroy_comp_cntr);
}

static const struct method {
	uint16_t object_id, method_id;
	int (*decode)(struct call *call, struct ib_uverbs_ioctl_hdr *header);
} methods[] = {
	{ UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE, sim_uverbs_invoke_write },
	{ UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT, query_port },
	{ UVERBS_OBJECT_DEVICE, CORE_METHOD_QUERY_PORT_SPEED, query_port_speed },
	{ UVERBS_OBJECT_DEVICE, CORE_METHOD_QUERY_COMP_CNTR_CAPS, query_comp_cntr_caps },
	{ UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE, create_cq },
	{ UVERBS_OBJECT_QP, CORE_METHOD_ATTACH_COMP_CNTR, attach_comp_cntr },
	{ UVERBS_OBJECT_MR, UVERBS_METHOD_REG_DMABUF_MR, register_dmabuf },
	{ UVERBS_OBJECT_MR, EFA_METHOD_QUERY_MR, query_mr },
	{ CORE_OBJECT_COMP_CNTR, CORE_METHOD_COMP_CNTR_CREATE, create_comp_cntr },
	{ CORE_OBJECT_COMP_CNTR, CORE_METHOD_COMP_CNTR_MODIFY, modify_comp_cntr },
	{ CORE_OBJECT_COMP_CNTR, CORE_METHOD_COMP_CNTR_DESTROY, destroy_comp_cntr },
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
