/*
 * The driver for plain verbs cards. A reliable queue is a shared receive queue and many RC QPs, on one CQ; its number
 * is that of its switchboard. A datagram queue is one UD QP.
 */
#include <errno.h>
#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "nic/lines.h"

#define PACKET_SIZE 8928 /* an EFA card's, so that the protocols change at the same sizes */
#define MAX_REQUESTS 4096
#define USUAL_RECEIVES 256 /* they must fit in the 8 MiB that a user may lock by default */
#define COMPLETIONS_PER_POLL 64
#define MAX_RDMA_SIZE (1U << 30)
#define IS_SEND 1 /* in a datagram's wr_id, since a failed completion has no opcode */

struct verbs_queue {
	struct queue queue;
	const struct card *card;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;

	struct ibv_srq *receives;
	struct switchboard *board;
	struct lines lines;

	struct ibv_qp *datagrams;
	const void **prefixes; /* of the posted receives, which complete in order */
	size_t prefix_capacity, receives_posted, receives_done;
};

static struct verbs_queue *to_verbs(struct queue *queue)
{
	return container_of(queue, struct verbs_queue, queue);
}

static bool describe(struct ibv_context *context, struct card *card)
{
	const struct ibv_device_attr *limits = &card->verbs;

	if (card->device->transport_type != IBV_TRANSPORT_IB || !limits->max_srq || !port_describe(context, card))
		return false;
	card->is_stand_in = true;
	card->mtu = PACKET_SIZE;
	card->max_rdma_size = MIN(card->port.max_msg_sz, MAX_RDMA_SIZE);
	card->max_inline = NIC_MAX_INLINE;
	card->max_sends = MIN(limits->max_qp_wr, MAX_REQUESTS);
	card->max_receives = MIN(MIN(limits->max_srq_wr, limits->max_qp_wr), MAX_REQUESTS);
	card->usual_receives = USUAL_RECEIVES;
	card->max_send_spans = MIN(limits->max_sge, NIC_MAX_SEND_SPANS);
	card->max_receive_spans = MIN(limits->max_srq_sge, NIC_MAX_RECEIVE_SPANS);
	card->reads = card->writes = card->limits_retries = true;
	return true;
}

static int open_route(struct nic *nic, const union ibv_gid *gid, struct route *route)
{
	static _Atomic uint32_t routes_made;
	struct ibv_ah_attr path = port_path_to(nic->card, gid);

	*route = (struct route){ .ah = ibv_create_ah(nic->pd, &path), .number = routes_made++, .gid = *gid };
	return route->ah ? 0 : -errno;
}

static void close_route(struct route *route)
{
	ibv_destroy_ah(route->ah);
}

static int listen_to(const struct verbs_queue *verbs, int fd)
{
	return epoll_ctl(verbs->queue.event_fd, EPOLL_CTL_ADD, fd, &(struct epoll_event){ .events = EPOLLIN }) ?
		       -errno :
		       0;
}

static int open_cq(struct nic *nic, const struct queue_wishes *wishes, struct verbs_queue *verbs)
{
	if (wishes->notifies &&
	    ((verbs->queue.event_fd = epoll_create1(EPOLL_CLOEXEC)) < 0 ||
	     !(verbs->channel = ibv_create_comp_channel(nic->context)) ||
	     fcntl(verbs->channel->fd, F_SETFL, O_NONBLOCK) || listen_to(verbs, verbs->channel->fd)))
		return -errno;
	verbs->cq = ibv_create_cq(nic->context, (int)(wishes->sends + wishes->receives), NULL, verbs->channel, 0);
	return verbs->cq ? 0 : -errno;
}

static int open_reliable(struct nic *nic, const struct queue_wishes *wishes, struct verbs_queue *verbs)
{
	int error;

	verbs->receives = ibv_create_srq(
		nic->pd, &(struct ibv_srq_init_attr){ .attr = { wishes->receives, wishes->receive_spans, 0 } });
	error = verbs->receives ? switchboard_open(nic, wishes, verbs->cq, verbs->receives, &verbs->board) : -errno;
	if (error)
		return error;
	lines_init(&verbs->lines, verbs->board);
	verbs->queue.number = switchboard_number(verbs->board);
	return verbs->channel ? listen_to(verbs, switchboard_event_fd(verbs->board)) : 0;
}

