/*
 * The sending end of a link. The ring stands for the receiver's receive queue: as with a card, a WR completes once its
 * packet is there and the receiver is alive, whether or not the receiver polls. A tail that passes the packet proves
 * that at no cost. Failing that, so does a socket that has not hung up.
 */
#include <sys/mman.h>
#include <unistd.h>

#include "nic/local/qp.h"
#include "nic/local/socket.h"
#include "util/log.h"

/* How long a full ring is waited for. The card has far more room, and its loopback needs no polling either. */
#define STALL_NS (50 * NS_PER_MS)

static bool has_hung_up(const struct srd_outbound *link)
{
	return link->watch.fd < 0;
}

static void needs_polling(struct srd_outbound *link)
{
	if (list_empty(&link->in_sending))
		list_append(&link->qp->sending, &link->in_sending);
	srd_local_notify(link->qp);
}

static COLD void hang_up(struct srd_outbound *link)
{
	srd_watch_close(link->qp, &link->watch);
	needs_polling(link);
}

/* A tail that is out of range is ignored, so the ring fills and counts as stalled. */
static void read_tail(struct srd_outbound *link)
{
	const uint64_t tail = atomic_load_explicit(&link->ring->tail, memory_order_acquire);

	if (tail <= link->tail || tail > link->head)
		return;
	link->tail = tail;
	link->delivered = MAX(link->delivered, tail);
	link->full_since_ns = 0;
	link->qp->unconfirmed_ticks = 0;
}

/* Without the doorbell, for want of a descriptor, bytes on the socket do its job more slowly. */
static void read_reply(struct srd_outbound *link)
{
	struct srd_link_reply reply;
	const int error = srd_socket_receive_memory(link->watch.fd, &reply, sizeof(reply), sizeof(*link->doorbell),
						    (void **)&link->doorbell);

	if (!error)
		link->doorbell_bit = reply.doorbell_bit % SRD_DOORBELL_BITS;
	else if (error != -EAGAIN)
		srd_socket_discard_input(link->watch.fd);
}

static void socket_is_ready(struct srd_watch *watch)
{
	struct srd_outbound *link = container_of(watch, struct srd_outbound, watch);

	if (srd_socket_has_hung_up(watch->fd)) {
		/* srd_local_send() has not met the seal, so all our packets came before it. */
		if (atomic_load(&link->ring->head) & SRD_RING_SEALED)
			link->delivered = link->head;
		hang_up(link);
	} else if (!link->doorbell) {
		read_reply(link);
	} else {
		srd_socket_discard_input(watch->fd);
	}
}

static int send_request(struct srd_outbound *link)
{
	const int ring_fd = srd_shared_memory_create(sizeof(*link->ring), (void **)&link->ring);
	const struct srd_link_request request = { link->qp->attr.address, (uintptr_t)link->ring };
	int error;

	if (ring_fd < 0)
		return ring_fd;
	error = srd_socket_send_memory(link->watch.fd, &request, sizeof(request), ring_fd);
	close(ring_fd);
	return error;
}

COLD struct srd_outbound *srd_local_connect(struct srd_qp *base, const struct srd_local_address *to, void *context)
{
	struct srd_local_qp *qp = srd_to_local_qp(base);
	struct srd_outbound *link = malloc(sizeof(*link));
	int fd, error;

	if (!link)
		return NULL;
	/* Starting from the time, no two links of a process have a key in common. */
	*link = (struct srd_outbound){ .qp = qp,
				       .context = context,
				       .wrs_end = &link->first_wr,
				       .watch.fd = -1,
				       .last_key = SRD_LOCAL_KEY | now_ns() * SRD_GRANTS };
	list_init(&link->in_sending);
	fd = srd_socket_connect(to, qp->attr.mtu);
	error = fd < 0 ? fd : srd_watch_open(qp, &link->watch, fd, socket_is_ready) ?: send_request(link);
	if (!error)
		return link;
	srd_info(FI_LOG_EP_DATA, "no link to the local QP %u (%s), so the card's loopback is used", to->qpn,
		 strerror(-error));
	srd_local_disconnect(link);
	return NULL;
}

COLD void srd_local_disconnect(struct srd_outbound *link)
{
	srd_watch_close(link->qp, &link->watch);
	if (link->ring)
		munmap(link->ring, sizeof(*link->ring));
	if (link->doorbell)
		munmap(link->doorbell, sizeof(*link->doorbell));
	list_remove(&link->in_sending);
	free(link);
}

static bool fits(const struct srd_outbound *link, size_t size)
{
	return link->head + srd_record_size(size) - link->tail <= SRD_RING_SIZE;
}

