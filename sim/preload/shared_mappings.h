/* Notes the shared memory that a node's processes map, since real nodes could not share any of it. */
#ifndef SIM_PRELOAD_SHARED_MAPPINGS_H
#define SIM_PRELOAD_SHARED_MAPPINGS_H

#include "preload/memory_calls.h"

/* For any call that has succeeded. It allocates nothing, and keeps errno. */
void sim_shared_mappings_note(const struct system_call *call);

#endif
