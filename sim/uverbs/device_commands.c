/* Commands on the device itself, on protection domains and on address handles. */
#include <endian.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <sys/eventfd.h>

#include "uverbs/call.h"

#define PHYS_STATE_LINK_UP 5

int sim_uverbs_open_device(struct call *call)
{
	const struct srdlab_profile *profile = &call->card->profile;
	const uint32_t required =
		(profile->max_tx_batch ? EFA_COMP_TX_BATCH : 0) | (profile->min_sq_wr ? EFA_COMP_MIN_SQ_WR : 0);
	int async_fd, error;

	if (required & ~call->driver_in.context.comp_mask)
		return EOPNOTSUPP;
	error = sim_context_create(call->engine, call->card, 0, &call->file->context);
	if (error)
		return error;
	/* The driver raises no asynchronous events, so this never becomes readable. */
	async_fd = eventfd(0, EFD_CLOEXEC);
	if (async_fd < 0) {
		error = errno;
		sim_context_destroy(call->engine, call->file->context);
		call->file->context = NULL;
		return error;
	}

	call->file->file_id = call->file->context->file_id;
	call->out.context.async_fd = async_fd;
	call->out.context.num_comp_vectors = profile->comp_vectors;
	call->driver_out.context = (struct efa_context_resp){
		.udata_commands = EFA_UDATA_QUERY_DEVICE | EFA_UDATA_CREATE_AH,
		.sub_cqs = profile->sub_cqs,
		.inline_size = profile->inline_size,
		.inline_size_ex = profile->inline_size_ex,
		.max_llq_size = profile->max_llq_size,
		.max_tx_batch = profile->max_tx_batch,
		.min_sq_wr = profile->min_sq_wr,
	};
	return 0;
}

static uint32_t capabilities(const struct srdlab_profile *profile)
{
	return EFA_CAP_CQ_WITH_SGID | (profile->rdma_read ? EFA_CAP_RDMA_READ : 0) |
	       (profile->rdma_write ? EFA_CAP_RDMA_WRITE : 0) | (profile->rnr_retry ? EFA_CAP_RNR_RETRY : 0) |
	       (profile->cq_notifications ? EFA_CAP_CQ_NOTIFICATIONS : 0) |
	       (profile->in_order_128 ? EFA_CAP_IN_ORDER_128 : 0) |
	       (profile->unsolicited_write_recv ? EFA_CAP_UNSOLICITED_WRITE_RECV : 0) |
	       (profile->cq_external_memory ? EFA_CAP_CQ_EXTERNAL_MEMORY : 0) |
	       (profile->comp_counters ? EFA_CAP_COMP_CNTR : 0) | (profile->request_id_64 ? EFA_CAP_REQUEST_ID_64 : 0);
}

int sim_uverbs_query_device(struct call *call)
{
	const struct srdlab_profile *profile = &call->card->profile;

	call->out.device.base = (struct ib_uverbs_query_device_resp){
		.node_guid = htobe64(sim_card_guid(call->card)),
		.max_mr_size = profile->max_mr_size,
		.page_size_cap = 0xfffff000,
		.vendor_id = EFA_VENDOR_ID,
		.vendor_part_id = profile->device_id,
		.hw_ver = profile->device_id,
		.max_qp = profile->max_qp,
		.max_qp_wr = MIN(profile->max_sq_wr, profile->max_rq_wr),
		.max_sge = MIN(profile->max_sq_sge, profile->max_rq_sge),
		.max_sge_rd = profile->rdma_read || profile->rdma_write,
		.max_cq = profile->max_cq,
		.max_cqe = profile->max_cqe,
		.max_mr = profile->max_mr,
		.max_pd = profile->max_pd,
		.max_ah = profile->max_ah,
		.max_pkeys = 1,
		.phys_port_cnt = 1,
	};
	call->driver_out.device = (struct efa_device_resp){
		.max_sq_wr = profile->max_sq_wr,
		.max_rq_wr = profile->max_rq_wr,
		.max_sq_sge = profile->max_sq_sge,
		.max_rq_sge = profile->max_rq_sge,
		.max_rdma_size = profile->max_rdma_size,
		.capabilities = capabilities(profile),
	};
	return 0;
}

int sim_uverbs_query_port(struct call *call)
{
	enum { X1 = 1, X4 = 2, X8 = 4, X12 = 8 };
	enum { SDR = 1, DDR = 2, FDR10 = 8, EDR = 32, HDR = 64, NDR = 128, XDR = 256 };
	static const struct {
		uint16_t gbps, width, speed;
	} links[] = {
		{ 1600, X8, XDR }, { 800, X8, NDR }, { 400, X8, HDR }, { 200, X4, HDR },  { 120, X12, FDR10 }, { 100, X4, EDR }, { 60, X12, DDR },
		{ 50, X1, HDR },  { 40, X4, FDR10 }, { 30, X12, SDR },	  { 0, X1, EDR },
	}, *link = links;

	if (call->in.query_port.port_num != 1)
		return EINVAL;
	while (link->gbps > call->card->profile.link_gbps)
		link++;
	call->out.port.active_speed = link->speed;
	call->out.port.legacy = (struct ib_uverbs_query_port_resp){
		.state = IBV_PORT_ACTIVE,
		.phys_state = PHYS_STATE_LINK_UP,
		.max_mtu = IBV_MTU_4096,
		.active_mtu = IBV_MTU_4096,
		.max_msg_sz = call->card->profile.mtu,
		.gid_tbl_len = 1,
		.pkey_tbl_len = 1,
		.lmc = 1,
		.max_vl_num = 1,
		.active_width = link->width,
		.active_speed = MIN(link->speed, NDR),
	};
	return 0;
}

int sim_uverbs_alloc_pd(struct call *call)
{
	struct pd *pd;
	const int error = sim_pd_create(call->engine, call->file->context, &pd);

	if (error)
		return error;
	call->out.handle = sim_object_handle(call->card, &pd->obj);
	call->driver_out.number.number = pd->obj.index;
	return 0;
}

int sim_uverbs_dealloc_pd(struct call *call)
{
	struct pd *pd = sim_call_object(call, OBJECT_PD, call->in.handle);

	if (!pd)
		return EINVAL;
	/* A forked child's exit handlers must not take the parent's PD with them. */
	return load_relaxed(&pd->obj.owner) == call->engine->number ? sim_pd_destroy(call->engine, call->card, pd) : 0;
}

int sim_uverbs_create_ah(struct call *call)
{
	const struct ib_uverbs_ah_attr *attributes = &call->in.create_ah.attr;
	struct pd *pd = sim_call_object(call, OBJECT_PD, call->in.create_ah.pd_handle);
	struct ah *ah;
	int error;

	if (!pd || attributes->port_num != 1 || !attributes->is_global || attributes->grh.sgid_index)
		return EINVAL;
	error = sim_ah_create(call->engine, call->file->context, pd, attributes->grh.dgid, &ah);
	if (error)
		return error;
	call->out.handle = sim_object_handle(call->card, &ah->obj);
	call->driver_out.number.number = ah->obj.index;
	sim_call_describe(call, "%u for node %u", ah->obj.index, call->engine->model->cards[ah->card].node);
	return 0;
}

int sim_uverbs_destroy_ah(struct call *call)
{
	struct ah *ah = sim_call_object(call, OBJECT_AH, call->in.handle);

	if (!ah)
		return EINVAL;
	sim_call_describe(call, "%u", ah->obj.index);
	sim_ah_destroy(call->engine, call->card, ah);
	return 0;
}
