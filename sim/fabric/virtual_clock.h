/* The system's clocks, as the programs of a deterministic run see them. */
#ifndef SIM_FABRIC_VIRTUAL_CLOCK_H
#define SIM_FABRIC_VIRTUAL_CLOCK_H

#include "fabric/fabric.h"

#define VIRTUAL_UPTIME_NS (1000 * NS_PER_S)
#define VIRTUAL_EPOCH_NS (1700000000 * NS_PER_S)
/* Each reading advances the clock, so that a loop which only watches the clock comes to an end. */
#define CLOCK_READING_NS 20

static inline uint64_t sim_virtual_clock_read(struct fabric *fabric, clockid_t clock)
{
	const bool is_of_day = clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE || clock == CLOCK_TAI;

	return add_relaxed(&fabric->virtual_ns, CLOCK_READING_NS) + (is_of_day ? VIRTUAL_EPOCH_NS : VIRTUAL_UPTIME_NS);
}

/* The fabric's time at which a clock shows that reading. The clocks are so far apart that the reading tells which. */
static inline uint64_t sim_virtual_clock_reaches(uint64_t reading_ns)
{
	const uint64_t start_ns = reading_ns >= VIRTUAL_EPOCH_NS / 2 ? VIRTUAL_EPOCH_NS : VIRTUAL_UPTIME_NS;

	return reading_ns == NEVER ? NEVER : reading_ns - MIN(reading_ns, start_ns);
}

static inline struct timespec sim_timespec_of(uint64_t time_ns)
{
	return (struct timespec){ (time_t)(time_ns / NS_PER_S), (long)(time_ns % NS_PER_S) };
}

#endif
