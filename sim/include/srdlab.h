/*
 * The control API of the srdlab device model: create or open a fabric, inject faults, and read back what happened.
 *
 * Calls that return int give a negative errno on failure. Any process of the fabric's user may call them at any
 * time, from any thread. Structs keep their size across releases; zero their reserved fields.
 */
#ifndef SRDLAB_H
#define SRDLAB_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

#define SRDLAB_MAX_NODES 256
#define SRDLAB_MAX_NICS 32	/* on one node */
#define SRDLAB_MAX_CARDS 1024	/* in one fabric */
#define SRDLAB_MAX_ACCELS 16	/* on one node */
#define SRDLAB_MAX_FAULTS 4096	/* added over a fabric's life */
#define SRDLAB_MAX_SPEC 256	/* bytes of a fault's text, with its terminator */
#define SRDLAB_RECENT_PACKETS 4 /* remembered for each QP */
#define SRDLAB_ANY_NODE 0xffffffff
#define SRDLAB_MEMLOCK_INHERIT 0xffffffffffffffff /* each process's RLIMIT_MEMLOCK */
#define SRDLAB_PCI_DOMAIN 0x0efa		  /* of every card and accelerator */
#define SRDLAB_PROTOCOL_VERSION 4		  /* of the EFA RDM packets that are recognised */

/* Fabrics */

struct srdlab_fabric;

/* What a card reports and enforces; docs/devices.md explains each value. */
struct srdlab_profile {
	uint64_t device_id, link_gbps, comp_vectors, sub_cqs;
	uint64_t max_contexts, max_pd, max_ah, max_qp, max_cq, max_cqe, max_mr, max_mr_size, max_mr_pages;
	uint64_t max_sq_wr, max_rq_wr, max_sq_sge, max_rq_sge, max_llq_size, max_tx_batch, min_sq_wr;
	uint64_t inline_size, inline_size_ex, mtu, max_rdma_size;
	uint64_t rdma_read, rdma_write, unsolicited_write_recv, rnr_retry, cq_notifications, in_order_128;
	uint64_t rnr_delay_ns, transport_timeout_ns;
	uint64_t memlock; /* bytes; 0 for no limit, or SRDLAB_MEMLOCK_INHERIT */
	uint64_t no_copy_on_fork;
	uint64_t comp_counters, request_id_64, cq_external_memory;
	uint64_t latency_ns, packet_rate; /* count only if the wire takes time; a rate of 0 is no limit */
	uint64_t reserved[25];
};

struct srdlab_config {
	uint32_t nodes, nics, accels; /* nics and accels are per node */
	uint32_t run_id;	      /* goes into every GID, to keep runs on one machine apart */
	uint64_t seed;
	uint64_t trace_bytes;			/* bound on the trace file; 0 records nothing */
	const struct srdlab_profile *profiles;	/* one for each node */
	bool virtual_clock;			/* time moves only by srdlab_advance_clock() */
	const uint8_t *nic_buses, *accel_buses; /* the PCI bus of each on a node; NULL counts up */
	uint64_t wire;				/* not 0: requests take the profiles' latency and rates */
	uint64_t reserved[5];
};

struct srdlab_node_info {
	uint32_t processes;	  /* that have ever opened one of its cards */
	uint32_t lost_processes;  /* that ended with a QP still open */
	uint32_t last_error;	  /* the latest device status on any of its QPs, leaving out RNR and flushes */
	char libfabric[256];	  /* the library that the first of them had loaded, if any */
	uint32_t first_missed_by; /* if the run's first request to meet a dead process met it here: 1 + its node */
	bool uses_efa_provider;	  /* one of its processes has opened a fabric of libfabric's own provider */
	uint64_t reserved[7];
};

struct srdlab_card_info {
	uint8_t gid[16];
	uint64_t guid; /* its low half is the PCI address: domain, bus, function */
	uint64_t reserved[4];
};

