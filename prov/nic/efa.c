/* The driver for EFA cards: SRD and UD queue pairs, through libefa. Each queue has a CQ of its own. */
#include <errno.h>
#include <fcntl.h>
#include <infiniband/efadv.h>

#include "nic/nic.h"

#define UNKNOWN_ROUTE 0xffff
#define USUAL_RECEIVES 2048
#define SERVICE_LEVEL_LOW_LATENCY 8

struct efa_queue {
	struct queue queue;
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cq;
	struct ibv_qp_ex *qp;
	bool writes_without_receive, hides_senders;
};

static struct efa_queue *to_efa(struct queue *queue)
{
	return container_of(queue, struct efa_queue, queue);
}

static bool describe(struct ibv_context *context, struct card *card)
{
	struct efadv_device_attr efa;

	if (efadv_query_device(context, &efa, sizeof(efa)) || ibv_query_gid(context, 1, 0, &card->gid))
		return false;
	card->mtu = card->max_datagram = card->port.max_msg_sz;
	card->max_rdma_size = efa.max_rdma_size;
	card->max_inline = MIN(efa.inline_buf_size, NIC_MAX_INLINE);
	card->max_sends = MIN(efa.max_sq_wr, (uint32_t)card->verbs.max_qp_wr);
	card->max_receives = efa.max_rq_wr;
	card->usual_receives = USUAL_RECEIVES;
	card->max_send_spans = MIN(efa.max_sq_sge, NIC_MAX_SEND_SPANS);
	card->max_receive_spans = MIN(efa.max_rq_sge, NIC_MAX_RECEIVE_SPANS);
	card->reads = efa.max_rdma_size && efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ;
	card->writes = efa.max_rdma_size && efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE;
	card->writes_without_receive = efa.device_caps & EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV;
	card->limits_retries = efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RNR_RETRY;
	return true;
}

static int open_route(struct nic *nic, const union ibv_gid *gid, struct route *route)
{
	struct ibv_ah_attr wanted = { .grh.dgid = *gid, .is_global = 1, .port_num = 1 };
	struct efadv_ah_attr made;
	int error;

	route->ah = ibv_create_ah(nic->pd, &wanted);
	if (!route->ah)
		return -errno;
	error = efadv_query_ah(route->ah, &made, sizeof(made));
	if (error)
		ibv_destroy_ah(route->ah);
	else
		route->number = made.ahn;
	return -error;
}

static void close_route(struct route *route)
{
	ibv_destroy_ah(route->ah);
}

static int open_cq(struct nic *nic, const struct queue_wishes *wishes, struct efa_queue *efa)
{
	const uint64_t entries = (uint64_t)wishes->sends + wishes->receives + wishes->spare_completions;
	struct ibv_cq_init_attr_ex common = { .cqe = MIN(entries, (uint64_t)nic->card->verbs.max_cqe),
					      .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM |
							  IBV_WC_EX_WITH_SRC_QP | IBV_WC_EX_WITH_SLID };
	struct efadv_cq_init_attr own = { .wc_flags = EFADV_WC_EX_WITH_SGID };

	if (efa->writes_without_receive)
		own.wc_flags |= EFADV_WC_EX_WITH_IS_UNSOLICITED;
	/* Older cards cannot notify, and say so only here. Their waiters poll. */
	common.channel = wishes->notifies ? ibv_create_comp_channel(nic->context) : NULL;
	if (common.channel) {
		efa->cq = efadv_create_cq(nic->context, &common, &own, sizeof(own));
		if (efa->cq) {
			efa->channel = common.channel;
			efa->queue.event_fd = efa->channel->fd;
			return fcntl(efa->channel->fd, F_SETFL, O_NONBLOCK) ? -errno : 0;
		}
		ibv_destroy_comp_channel(common.channel);
		common.channel = NULL;
	}
	efa->cq = efadv_create_cq(nic->context, &common, &own, sizeof(own));
	return efa->cq ? 0 : -errno;
}

