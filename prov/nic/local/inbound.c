/*
 * The receiving end of a link. It is active, and polled, while it has packets and for a short time after. Then it is
 * idle, and costs nothing until its sender rings the doorbell. Once its socket is closed it is emptied and freed.
 */
#include <sys/mman.h>
#include <sys/socket.h>

#include "nic/local/qp.h"
#include "nic/local/socket.h"
#include "util/log.h"

static void make_active(struct srd_inbound *link)
{
	link->empty_ticks = 0;
	list_remove(&link->link);
	list_append(&link->qp->active, &link->link);
	srd_local_notify(link->qp);
}

void srd_inbound_make_idle(struct srd_inbound *link)
{
	uint64_t head = atomic_load(&link->ring->head);

	link->empty_ticks = 0;
	if (link->watch.fd < 0 || srd_ring_position(head) != link->tail ||
	    !atomic_compare_exchange_strong(&link->ring->head, &head, head | SRD_RING_IDLE))
		return;
	list_remove(&link->link);
	list_append(&link->qp->idle[link->doorbell_bit], &link->link);
}

NOINLINE void srd_inbound_answer_doorbell(struct srd_local_qp *qp)
{
	for (uint64_t bits = atomic_exchange(&qp->doorbell->rung, 0); bits; bits &= bits - 1)
		list_for_each(struct srd_inbound, link, &qp->idle[__builtin_ctzll(bits)], link)
			if (atomic_load(&link->ring->head) != (link->tail | SRD_RING_IDLE))
				make_active(link);
}

/* Closes the socket. The packets that are in the ring will be received, and the sender gets later ones back. */
static void seal(struct srd_inbound *link)
{
	link->end = srd_ring_position(atomic_fetch_or(&link->ring->head, SRD_RING_SEALED));
	srd_watch_close(link->qp, &link->watch);
	make_active(link);
}

COLD void srd_inbound_destroy(struct srd_inbound *link)
{
	if (link->source.context)
		link->qp->attr.handlers->source_closed(&link->source);
	srd_watch_close(link->qp, &link->watch);
	if (link->ring)
		munmap(link->ring, sizeof(*link->ring));
	list_remove(&link->link);
	list_remove(&link->in_qp);
	free(link);
}

static COLD bool drop_corrupt(struct srd_inbound *link)
{
	srd_warn(FI_LOG_EP_DATA, "process %d has corrupted its ring, so its link is closed", link->pid);
	/* The sender must not post again what we may have received. */
	seal(link);
	srd_inbound_destroy(link);
	return true;
}

bool srd_inbound_receive(struct srd_inbound *link, size_t max_packets)
{
	const struct srd_local_init_attr *attr = &link->qp->attr;
	const bool is_sealed = link->watch.fd < 0;
	struct srd_ring *ring = link->ring;
	uint64_t head;

	/* The record's cache miss then overlaps the head's. */
	__builtin_prefetch(srd_ring_record(ring, link->tail));
	head = is_sealed ? link->end : srd_ring_position(atomic_load_explicit(&ring->head, memory_order_acquire));
	if (head == link->tail && !is_sealed)
		return false;
	if (unlikely(head - link->tail > SRD_RING_SIZE))
		return drop_corrupt(link);
	for (; link->tail != head && max_packets; max_packets--) {
		const struct srd_record *record = srd_ring_record(ring, link->tail);
		const uint64_t size = atomic_load_explicit(&record->size, memory_order_relaxed);

		if (unlikely(size > attr->mtu || srd_record_size(size) > head - link->tail))
			return drop_corrupt(link);
		attr->handlers->received(attr->owner, &link->source, record->pkt, size);
		link->tail += srd_record_size(size);
		atomic_store_explicit(&ring->tail, link->tail, memory_order_release);
	}
	link->empty_ticks = 0;
	if (unlikely(is_sealed) && link->tail == head)
		srd_inbound_destroy(link);
	return true;
}

static int map_ring(struct srd_inbound *link)
{
	struct srd_link_request request;
	const int error = srd_socket_receive_memory(link->watch.fd, &request, sizeof(request), sizeof(*link->ring),
						    (void **)&link->ring);

	if (!error) {
		link->source.address = request.source;
		link->ring_address = request.ring_address;
	}
	return error;
}

/* A link that we cannot keep is still emptied, since its sender may have reported those packets as sent. */
static void read_request(struct srd_inbound *link, bool can_keep)
{
	struct srd_local_qp *qp = link->qp;
	int error = map_ring(link);

	if (error == -EMFILE && srd_local_release_spare_fds(qp)) {
		can_keep = false;
		error = map_ring(link);
	}
	if (error == -EAGAIN && !can_keep) {
		/* Now the request has come, or sending it fails. */
		shutdown(link->watch.fd, SHUT_RD);
		error = map_ring(link);
		error = error == -EAGAIN ? -EPIPE : error;
	}
	if (error == -EPIPE)
		srd_inbound_destroy(link);
	if (error)
		return;
	if (can_keep && !srd_socket_send_memory(link->watch.fd, &(struct srd_link_reply){ link->doorbell_bit },
						sizeof(struct srd_link_reply), qp->doorbell_fd))
		make_active(link);
	else
		seal(link);
}

static void socket_is_ready(struct srd_watch *watch)
{
	struct srd_inbound *link = container_of(watch, struct srd_inbound, watch);

	if (!link->ring) {
		read_request(link, true);
	} else if (srd_socket_has_hung_up(watch->fd)) {
		seal(link);
	} else {
		srd_socket_discard_input(watch->fd);
		if (atomic_load(&link->ring->head) != (link->tail | SRD_RING_IDLE))
			make_active(link);
	}
}

/* False if no more can be accepted now. */
static bool accept_one(struct srd_local_qp *qp)
{
	struct srd_inbound *link = calloc(1, sizeof(*link));
	int fd = link ? srd_socket_accept(qp->listener.fd, &link->pid) : -ENOMEM;

	if ((fd == -EMFILE || fd == -ENFILE) && srd_local_release_spare_fds(qp))
		fd = srd_socket_accept(qp->listener.fd, &link->pid);
	if (fd < 0) {
		free(link);
		return fd == -EACCES;
	}
	link->qp = qp;
	link->doorbell_bit = qp->next_bit++ % SRD_DOORBELL_BITS;
	list_init(&link->link);
	list_append(&qp->inbound, &link->in_qp);
	read_request(link, !srd_watch_open(qp, &link->watch, fd, socket_is_ready) && qp->spare_fds[0] >= 0 &&
				   !srd_socket_fds_are_scarce(fd));
	return true;
}

void srd_inbound_accept_all(struct srd_watch *listener)
{
	struct srd_local_qp *qp = container_of(listener, struct srd_local_qp, listener);

	for (int count = 0; count < SOMAXCONN && accept_one(qp); count++)
		;
}
