/* A local QP and its links, for the files of this folder. */
#ifndef PROV_NIC_LOCAL_QP_H
#define PROV_NIC_LOCAL_QP_H

#include <sys/types.h>

#include "nic/local/shared.h"
#include "util/list.h"

/* Accepting a link takes one descriptor for its socket, and one for its ring. */
#define SRD_SPARE_FDS 2

/* A socket in the QP's epoll set. ready() calls none of the owner's handlers, and frees no other socket. */
struct srd_watch {
	int fd; /* -1 once closed */
	void (*ready)(struct srd_watch *watch);
};

struct srd_local_qp {
	struct srd_qp qp;
	struct srd_local_init_attr attr;
	struct srd_doorbell *doorbell;
	struct list active;		     /* the inbound links that each poll looks at */
	struct list sending;		     /* the outbound links with WRs, or that have hung up */
	struct list inbound;		     /* all inbound links */
	struct list idle[SRD_DOORBELL_BITS]; /* by their bit */
	unsigned int next_bit;

	/* A tick is a poll that reads the clock, and a check is a tick that also looks at the sockets. */
	unsigned int polls_until_tick, polls_per_tick, ticks_since_check;
	unsigned int unconfirmed_ticks; /* since a receiver last took a packet, while WRs are waiting */
	uint64_t tick_ns, check_ns;
	bool must_check, is_armed;

	struct srd_watch listener;
	int epoll_fd, doorbell_fd;
	int wake_fd; /* in the epoll set, for events that no socket shows; -1 without completion events */
	int spare_fds[SRD_SPARE_FDS];
};

struct srd_inbound {
	struct srd_local_source source;
	struct srd_local_qp *qp;
	struct srd_ring *ring; /* NULL until the request has come */
	uint64_t tail;
	uint64_t end; /* the last head that counts, once the socket is closed */
	struct list link, in_qp;
	unsigned int doorbell_bit, empty_ticks;
	struct srd_watch watch;
	pid_t pid; /* 0 if the sender is outside our PID namespace */
	uint64_t ring_address;
};

struct srd_outbound {
	struct srd_local_qp *qp;
	void *context;
	struct srd_ring *ring;
	uint64_t head, tail;
	uint64_t delivered; /* the packets before this position count as sent */
	/* The WRs that have not completed. The remote_addr of each is its record's position. */
	struct srd_wr *first_wr, **wrs_end;
	struct list in_sending;
	uint64_t full_since_ns;	       /* 0 unless the ring was found full, and its tail has not moved since */
	struct srd_doorbell *doorbell; /* NULL until the reply has come */
	unsigned int doorbell_bit;
	struct srd_watch watch;
	uint64_t last_key;
};

static inline struct srd_local_qp *srd_to_local_qp(struct srd_qp *qp)
{
	return container_of(qp, struct srd_local_qp, qp);
}

/* qp.c */

/* Takes over the socket even if it fails. */
int srd_watch_open(struct srd_local_qp *qp, struct srd_watch *watch, int fd, void (*ready)(struct srd_watch *watch));
void srd_watch_close(struct srd_local_qp *qp, struct srd_watch *watch);
/* False if there were none to give up. */
bool srd_local_release_spare_fds(struct srd_local_qp *qp);
void srd_local_notify_now(struct srd_local_qp *qp);

/* After anything that an armed card would raise a completion event for. */
static inline void srd_local_notify(struct srd_local_qp *qp)
{
	if (unlikely(qp->is_armed))
		srd_local_notify_now(qp);
}

/* inbound.c */

void srd_inbound_accept_all(struct srd_watch *listener);
void srd_inbound_answer_doorbell(struct srd_local_qp *qp);
/* Returns whether it received anything. It may free the link. */
bool srd_inbound_receive(struct srd_inbound *link, size_t max_packets);
/* Stops polling the link, unless it has packets. */
void srd_inbound_make_idle(struct srd_inbound *link);
void srd_inbound_destroy(struct srd_inbound *link);

/* outbound.c */

/* Completes the WRs whose fate is known. Returns whether there were any, or a hang-up. */
bool srd_outbound_complete(struct srd_local_qp *qp);
/* Whether a WR waits for a packet that its receiver has not taken. */
bool srd_outbound_any_unconfirmed(struct srd_local_qp *qp);
/* For when a look at all sockets has shown every hang-up. */
void srd_outbound_confirm_all(struct srd_local_qp *qp);

#endif
