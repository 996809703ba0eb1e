/* The clocks and the names of a deterministic run, for the hunt's scheduler and for the supervisor's hooks alike. */
#ifndef SIM_VIRTUAL_VIRTUAL_H
#define SIM_VIRTUAL_VIRTUAL_H

#include "fabric/virtual_clock.h"

struct virtual_ops {
	/* Called before each reading of a clock. NULL if the calling thread is to ask the kernel. */
	struct fabric *(*before_reading)(void);
	/* Whether abstract sockets and shared memory objects belong to a node, and not to the whole run. */
	bool names_by_node;
};

extern struct virtual_ops sim_virtual;

#endif
