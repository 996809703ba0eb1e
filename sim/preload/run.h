/* This process's node and run, as the launcher's environment variables tell it. */
#ifndef SIM_PRELOAD_RUN_H
#define SIM_PRELOAD_RUN_H

#include <limits.h>
#include <stdint.h>

#include "device/model.h"

#define MAX_RUN_PATH 512

struct run {
	uint32_t node, node_count;
	char fabric_path[MAX_RUN_PATH];
	char root[MAX_RUN_PATH]; /* holds this node's sys/ and dev/ */
};

/* NULL outside a run; every hook then passes its call on. */
const struct run *sim_run_get(void);
/* Maps the fabric on first use. NULL, with errno set, if that fails. */
struct model *sim_run_model(void);

#endif
