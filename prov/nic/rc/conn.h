/*
 * The outgoing work requests (WRs) of one QP, on an RC connection for each destination. An error on an RC QP flushes
 * all later WRs, whereas the layers above expect each WR to fail alone. Flushed WRs are therefore posted again on a new
 * connection, if the peer cannot have seen them.
 */
#ifndef PROV_NIC_RC_CONN_H
#define PROV_NIC_RC_CONN_H

#include "nic/rc/cm.h"
#include "util/map.h"

struct srd_rc_conns {
	struct srd_cm *cm;
	void *by_remote;       /* a tsearch() tree */
	struct srd_map by_qpn; /* by the number of their RC QP */
	struct list all;
	struct list busy; /* those with WRs that are not posted */
};

void srd_rc_conns_init(struct srd_rc_conns *conns, struct srd_cm *cm);
void srd_rc_conns_destroy(struct srd_rc_conns *conns);
/* Takes all of the WRs, or none. */
int srd_rc_conns_post(struct srd_rc_conns *conns, struct srd_wr *first);
/* Ends every WR that is not delivered with SRD_WC_FLUSHED. Later ones go on new connections. */
int srd_rc_conns_flush(struct srd_rc_conns *conns);
/* False if ibv_wc is not from one of these connections. Appends a completion at *next, unless the WR is reposted. */
bool srd_rc_conns_complete(struct srd_rc_conns *conns, const struct ibv_wc *ibv_wc, struct srd_wc **next);
/* Connects, posts the WRs that have waited, and appends completions, up to end, for those that have failed unposted. */
void srd_rc_conns_progress(struct srd_rc_conns *conns, struct srd_wc **next, const struct srd_wc *end);

/* rc.c */

enum srd_wc_status srd_rc_status_of(enum ibv_wc_status status);
/* sg_list must have room for SRD_MAX_SEND_SGE entries. */
struct ibv_send_wr srd_rc_send_wr(const struct srd_wr *wr, struct ibv_sge *sg_list);

#endif
