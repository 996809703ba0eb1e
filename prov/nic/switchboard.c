#include "nic/switchboard.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <search.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "core/provider.h"
#include "util/map.h"

#define SLOTS 64
#define CALLS_PER_TIMEOUT 16
#define RETRIES 6 /* rxe takes 7 for no limit */
#define MAX_REPLACED 64
#define MAX_READS 16
#define RNR_TIMER_640_US 12
#define PSN_MASK 0xffffff

enum kind { CALL = 0x73726401, ANSWER, NOT_NOW };

struct message {
	struct contact from;
	uint32_t kind, serial, qp_number;
	uint8_t mtu, reads;
	uint16_t reserved;
};

struct slot {
	char prefix[NIC_DATAGRAM_PREFIX];
	struct message message;
};

struct switchboard {
	struct nic *nic;
	struct ibv_cq *data_cq;
	struct ibv_srq *receives;
	uint8_t rnr_retries;
	struct contact own;
	int event_fd, wake_fd; /* the latter is the thread's */
	pthread_t thread;
	bool has_thread;

	/* Only the thread uses these once it runs. */
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct slot slots[SLOTS];
	size_t unsent;
	void *callers; /* a tsearch() tree of their latest connections */

	pthread_mutex_t lock; /* for these three; finding the way to a dead host can hold it for a second */
	struct list calls;
	uint32_t next_serial;
	bool closing;

	pthread_mutex_t numbers_lock; /* for these, and only briefly */
	struct map by_number;	      /* of our QP: the callers' connections, replaced or not */
	struct list replaced;
	_Atomic size_t replaced_count;
};

static uint64_t timeout_ns(void)
{
	return MAX(MIN(tunables.verbs_timeout, UINT32_MAX), 1) * NS_PER_MS;
}

/* QPs */

static int create_qp(struct switchboard *board, struct connection *connection, bool calls)
{
	const struct card *card = board->nic->card;
	struct ibv_qp_init_attr wanted = {
		.send_cq = board->data_cq,
		.recv_cq = board->data_cq,
		.srq = calls ? NULL : board->receives,
		.cap = { calls ? CONNECTION_DEPTH : 1, 1, card->max_send_spans, 1, card->max_inline },
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
	};
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT,
				    .port_num = 1,
				    .qp_access_flags = calls ? 0 : IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE };
	int error;

	connection->qp = ibv_create_qp(board->nic->pd, &wanted);
	if (!connection->qp)
		return errno > 0 ? -errno : -FI_ENOMEM;
	error = ibv_modify_qp(connection->qp, &init,
			      IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	if (!error)
		return 0;
	ibv_destroy_qp(connection->qp);
	connection->qp = NULL;
	return -FI_EINVAL;
}

static uint8_t own_reads(const struct card *card)
{
	return MIN(MIN(card->verbs.max_qp_rd_atom, card->verbs.max_qp_init_rd_atom), MAX_READS);
}

/* The card waits 4.096 us times 2 to this power for each acknowledgement. */
static uint8_t timeout_exponent(void)
{
	return MIN(63 - __builtin_clzll(MAX(timeout_ns() / (RETRIES + 1) / 4096, 2)), 31);
}

