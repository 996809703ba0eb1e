/* What the endpoints of all paths share. Each path embeds struct srd_ep in its own endpoint. */
#ifndef PROV_CORE_EP_H
#define PROV_CORE_EP_H

#include <rdma/fi_atomic.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_rma.h>

#include "core/av.h"
#include "core/cntr.h"
#include "core/cq.h"
#include "core/watchdog.h"
#include "mr/buffer.h"

/* The flags of an operation that its completion repeats. */
#define SRD_REPORTED_FLAGS \
	(FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_WRITE)

/* A data transfer call, whichever of its many forms the application used. It lives only during that call. */
struct srd_request {
	uint64_t flags; /* with the call's kind and direction; FI_COMPLETION if success is to be reported */
	fi_addr_t peer;
	void *context;
	uint64_t data, tag, ignore;
	struct srd_iov_list {
		const struct iovec *iov;
		void **descs;
		size_t count;
	} local;
	size_t length; /* of the local iovs together */
	const struct fi_rma_iov *rma_iov;
	size_t rma_iov_count;
	const struct srd_atomic_request {
		enum fi_datatype datatype;
		enum fi_op op;
		struct srd_iov_list compared, result;
	} * atomic;
};

enum srd_op_kind { SRD_KIND_MSG, SRD_KIND_TAGGED, SRD_KIND_RMA, SRD_KIND_ATOMIC, SRD_KIND_COUNT };
enum srd_cntr_type {
	SRD_CNTR_SEND,
	SRD_CNTR_RECV,
	SRD_CNTR_READ,
	SRD_CNTR_WRITE,
	SRD_CNTR_REMOTE_READ,
	SRD_CNTR_REMOTE_WRITE,
	SRD_CNTR_TYPES
};

#define SRD_MAX_WAITS (2 + SRD_CNTR_TYPES)

struct srd_ep_options {
	size_t max_size[SRD_KIND_COUNT], inject_size[SRD_KIND_COUNT];
	size_t min_multi_recv, rnr_retries;
	int p2p;
	bool uses_rdma, homogeneous_peers, unsolicited_write_recv, shm_permitted, cuda_permitted;
	bool messages_in_order, writes_in_order; /* within each aligned 128 bytes */
	bool holds_cuda_permit;			 /* in the domain's MR table */
};

struct srd_stats {
	struct fi_srd_stat *entries;
	size_t count, capacity;
};

struct srd_ep {
	struct fid_ep fid;
	struct srd_domain *domain;
	const struct srd_path_ops *path;
	struct srd_qp *qp;
	struct srd_av *av;
	struct list in_av;
	struct srd_eq *eq;
	struct srd_ep_side {
		struct srd_cq *cq;
		uint64_t default_flags;
		uint64_t forced_flags; /* FI_COMPLETION, unless the CQ is bound selectively */
		size_t size;
	} tx, rx;
	struct srd_cntr *cntrs[SRD_CNTR_TYPES];
	struct srd_timer_queue timers;
	struct srd_timer poll_timer; /* wakes a sleeper to poll what raises no event */
	uint64_t poll_interval_ns;   /* grows while nothing happens; 0 after any activity */
	struct srd_watchdog watchdog;
	unsigned int quiet_polls; /* in a row, by the wait objects that have many endpoints */
	bool is_idle;		  /* see wait.h */
	uint64_t caps;
	struct srd_address address;
	struct srd_ep_options options;
	bool enabled, has_cntrs, manages_resources, low_latency, keeps_order, has_mr_local;
	struct srd_closing *closing; /* NULL until fi_close() */
	bool outlives_close;	     /* fi_close() has returned, and a thread sends its injects */
	bool has_foreign_descs;	     /* an owner provider may pass us the descriptors of its other peers */
};

static inline struct srd_ep *srd_to_ep(struct fid *fid)
{
	return container_of(fid, struct srd_ep, fid.fid);
}

int srd_ep_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **fid, void *context);
/*
 * For a path's enable(). Completes attr from the endpoint's options. The QP in ep->qp gives the endpoint its address.
 */
