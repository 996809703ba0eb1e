/*
 * Decoding the uverbs ioctl. Told that a method is not supported, rdma-core falls back to the older commands and wraps
 * them in INVOKE_WRITE; so that, and the two methods which have no fallback, are all there is to serve.
 */
#include <errno.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "trace/trace.h"
#include "uverbs/call.h"

#define NO_COUNTER COUNTER_COUNT

static const struct {
	int (*run)(struct call *call);
	enum counter failures;
} verbs[VERB_COUNT] = {
	[VERB_open_device] = { command_open_device, COUNTER_alloc_ucontext_err },
	[VERB_query_device] = { command_query_device, NO_COUNTER },
	[VERB_query_port] = { command_query_port, NO_COUNTER },
	[VERB_alloc_pd] = { command_alloc_pd, COUNTER_alloc_pd_err },
	[VERB_dealloc_pd] = { command_dealloc_pd, NO_COUNTER },
	[VERB_reg_mr] = { command_reg_mr, COUNTER_reg_mr_err },
	[VERB_reg_dmabuf_mr] = { command_reg_dmabuf_mr, COUNTER_reg_mr_err },
	[VERB_query_mr] = { command_query_mr, NO_COUNTER },
	[VERB_dereg_mr] = { command_dereg_mr, NO_COUNTER },
	[VERB_create_comp_channel] = { command_create_comp_channel, NO_COUNTER },
	[VERB_create_cq] = { command_create_cq, COUNTER_create_cq_err },
	[VERB_destroy_cq] = { command_destroy_cq, NO_COUNTER },
	[VERB_create_qp] = { command_create_qp, COUNTER_create_qp_err },
	[VERB_modify_qp] = { command_modify_qp, NO_COUNTER },
	[VERB_query_qp] = { command_query_qp, NO_COUNTER },
	[VERB_destroy_qp] = { command_destroy_qp, NO_COUNTER },
	[VERB_create_ah] = { command_create_ah, COUNTER_create_ah_err },
	[VERB_destroy_ah] = { command_destroy_ah, NO_COUNTER },
};

#define REQUEST(name) sizeof(struct ib_uverbs_##name)

static const struct write_command {
	uint32_t number;
	enum verb verb;
	size_t request_size, driver_request_size;
} write_commands[] = {
	{ IB_USER_VERBS_CMD_GET_CONTEXT, VERB_open_device, REQUEST(get_context), sizeof(struct efa_context_request) },
	{ IB_USER_VERBS_CMD_QUERY_DEVICE, VERB_query_device, REQUEST(query_device), 0 },
	{ IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE, VERB_query_device,
	  REQUEST(ex_query_device), 0 },
	{ IB_USER_VERBS_CMD_QUERY_PORT, VERB_query_port, REQUEST(query_port), 0 },
	{ IB_USER_VERBS_CMD_ALLOC_PD, VERB_alloc_pd, REQUEST(alloc_pd), 0 },
	{ IB_USER_VERBS_CMD_DEALLOC_PD, VERB_dealloc_pd, REQUEST(dealloc_pd), 0 },
	{ IB_USER_VERBS_CMD_REG_MR, VERB_reg_mr, REQUEST(reg_mr), 0 },
	{ IB_USER_VERBS_CMD_DEREG_MR, VERB_dereg_mr, REQUEST(dereg_mr), 0 },
	{ IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL, VERB_create_comp_channel, REQUEST(create_comp_channel), 0 },
	{ IB_USER_VERBS_CMD_CREATE_CQ, VERB_create_cq, REQUEST(create_cq), offsetof(struct efa_cq_request, reserved) },
	{ IB_USER_VERBS_CMD_DESTROY_CQ, VERB_destroy_cq, REQUEST(destroy_cq), 0 },
	{ IB_USER_VERBS_CMD_CREATE_QP, VERB_create_qp, REQUEST(create_qp), offsetof(struct efa_qp_request, reserved) },
	{ IB_USER_VERBS_CMD_MODIFY_QP, VERB_modify_qp, REQUEST(modify_qp), 0 },
	{ IB_USER_VERBS_CMD_QUERY_QP, VERB_query_qp, REQUEST(query_qp), 0 },
	{ IB_USER_VERBS_CMD_DESTROY_QP, VERB_destroy_qp, REQUEST(destroy_qp), 0 },
	{ IB_USER_VERBS_CMD_CREATE_AH, VERB_create_ah, REQUEST(create_ah), 0 },
	{ IB_USER_VERBS_CMD_DESTROY_AH, VERB_destroy_ah, REQUEST(destroy_ah), 0 },
};

