/*
 * The fabric: one sparse memfd that every process of a run maps, each at its own address. It starts with struct fabric,
 * which holds the run's processes and its clock. The layers above add their own state, and arrays whose size depends on
 * the run; device/model.h draws the whole.
 *
 * Any process may die at any instruction. So shared state is claimed by one atomic write and published by another, no
 * count has to match a table, and a lock is a robust mutex or can be broken.
 */
#ifndef SIM_FABRIC_FABRIC_H
#define SIM_FABRIC_FABRIC_H

#include <pthread.h>
#include <stdalign.h>
#include <time.h>

#include "srdlab.h"
#include "util/util.h"

#define MAX_PROCESSES 1024

/* An array in the fabric. Unlike a pointer, its offset is the same in every process. */
struct array {
	uint64_t offset, stride;
};

/* A struct iovec whose length other processes may change. */
struct shared_iovec {
	uint64_t address;
	_Atomic uint64_t length;
};

/* A process that has a card open. Its fields are grouped by who writes them. */
struct process {
	pthread_mutex_t liveness; /* held by one of its threads to the end; the kernel marks it on death or exec */
	_Atomic uint32_t tid;	  /* that thread; 0 while the slot owns nothing */
	uint32_t pid, node;
	uint64_t pid_namespace;

	/* hazard.h */
	alignas(CACHE_LINE) _Atomic uint64_t hazard; /* the engine's */
	_Atomic uint64_t freeze_hazard;		     /* of the thread that is replacing registered pages */
	_Atomic uint32_t copier_tid;
	struct shared_iovec remote_iov;

	alignas(CACHE_LINE) _Atomic uint32_t wake_futex;
	_Atomic uint64_t cpus; /* its affinity mask, folded into one word */
	_Atomic bool wants_wake;
	_Atomic bool must_die; /* set by a kill fault in another PID namespace, from which no signal would arrive */
};

/* Whose time slice it is, when processes run one at a time on the virtual clock. Only the running one writes here. */
struct schedule {
	_Atomic uint32_t joined, running;
	uint64_t slices, idle_slices;
	uint64_t delivered; /* payload bytes, as of the last slice */

	/* These are the supervisor's; see supervision.h. */
	_Atomic int64_t budget;
	_Atomic bool card_is_alone; /* the running process has no thread left but its card's */
	uint64_t break_at;	    /* a number of trace records, or 0 */
};

struct fabric {
	uint64_t magic, size, page_size;
	uint64_t seed;
	uint32_t run_id, launcher_pid, node_count;
	uint64_t launcher_pid_namespace;

	bool virtual_clock;
	uint64_t start_ns, start_realtime_ns;
	_Atomic uint64_t virtual_ns;
	struct schedule schedule;

	_Atomic uint32_t process_high_water;
	struct process processes[MAX_PROCESSES];
};

/* Fills in a zeroed fabric, but for its magic. Arrays will start after header_size bytes. */
void sim_fabric_init(struct fabric *fabric, const struct srdlab_config *config, size_t header_size);
/* Adds an array to the end of a fabric that is being laid out. */
struct array sim_fabric_add_array(struct fabric *fabric, uint64_t count, uint64_t stride);
/* Returns 0 or a negative errno: -EPROTO if the file does not start with that magic. */
int sim_fabric_map(int fd, uint64_t magic, struct fabric **fabric);
void sim_fabric_unmap(struct fabric *fabric);

static inline uint64_t sim_array_offset(const struct array *array, uint32_t index)
{
	return array->offset + index * array->stride;
}

static inline void *sim_fabric_element(struct fabric *fabric, const struct array *array, uint32_t index)
{
	return (char *)fabric + sim_array_offset(array, index);
}

/* Zeroes one element and returns its pages to the system. */
void sim_fabric_clear_element(struct fabric *fabric, const struct array *array, uint32_t index);
/* Makes a mutex in the fabric process-shared and robust. */
void sim_fabric_init_mutex(pthread_mutex_t *mutex);

static inline uint64_t sim_system_time_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

/* Time since the fabric was made. All device timing goes through this. */
static inline uint64_t sim_fabric_now_ns(const struct fabric *fabric)
{
	if (fabric->virtual_clock)
		return load_acquire(&fabric->virtual_ns);
	return sim_system_time_ns(CLOCK_MONOTONIC) - fabric->start_ns;
}

#endif
