/*
 * The back end for plain verbs cards. A reliable struct srd_qp is an SRQ and many RC QPs on one CQ, and has the QP
 * number of its CM. A datagram one is a single UD QP.
 */
#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "nic/rc/conn.h"
#include "nic/rc/port.h"

#define PACKET_SIZE 8928 /* an EFA card's, so that the protocols change at the same sizes */
#define MAX_WR 4096
#define DEFAULT_RECV_WR 256 /* their buffers must fit in the 8 MiB that a user may lock by default */
#define COMPLETIONS_PER_POLL 64
#define MAX_RDMA_SIZE (1U << 30)
#define IS_SEND 1 /* in a datagram's wr_id, since a failed completion has no opcode */

struct rc_qp {
	struct srd_qp qp;
	const struct srd_card *card;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;

	struct ibv_srq *srq;
	struct srd_cm *cm;
	struct srd_rc_conns conns;

	struct ibv_qp *ud_qp;
	const void **grhs; /* of the posted receives, which complete in order */
	size_t grh_capacity, receives_posted, receives_done;
};

static struct rc_qp *to_rc_qp(struct srd_qp *qp)
{
	return container_of(qp, struct rc_qp, qp);
}

static bool describe(struct ibv_context *context, struct srd_card *card)
{
	const struct ibv_device_attr *limits = &card->dev_attr;

	if (card->device->transport_type != IBV_TRANSPORT_IB || !limits->max_srq ||
	    !srd_rc_port_describe(context, card))
		return false;
	card->is_fallback = true;
	card->mtu = PACKET_SIZE;
	card->max_rdma_size = MIN(card->port.max_msg_sz, MAX_RDMA_SIZE);
	card->max_inline = SRD_MAX_INLINE;
	card->max_send_wr = MIN(limits->max_qp_wr, MAX_WR);
	card->max_recv_wr = MIN(MIN(limits->max_srq_wr, limits->max_qp_wr), MAX_WR);
	card->default_recv_wr = DEFAULT_RECV_WR;
	card->max_send_sge = MIN(limits->max_sge, SRD_MAX_SEND_SGE);
	card->max_recv_sge = MIN(limits->max_srq_sge, SRD_MAX_RECV_SGE);
	card->has_rdma_read = card->has_rdma_write = card->has_rnr_retry = true;
	return true;
}

static int create_ah(struct srd_nic *nic, const union ibv_gid *gid, struct srd_ah *ah)
{
	struct ibv_ah_attr ah_attr = srd_rc_ah_attr(nic->card, gid);

	*ah = (struct srd_ah){ .ibv_ah = ibv_create_ah(nic->pd, &ah_attr), .gid = *gid };
	return ah->ibv_ah ? 0 : -errno;
}

static void destroy_ah(struct srd_ah *ah)
{
	ibv_destroy_ah(ah->ibv_ah);
}

static int listen_to(const struct rc_qp *rc, int fd)
{
	return epoll_ctl(rc->qp.event_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN }) ? -errno : 0;
}

