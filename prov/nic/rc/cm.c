#include "nic/rc/cm.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <search.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "nic/rc/port.h"
#include "util/log.h"
#include "util/map.h"
#include "util/thread.h"
#include "util/tunables.h"

#define SLOTS 64
#define REQS_PER_TIMEOUT 16
#define RETRIES 6 /* to rxe, 7 means no limit */
#define MAX_RETIRED 64
#define MAX_READS 16
#define RNR_TIMER_640_US 12
#define PSN_MASK 0xffffff

/* Older releases' active QPs refuse an RDMA write, and so would break if they were probed. */
#define TAKES_PROBES 1

enum cm_kind { CM_REQ = 0x73726401, CM_REP, CM_REJ };

struct cm_message {
	struct srd_cm_address from;
	uint32_t kind, serial, qpn;
	uint8_t mtu, max_rd_atomic;
	uint16_t flags;
};

struct slot {
	char grh[SRD_GRH_SIZE];
	struct cm_message message;
};

struct srd_cm {
	struct srd_nic *nic;
	struct ibv_cq *data_cq;
	struct ibv_srq *srq;
	uint8_t rnr_retries;
	struct srd_cm_address own;
	int event_fd, wake_fd; /* wake_fd wakes the thread */
	pthread_t thread;
	bool has_thread;
	struct srd_keepalive keepalive;

	/* Only the thread uses these once it runs. */
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct slot slots[SLOTS];
	size_t unsent;
	uint64_t next_tick_ns;

	pthread_mutex_t lock; /* for the next five; resolving a dead host can hold it for a second */
	void *accepted;	      /* a tsearch() tree of the latest passive id of each remote address */
	struct list connecting;
	uint32_t next_serial;
	bool closing;
	bool refuses_peers;

	pthread_mutex_t qpn_lock; /* for the rest; held only briefly */
	struct srd_map by_qpn;	  /* the passive ids, retired or not, by our QP number */
	struct list retired;
	_Atomic size_t retired_count;
};

static uint64_t timeout_ns(void)
{
	return MAX(MIN(srd_tunables.verbs_timeout, UINT32_MAX), 1) * NS_PER_MS;
}

/* QPs */

static int create_qp(struct srd_cm *cm, struct srd_cm_id *id, bool is_active)
{
	const struct srd_card *card = cm->nic->card;
	struct ibv_qp_init_attr qp_attr = {
		.send_cq = cm->data_cq,
		.recv_cq = cm->data_cq,
		.srq = is_active ? NULL : cm->srq,
		.cap = { (is_active ? SRD_RC_SQ_DEPTH : 0) + 1 /* for a probe */, 1, card->max_send_sge, 1,
			 card->max_inline },
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
	};
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT,
				    .port_num = 1,
				    .qp_access_flags =
					    IBV_ACCESS_REMOTE_WRITE | (is_active ? 0 : IBV_ACCESS_REMOTE_READ) };
	int error;

	id->qp = ibv_create_qp(cm->nic->pd, &qp_attr);
	if (!id->qp)
		return errno > 0 ? -errno : -FI_ENOMEM;
	error = ibv_modify_qp(id->qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
	if (!error)
		return 0;
	ibv_destroy_qp(id->qp);
	id->qp = NULL;
	return -FI_EINVAL;
}

static uint8_t max_rd_atomic_of(const struct srd_card *card)
{
	return MIN(MIN(card->dev_attr.max_qp_rd_atom, card->dev_attr.max_qp_init_rd_atom), MAX_READS);
}

/* The card waits 4.096 us times 2 to this power for each acknowledgement. */
static uint8_t timeout_exponent(void)
{
	return MIN(63 - __builtin_clzll(MAX(timeout_ns() / (RETRIES + 1) / 4096, 2)), 31);
}

