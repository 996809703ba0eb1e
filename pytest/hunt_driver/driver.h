/* srdlab-hunt-driver: one node of a hunt. It does its steps of the board's script, writes down what it sees, and judges
 * nothing. */
#ifndef ACTOR_ACTOR_H
#define ACTOR_ACTOR_H

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <stdio.h>
#include <sys/param.h>

#include "shared_state.h"
#include "scheduler/scheduler.h"

#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))

extern struct hunt_board *board;
extern uint16_t self;

/* main.c */

/* The fields that every event has are filled in. The run is then no longer quiet. */
void record(struct hunt_event event);
/* Records it, under the name of the latest call, and ends the process. */
__attribute__((noreturn)) void give_up(enum hunt_event_kind kind, int error);
/* Reads completions, and passes the turn. */
void progress(void);
/* Whether nothing has happened for so long, with no fault in force, that nothing more will. */
bool is_stuck(void);

/* Every call into libfabric goes through one of these, so that a crash or a spin can be put down to it. */
#define CALL(function, ...) (call_begin(#function), call_end(function(__VA_ARGS__)))
#define MUST(function, ...) (call_begin(#function), call_must_succeed(function(__VA_ARGS__)))
void call_begin(const char *name);
ssize_t call_end(ssize_t result);
void call_must_succeed(ssize_t result);

/* crash.c */

void crashes_report(void);
/* It ends the process, with SIGPROF, if that uses much CPU time before the next call. */
void spin_timer_restart(void);

/* link.c */

struct contact {
	fi_addr_t address;
	uint32_t life; /* of the node, when its address was inserted; 0 if it is not */
};

extern struct link {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_eq *eq;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_cntr *counters[4];
	struct fid_ep *ep;
	struct contact contacts[HUNT_MAX_NODES];
} own;

void libfabric_load(void);
void domain_open(void);
void domain_close(void);
void endpoint_open(void);
void endpoint_close(void);
void counters_record(void);
/* Inserts the address of its present endpoint. An earlier one's stays, since it may be in use. */
void contact_meet(uint16_t node);
void contact_forget(uint16_t node);
uint16_t contact_at(fi_addr_t address);

/* buffer.c */

/* In pieces, with guards around each. */
struct buffer {
	uint8_t *start;
	size_t size, span, count;
	struct iovec pieces[HUNT_MAX_PIECES];
	struct fid_mr *mr;
	bool reused;
};

/* It is blank. Its pieces are multiples of the unit. */
struct buffer buffer_new(size_t size, size_t count, size_t unit);
struct buffer buffer_at(uint64_t address, size_t size, size_t count, size_t unit);
void buffer_fill(const struct buffer *buffer, uint16_t step);
/* False if the provider refuses. */
bool buffer_register(struct buffer *buffer, uint64_t access);
void buffer_deregister(struct buffer *buffer);
/* At so many of its bytes, on any node. */
struct hunt_sight buffer_look(const struct buffer *buffer, uint16_t node, size_t length);
/* Overwrites it, as a program may once it has it back. */
void buffer_reuse(struct buffer *buffer);
/* Records any write beside it, or since it was reused. */
void buffer_audit(const struct buffer *buffer, uint16_t step);

/* operation.c */

struct operation {
	struct fi_context2 context;
	struct buffer local, result, compared, target; /* the last on the far node alone */
	bool open;
};

extern struct operation operations[HUNT_MAX_STEPS];

static inline bool is_rma(const struct hunt_step *step)
{
	return step->action >= HUNT_WRITE && step->action <= HUNT_SWAP;
}

static inline size_t unit_of(const struct hunt_step *step)
{
	return step->action >= HUNT_ADD && step->action <= HUNT_SWAP ? sizeof(uint64_t) : 1;
}

/* Gives up pieces and FI_INJECT in this node's steps, where they are beyond what its provider has offered. */
void steps_keep_to_limits(void);
/* The memory that other nodes' steps aim at. */
void targets_offer(void);
void operation_post(uint16_t index, bool more);
void operation_cancel(uint16_t index);
void operation_close_mr(uint16_t index);
void operation_end(uint16_t index, bool succeeded);
/* Once their endpoint is closed. */
void operations_drop(void);
void operations_audit(void);

/* completion.c */

void completions_read(void);

#endif
