/* Commands on completion channels, CQs and QPs. The device's descriptor is the memfd, so an mmap key is an offset. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <sys/socket.h>
#include <unistd.h>

#include "device/refusal.h"
#include "uverbs/call.h"
#include "uverbs/peer_memory.h"

#define QUERYABLE \
	(IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY | IBV_QP_SQ_PSN | IBV_QP_CAP | IBV_QP_RNR_RETRY)

int sim_uverbs_create_comp_channel(struct call *call)
{
	int ends[2], error;

	/* A socket, since writing to a pipe whose reader is gone would raise SIGPIPE. */
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
		return errno;
	error = sim_uverbs_file_add(call->engine, ends[0], NULL, ends[1]);
	if (error) {
		close(ends[0]);
		close(ends[1]);
	}
	call->out.channel.fd = ends[0];
	return error;
}

static int pin_cq_memory(const struct call *call, struct cq_config *config)
{
	const struct uverbs_buffer *buffer = &call->in.create_cq.buffer;
	const uint64_t size = (uint64_t)config->entries * config->sub_count * config->entry_size;

	if (!call->card->profile.cq_external_memory)
		return sim_refuse(EOPNOTSUPP, "the card lacks cq_external_memory");
	if (buffer->type != UVERBS_BUFFER_DMABUF)
		return sim_refuse(EOPNOTSUPP, "the model takes a CQ's external memory only as a dmabuf");
	if (!size || buffer->length < size)
		return sim_refuse(EINVAL, "the external memory is too small for the CQ");
	return sim_dmabuf_pin(buffer->fd, buffer->address, buffer->length, &config->external);
}

static void describe_cq(struct call *call, const struct cq *cq)
{
	const uint64_t key = sim_array_offset(&call->card->cq_memory, cq->obj.index);
	const uint64_t page_size = call->engine->fabric->page_size;
	const bool external = cq->external.start;

	call->out.cq.cq_handle = sim_object_handle(call->card, &cq->obj);
	call->out.cq.cqe = cq->depth;
	/* With external memory, the driver gives the program nothing to map, not even the doorbell. */
	if (!external)
		call->driver_out.cq = (struct efa_cq_resp){
			.mask = EFA_CQ_HAS_DOORBELL,
			.doorbell_key = key,
			.ring_key = key + page_size,
			.ring_size = align_up(sim_cq_ring_size(cq), page_size),
		};
	call->driver_out.cq.index = cq->obj.index;
	sim_call_describe(call, "%u of %u entries%s", cq->obj.index, cq->depth, external ? " in external memory" : "");
}

int sim_uverbs_create_cq(struct call *call)
{
	const struct srdlab_profile *profile = &call->card->profile;
	const struct create_cq_cmd *in = &call->in.create_cq;
	const struct efa_cq_cmd *efa = &call->driver_in.cq;
	const struct uverbs_file *channel = sim_uverbs_file_find(in->legacy.comp_channel);
	const uint8_t offered =
		EFA_CQ_WITH_CHANNEL | EFA_CQ_WITH_SGID | (profile->request_id_64 ? EFA_CQ_REQUEST_ID_64 : 0);
	struct cq_config config = {
		.entries = in->legacy.cqe,
		.entry_size = efa->entry_size,
		.sub_count = efa->sub_cqs,
		.with_sgid = efa->flags & EFA_CQ_WITH_SGID,
		.event_fd = channel ? channel->event_fd : -1,
		.channel_fd = in->legacy.comp_channel,
		.user_handle = in->legacy.user_handle,
		.request_id_64 = efa->flags & EFA_CQ_REQUEST_ID_64,
	};
	struct cq *cq;
	int error;

	if (config.channel_fd >= 0 && config.event_fd < 0)
		return EBADF;
	if (in->flags)
		return EOPNOTSUPP;
	if (efa->mask || (efa->flags & ~offered) || in->legacy.comp_vector >= profile->comp_vectors)
		return EINVAL;
	error = in->has_buffer ? pin_cq_memory(call, &config) : 0;
	if (!error)
		error = sim_cq_create(call->engine, call->file->context, &config, &cq);
	if (error) {
		sim_external_memory_release(&config.external);
		return error;
	}
	describe_cq(call, cq);
	return 0;
}

int sim_uverbs_destroy_cq(struct call *call)
{
	struct cq *cq = sim_call_object(call, OBJECT_CQ, call->in.destroy_cq.cq_handle);

	if (!cq)
		return EINVAL;
	sim_call_describe(call, "%u", cq->obj.index);
	return sim_cq_destroy(call->engine, call->card, cq, &call->out.cq_events.comp_events_reported);
}

