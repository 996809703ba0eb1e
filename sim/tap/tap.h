/*
 * Tap mode: hooks between a program and any card's verbs driver. They count posts, read packet headers and fail control
 * commands, and pass everything else through. They know nothing of the model's device.
 */
#ifndef SIM_TAP_TAP_H
#define SIM_TAP_TAP_H

#include <infiniband/verbs.h>

#include "proto/status.h"
#include "tap/file.h"

/* commands.c */

/* NULL if SRDLAB_TAP is not set; every hook then passes its call on. */
struct srdlab_tap *sim_tap_get(void);
/* The function that a hook hides. Ends the process if that library is not loaded, or lacks it. */
void *sim_tap_find_function(const char *soname, const char *name);
/* The error that a fault gives this command, which is also left in errno, or 0. */
int sim_tap_injected_error(enum verb verb);
/* False, and no crash, for memory that the CPU cannot read, such as an accelerator's. */
bool sim_tap_read_memory(void *to, uint64_t address, size_t length);

/* outstanding.c: what the hooks must remember from one call to a later one. Any thread may call. */

/* Where an AH or a connected QP leads. */
void sim_tap_set_peer(const void *ah_or_qp, const union ibv_gid *gid, uint32_t qpn);
void sim_tap_get_peer(const void *ah_or_qp, struct srdlab_post *post);
/* The connid in the packets of a QP; PACKET_ANY_CONNID if it was given no Q_Key. */
void sim_tap_set_qkey(const struct ibv_qp *qp, uint32_t qkey);
uint32_t sim_tap_get_qkey(const struct ibv_qp *qp);
/* Datagrams with a Q_Key are taken to be for setting up connections, and the tap ignores their CQ. */
void sim_tap_set_cq_ignored(const void *cq, bool ignored);
bool sim_tap_cq_is_ignored(const void *cq);
/* Logs a send queue's work request, and counts its packet. */
void sim_tap_wr_posted(const void *cq, uint64_t wr_id, const struct srdlab_post *post);
/* Takes the count back if the work request failed, so that a packet which is sent again counts once. */
void sim_tap_wr_completed(const void *cq, uint64_t wr_id, bool failed, uint8_t status);

/* originals.c */

union originals {
	struct ibv_qp_ex qp;
	struct ibv_cq_ex cq;
};

/* An empty table for an object that is about to be hooked. Called under sim_tap_hook_qp()'s lock. */
union originals *sim_tap_new_originals(const void *qp_or_cq);
union originals *sim_tap_originals(const void *qp_or_cq);

/* posts.c */

/* extended is NULL for a QP without the ibv_wr_* interface. */
void sim_tap_hook_qp(struct ibv_qp *qp, struct ibv_qp_ex *extended);

/* completions.c. Called by sim_tap_hook_qp(), under its lock. */

void sim_tap_hook_completions(struct ibv_qp *qp, bool extended);

#endif
