/*
 * Tap mode: hooks between a program and any card's verbs driver. They count posts, read packet headers and fail control
 * commands, and pass everything else through. They know nothing of the model's device.
 */
#ifndef SIM_TAP_TAP_H
#define SIM_TAP_TAP_H

#include <infiniband/verbs.h>

#include "fault/rule.h"

#define STATUS_FLUSHED 1

/* The file that the tapped processes of one node share with their reader. */
struct srdlab_tap {
	uint64_t magic, seed;
	uint32_t node;
	_Atomic uint32_t rule_count;
	_Atomic uint64_t post_count, packets[256];
	struct tally {
		_Atomic uint64_t requests, bytes, errors;
	} sent[SRDLAB_OP_WRITE_IMM + 1], received;
	struct logged_post {
		_Atomic uint64_t number; /* its index + 1, once it is written */
		struct srdlab_post post;
	} posts[SRDLAB_TAP_POSTS];
	struct rule rules[SRDLAB_MAX_FAULTS];
};

/* The commands that have a symbol to hook. libibverbs reaches the others through inline functions as well. */
// clang-format off
#define TAPPED_VERBS(X) \
	X(open_device) X(alloc_pd) X(dealloc_pd) X(reg_mr) X(reg_dmabuf_mr) X(dereg_mr) X(create_comp_channel) \
	X(destroy_cq) X(modify_qp) X(destroy_qp) X(create_ah) X(destroy_ah)
// clang-format on

/* file.c */

int tap_open(const char *path, struct srdlab_tap **tap);
/* The errno that a rule makes this command fail with, or 0. */
int tap_fault_command(struct srdlab_tap *tap, const struct command_facts *facts);
/* Returns its index. */
uint64_t tap_log(struct srdlab_tap *tap, const struct srdlab_post *post);
void tally_add(struct tally *tally, int64_t requests, uint64_t length);
void tap_log_failure(struct srdlab_tap *tap, uint64_t index, uint8_t status);

/* commands.c */

/* NULL if SRDLAB_TAP is not set; every hook then passes its call on. */
struct srdlab_tap *current_tap(void);
/* False, and no crash, for memory that the CPU cannot read, such as an accelerator's. */
bool read_own_memory(void *to, uint64_t address, size_t length);

/* ledger.c: what the hooks must remember from one call to a later one. Any thread may call. */

/* Where an address handle or a connected QP leads. */
void ledger_note_peer(const void *way, const union ibv_gid *gid, uint32_t qpn);
void ledger_find_peer(const void *way, struct srdlab_post *post);
/* Datagrams with a Q_Key are taken to be for setting up connections, and their CQ's requests are left out. */
void ledger_note_cq(const void *cq, bool sets_up_connections);
bool ledger_leaves_out(const void *cq);
/* Logs a send queue's request, and counts its packet. */
void ledger_note_request(const void *cq, uint64_t wr_id, const struct srdlab_post *post, bool has_header);
/* Takes the count back if the request failed, so that a packet which is sent again counts once. */
void ledger_settle(const void *cq, uint64_t wr_id, bool failed, uint8_t status);

/* posts.c */

/* extended is NULL for a QP without the ibv_wr_* interface. */
void posts_watch(struct ibv_qp *qp, struct ibv_qp_ex *extended);

#endif
