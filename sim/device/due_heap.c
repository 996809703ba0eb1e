#include "device/due_heap.h"

#include <stddef.h>

/* Melds two heaps into *slot. Swapping the children on the way down keeps the amortised cost logarithmic. */
static void meld(struct due_node **slot, struct due_node *one, struct due_node *other)
{
	while (one && other) {
		struct due_node *top = other->due_ns < one->due_ns ? other : one;

		other = top == one ? other : one;
		one = top->right;
		*slot = top;
		top->slot = slot;
		top->right = top->left;
		if (top->right)
			top->right->slot = &top->right;
		slot = &top->left;
	}
	*slot = one ?: other;
	if (*slot)
		(*slot)->slot = slot;
}

void sim_due_heap_insert(struct due_node **root, struct due_node *node, uint64_t due_ns)
{
	*node = (struct due_node){ .due_ns = due_ns };
	meld(root, *root, node);
}

void sim_due_heap_remove(struct due_node *node)
{
	meld(node->slot, node->left, node->right);
}
