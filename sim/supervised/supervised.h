/*
 * libsrdlab-supervised.so is the preloaded card for a process under the supervisor. It adds scheduling points where a
 * thread makes no system call: at locks, empty polls and clocks.
 */
#ifndef SIM_SUPERVISED_SUPERVISED_H
#define SIM_SUPERVISED_SUPERVISED_H

#include "fabric/supervision.h"
#include "preload/driver.h"

/* Keeps errno. */
void sim_supervisor_request(enum request request, uint64_t card_due_ns);

/* card_thread.c */

/* Runs the card once, and tells the supervisor if it had work. Returns when it next has some, or NEVER. */
uint64_t sim_supervised_step_card(bool wants_wake);
int sim_supervised_start_card(struct model *model, uint32_t node);

#endif