static int connect_qp(const struct srd_cm *cm, const struct srd_cm_id *id, const struct cm_message *message)
{
	const struct srd_card *card = cm->nic->card;
	/* A PSN from the serial number keeps out stray packets for an earlier QP with this number. */
	const uint32_t psn = srd_hash(id->serial) & PSN_MASK;
	struct ibv_qp_attr qp_attr = { .qp_state = IBV_QPS_RTR,
				       .path_mtu = MIN(card->port.active_mtu, message->mtu),
				       .rq_psn = psn,
				       .sq_psn = psn,
				       .dest_qp_num = message->qpn,
				       .ah_attr = srd_rc_ah_attr(card, &id->remote.gid),
				       .max_rd_atomic = MIN(max_rd_atomic_of(card), message->max_rd_atomic),
				       .max_dest_rd_atomic = max_rd_atomic_of(card),
				       .min_rnr_timer = RNR_TIMER_640_US,
				       .timeout = timeout_exponent(),
				       .retry_cnt = RETRIES,
				       .rnr_retry = cm->rnr_retries };
	const int error = ibv_modify_qp(id->qp, &qp_attr,
					IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
						IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);

	qp_attr.qp_state = IBV_QPS_RTS;
	return -(error ?:
			 ibv_modify_qp(id->qp, &qp_attr,
				       IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
					       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

/* CM messages. One that cannot be sent counts as lost, and the active side repeats its request. */

/* False if no AH can be created for the remote GID. */
static bool send_message(struct srd_cm *cm, const struct srd_cm_id *id, enum cm_kind kind, uint32_t serial)
{
	const struct srd_card *card = cm->nic->card;
	struct cm_message message = {
		cm->own, kind, serial, id->qp->qp_num, card->port.active_mtu, max_rd_atomic_of(card), TAKES_PROBES
	};
	struct ibv_ah_attr ah_attr = srd_rc_ah_attr(card, &id->remote.gid);
	struct ibv_ah *ah = cm->unsent < SLOTS ? ibv_create_ah(cm->nic->pd, &ah_attr) : NULL;
	struct ibv_send_wr *bad_wr, wr = { .wr_id = (uintptr_t)ah,
					   .sg_list = &(struct ibv_sge){ (uintptr_t)&message, sizeof(message), 0 },
					   .num_sge = 1,
					   .opcode = IBV_WR_SEND,
					   .send_flags = IBV_SEND_INLINE,
					   .wr.ud = { ah, id->remote.qpn, id->remote.qkey } };

	if (ah && ibv_post_send(cm->qp, &wr, &bad_wr))
		ibv_destroy_ah(ah);
	else if (ah)
		cm->unsent++;
	return ah || cm->unsent == SLOTS;
}

static int post_recv(struct srd_cm *cm, size_t slot)
{
	struct ibv_sge sge = { (uintptr_t)&cm->slots[slot], sizeof(struct slot), cm->mr->lkey };
	struct ibv_recv_wr *bad_wr, wr = { .wr_id = slot, .sg_list = &sge, .num_sge = 1 };

	return -ibv_post_recv(cm->qp, &wr, &bad_wr);
}

/* The passive side */

/* An id starts with its remote address, so a plain address can serve as the search key. */
static int compare_addresses(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(struct srd_cm_address));
}

static void destroy_accepted(void *passive)
{
	ibv_destroy_qp(((struct srd_cm_id *)passive)->qp);
	free(passive);
}

/* Under qpn_lock. */
static void retire(struct srd_cm *cm, struct srd_cm_id *passive)
{
	ibv_modify_qp(passive->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
	list_append(&cm->retired, &passive->link);
	cm->retired_count++;
}

static bool insert_accepted(struct srd_cm *cm, struct srd_cm_id *passive, bool takes_probes)
{
	struct srd_cm_id **node = NULL;

	pthread_mutex_lock(&cm->qpn_lock);
	if (srd_map_put(&cm->by_qpn, passive->qp->qp_num, passive))
		node = tsearch(passive, &cm->accepted, compare_addresses);
	if (!node) {
		srd_map_take(&cm->by_qpn, passive->qp->qp_num);
	} else if (*node != passive) {
		retire(cm, *node);
		*node = passive;
	}
	if (node && takes_probes)
		srd_keepalive_watch(&cm->keepalive, &passive->keepalive, passive->qp);
	pthread_mutex_unlock(&cm->qpn_lock);
	return node;
}

static void accept_request(struct srd_cm *cm, const struct cm_message *req)
{
	struct srd_cm_id *passive = malloc(sizeof(*passive));
	int error = -ENOMEM;

	if (passive) {
		*passive = (struct srd_cm_id){ .remote = req->from, .serial = req->serial };
		error = create_qp(cm, passive, false) ?: connect_qp(cm, passive, req);
	}
	if (!error && insert_accepted(cm, passive, req->flags & TAKES_PROBES)) {
		send_message(cm, passive, CM_REP, req->serial);
		return;
	}
	srd_warn(FI_LOG_EP_CTRL, "cannot accept a connection: %s", strerror(-error ?: ENOMEM));
	if (passive && passive->qp)
		ibv_destroy_qp(passive->qp);
	free(passive);
}

/*
 * While our application makes no progress, the active side meets RNR and reconnects again and again, and nothing frees
 * the QPs that those connections replace. Past MAX_RETIRED of them, its requests are rejected.
 */
static void handle_request(struct srd_cm *cm, const struct cm_message *req)
{
	struct srd_cm_id **known = tfind(&req->from, &cm->accepted, compare_addresses);
	const bool is_new = !known || (int32_t)(req->serial - (*known)->serial) > 0;

	if (is_new && known && cm->retired_count >= MAX_RETIRED)
		send_message(cm, *known, CM_REJ, req->serial);
	else if (is_new)
		accept_request(cm, req);
	else if (req->serial == (*known)->serial)
		send_message(cm, *known, CM_REP, req->serial);
}

bool srd_cm_remote_of(struct srd_cm *cm, uint32_t qpn, struct srd_cm_address *remote)
{
	struct srd_cm_id *id;

	pthread_mutex_lock(&cm->qpn_lock);
	id = srd_map_get(&cm->by_qpn, qpn);
	if (id) {
		*remote = id->remote;
		srd_keepalive_note_use(&cm->keepalive, &id->keepalive);
	}
	pthread_mutex_unlock(&cm->qpn_lock);
	return id;
}

/* Under the lock. */
static void drop_accepted(struct srd_cm *cm, struct srd_cm_id *passive)
{
	tdelete(passive, &cm->accepted, compare_addresses);
	pthread_mutex_lock(&cm->qpn_lock);
	retire(cm, passive);
	pthread_mutex_unlock(&cm->qpn_lock);
}

void srd_cm_refuse_peers(struct srd_cm *cm)
{
	pthread_mutex_lock(&cm->lock);
	cm->refuses_peers = true;
	while (cm->accepted)
		drop_accepted(cm, *(struct srd_cm_id **)cm->accepted);
	pthread_mutex_unlock(&cm->lock);
}

void srd_cm_probe_completed(struct srd_cm *cm, const struct ibv_wc *ibv_wc)
{
	struct srd_cm_id *passive, **latest;

	pthread_mutex_lock(&cm->qpn_lock);
	passive = srd_map_get(&cm->by_qpn, ibv_wc->qp_num);
	pthread_mutex_unlock(&cm->qpn_lock);
	if (!passive || !srd_keepalive_has_failed(&passive->keepalive, ibv_wc))
		return;

	pthread_mutex_lock(&cm->lock);
	latest = tfind(passive, &cm->accepted, compare_addresses);
	if (latest && *latest == passive)
		drop_accepted(cm, passive);
	pthread_mutex_unlock(&cm->lock);
}

size_t srd_cm_retired_count(const struct srd_cm *cm)
{
	return cm->retired_count;
}

void srd_cm_free_retired(struct srd_cm *cm, size_t count)
{
	pthread_mutex_lock(&cm->qpn_lock);
	for (cm->retired_count -= count; count; count--) {
		struct srd_cm_id *passive = list_pop(&cm->retired, struct srd_cm_id, link);

		srd_keepalive_unwatch(&cm->keepalive, &passive->keepalive);
		destroy_accepted(srd_map_take(&cm->by_qpn, passive->qp->qp_num));
	}
	pthread_mutex_unlock(&cm->qpn_lock);
}

/* The active side */

static void end_connecting(struct srd_cm *cm, struct srd_cm_id *active, enum srd_cm_state state)
{
	list_remove(&active->link);
	if (state == SRD_CM_ESTABLISHED)
		srd_keepalive_watch(&cm->keepalive, &active->keepalive, active->qp);
	active->state = state;
	eventfd_write(cm->event_fd, 1);
}

static void handle_reply(struct srd_cm *cm, const struct cm_message *reply)
{
	list_for_each(struct srd_cm_id, active, &cm->connecting, link)
		if (active->serial == reply->serial && !compare_addresses(&active->remote, &reply->from))
			end_connecting(cm, active,
				       reply->kind == CM_REJ	     ? SRD_CM_REJECTED :
				       connect_qp(cm, active, reply) ? SRD_CM_UNREACHABLE :
								       SRD_CM_ESTABLISHED);
}

/* Returns when the next request is due. */
static uint64_t resend_requests(struct srd_cm *cm)
{
	const uint64_t time_ns = now_ns();
	uint64_t due_ns = NEVER;

	list_for_each(struct srd_cm_id, active, &cm->connecting, link) {
		const bool is_due = time_ns >= active->next_req_ns && cm->unsent < SLOTS;

		if (is_due)
			active->next_req_ns = time_ns + timeout_ns() / REQS_PER_TIMEOUT;
		if (time_ns >= active->deadline_ns || (is_due && !send_message(cm, active, CM_REQ, active->serial)))
			end_connecting(cm, active, SRD_CM_UNREACHABLE);
		else
			due_ns = MIN(due_ns, active->next_req_ns);
	}
	return due_ns;
}

int srd_cm_connect(struct srd_cm *cm, struct srd_cm_id *id)
{
	const int error = create_qp(cm, id, true);

	if (error)
		return error;
	id->state = SRD_CM_REQ_SENT;
	id->next_req_ns = 0;
	id->deadline_ns = now_ns() + timeout_ns();
	pthread_mutex_lock(&cm->lock);
	id->serial = cm->next_serial++;
	list_append(&cm->connecting, &id->link);
	pthread_mutex_unlock(&cm->lock);
	eventfd_write(cm->wake_fd, 1);
	return 0;
}

void srd_cm_disconnect(struct srd_cm *cm, struct srd_cm_id *id)
{
	pthread_mutex_lock(&cm->lock);
	list_remove(&id->link);
	pthread_mutex_unlock(&cm->lock);
	srd_keepalive_unwatch(&cm->keepalive, &id->keepalive);
	ibv_destroy_qp(id->qp);
	id->qp = NULL;
}

/* The thread */

/* The CQ's reader posts the probes, so a tick wakes it. Returns when the next is due. */
static uint64_t tick(struct srd_cm *cm)
{
	const uint64_t time_ns = now_ns();

	if (!cm->keepalive.count)
		return NEVER;
	if (time_ns >= cm->next_tick_ns) {
		cm->next_tick_ns = time_ns + timeout_ns();
		cm->keepalive.tick++;
		eventfd_write(cm->event_fd, 1);
	}
	return cm->next_tick_ns;
}

static void take_completions(struct srd_cm *cm)
{
	for (struct ibv_wc ibv_wc; ibv_poll_cq(cm->cq, 1, &ibv_wc) > 0;) {
		const struct cm_message *message;

		if (ibv_wc.wr_id >= SLOTS) {
			ibv_destroy_ah(as_pointer(ibv_wc.wr_id));
			cm->unsent--;
			continue;
		}
		message = &cm->slots[ibv_wc.wr_id].message;
		if (cm->closing || ibv_wc.status == IBV_WC_WR_FLUSH_ERR)
			continue;
		if (!ibv_wc.status && ibv_wc.byte_len == sizeof(struct slot) && ibv_wc.src_qp == message->from.qpn) {
			if (message->kind == CM_REQ && !cm->refuses_peers)
				handle_request(cm, message);
			else if (message->kind == CM_REP || message->kind == CM_REJ)
				handle_reply(cm, message);
		}
		post_recv(cm, ibv_wc.wr_id);
	}
}

static void *run_cm(void *argument)
{
	struct srd_cm *cm = argument;
	struct pollfd events[] = { { cm->channel->fd, POLLIN, 0 }, { cm->wake_fd, POLLIN, 0 } };

	for (;;) {
		struct ibv_cq *cq;
		uint64_t due_ns, next_tick_ns;
		void *context;
		bool is_done;

		while (!ibv_get_cq_event(cm->channel, &cq, &context))
			ibv_ack_cq_events(cq, 1);
		eventfd_read(cm->wake_fd, &(eventfd_t){ 0 });
		ibv_req_notify_cq(cm->cq, 0);
		pthread_mutex_lock(&cm->lock);
		take_completions(cm);
		due_ns = resend_requests(cm);
		is_done = cm->closing && !cm->unsent;
		pthread_mutex_unlock(&cm->lock);
		if (is_done)
			return NULL;
		next_tick_ns = tick(cm);
		due_ns = MIN(due_ns, next_tick_ns);
		poll(events, ARRAY_SIZE(events),
		     due_ns == NEVER ? -1 : (int)((due_ns - MIN(due_ns, now_ns())) / NS_PER_MS + 1));
	}
}

static int start_thread(struct srd_cm *cm)
{
	const int error = srd_thread_start(&cm->thread, run_cm, cm);

	cm->has_thread = !error;
	return -error;
}

static int open_objects(struct srd_cm *cm)
{
	const struct ibv_qp_cap capacity = { SLOTS, SLOTS, 1, 1, sizeof(struct cm_message) };
	struct srd_nic *nic = cm->nic;
	int error = 0;

	if ((cm->event_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
	    (cm->wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0 ||
	    !(cm->channel = ibv_create_comp_channel(nic->context)) || fcntl(cm->channel->fd, F_SETFL, O_NONBLOCK) ||
	    !(cm->cq = ibv_create_cq(nic->context, 2 * SLOTS, NULL, cm->channel, 0)) ||
	    !(cm->mr = ibv_reg_mr(nic->pd, cm->slots, sizeof(cm->slots), IBV_ACCESS_LOCAL_WRITE)) ||
	    !(cm->qp = srd_rc_create_ud_qp(nic, cm->cq, capacity, cm->own.qkey)))
		return -errno;
	cm->own.qpn = cm->qp->qp_num;
	for (size_t slot = 0; slot < SLOTS && !error; slot++)
		error = post_recv(cm, slot);
	return error ?: start_thread(cm);
}

int srd_cm_open(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct ibv_cq *cq, struct ibv_srq *srq,
		struct srd_cm **result)
{
	struct srd_cm *cm = malloc(sizeof(*cm));
	int error;

	if (!cm)
		return -ENOMEM;
	*cm = (struct srd_cm){ .nic = nic,
			       .data_cq = cq,
			       .srq = srq,
			       .rnr_retries = attr->rnr_retries,
			       .own = { .gid = nic->card->gid, .qkey = attr->qkey },
			       .event_fd = -1,
			       .wake_fd = -1,
			       .lock = PTHREAD_MUTEX_INITIALIZER,
			       .qpn_lock = PTHREAD_MUTEX_INITIALIZER,
			       .next_serial = attr->qkey };
	list_init(&cm->connecting);
	list_init(&cm->retired);
	srd_keepalive_init(&cm->keepalive);
	error = open_objects(cm);
	if (error)
		srd_cm_close(cm);
	else
		*result = cm;
	return error;
}

static void leave_alone(void *unused)
{
}

void srd_cm_close(struct srd_cm *cm)
{
	if (cm->has_thread) {
		pthread_mutex_lock(&cm->lock);
		cm->closing = true;
		pthread_mutex_unlock(&cm->lock);
		/* The error state flushes the unsent messages, whose AHs the thread then destroys. */
		ibv_modify_qp(cm->qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_ERR }, IBV_QP_STATE);
		eventfd_write(cm->wake_fd, 1);
		pthread_join(cm->thread, NULL);
	}
	tdestroy(cm->accepted, leave_alone);
	srd_map_clear(&cm->by_qpn, destroy_accepted);
	if (cm->qp)
		ibv_destroy_qp(cm->qp);
	if (cm->mr)
		ibv_dereg_mr(cm->mr);
	if (cm->cq)
		ibv_destroy_cq(cm->cq);
	if (cm->channel)
		ibv_destroy_comp_channel(cm->channel);
	if (cm->wake_fd >= 0)
		close(cm->wake_fd);
	if (cm->event_fd >= 0)
		close(cm->event_fd);
	free(cm);
}

uint32_t srd_cm_qpn(const struct srd_cm *cm)
{
	return cm->own.qpn;
}

struct srd_keepalive *srd_cm_keepalive(struct srd_cm *cm)
{
	return &cm->keepalive;
}

int srd_cm_event_fd(const struct srd_cm *cm)
{
	return cm->event_fd;
}
