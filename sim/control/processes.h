#ifndef SIM_CONTROL_PROCESSES_H
#define SIM_CONTROL_PROCESSES_H

#include "fabric/process.h"

/* The process's pid in the caller's PID namespace, or 0 if it has none there. A container's costs a search of /proc. */
uint32_t sim_process_visible_pid(const struct process *process);

#endif
