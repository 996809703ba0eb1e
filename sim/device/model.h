/*
 * The model: everything that the processes of a run share. It fills the fabric's memfd, as control/layout.c arranges:
 *
 *     struct model | the inboxes' memory | for each card: objects, QP counters, QP memory, CQ memory | trace records
 */
#ifndef SIM_DEVICE_MODEL_H
#define SIM_DEVICE_MODEL_H

#include "device/card.h"
#include "fabric/hazard.h"
#include "fabric/process.h"
#include "fault/table.h"
#include "trace/trace.h"

#define MAX_MISUSES 1024
#define MAX_FAILURES 1024
#define MAX_LIBEFAS 4
#define SPARES_FOR_FULL_INBOXES 1024 /* of the spare segments (spares.h) */
#define SPARE_SEGMENTS (SPARES_FOR_FULL_INBOXES + 64)
#define DEAD_PEER_NODE_BITS 16
#define INBOX_ALIGNMENT (2 * CACHE_LINE) /* processors fetch lines in pairs */

/* What srdlab_get_node() reports. */
struct node {
	_Atomic uint32_t processes, lost_processes, last_error;
	_Atomic bool libfabric_known, uses_efa_provider;
	char libfabric[256];
	struct library_record {
		_Atomic uint64_t hash; /* of the path; 0 while the record is free */
		_Atomic bool is_written;
		char path[512];
	} libefas[MAX_LIBEFAS];
};

/* How long an inbox has been at one position. */
struct standstill {
	_Atomic uint64_t position, since_ns;
};

/* The lock and positions of a process's inbox (inbox.h), which stay when its memory is cleared. */
struct inbox {
	/* The senders' (inbox_lock.h) */
	alignas(INBOX_ALIGNMENT) _Atomic uint64_t lock;
	_Atomic uint64_t tail;	  /* the end of the last entry whose sender has finished */
	_Atomic uint64_t limit;	  /* entries fit up to here, with room for a jump behind them */
	_Atomic uint32_t freezes; /* the owner's threads that are replacing registered pages (pages.h) */
	struct standstill held, full;

	/* The owner's */
	alignas(INBOX_ALIGNMENT) _Atomic uint64_t head;
};

struct misuse_record {
	_Atomic uint64_t count; /* 0 until the rest is written */
	struct srdlab_misuse misuse;
};

/* A kind of control command that failed (failures.h). */
struct failure_record {
	_Atomic uint64_t count; /* 0 until the rest is written */
	struct srdlab_failed_command command;
};

struct model {
	struct fabric fabric;
	struct trace trace;

	uint32_t nics, accels; /* on each node */
	uint32_t card_count;
	uint32_t wire; /* 1 if the wire takes time (flight.h) */
	uint8_t accel_buses[SRDLAB_MAX_ACCELS];
	struct array segments, bounce_buffers;
	struct array replacements; /* a pool for each process (pages.h) */
	uint64_t inbox_salt;

	alignas(CACHE_LINE) _Atomic uint32_t last_file_id;
	_Atomic uint32_t misuse_count, failure_count;
	_Atomic uint32_t card_resets; /* and removals */
	/* Of the first work request to find its target dead: 1 + its node in the high half, the target's in the low */
	_Atomic uint32_t first_dead_peer;

	struct node nodes[SRDLAB_MAX_NODES];
	struct inbox inboxes[MAX_PROCESSES]; /* parallel to fabric.processes */
	_Atomic uint64_t spare_holders[SPARE_SEGMENTS];
	struct card cards[SRDLAB_MAX_CARDS];
	struct rule_table rules;
	struct misuse_record misuses[MAX_MISUSES];
	struct failure_record failures[MAX_FAILURES];
};

/* The control API's handle. */
struct srdlab_fabric {
	struct model *model;
	int fd;
};

/* model.c */

/* Two builds share a fabric only if they agree on this, which is made of the sizes of the shared structs. */
uint64_t sim_model_magic(void);
/* Returns 0 or a negative errno. The mapping does not need fd to stay open. */
int sim_model_map(int fd, struct model **model);
/* NULL if there is none. */
struct card *sim_card_at(struct model *model, uint32_t node, uint32_t nic);
struct card *sim_card_by_gid(struct model *model, const uint8_t gid[16]);

static inline struct inbox *sim_inbox_by_number(struct model *model, uint32_t number)
{
	return &model->inboxes[number - 1];
}

/* attach.c */

/* Gives the calling process a slot, for as long as the calling thread lives. NULL if every slot is taken. */
struct process *sim_attach_process(struct model *model, uint32_t node);
/* The same for one given slot. False if that is taken. */
bool sim_attach_process_at(struct model *model, struct process *process, uint32_t node);
/* Frees what dead processes owned. */
void sim_reap_dead_processes(struct model *model);

#endif
