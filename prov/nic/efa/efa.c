/* The back end for EFA cards: their limits, AHs, and SRD and UD QPs. */
#include "nic/efa/efa.h"

#include <arpa/inet.h>
#include <errno.h>
#include <infiniband/efadv.h>

#include "util/log.h"
#include "util/tunables.h"

#define DEFAULT_RECV_WR 2048
#define SERVICE_LEVEL_LOW_LATENCY 8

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

static struct ibv_qp_cap cap_of(const struct srd_card *card, const struct srd_qp_init_attr *attr)
{
	return (struct ibv_qp_cap){ attr->max_send_wr, attr->max_recv_wr, card->max_send_sge, attr->max_recv_sge,
				    card->max_inline };
}

static struct ibv_qp *create_ibv_qp(struct srd_nic *nic, const struct srd_qp_init_attr *attr, const struct efa_qp *efa)
{
	const struct srd_card *card = nic->card;
	struct ibv_qp_init_attr_ex common = {
		.send_cq = ibv_cq_ex_to_cq(efa->cq->ibv_cq),
		.recv_cq = ibv_cq_ex_to_cq(efa->cq->ibv_cq),
		.cap = cap_of(card, attr),
		.qp_type = attr->datagram ? IBV_QPT_UD : IBV_QPT_DRIVER,
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = nic->pd,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};
	struct efadv_qp_init_attr efa_attr = {
		.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD,
		.flags = attr->unsolicited_write_recv ? EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV : 0,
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

static int modify(struct efa_qp *efa, struct ibv_qp_attr attr, int mask)
{
	return -ibv_modify_qp(&efa->ibv_qp->qp_base, &attr, mask);
}

static int move_to(struct efa_qp *efa, enum ibv_qp_state state)
{
	return modify(efa, (struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

static int move_to_rts(struct efa_qp *efa)
{
	const struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = efa->qkey };
	const struct ibv_qp_attr rts = { .qp_state = IBV_QPS_RTS, .rnr_retry = efa->rnr_retries };

	return modify(efa, init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY) ?:
		       move_to(efa, IBV_QPS_RTR)					       ?:
		       modify(efa, rts, IBV_QP_STATE | IBV_QP_SQ_PSN | (efa->limits_rnr ? IBV_QP_RNR_RETRY : 0));
}

static void take_off_card(struct efa_qp *efa)
{
	const bool is_destroyed = efa->ibv_qp && !ibv_destroy_qp(&efa->ibv_qp->qp_base);

	srd_efa_cq_remove_qp(efa, is_destroyed || !efa->ibv_qp);
	if (is_destroyed)
		efa->ibv_qp = NULL;
}

static void destroy_qp(struct srd_qp *qp)
{
	struct efa_qp *efa = srd_to_efa_qp(qp);

	if (efa->cq) {
		take_off_card(efa);
		srd_efa_cq_leave(efa);
	}
	srd_efa_rings_close_qp(efa);
	free(efa);
}

static int open_qp(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct efa_qp *efa)
{
	const struct ibv_qp_cap cap = cap_of(nic->card, attr);
	struct ibv_qp *ibv_qp = create_ibv_qp(nic, attr, efa);

	if (!ibv_qp)
		return -errno;
	efa->ibv_qp = ibv_qp_to_qp_ex(ibv_qp);
	efa->qp.qpn = ibv_qp->qp_num;
	efa->qp.drives_rings = efa->cq->ring.entries;
	return (efa->qp.drives_rings ? srd_efa_rings_open_qp(efa, &cap) : 0) ?:
		       srd_efa_cq_add_qp(efa)				     ?:
									       move_to_rts(efa);
}

static int create_qp_on_path(struct srd_nic *nic, const struct srd_qp_init_attr *attr, bool wants_rings,
			     struct srd_qp **qp)
{
	struct efa_qp *efa = malloc(sizeof(*efa));
	int error;

	if (!efa)
		return -ENOMEM;
	*efa = (struct efa_qp){ .qp = { .ops = &srd_efa_ops, .event_fd = -1 },
				.omits_source = attr->omits_source,
				.limits_rnr = nic->card->has_rnr_retry && !attr->datagram,
				.rnr_retries = attr->rnr_retries,
				.qkey = attr->qkey,
				.parked_end = &efa->first_parked,
				.has_completions = attr->has_completions,
				.owner = attr->owner };
	error = srd_efa_cq_join(nic, attr, wants_rings, efa) ?: open_qp(nic, attr, efa);
	if (error)
		destroy_qp(&efa->qp);
	else
		*qp = &efa->qp;
	return error;
}

static int create_qp(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct srd_qp **qp)
{
	const int error = create_qp_on_path(nic, attr, srd_tunables.use_data_path_direct, qp);

	return error == -EPROTO ? create_qp_on_path(nic, attr, false, qp) : error;
}

int srd_efa_post_send(struct srd_qp *qp, struct srd_wr *first)
{
	return qp->drives_rings ? srd_efa_rings_post_send(srd_to_efa_qp(qp), first) :
				  srd_efa_libefa_post_send(srd_to_efa_qp(qp), first);
}

int srd_efa_post_recv(struct srd_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad_wr)
{
	return qp->drives_rings ? srd_efa_rings_post_recv(srd_to_efa_qp(qp), first, bad_wr) :
				  -ibv_post_recv(&srd_to_efa_qp(qp)->ibv_qp->qp_base, first, bad_wr);
}

/* The driver gives up on a card that does not answer, and from then on fails every command that needs the card. */
static bool is_lost(struct srd_qp *qp)
{
	struct ibv_qp *ibv_qp = &srd_to_efa_qp(qp)->ibv_qp->qp_base;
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
							.arm = srd_efa_cq_arm };

	take_off_card(srd_to_efa_qp(qp));
	qp->ops = &stopped_ops;
}

/* The card refuses a packet that has another Q_Key as if there were no such QP. */
static int refuse_peers(struct srd_qp *qp)
{
	struct efa_qp *efa = srd_to_efa_qp(qp);

	efa->qkey ^= 1;
	return modify(efa, (struct ibv_qp_attr){ .qkey = efa->qkey }, IBV_QP_QKEY);
}

static int flush_sends(struct srd_qp *qp)
{
	return move_to(srd_to_efa_qp(qp), IBV_QPS_ERR);
}

static int restart(struct srd_qp *qp)
{
	struct efa_qp *efa = srd_to_efa_qp(qp);

	efa->sq.posted = efa->rq.posted = 0;
	return move_to(efa, IBV_QPS_RESET) ?: move_to_rts(efa);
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
	.arm = srd_efa_cq_arm,
	.is_lost = is_lost,
	.stop = stop,
	.refuse_peers = refuse_peers,
	.flush_sends = flush_sends,
	.restart = restart,
};
