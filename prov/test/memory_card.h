/*
 * Cards that exist only in this process, linked in place of prov/nic. A posted request is in flight until the test
 * delivers or fails it, in any order. The clock and getrandom() are the test's too, so a run repeats exactly.
 */
#ifndef PROV_TEST_MEMORY_CARD_H
#define PROV_TEST_MEMORY_CARD_H

#include <stdio.h>

#include "nic/nic.h"

#define MEMORY_CARDS 3
#define MEMORY_MTU 512

/* Like assert(), but never compiled out. */
#define REQUIRE(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), abort()))

extern struct memory_world {
	struct card cards[MEMORY_CARDS];
	bool refuses_registration, refuses_posts;
	uint64_t now_ns, tick_ns; /* each look at the clock moves it by a tick */
} world;

/* Nothing may be left open from before. The cards can do no RDMA until the test says so. */
void world_reset(void);

/* Flights are numbered from the oldest. */
size_t flight_count(void);
/* Copies a packet's bytes, and gives its size; 0 for RDMA. */
size_t flight_peek(size_t index, uint8_t bytes[MEMORY_MTU]);
void flight_deliver(size_t index);
/* Ends it with that status, and nothing arrives. */
void flight_end(size_t index, enum nic_status status);
/* Makes these bytes arrive where that packet is bound, from its sender, which is told nothing. */
void flight_forge(size_t index, const uint8_t *bytes, size_t size);

#endif