static struct ibv_qp *create_qp(struct nic *nic, const struct queue_wishes *wishes, const struct efa_queue *efa)
{
	const struct card *card = nic->card;
	struct ibv_qp_init_attr_ex common = {
		.send_cq = ibv_cq_ex_to_cq(efa->cq),
		.recv_cq = ibv_cq_ex_to_cq(efa->cq),
		.cap = { wishes->sends, wishes->receives, card->max_send_spans, wishes->receive_spans,
			 card->max_inline },
		.qp_type = wishes->datagram ? IBV_QPT_UD : IBV_QPT_DRIVER,
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = nic->pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};
	struct efadv_qp_init_attr own = {
		.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD,
		.flags = efa->writes_without_receive ? EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV : 0,
		.sl = wishes->low_latency ? SERVICE_LEVEL_LOW_LATENCY : 0,
	};
	struct ibv_qp *qp;

	if (wishes->datagram)
		return ibv_create_qp_ex(nic->context, &common);
	if (wishes->rdma && card->reads)
		common.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ;
	if (wishes->rdma && card->writes)
		common.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	qp = efadv_create_qp_ex(nic->context, &common, &own, sizeof(own));
	if (qp || !own.sl)
		return qp;
	own.sl = 0;
	return efadv_create_qp_ex(nic->context, &common, &own, sizeof(own));
}

static int bring_up(struct ibv_qp *qp, const struct card *card, const struct queue_wishes *wishes)
{
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = wishes->qkey };
	struct ibv_qp_attr receiving = { .qp_state = IBV_QPS_RTR };
	struct ibv_qp_attr sending = { .qp_state = IBV_QPS_RTS, .rnr_retry = wishes->rnr_retries };
	const int retries = card->limits_retries && !wishes->datagram ? IBV_QP_RNR_RETRY : 0;

	return -(ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) ?:
			 ibv_modify_qp(qp, &receiving, IBV_QP_STATE)					?:
			 ibv_modify_qp(qp, &sending, IBV_QP_STATE | IBV_QP_SQ_PSN | retries));
}

static void close_queue(struct queue *queue)
{
	struct efa_queue *efa = to_efa(queue);

	if (efa->qp)
		ibv_destroy_qp(&efa->qp->qp_base);
	if (efa->cq)
		ibv_destroy_cq(ibv_cq_ex_to_cq(efa->cq));
	if (efa->channel)
		ibv_destroy_comp_channel(efa->channel);
	free(efa);
}

static int open_queue(struct nic *nic, const struct queue_wishes *wishes, struct queue **queue)
{
	struct efa_queue *efa = calloc(1, sizeof(*efa));
	struct ibv_qp *qp;
	int error;

	if (!efa)
		return -ENOMEM;
	efa->queue = (struct queue){ .driver = &efa_driver, .event_fd = -1 };
	efa->writes_without_receive = wishes->writes_without_receive;
	efa->hides_senders = wishes->hides_senders;
	error = open_cq(nic, wishes, efa);
	if (error)
		goto close;
	qp = create_qp(nic, wishes, efa);
	if (!qp) {
		error = -errno;
		goto close;
	}
	efa->qp = ibv_qp_to_qp_ex(qp);
	efa->queue.number = qp->qp_num;
	error = bring_up(qp, nic->card, wishes);
	if (error)
		goto close;
	*queue = &efa->queue;
	return 0;

close:
	close_queue(&efa->queue);
	return error;
}

