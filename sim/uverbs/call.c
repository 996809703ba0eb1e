/* Running one decoded command: its context, the fault rules, its handler, its counters and its trace record. */
#include "uverbs/call.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "device/failures.h"
#include "device/tracepoints.h"
#include "uverbs/errno_names.h"

#define NO_COUNTER COUNTER_COUNT

static const struct {
	int (*run)(struct call *call);
	enum counter failures;
} verbs[VERB_COUNT] = {
	[VERB_open_device] = { sim_uverbs_open_device, COUNTER_alloc_ucontext_err },
	[VERB_query_device] = { sim_uverbs_query_device, NO_COUNTER },
	[VERB_query_port] = { sim_uverbs_query_port, NO_COUNTER },
	[VERB_alloc_pd] = { sim_uverbs_alloc_pd, COUNTER_alloc_pd_err },
	[VERB_dealloc_pd] = { sim_uverbs_dealloc_pd, NO_COUNTER },
	[VERB_reg_mr] = { sim_uverbs_reg_mr, COUNTER_reg_mr_err },
	[VERB_reg_dmabuf_mr] = { sim_uverbs_reg_dmabuf_mr, COUNTER_reg_mr_err },
	[VERB_query_mr] = { sim_uverbs_query_mr, NO_COUNTER },
	[VERB_dereg_mr] = { sim_uverbs_dereg_mr, NO_COUNTER },
	[VERB_create_comp_channel] = { sim_uverbs_create_comp_channel, NO_COUNTER },
	[VERB_create_cq] = { sim_uverbs_create_cq, COUNTER_create_cq_err },
	[VERB_destroy_cq] = { sim_uverbs_destroy_cq, NO_COUNTER },
	[VERB_create_qp] = { sim_uverbs_create_qp, COUNTER_create_qp_err },
	[VERB_modify_qp] = { sim_uverbs_modify_qp, NO_COUNTER },
	[VERB_query_qp] = { sim_uverbs_query_qp, NO_COUNTER },
	[VERB_destroy_qp] = { sim_uverbs_destroy_qp, NO_COUNTER },
	[VERB_create_ah] = { sim_uverbs_create_ah, COUNTER_create_ah_err },
	[VERB_destroy_ah] = { sim_uverbs_destroy_ah, NO_COUNTER },
	[VERB_create_comp_cntr] = { sim_uverbs_create_comp_cntr, NO_COUNTER },
	[VERB_modify_comp_cntr] = { sim_uverbs_modify_comp_cntr, NO_COUNTER },
	[VERB_attach_comp_cntr] = { sim_uverbs_attach_comp_cntr, NO_COUNTER },
	[VERB_destroy_comp_cntr] = { sim_uverbs_destroy_comp_cntr, NO_COUNTER },
};

void *sim_call_object(const struct call *call, enum object_kind kind, uint32_t handle)
{
	struct object *obj = handle >> HANDLE_INDEX_BITS == call->card->index ?
				     sim_object_by_handle(call->engine->model, kind, handle) :
				     NULL;

	if (!obj)
		return NULL;
	if (kind == OBJECT_PD)
		return ((struct pd *)obj)->file_id == call->file->file_id ? obj : NULL;
	return obj->context == call->file->context->obj.index ? obj : NULL;
}

void sim_call_describe(struct call *call, const char *format, ...)
{
	va_list arguments;

	if (!call->engine->model->trace.capacity)
		return;
	va_start(arguments, format);
	vsnprintf(call->detail, sizeof(call->detail), format, arguments);
	va_end(arguments);
}

static int need_context(struct call *call, enum verb verb)
{
	struct uverbs_file *file = call->file;

	if ((verb == VERB_open_device) != !file->file_id)
		return EINVAL;
	/* A forked child goes on with its parent's descriptor. */
	return file->file_id && !file->context ?
		       sim_context_create(call->engine, call->card, file->file_id, &file->context) :
		       0;
}

static void describe_ah(const struct call *call, struct command_info *info)
{
	const struct card *target = sim_card_by_gid(call->engine->model, call->in.create_ah.attr.grh.dgid);

	info->has_target = target;
	info->target_node = target ? target->node : 0;
}

static int record_failure(const struct call *call, const struct command_info *info, int error)
{
	char request[64] = "";

	if (info->verb == VERB_reg_mr || info->verb == VERB_reg_dmabuf_mr)
		snprintf(request, sizeof(request), "%lu bytes%s", info->size,
			 info->accelerator ? " of accelerator memory" : "");
	else if (info->verb == VERB_create_cq)
		snprintf(request, sizeof(request), "%u entries", call->in.create_cq.legacy.cqe);
	else if (info->verb == VERB_create_qp)
		snprintf(request, sizeof(request), "%u send and %u receive WRs", call->in.create_qp.max_send_wr,
			 call->in.create_qp.max_recv_wr);
	else if (info->has_target)
		snprintf(request, sizeof(request), "node %u", info->target_node);
	sim_failure_record(call->engine->model, call->card, info->verb, error, request);
	return error;
}

int sim_call_execute(struct call *call, enum verb verb)
{
	struct command_info info = { .verb = verb, .card = sim_card_id_of(call->card) };
	int error;

	sim_refusal_reason[0] = '\0';
	error = need_context(call, verb);
	if (error)
		return record_failure(call, &info, error);
	/* A real card would have seen every doorbell that was rung before this command. */
	sim_engine_step(call->engine);

	sim_uverbs_describe_registration(call, &info);
	if (verb == VERB_create_ah)
		describe_ah(call, &info);
	error = sim_faults_fail_command(call->engine, call->card, call->file->file_id, &info);
	if (!error)
		error = verbs[verb].run(call);
	if (error)
		record_failure(call, &info, error);
	sim_engine_progress(call->engine);

	counter_add(call->card, submitted_cmds, 1);
	counter_add(call->card, completed_cmds, 1);
	if (error) {
		counter_add(call->card, cmds_err, 1);
		if (verbs[verb].failures != NO_COUNTER)
			add_relaxed(&call->card->counters[verbs[verb].failures], 1);
	}
	if (call->engine->model->trace.capacity)
		sim_trace_note(call->engine, TRACE_COMMAND, call->card, TRACE_NO_QP, "%s%s%s%s%s",
			       srdlab_verb_name(verb), call->detail[0] ? " " : "", call->detail,
			       error ? " failed: " : "", error ? sim_errno_name(error) : "");
	return error;
}
