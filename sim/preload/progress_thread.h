#ifndef SIM_PRELOAD_PROGRESS_THREAD_H
#define SIM_PRELOAD_PROGRESS_THREAD_H

#include "preload/driver.h"

/* Starts a thread that attaches the process and then runs that loop for ever. Returns 0 or an errno. */
int sim_progress_thread_start(struct model *model, uint32_t node, void (*loop)(struct engine *engine));

#endif
