/*
 * A path is one way to use a card: direct, dgram or rdm. This table is all that core/ knows of it. The path embeds
 * struct srd_domain and struct srd_ep at the start of its own, which core/ and entry/ allocate zeroed.
 */
#ifndef PROV_CORE_PATH_H
#define PROV_CORE_PATH_H

#include "core/closing.h"

/* For a callee that is not inlined, so that the compiler can keep the original request in registers. */
#define SRD_COPY_OF(request) ((struct srd_request[]){ *(request) })

/* Functions that take an MR or an endpoint are called with the domain's lock. */
struct srd_path_ops {
	/* Completes a provider info that has its card and what all paths share. */
	void (*describe)(struct srd_prov_info *prov_info);

	/* The domain. These functions may be NULL. */
	size_t domain_size;
	void (*domain_init)(struct srd_domain *domain, const struct fi_info *info);
	void (*domain_destroy)(struct srd_domain *domain);
	void (*mr_registered)(struct srd_domain *domain, struct srd_mr *mr, const struct fi_mr_attr *attr,
			      uint64_t flags);
	/* The application has closed an MR that operations still hold. */
	void (*mr_closed)(struct srd_domain *domain);
	int (*srx_open)(struct fid_domain *domain, struct fi_rx_attr *attr, struct fid_ep **fid, void *context);
	/* A faster fi_cq_read(), for a CQ of an EFA card that has no owner. */
	ssize_t (*efa_cq_read)(struct fid_cq *fid, void *buffer, size_t count);

	/* The endpoint */
	size_t ep_size;
	struct fi_ops_msg *msg_calls;
	struct fi_ops_tagged *tagged_calls; /* NULL for a path without tags */
	int (*enable)(struct srd_ep *ep);
	/* These two are NULL if srx_open is. unbind_srx() is called on closing, even if no SRX was bound. */
	int (*bind_srx)(struct srd_ep *ep, struct fid *srx);
	void (*unbind_srx)(struct srd_ep *ep);

	/* An endpoint that is enabled */
	/* Closing calls these four in turn. shut_down() may be NULL. It cancels all but what the peers are owed. */
	void (*shut_down)(struct srd_ep *ep);
	struct srd_debt (*review_debt)(struct srd_ep *ep);
	/*
	 * Only if injects are to outlive fi_close(). NULL if the card has no buffer of the application's by then, and
	 * false if it will not give them up.
	 */
	bool (*take_buffers_back)(struct srd_ep *ep);
	void (*disable)(struct srd_ep *ep);
	/* Lists its QPs, whose completion events a sleeper needs. NULL after the last. */
	struct srd_qp *(*qp_at)(const struct srd_ep *ep, size_t index);
	/* Also lets the endpoint's timers expire. Returns whether the card had any completion. */
	bool (*progress)(struct srd_ep *ep);
	/* Requests have been checked against the endpoint's limits. */
	int (*transmit)(struct srd_ep *ep, const struct srd_request *request, const struct srd_av_entry *to);
	int (*receive)(struct srd_ep *ep, const struct srd_request *request);
	/* Posts the work requests that are staged, as FI_MORE leaves them. */
	void (*flush)(struct srd_ep *ep);
	/* Its QPs on the card have been stopped (watchdog.h). Fails all that would wait for them. */
	void (*card_lost)(struct srd_ep *ep);
	void (*add_stats)(const struct srd_ep *ep, struct srd_stats *stats);
	/* The rest may be NULL. */
	/* How long a sleeper may leave a transport unpolled that has no descriptor and is not a QP; or NEVER. */
	uint64_t (*longest_sleep_ns)(const struct srd_ep *ep);
	int (*cancel)(struct srd_ep *ep, void *context);
	void (*address_inserted)(struct srd_ep *ep, const struct srd_av_entry *av_entry, fi_addr_t index);
	void (*address_removed)(struct srd_ep *ep, const struct srd_av_entry *av_entry, fi_addr_t index);
};

/* tagged_calls.c */
struct fi_ops_tagged *srd_tagged_calls_of(const struct srd_path_ops *path);

#endif