/* libfabric's efa provider hands immediates to verbs as they are, with no byte swap, and so must we. */
static void build(struct ibv_qp_ex *qp, struct nic_request *request)
{
	qp->wr_id = (uintptr_t)request;
	qp->wr_flags = IBV_SEND_SIGNALED;
	if (request->op == NIC_READ)
		ibv_wr_rdma_read(qp, request->remote_key, request->remote_address);
	else if (request->op == NIC_WRITE && request->has_immediate)
		ibv_wr_rdma_write_imm(qp, request->remote_key, request->remote_address, request->immediate);
	else if (request->op == NIC_WRITE)
		ibv_wr_rdma_write(qp, request->remote_key, request->remote_address);
	else if (request->has_immediate)
		ibv_wr_send_imm(qp, request->immediate);
	else
		ibv_wr_send(qp);

	if (request->is_inline)
		ibv_wr_set_inline_data(qp, as_pointer(request->spans[0].addr), request->spans[0].length);
	else
		ibv_wr_set_sge_list(qp, request->span_count, request->spans);
	ibv_wr_set_ud_addr(qp, request->route->ah, request->qpn, request->qkey);
}

int efa_post(struct queue *queue, struct nic_request *first)
{
	struct ibv_qp_ex *qp = to_efa(queue)->qp;

	ibv_wr_start(qp);
	for (struct nic_request *request = first; request; request = request->next)
		build(qp, request);
	return -ibv_wr_complete(qp);
}

int efa_post_receives(struct queue *queue, struct ibv_recv_wr *first, struct ibv_recv_wr **refused)
{
	return -ibv_post_recv(&to_efa(queue)->qp->qp_base, first, refused);
}

void efa_poll_read(struct queue *queue, struct nic_completion *completion)
{
	const struct efa_queue *efa = to_efa(queue);
	struct ibv_cq_ex *cq = efa->cq;
	const enum ibv_wc_opcode opcode = ibv_wc_read_opcode(cq);

	completion->request = as_pointer(cq->wr_id);
	completion->status = unlikely(cq->status) ? ibv_wc_read_vendor_err(cq) : NIC_OK;
	completion->op = NIC_SEND;
	if (!(opcode & IBV_WC_RECV))
		return;

	completion->op = opcode == IBV_WC_RECV_RDMA_WITH_IMM ? NIC_WRITTEN : NIC_RECEIVE;
	if (completion->op == NIC_WRITTEN && efa->writes_without_receive &&
	    efadv_wc_is_unsolicited(efadv_cq_from_ibv_cq_ex(cq)))
		completion->request = NULL;
	completion->length = ibv_wc_read_byte_len(cq);
	completion->has_immediate = ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM;
	completion->immediate = completion->has_immediate ? ibv_wc_read_imm_data(cq) : 0;
	if (efa->hides_senders)
		return;
	completion->qpn = ibv_wc_read_src_qp(cq);
	completion->route_number = ibv_wc_read_slid(cq);
	completion->has_route = completion->route_number != UNKNOWN_ROUTE;
	completion->has_gid =
		!completion->has_route && !efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(cq), &completion->gid);
}

bool efa_poll_first(struct queue *queue)
{
	return !ibv_start_poll(to_efa(queue)->cq, &(struct ibv_poll_cq_attr){ 0 });
}

bool efa_poll_next(struct queue *queue)
{
	return !ibv_next_poll(to_efa(queue)->cq);
}

void efa_poll_end(struct queue *queue)
{
	ibv_end_poll(to_efa(queue)->cq);
}

size_t efa_poll(struct queue *queue, struct nic_completion *completions, size_t capacity)
{
	size_t count = 0;

	if (!efa_poll_first(queue))
		return 0;
	do
		efa_poll_read(queue, &completions[count++]);
	while (count < capacity && efa_poll_next(queue));
	efa_poll_end(queue);
	return count;
}

static void arm(struct queue *queue)
{
	const struct efa_queue *efa = to_efa(queue);
	struct ibv_cq *cq;
	void *context;

	while (!ibv_get_cq_event(efa->channel, &cq, &context))
		ibv_ack_cq_events(cq, 1);
	ibv_req_notify_cq(ibv_cq_ex_to_cq(efa->cq), 0);
}

const struct nic_driver efa_driver = {
	.describe = describe,
	.open_route = open_route,
	.close_route = close_route,
	.open_queue = open_queue,
	.close_queue = close_queue,
	.post = efa_post,
	.post_receives = efa_post_receives,
	.poll = efa_poll,
	.arm = arm,
};