int srdlab_create(const struct srdlab_config *config, struct srdlab_fabric **fabric);
/* path names the creator's descriptor; inside a run, "$SRDLAB_RUN/fabric" does. */
int srdlab_open(const char *path, struct srdlab_fabric **fabric);
void srdlab_close(struct srdlab_fabric *fabric);
int srdlab_fd(const struct srdlab_fabric *fabric);
/* Leaves its pointers NULL. */
void srdlab_get_config(const struct srdlab_fabric *fabric, struct srdlab_config *config);
int srdlab_get_node(struct srdlab_fabric *fabric, uint32_t node, struct srdlab_node_info *info);
/* The path of each libefa that the node's processes have loaded, by an index from 0. NULL past the last. */
const char *srdlab_get_libefa(const struct srdlab_fabric *fabric, uint32_t node, uint32_t index);
int srdlab_get_card(const struct srdlab_fabric *fabric, uint32_t node, uint32_t nic, struct srdlab_card_info *info);
int srdlab_advance_clock(struct srdlab_fabric *fabric, uint64_t delta_ns);

/* Names. Each call returns NULL past the last one. */

/* A packet type of the EFA RDM protocol. */
struct srdlab_packet_type {
	uint8_t id;
	uint8_t header_size;
	const char *name;
	const char *fields; /* after type, version and flags: "name:bytes ...", with "-" for padding */
};

const struct srdlab_packet_type *srdlab_packet_type(uint32_t index);
/* A counter's path below /sys/class/infiniband/<card>/. */
const char *srdlab_counter_path(uint32_t index);
const char *srdlab_verb_name(uint32_t index);
const char *srdlab_misuse_name(uint32_t kind);
/* Of an enum srdlab_op, and of an enum srdlab_wait. */
const char *srdlab_op_name(uint32_t op);
const char *srdlab_wait_name(uint32_t wait);
/* Of a device status. Their numbers have gaps, which are NULL too. */
const char *srdlab_status_name(uint8_t status);

/* Counts */

uint64_t srdlab_counter(const struct srdlab_fabric *fabric, uint32_t node, uint32_t nic, uint32_t index);
/* Packets of that type which the node sent and their target accepted. */
uint64_t srdlab_packet_count(const struct srdlab_fabric *fabric, uint32_t node, uint8_t type);
/* The node's completions with that error status. */
uint64_t srdlab_status_count(const struct srdlab_fabric *fabric, uint32_t node, uint8_t status);

/* Faults; docs/faults.md describes each kind. */

enum srdlab_fault_kind {
	SRDLAB_FAULT_MR_EXHAUSTED = 1,
	SRDLAB_FAULT_NO_P2P,
	SRDLAB_FAULT_FAIL,
	SRDLAB_FAULT_RNR,
	SRDLAB_FAULT_REORDER,
	SRDLAB_FAULT_DELAY,
	SRDLAB_FAULT_HOLD,
	SRDLAB_FAULT_ERROR,
	SRDLAB_FAULT_PARTITION,
	SRDLAB_FAULT_STALL,
	SRDLAB_FAULT_KILL,
	SRDLAB_FAULT_DROP,
	SRDLAB_FAULT_CORRUPT,
	SRDLAB_FAULT_CHAOS,
	SRDLAB_FAULT_RECV_ERROR,
	SRDLAB_FAULT_UNKNOWN_AH,
	SRDLAB_FAULT_CARD_RESET,
	SRDLAB_FAULT_CARD_REMOVED,
};

enum srdlab_op { SRDLAB_OP_SEND, SRDLAB_OP_READ, SRDLAB_OP_WRITE, SRDLAB_OP_WRITE_IMM };

struct srdlab_fault {
	enum srdlab_fault_kind kind;
	char spec[SRDLAB_MAX_SPEC]; /* how reports and traces name the rule */

	/* Selectors */
	uint32_t node, to;
	uint32_t ops;	     /* bit (1 << SRDLAB_OP_*) for each; 0 for all */
	uint64_t packets[4]; /* a bit for each packet type; all 0 for any traffic */
	uint64_t min_size, max_size;

	/* Triggers */
	uint64_t after, count, every;
	double probability;

