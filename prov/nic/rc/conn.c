#include "nic/rc/conn.h"

#include <errno.h>
#include <search.h>

#include "util/log.h"

#define WRS_PER_POST 16

struct wr_list {
	struct srd_wr *first, *last;
};

struct rc_conn {
	struct srd_cm_id cm_id; /* has a QP from connecting until that QP has failed and is drained */
	struct list in_all, in_busy;
	struct wr_list waiting, flushed, failed;
	size_t posted;
	uint8_t failure;       /* the status that broke the QP */
	uint8_t failed_status; /* for the WRs in failed */
	bool stopped_there;    /* the peer has executed nothing behind the WR that failed */
};

static void append(struct wr_list *list, struct srd_wr *wr)
{
	wr->next = NULL;
	*(list->first ? &list->last->next : &list->first) = wr;
	list->last = wr;
}

/* Moves all WRs of front to the start of list. */
static void prepend_all(struct wr_list *list, struct wr_list *front)
{
	if (!front->first)
		return;
	front->last->next = list->first;
	*list = (struct wr_list){ front->first, list->first ? list->last : front->last };
	front->first = NULL;
}

/* A connection starts with its remote address, so a plain address can serve as the search key. */
static int compare_addresses(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(struct srd_cm_address));
}

static void mark_busy(struct srd_rc_conns *conns, struct rc_conn *conn)
{
	if (list_empty(&conn->in_busy))
		list_append(&conns->busy, &conn->in_busy);
}

static struct rc_conn *conn_for(struct srd_rc_conns *conns, const struct srd_wr *wr)
{
	const struct srd_cm_address remote = { wr->ah->gid, wr->qpn, wr->qkey };
	struct rc_conn **found = tfind(&remote, &conns->by_remote, compare_addresses), *conn;

	if (found)
		return *found;
	conn = calloc(1, sizeof(*conn));
	if (!conn)
		return NULL;
	conn->cm_id.remote = remote;
	if (!tsearch(conn, &conns->by_remote, compare_addresses)) {
		free(conn);
		return NULL;
	}
	list_append(&conns->all, &conn->in_all);
	list_append(&conns->busy, &conn->in_busy);
	return conn;
}

static void disconnect(struct srd_rc_conns *conns, struct rc_conn *conn)
{
	if (!conn->cm_id.qp)
		return;
	srd_map_take(&conns->by_qpn, conn->cm_id.qp->qp_num);
	srd_cm_disconnect(conns->cm, &conn->cm_id);
	conn->failure = SRD_WC_SUCCESS;
}

static void destroy(struct srd_rc_conns *conns, struct rc_conn *conn)
{
	disconnect(conns, conn);
	tdelete(conn, &conns->by_remote, compare_addresses);
	list_remove(&conn->in_all);
	list_remove(&conn->in_busy);
	free(conn);
}

static void fail_waiting(struct rc_conn *conn, enum srd_wc_status status)
{
	prepend_all(&conn->waiting, &conn->failed);
	prepend_all(&conn->failed, &conn->waiting);
	conn->failed_status = status;
}

static void start_connecting(struct srd_rc_conns *conns, struct rc_conn *conn)
{
	int error = srd_cm_connect(conns->cm, &conn->cm_id);

	if (!error && !srd_map_put(&conns->by_qpn, conn->cm_id.qp->qp_num, conn))
		error = -ENOMEM;
	if (error) {
		srd_warn(FI_LOG_EP_DATA, "cannot create a QP for a peer: %s", strerror(-error));
		disconnect(conns, conn);
		fail_waiting(conn, SRD_WC_QP_ERROR);
	}
}

static void post_waiting(struct rc_conn *conn)
{
	while (conn->waiting.first && conn->posted < SRD_RC_SQ_DEPTH) {
		struct ibv_send_wr ibv_wrs[WRS_PER_POST], *bad_wr = NULL;
		struct ibv_sge sg_lists[WRS_PER_POST][SRD_MAX_SEND_SGE];
		const size_t room = MIN(SRD_RC_SQ_DEPTH - conn->posted, WRS_PER_POST);
		size_t count = 0;

		for (struct srd_wr *wr = conn->waiting.first; wr && count < room; count++) {
			ibv_wrs[count] = srd_rc_send_wr(wr, sg_lists[count]);
			wr = wr->next;
			ibv_wrs[count].next = wr && count + 1 < room ? &ibv_wrs[count + 1] : NULL;
		}
		if (ibv_post_send(conn->cm_id.qp, ibv_wrs, &bad_wr))
			count = bad_wr ? bad_wr - ibv_wrs : 0;
		else
			bad_wr = NULL;
		for (conn->posted += count; count && conn->waiting.first; count--)
			conn->waiting.first = conn->waiting.first->next;
		if (bad_wr)
			fail_waiting(conn, SRD_WC_QP_ERROR);
	}
}

