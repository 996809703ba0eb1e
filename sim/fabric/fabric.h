/*
 * The fabric: one sparse memfd that every process of a run maps, each at its own address.
 *
 *     struct fabric | an inbox for each process | for each card: tables, tallies, QP memory, CQ memory | trace
 *
 * Any process may die at any instruction. So objects are claimed by one atomic write and published by another, no
 * count has to match a table, and the only locks (two for each process) are robust ones.
 */
#ifndef SIM_FABRIC_FABRIC_H
#define SIM_FABRIC_FABRIC_H

#include <pthread.h>
#include <stdalign.h>
#include <time.h>

#include "device/counters.h"
#include "fabric/util.h"
#include "fault/rule.h"
#include "srdlab.h"

#define MAX_PROCESSES 1024
#define MAX_FINDINGS 1024
#define MISS_NODE_BITS 16
#define NEVER UINT64_MAX
#define NS_PER_US 1000ULL
#define NS_PER_MS 1000000ULL
#define NS_PER_S 1000000000ULL

enum object_kind { OBJECT_CONTEXT, OBJECT_PD, OBJECT_AH, OBJECT_MR, OBJECT_CQ, OBJECT_QP, OBJECT_KINDS };

/* Equal pieces of the fabric, one after another. */
struct array {
	uint64_t offset, stride;
};

struct table {
	struct array slots;
	uint32_t capacity;
	_Atomic uint32_t high_water; /* no slot from here on has been used */
	_Atomic uint32_t cursor;     /* the MR table's search for a free slot starts here */
};

struct card {
	struct srdlab_profile profile;
	uint32_t index, node, nic;
	uint32_t key_index_bits;
	uint8_t gid[16], pci_bus;
	struct table tables[OBJECT_KINDS];
	struct array qp_memory, cq_memory, tallies;
	uint64_t rq_offset, requests_offset; /* within a QP's memory */
	_Atomic bool answered_by[SRDLAB_MAX_CARDS];
	alignas(CACHE_LINE) _Atomic uint64_t counters[COUNTER_COUNT];
	alignas(CACHE_LINE) _Atomic uint64_t statuses[256];
};

struct node {
	_Atomic uint32_t processes, lost_processes, last_error;
	_Atomic bool libfabric_known;
	char libfabric[256];
};

/* A process that has a card open. Its fields are grouped by who writes them. */
struct process {
	pthread_mutex_t life; /* held by one of its threads to the end; the kernel marks it on death or exec */
	_Atomic uint32_t tid; /* that thread; 0 while the slot owns nothing */
	uint32_t pid;
	uint64_t pid_namespace;

	alignas(CACHE_LINE) pthread_mutex_t inbox_lock;
	uint64_t inbox_tail, inbox_head_seen;

	alignas(CACHE_LINE) _Atomic uint64_t inbox_head;
	_Atomic uint64_t hazard;
	_Atomic uint64_t cpus; /* its affinity mask, folded into one word */

	alignas(CACHE_LINE) _Atomic uint32_t wake_futex;
	_Atomic bool wants_wake;
	_Atomic uint64_t copy_ticket, copy_result;
};

struct finding {
	_Atomic uint64_t count; /* 0 until the rest is written */
	struct srdlab_misuse misuse;
};

/* scheduler/scheduler.c. Only the holder writes here, or its heir. */
struct turns {
	_Atomic uint32_t joined, holder;
	uint64_t count, idle, carried;
};

struct fabric {
	uint64_t magic, size, page_size;
	uint64_t seed, salt;
	uint32_t run_id, launcher_pid;
	uint32_t node_count, nics, accels, card_count;
	uint8_t accel_buses[SRDLAB_MAX_ACCELS];
	struct array inboxes;
	uint64_t trace_offset, trace_capacity, trace_bytes;
	bool virtual_clock;
	uint64_t start_ns, start_realtime_ns;
	_Atomic uint64_t virtual_ns;
	struct turns turns;

	_Atomic uint32_t process_high_water, finding_count, rule_count;
	_Atomic uint32_t active_rules; /* may be too high after a death, which only costs time */
	_Atomic uint32_t fault_epoch;  /* moves with every change to the rules */
	_Atomic uint32_t releases;
	_Atomic uint32_t first_miss; /* the first request to meet a dead process: 1 + its node, above its target's */

	alignas(CACHE_LINE) _Atomic uint64_t trace_count;
	_Atomic uint32_t families;

	struct node nodes[SRDLAB_MAX_NODES];
	struct process processes[MAX_PROCESSES];
	struct card cards[SRDLAB_MAX_CARDS];
	struct rule rules[SRDLAB_MAX_FAULTS];
	struct finding findings[MAX_FINDINGS];
};

struct srdlab_fabric {
	struct fabric *shared;
	int fd;
};

static inline uint64_t array_offset(const struct array *array, uint32_t index)
{
	return array->offset + index * array->stride;
}

static inline void *array_at(struct fabric *fabric, const struct array *array, uint32_t index)
{
	return (char *)fabric + array_offset(array, index);
}

static inline uint64_t system_time_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * NS_PER_S + now.tv_nsec;
}

/* Time since the fabric was made. All device timing goes through this. */
static inline uint64_t fabric_now_ns(const struct fabric *fabric)
{
	if (fabric->virtual_clock)
		return load_acquire(&fabric->virtual_ns);
	return system_time_ns(CLOCK_MONOTONIC) - fabric->start_ns;
}

/* Cards and accelerators sit in a PCI domain of their own, clear of the host's devices, one to a bus. */
#define PCI_DOMAIN 0x0efa
#define PCI_DOMAIN_TEXT "0efa"
#define FIRST_NIC_BUS 0x4f
#define FIRST_ACCEL_BUS 0x80

/* As on EC2, the high half tells nodes apart and the low half is the PCI address. */
static inline uint64_t card_guid(const struct card *card)
{
	return (uint64_t)(card->node + 1) << 32 | PCI_DOMAIN << 16 | card->pci_bus << 8;
}

/* NULL if there is none. */
struct card *fabric_card(struct fabric *fabric, uint32_t node, uint32_t nic);
struct card *fabric_card_by_gid(struct fabric *fabric, const uint8_t gid[16]);
/* Zeroes one piece and returns its pages to the system. */
void fabric_clear(struct fabric *fabric, const struct array *array, uint32_t index);

#endif
