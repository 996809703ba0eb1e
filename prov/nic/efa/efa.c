/* The back end for EFA cards: SRD and UD QPs, through libefa. Each QP has a CQ of its own. */
#include <arpa/inet.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/efadv.h>

#include "nic/nic.h"
#include "util/log.h"

#define UNKNOWN_AHN 0xffff
#define DEFAULT_RECV_WR 2048
#define SERVICE_LEVEL_LOW_LATENCY 8

struct efa_qp {
	struct srd_qp qp;
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cq;
	struct ibv_qp_ex *ibv_qp;
	bool unsolicited_write_recv, omits_source, reports_gids;
};

static struct efa_qp *to_efa_qp(struct srd_qp *qp)
{
	return container_of(qp, struct efa_qp, qp);
}

static bool describe(struct ibv_context *context, struct srd_card *card)
{
	struct efadv_device_attr efa;

	if (efadv_query_device(context, &efa, sizeof(efa)) || ibv_query_gid(context, 1, 0, &card->gid))
		return false;
	card->mtu = card->max_datagram = card->port.max_msg_sz;
	card->max_rdma_size = efa.max_rdma_size;
	card->max_inline = MIN(efa.inline_buf_size, SRD_MAX_INLINE);
	card->max_send_wr = MIN(efa.max_sq_wr, (uint32_t)card->dev_attr.max_qp_wr);
	card->max_recv_wr = efa.max_rq_wr;
	card->default_recv_wr = DEFAULT_RECV_WR;
	card->max_send_sge = MIN(efa.max_sq_sge, SRD_MAX_SEND_SGE);
	card->max_recv_sge = MIN(efa.max_rq_sge, SRD_MAX_RECV_SGE);
	card->has_rdma_read = efa.max_rdma_size && efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_READ;
	card->has_rdma_write = efa.max_rdma_size && efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE;
	card->unsolicited_write_recv = efa.device_caps & EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV;
	card->has_rnr_retry = efa.device_caps & EFADV_DEVICE_ATTR_CAPS_RNR_RETRY;
	return true;
}

static int create_ah(struct srd_nic *nic, const union ibv_gid *gid, struct srd_ah *ah)
{
	struct ibv_ah_attr ah_attr = { .grh.dgid = *gid, .is_global = 1, .port_num = 1 };
	struct efadv_ah_attr efa_attr;
	int error;

	ah->ibv_ah = ibv_create_ah(nic->pd, &ah_attr);
	if (!ah->ibv_ah) {
		error = errno;
		if (error == EINVAL)
			srd_warn(FI_LOG_AV,
				 "%s refuses the GID %s: either no card has it, or that card is in another "
				 "availability zone",
				 nic->card->device->name,
				 inet_ntop(AF_INET6, gid, (char[INET6_ADDRSTRLEN]){ 0 }, INET6_ADDRSTRLEN));
		return -error;
	}
	error = efadv_query_ah(ah->ibv_ah, &efa_attr, sizeof(efa_attr));
	if (error)
		ibv_destroy_ah(ah->ibv_ah);
	else
		ah->ahn = efa_attr.ahn;
	return -error;
}

static void destroy_ah(struct srd_ah *ah)
{
	ibv_destroy_ah(ah->ibv_ah);
}

/* Drivers before 2.1 cannot report the GID of a source that has no AH. Such a source's first packets name it anyway. */
static struct ibv_cq_ex *create_cq(struct srd_nic *nic, struct ibv_cq_init_attr_ex *common, struct efa_qp *efa)
{
	const uint64_t flags = efa->unsolicited_write_recv ? EFADV_WC_EX_WITH_IS_UNSOLICITED : 0;
	struct efadv_cq_init_attr efa_attr = { .wc_flags = flags | EFADV_WC_EX_WITH_SGID };
	struct ibv_cq_ex *cq = efadv_create_cq(nic->context, common, &efa_attr, sizeof(efa_attr));

