/*
 * The memory that `srdlab hunt` shares with the workload drivers of one run: their steps, and the log of events. Only
 * one driver is scheduled at a time, so the log is in the order of occurrence. Python reads this file through cffi.
 */
#ifndef HUNT_DRIVER_SHARED_STATE_H
#define HUNT_DRIVER_SHARED_STATE_H

#include <srdlab.h>

#define HUNT_MAX_NODES 4
#define HUNT_MAX_PLANNED 250 /* steps that Python writes; a payload's first byte must be able to name each */
#define HUNT_MAX_STEPS 1024  /* with the wildcard receives that the drivers add */
#define HUNT_MAX_EVENTS 8192
#define HUNT_MAX_IOV 4
#define HUNT_MAX_STATS 192
#define HUNT_PROVIDER_NAME_SIZE 64
#define HUNT_BACKTRACE_SIZE 8192
#define HUNT_NONE 0xffff	  /* in place of a node's number or a step's index */
#define HUNT_DATA_BASE 0xda7a0000 /* remote CQ data is this plus the step's index */
/* Word w of a shared target holds 2w + 1 times its value. The value starts as this, and sharer n adds 4^n to it. */
#define HUNT_SHARED_START 0x7fffffffdeadbeef
#define HUNT_MAX_SHARERS 16

/* A plan names these in lower case, and hunt/plan.py explains them. The driver tests for the commented ranges. */
enum hunt_action {
	HUNT_ACTION_SEND,
	HUNT_ACTION_WRITE, /* RMA, up to SWAP */
	HUNT_ACTION_READ,
	HUNT_ACTION_ADD, /* atomics, up to SWAP */
	HUNT_ACTION_FETCH,
	HUNT_ACTION_SWAP,
	HUNT_ACTION_RECV, /* the last action that posts an operation */
	HUNT_ACTION_CANCEL,
	HUNT_ACTION_WAIT,
	HUNT_ACTION_POLL,
	HUNT_ACTION_SLEEP,
	HUNT_ACTION_COUNT,
	HUNT_ACTION_FAULT,
	HUNT_ACTION_RELEASE,
	HUNT_ACTION_FORGET,
	HUNT_ACTION_MEET,
	HUNT_ACTION_CLOSE_MR,
	HUNT_ACTION_REOPEN,
	HUNT_ACTION_DIE,
};

/* A phase ends when the run is quiet: main.c says how long without progress that takes. */
enum hunt_phase {
	HUNT_PHASE_FAULTY,     /* the plan's steps run under its faults */
	HUNT_PHASE_HEALED,     /* the faults are removed, and wildcard receives take the messages that are left */
	HUNT_PHASE_PINGING,    /* each node sends to each other node, to show that it still can */
	HUNT_PHASE_CANCELLING, /* the receives that are left are cancelled */
	HUNT_PHASE_CLOSING,
};

/* A field with the name of a plan's key holds that key's value. */
struct hunt_step {
	enum hunt_action action;
	enum hunt_phase phase; /* the step does not run before this phase */
	uint16_t node, peer;
	uint16_t of_index;  /* the operation that the step refers to; for a part of a multi-receive, that receive */
	uint16_t target_of; /* the step that owns the RMA target: this one, or the first to share it */
	uint16_t sharer;    /* which of the atomics on a shared target this is */
	uint16_t pieces, far_pieces; /* the iov count and the RMA iov count */
	uint64_t size, tag, ignore, time_ns;
	bool tagged, registered, delivery, more, data, inject, reckless;
	bool completion, shared, multi, peek, claim, discard, accel, far_accel;
	struct srdlab_fault fault;
};

