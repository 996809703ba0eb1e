/*
 * srdlab-hunt-driver, the workload driver: one process on each node of a hunt. It runs the node's steps and records
 * events in the shared state. Judging the events is left to the checker, in srdlab/hunt/checker.py.
 *
 * "Node" means a node of the plan. Under one_node, the drivers of all of them run on the model's node 0.
 */
#ifndef HUNT_DRIVER_DRIVER_H
#define HUNT_DRIVER_DRIVER_H

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <stdio.h>
#include <sys/param.h>

#include "scheduler/scheduler.h"
#include "shared_state.h"
#include "util/util.h"

extern struct hunt_shared_state *hunt_shared;
extern uint16_t hunt_self; /* this node's number */
extern struct srdlab_fabric *hunt_fabric;

/* main.c */

/* Appends an event to the log, with this node, its addresses and the current phase. */
void hunt_append(struct hunt_event event);
/* The same, for an event that counts as progress. */
void hunt_record(struct hunt_event event);
/* Records an event that names the latest libfabric call, and ends the process. */
__attribute__((noreturn)) void hunt_fail(enum hunt_event_kind kind, int error);
/* Reads the CQ, and yields to the scheduler. */
void hunt_progress(void);
/* Whether the run is quiet although its faults are healed, so that waiting longer is pointless. */
bool hunt_is_stuck(void);

/* Every libfabric call goes through one of these, so that a finding can name the call that crashed or hung. */
#define CALL(function, ...) (hunt_call_begin(#function), hunt_call_end(function(__VA_ARGS__)))
#define MUST(function, ...) (hunt_call_begin(#function), hunt_call_end_or_fail(function(__VA_ARGS__)))
void hunt_call_begin(const char *name);
ssize_t hunt_call_end(ssize_t result);
void hunt_call_end_or_fail(ssize_t result);

/* crash.c */

void hunt_crash_handler_install(void);
/* SIGPROF ends the process if it uses SPIN_SECONDS of CPU time before the next restart. */
void hunt_spin_timer_restart(void);

/* resources.c */

struct hunt_av_entry {
	fi_addr_t address;
	uint32_t ep_generation; /* of the peer's endpoint that has this address; 0 while no address is inserted */
};

extern struct hunt_resources {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_eq *eq;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	struct hunt_av_entry av_entries[HUNT_MAX_NODES];
} hunt_res;

void hunt_libfabric_load(void);
void hunt_domain_open(void);
void hunt_domain_close(void);
void hunt_ep_open(void);
void hunt_ep_close(void);
/* Inserts the address of a node's current endpoint. An older one may be in use, and stays until ours closes. */
void hunt_av_insert(uint16_t node);
void hunt_av_remove(uint16_t node);
/* Returns HUNT_NONE for an address that is no node's current AV entry. */
uint16_t hunt_av_find_node(fi_addr_t address);

/* counter.c */

/* Opens a counter for each kind of operation, and binds it to the endpoint. */
void hunt_counters_open(void);
void hunt_counters_close(void);
void hunt_counters_record(void);
/* Notes an operation that the counters must come to include: an inject call, or one whose CQ entry was read. */
void hunt_counters_expect(uint16_t index);
/* Ends the operations without a CQ entry, once the counters include them. */
void hunt_injects_poll(void);

/* overlap.c */

/* Records whether faults have begun to fail this node's work requests. */
void hunt_device_errors_check(void);
/* Notes that the CQ was found empty. */
void hunt_note_empty_poll(void);

/* stats.c */

/* Whether this driver runs srd, in a plan with one_node. */
bool hunt_has_local_transport(void);
/* Starts to follow a new endpoint's statistics, if it has a local transport. */
void hunt_stats_begin(void);
/* Copies the statistics to the shared state. Returns whether they show a transfer since the last call. */
bool hunt_stats_update(void);

/* buffer.c */

/* One range of memory: guard, iov[0], guard, iov[1], ..., guard. */
struct hunt_buffer {
	uint8_t *start;
	uint8_t *backing;  /* where a CPU can access it; not start, for accelerator memory */
	size_t size;	   /* of the data */
	size_t total_size; /* with the guards */
	size_t iov_count;
	struct iovec iov[HUNT_MAX_IOV];
	struct fid_mr *mr;
	bool poisoned;
};

