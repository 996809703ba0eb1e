#include "test/mock_verbs.h"

#include <assert.h>
#include <netinet/ip.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "test/mock_threads.h"

#define MAX_INLINE 64

/* A work request in a queue, or its completion in a CQ. */
struct entry {
	struct list link;
	struct ibv_send_wr wr;
	struct ibv_sge sg_list[SRD_MAX_RECV_SGE];
	char inline_data[MAX_INLINE];
	struct ibv_wc wc;
};

struct queue {
	struct list entries;
	size_t count, capacity;
};

struct mock_cq {
	struct ibv_cq cq;
	struct queue wcs;
	bool is_armed;
};

struct mock_channel {
	struct ibv_comp_channel channel;
	struct ibv_cq *cq;
};

struct mock_srq {
	struct ibv_srq srq;
	struct queue rq;
};

struct mock_ah {
	struct ibv_ah ah;
	struct ibv_ah_attr attr;
};

struct mock_qp {
	struct ibv_qp qp;
	struct list link;
	struct ibv_qp_attr attr;
	struct queue sq, rq;
};

struct mock_verbs mock_verbs;
static struct list qps;
static uint32_t next_qpn = 0x10000; /* wider than an EFA card's */

/* Objects */

static bool fails(void)
{
	if (!mock_verbs.failing_call || --mock_verbs.failing_call)
		return false;
	errno = ENOMEM;
	return true;
}

static void *create(size_t size)
{
	if (fails())
		return NULL;
	mock_verbs.objects++;
	return calloc(1, size);
}

static int destroy(void *object)
{
	mock_verbs.objects--;
	free(object);
	return 0;
}

static void queue_init(struct queue *queue, size_t capacity)
{
	*queue = (struct queue){ .capacity = capacity };
	list_init(&queue->entries);
}

static void push(struct queue *queue, struct entry *entry)
{
	assert(queue->count < queue->capacity);
	queue->count++;
	list_append(&queue->entries, &entry->link);
}

static struct entry *pop(struct queue *queue)
{
	struct entry *entry = list_pop(&queue->entries, struct entry, link);

	assert(entry);
	queue->count--;
	return entry;
}

static void queue_clear(struct queue *queue)
{
	while (queue->count)
		free(pop(queue));
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index, struct ibv_gid_entry *entry,
		      uint32_t flags, size_t size)
{
	*entry = ((struct mock_card *)context)->gids[index];
	return entry->gid.global.interface_id ? 0 : ENODATA;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *address, size_t length, uint64_t iova, unsigned access)
{
	struct ibv_mr *mr = create(sizeof(*mr));

	if (mr)
		mr->lkey = mr->rkey = MOCK_KEY;
	return mr;
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *address, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, address, length, (uintptr_t)address, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	return destroy(mr);
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct mock_ah *ah = create(sizeof(*ah));

	if (ah)
		ah->attr = *attr;
	return (struct ibv_ah *)ah;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	return destroy(ah);
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = create(sizeof(struct mock_channel));

	if (channel)
		channel->fd = eventfd(0, EFD_SEMAPHORE);
	return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	assert(!((struct mock_channel *)channel)->cq);
	close(channel->fd);
	return destroy(channel);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int size, void *owner, struct ibv_comp_channel *channel,
			     int vector)
{
	struct mock_cq *cq = create(sizeof(*cq));

	if (!cq)
		return NULL;
	cq->cq = (struct ibv_cq){ .context = context, .channel = channel };
	queue_init(&cq->wcs, size);
	if (channel)
		((struct mock_channel *)channel)->cq = &cq->cq;
	return &cq->cq;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	list_for_each(struct mock_qp, qp, &qps, link)
		assert(qp->qp.send_cq != cq);
	assert(!cq->comp_events_completed);
	if (cq->channel)
		((struct mock_channel *)cq->channel)->cq = NULL;
	queue_clear(&((struct mock_cq *)cq)->wcs);
	return destroy(cq);
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	struct mock_srq *srq = create(sizeof(*srq));

	if (!srq)
		return NULL;
	srq->srq.context = pd->context;
	queue_init(&srq->rq, attr->attr.max_wr);
	return &srq->srq;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	list_for_each(struct mock_qp, qp, &qps, link)
		assert(qp->qp.srq != srq);
	queue_clear(&((struct mock_srq *)srq)->rq);
	return destroy(srq);
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct mock_qp *qp = create(sizeof(*qp));

	if (!qp)
		return NULL;
	assert(attr->send_cq == attr->recv_cq && attr->sq_sig_all && attr->cap.max_inline_data <= MAX_INLINE);
	qp->qp = (struct ibv_qp){ .context = pd->context,
				  .send_cq = attr->send_cq,
				  .srq = attr->srq,
				  .qp_num = next_qpn++,
				  .qp_type = attr->qp_type };
	queue_init(&qp->sq, attr->cap.max_send_wr);
	queue_init(&qp->rq, attr->cap.max_recv_wr);
	list_append(&qps, &qp->link);
	mock_verbs.rc_qps += attr->qp_type == IBV_QPT_RC;
	mock_verbs.rc_qps_created += attr->qp_type == IBV_QPT_RC;
	return &qp->qp;
}

