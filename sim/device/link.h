/* The time that packets take: a queue at each direction of a card's link, and several paths between any two cards. */
#ifndef SIM_DEVICE_LINK_H
#define SIM_DEVICE_LINK_H

#include "device/card.h"

struct load {
	uint64_t bytes, packets;
};

/* For how long the load occupies one direction of the card's link. */
uint64_t sim_link_time_ns(const struct card *card, struct load load);
/* Queues the load at both cards, behind all that any process has queued there. Returns when both are through. */
uint64_t sim_link_reserve(struct card *from, struct card *to, struct load load, uint64_t now_ns);
/* The latency of the path that this random number selects. */
uint64_t sim_link_path_ns(const struct card *from, const struct card *to, uint64_t random);

#endif
