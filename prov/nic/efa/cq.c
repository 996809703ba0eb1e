/*
 * CQs on the card, and how the QPs of one group share them. A CQ cannot grow, and loses completions if it overflows. So
 * it takes a QP only while it has an entry for every work request that its QPs can have out, and the group then gets
 * another CQ. A poll for one QP parks the completions of the others, and tells their owners.
 */
#include <errno.h>
#include <fcntl.h>
#include <infiniband/efadv.h>
#include <unistd.h>

#include "nic/efa/efa.h"

/* Most groups never get a second QP, so their first CQ is the smaller. */
#define QPS_OF_FIRST_CQ 4
#define QPS_OF_LATER_CQ 64
#define SHARED_POLL_BATCH 16

/* Creating and destroying */

/* Drivers before 2.1 cannot report the GID of a source that has no AH. Such a source's first packets name it anyway. */
static bool create_ibv_cq(struct srd_nic *nic, uint32_t size, struct efa_cq *cq)
{
	const uint64_t flags = cq->unsolicited_write_recv ? EFADV_WC_EX_WITH_IS_UNSOLICITED : 0;
	struct efadv_cq_init_attr efa_attr = { .wc_flags = flags | EFADV_WC_EX_WITH_SGID };
	struct ibv_cq_init_attr_ex common = { .cqe = size,
					      .channel = cq->channel,
					      .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM |
							  IBV_WC_EX_WITH_QP_NUM | IBV_WC_EX_WITH_SRC_QP |
							  IBV_WC_EX_WITH_SLID };

	cq->ibv_cq = efadv_create_cq(nic->context, &common, &efa_attr, sizeof(efa_attr));
	cq->reports_gids = cq->ibv_cq;
	efa_attr.wc_flags = flags;
	if (!cq->ibv_cq && (errno == EOPNOTSUPP || errno == EINVAL))
		cq->ibv_cq = efadv_create_cq(nic->context, &common, &efa_attr, sizeof(efa_attr));
	return cq->ibv_cq;
}

static int open_cq(struct srd_nic *nic, uint32_t size, struct efa_cq *cq)
{
	/* Older cards have no completion events, and say so only by failing here. Their waiters poll. */
	cq->channel = cq->notifies ? ibv_create_comp_channel(nic->context) : NULL;
	if (cq->channel) {
		if (create_ibv_cq(nic, size, cq))
			return fcntl(cq->channel->fd, F_SETFL, O_NONBLOCK) ? -errno : 0;
		ibv_destroy_comp_channel(cq->channel);
		cq->channel = NULL;
	}
	return create_ibv_cq(nic, size, cq) ? 0 : -errno;
}

static void destroy_cq(struct efa_cq *cq)
{
	if (cq->ibv_cq)
		ibv_destroy_cq(ibv_cq_ex_to_cq(cq->ibv_cq));
	if (cq->channel)
		ibv_destroy_comp_channel(cq->channel);
	for (struct efa_parked *next; cq->spare; cq->spare = next) {
		next = cq->spare->next;
		free(cq->spare);
	}
	srd_map_clear(&cq->qps_by_qpn, NULL);
	list_remove(&cq->in_group);
	free(cq);
}

static int create_cq(struct srd_nic *nic, const struct srd_qp_init_attr *attr, bool wants_rings, struct efa_qp *qp)
{
	struct list *group = attr->cq_group ? &attr->cq_group->cqs : NULL;
	const uint64_t qps = !group ? 1 : list_empty(group) ? QPS_OF_FIRST_CQ : QPS_OF_LATER_CQ;
	const uint64_t size = MIN(qps * qp->cq_entries + attr->extra_cqe, (uint64_t)nic->card->dev_attr.max_cqe);
	struct efa_cq *cq = malloc(sizeof(*cq));
	int error;

	if (!cq)
		return -ENOMEM;
	*cq = (struct efa_cq){ .notifies = attr->notifies, .unsolicited_write_recv = attr->unsolicited_write_recv };
	list_init(&cq->in_group);
	error = open_cq(nic, size, cq);
	if (error) {
		destroy_cq(cq);
		return error;
	}
	cq->size = cq->ibv_cq->cqe;
	cq->room = cq->size - MIN(cq->size, attr->extra_cqe);
	if (wants_rings)
		srd_efa_rings_open_cq(cq, nic->card);
	if (group)
		list_append(group, &cq->in_group);
	qp->cq = cq;
	return 0;
}

