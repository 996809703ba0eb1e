/*
 * An endpoint, for the programs of this folder. libfabric is loaded at run time, so that one binary serves 1.x releases
 * as well as 2.x. Whatever goes wrong ends the program with a message.
 */
#ifndef PYTEST_PROGRAMS_LINK_H
#define PYTEST_PROGRAMS_LINK_H

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>

struct link_wishes {
	const char *provider;
	uint32_t newest_api;
	bool direct; /* the provider's path with no header, and so no tags */
	bool tuned;  /* as a program that is after speed: it registers its buffers, gives contexts and has one thread */
};

struct link {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_cq *cq;
	struct fid_av *av;
	struct fid_ep *ep;
};

struct link_name {
	char bytes[FI_NAME_MAX];
};

__attribute__((noreturn)) void fail(const char *what, const char *why);
/* Fails on a negative result of libfabric's. */
void check(const char *what, ssize_t result);

/* Returns the library's version. */
uint32_t link_load_libfabric(void);
struct fi_info *link_find(const struct link_wishes *wishes);
struct link link_open(struct fi_info *info);
/* Another endpoint on the same domain and CQ. It lasts as long as the process. */
struct link link_open_beside(const struct link *first);
void link_close(const struct link *link);

struct link_name link_name(const struct link *link);
fi_addr_t link_insert(const struct link *link, const struct link_name *name);
/* Reads the CQ once. True if that gave a completion. */
bool link_poll(const struct link *link, const char *what);
/* Lets the provider work, and takes no completion. */
void link_progress(const struct link *link);

#endif
