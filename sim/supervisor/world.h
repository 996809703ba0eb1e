/*
 * The supervisor runs a deterministic run's processes under ptrace, one thread at a time, in an order that is drawn
 * from the seed. The kernel still carries out their system calls. The supervisor keeps those from blocking, and answers
 * the ones that tell the time or give random bytes.
 */
#ifndef SIM_SUPERVISOR_WORLD_H
#define SIM_SUPERVISOR_WORLD_H

#include "device/model.h"
#include "fabric/supervision.h"
#include "fabric/virtual_clock.h"
#include "supervisor/thread.h"

struct world {
	struct model *model;
	struct fabric *fabric;
	/* These count up. A waiting thread tries again when the one that it waits on has moved. */
	uint64_t effects, signals;
	uint64_t progress;  /* counts what shows that the run is not stuck: packets, bytes on sockets, exits */
	uint64_t stirrings; /* counts the cards' other work, after which every poller should look again */
	uint64_t digest;    /* of the schedule and the trace */
	uint64_t switches;  /* counts those that the seed has drawn; see policy.c */
	uint64_t first_switch, last_switch; /* of those that are carried out, counting from 1 */
	bool must_pause;		    /* the launcher has something to act on */
	bool uses_file_locks;		    /* a thread has waited for one, so closing any file may end a wait */
	bool breaks_at_failure, addresses_repeat;
};

extern struct world sim_world;

static inline uint64_t sim_world_now_ns(void)
{
	return sim_fabric_now_ns(sim_world.fabric);
}

static inline uint64_t sim_world_after_ns(uint64_t length_ns)
{
	return length_ns > NEVER - sim_world_now_ns() ? NEVER : sim_world_now_ns() + length_ns;
}

/* How a slice has ended. */
enum ending {
	ENDING_NONE, /* it goes on */
	ENDING_PREEMPTED,
	ENDING_IDLE,	  /* it polls in vain */
	ENDING_CARD_IDLE, /* the same, and its process's card is up to date */
	ENDING_BLOCKED,
	ENDING_BREAK,
};

/* slice.c */

enum ending sim_slice_run(struct thread *thread);
/* Resumes the thread by that ptrace request, and returns its next stop's status; -1 if it has ended. */
int sim_slice_step(struct thread *thread, enum __ptrace_request request);

/* policy.c */

enum verdict { VERDICT_PAUSED, VERDICT_DEADLOCK, VERDICT_LIVELOCK, VERDICT_BREAK };

/* Runs slices until that time, or until the launcher is needed. */
enum verdict sim_policy_run(uint64_t until_ns);

/* digest.c */

/* Adds a slice and the trace's new records to the digest, and counts packets that were delivered as progress. */
void sim_digest_slice(struct thread *thread, enum ending ending);
/* An empty file gets the digest after each slice. One that an earlier run has filled is compared with this run. */
void sim_digest_use_log(int fd);

/* shared_memory.c */

/* A hash of the memory that the run's processes share, but for the fabric. */
uint64_t sim_shared_memory_hash(void);

/* launcher.c */

/* Sends the launcher a line. */
__attribute__((format(printf, 1, 2))) void sim_launcher_tell(const char *format, ...);
/* Warns of something that the seed does not decide. */
void sim_launcher_warn(struct thread *thread, const char *what);
/* For while the run is going, when the launcher's only request is to halt. */
void sim_launcher_check(void);

#endif
