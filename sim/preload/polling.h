/* What the hooks on polling functions share, those of verbs and those of libfabric. */
#ifndef SIM_PRELOAD_POLLING_H
#define SIM_PRELOAD_POLLING_H

#include "preload/driver.h"

/* How many empty polls in a row make a program yield its core. */
#define POLLS_WHEN_OVERSUBSCRIBED 2
#define POLLS_WITH_SPARE_CORES 512

static inline void sim_poll_found_something(void)
{
	store_relaxed(&sim_driver.polling.empty, 0);
}

static inline void sim_poll_found_nothing(void)
{
	const uint32_t polls = load_relaxed(&sim_driver.polling.empty) + 1;
	const uint32_t limit =
		load_relaxed(&sim_driver.oversubscribed) ? POLLS_WHEN_OVERSUBSCRIBED : POLLS_WITH_SPARE_CORES;

	store_relaxed(&sim_driver.polling.empty, polls >= limit ? 0 : polls);
	if (polls >= limit)
		sim_driver.progress->yield();
}

#endif
