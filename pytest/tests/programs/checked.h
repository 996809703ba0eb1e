/* For programs that use srd through libfabric, and stop at the first call that fails. */
#ifndef CHECKED_H
#define CHECKED_H

#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call) check(call, #call)

struct fixture {
	struct fi_info *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *endpoint;
	char name[FI_NAME_MAX];
};

static inline void check(ssize_t result, const char *call)
{
	if (result < 0) {
		fprintf(stderr, "%s: %s\n", call, fi_strerror((int)-result));
		exit(1);
	}
}

static inline struct fi_info *hints_for(uint64_t caps)
{
	struct fi_info *hints = fi_allocinfo();

	hints->caps = caps;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup("srd");
	return hints;
}

static inline struct fixture fixture_open_on(const char *provider, uint64_t caps, struct fi_av_attr av,
					     struct fi_cq_attr cq)
{
	struct fi_info *hints = hints_for(caps);
	struct fixture fixture;

	free(hints->fabric_attr->prov_name);
	hints->fabric_attr->prov_name = strdup(provider);
	CHECK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &fixture.info));
	CHECK(fi_fabric(fixture.info->fabric_attr, &fixture.fabric, NULL));
	CHECK(fi_domain(fixture.fabric, fixture.info, &fixture.domain, NULL));
	CHECK(fi_av_open(fixture.domain, &av, &fixture.av, NULL));
	CHECK(fi_cq_open(fixture.domain, &cq, &fixture.cq, NULL));
	CHECK(fi_endpoint(fixture.domain, fixture.info, &fixture.endpoint, NULL));
	CHECK(fi_ep_bind(fixture.endpoint, &fixture.av->fid, 0));
	CHECK(fi_ep_bind(fixture.endpoint, &fixture.cq->fid, FI_SEND | FI_RECV));
	CHECK(fi_enable(fixture.endpoint));
	CHECK(fi_getname(&fixture.endpoint->fid, fixture.name, &(size_t){ sizeof(fixture.name) }));
	fi_freeinfo(hints);
	return fixture;
}

static inline struct fixture fixture_open(uint64_t caps, struct fi_av_attr av, struct fi_cq_attr cq)
{
	return fixture_open_on("srd", caps, av, cq);
}

#endif