static int open_datagrams(struct nic *nic, const struct queue_wishes *wishes, struct verbs_queue *verbs)
{
	const struct ibv_qp_cap capacity = { wishes->sends, wishes->receives, nic->card->max_send_spans,
					     wishes->receive_spans, nic->card->max_inline };

	verbs->prefix_capacity = wishes->receives;
	verbs->prefixes = calloc(wishes->receives, sizeof(*verbs->prefixes));
	if (!verbs->prefixes || !(verbs->datagrams = port_datagram_qp(nic, verbs->cq, capacity, wishes->qkey)))
		return -errno;
	verbs->queue.number = verbs->datagrams->qp_num;
	return 0;
}

static void close_queue(struct queue *queue)
{
	struct verbs_queue *verbs = to_verbs(queue);

	if (verbs->board) {
		lines_destroy(&verbs->lines);
		switchboard_close(verbs->board);
	}
	if (verbs->receives)
		ibv_destroy_srq(verbs->receives);
	if (verbs->datagrams)
		ibv_destroy_qp(verbs->datagrams);
	if (verbs->cq)
		ibv_destroy_cq(verbs->cq);
	if (verbs->channel)
		ibv_destroy_comp_channel(verbs->channel);
	if (queue->event_fd >= 0)
		close(queue->event_fd);
	free(verbs->prefixes);
	free(verbs);
}

static int open_queue(struct nic *nic, const struct queue_wishes *wishes, struct queue **queue)
{
	struct verbs_queue *verbs = malloc(sizeof(*verbs));
	int error;

	if (!verbs)
		return -ENOMEM;
	*verbs = (struct verbs_queue){ .queue = { .driver = &verbs_driver, .event_fd = -1 }, .card = nic->card };
	error = open_cq(nic, wishes, verbs) ?: (wishes->datagram ? open_datagrams : open_reliable)(nic, wishes, verbs);
	if (error)
		close_queue(&verbs->queue);
	else
		*queue = &verbs->queue;
	return error;
}

enum nic_status status_of(enum ibv_wc_status status)
{
	static const uint8_t known[] = {
		[IBV_WC_LOC_LEN_ERR] = NIC_TOO_LONG,	      [IBV_WC_LOC_PROT_ERR] = NIC_BAD_LOCAL_KEY,
		[IBV_WC_WR_FLUSH_ERR] = NIC_FLUSHED,	      [IBV_WC_BAD_RESP_ERR] = NIC_BAD_RESPONSE,
		[IBV_WC_REM_ACCESS_ERR] = NIC_BAD_REMOTE_KEY, [IBV_WC_REM_INV_REQ_ERR] = NIC_RECEIVE_TOO_SHORT,
		[IBV_WC_REM_OP_ERR] = NIC_BAD_RESPONSE,	      [IBV_WC_RETRY_EXC_ERR] = NIC_UNRESPONSIVE,
		[IBV_WC_RNR_RETRY_EXC_ERR] = NIC_NOT_READY,
	};

	if (status == IBV_WC_SUCCESS)
		return NIC_OK;
	return (status < ARRAY_SIZE(known) ? known[status] : 0) ?: NIC_QUEUE_ERROR;
}

/* To some cards, a span of no length means 2 GiB. */
struct ibv_send_wr work_request_of(const struct nic_request *request, struct ibv_sge *spans)
{
	static const enum ibv_wr_opcode opcodes[][2] = { [NIC_SEND] = { IBV_WR_SEND, IBV_WR_SEND_WITH_IMM },
							 [NIC_READ] = { IBV_WR_RDMA_READ, IBV_WR_RDMA_READ },
							 [NIC_WRITE] = { IBV_WR_RDMA_WRITE,
									 IBV_WR_RDMA_WRITE_WITH_IMM } };
	struct ibv_send_wr work = { .wr_id = (uintptr_t)request,
				    .sg_list = spans,
				    .opcode = opcodes[request->op][request->has_immediate],
				    .send_flags = request->is_inline ? IBV_SEND_INLINE : 0,
				    .imm_data = request->immediate,
				    .wr.rdma = { request->remote_address, request->remote_key } };

	for (size_t i = 0; i < request->span_count; i++)
		if (request->spans[i].length)
			spans[work.num_sge++] = request->spans[i];
	return work;
}

/* The card refuses a request only if the queue is full or broken, which the first of a chain would meet as well. */
static int post_datagrams(struct verbs_queue *verbs, struct nic_request *first)
{
	for (const struct nic_request *request = first; request; request = request->next) {
		struct ibv_sge spans[NIC_MAX_SEND_SPANS];
		struct ibv_send_wr work = work_request_of(request, spans), *refused;
		int error;

		work.wr_id |= IS_SEND;
		work.wr.ud.ah = request->route->ah;
		work.wr.ud.remote_qpn = request->qpn;
		work.wr.ud.remote_qkey = request->qkey;
		error = ibv_post_send(verbs->datagrams, &work, &refused);
		if (error && request == first)
			return -error;
	}
	return 0;
}

