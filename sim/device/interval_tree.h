/* An intrusive tree of address ranges, which may overlap. It never allocates. */
#ifndef SIM_DEVICE_INTERVAL_TREE_H
#define SIM_DEVICE_INTERVAL_TREE_H

#include <stdint.h>

struct interval {
	uint64_t start, end;
	uint64_t id; /* unique in its tree; orders intervals with the same start */

	struct interval *left, *right;
	uint64_t max_end; /* of the subtree */
};

/* These two return the new root. An empty tree's is NULL. */
struct interval *sim_interval_insert(struct interval *root, struct interval *interval);
struct interval *sim_interval_remove(struct interval *root, const struct interval *interval);
/* The first interval that overlaps the range and sorts behind after, which may be NULL or have left the tree. */
struct interval *sim_interval_next(struct interval *root, uint64_t start, uint64_t end, const struct interval *after);

#endif