int ibv_destroy_qp(struct ibv_qp *ibv_qp)
{
	struct mock_qp *qp = (struct mock_qp *)ibv_qp;

	mock_verbs.rc_qps -= ibv_qp->qp_type == IBV_QPT_RC;
	queue_clear(&qp->sq);
	queue_clear(&qp->rq);
	list_remove(&qp->link);
	return destroy(qp);
}

/* Completions */

static void complete(struct mock_qp *qp, struct entry *entry, enum ibv_wc_status status)
{
	struct mock_cq *cq = (struct mock_cq *)qp->qp.send_cq;

	entry->wc.wr_id = entry->wr.wr_id;
	entry->wc.status = status;
	entry->wc.qp_num = qp->qp.qp_num;
	push(&cq->wcs, entry);
	if (cq->is_armed)
		eventfd_write(cq->cq.channel->fd, 1);
	cq->is_armed = false;
}

static void enter_error_state(struct mock_qp *qp)
{
	qp->qp.state = IBV_QPS_ERR;
	while (qp->sq.count)
		complete(qp, pop(&qp->sq), IBV_WC_WR_FLUSH_ERR);
	while (qp->rq.count)
		complete(qp, pop(&qp->rq), IBV_WC_WR_FLUSH_ERR);
}

static int poll_cq(struct ibv_cq *ibv_cq, int capacity, struct ibv_wc *wcs)
{
	struct mock_cq *cq = (struct mock_cq *)ibv_cq;
	int count = 0;

	while (count < capacity && cq->wcs.count) {
		struct entry *entry = pop(&cq->wcs);

		wcs[count++] = entry->wc;
		free(entry);
	}
	return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	((struct mock_cq *)cq)->is_armed = true;
	return 0;
}

/* comp_events_completed holds the events that are not acknowledged. */
int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **owner)
{
	if (eventfd_read(channel->fd, &(eventfd_t){ 0 }))
		return -1;
	*cq = ((struct mock_channel *)channel)->cq;
	(*cq)->comp_events_completed++;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count)
{
	cq->comp_events_completed -= count;
}

/* Work requests */

int ibv_modify_qp(struct ibv_qp *ibv_qp, struct ibv_qp_attr *attr, int mask)
{
	struct mock_qp *qp = (struct mock_qp *)ibv_qp;

	if (attr->qp_state == IBV_QPS_ERR) {
		enter_error_state(qp);
		return 0;
	}
	if (fails())
		return errno;
	assert(attr->qp_state == ibv_qp->state + 1);
	ibv_qp->state = attr->qp_state;
#define TAKE(bit, field) (qp->attr.field = (mask & (bit) ? attr : &qp->attr)->field)
	TAKE(IBV_QP_QKEY, qkey);
	TAKE(IBV_QP_ACCESS_FLAGS, qp_access_flags);
	TAKE(IBV_QP_AV, ah_attr);
	TAKE(IBV_QP_PATH_MTU, path_mtu);
	TAKE(IBV_QP_DEST_QPN, dest_qp_num);
	TAKE(IBV_QP_RQ_PSN, rq_psn);
	TAKE(IBV_QP_SQ_PSN, sq_psn);
	TAKE(IBV_QP_MAX_QP_RD_ATOMIC, max_rd_atomic);
	TAKE(IBV_QP_MAX_DEST_RD_ATOMIC, max_dest_rd_atomic);
	return 0;
}

static struct entry *new_entry(struct ibv_send_wr wr)
{
	struct entry *entry = calloc(1, sizeof(*entry));

	entry->wr = wr;
	for (int i = 0; i < wr.num_sge; i++) {
		assert(wr.sg_list[i].length); /* some cards take 0 for 2 GiB */
		entry->sg_list[i] = wr.sg_list[i];
	}
	return entry;
}

