/* A treap: a search tree by start and id, and a heap by a hash of the id, which keeps it balanced. */
#include "device/interval_tree.h"

#include <stdbool.h>

#include "util/util.h"

static bool precedes(const struct interval *one, const struct interval *other)
{
	return one->start != other->start ? one->start < other->start : one->id < other->id;
}

static bool outranks(const struct interval *one, const struct interval *other)
{
	return mix(0, one->id) > mix(0, other->id);
}

static struct interval *update_max_end(struct interval *node)
{
	node->max_end = node->end;
	if (node->left)
		node->max_end = MAX(node->max_end, node->left->max_end);
	if (node->right)
		node->max_end = MAX(node->max_end, node->right->max_end);
	return node;
}

/* Divides a tree into what precedes the pivot, and the rest. */
static void split(struct interval *node, const struct interval *pivot, struct interval **low, struct interval **high)
{
	if (!node) {
		*low = *high = NULL;
	} else if (precedes(node, pivot)) {
		split(node->right, pivot, &node->right, high);
		*low = update_max_end(node);
	} else {
		split(node->left, pivot, low, &node->left);
		*high = update_max_end(node);
	}
}

static struct interval *join(struct interval *low, struct interval *high)
{
	if (!low || !high)
		return low ?: high;
	if (outranks(low, high)) {
		low->right = join(low->right, high);
		return update_max_end(low);
	}
	high->left = join(low, high->left);
	return update_max_end(high);
}

struct interval *sim_interval_insert(struct interval *root, struct interval *interval)
{
	struct interval **child;

	if (!root || outranks(interval, root)) {
		split(root, interval, &interval->left, &interval->right);
		return update_max_end(interval);
	}
	child = precedes(interval, root) ? &root->left : &root->right;
	*child = sim_interval_insert(*child, interval);
	return update_max_end(root);
}

struct interval *sim_interval_remove(struct interval *root, const struct interval *interval)
{
	struct interval **child;

	if (!root)
		return NULL;
	if (root == interval)
		return join(root->left, root->right);
	child = precedes(interval, root) ? &root->left : &root->right;
	*child = sim_interval_remove(*child, interval);
	return update_max_end(root);
}

struct interval *sim_interval_next(struct interval *root, uint64_t start, uint64_t end, const struct interval *after)
{
	for (struct interval *node = root; node && node->max_end > start; node = node->right) {
		const bool is_behind = !after || precedes(after, node);
		struct interval *found = is_behind ? sim_interval_next(node->left, start, end, after) : NULL;

		if (found || node->start >= end)
			return found;
		if (is_behind && node->end > start)
			return node;
	}
	return NULL;
}
