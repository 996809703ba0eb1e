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

struct station {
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

static inline struct station station_open_on(const char *provider, uint64_t caps, struct fi_av_attr av,
					     struct fi_cq_attr cq)
{
	struct fi_info *hints = hints_for(caps);
	struct station station;

	free(hints->fabric_attr->prov_name);
	hints->fabric_attr->prov_name = strdup(provider);
	CHECK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &station.info));
	CHECK(fi_fabric(station.info->fabric_attr, &station.fabric, NULL));
	CHECK(fi_domain(station.fabric, station.info, &station.domain, NULL));
	CHECK(fi_av_open(station.domain, &av, &station.av, NULL));
	CHECK(fi_cq_open(station.domain, &cq, &station.cq, NULL));
	CHECK(fi_endpoint(station.domain, station.info, &station.endpoint, NULL));
	CHECK(fi_ep_bind(station.endpoint, &station.av->fid, 0));
	CHECK(fi_ep_bind(station.endpoint, &station.cq->fid, FI_SEND | FI_RECV));
	CHECK(fi_enable(station.endpoint));
	CHECK(fi_getname(&station.endpoint->fid, station.name, &(size_t){ sizeof(station.name) }));
	fi_freeinfo(hints);
	return station;
}

static inline struct station station_open(uint64_t caps, struct fi_av_attr av, struct fi_cq_attr cq)
{
	return station_open_on("srd", caps, av, cq);
}

#endif
