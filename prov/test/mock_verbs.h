/*
 * As much of libibverbs as the verbs back end uses: UD and RC QPs between cards in one process. Nothing happens until
 * the test calls mock_verbs_run(), which also runs the CMs' threads, one at a time. A misuse of verbs aborts.
 */
#ifndef PROV_TEST_MOCK_VERBS_H
#define PROV_TEST_MOCK_VERBS_H

#include "nic/nic.h"

#define MOCK_CARDS 3
#define MOCK_GIDS 4
/* The only lkey and rkey that are valid, for any address. */
#define MOCK_KEY 0x4b

struct mock_card {
	struct ibv_context context;
	struct ibv_gid_entry gids[MOCK_GIDS]; /* those that are zero are not set */
	uint16_t lid;			      /* 0 on RoCE */
	bool is_unplugged;
};

extern struct mock_verbs {
	struct mock_card cards[MOCK_CARDS];
	/* Each datagram takes the lowest bit of these. */
	uint64_t datagrams_to_drop, datagrams_to_repeat;
	/* If n, the nth call from now that creates or modifies an object fails with ENOMEM. */
	size_t failing_call;
	bool refuses_sends;

	size_t objects, rc_qps; /* that exist */
	size_t rc_qps_created, datagrams, empty_writes;
} mock_verbs;

void mock_verbs_reset(void);
/* Moves the clock on, and runs the cards and the threads until all of them wait. */
void mock_verbs_run(uint64_t ms);

#endif