static size_t length_of(const struct entry *entry)
{
	size_t length = 0;

	for (int i = 0; i < entry->wr.num_sge; i++)
		length += entry->sg_list[i].length;
	return length;
}

static void gather(char *to, const struct entry *from)
{
	for (int i = 0; i < from->wr.num_sge; i++)
		to = mempcpy(to, as_pointer(from->sg_list[i].addr), from->sg_list[i].length);
}

static void scatter(const struct entry *to, const char *from, size_t length)
{
	for (const struct ibv_sge *sge = to->sg_list; length; sge++) {
		const size_t part = MIN(length, sge->length);

		memcpy(as_pointer(sge->addr), from, part);
		from += part;
		length -= part;
	}
}

static int post_send(struct ibv_qp *ibv_qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad_wr)
{
	struct mock_qp *qp = (struct mock_qp *)ibv_qp;

	assert(ibv_qp->state >= IBV_QPS_RTS);
	for (; wr; wr = wr->next) {
		struct entry *entry;

		*bad_wr = wr;
		if (mock_verbs.refuses_sends)
			return EINVAL;
		entry = new_entry(*wr);
		if (wr->send_flags & IBV_SEND_INLINE) {
			gather(entry->inline_data, entry);
			entry->sg_list[0] =
				(struct ibv_sge){ (uintptr_t)entry->inline_data, length_of(entry), MOCK_KEY };
			entry->wr.num_sge = 1;
		}
		push(&qp->sq, entry);
		if (ibv_qp->state == IBV_QPS_ERR)
			enter_error_state(qp);
	}
	return 0;
}

static int post_to(struct queue *rq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	for (; wr; wr = wr->next) {
		*bad_wr = wr;
		if (rq->count == rq->capacity)
			return ENOMEM;
		push(rq, new_entry((struct ibv_send_wr){
				 .wr_id = wr->wr_id, .sg_list = wr->sg_list, .num_sge = wr->num_sge }));
	}
	return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	return post_to(&((struct mock_qp *)qp)->rq, wr, bad_wr);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	return post_to(&((struct mock_srq *)srq)->rq, wr, bad_wr);
}

/* The wire */

static const struct mock_card *card_of(const struct mock_qp *qp)
{
	return (const struct mock_card *)qp->qp.context;
}

static struct mock_qp *destination_of(const struct mock_qp *from, const struct ibv_ah_attr *route, uint32_t qpn)
{
	list_for_each(struct mock_qp, to, &qps, link) {
		if (to->qp.qp_num != qpn || to->qp.qp_type != from->qp.qp_type || to->qp.state < IBV_QPS_RTR ||
		    to->qp.state == IBV_QPS_ERR || card_of(from)->is_unplugged || card_of(to)->is_unplugged ||
		    card_of(to)->lid != route->dlid)
			continue;
		for (size_t i = 0; i < MOCK_GIDS; i++)
			if (!memcmp(&card_of(to)->gids[i].gid, &route->grh.dgid, sizeof(union ibv_gid)))
				return to;
	}
	return NULL;
}

/* Consumes a receive for a send, or for a write with immediate. Returns the status that an RC sender would get. */
static enum ibv_wc_status receive(const struct mock_qp *from, const struct entry *sent, struct mock_qp *to,
				  const void *grh)
{
	struct queue *rq = to->qp.srq ? &((struct mock_srq *)to->qp.srq)->rq : &to->rq;
	const bool is_write = sent->wr.opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	const size_t offset = grh ? SRD_GRH_SIZE : 0, length = offset + length_of(sent);
	struct entry *entry;

	if (!rq->count)
		return IBV_WC_RNR_RETRY_EXC_ERR;
	entry = pop(rq);
	if (!is_write && length > length_of(entry)) {
		complete(to, entry, IBV_WC_LOC_LEN_ERR);
		return IBV_WC_REM_INV_REQ_ERR;
	}
	if (!is_write && length) {
		char *packet = calloc(1, length);

		if (grh)
			memcpy(packet, grh, offset);
		gather(packet + offset, sent);
		scatter(entry, packet, length);
		free(packet);
	}
	entry->wc = (struct ibv_wc){ .opcode = is_write ? IBV_WC_RECV_RDMA_WITH_IMM : IBV_WC_RECV,
				     .byte_len = length,
				     .imm_data = sent->wr.imm_data,
				     .src_qp = grh ? from->qp.qp_num : 0,
				     .wc_flags = sent->wr.opcode == IBV_WR_SEND ? 0 : IBV_WC_WITH_IMM,
				     .slid = card_of(from)->lid };
	complete(to, entry, IBV_WC_SUCCESS);
	return IBV_WC_SUCCESS;
}

