/* Commands on memory regions: host memory, and accelerator memory by pointer or by dmabuf. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <sys/mman.h>

#include "device/mappings.h"
#include "device/refusal.h"
#include "uverbs/call.h"
#include "uverbs/peer_memory.h"

/* NVIDIA's driver pins accelerator memory in pages of this size. */
#define PEER_PAGE_SIZE (64 << 10)

void sim_uverbs_describe_registration(struct call *call, struct command_info *info)
{
	struct peer_memory peer;

	if (info->verb == VERB_reg_mr) {
		info->size = call->in.reg_mr.length;
		info->accelerator = sim_peer_memory_find(call->in.reg_mr.start, &peer);
	} else if (info->verb == VERB_reg_dmabuf_mr) {
		info->size = call->in.reg_dmabuf_mr.length;
		info->accelerator = true;
	} else {
		return;
	}
	sim_call_describe(call, "%lu bytes%s", info->size, info->accelerator ? " of accelerator memory" : "");
}

static int check_range(const struct call *call, const struct pd *pd, uint64_t start, const struct mr_range *range)
{
	if (!pd || !range->length || start + range->length < start ||
	    (start ^ range->iova) % call->engine->fabric->page_size)
		return EINVAL;
	return sim_mr_check_access(call->card, range->access);
}

static int finish_registration(struct call *call, struct pd *pd, const struct mr_range *range)
{
	struct mr *mr;
	const int error = sim_mr_create(call->engine, call->file->context, pd, range, &mr);

	if (error)
		return error;
	call->out.mr.mr_handle = sim_object_handle(call->card, &mr->obj);
	call->out.mr.lkey = mr->lkey;
	call->out.mr.rkey = mr->lkey ^ RKEY_TAG;
	sim_call_describe(call, "%lu bytes, lkey %#x", range->length, call->out.mr.lkey);
	return 0;
}

int sim_uverbs_reg_mr(struct call *call)
{
	const struct ib_uverbs_reg_mr *in = &call->in.reg_mr;
	struct pd *pd = sim_call_object(call, OBJECT_PD, in->pd_handle);
	struct mr_range range = {
		.iova = in->hca_va, .length = in->length, .address = in->start, .access = in->access_flags
	};
	struct peer_memory peer;
	const int error = check_range(call, pd, in->start, &range);

	if (error)
		return error;
	if (sim_peer_memory_find(in->start, &peer)) {
		if (in->start + in->length > peer.address + peer.size)
			return sim_refuse(EFAULT, "the range goes beyond its accelerator allocation");
		range.address = peer.backing + (in->start - peer.address);
		range.page_size = PEER_PAGE_SIZE;
		return finish_registration(call, pd, &range);
	}
	range.is_host_memory = true;
	range.page_size = sim_mappings_pin_size(in->start, in->length, in->access_flags & IBV_ACCESS_LOCAL_WRITE);
	if (!range.page_size)
		return sim_refuse(EFAULT, "the range is not all mapped, or its protection forbids the access");
	/* The card's table has one size of page for an MR, and each must start where a page of the iova does. */
	if ((in->start ^ range.iova) % range.page_size)
		range.page_size = 0;
	return finish_registration(call, pd, &range);
}

int sim_uverbs_reg_dmabuf_mr(struct call *call)
{
	const struct dmabuf_cmd *in = &call->in.reg_dmabuf_mr;
	const uint64_t lead = in->offset % call->engine->fabric->page_size;
	struct pd *pd = sim_call_object(call, OBJECT_PD, in->pd_handle);
	struct mr_range range = { .iova = in->iova, .length = in->length, .access = in->access, .owns_mapping = true };
	void *mapping;
	int error = check_range(call, pd, in->offset, &range);

	if (!error)
		error = sim_dmabuf_map(in->fd, in->offset - lead, lead + in->length, &mapping);
	if (error)
		return error;
	range.address = (uintptr_t)mapping + lead;
	range.page_size = PEER_PAGE_SIZE;
	error = finish_registration(call, pd, &range);
	if (error)
		munmap(mapping, lead + in->length);
	return error;
}

int sim_uverbs_query_mr(struct call *call)
{
	return sim_call_object(call, OBJECT_MR, call->in.handle) ? 0 : EINVAL;
}

int sim_uverbs_dereg_mr(struct call *call)
{
	struct mr *mr = sim_call_object(call, OBJECT_MR, call->in.handle);

	if (!mr)
		return EINVAL;
	sim_call_describe(call, "lkey %#x", load_relaxed(&mr->lkey));
	sim_mr_destroy(call->engine, call->card, mr);
	return 0;
}
