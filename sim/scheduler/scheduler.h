/*
 * The deterministic scheduler: single-threaded processes on any nodes, of which one runs at a time, on the fabric's
 * virtual clock. Each has a rank, counted from 0. A run is then a function of the seed. libsrdlab-scheduler.so is the
 * preloaded card with the scheduler in place of the progress thread.
 */
#ifndef SIM_SCHEDULER_SCHEDULER_H
#define SIM_SCHEDULER_SCHEDULER_H

#include "srdlab.h"

#pragma GCC visibility push(default)

/*
 * Returns when every rank has joined and the caller is scheduled; NULL with errno set on failure. From then on the
 * calling thread has virtual clocks and seeded random bytes. on_scheduled is called whenever the thread is scheduled
 * again, which may be inside a provider.
 */
struct srdlab_fabric *srdlab_sched_join(uint32_t rank, uint32_t rank_count, void (*on_scheduled)(void));
/* Lets the scheduler choose the next rank, which may be the caller's. Time leaps while all ranks are idle. */
void srdlab_sched_yield(void);
/* Reports progress that no card sees, so that the scheduler does not count the run as idle. */
void srdlab_sched_note_progress(void);
/*
 * While this is on, a loop that waits for the caller's card, and calls nothing that has a hook, is interrupted by
 * SIGVTALRM so that the card and the other ranks can run. Each interruption costs milliseconds of CPU time.
 */
void srdlab_sched_preempt_spins(bool on);
/* Makes the caller's process_vm_readv() and process_vm_writev() fail, as a container's seccomp profile may. */
void srdlab_sched_forbid_remote_copies(void);

uint64_t srdlab_sched_now_ns(void);
/* The payload bytes that all cards have delivered so far. */
uint64_t srdlab_sched_bytes_delivered(void);
/* How many entries the card has written to the CQs that the caller has now. */
uint64_t srdlab_sched_cqes_written(void);
bool srdlab_sched_rank_alive(uint32_t rank);
/* Reads that rank's memory, as a debugger would. */
bool srdlab_sched_read_memory(uint32_t rank, uint64_t address, void *copy, size_t length);

/* How many objects the caller has on its card. */
struct srdlab_object_counts {
	uint32_t ahs, mrs, cqs, qps;
};
struct srdlab_object_counts srdlab_sched_count_objects(void);

#pragma GCC visibility pop

#endif
