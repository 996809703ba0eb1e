/* Queue pairs and their states. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <linux/capability.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "device/comp_cntr.h"
#include "device/engine.h"
#include "device/inbox_lock.h"
#include "device/refusal.h"

#define PRIVILEGED_QKEY 0x80000000
#define ADDRESSING (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)
#define RESUMING (IBV_QP_CUR_STATE | IBV_QP_QKEY)
#define MODIFIABLE \
	(IBV_QP_STATE | IBV_QP_CUR_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY | ADDRESSING | IBV_QP_SQ_PSN | IBV_QP_RNR_RETRY)

/* Besides these, any state may go to RESET, and any but RESET to ERR, with no attributes. */
static const struct transition {
	enum ibv_qp_state from, to;
	uint32_t required, optional;
} transitions[] = {
	{ IBV_QPS_RESET, IBV_QPS_INIT, ADDRESSING, 0 },
	{ IBV_QPS_INIT, IBV_QPS_INIT, 0, ADDRESSING },
	{ IBV_QPS_INIT, IBV_QPS_RTR, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY },
	{ IBV_QPS_RTR, IBV_QPS_RTS, IBV_QP_SQ_PSN, RESUMING | IBV_QP_RNR_RETRY },
	{ IBV_QPS_RTS, IBV_QPS_RTS, 0, RESUMING },
	{ IBV_QPS_RTS, IBV_QPS_SQD, 0, IBV_QP_EN_SQD_ASYNC_NOTIFY },
	{ IBV_QPS_SQD, IBV_QPS_SQD, 0, IBV_QP_PKEY_INDEX | IBV_QP_QKEY },
	{ IBV_QPS_SQD, IBV_QPS_RTS, 0, RESUMING },
	{ IBV_QPS_SQE, IBV_QPS_RTS, 0, RESUMING },
};

static bool transition_allowed(uint32_t from, uint32_t to, uint32_t attributes)
{
	if (to == IBV_QPS_RESET || (to == IBV_QPS_ERR && from != IBV_QPS_RESET))
		return !attributes;
	for (const struct transition *t = transitions; t < transitions + ARRAY_SIZE(transitions); t++)
		if (t->from == from && t->to == to)
			return (attributes & ~t->optional) == t->required;
	return false;
}

static bool config_valid(const struct srdlab_profile *profile, const struct qp_config *config)
{
	const struct qp_limits *limits = &config->limits;
	const uint32_t wqe_size = limits->send_wr ? config->sq_ring_size / limits->send_wr : WQE_SIZE;
	const uint32_t rq_depth = config->rq_ring_size / sizeof(struct rx_desc);
	const bool wide = wqe_size == sizeof(struct wqe);

	return limits->send_wr <= profile->max_sq_wr && powerof2(limits->send_wr) &&
	       (wqe_size == WQE_SIZE || (wide && profile->inline_size_ex)) &&
	       config->sq_ring_size <= profile->max_llq_size && limits->recv_wr <= profile->max_rq_wr &&
	       rq_depth <= profile->max_rq_wr && powerof2(rq_depth) && limits->send_sge <= profile->max_sq_sge &&
	       limits->recv_sge <= profile->max_rq_sge &&
	       limits->inline_data <= (wide ? profile->inline_size_ex : profile->inline_size);
}

static uint32_t attach_to_cq(struct cq *cq, uint8_t *sub_cqs)
{
	const uint32_t sub = cq->queues_assigned++ % cq->sub_count;

	cq->users++;
	*sub_cqs |= 1 << sub;
	return sub;
}

int sim_qp_create(struct engine *engine, struct context *context, struct pd *pd, const struct qp_config *config,
		  struct qp **created)
{
	struct card *card = &engine->model->cards[context->card];
	struct qp *qp;
	char *memory;

	if (!config_valid(&card->profile, config))
		return EINVAL;
	if (config->unsolicited_write_recv && !card->profile.unsolicited_write_recv)
		return EOPNOTSUPP;
	if (config->request_id_64 && !card->profile.request_id_64)
		return sim_refuse(EOPNOTSUPP, "the card lacks request_id_64");
	if (config->request_id_64 && !config->send_cq->request_id_64)
		return sim_refuse(EINVAL, "a QP with 64-bit request ids needs a send CQ with them");
	qp = sim_object_claim(engine, card, OBJECT_QP, context);
	if (!qp)
		return ENOMEM;

	sim_fabric_clear_element(engine->fabric, &card->qp_memory, qp->obj.index);
	memory = sim_qp_memory(engine->model, card, qp);
	qp->obj.pd = sim_pd_id(pd);
	qp->card = card;
	qp->datagram = config->datagram;
	qp->unsolicited_write_recv = config->unsolicited_write_recv;
	qp->request_id_64 = config->request_id_64;
	qp->limits = config->limits;
	qp->user_handle = config->user_handle;
	qp->rnr_retry = RNR_RETRY_FOREVER;
	qp->sq_depth = config->limits.send_wr;
	qp->wqe_size = qp->sq_depth ? config->sq_ring_size / qp->sq_depth : WQE_SIZE;
	qp->rq_depth = config->rq_ring_size / sizeof(struct rx_desc);
	qp->doorbells = (struct qp_doorbells *)memory;
	qp->counters = sim_fabric_element(engine->fabric, &card->qp_counters, qp->obj.index);
	qp->last_busy_scan = engine->scans;
	qp->sq_ring = memory + engine->fabric->page_size;
	qp->wrs = (struct work_request *)(memory + card->wrs_offset);
	qp->send_cq = config->send_cq;
	qp->recv_cq = config->recv_cq;
	qp->send_cq_index = qp->send_cq->obj.index;
	qp->recv_cq_index = qp->recv_cq->obj.index;
	qp->send_sub_cq = attach_to_cq(qp->send_cq, &qp->send_cq->send_sub_cqs);
	qp->recv_sub_cq = attach_to_cq(qp->recv_cq, &qp->recv_cq->recv_sub_cqs);
	sim_rq_reset(qp);
	sim_engine_add_qp(engine, qp);
	sim_object_publish(&qp->obj);
	*created = qp;
	return 0;
}

