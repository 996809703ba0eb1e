/* What endpoints of all paths share. Each path embeds this in its own, and is reached through struct path_ops. */
#ifndef PROV_CORE_ENDPOINT_H
#define PROV_CORE_ENDPOINT_H

#include <rdma/fi_atomic.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include "core/av.h"
#include "core/buffer.h"
#include "core/counter.h"
#include "core/cq.h"

/* Of an operation's flags, those that its completion has too. */
#define REPORTED_FLAGS \
	(FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_WRITE)

/* A data transfer call, whichever of its many forms the application used. It lasts for that call. */
struct request {
	uint64_t flags; /* the call's, with its kind and direction; FI_COMPLETION if its success is to be reported */
	fi_addr_t peer;
	void *context;
	uint64_t data, tag, ignore;
	struct pieces {
		const struct iovec *each;
		void **descriptors;
		size_t count;
	} local;
	size_t length; /* of the local pieces */
	const struct fi_rma_iov *remote;
	size_t remote_count;
	const struct atomic_request {
		enum fi_datatype datatype;
		enum fi_op op;
		struct pieces compared, result;
	} * atomic;
};

enum kind { KIND_MSG, KIND_TAGGED, KIND_RMA, KIND_ATOMIC, KIND_COUNT };
enum tally { TALLY_SEND, TALLY_RECV, TALLY_READ, TALLY_WRITE, TALLY_REMOTE_READ, TALLY_REMOTE_WRITE, TALLY_COUNT };

struct options {
	size_t max_size[KIND_COUNT], inject_size[KIND_COUNT];
	size_t min_multi_recv, rnr_retries;
	int p2p;
	bool uses_rdma, peers_are_alike, writes_without_receive, shm_permitted, cuda_permitted;
};

struct stats {
	struct fi_srd_stat *entries;
	size_t count, capacity;
};

struct endpoint {
	struct fid_ep fid;
	struct domain *domain;
	const struct path_ops *path;
	struct queue *queue;
	struct queue *second_queue; /* for zero-copy receive; or NULL */
	struct av *av;
	struct list in_av;
	struct eq *eq;
	struct imported_receives *imported; /* an owner's receive queue; or NULL */
	struct side {
		struct cq *cq;
		uint64_t default_flags;
		uint64_t always; /* FI_COMPLETION, unless the CQ is bound selectively */
		size_t size;
	} tx, rx;
	struct counter *counters[TALLY_COUNT];
	uint64_t caps;
	struct address address;
	struct options options;
	bool enabled, has_counters, manages_resources, low_latency, keeps_order, gets_descriptors;
};

/* All are called with the domain's lock, and those after enable only on an enabled endpoint. */
struct path_ops {
	size_t size; /* of its endpoint, which starts with a struct endpoint */
	struct fi_ops_msg *message_calls;
	int (*enable)(struct endpoint *endpoint);
	void (*disable)(struct endpoint *endpoint);
	/* Whether the card had anything to report. */
	bool (*progress)(struct endpoint *endpoint);
	/* When progress is next needed, even if the card reports nothing. */
	uint64_t (*due_ns)(const struct endpoint *endpoint);
	/* The request has been checked against the endpoint's limits. */
	int (*transmit)(struct endpoint *endpoint, const struct request *request, const struct place *to);
	int (*receive)(struct endpoint *endpoint, const struct request *request);
	/* Posts what FI_MORE has kept back. */
	void (*flush)(struct endpoint *endpoint);
	void (*add_stats)(const struct endpoint *endpoint, struct stats *stats);
	/* The rest may be NULL. */
	void (*cancel)(struct endpoint *endpoint, void *context);
	void (*address_inserted)(struct endpoint *endpoint, const struct place *place, fi_addr_t index);
	void (*address_removed)(struct endpoint *endpoint, const struct place *place, fi_addr_t index);
};

extern const struct path_ops rdm_path, bare_path;

/* fi_cq_read() for the bare path on an EFA card. */
ssize_t bare_read_cq(struct fid_cq *fid, void *buffer, size_t count);

static inline struct endpoint *to_endpoint(struct fid *fid)
{
	return container_of(fid, struct endpoint, fid.fid);
}

int endpoint_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **fid, void *context);
/* For a path's enable(). It fills in what the wishes leave to the options, and the first queue gives the address. */
int endpoint_open_queue(struct endpoint *endpoint, struct queue_wishes wishes, struct queue **queue);
/* Counts it, and writes it to the CQ if it is wanted there or is an error. peer may be NULL. */
void endpoint_complete(struct endpoint *endpoint, struct completion *completion, bool wanted, const struct place *peer);
/* The same during a read of a CQ, which has room for an entry and none waiting. reader may be NULL. */
void endpoint_complete_for(struct cq_reader *reader, struct endpoint *endpoint, struct completion *completion,
			   bool wanted, const struct place *peer);
/* Something went wrong that ends no operation of the application's. */
void endpoint_complain(struct endpoint *endpoint, int cause);
/* A peer's write with immediate data has landed. reader may be NULL. */
void endpoint_written(struct endpoint *endpoint, const struct nic_completion *completion, struct cq_reader *reader);

/* For a completion's source. Only those that have asked for it pay for the search. */
static inline fi_addr_t endpoint_sender(const struct endpoint *endpoint, const struct nic_completion *arrived)
{
	return endpoint->caps & FI_SOURCE ? av_sender(endpoint->av, arrived) : FI_ADDR_NOTAVAIL;
}

static inline void stats_add(struct stats *stats, const char *name, uint64_t value)
{
	if (stats->count < stats->capacity)
		stats->entries[stats->count] = (struct fi_srd_stat){ name, value };
	stats->count++;
}

static inline struct region *pieces_region(const struct pieces *pieces, size_t index)
{
	return pieces->descriptors ? pieces->descriptors[index] : NULL;
}

static inline void buffer_from(struct buffer *buffer, const struct pieces *pieces)
{
	buffer_init(buffer);
	for (size_t i = 0; i < pieces->count; i++)
		buffer_add(buffer, pieces->each[i].iov_base, pieces->each[i].iov_len, pieces_region(pieces, i));
}

/* options.c */

void options_init(struct endpoint *endpoint, const struct fi_info *info);
int option_get(struct fid *fid, int level, int name, void *value, size_t *size);
int option_set(struct fid *fid, int level, int name, const void *value, size_t size);

/* tagged_calls.c, rma_calls.c and atomic_calls.c */

extern struct fi_ops_tagged tagged_calls;
extern struct fi_ops_rma rma_calls;
extern struct fi_ops_atomic atomic_calls;

int atomic_query(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op, struct fi_atomic_attr *attributes,
		 uint64_t flags);

#endif