static struct efa_cq *find_cq(const struct srd_qp_init_attr *attr, bool wants_rings, uint32_t entries)
{
	list_for_each(struct efa_cq, cq, &attr->cq_group->cqs, in_group)
		if (cq->room >= entries && cq->notifies == attr->notifies && (wants_rings || !cq->ring.entries) &&
		    cq->unsolicited_write_recv == attr->unsolicited_write_recv)
			return cq;
	return NULL;
}

int srd_efa_cq_join(struct srd_nic *nic, const struct srd_qp_init_attr *attr, bool wants_rings, struct efa_qp *qp)
{
	struct efa_cq *cq;
	int error;

	qp->cq_entries = attr->max_send_wr + attr->max_recv_wr;
	qp->cq = attr->cq_group ? find_cq(attr, wants_rings, qp->cq_entries) : NULL;
	if (!qp->cq && (error = create_cq(nic, attr, wants_rings, qp)))
		return error;
	cq = qp->cq;
	cq->is_shared |= cq->users++;
	qp->cq_entries = MIN(qp->cq_entries, cq->room);
	cq->room -= qp->cq_entries;
	if (!cq->channel)
		return 0;
	/* With a descriptor of its own, a QP can leave an epoll set that the others stay in. */
	qp->qp.event_fd = cq->is_shared ? fcntl(cq->channel->fd, F_DUPFD_CLOEXEC, 0) : cq->channel->fd;
	return qp->qp.event_fd < 0 ? -errno : 0;
}

int srd_efa_cq_add_qp(struct efa_qp *qp)
{
	return srd_map_put(&qp->cq->qps_by_qpn, qp->qp.qpn, qp) ? 0 : -ENOMEM;
}

void srd_efa_cq_leave(struct efa_qp *qp)
{
	if (qp->qp.event_fd >= 0 && qp->qp.event_fd != qp->cq->channel->fd)
		close(qp->qp.event_fd);
	if (!--qp->cq->users)
		destroy_cq(qp->cq);
}

/* Polling */

static size_t poll_card(struct efa_cq *cq, struct efa_qp *only, struct srd_wc *wcs, struct efa_qp **owners,
			size_t capacity)
{
	return cq->ring.entries ? srd_efa_rings_poll(cq, only, wcs, owners, capacity) :
				  srd_efa_libefa_poll(cq, only, wcs, owners, capacity);
}

static void keep_as_spare(struct efa_cq *cq, struct efa_parked *parked)
{
	parked->next = cq->spare;
	cq->spare = parked;
	cq->spare_count++;
}

/* How many completions can be parked, up to wanted. Without memory the others stay on the card. */
static size_t reserve_parking(struct efa_cq *cq, size_t wanted)
{
	for (struct efa_parked *parked; unlikely(cq->spare_count < wanted) && (parked = malloc(sizeof(*parked)));)
		keep_as_spare(cq, parked);
	return MIN(wanted, cq->spare_count);
}

static NOINLINE void park(struct efa_qp *qp, const struct srd_wc *wc)
{
	struct efa_parked *parked = qp->cq->spare;

	qp->cq->spare = parked->next;
	qp->cq->spare_count--;
	*parked = (struct efa_parked){ NULL, *wc };
	*qp->parked_end = parked;
	qp->parked_end = &parked->next;
	qp->has_completions(qp->owner);
}

static void unpark(struct efa_qp *qp, struct srd_wc *wc)
{
	struct efa_parked *parked = qp->first_parked;

	*wc = parked->wc;
	qp->first_parked = parked->next;
	if (!qp->first_parked)
		qp->parked_end = &qp->first_parked;
	keep_as_spare(qp->cq, parked);
}