static int open_cq(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct rc_qp *rc)
{
	if (attr->notifies && ((rc->qp.event_fd = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
			       !(rc->channel = ibv_create_comp_channel(nic->context)) ||
			       fcntl(rc->channel->fd, F_SETFL, O_NONBLOCK) || listen_to(rc, rc->channel->fd)))
		return -errno;
	rc->cq = ibv_create_cq(nic->context, (int)(attr->max_send_wr + attr->max_recv_wr + SRD_RC_PROBE_CQE), NULL,
			       rc->channel, 0);
	return rc->cq ? 0 : -errno;
}

static int open_rc(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct rc_qp *rc)
{
	int error;

	rc->srq = ibv_create_srq(nic->pd,
				 &(struct ibv_srq_init_attr){ .attr = { attr->max_recv_wr, attr->max_recv_sge, 0 } });
	error = rc->srq ? srd_cm_open(nic, attr, rc->cq, rc->srq, &rc->cm) : -errno;
	if (error)
		return error;
	srd_rc_conns_init(&rc->conns, rc->cm);
	rc->qp.qpn = srd_cm_qpn(rc->cm);
	return rc->channel ? listen_to(rc, srd_cm_event_fd(rc->cm)) : 0;
}

static int open_ud(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct rc_qp *rc)
{
	const struct ibv_qp_cap capacity = { attr->max_send_wr, attr->max_recv_wr, nic->card->max_send_sge,
					     attr->max_recv_sge, nic->card->max_inline };

	rc->grh_capacity = attr->max_recv_wr;
	rc->grhs = calloc(attr->max_recv_wr, sizeof(*rc->grhs));
	if (!rc->grhs || !(rc->ud_qp = srd_rc_create_ud_qp(nic, rc->cq, capacity, attr->qkey)))
		return -errno;
	rc->qp.qpn = rc->ud_qp->qp_num;
	return 0;
}

static void destroy_qp(struct srd_qp *qp)
{
	struct rc_qp *rc = to_rc_qp(qp);

	if (rc->cm) {
		srd_rc_conns_destroy(&rc->conns);
		srd_cm_close(rc->cm);
	}
	if (rc->srq)
		ibv_destroy_srq(rc->srq);
	if (rc->ud_qp)
		ibv_destroy_qp(rc->ud_qp);
	if (rc->cq)
		ibv_destroy_cq(rc->cq);
	if (rc->channel)
		ibv_destroy_comp_channel(rc->channel);
	if (qp->event_fd >= 0)
		close(qp->event_fd);
	free(rc->grhs);
	free(rc);
}

static int create_qp(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct srd_qp **qp)
{
	struct rc_qp *rc = malloc(sizeof(*rc));
	int error;

	if (!rc)
		return -ENOMEM;
	*rc = (struct rc_qp){ .qp = { .ops = &srd_rc_ops, .event_fd = -1 }, .card = nic->card };
	error = open_cq(nic, attr, rc) ?: (attr->datagram ? open_ud : open_rc)(nic, attr, rc);
	if (error)
		destroy_qp(&rc->qp);
	else
		*qp = &rc->qp;
	return error;
}

enum srd_wc_status srd_rc_status_of(enum ibv_wc_status status)
{
	static const uint8_t known[] = {
		[IBV_WC_LOC_LEN_ERR] = SRD_WC_BAD_LENGTH,  [IBV_WC_LOC_PROT_ERR] = SRD_WC_BAD_LKEY,
		[IBV_WC_WR_FLUSH_ERR] = SRD_WC_FLUSHED,	   [IBV_WC_BAD_RESP_ERR] = SRD_WC_BAD_RESPONSE,
		[IBV_WC_REM_ACCESS_ERR] = SRD_WC_BAD_RKEY, [IBV_WC_REM_INV_REQ_ERR] = SRD_WC_RECV_TOO_SHORT,
		[IBV_WC_REM_OP_ERR] = SRD_WC_BAD_RESPONSE, [IBV_WC_RETRY_EXC_ERR] = SRD_WC_UNRESPONSIVE,
		[IBV_WC_RNR_RETRY_EXC_ERR] = SRD_WC_RNR,
	};

	if (status == IBV_WC_SUCCESS)
		return SRD_WC_SUCCESS;
	return (status < ARRAY_SIZE(known) ? known[status] : 0) ?: SRD_WC_QP_ERROR;
}

/* SGEs of length 0 are left out, since some cards take that length for 2 GiB. */
struct ibv_send_wr srd_rc_send_wr(const struct srd_wr *wr, struct ibv_sge *sg_list)
{
	static const enum ibv_wr_opcode opcodes[][2] = {
		[SRD_OPCODE_SEND] = { IBV_WR_SEND, IBV_WR_SEND_WITH_IMM },
		[SRD_OPCODE_RDMA_READ] = { IBV_WR_RDMA_READ, IBV_WR_RDMA_READ },
		[SRD_OPCODE_RDMA_WRITE] = { IBV_WR_RDMA_WRITE, IBV_WR_RDMA_WRITE_WITH_IMM }
	};
	struct ibv_send_wr ibv_wr = { .wr_id = (uintptr_t)wr,
				      .sg_list = sg_list,
				      .opcode = opcodes[wr->opcode][wr->has_imm],
				      .send_flags = wr->is_inline ? IBV_SEND_INLINE : 0,
				      .imm_data = wr->imm_data,
				      .wr.rdma = { wr->remote_addr, wr->rkey } };

	for (size_t i = 0; i < wr->num_sge; i++)
		if (wr->sg_list[i].length)
			sg_list[ibv_wr.num_sge++] = wr->sg_list[i];
	return ibv_wr;
}

/* The card refuses a WR only if the QP is full or broken, in which case it refuses the first of the list as well. */
static int post_ud(struct rc_qp *rc, struct srd_wr *first)
{
	for (const struct srd_wr *wr = first; wr; wr = wr->next) {
		struct ibv_sge sg_list[SRD_MAX_SEND_SGE];
		struct ibv_send_wr ibv_wr = srd_rc_send_wr(wr, sg_list), *bad_wr;
		int error;

		ibv_wr.wr_id |= IS_SEND;
		ibv_wr.wr.ud.ah = wr->ah->ibv_ah;
		ibv_wr.wr.ud.remote_qpn = wr->qpn;
		ibv_wr.wr.ud.remote_qkey = wr->qkey;
		error = ibv_post_send(rc->ud_qp, &ibv_wr, &bad_wr);
		if (error && wr == first)
			return -error;
	}
	return 0;
}

static int post_send(struct srd_qp *qp, struct srd_wr *first)
{
	struct rc_qp *rc = to_rc_qp(qp);

	return rc->cm ? srd_rc_conns_post(&rc->conns, first) : post_ud(rc, first);
}

static int post_recv(struct srd_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad_wr)
{
	struct rc_qp *rc = to_rc_qp(qp);
	int error;

	for (struct ibv_recv_wr *each = first; each; each = each->next)
		if (!each->sg_list->length)
			each->num_sge = 0;
	if (rc->cm)
		return -ibv_post_srq_recv(rc->srq, first, bad_wr);
	error = ibv_post_recv(rc->ud_qp, first, bad_wr);
	for (const struct ibv_recv_wr *each = first; each && !(error && each == *bad_wr); each = each->next)
		rc->grhs[rc->receives_posted++ % rc->grh_capacity] =
			each->sg_list->length >= SRD_GRH_SIZE ? as_pointer(each->sg_list->addr) : NULL;
	return -error;
}

static void fill_source(struct rc_qp *rc, const struct ibv_wc *ibv_wc, struct srd_wc *wc)
{
	struct srd_cm_address sender = { .qpn = ibv_wc->src_qp };

	if (rc->cm) {
		wc->has_gid = srd_cm_remote_of(rc->cm, ibv_wc->qp_num, &sender);
	} else {
		const void *grh = rc->grhs[rc->receives_done++ % rc->grh_capacity];

		wc->has_gid = grh && !ibv_wc->status;
		if (wc->has_gid)
			sender.gid = srd_rc_sgid_of(rc->card, grh, ibv_wc);
	}
	wc->gid = sender.gid;
	wc->qpn = sender.qpn;
}

static struct srd_wc wc_of(struct rc_qp *rc, const struct ibv_wc *ibv_wc)
{
	struct srd_wc wc = { as_pointer(ibv_wc->wr_id & ~(uint64_t)IS_SEND), SRD_OPCODE_SEND,
			     .status = srd_rc_status_of(ibv_wc->status) };

	if (ibv_wc->wr_id & IS_SEND)
		return wc;
	wc.opcode = !ibv_wc->status && ibv_wc->opcode == IBV_WC_RECV_RDMA_WITH_IMM ? SRD_OPCODE_RECV_RDMA_IMM :
										     SRD_OPCODE_RECV;
	if (ibv_wc->status == IBV_WC_LOC_LEN_ERR)
		wc.status = SRD_WC_RECV_TOO_SHORT;
	wc.length = ibv_wc->byte_len;
	wc.has_imm = !ibv_wc->status && ibv_wc->wc_flags & IBV_WC_WITH_IMM;
	wc.imm_data = wc.has_imm ? ibv_wc->imm_data : 0;
	fill_source(rc, ibv_wc, &wc);
	return wc;
}

static size_t poll_cq(struct srd_qp *qp, struct srd_wc *wcs, size_t capacity)
{
	struct rc_qp *rc = to_rc_qp(qp);
	const size_t retired = rc->cm ? srd_cm_retired_count(rc->cm) : 0;
	const int wanted = (int)MIN(capacity, COMPLETIONS_PER_POLL);
	struct ibv_wc ibv_wcs[COMPLETIONS_PER_POLL];
	struct srd_wc *next = wcs;
	const int count = ibv_poll_cq(rc->cq, wanted, ibv_wcs);

	for (const struct ibv_wc *each = ibv_wcs; each < ibv_wcs + MAX(count, 0); each++) {
		if (rc->cm && srd_rc_conns_complete(&rc->conns, each, &next))
			continue;
		if (rc->cm && each->wr_id == SRD_RC_PROBE_WR_ID)
			srd_cm_probe_completed(rc->cm, each);
		else
			*next++ = wc_of(rc, each);
	}
	if (retired && count < wanted)
		srd_cm_free_retired(rc->cm, retired);
	if (rc->cm && count < wanted)
		srd_keepalive_probe(srd_cm_keepalive(rc->cm));
	if (rc->cm)
		srd_rc_conns_progress(&rc->conns, &next, wcs + capacity);
	return next - wcs;
}

static void arm(struct srd_qp *qp)
{
	const struct rc_qp *rc = to_rc_qp(qp);
	struct ibv_cq *cq;
	void *context;

	while (!ibv_get_cq_event(rc->channel, &cq, &context))
		ibv_ack_cq_events(cq, 1);
	if (rc->cm)
		eventfd_read(srd_cm_event_fd(rc->cm), &(eventfd_t){ 0 });
	ibv_req_notify_cq(rc->cq, 0);
}

static int refuse_peers(struct srd_qp *qp)
{
	const struct rc_qp *rc = to_rc_qp(qp);

	if (!rc->cm)
		return -EOPNOTSUPP;
	srd_cm_refuse_peers(rc->cm);
	return 0;
}

static int flush_sends(struct srd_qp *qp)
{
	return to_rc_qp(qp)->cm ? srd_rc_conns_flush(&to_rc_qp(qp)->conns) : -EOPNOTSUPP;
}

const struct srd_nic_ops srd_rc_ops = {
	.describe = describe,
	.create_ah = create_ah,
	.destroy_ah = destroy_ah,
	.create_qp = create_qp,
	.destroy_qp = destroy_qp,
	.post_send = post_send,
	.post_recv = post_recv,
	.poll = poll_cq,
	.arm = arm,
	.refuse_peers = refuse_peers,
	.flush_sends = flush_sends,
};