#define HUNT_GUARD_SIZE 64

/* The data starts as zeros. Each iov's length is a multiple of unit. */
struct hunt_buffer hunt_buffer_alloc(size_t size, size_t iov_count, size_t unit, bool accel);
/* Describes a buffer that any node has allocated with these arguments, and touches no memory. */
struct hunt_buffer hunt_buffer_at(uint64_t address, uint64_t backing, size_t size, size_t iov_count, size_t unit);
void hunt_buffer_fill(const struct hunt_buffer *buffer, uint16_t step);
/* Fills the buffer as a shared target of that value is filled. */
void hunt_buffer_set_value(const struct hunt_buffer *buffer, uint64_t value);
/* Returns false if the provider refuses. */
bool hunt_buffer_register(struct hunt_buffer *buffer, uint64_t access);
void hunt_buffer_deregister(struct hunt_buffer *buffer);
/* Says which payload is in the first length bytes of one of this node's buffers. */
struct hunt_data_check hunt_buffer_identify(const struct hunt_buffer *buffer, size_t length);
/* Compares a buffer on that node with a step's payload, or reads its value if the step has a shared target. */
struct hunt_data_check hunt_buffer_check_data(const struct hunt_buffer *buffer, uint16_t node, uint16_t step);
/* Overwrites the data, as an application may once the provider has given the buffer back. */
void hunt_buffer_poison(struct hunt_buffer *buffer);
/* Records an event if a guard, or the poison, has been overwritten. */
void hunt_buffer_check_guards(const struct hunt_buffer *buffer, uint16_t step);

/* operation.c */

struct hunt_op {
	struct fi_context2 context;
	struct hunt_buffer local, result, compare; /* on the initiator */
	struct hunt_buffer target;		   /* on the peer of an RMA or atomic operation */
	bool outstanding;
	bool awaits_counter; /* an inject call has accepted it */
	bool has_claimed;    /* a peek has found its message */
};

/* Indexed like the steps. */
extern struct hunt_op hunt_ops[HUNT_MAX_STEPS];

/* Atomics count as RMA here. */
static inline bool is_rma(const struct hunt_step *step)
{
	return step->action >= HUNT_ACTION_WRITE && step->action <= HUNT_ACTION_SWAP;
}

static inline size_t unit_of(const struct hunt_step *step)
{
	return step->action >= HUNT_ACTION_ADD && step->action <= HUNT_ACTION_SWAP ? sizeof(uint64_t) : 1;
}

static inline bool is_peek(const struct hunt_step *step)
{
	return step->peek || step->claim || step->discard;
}

/* Takes out of this node's steps what is beyond the provider: iovs, injects and accelerator memory. */
void hunt_steps_clamp_to_provider(void);
/* Allocates and registers the memory that other nodes' RMA steps address, and publishes its keys. */
void hunt_targets_register(void);
/* Describes an RMA step's target on its peer. */
struct hunt_buffer hunt_target_of(uint16_t index);
/* Records the data in each of this node's target buffers. */
void hunt_targets_record(void);
/* The length of the longest untagged message to this node, for which a multi-receive always has room. */
size_t hunt_min_multi_recv(void);
void hunt_op_post(uint16_t index, bool more);
/* Receives or discards the message that a peek has claimed. */
void hunt_op_claim(uint16_t index);
void hunt_op_cancel(uint16_t index);
void hunt_op_close_mr(uint16_t index);
/* Takes an operation's buffers back from the provider. */
void hunt_op_release(uint16_t index, bool succeeded);
/* Releases the operations that were outstanding when their endpoint was closed. */
void hunt_ops_discard(void);
/* At the end of the run: records any stray write. */
void hunt_ops_check_memory(void);

/* post.c */

/* Makes the libfabric call for an operation whose buffers are ready. Without FI_COMPLETION that is an inject call. */
ssize_t hunt_post(uint16_t index, uint64_t flags);

/* completion.c */

void hunt_cq_drain(void);

#endif
