/* The tagged calls of a path that has no copy of its own. */
#define PATH srd_path_of(ep)
#include "core/tagged_calls.h"

struct fi_ops_tagged *srd_tagged_calls_of(const struct srd_path_ops *path)
{
	return path->tagged_calls ?: &tagged_calls;
}