	/* Parameters */
	uint64_t time_ns; /* 0: the kind's default */
	uint32_t window, passed;
	uint32_t verb, error; /* fail: an index of srdlab_verb_name(), and an errno */
	uint32_t status;      /* error, recv-error: the device status */
	uint32_t offset;      /* corrupt: the first byte that may change */
	uint32_t bytes;	      /* corrupt: how many do */
	bool on_completion, delivered, both_ways;
	bool kill_target;	     /* kill, card-reset, card-removed: the victim is the target */
	uint64_t nics;		     /* a selector: a bit for each card of the starting node; 0 for all */
	uint32_t last_node, last_to; /* selectors: where a range that starts at node or to ends; 0 for no range */
	uint64_t tail_ns;	     /* chaos: the time of its long tail; 0 for the default */
	uint64_t reserved[5];
};

struct srdlab_fault_state {
	char spec[SRDLAB_MAX_SPEC];
	bool active;
	uint64_t matched, fired;
	uint64_t reserved[4];
};

/* Makes a rule of that kind which selects everything and always fires. */
void srdlab_fault_init(struct srdlab_fault *fault, enum srdlab_fault_kind kind);
/* Returns the rule's id. Ids count up from 1 and are not reused. */
int srdlab_fault_add(struct srdlab_fabric *fabric, const struct srdlab_fault *fault);
/* Also lets go of whatever the rule is keeping back. */
int srdlab_fault_remove(struct srdlab_fabric *fabric, int id);
/* Lets go of everything that is held, delayed or stalled now. The rules stay. */
void srdlab_fault_release(struct srdlab_fabric *fabric);
/* -ENOENT past the last id. */
int srdlab_fault_get(const struct srdlab_fabric *fabric, int id, struct srdlab_fault_state *state);

/* Diagnosis */

struct srdlab_misuse {
	char kind[32];
	char detail[192];
	uint32_t node, nic, pid, qpn;
	uint32_t request; /* which of the queue's requests, counting from 1 */
	bool receive;	  /* that queue is the receive queue */
	uint64_t count;	  /* of this kind on this QP; the rest describes the first */
	uint64_t reserved[4];
};

/* Why a work request is not moving. */
enum srdlab_wait {
	SRDLAB_WAIT_NONE,
	SRDLAB_WAIT_ROOM,    /* the target process has yet to take earlier packets */
	SRDLAB_WAIT_COPY,    /* the target process has yet to copy its part of an RDMA transfer */
	SRDLAB_WAIT_RNR,     /* refused for want of a receive; it will be sent again */
	SRDLAB_WAIT_HELD,    /* a fault is holding or delaying it */
	SRDLAB_WAIT_SHUFFLE, /* a fault is letting later ones overtake it */
	SRDLAB_WAIT_STALL,   /* a fault has stopped its send queue */
	SRDLAB_WAIT_TIMEOUT, /* it ran into a partition */
	SRDLAB_WAIT_WIRE,    /* it is on its way, on a wire that takes time */
};

struct srdlab_recent_packet {
	uint32_t length;
	uint16_t peer_node, peer_qpn;
	uint8_t op, type, status; /* type is 0 for anything but protocol v4 */
	bool received;
};

struct srdlab_qp_state {
	uint32_t node, nic, qpn, pid;
	uint32_t state; /* enum ibv_qp_state */
	bool datagram, overflowed;
	bool unread_unknown; /* its program reads the CQ ring itself */
	uint32_t receives_posted;
	uint32_t unrung;      /* requests built, with no doorbell yet */
	uint32_t unfetched;   /* requests rung, which the card has not taken */
	uint32_t unread;      /* entries waiting in its CQs */
	uint32_t waiting[16]; /* requests, by enum srdlab_wait */
	uint32_t oldest_wait, oldest_fault, oldest_node,
		oldest_qpn; /* the oldest that is stuck: why, rule or 0, target */
	uint64_t errors;
	uint32_t last_error;
	uint32_t recent_count;
	struct srdlab_recent_packet recent[SRDLAB_RECENT_PACKETS]; /* oldest first */
	uint8_t recent_nics[SRDLAB_RECENT_PACKETS], oldest_nic;	   /* the card on each of those peers' nodes */
	uint64_t reserved[7];
};

