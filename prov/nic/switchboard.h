/*
 * Connections for verbs.c. Each carries requests one way only, from a caller's QP to one that the callee makes for it
 * on its shared receive queue. So two queues that call each other at once do not collide, and a caller whose QP has
 * failed just calls again.
 *
 *     CALL, with its QP and a rising serial number  -->     as datagrams; repeated until the time is up
 *                                                   <--  ANSWER, with the other QP; or NOT_NOW
 *
 * A thread answers, since a peer that is merely busy could otherwise not be told from a dead one.
 */
#ifndef PROV_NIC_SWITCHBOARD_H
#define PROV_NIC_SWITCHBOARD_H

#include <stdatomic.h>

#include "nic/nic.h"
#include "util/list.h"

#define CONNECTION_DEPTH 128

/* A queue, by its switchboard's datagram QP. It has no padding. */
struct contact {
	union ibv_gid gid;
	uint32_t qpn, qkey;
};

enum call_state { CALLING, CONNECTED, PUT_OFF, UNANSWERED };

struct connection {
	struct contact far;
	struct ibv_qp *qp;
	_Atomic enum call_state state;

	/* The switchboard's own */
	struct list link;
	uint32_t serial;
	uint64_t next_call_ns, deadline_ns;
};

struct switchboard;

/* Its QPs complete on cq, and receive from receives. */
int switchboard_open(struct nic *nic, const struct queue_wishes *wishes, struct ibv_cq *cq, struct ibv_srq *receives,
		     struct switchboard **board);
/* After every call has been hung up. */
void switchboard_close(struct switchboard *board);
uint32_t switchboard_number(const struct switchboard *board);
/* An eventfd, which is signalled when a call's state changes. */
int switchboard_event_fd(const struct switchboard *board);

/* To connection->far. */
int switchboard_call(struct switchboard *board, struct connection *connection);
void switchboard_hang_up(struct switchboard *board, struct connection *connection);
/* Who is at the far end of the QP on which something has arrived. */
bool switchboard_caller(struct switchboard *board, uint32_t qp_number, struct contact *caller);
/* A caller's earlier QP is kept for its completions. Count them, empty the CQ, and then sweep that many. */
size_t switchboard_replaced_count(const struct switchboard *board);
void switchboard_sweep(struct switchboard *board, size_t count);

/* verbs_port.c: what differs between RoCE and InfiniBand */

bool port_describe(struct ibv_context *context, struct card *card);
struct ibv_ah_attr port_path_to(const struct card *card, const union ibv_gid *gid);
/* The sender of a datagram, from the prefix of its buffer. */
union ibv_gid port_sender(const struct card *card, const void *prefix, const struct ibv_wc *arrived);
/* One that is ready to send. NULL, with errno set, if that fails. */
struct ibv_qp *port_datagram_qp(struct nic *nic, struct ibv_cq *cq, struct ibv_qp_cap capacity, uint32_t qkey);

#endif