/* Stops after one lap of the CQ, since unsolicited writes to other QPs may never end. */
static HOT NOINLINE size_t poll_shared(struct efa_qp *qp, struct srd_wc *wcs, size_t capacity)
{
	struct efa_cq *cq = qp->cq;
	size_t count = 0;

	while (qp->first_parked && count < capacity)
		unpark(qp, &wcs[count++]);
	for (size_t taken = 0; taken < cq->size;) {
		struct efa_qp *owners[SHARED_POLL_BATCH];
		const struct srd_wc *batch = wcs + count;
		const size_t wanted = reserve_parking(cq, MIN(capacity - count, SHARED_POLL_BATCH));
		const size_t found = wanted ? poll_card(cq, NULL, wcs + count, owners, wanted) : 0;

		for (size_t i = 0; i < found; i++) {
			if (owners[i] == qp)
				wcs[count++] = batch[i];
			else
				park(owners[i], &batch[i]);
		}
		if (!found || found < wanted)
			break;
		taken += found;
	}
	return count;
}

size_t srd_efa_poll(struct srd_qp *base, struct srd_wc *wcs, size_t capacity)
{
	struct efa_qp *qp = srd_to_efa_qp(base);

	return unlikely(qp->cq->is_shared) ? poll_shared(qp, wcs, capacity) :
					     poll_card(qp->cq, qp, wcs, NULL, capacity);
}

/* One to a poll, since older releases of libefa cannot go on from a live CQE to a stale one. */
static enum { PARKED_ONE, CQ_IS_EMPTY, NO_MEMORY } park_next(struct efa_cq *cq)
{
	struct efa_qp *owner;
	struct srd_wc wc;

	if (!reserve_parking(cq, 1))
		return NO_MEMORY;
	if (!poll_card(cq, NULL, &wc, &owner, 1))
		return CQ_IS_EMPTY;
	park(owner, &wc);
	return PARKED_ONE;
}

/* False if CQEs from before the call may be left. */
static bool park_all(struct efa_cq *cq)
{
	int outcome = PARKED_ONE;

	for (uint32_t left = cq->size; left && outcome == PARKED_ONE; left--)
		outcome = park_next(cq);
	return outcome != NO_MEMORY;
}

void srd_efa_cq_remove_qp(struct efa_qp *qp, bool is_destroyed)
{
	struct efa_cq *cq = qp->cq;

	if (srd_map_get(&cq->qps_by_qpn, qp->qp.qpn) == qp)
		srd_map_take(&cq->qps_by_qpn, qp->qp.qpn);
	while (qp->first_parked)
		unpark(qp, &(struct srd_wc){ 0 });
	/* A later QP may get this one's number, so the CQ takes none while it may have CQEs with that number. */
	if (!is_destroyed || !cq->qps_by_qpn.count || !park_all(cq))
		list_remove(&cq->in_group);
	cq->room += qp->cq_entries;
	qp->cq_entries = 0;
}

/* Completion events */

static void tell_all_owners(const struct efa_cq *cq)
{
	for (size_t i = 0; i < cq->qps_by_qpn.capacity; i++) {
		const struct efa_qp *qp = cq->qps_by_qpn.slots[i].value;

		if (qp)
			qp->has_completions(qp->owner);
	}
}

void srd_efa_cq_arm(struct srd_qp *qp)
{
	struct efa_cq *cq = srd_to_efa_qp(qp)->cq;
	struct ibv_cq *ibv_cq;
	void *context;

	for (; !ibv_get_cq_event(cq->channel, &ibv_cq, &context); cq->ring.events++)
		ibv_ack_cq_events(ibv_cq, 1);
	if (!cq->qps_by_qpn.count)
		return;
	if (cq->ring.entries)
		srd_efa_rings_arm(cq);
	else
		ibv_req_notify_cq(ibv_cq_ex_to_cq(cq->ibv_cq), 0);
	/* CQEs from before the arming raise no event, and polling them may disarm the CQ for the sleepers of all its
	 * QPs. */
	if (cq->is_shared && park_next(cq) != CQ_IS_EMPTY)
		tell_all_owners(cq);
}