	efa->reports_gids = cq;
	if (cq || (errno != EOPNOTSUPP && errno != EINVAL))
		return cq;
	efa_attr.wc_flags = flags;
	return efadv_create_cq(nic->context, common, &efa_attr, sizeof(efa_attr));
}

static int open_cq(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct efa_qp *efa)
{
	const uint64_t entries = (uint64_t)attr->max_send_wr + attr->max_recv_wr + attr->extra_cqe;
	struct ibv_cq_init_attr_ex common = { .cqe = MIN(entries, (uint64_t)nic->card->dev_attr.max_cqe),
					      .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM |
							  IBV_WC_EX_WITH_SRC_QP | IBV_WC_EX_WITH_SLID };

	/* Older cards have no completion events, and say so only by failing here. Their waiters poll. */
	common.channel = attr->notifies ? ibv_create_comp_channel(nic->context) : NULL;
	if (common.channel) {
		efa->cq = create_cq(nic, &common, efa);
		if (efa->cq) {
			efa->channel = common.channel;
			efa->qp.event_fd = efa->channel->fd;
			return fcntl(efa->channel->fd, F_SETFL, O_NONBLOCK) ? -errno : 0;
		}
		ibv_destroy_comp_channel(common.channel);
		common.channel = NULL;
	}
	efa->cq = create_cq(nic, &common, efa);
	return efa->cq ? 0 : -errno;
}

static struct ibv_qp *create_ibv_qp(struct srd_nic *nic, const struct srd_qp_init_attr *attr, const struct efa_qp *efa)
{
	const struct srd_card *card = nic->card;
	struct ibv_qp_init_attr_ex common = {
		.send_cq = ibv_cq_ex_to_cq(efa->cq),
		.recv_cq = ibv_cq_ex_to_cq(efa->cq),
		.cap = { attr->max_send_wr, attr->max_recv_wr, card->max_send_sge, attr->max_recv_sge,
			 card->max_inline },
		.qp_type = attr->datagram ? IBV_QPT_UD : IBV_QPT_DRIVER,
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = nic->pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};
	struct efadv_qp_init_attr efa_attr = {
		.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD,
		.flags = efa->unsolicited_write_recv ? EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV : 0,
		.sl = attr->low_latency ? SERVICE_LEVEL_LOW_LATENCY : 0,
	};
	struct ibv_qp *ibv_qp;

	if (attr->datagram)
		return ibv_create_qp_ex(nic->context, &common);
	if (attr->rdma && card->has_rdma_read)
		common.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ;
	if (attr->rdma && card->has_rdma_write)
		common.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	ibv_qp = efadv_create_qp_ex(nic->context, &common, &efa_attr, sizeof(efa_attr));
	if (ibv_qp || !efa_attr.sl)
		return ibv_qp;
	efa_attr.sl = 0;
	return efadv_create_qp_ex(nic->context, &common, &efa_attr, sizeof(efa_attr));
}

static int move_to_rts(struct ibv_qp *ibv_qp, const struct srd_card *card, const struct srd_qp_init_attr *attr)
{
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = attr->qkey };
	struct ibv_qp_attr rtr = { .qp_state = IBV_QPS_RTR };
	struct ibv_qp_attr rts = { .qp_state = IBV_QPS_RTS, .rnr_retry = attr->rnr_retries };
	const int retries = card->has_rnr_retry && !attr->datagram ? IBV_QP_RNR_RETRY : 0;

	return -(ibv_modify_qp(ibv_qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) ?:
			 ibv_modify_qp(ibv_qp, &rtr, IBV_QP_STATE)					    ?:
			 ibv_modify_qp(ibv_qp, &rts, IBV_QP_STATE | IBV_QP_SQ_PSN | retries));
}

static void destroy_qp(struct srd_qp *qp)
{
	struct efa_qp *efa = to_efa_qp(qp);

	if (efa->ibv_qp)
		ibv_destroy_qp(&efa->ibv_qp->qp_base);
	if (efa->cq)
		ibv_destroy_cq(ibv_cq_ex_to_cq(efa->cq));
	if (efa->channel)
		ibv_destroy_comp_channel(efa->channel);
	free(efa);
}

