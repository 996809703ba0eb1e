/*
 * Nothing tells an idle RC QP that its other end has gone, so each idle one is probed with an empty RDMA write. The
 * peer's card answers that by itself, and a peer that is busy or stopped therefore keeps its connections.
 */
#ifndef PROV_NIC_RC_KEEPALIVE_H
#define PROV_NIC_RC_KEEPALIVE_H

#include <pthread.h>
#include <stdatomic.h>

#include "nic/nic.h"
#include "util/list.h"

/* No other WR has this wr_id. */
#define SRD_RC_PROBE_WR_ID 1
#define SRD_RC_PROBES_PER_TICK 256
/* A probe ends within a tick, so the CQ holds those of two at most. */
#define SRD_RC_PROBE_CQE (2 * SRD_RC_PROBES_PER_TICK)

struct srd_keepalive {
	pthread_mutex_t lock; /* for the list, which the CM's thread adds to */
	struct list entries;
	_Atomic size_t count;
	_Atomic uint32_t tick; /* the CM's thread advances it once in each FI_SRD_VERBS_TIMEOUT */
	uint32_t probed_tick;
};

struct srd_keepalive_entry {
	struct list link;
	struct ibv_qp *qp; /* NULL unless it is being watched */
	uint32_t used_tick;
	bool is_probed; /* until the probe's completion is polled */
};

void srd_keepalive_init(struct srd_keepalive *keepalive);
/* The QP must be ready to send, with room for one more WR. */
void srd_keepalive_watch(struct srd_keepalive *keepalive, struct srd_keepalive_entry *entry, struct ibv_qp *qp);
/* The entry need not have been watched. */
void srd_keepalive_unwatch(struct srd_keepalive *keepalive, struct srd_keepalive_entry *entry);
/* Posts the probes that are due. Call when the CQ is empty. */
void srd_keepalive_probe(struct srd_keepalive *keepalive);
/* Takes the completion of the entry's probe. True if the other end has gone. */
bool srd_keepalive_has_failed(struct srd_keepalive_entry *entry, const struct ibv_wc *ibv_wc);

static inline void srd_keepalive_note_use(const struct srd_keepalive *keepalive, struct srd_keepalive_entry *entry)
{
	entry->used_tick = keepalive->tick;
}

#endif
