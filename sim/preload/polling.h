/* What the hooks on polling functions share, those of verbs and those of libfabric. */
#ifndef SIM_PRELOAD_POLLING_H
#define SIM_PRELOAD_POLLING_H

#include "preload/driver.h"

/* Empty polls in a row before giving up the core: with more processes than cores, and otherwise. */
#define POLLS_WHEN_CROWDED 2
#define POLLS_WITH_ROOM 512

static inline void poll_found_something(void)
{
	store_relaxed(&driver.empty_polls, 0);
}

static inline void poll_found_nothing(void)
{
	const uint32_t polls = load_relaxed(&driver.empty_polls) + 1;
	const bool give_way = polls >= (load_relaxed(&driver.crowded) ? POLLS_WHEN_CROWDED : POLLS_WITH_ROOM);

	store_relaxed(&driver.empty_polls, give_way ? 0 : polls);
	if (give_way)
		pacer_give_way();
}

#endif