/* Changes a QP's state or Q_Key, and places what senders have staged for it under the old one. */
static void set_for_senders(struct engine *engine, _Atomic uint32_t *attribute, uint32_t value)
{
	store_release(attribute, value);
	sim_inbox_await_sender(engine->model, engine->inbox, &engine->self->hazard);
	sim_engine_drain_inbox(engine);
}

static void enter_error(struct engine *engine, struct qp *qp)
{
	set_for_senders(engine, &qp->state, IBV_QPS_ERR);
	for_each_waiting(engine, wr, next)
		if (wr->qp == qp)
			sim_engine_abort(engine, wr, STATUS_FLUSHED);
	sim_rq_flush(engine, qp);
}

/* libefa starts both queues again from 0, and keeps its send queue's phase. */
static void enter_reset(struct engine *engine, struct qp *qp)
{
	sim_wait_queue_land_packets(engine, qp);
	set_for_senders(engine, &qp->state, IBV_QPS_RESET);
	for_each_waiting(engine, wr, next)
		if (wr->qp == qp)
			sim_engine_retire(engine, wr);
	sim_fabric_clear_element(engine->fabric, &qp->card->qp_memory, qp->obj.index);
	qp->free_wrs = NULL;
	qp->wrs_used = 0;
	qp->sequence_at_reset = qp->sequence;
	qp->sq_fetched = 0;
	sim_rq_reset(qp);
	qp->rnr_retry = RNR_RETRY_FOREVER;
}

static bool has_cap_net_raw(void)
{
	struct __user_cap_header_struct header = { .version = _LINUX_CAPABILITY_VERSION_3 };
	struct __user_cap_data_struct sets[_LINUX_CAPABILITY_U32S_3] = { 0 };

	return !syscall(SYS_capget, &header, sets) &&
	       (sets[CAP_TO_INDEX(CAP_NET_RAW)].effective & CAP_TO_MASK(CAP_NET_RAW));
}

static int check_change(const struct qp *qp, const struct qp_change *change, uint32_t from, uint32_t to)
{
	const uint32_t mask = change->mask;

	if ((mask & IBV_QP_PORT) && change->port != 1)
		return EINVAL;
	if ((mask & IBV_QP_QKEY) && (change->qkey & PRIVILEGED_QKEY) && !has_cap_net_raw())
		return EPERM;
	if (mask & ~MODIFIABLE)
		return EOPNOTSUPP;
	if (!transition_allowed(from, to, mask & ~IBV_QP_STATE) || (qp->datagram && (mask & IBV_QP_RNR_RETRY)))
		return EINVAL;
	if ((mask & IBV_QP_PKEY_INDEX) && change->pkey_index)
		return EOPNOTSUPP;
	if ((mask & IBV_QP_RNR_RETRY) && (change->rnr_retry > RNR_RETRY_FOREVER || !qp->card->profile.rnr_retry))
		return EINVAL;
	return 0;
}

int sim_qp_modify(struct engine *engine, struct qp *qp, const struct qp_change *change)
{
	const uint32_t from = change->mask & IBV_QP_CUR_STATE ? change->current_state : load_relaxed(&qp->state);
	const uint32_t to = change->mask & IBV_QP_STATE ? change->state : from;
	const int error = check_change(qp, change, from, to);

	if (error)
		return error;
	if (change->mask & IBV_QP_QKEY)
		set_for_senders(engine, &qp->qkey, change->qkey);
	if (change->mask & IBV_QP_SQ_PSN)
		qp->sq_psn = change->sq_psn;
	if (change->mask & IBV_QP_RNR_RETRY)
		qp->rnr_retry = change->rnr_retry;

	if (to == IBV_QPS_RESET)
		enter_reset(engine, qp);
	else if (to == IBV_QPS_ERR)
		enter_error(engine, qp);
	else
		store_release(&qp->state, to);
	/* What was posted in SQD now goes out, or is flushed. */
	sim_engine_process_sq(engine, qp);
	return 0;
}

void sim_qp_destroy(struct engine *engine, struct qp *qp)
{
	enter_reset(engine, qp);
	sim_cq_review_suspicion(engine, qp->send_cq, true);
	sim_cq_review_suspicion(engine, qp->recv_cq, true);
	sim_comp_cntr_detach_all(qp);
	qp->send_cq->users--;
	qp->recv_cq->users--;
	sim_engine_remove_qp(engine, qp);
	sim_object_free(&qp->obj);
}
