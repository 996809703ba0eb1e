/* A tap's file, which the tapped processes of one node share with their reader: rules, counters and a log of posts. */
#ifndef SIM_TAP_FILE_H
#define SIM_TAP_FILE_H

#include "fault/table.h"

struct srdlab_tap {
	uint64_t magic, seed;
	uint32_t node;
	_Atomic uint64_t post_count, packets[256];
	struct tap_counters {
		_Atomic uint64_t requests, bytes, errors;
	} sent[SRDLAB_OP_WRITE_IMM + 1], received;
	struct logged_post {
		_Atomic uint64_t number; /* its index + 1, once it is written */
		struct srdlab_post post;
	} posts[SRDLAB_TAP_POSTS];
	_Atomic uint32_t card_count;
	struct tap_card {
		uint8_t gid[16];
		uint32_t node;
	} cards[SRDLAB_MAX_CARDS]; /* of the whole run; only the reader adds to them */
	struct rule_table rules;
};

/* The commands that have a symbol to hook. libibverbs reaches the others through inline functions as well. */
// clang-format off
#define TAPPED_VERBS(X) \
	X(open_device) X(alloc_pd) X(dealloc_pd) X(reg_mr) X(reg_dmabuf_mr) X(dereg_mr) X(create_comp_channel) \
	X(destroy_cq) X(modify_qp) X(destroy_qp) X(create_ah) X(destroy_ah) X(create_comp_cntr) X(modify_comp_cntr) \
	X(attach_comp_cntr) X(destroy_comp_cntr)
// clang-format on

/* These two return 0 or a negative errno. */
int sim_tap_create(const char *path, uint32_t node, uint64_t seed, struct srdlab_tap **tap);
int sim_tap_open(const char *path, struct srdlab_tap **tap);
void sim_tap_close(struct srdlab_tap *tap);

/* Adds that many work requests of one length; a negative number takes them back. */
void sim_tap_count(struct tap_counters *counters, int64_t requests, uint64_t length);
/* Appends to the log, and returns the post's index. */
uint64_t sim_tap_log(struct srdlab_tap *tap, const struct srdlab_post *post);
void sim_tap_log_failure(struct srdlab_tap *tap, uint64_t index, uint8_t status);

#endif