enum hunt_event_kind {
	HUNT_EVENT_STARTED,	     /* a step is about to take effect; data is the value that a swap expects */
	HUNT_EVENT_REFUSED,	     /* the call that posts an operation returned an error */
	HUNT_EVENT_COMPLETED,	     /* an operation's CQ entry, or its error entry */
	HUNT_EVENT_PEEKED,	     /* the CQ entry of a peek that has claimed a message */
	HUNT_EVENT_COUNTED,	     /* the counters show that an operation without a CQ entry has ended */
	HUNT_EVENT_REMOTE_CQE,	     /* a CQ entry of no local operation, as for a peer's write with data */
	HUNT_EVENT_BAD_CONTEXT,	     /* a CQ entry with a context that was never posted */
	HUNT_EVENT_DISCARDED,	     /* an operation was outstanding when its endpoint was closed */
	HUNT_EVENT_TARGET_DATA,	     /* what an RMA step's target buffer holds when its node ends or dies */
	HUNT_EVENT_COUNTER,	     /* flags says which counter; length is its value, and data its errors */
	HUNT_EVENT_ERRORS_BEGIN,     /* the node's card has failed a work request as a fault told it to */
	HUNT_EVENT_ERRORS_END,	     /* the provider has polled all such failures */
	HUNT_EVENT_OVERRUN,	     /* a guard of a step's buffer was overwritten */
	HUNT_EVENT_LATE_WRITE,	     /* a buffer was written after the provider gave it back */
	HUNT_EVENT_SOURCE_CHANGED,   /* a buffer that the provider may only read was written */
	HUNT_EVENT_ERR_DATA_OVERRUN, /* fi_cq_readerr() wrote more than err_data_size */
	HUNT_EVENT_LEAK,	     /* objects are left on the card: call is their type, and length their number */
	HUNT_EVENT_CALL_FAILED,	     /* a call that must succeed returned an error */
	HUNT_EVENT_CALL_HUNG,	     /* a call keeps polling the card and does not return */
	HUNT_EVENT_FINISHED,	     /* the driver has closed everything */
};

enum hunt_content {
	HUNT_CONTENT_UNCHECKED,
	HUNT_CONTENT_ZEROS,
	HUNT_CONTENT_INTACT,
	HUNT_CONTENT_PARTIAL, /* some bytes are still zero, and all others are right */
	HUNT_CONTENT_CORRUPT,
};

struct hunt_data_check {
	enum hunt_content content;
	uint16_t step;	 /* the step whose payload it was compared with */
	uint64_t offset; /* of the first wrong byte */
	uint64_t value;	 /* of a shared target, or what an atomic has fetched from one */
};

struct hunt_event {
	enum hunt_event_kind kind;
	enum hunt_phase phase;
	uint16_t node, step, source;
	int32_t error, prov_errno;
	uint64_t flags, length, tag, data;
	uint64_t buffer_offset; /* of a message in its multi-receive */
	uint32_t since;		/* the position in the log before a counter was read */
	bool peer_is_gone;	/* at an operation's start: its peer has died, or has closed the endpoint addressed */
	struct hunt_data_check check;
	/* By node: the ep_generation of the address that this node has inserted, or 0; for itself, its own. */
	uint8_t generations[HUNT_MAX_NODES];
	/* By node: the position by which it had polled all that had been delivered to it at this event, or 0. */
	uint32_t polled_by[HUNT_MAX_NODES];
	char call[32];
};

/* What a driver has opened so far. */
enum hunt_setup { HUNT_SETUP_NONE, HUNT_SETUP_DOMAIN, HUNT_SETUP_ENDPOINT };

/* One of srd's statistics, summed over a node's endpoints. It has no name while it is 0. */
struct hunt_stat {
	char name[32];
	uint64_t value;
};

struct hunt_node {
	char provider[HUNT_PROVIDER_NAME_SIZE];
	uint32_t version; /* fi_version() */
	char call[32];	  /* the libfabric call in progress, or "" */
	char frames[HUNT_BACKTRACE_SIZE];

	enum hunt_setup setup;
	uint8_t name[64];			  /* fi_getname() of the current endpoint */
	uint32_t ep_generation;			  /* how many endpoints the node has opened */
	bool own_rings;				  /* the provider has read a CQ's ring itself, past libefa */
	bool has_steps;				  /* the node has steps left to run */
	int32_t unreceived;			  /* sends to this node that no receive has completed for */
	int32_t outstanding_with[HUNT_MAX_NODES]; /* this node's operations, by peer */
	struct hunt_stat stats[HUNT_MAX_STATS];
};

/* An RMA step's target buffer. */
struct hunt_target {
	uint64_t address, key;
	uint64_t backing; /* where a CPU can read it */
};

struct hunt_shared_state {
	bool direct, event_queue, one_node, remote_copies, accel;
	uint32_t node_count, step_count, event_count;
	uint32_t retries; /* posts that were repeated after -FI_EAGAIN */
	uint64_t largest_message;
	uint8_t fault_statuses[256]; /* the device statuses that the plan's faults can cause, ended by 0 */

	enum hunt_phase phase;
	uint64_t quiet_since_ns, quiet_yields, bytes_seen;
	struct hunt_node nodes[HUNT_MAX_NODES];
	struct hunt_target targets[HUNT_MAX_PLANNED];
	struct hunt_step steps[HUNT_MAX_STEPS];
	struct hunt_event events[HUNT_MAX_EVENTS];
};

#endif