static bool take_bit(uint64_t *bits)
{
	const bool bit = *bits & 1;

	*bits >>= 1;
	return bit;
}

static enum ibv_wc_status execute_ud(const struct mock_qp *qp, const struct entry *entry)
{
	const struct ibv_ah_attr *route = &((struct mock_ah *)entry->wr.wr.ud.ah)->attr;
	const union ibv_gid *sgid = &card_of(qp)->gids[route->grh.sgid_index].gid;
	struct mock_qp *to = destination_of(qp, route, entry->wr.wr.ud.remote_qpn);
	int copies = 1 + take_bit(&mock_verbs.datagrams_to_repeat) - take_bit(&mock_verbs.datagrams_to_drop);
	/* RoCE v2 over IPv4 leaves its IP header in the second half of the GRH's place. */
	union {
		struct ibv_grh grh;
		struct iphdr ip[2];
	} header = { 0 };

	if (IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)sgid))
		memcpy(&header.ip[1].saddr, sgid->raw + 12, sizeof(in_addr_t));
	else
		header.grh.sgid = *sgid;
	mock_verbs.datagrams++;
	for (; copies && to && to->attr.qkey == entry->wr.wr.ud.remote_qkey; copies--)
		receive(qp, entry, to, &header);
	return IBV_WC_SUCCESS;
}

static enum ibv_wc_status respond(const struct mock_qp *from, const struct entry *entry, struct mock_qp *to)
{
	const struct ibv_send_wr *wr = &entry->wr;
	const bool is_read = wr->opcode == IBV_WR_RDMA_READ;
	enum ibv_wc_status status = IBV_WC_SUCCESS;

	if (wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM)
		return receive(from, entry, to, NULL);
	if (!(to->attr.qp_access_flags & (is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE)) ||
	    (wr->num_sge && wr->wr.rdma.rkey != MOCK_KEY))
		return IBV_WC_REM_ACCESS_ERR;
	if (wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM)
		status = receive(from, entry, to, NULL);
	if (is_read)
		scatter(entry, as_pointer(wr->wr.rdma.remote_addr), length_of(entry));
	else if (!status)
		gather(as_pointer(wr->wr.rdma.remote_addr), entry);
	return status;
}

static enum ibv_wc_status execute_rc(const struct mock_qp *qp, const struct entry *entry)
{
	struct mock_qp *to = destination_of(qp, &qp->attr.ah_attr, qp->attr.dest_qp_num);
	enum ibv_wc_status status;

	mock_verbs.empty_writes += entry->wr.opcode == IBV_WR_RDMA_WRITE && !entry->wr.num_sge;
	if (entry->wr.num_sge && entry->sg_list->lkey != MOCK_KEY)
		return IBV_WC_LOC_PROT_ERR;
	if (!to || destination_of(to, &to->attr.ah_attr, to->attr.dest_qp_num) != qp ||
	    to->attr.rq_psn != qp->attr.sq_psn)
		return IBV_WC_RETRY_EXC_ERR;
	assert(qp->attr.path_mtu == to->attr.path_mtu && qp->attr.max_rd_atomic <= to->attr.max_dest_rd_atomic);
	status = respond(qp, entry, to);
	if (status && status != IBV_WC_RNR_RETRY_EXC_ERR)
		enter_error_state(to);
	return status;
}

static bool run_cards(void)
{
	bool has_run = false;

	list_for_each(struct mock_qp, qp, &qps, link)
		for (; qp->sq.count; has_run = true) {
			struct entry *entry = pop(&qp->sq);
			const enum ibv_wc_status status =
				(qp->qp.qp_type == IBV_QPT_UD ? execute_ud : execute_rc)(qp, entry);

			complete(qp, entry, status);
			if (status)
				enter_error_state(qp);
		}
	return has_run;
}

void mock_verbs_run(uint64_t ms)
{
	mock_clock_advance(ms);
	while (run_cards() || mock_threads_run())
		continue;
}

void mock_verbs_reset(void)
{
	mock_verbs = (struct mock_verbs){ 0 };
	list_init(&qps);
	for (size_t i = 0; i < MOCK_CARDS; i++)
		mock_verbs.cards[i].context.ops = (struct ibv_context_ops){ .poll_cq = poll_cq,
									    .req_notify_cq = req_notify_cq,
									    .post_send = post_send,
									    .post_recv = post_recv,
									    .post_srq_recv = post_srq_recv };
}
