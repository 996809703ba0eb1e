/* A skew heap, ordered by time. Its nodes live in their owners, so it needs no memory of its own. */
#ifndef SIM_DEVICE_DUE_HEAP_H
#define SIM_DEVICE_DUE_HEAP_H

#include <stdint.h>

struct due_node {
	uint64_t due_ns;
	struct due_node *left, *right;
	struct due_node **slot; /* the pointer that leads to this node */
};

/* *root is the node that is due first, or NULL. */
void sim_due_heap_insert(struct due_node **root, struct due_node *node, uint64_t due_ns);
void sim_due_heap_remove(struct due_node *node);

#endif
