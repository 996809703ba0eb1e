/* Commands on memory regions: host memory, and accelerator memory by pointer or by dmabuf. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>

#include "accel/accel.h"
#include "device/memory.h"
#include "uverbs/call.h"

void registration_facts(struct call *call, struct command_facts *facts)
{
	struct srdlab_accel_buffer buffer;

	if (facts->verb == VERB_reg_mr) {
		facts->size = call->in.reg_mr.length;
		facts->accelerator = srdlab_accel_find(call->in.reg_mr.start, &buffer);
	} else if (facts->verb == VERB_reg_dmabuf_mr) {
		facts->size = call->in.reg_dmabuf_mr.length;
		facts->accelerator = true;
	} else {
		return;
	}
	call_describe(call, "%lu bytes%s", facts->size, facts->accelerator ? " of accelerator memory" : "");
}

static int check_range(const struct call *call, const struct pd *pd, uint64_t start, const struct mr_range *range)
{
	if (!pd || !range->length || start + range->length < start ||
	    (start ^ range->iova) % call->engine->fabric->page_size)
		return EINVAL;
	return mr_check_access(call->card, range->access);
}

static int finish_registration(struct call *call, struct pd *pd, const struct mr_range *range)
{
	struct mr *mr;
	const int error = mr_create(call->engine, call->file->context, pd, range, &mr);

	if (error)
		return error;
	call->out.mr.mr_handle = handle_of(call->card, &mr->slot);
	call->out.mr.lkey = mr->lkey;
	call->out.mr.rkey = mr->lkey ^ RKEY_TAG;
	call_describe(call, "%lu bytes, lkey %#x", range->length, call->out.mr.lkey);
	return 0;
}

int command_reg_mr(struct call *call)
{
	const struct ib_uverbs_reg_mr *in = &call->in.reg_mr;
	struct pd *pd = call_object(call, OBJECT_PD, in->pd_handle);
	struct mr_range range = {
		.iova = in->hca_va, .length = in->length, .address = in->start, .access = in->access_flags
	};
	struct srdlab_accel_buffer buffer;
	const int error = check_range(call, pd, in->start, &range);

	if (error)
		return error;
	if (srdlab_accel_find(in->start, &buffer)) {
		if (in->start + in->length > buffer.address + buffer.mapped_size)
			return EFAULT;
		range.address = buffer.backing + (in->start - buffer.address);
	} else if (!memory_is_pinnable(in->start, in->length, in->access_flags & IBV_ACCESS_LOCAL_WRITE)) {
		return EFAULT;
	}
	return finish_registration(call, pd, &range);
}

int command_reg_dmabuf_mr(struct call *call)
{
	const struct dmabuf_request *in = &call->in.reg_dmabuf_mr;
	const uint64_t lead = in->offset % call->engine->fabric->page_size;
	struct pd *pd = call_object(call, OBJECT_PD, in->pd_handle);
	struct mr_range range = { .iova = in->iova, .length = in->length, .access = in->access, .owns_mapping = true };
	void *mapping;
	int error = check_range(call, pd, in->offset, &range);

	if (!error)
		error = srdlab_accel_map_dmabuf(in->fd, in->offset - lead, lead + in->length, &mapping);
	if (error)
		return error;
	range.address = (uintptr_t)mapping + lead;
	error = finish_registration(call, pd, &range);
	if (error)
		munmap(mapping, lead + in->length);
	return error;
}

int command_query_mr(struct call *call)
{
	return call_object(call, OBJECT_MR, call->in.handle) ? 0 : EINVAL;
}

int command_dereg_mr(struct call *call)
{
	struct mr *mr = call_object(call, OBJECT_MR, call->in.handle);

	if (!mr)
		return EINVAL;
	call_describe(call, "lkey %#x", load_relaxed(&mr->lkey));
	mr_destroy(call->engine, call->card, mr);
	return 0;
}