static int post(struct queue *queue, struct nic_request *first)
{
	struct verbs_queue *verbs = to_verbs(queue);

	return verbs->board ? lines_post(&verbs->lines, first) : post_datagrams(verbs, first);
}

static int post_receives(struct queue *queue, struct ibv_recv_wr *first, struct ibv_recv_wr **refused)
{
	struct verbs_queue *verbs = to_verbs(queue);
	int error;

	for (struct ibv_recv_wr *each = first; each; each = each->next)
		if (!each->sg_list->length)
			each->num_sge = 0;
	if (verbs->board)
		return -ibv_post_srq_recv(verbs->receives, first, refused);
	error = ibv_post_recv(verbs->datagrams, first, refused);
	for (const struct ibv_recv_wr *each = first; each && !(error && each == *refused); each = each->next)
		verbs->prefixes[verbs->receives_posted++ % verbs->prefix_capacity] =
			each->sg_list->length >= NIC_DATAGRAM_PREFIX ? as_pointer(each->sg_list->addr) : NULL;
	return -error;
}

static void name_sender(struct verbs_queue *verbs, const struct ibv_wc *done, struct nic_completion *arrived)
{
	struct contact sender = { .qpn = done->src_qp };

	if (verbs->board) {
		arrived->has_gid = switchboard_caller(verbs->board, done->qp_num, &sender);
	} else {
		const void *prefix = verbs->prefixes[verbs->receives_done++ % verbs->prefix_capacity];

		arrived->has_gid = prefix && !done->status;
		if (arrived->has_gid)
			sender.gid = port_sender(verbs->card, prefix, done);
	}
	arrived->gid = sender.gid;
	arrived->qpn = sender.qpn;
}

static struct nic_completion completion_of(struct verbs_queue *verbs, const struct ibv_wc *done)
{
	struct nic_completion completion = { as_pointer(done->wr_id & ~(uint64_t)IS_SEND), NIC_SEND,
					     .status = status_of(done->status) };

	if (done->wr_id & IS_SEND)
		return completion;
	completion.op = !done->status && done->opcode == IBV_WC_RECV_RDMA_WITH_IMM ? NIC_WRITTEN : NIC_RECEIVE;
	if (done->status == IBV_WC_LOC_LEN_ERR)
		completion.status = NIC_RECEIVE_TOO_SHORT;
	completion.length = done->byte_len;
	completion.has_immediate = !done->status && done->wc_flags & IBV_WC_WITH_IMM;
	completion.immediate = completion.has_immediate ? done->imm_data : 0;
	name_sender(verbs, done, &completion);
	return completion;
}

static size_t poll_queue(struct queue *queue, struct nic_completion *completions, size_t capacity)
{
	struct verbs_queue *verbs = to_verbs(queue);
	const size_t replaced = verbs->board ? switchboard_replaced_count(verbs->board) : 0;
	const int wanted = (int)MIN(capacity, COMPLETIONS_PER_POLL);
	struct ibv_wc done[COMPLETIONS_PER_POLL];
	struct nic_completion *next = completions;
	const int count = ibv_poll_cq(verbs->cq, wanted, done);

	for (int i = 0; i < count; i++)
		if (!verbs->board || !lines_complete(&verbs->lines, &done[i], &next))
			*next++ = completion_of(verbs, &done[i]);
	if (replaced && count < wanted)
		switchboard_sweep(verbs->board, replaced);
	if (verbs->board)
		lines_progress(&verbs->lines, &next, completions + capacity);
	return next - completions;
}

static void arm(struct queue *queue)
{
	const struct verbs_queue *verbs = to_verbs(queue);
	struct ibv_cq *cq;
	void *context;

	while (!ibv_get_cq_event(verbs->channel, &cq, &context))
		ibv_ack_cq_events(cq, 1);
	if (verbs->board)
		eventfd_read(switchboard_event_fd(verbs->board), &(eventfd_t){ 0 });
	ibv_req_notify_cq(verbs->cq, 0);
}

const struct nic_driver verbs_driver = {
	.describe = describe,
	.open_route = open_route,
	.close_route = close_route,
	.open_queue = open_queue,
	.close_queue = close_queue,
	.post = post,
	.post_receives = post_receives,
	.poll = poll_queue,
	.arm = arm,
};
