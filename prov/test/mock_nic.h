/*
 * A mock NIC: cards that exist only in this process, linked in place of nic/card.c. A posted WR is in flight until the
 * test delivers or fails it, in any order. The clock and getrandom() are the test's too, so a run repeats exactly.
 */
#ifndef PROV_TEST_MOCK_NIC_H
#define PROV_TEST_MOCK_NIC_H

#include <stdio.h>

#include "nic/nic.h"

#define MOCK_CARDS 3
#define MOCK_MTU 512

/* Like assert(), but never compiled out. */
#define REQUIRE(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), abort()))

extern struct srd_mock {
	struct srd_card cards[MOCK_CARDS];
	bool refuses_registration, refuses_posts;
	bool times_out;		  /* a poll fails the WRs that its QP has in flight */
	uint64_t now_ns, tick_ns; /* each read of the clock adds a tick */
} srd_mock;

/* Nothing may be left open from before. The cards can do no RDMA until the test says so. */
void srd_mock_reset(void);

/* How many WRs are in flight. The calls below take an index among them, where 0 is the oldest. */
size_t srd_mock_inflight(void);
/* Copies a packet's bytes, and gives its size; 0 for RDMA. */
size_t srd_mock_peek(size_t index, uint8_t bytes[MOCK_MTU]);
void srd_mock_deliver(size_t index);
/* Completes the WR with that status, and delivers nothing. */
void srd_mock_complete(size_t index, enum srd_wc_status status);
/* Delivers these bytes as if they were that WR's packet. The WR stays in flight. */
void srd_mock_forge(size_t index, const uint8_t *bytes, size_t size);

#endif