static int create_qp(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct srd_qp **qp)
{
	struct efa_qp *efa = calloc(1, sizeof(*efa));
	struct ibv_qp *ibv_qp;
	int error;

	if (!efa)
		return -ENOMEM;
	efa->qp = (struct srd_qp){ .ops = &srd_efa_ops, .event_fd = -1 };
	efa->unsolicited_write_recv = attr->unsolicited_write_recv;
	efa->omits_source = attr->omits_source;
	error = open_cq(nic, attr, efa);
	if (error)
		goto close;
	ibv_qp = create_ibv_qp(nic, attr, efa);
	if (!ibv_qp) {
		error = -errno;
		goto close;
	}
	efa->ibv_qp = ibv_qp_to_qp_ex(ibv_qp);
	efa->qp.qpn = ibv_qp->qp_num;
	error = move_to_rts(ibv_qp, nic->card, attr);
	if (error)
		goto close;
	*qp = &efa->qp;
	return 0;

close:
	destroy_qp(&efa->qp);
	return error;
}

/* libfabric's efa provider hands immediates to verbs as they are, with no byte swap, and so must we. */
static void build_wr(struct ibv_qp_ex *ibv_qp, struct srd_wr *wr)
{
	ibv_qp->wr_id = (uintptr_t)wr;
	ibv_qp->wr_flags = IBV_SEND_SIGNALED;
	if (wr->opcode == SRD_OPCODE_RDMA_READ)
		ibv_wr_rdma_read(ibv_qp, wr->rkey, wr->remote_addr);
	else if (wr->opcode == SRD_OPCODE_RDMA_WRITE && wr->has_imm)
		ibv_wr_rdma_write_imm(ibv_qp, wr->rkey, wr->remote_addr, wr->imm_data);
	else if (wr->opcode == SRD_OPCODE_RDMA_WRITE)
		ibv_wr_rdma_write(ibv_qp, wr->rkey, wr->remote_addr);
	else if (wr->has_imm)
		ibv_wr_send_imm(ibv_qp, wr->imm_data);
	else
		ibv_wr_send(ibv_qp);

	if (wr->is_inline)
		ibv_wr_set_inline_data(ibv_qp, as_pointer(wr->sg_list[0].addr), wr->sg_list[0].length);
	else
		ibv_wr_set_sge_list(ibv_qp, wr->num_sge, wr->sg_list);
	ibv_wr_set_ud_addr(ibv_qp, wr->ah->ibv_ah, wr->qpn, wr->qkey);
}

int srd_efa_post_send(struct srd_qp *qp, struct srd_wr *first)
{
	struct ibv_qp_ex *ibv_qp = to_efa_qp(qp)->ibv_qp;

	ibv_wr_start(ibv_qp);
	for (struct srd_wr *wr = first; wr; wr = wr->next)
		build_wr(ibv_qp, wr);
	return -ibv_wr_complete(ibv_qp);
}

int srd_efa_post_recv(struct srd_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad_wr)
{
	return -ibv_post_recv(&to_efa_qp(qp)->ibv_qp->qp_base, first, bad_wr);
}