static void advance(struct srd_rc_conns *conns, struct rc_conn *conn)
{
	if (conn->failure && !conn->posted) {
		prepend_all(&conn->waiting, &conn->flushed);
		if (conn->failure == SRD_WC_UNRESPONSIVE)
			fail_waiting(conn, SRD_WC_UNRESPONSIVE);
		disconnect(conns, conn);
	}
	if (conn->cm_id.qp && conn->cm_id.state >= SRD_CM_REJECTED) {
		fail_waiting(conn, conn->cm_id.state == SRD_CM_REJECTED ? SRD_WC_RNR : SRD_WC_UNREACHABLE);
		disconnect(conns, conn);
	}
	if (!conn->cm_id.qp && conn->waiting.first)
		start_connecting(conns, conn);
	if (conn->cm_id.qp && conn->cm_id.state == SRD_CM_ESTABLISHED && !conn->failure)
		post_waiting(conn);
}

int srd_rc_conns_post(struct srd_rc_conns *conns, struct srd_wr *first)
{
	struct srd_wr *next;

	for (const struct srd_wr *wr = first; wr; wr = wr->next)
		if (!conn_for(conns, wr))
			return -ENOMEM;
	for (struct srd_wr *wr = first; wr; wr = next) {
		struct rc_conn *conn = conn_for(conns, wr);

		next = wr->next;
		append(&conn->waiting, wr);
		mark_busy(conns, conn);
	}
	srd_rc_conns_progress(conns, NULL, NULL);
	return 0;
}

int srd_rc_conns_flush(struct srd_rc_conns *conns)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_ERR };

	list_for_each(struct rc_conn, conn, &conns->all, in_all) {
		if (conn->posted && ibv_modify_qp(conn->cm_id.qp, &attr, IBV_QP_STATE))
			return -EIO;
		fail_waiting(conn, SRD_WC_FLUSHED);
		mark_busy(conns, conn);
	}
	return 0;
}

static void add_wc(struct srd_wc **next, struct srd_wr *wr, enum srd_wc_status status)
{
	*(*next)++ = (struct srd_wc){ .wr = wr, .opcode = SRD_OPCODE_SEND, .status = status };
}

/* An RDMA read fails locally only when its data comes back, by when the peer may have executed later WRs. */
static bool stops_the_connection(const struct srd_wr *wr, enum srd_wc_status status)
{
	return status == SRD_WC_RNR || status == SRD_WC_BAD_RKEY || status == SRD_WC_RECV_TOO_SHORT ||
	       (wr->opcode != SRD_OPCODE_RDMA_READ && (status == SRD_WC_BAD_LKEY || status == SRD_WC_BAD_LENGTH));
}

static void probe_completed(struct srd_rc_conns *conns, struct rc_conn *conn, const struct ibv_wc *ibv_wc)
{
	if (!srd_keepalive_has_failed(&conn->cm_id.keepalive, ibv_wc) || conn->failure)
		return;
	conn->failure = SRD_WC_UNRESPONSIVE;
	conn->stopped_there = false;
	mark_busy(conns, conn);
}

bool srd_rc_conns_complete(struct srd_rc_conns *conns, const struct ibv_wc *ibv_wc, struct srd_wc **next)
{
	struct rc_conn *conn = srd_map_get(&conns->by_qpn, ibv_wc->qp_num);
	struct srd_wr *wr = as_pointer(ibv_wc->wr_id);

	if (!conn)
		return false;
	srd_keepalive_note_use(srd_cm_keepalive(conns->cm), &conn->cm_id.keepalive);
	if (ibv_wc->wr_id == SRD_RC_PROBE_WR_ID) {
		probe_completed(conns, conn, ibv_wc);
		return true;
	}
	conn->posted--;
	if (!ibv_wc->status) {
		add_wc(next, wr, SRD_WC_SUCCESS);
		return true;
	}
	mark_busy(conns, conn);
	if (!conn->failure) {
		conn->failure = srd_rc_status_of(ibv_wc->status);
		conn->stopped_there = stops_the_connection(wr, conn->failure);
		add_wc(next, wr, conn->failure);
	} else if (conn->failure == SRD_WC_RNR && wr->opcode == SRD_OPCODE_SEND) {
		add_wc(next, wr, SRD_WC_RNR); /* a repost would cost a connection just to meet RNR again */
	} else if (conn->stopped_there) {
		append(&conn->flushed, wr);
	} else {
		add_wc(next, wr,
		       conn->failure == SRD_WC_UNRESPONSIVE ? SRD_WC_UNRESPONSIVE : srd_rc_status_of(ibv_wc->status));
	}
	return true;
}

void srd_rc_conns_progress(struct srd_rc_conns *conns, struct srd_wc **next, const struct srd_wc *end)
{
	list_for_each(struct rc_conn, conn, &conns->busy, in_busy) {
		advance(conns, conn);
		while (conn->failed.first && next && *next < end) {
			struct srd_wr *wr = conn->failed.first;

			conn->failed.first = wr->next;
			add_wc(next, wr, conn->failed_status);
		}
		if (conn->failed.first || conn->waiting.first || conn->failure)
			continue;
		if (conn->cm_id.qp)
			list_remove(&conn->in_busy);
		else
			destroy(conns, conn);
	}
}

void srd_rc_conns_init(struct srd_rc_conns *conns, struct srd_cm *cm)
{
	*conns = (struct srd_rc_conns){ .cm = cm };
	list_init(&conns->all);
	list_init(&conns->busy);
}

void srd_rc_conns_destroy(struct srd_rc_conns *conns)
{
	list_for_each(struct rc_conn, conn, &conns->all, in_all)
		destroy(conns, conn);
	srd_map_clear(&conns->by_qpn, NULL);
}
