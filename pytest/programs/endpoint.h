/*
 * An endpoint, for the programs of this folder. libfabric is loaded at run time, so that one binary serves 1.x releases
 * as well as 2.x. Any failure ends the program with a message.
 */
#ifndef PYTEST_PROGRAMS_ENDPOINT_H
#define PYTEST_PROGRAMS_ENDPOINT_H

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>

struct endpoint_options {
	const char *provider;
	uint32_t newest_api;
	bool rma;
	bool direct; /* the provider's headerless fabric, which has no tags */
	bool tuned;  /* FI_MR_LOCAL, FI_CONTEXT2 and FI_THREAD_DOMAIN, as a program tuned for speed would ask */
};

struct endpoint {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_eq *eq; /* or NULL */
	struct fid_cq *cq;
	struct fid_av *av;
	struct fid_ep *ep;
};

struct endpoint_name {
	char bytes[FI_NAME_MAX];
};

__attribute__((noreturn)) void fail(const char *what, const char *why);
/* Fails if a libfabric call's result is negative. */
void check(const char *what, ssize_t result);

/* Returns the library's version. */
uint32_t load_libfabric(void);
struct fi_info *endpoint_getinfo(const struct endpoint_options *options);
struct endpoint endpoint_open(struct fi_info *info);
/* Without an EQ, the efa provider aborts if a packet of its own fails, such as one to a peer that has closed. */
struct endpoint endpoint_open_with_eq(struct fi_info *info);
/* Another endpoint on the same domain and CQ. It lasts as long as the process. */
struct endpoint endpoint_open_sharing_cq(const struct endpoint *first);
void endpoint_close(const struct endpoint *endpoint);

struct endpoint_name endpoint_getname(const struct endpoint *endpoint);
fi_addr_t endpoint_av_insert(const struct endpoint *endpoint, const struct endpoint_name *name);
/* Reads the CQ once. Returns whether there was a completion. */
bool endpoint_poll_cq(const struct endpoint *endpoint, const char *what);
/* Drives the provider's progress without reading a completion. */
void endpoint_progress(const struct endpoint *endpoint);

#endif