int srd_ep_create_qp(struct srd_ep *ep, struct srd_qp_init_attr attr, struct srd_qp **qp);
/* The wait objects of the endpoint's CQs and counters. One that is bound twice is listed twice. */
size_t srd_ep_waits(const struct srd_ep *ep, struct srd_wait *waits[SRD_MAX_WAITS]);
bool srd_ep_may_have_sleepers(const struct srd_ep *ep);
/* Makes the endpoint's sleepers wake when fd is readable. */
void srd_ep_add_to_waits(const struct srd_ep *ep, int fd);
/* Makes all who sleep on the endpoint's wait objects make progress, and arm its QPs again. */
void srd_ep_wake_sleepers(const struct srd_ep *ep);
/* Counts a completion, and writes it to the CQ if it is wanted or is an error. peer may be NULL. */
void srd_ep_complete(struct srd_ep *ep, struct srd_completion *completion, bool wanted,
		     const struct srd_av_entry *peer);
/* The same during fi_cq_read(). reader, unless it is NULL, must have room for an entry, and its CQ must be empty. */
void srd_ep_complete_for(struct srd_cq_reader *reader, struct srd_ep *ep, struct srd_completion *completion,
			 bool wanted, const struct srd_av_entry *peer);
/* Logs an error that ends no operation of the application's, and writes it to the EQ. */
void srd_ep_report_error(struct srd_ep *ep, int prov_errno);
/* The counter that counts an operation with these flags. */
enum srd_cntr_type srd_cntr_type_of(uint64_t flags);
/* Reports a peer's RDMA write with immediate data, also one that has failed here. reader may be NULL. */
void srd_ep_complete_remote_write(struct srd_ep *ep, const struct srd_wc *wc, struct srd_cq_reader *reader);

static inline bool srd_ep_has_lost_card(const struct srd_ep *ep)
{
	return unlikely(ep->watchdog.state == SRD_CARD_LOST);
}

/* The prov_errno of a work request that could not be posted. */
static inline int srd_ep_post_errno(const struct srd_ep *ep)
{
	return srd_ep_has_lost_card(ep) ? FI_SRD_ERR_CARD_LOST : FI_SRD_ERR_POST;
}

/* The source for a completion. Only endpoints with FI_SOURCE pay for the lookup. */
static inline fi_addr_t srd_ep_source(const struct srd_ep *ep, const struct srd_wc *wc)
{
	return ep->caps & FI_SOURCE ? srd_av_source(ep->av, wc) : FI_ADDR_NOTAVAIL;
}

static inline void srd_stats_add(struct srd_stats *stats, const char *name, uint64_t value)
{
	if (stats->count < stats->capacity)
		stats->entries[stats->count] = (struct fi_srd_stat){ name, value };
	stats->count++;
}

static inline struct srd_mr *srd_iov_list_mr(const struct srd_iov_list *iovs, size_t index)
{
	return iovs->descs ? iovs->descs[index] : NULL;
}

static inline void srd_buffer_from_iovs(struct srd_buffer *buffer, const struct srd_iov_list *iovs)
{
	srd_buffer_init(buffer);
	for (size_t i = 0; i < iovs->count; i++)
		srd_buffer_add(buffer, iovs->iov[i].iov_base, iovs->iov[i].iov_len, srd_iov_list_mr(iovs, i));
}

/* options.c */

void srd_ep_options_init(struct srd_ep *ep, const struct fi_info *info);
int srd_ep_getopt(struct fid *fid, int level, int name, void *value, size_t *size);
/* An endpoint holds a permit while it is enabled and FI_OPT_CUDA_API_PERMITTED is on. */
int srd_ep_hold_cuda_permit(struct srd_ep *ep, bool holds);
int srd_ep_setopt(struct fid *fid, int level, int name, const void *value, size_t size);

/* rma_calls.c and atomic_calls.c */

extern struct fi_ops_rma srd_rma_calls;
extern struct fi_ops_atomic srd_atomic_calls;

int srd_atomic_query(struct fid_domain *domain, enum fi_datatype datatype, enum fi_op op, struct fi_atomic_attr *attr,
		     uint64_t flags);

#endif
