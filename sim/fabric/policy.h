/* Who runs next, for both the supervisor and the scheduler of a hunt's own workload. */
#ifndef SIM_FABRIC_POLICY_H
#define SIM_FABRIC_POLICY_H

#include "fabric/fabric.h"

/* Whether a thread that could go on must draw for its turn again. A seed does so after 1 in 1, 2, 4 or 8 slices. */
static inline bool sim_policy_switches(const struct fabric *fabric, uint64_t draw)
{
	return draw % (1 << mix(fabric->seed, UINT64_MAX - 1) % 4) == 0;
}

/* Which of so many candidates runs. It uses other bits of the same draw. */
static inline uint32_t sim_policy_pick(uint64_t draw, uint32_t candidates)
{
	return (uint16_t)(draw >> 16) % candidates;
}

#endif
