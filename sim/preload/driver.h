/* This process's engine, and the lock that its three callers take turns under: commands, verbs hooks, and the ticker.
 */
#ifndef SIM_PRELOAD_DRIVER_H
#define SIM_PRELOAD_DRIVER_H

#include "uverbs/uverbs.h"

#define UVERBS_MAJOR 231
#define UVERBS_FIRST_MINOR 192

struct driver {
	pthread_mutex_t lock;
	_Atomic bool attached; /* the engine is running */
	_Atomic bool polled;   /* a hook has polled since the ticker last looked */
	_Atomic bool crowded;  /* the run has more processes than cores */
	_Atomic uint32_t empty_polls;
	uint32_t served; /* times that libfabric's hooks have found work since the ticker last looked */
	struct engine engine;
};

extern struct driver driver;

/* There under ThreadSanitizer, which would take the card's memcpy() for a race with the thread that owns the buffer. */
EXPORT __attribute__((weak)) void __tsan_init(void);

/* For the data path. False if this thread has the lock already, as when a signal handler calls exit(). */
static inline bool driver_lock(void)
{
	if (pthread_mutex_lock(&driver.lock))
		return false;
	driver.engine.careful = __tsan_init;
	return true;
}

static inline void driver_unlock(void)
{
	pthread_mutex_unlock(&driver.lock);
}

/* These two return as the system calls do. */
int driver_open(uint32_t nic, int flags);
int driver_ioctl(struct file *file, struct ib_uverbs_ioctl_hdr *header);
void driver_close(struct file *file);
/* The memory is going away under any MRs that cover it. */
void driver_revoke(uint64_t address, uint64_t length);

/* The pacer runs the engine for what no hook sees. It is ticker.c, or in its place scheduler/scheduler.c. */

/* Attaches the process to the fabric. Returns 0 or an errno. */
int pacer_start(struct fabric *fabric, uint32_t node);
/* The program keeps polling in vain. */
void pacer_give_way(void);

/* verbs_hooks.c: puts the hooks into the verbs structs of a QP, its CQs and its context. */
void verbs_hooks_install(const struct qp *qp);

#endif
