/* Commands on completion counters. */
#include <errno.h>

#include "device/mappings.h"
#include "device/refusal.h"
#include "uverbs/call.h"
#include "uverbs/peer_memory.h"

static int pin_word(const struct uverbs_buffer *buffer, struct external_memory *word)
{
	if (buffer->flags || buffer->length < sizeof(uint64_t))
		return EINVAL;
	if (buffer->type == UVERBS_BUFFER_DMABUF)
		return sim_dmabuf_pin(buffer->fd, buffer->address, sizeof(uint64_t), word);
	if (buffer->type != UVERBS_BUFFER_POINTER)
		return EINVAL;
	if (!sim_mappings_pin_size(buffer->address, sizeof(uint64_t), true))
		return sim_refuse(EFAULT, "a completion counter's memory is not mapped for writing");
	word->start = as_pointer(buffer->address);
	return 0;
}

int sim_uverbs_create_comp_cntr(struct call *call)
{
	struct external_memory words[COMP_CNTR_ENTRIES] = { 0 };
	struct comp_cntr *cntr;
	int error = 0;

	if (!call->card->profile.comp_counters)
		return sim_refuse(EOPNOTSUPP, "the card lacks comp_counters");
	for (int entry = 0; entry < COMP_CNTR_ENTRIES && !error; entry++)
		error = pin_word(&call->in.create_comp_cntr[entry], &words[entry]);
	if (!error)
		error = sim_comp_cntr_create(call->engine, call->file->context, words, &cntr);
	if (error) {
		for (int entry = 0; entry < COMP_CNTR_ENTRIES; entry++)
			sim_external_memory_release(&words[entry]);
		return error;
	}
	call->out.handle = sim_object_handle(call->card, &cntr->obj);
	sim_call_describe(call, "%u", cntr->obj.index);
	return 0;
}

int sim_uverbs_modify_comp_cntr(struct call *call)
{
	const struct modify_comp_cntr_cmd *in = &call->in.modify_comp_cntr;
	struct comp_cntr *cntr = sim_call_object(call, OBJECT_COMP_CNTR, in->handle);
	const bool add = in->op == UVERBS_COMP_CNTR_ADD;

	if (!cntr || in->entry >= COMP_CNTR_ENTRIES || (!add && in->op != UVERBS_COMP_CNTR_SET))
		return EINVAL;
	sim_call_describe(call, "%u, %s %s %lu", cntr->obj.index,
			  in->entry == COMP_CNTR_ERRORS ? "errors" : "completions", add ? "+=" : "=", in->value);
	return sim_comp_cntr_modify(call->engine, cntr, in->entry, add, in->value);
}

int sim_uverbs_attach_comp_cntr(struct call *call)
{
	const struct attach_comp_cntr_cmd *in = &call->in.attach_comp_cntr;
	struct comp_cntr *cntr = sim_call_object(call, OBJECT_COMP_CNTR, in->handle);
	struct qp *qp = sim_call_object(call, OBJECT_QP, in->qp_handle);

	if (!cntr || !qp)
		return EINVAL;
	sim_call_describe(call, "%u to QP %u for operations %#x", cntr->obj.index, qp->obj.index, in->ops);
	return sim_comp_cntr_attach(cntr, qp, in->ops);
}

int sim_uverbs_destroy_comp_cntr(struct call *call)
{
	struct comp_cntr *cntr = sim_call_object(call, OBJECT_COMP_CNTR, call->in.handle);

	if (!cntr)
		return EINVAL;
	sim_call_describe(call, "%u", cntr->obj.index);
	return sim_comp_cntr_destroy(cntr);
}