static int connect_qp(const struct switchboard *board, const struct connection *connection,
		      const struct message *theirs)
{
	const struct card *card = board->nic->card;
	/* Stray packets for an earlier QP with this number will not fit. */
	const uint32_t psn = hash(connection->serial) & PSN_MASK;
	struct ibv_qp_attr wanted = { .qp_state = IBV_QPS_RTR,
				      .path_mtu = MIN(card->port.active_mtu, theirs->mtu),
				      .rq_psn = psn,
				      .sq_psn = psn,
				      .dest_qp_num = theirs->qp_number,
				      .ah_attr = port_path_to(card, &connection->far.gid),
				      .max_rd_atomic = MIN(own_reads(card), theirs->reads),
				      .max_dest_rd_atomic = own_reads(card),
				      .min_rnr_timer = RNR_TIMER_640_US,
				      .timeout = timeout_exponent(),
				      .retry_cnt = RETRIES,
				      .rnr_retry = board->rnr_retries };
	const int error = ibv_modify_qp(connection->qp, &wanted,
					IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
						IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);

	wanted.qp_state = IBV_QPS_RTS;
	return -(error ?:
			 ibv_modify_qp(connection->qp, &wanted,
				       IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

/* Datagrams. One that cannot be sent is as good as lost, and the caller repeats itself. */

/* False if there is no way to that host. */
static bool say(struct switchboard *board, const struct connection *connection, enum kind kind, uint32_t serial)
{
	const struct card *card = board->nic->card;
	struct message message = { board->own,	    kind, serial, connection->qp->qp_num, card->port.active_mtu,
				   own_reads(card), 0 };
	struct ibv_ah_attr path = port_path_to(card, &connection->far.gid);
	struct ibv_ah *ah = board->unsent < SLOTS ? ibv_create_ah(board->nic->pd, &path) : NULL;
	struct ibv_send_wr *refused,
		request = { .wr_id = (uintptr_t)ah,
			    .sg_list = &(struct ibv_sge){ (uintptr_t)&message, sizeof(message), 0 },
			    .num_sge = 1,
			    .opcode = IBV_WR_SEND,
			    .send_flags = IBV_SEND_INLINE,
			    .wr.ud = { ah, connection->far.qpn, connection->far.qkey } };

	if (ah && ibv_post_send(board->qp, &request, &refused))
		ibv_destroy_ah(ah);
	else if (ah)
		board->unsent++;
	return ah || board->unsent == SLOTS;
}

static int listen_at(struct switchboard *board, size_t slot)
{
	struct ibv_sge span = { (uintptr_t)&board->slots[slot], sizeof(struct slot), board->mr->lkey };
	struct ibv_recv_wr *refused, request = { .wr_id = slot, .sg_list = &span, .num_sge = 1 };

	return -ibv_post_recv(board->qp, &request, &refused);
}

/* Being called */

/* A connection starts with its contact, so either can be the key. */
static int compare_contacts(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(struct contact));
}

static void destroy_callers(void *caller)
{
	ibv_destroy_qp(((struct connection *)caller)->qp);
	free(caller);
}

static bool enter_caller(struct switchboard *board, struct connection *caller)
{
	struct connection **place = NULL;

	pthread_mutex_lock(&board->numbers_lock);
	if (map_put(&board->by_number, caller->qp->qp_num, caller))
		place = tsearch(caller, &board->callers, compare_contacts);
	if (!place) {
		map_take(&board->by_number, caller->qp->qp_num);
	} else if (*place != caller) {
		ibv_modify_qp((*place)->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
		list_append(&board->replaced, &(*place)->link);
		board->replaced_count++;
		*place = caller;
	}
	pthread_mutex_unlock(&board->numbers_lock);
	return place;
}

static void accept_call(struct switchboard *board, const struct message *call)
{
	struct connection *caller = malloc(sizeof(*caller));
	int error = -ENOMEM;

	if (caller) {
		*caller = (struct connection){ .far = call->from, .serial = call->serial };
		error = create_qp(board, caller, false) ?: connect_qp(board, caller, call);
	}
	if (!error && enter_caller(board, caller)) {
		say(board, caller, ANSWER, call->serial);
		return;
	}
	log_warning(FI_LOG_EP_CTRL, "cannot accept a connection: %s", strerror(-error ?: ENOMEM));
	if (caller && caller->qp)
		ibv_destroy_qp(caller->qp);
	free(caller);
}

/* An application that makes no progress causes both RNR, on which callers call again, and that nothing is swept. */
static void call_arrived(struct switchboard *board, const struct message *call)
{
	struct connection **known = tfind(&call->from, &board->callers, compare_contacts);
	const bool is_new = !known || (int32_t)(call->serial - (*known)->serial) > 0;

	if (is_new && known && board->replaced_count >= MAX_REPLACED)
		say(board, *known, NOT_NOW, call->serial);
	else if (is_new)
		accept_call(board, call);
	else if (call->serial == (*known)->serial)
		say(board, *known, ANSWER, call->serial);
}

bool switchboard_caller(struct switchboard *board, uint32_t qp_number, struct contact *caller)
{
	const struct connection *connection;

	pthread_mutex_lock(&board->numbers_lock);
	connection = map_get(&board->by_number, qp_number);
	if (connection)
		*caller = connection->far;
	pthread_mutex_unlock(&board->numbers_lock);
	return connection;
}

size_t switchboard_replaced_count(const struct switchboard *board)
{
	return board->replaced_count;
}

void switchboard_sweep(struct switchboard *board, size_t count)
{
	pthread_mutex_lock(&board->numbers_lock);
	for (board->replaced_count -= count; count; count--)
		destroy_callers(
			map_take(&board->by_number, list_pop(&board->replaced, struct connection, link)->qp->qp_num));
	pthread_mutex_unlock(&board->numbers_lock);
}

/* Calling */

static void end_call(struct switchboard *board, struct connection *call, enum call_state state)
{
	list_remove(&call->link);
	call->state = state;
	eventfd_write(board->event_fd, 1);
}

static void answer_arrived(struct switchboard *board, const struct message *answer)
{
	list_for_each(struct connection, call, &board->calls, link)
		if (call->serial == answer->serial && !compare_contacts(&call->far, &answer->from))
			end_call(board, call,
				 answer->kind == NOT_NOW	 ? PUT_OFF :
				 connect_qp(board, call, answer) ? UNANSWERED :
								   CONNECTED);
}

/* Returns when it is next due. */
static uint64_t repeat_calls(struct switchboard *board)
{
	const uint64_t time_ns = now_ns();
	uint64_t due_ns = NEVER;

	list_for_each(struct connection, call, &board->calls, link) {
		const bool is_due = time_ns >= call->next_call_ns && board->unsent < SLOTS;

		if (is_due)
			call->next_call_ns = time_ns + timeout_ns() / CALLS_PER_TIMEOUT;
		if (time_ns >= call->deadline_ns || (is_due && !say(board, call, CALL, call->serial)))
			end_call(board, call, UNANSWERED);
		else
			due_ns = MIN(due_ns, call->next_call_ns);
	}
	return due_ns;
}

int switchboard_call(struct switchboard *board, struct connection *connection)
{
	const int error = create_qp(board, connection, true);

	if (error)
		return error;
	connection->state = CALLING;
	connection->next_call_ns = 0;
	connection->deadline_ns = now_ns() + timeout_ns();
	pthread_mutex_lock(&board->lock);
	connection->serial = board->next_serial++;
	list_append(&board->calls, &connection->link);
	pthread_mutex_unlock(&board->lock);
	eventfd_write(board->wake_fd, 1);
	return 0;
}

void switchboard_hang_up(struct switchboard *board, struct connection *connection)
{
	pthread_mutex_lock(&board->lock);
	list_remove(&connection->link);
	pthread_mutex_unlock(&board->lock);
	ibv_destroy_qp(connection->qp);
	connection->qp = NULL;
}

/* The thread */

static void take_completions(struct switchboard *board)
{
	for (struct ibv_wc done; ibv_poll_cq(board->cq, 1, &done) > 0;) {
		const struct message *message;

		if (done.wr_id >= SLOTS) {
			ibv_destroy_ah(as_pointer(done.wr_id));
			board->unsent--;
			continue;
		}
		message = &board->slots[done.wr_id].message;
		if (board->closing || done.status == IBV_WC_WR_FLUSH_ERR)
			continue;
		if (!done.status && done.byte_len == sizeof(struct slot) && done.src_qp == message->from.qpn) {
			if (message->kind == CALL)
				call_arrived(board, message);
			else if (message->kind == ANSWER || message->kind == NOT_NOW)
				answer_arrived(board, message);
		}
		listen_at(board, done.wr_id);
	}
}

static void *operate(void *argument)
{
	struct switchboard *board = argument;
	struct pollfd events[] = { { board->channel->fd, POLLIN, 0 }, { board->wake_fd, POLLIN, 0 } };

	for (;;) {
		struct ibv_cq *cq;
		uint64_t due_ns;
		void *context;
		bool is_done;

		while (!ibv_get_cq_event(board->channel, &cq, &context))
			ibv_ack_cq_events(cq, 1);
		eventfd_read(board->wake_fd, &(eventfd_t){ 0 });
		ibv_req_notify_cq(board->cq, 0);
		pthread_mutex_lock(&board->lock);
		take_completions(board);
		due_ns = repeat_calls(board);
		is_done = board->closing && !board->unsent;
		pthread_mutex_unlock(&board->lock);
		if (is_done)
			return NULL;
		poll(events, ARRAY_SIZE(events),
		     due_ns == NEVER ? -1 : (int)((due_ns - MIN(due_ns, now_ns())) / NS_PER_MS + 1));
	}
}

static int start_thread(struct switchboard *board)
{
	sigset_t all, before;
	int error;

	sigfillset(&all);
	pthread_sigmask(SIG_SETMASK, &all, &before);
	error = pthread_create(&board->thread, NULL, operate, board);
	pthread_sigmask(SIG_SETMASK, &before, NULL);
	board->has_thread = !error;
	return -error;
}

static int open_objects(struct switchboard *board)
{
	const struct ibv_qp_cap capacity = { SLOTS, SLOTS, 1, 1, sizeof(struct message) };
	struct nic *nic = board->nic;
	int error = 0;

	if ((board->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
	    (board->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
	    !(board->channel = ibv_create_comp_channel(nic->context)) ||
	    fcntl(board->channel->fd, F_SETFL, O_NONBLOCK) ||
	    !(board->cq = ibv_create_cq(nic->context, 2 * SLOTS, NULL, board->channel, 0)) ||
	    !(board->mr = ibv_reg_mr(nic->pd, board->slots, sizeof(board->slots), IBV_ACCESS_LOCAL_WRITE)) ||
	    !(board->qp = port_datagram_qp(nic, board->cq, capacity, board->own.qkey)))
		return -errno;
	board->own.qpn = board->qp->qp_num;
	for (size_t slot = 0; slot < SLOTS && !error; slot++)
		error = listen_at(board, slot);
	return error ?: start_thread(board);
}

int switchboard_open(struct nic *nic, const struct queue_wishes *wishes, struct ibv_cq *cq, struct ibv_srq *receives,
		     struct switchboard **result)
{
	struct switchboard *board = malloc(sizeof(*board));
	int error;

	if (!board)
		return -ENOMEM;
	*board = (struct switchboard){ .nic = nic,
				       .data_cq = cq,
				       .receives = receives,
				       .rnr_retries = wishes->rnr_retries,
				       .own = { .gid = nic->card->gid, .qkey = wishes->qkey },
				       .event_fd = -1,
				       .wake_fd = -1,
				       .lock = PTHREAD_MUTEX_INITIALIZER,
				       .numbers_lock = PTHREAD_MUTEX_INITIALIZER,
				       .next_serial = wishes->qkey };
	list_init(&board->calls);
	list_init(&board->replaced);
	error = open_objects(board);
	if (error)
		switchboard_close(board);
	else
		*result = board;
	return error;
}

static void leave_alone(void *unused)
{
}

void switchboard_close(struct switchboard *board)
{
	if (board->has_thread) {
		pthread_mutex_lock(&board->lock);
		board->closing = true;
		pthread_mutex_unlock(&board->lock);
		/* This flushes what is unsent, whose address handles the thread then frees. */
		ibv_modify_qp(board->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
		eventfd_write(board->wake_fd, 1);
		pthread_join(board->thread, NULL);
	}
	tdestroy(board->callers, leave_alone);
	map_clear(&board->by_number, destroy_callers);
	if (board->qp)
		ibv_destroy_qp(board->qp);
	if (board->mr)
		ibv_dereg_mr(board->mr);
	if (board->cq)
		ibv_destroy_cq(board->cq);
	if (board->channel)
		ibv_destroy_comp_channel(board->channel);
	if (board->wake_fd >= 0)
		close(board->wake_fd);
	if (board->event_fd >= 0)
		close(board->event_fd);
	free(board);
}

uint32_t switchboard_number(const struct switchboard *board)
{
	return board->own.qpn;
}

int switchboard_event_fd(const struct switchboard *board)
{
	return board->event_fd;
}
