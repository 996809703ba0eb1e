/*
 * The board: memory that `srdlab hunt` shares with the actors of one run. It holds their script, and what they saw.
 * Only the actor with the turn touches it, so the events are in the order in which they happened. Python reads this
 * file.
 */
#ifndef ACTOR_BOARD_H
#define ACTOR_BOARD_H

#include <srdlab.h>

#define HUNT_MAX_NODES 4
#define HUNT_MAX_SCRIPTED 250 /* a payload's first byte names its step */
#define HUNT_MAX_STEPS 1024   /* with the receives that actors add */
#define HUNT_MAX_EVENTS 8192
#define HUNT_MAX_PIECES 4
#define HUNT_MAX_FRAMES 2048 /* bytes */
#define HUNT_NONE 0xffff
#define HUNT_DATA_BASE 0xda7a0000 /* remote CQ data is this plus the step's index */

/* srdlab/hunt/plan.py explains these, and a step's fields. */
enum hunt_action {
	HUNT_SEND,
	HUNT_WRITE,
	HUNT_READ,
	HUNT_ADD,
	HUNT_FETCH,
	HUNT_SWAP,
	HUNT_RECV,
	HUNT_CANCEL,
	HUNT_WAIT,
	HUNT_POLL,
	HUNT_SLEEP,
	HUNT_FAULT,
	HUNT_RELEASE,
	HUNT_FORGET,
	HUNT_MEET,
	HUNT_CLOSE_MR,
	HUNT_REOPEN,
	HUNT_DIE,
};

/* Each ends when the run has been quiet for long. */
enum hunt_phase {
	HUNT_FAULTY,
	HUNT_HEALED,   /* no fault is left, and every message finds a receive */
	HUNT_FAREWELL, /* the steps that show who can still reach whom */
	HUNT_TIDYING,  /* receives that are left are cancelled */
	HUNT_CLOSING,
};

struct hunt_step {
	enum hunt_action action;
	enum hunt_phase phase; /* the earliest */
	uint16_t node, peer, subject, pieces, far_pieces;
	uint64_t size, tag, ignore, time_ns;
	bool tagged, registered, delivery, more, data, inject, reckless;
	struct srdlab_fault fault;
};

enum hunt_event_kind {
	HUNT_BEGAN,	     /* the step is about to take effect */
	HUNT_REFUSED,	     /* its call returned the error */
	HUNT_ENDED,	     /* a completion, or an error entry */
	HUNT_NOTIFIED,	     /* an entry with no context, as for a peer's write with data */
	HUNT_FOREIGN,	     /* an entry with a context that was never given */
	HUNT_DROPPED,	     /* its endpoint was closed under it */
	HUNT_TARGET,	     /* the step's memory on the far node, at the end */
	HUNT_COUNTED,	     /* a counter's flags, and its value as the length */
	HUNT_OVERRUN,	     /* a write beside the step's buffer */
	HUNT_LATE_WRITE,     /* one to its buffer, after that was given back */
	HUNT_SOURCE_CHANGED, /* one to a buffer that was only to be read */
	HUNT_ERROR_TEXT,     /* one beyond the room for an error's text */
	HUNT_LEAKED,	     /* the call names what, and the length how many */
	HUNT_FAILED,	     /* a call that has no reason to */
	HUNT_SPUN,	     /* a call that did not return */
	HUNT_FINISHED,
};

enum hunt_content { HUNT_UNSEEN, HUNT_BLANK, HUNT_INTACT, HUNT_GARBLED };

struct hunt_sight {
	enum hunt_content content;
	uint16_t step;	 /* whose payload it is, or starts as */
	uint64_t offset; /* of the first wrong byte */
};

struct hunt_event {
	enum hunt_event_kind kind;
	enum hunt_phase phase;
	uint16_t node, step, source;
	int32_t error, provider_error;
	uint64_t flags, length, tag, data;
	struct hunt_sight sight;
	char call[32];
};

enum hunt_readiness { HUNT_STARTING, HUNT_HAS_DOMAIN, HUNT_HAS_ENDPOINT };

struct hunt_node {
	char provider[64];
	uint32_t version; /* of its libfabric */
	char call[32];	  /* that it is in */
	char frames[HUNT_MAX_FRAMES];

	enum hunt_readiness readiness;
	uint8_t name[64];
	uint32_t life; /* how many endpoints it has opened */
	bool has_steps;
	int32_t unreceived, open_with[HUNT_MAX_NODES];
};

struct hunt_target {
	uint64_t address, key;
};

struct hunt_board {
	bool direct, event_queue;
	uint32_t node_count, step_count, event_count, retries;
	uint64_t largest_message;

	enum hunt_phase phase;
	uint64_t quiet_since_ns, quiet_turns, bytes_seen;
	struct hunt_node nodes[HUNT_MAX_NODES];
	struct hunt_target targets[HUNT_MAX_SCRIPTED];
	struct hunt_step steps[HUNT_MAX_STEPS];
	struct hunt_event events[HUNT_MAX_EVENTS];
};

#endif
