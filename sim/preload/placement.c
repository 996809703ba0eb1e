/*
 * A process is on the node that SRDLAB_NODE names, unless a launcher has started it. A launcher may copy its own
 * variables to every rank, so there SRDLAB_NODE says only where the launcher is.
 */
#include "preload/placement.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "util/environment.h"
#include "util/util.h"

#define NO_NUMBER (-1L)

/* The names of the variables that a launcher gives each rank. targets/model/environment.py lists the ranks too. */
static const struct launcher {
	const char *rank;
	const char *host;	       /* the name of the rank's host */
	const char *daemon;	       /* set by a daemon that srdlab has told of the nodes */
	const char *node, *node_count; /* the number of the rank's host, and how many the launcher has */
} launchers[] = {
	{ "PMIX_RANK", .daemon = "OMPI_COMM_WORLD_LOCAL_RANK", .node = "SLURM_NODEID", .node_count = "SLURM_NNODES" },
	{ "PMI_RANK", "PMI_HOSTNAME", "MPI_LOCALRANKID", "SLURM_NODEID", "SLURM_NNODES" },
	{ "PMI_ID", "PMI_HOSTNAME", .daemon = "MPI_LOCALRANKID" },
	{ "OMPI_COMM_WORLD_RANK", .daemon = "OMPI_COMM_WORLD_LOCAL_RANK" },
	{ "SLURM_PROCID", .node = "SLURM_NODEID", .node_count = "SLURM_NNODES" },
	{ "RANK", .node = "GROUP_RANK", .node_count = "GROUP_WORLD_SIZE" },
};

/* The number that follows the prefix in a variable. */
static long number_after(const char *prefix, const char *name)
{
	const char *text = name ? sim_environment_get(name) : NULL;
	const size_t start = strlen(prefix);

	return text && !strncmp(text, prefix, start) && isdigit(text[start]) ? strtol(text + start, NULL, 10) :
									       NO_NUMBER;
}

static long number_in(const char *name)
{
	return number_after("", name);
}

/* SRDLAB_RANK lists the ranks that were set already when SRDLAB_NODE was chosen, each as " NAME=VALUE ". */
static bool has_new_rank(const struct launcher *launcher)
{
	char entry[64];

	if (number_in(launcher->rank) == NO_NUMBER)
		return false;
	snprintf(entry, sizeof(entry), " %s=%.20s ", launcher->rank, sim_environment_get(launcher->rank));
	return !strstr(sim_environment_get("SRDLAB_RANK") ?: "", entry);
}

/*
 * Each move to a node, by ssh or `srdlab on`, adds a variable: SRDLAB_HOP1, SRDLAB_HOP2 and so on. A launcher cannot
 * overwrite the one that took its daemon to a node, since the launcher has only the earlier ones.
 */
static long last_hop(void)
{
	long node = NO_NUMBER;
	char name[32];

	for (unsigned int hop = 1;; hop++) {
		snprintf(name, sizeof(name), "SRDLAB_HOP%u", hop);
		if (!sim_environment_get(name))
			return node;
		node = number_in(name);
	}
}

static long node_of_rank(const struct launcher *launcher)
{
	const long named = number_after(HOST_PREFIX, launcher->host), hop = last_hop();

	if (named != NO_NUMBER)
		return named;
	if (hop != NO_NUMBER)
		return hop;
	if (number_in(launcher->daemon) != NO_NUMBER)
		return number_in(NODE_VARIABLE);
	if (number_in(launcher->node) != NO_NUMBER && number_in(launcher->node_count) != 1)
		return number_in(launcher->node);
	return number_in(launcher->rank) / MAX(number_in("SRDLAB_RANKS_PER_NODE"), 1);
}

uint32_t sim_placement_node(uint32_t node_count)
{
	const struct launcher *launcher = launchers, *end = launchers + ARRAY_SIZE(launchers);
	long node;

	while (launcher < end && !has_new_rank(launcher))
		launcher++;
	node = launcher < end ? node_of_rank(launcher) : number_in(NODE_VARIABLE);
	return node == NO_NUMBER ? 0 : node % node_count;
}