/* Control commands of one node that failed with the same errno, for the same reason. */
struct srdlab_failed_command {
	uint32_t node, verb; /* verb is an index of srdlab_verb_name() */
	int error;
	char request[64]; /* what the first of them asked for, such as "4096 bytes"; may be empty */
	char reason[160]; /* the limit that ran out, or the fault that fired; may be empty */
	uint64_t count;
	uint64_t reserved[4];
};

/* A live process that has opened a card. */
struct srdlab_process {
	uint32_t node, pid; /* pid is 0 if the process is in another PID namespace than the caller */
	uint64_t reserved[4];
};

/* These fill up to capacity entries, and return how many there are. */
size_t srdlab_list_failed_commands(const struct srdlab_fabric *fabric, struct srdlab_failed_command *entries,
				   size_t capacity);
size_t srdlab_list_processes(struct srdlab_fabric *fabric, struct srdlab_process *entries, size_t capacity);
size_t srdlab_list_misuse(const struct srdlab_fabric *fabric, struct srdlab_misuse *entries, size_t capacity);
size_t srdlab_list_qps(struct srdlab_fabric *fabric, struct srdlab_qp_state *entries, size_t capacity);

/* Writes what has been recorded so far as pcapng, and says how many records the size bound left out. */
int srdlab_write_trace(const struct srdlab_fabric *fabric, const char *path, uint64_t *dropped);

/*
 * Taps. A process that preloads libsrdlab-tap.so, with SRDLAB_TAP naming a tap's file, reports its posts there and
 * obeys the faults on commands that it finds there. The card behind it may be real.
 */

#define SRDLAB_TAP_POSTS 65536 /* the latest ones that a tap remembers */

struct srdlab_tap;

/* One work request. */
struct srdlab_post {
	uint64_t time_ns;	  /* CLOCK_REALTIME */
	uint64_t batch;		  /* the same for all that were posted in one call */
	uint64_t address, length; /* of its first buffer, or 0 if inline; of all its buffers */
	uint32_t pid, qpn, peer_qpn;
	bool receive;
	uint8_t op, status; /* status is the device's, once a failure has been polled */
	uint8_t peer_gid[16];
	uint8_t header[48];  /* the start of a send's payload */
	uint8_t packet_type; /* in protocol v4; 0 for anything else */
	uint64_t reserved[4];
};

/* node and seed are those that its fault decisions depend on. The file must not exist yet. */
int srdlab_tap_create(const char *path, uint32_t node, uint64_t seed, struct srdlab_tap **tap);
void srdlab_tap_close(struct srdlab_tap *tap);
/* Tells the tap on which node a card is, for rules that select create_ah by its target. */
int srdlab_tap_add_card(struct srdlab_tap *tap, const uint8_t gid[16], uint32_t node);
/* As srdlab_fault_*(). Adding gives -EOPNOTSUPP for a fault that a tap cannot carry out. */
int srdlab_tap_fault_add(struct srdlab_tap *tap, const struct srdlab_fault *fault);
int srdlab_tap_fault_remove(struct srdlab_tap *tap, int id);
int srdlab_tap_fault_get(const struct srdlab_tap *tap, int id, struct srdlab_fault_state *state);
/* Packets of that type which were posted and have not been seen to fail. */
uint64_t srdlab_tap_packet_count(const struct srdlab_tap *tap, uint8_t type);
/* Requests of that kind which were posted and not flushed; or receives which have been seen to succeed. */
struct srdlab_tap_tally {
	uint64_t requests, bytes, errors;
};
struct srdlab_tap_tally srdlab_tap_sent(const struct srdlab_tap *tap, enum srdlab_op op);
struct srdlab_tap_tally srdlab_tap_received(const struct srdlab_tap *tap);
uint64_t srdlab_tap_post_count(const struct srdlab_tap *tap);
/* -ENOENT for one that is forgotten, or not yet written. */
int srdlab_tap_post_get(const struct srdlab_tap *tap, uint64_t index, struct srdlab_post *post);

#pragma GCC visibility pop

#endif
