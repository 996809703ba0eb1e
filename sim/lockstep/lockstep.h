/*
 * Lockstep: one single-threaded process for each node, of which one runs at a time, on the fabric's virtual clock. What
 * happens is then a function of the seed. libsrdlab-lockstep.so is the preloaded card with this in the ticker's place.
 */
#ifndef SIM_LOCKSTEP_LOCKSTEP_H
#define SIM_LOCKSTEP_LOCKSTEP_H

#include "srdlab.h"

#pragma GCC visibility push(default)

/*
 * Returns with the turn, once every node has joined; NULL with errno set on failure. From then on the calling thread
 * has virtual clocks and random bytes. on_turn is called whenever it has been given the turn, also inside a provider.
 */
struct srdlab_fabric *srdlab_lockstep_join(void (*on_turn)(void));
/* Lets the scheduler choose who runs next, which may be the caller. Time moves the faster, the longer nothing happens.
 */
void srdlab_lockstep_pass(void);
/* Says that something has happened which the card cannot see. */
void srdlab_lockstep_stir(void);

uint64_t srdlab_lockstep_now_ns(void);
uint64_t srdlab_lockstep_bytes_carried(void);
bool srdlab_lockstep_alive(uint32_t node);
/* Reads that node's memory, as a debugger would. */
bool srdlab_lockstep_peek(uint32_t node, uint64_t address, void *copy, size_t length);

/* What the caller has on its card. */
struct srdlab_holdings {
	uint32_t address_handles, regions, completion_queues, queue_pairs;
};
struct srdlab_holdings srdlab_lockstep_holdings(void);

#pragma GCC visibility pop

#endif
