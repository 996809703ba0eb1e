/*
 * The connection manager (CM). A connection carries work requests one way only: from the active side's RC QP to one
 * that the passive side creates on its SRQ. Two endpoints that connect to each other at once therefore do not collide,
 * and an active side whose QP has failed simply connects again.
 *
 *     CM_REQ, with a QP and a rising serial number  -->       as UD datagrams, repeated until a timeout
 *                                                   <--  CM_REP, with the other QP; or CM_REJ
 *
 * A thread replies, since a peer that is merely busy could otherwise not be told from a dead one.
 */
#ifndef PROV_NIC_RC_CM_H
#define PROV_NIC_RC_CM_H

#include <stdatomic.h>

#include "nic/rc/keepalive.h"

#define SRD_RC_SQ_DEPTH 128

/* The address of a CM's UD QP. It has no padding, so memcmp() can compare it. */
struct srd_cm_address {
	union ibv_gid gid;
	uint32_t qpn, qkey;
};

enum srd_cm_state {
	SRD_CM_REQ_SENT,    /* the thread repeats the request */
	SRD_CM_ESTABLISHED, /* the QP is ready to send */
	SRD_CM_REJECTED,    /* the passive side takes no connection for now */
	SRD_CM_UNREACHABLE, /* no reply came in time, or the QP could not be connected */
};

/* One end of a connection. */
struct srd_cm_id {
	struct srd_cm_address remote;
	struct ibv_qp *qp;
	_Atomic enum srd_cm_state state;
	struct srd_keepalive_entry keepalive;

	/* Private to cm.c */
	struct list link;
	uint32_t serial;
	uint64_t next_req_ns, deadline_ns;
};

struct srd_cm;

/* The RC QPs complete on cq, and the passive ones receive from srq. */
int srd_cm_open(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct ibv_cq *cq, struct ibv_srq *srq,
		struct srd_cm **cm);
/* After every active id has been disconnected. */
void srd_cm_close(struct srd_cm *cm);
uint32_t srd_cm_qpn(const struct srd_cm *cm);
/* An eventfd that is signalled when the state of an active id changes, and at each tick of the keepalive. */
int srd_cm_event_fd(const struct srd_cm *cm);
struct srd_keepalive *srd_cm_keepalive(struct srd_cm *cm);

/* Creates id->qp, and starts to connect it to id->remote. */
int srd_cm_connect(struct srd_cm *cm, struct srd_cm_id *id);
void srd_cm_disconnect(struct srd_cm *cm, struct srd_cm_id *id);
/* The address of the active side of a passive QP. False if qpn is not one. */
bool srd_cm_remote_of(struct srd_cm *cm, uint32_t qpn, struct srd_cm_address *remote);
/* Breaks every passive QP, and answers no further request. */
void srd_cm_refuse_peers(struct srd_cm *cm);
/* Takes the completion of a passive QP's probe. */
void srd_cm_probe_completed(struct srd_cm *cm, const struct ibv_wc *ibv_wc);
/*
 * When a peer reconnects or has gone, its passive QP is retired, but kept so that its completions can still be
 * attributed. Take the count, poll the CQ empty, and then free that many.
 */
size_t srd_cm_retired_count(const struct srd_cm *cm);
void srd_cm_free_retired(struct srd_cm *cm, size_t count);

#endif