static void describe_qp(struct call *call, const struct qp *qp)
{
	const uint64_t key = sim_array_offset(&call->card->qp_memory, qp->obj.index);
	const uint64_t page_size = call->engine->fabric->page_size;

	call->out.qp = (struct ib_uverbs_create_qp_resp){
		.qp_handle = sim_object_handle(call->card, &qp->obj),
		.qpn = qp->obj.index,
		.max_send_wr = qp->limits.send_wr,
		.max_recv_wr = qp->limits.recv_wr,
		.max_send_sge = qp->limits.send_sge,
		.max_recv_sge = qp->limits.recv_sge,
		.max_inline_data = qp->limits.inline_data,
	};
	call->driver_out.qp = (struct efa_qp_resp){
		.sq_doorbell_key = key,
		.sq_doorbell_offset = offsetof(struct qp_doorbells, sq),
		.rq_doorbell_key = key,
		.rq_doorbell_offset = offsetof(struct qp_doorbells, rq),
		.sq_ring_key = key + page_size,
		.rq_ring_key = key + call->card->rq_offset,
		.rq_ring_size = align_up(qp->rq_depth * sizeof(struct rx_desc), page_size),
		.send_sub_cq = qp->send_sub_cq,
		.recv_sub_cq = qp->recv_sub_cq,
	};
	sim_call_describe(call, "%u, %s", qp->obj.index, qp->datagram ? "UD" : "SRD");
}

int sim_uverbs_create_qp(struct call *call)
{
	const struct ib_uverbs_create_qp *in = &call->in.create_qp;
	const struct efa_qp_cmd *efa = &call->driver_in.qp;
	struct pd *pd = sim_call_object(call, OBJECT_PD, in->pd_handle);
	const struct qp_config config = {
		.send_cq = sim_call_object(call, OBJECT_CQ, in->send_cq_handle),
		.recv_cq = sim_call_object(call, OBJECT_CQ, in->recv_cq_handle),
		.limits = { in->max_send_wr, in->max_recv_wr, in->max_send_sge, in->max_recv_sge, in->max_inline_data },
		.sq_ring_size = efa->sq_ring_size,
		.rq_ring_size = efa->rq_ring_size,
		.datagram = in->qp_type == IBV_QPT_UD,
		.unsolicited_write_recv = efa->flags & EFA_QP_UNSOLICITED_WRITE_RECV,
		.request_id_64 = efa->flags & EFA_QP_REQUEST_ID_64,
		.user_handle = in->user_handle,
	};
	struct qp *qp;
	int error;

	if (!pd || !config.send_cq || !config.recv_cq || efa->mask)
		return EINVAL;
	if (in->is_srq || (efa->flags & ~(EFA_QP_UNSOLICITED_WRITE_RECV | EFA_QP_REQUEST_ID_64)) ||
	    (!config.datagram && (in->qp_type != EFA_QP_TYPE_DRIVER || efa->driver_type)))
		return EOPNOTSUPP;
	error = sim_qp_create(call->engine, call->file->context, pd, &config, &qp);
	if (!error)
		describe_qp(call, qp);
	return error;
}

int sim_uverbs_modify_qp(struct call *call)
{
	static const char *const states[] = { "RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERR" };
	const struct ib_uverbs_modify_qp *in = &call->in.modify_qp;
	struct qp *qp = sim_call_object(call, OBJECT_QP, in->qp_handle);
	const struct qp_change change = {
		.mask = in->attr_mask,
		.state = in->qp_state,
		.current_state = in->cur_qp_state,
		.port = in->port_num,
		.pkey_index = in->pkey_index,
		.qkey = in->qkey,
		.sq_psn = in->sq_psn,
		.rnr_retry = in->rnr_retry,
	};
	int error;

	if (!qp)
		return EINVAL;
	error = sim_qp_modify(call->engine, qp, &change);
	sim_call_describe(call, "%u %s %s", qp->obj.index, error ? "in" : "to", states[load_relaxed(&qp->state)]);
	call->modified = qp;
	return error;
}

int sim_uverbs_query_qp(struct call *call)
{
	const struct qp *qp = sim_call_object(call, OBJECT_QP, call->in.query_qp.qp_handle);

	if (!qp)
		return EINVAL;
	if (call->in.query_qp.attr_mask & ~QUERYABLE)
		return EOPNOTSUPP;
	call->out.qp_attributes = (struct ib_uverbs_query_qp_resp){
		.qp_state = load_relaxed(&qp->state),
		.qkey = load_relaxed(&qp->qkey),
		.sq_psn = qp->sq_psn,
		.rnr_retry = qp->rnr_retry,
		.port_num = 1,
		.max_send_wr = qp->limits.send_wr,
		.max_recv_wr = qp->limits.recv_wr,
		.max_send_sge = qp->limits.send_sge,
		.max_recv_sge = qp->limits.recv_sge,
		.max_inline_data = qp->limits.inline_data,
	};
	return 0;
}

int sim_uverbs_destroy_qp(struct call *call)
{
	struct qp *qp = sim_call_object(call, OBJECT_QP, call->in.destroy_qp.qp_handle);

	if (!qp)
		return EINVAL;
	sim_call_describe(call, "%u", qp->obj.index);
	sim_qp_destroy(call->engine, qp);
	return 0;
}