static NOINLINE enum srd_local_room wait_for_room(struct srd_outbound *link, size_t size)
{
	uint64_t time_ns;

	if (has_hung_up(link))
		return SRD_LOCAL_STALLED;
	read_tail(link);
	if (fits(link, size))
		return SRD_LOCAL_READY;
	time_ns = now_ns();
	link->full_since_ns = link->full_since_ns ?: time_ns;
	return time_ns - link->full_since_ns < STALL_NS ? SRD_LOCAL_FULL : SRD_LOCAL_STALLED;
}

enum srd_local_room srd_local_reserve(struct srd_outbound *link, size_t size, char **pkt)
{
	const enum srd_local_room room =
		likely(fits(link, size) && !has_hung_up(link)) ? SRD_LOCAL_READY : wait_for_room(link, size);

	*pkt = room == SRD_LOCAL_READY ? srd_ring_record(link->ring, link->head)->pkt : NULL;
	return room;
}

/* The flag is cleared first. A receiver that sets it again meanwhile is thus sure to hear the doorbell afterwards. */
static NOINLINE void ring_doorbell(struct srd_outbound *link)
{
	atomic_fetch_and(&link->ring->head, ~(uint64_t)SRD_RING_IDLE);
	if (!link->doorbell)
		read_reply(link);
	if (link->doorbell)
		atomic_fetch_or(&link->doorbell->rung, 1ULL << link->doorbell_bit);
	if (!link->doorbell || atomic_load(&link->doorbell->is_armed))
		srd_socket_send_byte(link->watch.fd);
}

void srd_local_send(struct srd_outbound *link, struct srd_wr *wr)
{
	const size_t size = wr->sg_list[0].length;
	uint64_t flags;

	atomic_store_explicit(&srd_ring_record(link->ring, link->head)->size, size, memory_order_relaxed);
	flags = atomic_fetch_add(&link->ring->head, srd_record_size(size));
	wr->next = NULL;
	wr->remote_addr = link->head;
	*link->wrs_end = wr;
	link->wrs_end = &wr->next;
	link->head += srd_record_size(size);
	needs_polling(link);
	if (unlikely(flags & SRD_RING_SEALED)) {
		link->delivered = wr->remote_addr;
		hang_up(link);
	} else if (flags & SRD_RING_IDLE) {
		ring_doorbell(link);
	}
}

bool srd_outbound_any_unconfirmed(struct srd_local_qp *qp)
{
	list_for_each(struct srd_outbound, link, &qp->sending, in_sending) {
		read_tail(link);
		if (link->delivered < link->head)
			return true;
	}
	return false;
}

void srd_outbound_confirm_all(struct srd_local_qp *qp)
{
	list_for_each(struct srd_outbound, link, &qp->sending, in_sending)
		if (!has_hung_up(link))
			link->delivered = link->head;
}

/* Takes the WRs of delivered packets off the link, and returns the first. */
static struct srd_wr *take_delivered(struct srd_outbound *link)
{
	struct srd_wr *first = link->first_wr, **end = &first;

	while (*end && (*end)->remote_addr < link->delivered)
		end = &(*end)->next;
	link->first_wr = *end;
	if (!link->first_wr)
		link->wrs_end = &link->first_wr;
	*end = NULL;
	return first;
}

static void call_for_each(struct srd_wr *wr, void (*handler)(struct srd_wr *wr))
{
	for (struct srd_wr *next; wr; wr = next) {
		next = wr->next;
		handler(wr);
	}
}

static COLD void return_the_rest(struct srd_outbound *link)
{
	const struct srd_local_handlers *handlers = link->qp->attr.handlers;
	struct srd_wr *first = link->first_wr;

	for (const struct srd_wr *wr = first; wr; wr = wr->next)
		memcpy(as_pointer(wr->sg_list[0].addr), srd_ring_record(link->ring, wr->remote_addr)->pkt,
		       wr->sg_list[0].length);
	handlers->hung_up(link->context);
	call_for_each(first, handlers->returned);
}

/* A handler may disconnect any link that has no WR, so a link is not touched after its handlers have run. */
bool srd_outbound_complete(struct srd_local_qp *qp)
{
	struct srd_outbound *link;
	bool has_news = false;
	struct list waiting;

	list_move(&waiting, &qp->sending);
	while ((link = list_pop(&waiting, struct srd_outbound, in_sending))) {
		struct srd_wr *delivered;

		read_tail(link);
		delivered = take_delivered(link);
		has_news |= delivered || has_hung_up(link);
		if (unlikely(has_hung_up(link)))
			return_the_rest(link);
		else if (link->first_wr)
			list_append(&qp->sending, &link->in_sending);
		call_for_each(delivered, qp->attr.handlers->sent);
	}
	return has_news;
}
