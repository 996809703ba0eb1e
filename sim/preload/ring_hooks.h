/* Running the engine inline for a libfabric provider that writes WQEs and reads CQEs itself. */
#ifndef SIM_PRELOAD_RING_HOOKS_H
#define SIM_PRELOAD_RING_HOOKS_H

struct fid_fabric;

/* For each fabric that the program opens, of whichever provider. */
void sim_ring_hooks_install(struct fid_fabric *fabric);
/* The process has asked libefa for a CQ's ring. Until then, the hooks only pass their calls on. */
void sim_ring_hooks_enable(void);

#endif