void *call_object(const struct call *call, enum object_kind kind, uint32_t handle)
{
	struct slot *slot = handle >> HANDLE_INDEX_BITS == call->card->index ?
				    object_by_handle(call->engine->fabric, kind, handle) :
				    NULL;

	if (!slot)
		return NULL;
	if (kind == OBJECT_PD)
		return ((struct pd *)slot)->family == call->file->family ? slot : NULL;
	return slot->context == call->file->context->slot.index ? slot : NULL;
}

void call_describe(struct call *call, const char *format, ...)
{
	va_list arguments;

	if (!call->engine->fabric->trace_capacity)
		return;
	va_start(arguments, format);
	vsnprintf(call->detail, sizeof(call->detail), format, arguments);
	va_end(arguments);
}

static int need_context(struct call *call, enum verb verb)
{
	struct file *file = call->file;

	if ((verb == VERB_open_device) != !file->family)
		return EINVAL;
	/* A forked child goes on with its parent's descriptor. */
	return file->family && !file->context ? context_create(call->engine, call->card, file->family, &file->context) :
						0;
}

static int execute(struct call *call, enum verb verb)
{
	struct command_facts facts = { .verb = verb };
	int error = need_context(call, verb);

	if (error)
		return error;
	/* The card has long since seen every doorbell that was rung before this command. */
	engine_step(call->engine);

	registration_facts(call, &facts);
	error = fault_command(call->engine, call->card, &facts);
	if (!error)
		error = verbs[verb].run(call);
	engine_progress(call->engine);

	count(call->card, submitted_cmds, 1);
	count(call->card, completed_cmds, 1);
	if (error) {
		count(call->card, cmds_err, 1);
		if (verbs[verb].failures != NO_COUNTER)
			add_relaxed(&call->card->counters[verbs[verb].failures], 1);
	}
	if (call->engine->fabric->trace_capacity)
		trace_note(call->engine, TRACE_COMMAND, call->card, NO_QP, "%s%s%s%s%s", srdlab_verb_name(verb),
			   call->detail[0] ? " " : "", call->detail, error ? " failed: " : "",
			   error ? strerrorname_np(error) ?: "unknown errno" : "");
	return error;
}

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
	if (in->len < command->request_size)
		return ENOSPC;
	if (command->verb != VERB_open_device && !zero_from(driver_in, command->driver_request_size))
		return EINVAL;
	memcpy(&call->in, input_bytes(in), command->request_size);
	memcpy(&call->driver_in, input_bytes(driver_in), MIN(driver_in->len, command->driver_request_size));

	error = execute(call, command->verb);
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

	call->in.reg_dmabuf_mr = (struct dmabuf_request){
		.offset = attribute(header, UVERBS_ATTR_REG_DMABUF_MR_OFFSET)->data,
		.length = attribute(header, UVERBS_ATTR_REG_DMABUF_MR_LENGTH)->data,
		.iova = attribute(header, UVERBS_ATTR_REG_DMABUF_MR_IOVA)->data,
		.pd_handle = attribute(header, UVERBS_ATTR_REG_DMABUF_MR_PD_HANDLE)->data,
		.access = attribute(header, UVERBS_ATTR_REG_DMABUF_MR_ACCESS_FLAGS)->data,
		.fd = (int)attribute(header, UVERBS_ATTR_REG_DMABUF_MR_FD)->data,
	};
	error = execute(call, VERB_reg_dmabuf_mr);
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
	return execute(call, VERB_query_mr);
}

int uverbs_ioctl(struct engine *engine, struct file *file, struct ib_uverbs_ioctl_hdr *header, struct qp **modified)
{
	struct call call;
	int error = EPROTONOSUPPORT;

	memset(&call, 0, sizeof(call));
	call.engine = engine;
	call.file = file;
	call.card = file->card;

	if (header->length != sizeof(*header) + header->num_attrs * sizeof(header->attrs[0]))
		error = EINVAL;
	else if (header->object_id == UVERBS_OBJECT_DEVICE && header->method_id == UVERBS_METHOD_INVOKE_WRITE)
		error = invoke_write(&call, header);
	else if (header->object_id == UVERBS_OBJECT_MR && header->method_id == UVERBS_METHOD_REG_DMABUF_MR)
		error = register_dmabuf(&call, header);
	else if (header->object_id == UVERBS_OBJECT_MR && header->method_id == EFA_METHOD_QUERY_MR)
		error = query_mr(&call, header);
	*modified = call.modified;
	return error;
}
