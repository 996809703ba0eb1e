/* srd's statistics. No card sees what its local transport carries, so they are the only evidence of that traffic. */
#include <fi_ext_srd.h>
#include <string.h>

#include "driver.h"

/* The sums over this node's closed endpoints. */
static uint64_t closed_values[HUNT_MAX_STATS];
static struct fi_srd_stats_ops *ops;

/* An EAGER_RTW may be a probe, and probes go on for as long as an operation hangs. */
static bool counts_transfers(const char *name)
{
	if (!strncmp(name, "received.", strlen("received.")))
		return strcmp(name, "received.EAGER_RTW") != 0;
	return !strcmp(name, "local.copies");
}

bool hunt_has_local_transport(void)
{
	return hunt_shared->one_node && !strcmp(hunt_shared->nodes[hunt_self].provider, "srd");
}

void hunt_stats_begin(void)
{
	for (size_t i = 0; i < HUNT_MAX_STATS; i++)
		closed_values[i] = hunt_shared->nodes[hunt_self].stats[i].value;
	if (!hunt_has_local_transport() ||
	    CALL(fi_open_ops, &hunt_res.ep->fid, FI_SRD_STATS_OPS, 0, (void **)&ops, NULL))
		ops = NULL;
}

bool hunt_stats_update(void)
{
	struct hunt_stat *sums = hunt_shared->nodes[hunt_self].stats;
	struct fi_srd_stat stats[HUNT_MAX_STATS];
	const size_t count = ops ? ops->query(hunt_res.ep, stats, HUNT_MAX_STATS) : 0;
	bool has_transferred = false;

	for (size_t i = 0; i < MIN(count, HUNT_MAX_STATS); i++) {
		if (sums[i].value == closed_values[i] + stats[i].value)
			continue;
		strncpy(sums[i].name, stats[i].name, sizeof(sums[i].name) - 1);
		sums[i].value = closed_values[i] + stats[i].value;
		has_transferred |= counts_transfers(stats[i].name);
	}
	return has_transferred;
}
