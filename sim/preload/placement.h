/* Which node a process is on. docs/cli.md has the rules. */
#ifndef SIM_PRELOAD_PLACEMENT_H
#define SIM_PRELOAD_PLACEMENT_H

#include <stdint.h>

#define NODE_VARIABLE "SRDLAB_NODE"
#define HOST_PREFIX "srdlab-node"

uint32_t sim_placement_node(uint32_t node_count);

#endif
