/* This process's engine, and the lock that serialises its callers: commands, hooks and the progress thread. */
#ifndef SIM_PRELOAD_DRIVER_H
#define SIM_PRELOAD_DRIVER_H

#include "preload/lock.h"
#include "uverbs/uverbs.h"

#define UVERBS_MAJOR 231
#define UVERBS_FIRST_MINOR 192

/* Runs the engine for what no hook sees: the progress thread, unless a scheduler has taken its place. */
struct progress_ops {
	/* Attaches the process and calls sim_driver_start_engine(). Returns 0 or an errno. */
	int (*start)(struct model *model, uint32_t node);
	/* Called when the program keeps polling in vain. */
	void (*yield)(void);
};

/* What the hooks on polling functions have seen. */
struct polling {
	_Atomic enum ring_access access; /* of the CQs as a whole: RING_VERBS once a verbs poll has set recent */
	_Atomic bool recent;		 /* a hook has polled since the progress thread last looked */
	_Atomic uint32_t empty;		 /* polls in a row that found nothing */
	uint32_t hits; /* times that libfabric's hooks found work since the progress thread last looked */
};

struct driver {
	struct engine_lock lock;
	const struct progress_ops *progress;
	_Atomic bool attached;	     /* the engine is running */
	_Atomic bool oversubscribed; /* the run has more processes than cores */
	_Atomic bool avoids_faults;  /* the data path copies by system call too */
	struct polling polling;
	struct engine engine;
};

extern struct driver sim_driver __attribute__((visibility("hidden")));
extern const struct progress_ops sim_progress_thread_ops;

/* For the data path. False if this thread has the lock already, as when a signal handler calls exit(). */
static inline bool sim_driver_lock(void)
{
	if (!sim_lock_acquire(&sim_driver.lock))
		return false;
	sim_driver.engine.copy_by_syscall = load_relaxed(&sim_driver.avoids_faults);
	return true;
}

static inline void sim_driver_unlock(void)
{
	sim_lock_release(&sim_driver.lock);
}

/* Sets the engine up for a process that has just been given its slot. */
void sim_driver_start_engine(struct model *model, struct process *self, uint32_t node);
/* These two return as open() and ioctl() do. */
int sim_driver_open(uint32_t nic, int flags);
int sim_driver_ioctl(struct uverbs_file *file, struct ib_uverbs_ioctl_hdr *header);
void sim_driver_close(struct uverbs_file *file);
/* For a hook inside free(): places the messages that have arrived. */
void sim_driver_drain_inbox(void);
/* Revokes the keys of the MRs in memory that is about to be freed. */
void sim_driver_revoke(uint64_t address, uint64_t length);

/* verbs_hooks.c: puts the hooks into the verbs structs of a QP, its CQs and its context. */
void sim_verbs_hooks_install(const struct qp *qp);

#endif