void srd_efa_poll_read(struct srd_qp *qp, struct srd_wc *wc)
{
	const struct efa_qp *efa = to_efa_qp(qp);
	struct ibv_cq_ex *cq = efa->cq;
	const enum ibv_wc_opcode opcode = ibv_wc_read_opcode(cq);

	wc->wr = as_pointer(cq->wr_id);
	wc->status = unlikely(cq->status) ? ibv_wc_read_vendor_err(cq) : SRD_WC_SUCCESS;
	wc->opcode = SRD_OPCODE_SEND;
	if (!(opcode & IBV_WC_RECV))
		return;

	wc->opcode = opcode == IBV_WC_RECV_RDMA_WITH_IMM ? SRD_OPCODE_RECV_RDMA_IMM : SRD_OPCODE_RECV;
	if (wc->opcode == SRD_OPCODE_RECV_RDMA_IMM && efa->unsolicited_write_recv &&
	    efadv_wc_is_unsolicited(efadv_cq_from_ibv_cq_ex(cq)))
		wc->wr = NULL;
	wc->length = ibv_wc_read_byte_len(cq);
	wc->has_imm = ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM;
	wc->imm_data = wc->has_imm ? ibv_wc_read_imm_data(cq) : 0;
	if (efa->omits_source)
		return;
	wc->qpn = ibv_wc_read_src_qp(cq);
	wc->ahn = ibv_wc_read_slid(cq);
	wc->has_ah = wc->ahn != UNKNOWN_AHN;
	wc->has_gid = !wc->has_ah && efa->reports_gids && !efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(cq), &wc->gid);
}

bool srd_efa_poll_first(struct srd_qp *qp)
{
	return !ibv_start_poll(to_efa_qp(qp)->cq, &(struct ibv_poll_cq_attr){ 0 });
}

bool srd_efa_poll_next(struct srd_qp *qp)
{
	return !ibv_next_poll(to_efa_qp(qp)->cq);
}

void srd_efa_poll_end(struct srd_qp *qp)
{
	ibv_end_poll(to_efa_qp(qp)->cq);
}

size_t srd_efa_poll(struct srd_qp *qp, struct srd_wc *wcs, size_t capacity)
{
	size_t count = 0;

	if (!srd_efa_poll_first(qp))
		return 0;
	do
		srd_efa_poll_read(qp, &wcs[count++]);
	while (count < capacity && srd_efa_poll_next(qp));
	srd_efa_poll_end(qp);
	return count;
}

static void take_events(struct srd_qp *qp)
{
	struct ibv_cq *cq;
	void *context;

	while (!ibv_get_cq_event(to_efa_qp(qp)->channel, &cq, &context))
		ibv_ack_cq_events(cq, 1);
}

static void arm(struct srd_qp *qp)
{
	take_events(qp);
	ibv_req_notify_cq(ibv_cq_ex_to_cq(to_efa_qp(qp)->cq), 0);
}

/* The driver gives up on a card that does not answer, and from then on fails every command that needs the card. */
static bool is_lost(struct srd_qp *qp)
{
	struct ibv_qp *ibv_qp = &to_efa_qp(qp)->ibv_qp->qp_base;
	struct ibv_qp_attr attr;
	const int error = ibv_query_qp(ibv_qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){ 0 });

	if (error)
		return error == EIO || error == ENODEV || error == ETIME || error == ETIMEDOUT;
	return attr.qp_state != IBV_QPS_RTS;
}

static int refuse_send(struct srd_qp *qp, struct srd_wr *first)
{
	return -ENODEV;
}

static int refuse_recv(struct srd_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad_wr)
{
	*bad_wr = first;
	return -ENODEV;
}

static size_t poll_nothing(struct srd_qp *qp, struct srd_wc *wcs, size_t capacity)
{
	return 0;
}

static void stop(struct srd_qp *qp)
{
	static const struct srd_nic_ops stopped_ops = { .destroy_qp = destroy_qp,
							.post_send = refuse_send,
							.post_recv = refuse_recv,
							.poll = poll_nothing,
							.arm = take_events };
	struct efa_qp *efa = to_efa_qp(qp);

	if (!ibv_destroy_qp(&efa->ibv_qp->qp_base))
		efa->ibv_qp = NULL;
	qp->ops = &stopped_ops;
}

const struct srd_nic_ops srd_efa_ops = {
	.describe = describe,
	.create_ah = create_ah,
	.destroy_ah = destroy_ah,
	.create_qp = create_qp,
	.destroy_qp = destroy_qp,
	.post_send = srd_efa_post_send,
	.post_recv = srd_efa_post_recv,
	.poll = srd_efa_poll,
	.arm = arm,
	.is_lost = is_lost,
	.stop = stop,
};
