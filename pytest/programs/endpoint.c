#include "endpoint.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct {
	__typeof__(&fi_version) fi_version;
	__typeof__(&fi_dupinfo) fi_dupinfo;
	__typeof__(&fi_getinfo) fi_getinfo;
	__typeof__(&fi_fabric) fi_fabric;
	__typeof__(&fi_strerror) fi_strerror;
} library;

void fail(const char *what, const char *why)
{
	fprintf(stderr, "%s: %s: %s\n", program_invocation_short_name, what, why);
	exit(1);
}

void check(const char *what, ssize_t result)
{
	if (result < 0)
		fail(what, library.fi_strerror((int)-result));
}

uint32_t load_libfabric(void)
{
	if (!dlopen("libfabric.so.1", RTLD_NOW | RTLD_GLOBAL))
		fail("cannot load libfabric", dlerror());
/* With RTLD_DEFAULT a preloaded library's definition wins, as it would in a linked program. */
#define LOAD(name) (library.name = dlsym(RTLD_DEFAULT, #name))
	if (!LOAD(fi_version) || !LOAD(fi_dupinfo) || !LOAD(fi_getinfo) || !LOAD(fi_fabric) || !LOAD(fi_strerror))
		fail("cannot load libfabric", dlerror());
	return library.fi_version();
}

struct fi_info *endpoint_getinfo(const struct endpoint_options *options)
{
	const uint32_t version =
		library.fi_version() < options->newest_api ? library.fi_version() : options->newest_api;
	struct fi_info *hints = library.fi_dupinfo(NULL), *info;

	hints->caps = (options->direct ? FI_MSG : FI_TAGGED) | (options->rma ? FI_RMA : 0);
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup(options->provider);
	if (options->tuned) {
		hints->mode = FI_CONTEXT | FI_CONTEXT2;
		hints->domain_attr->mr_mode |= FI_MR_LOCAL;
		hints->domain_attr->threading = FI_THREAD_DOMAIN;
	}
	check("fi_getinfo", library.fi_getinfo(version, NULL, NULL, 0, hints, &info));
	while (info && options->direct != (strstr(info->fabric_attr->name, "-direct") != NULL))
		info = info->next;
	if (!info)
		fail(options->provider, options->direct ? "it has no direct path" : "it has only a direct path");
	return info;
}

struct endpoint endpoint_open_sharing_cq(const struct endpoint *first)
{
	struct endpoint endpoint = *first;

	check("fi_av_open",
	      fi_av_open(endpoint.domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &endpoint.av, NULL));
	check("fi_endpoint", fi_endpoint(endpoint.domain, endpoint.info, &endpoint.ep, NULL));
	check("fi_ep_bind", fi_ep_bind(endpoint.ep, &endpoint.av->fid, 0));
	check("fi_ep_bind", fi_ep_bind(endpoint.ep, &endpoint.cq->fid, FI_SEND | FI_RECV));
	if (endpoint.eq)
		check("fi_ep_bind", fi_ep_bind(endpoint.ep, &endpoint.eq->fid, 0));
	check("fi_enable", fi_enable(endpoint.ep));
	/* The efa provider posts its receives at first progress; until then the peer would meet RNR. */
	endpoint_progress(&endpoint);
	return endpoint;
}

static struct endpoint open_all(struct fi_info *info, bool has_eq)
{
	struct endpoint endpoint = { .info = info };

	check("fi_fabric", library.fi_fabric(info->fabric_attr, &endpoint.fabric, NULL));
	if (has_eq)
		check("fi_eq_open", fi_eq_open(endpoint.fabric, &(struct fi_eq_attr){ 0 }, &endpoint.eq, NULL));
	check("fi_domain", fi_domain(endpoint.fabric, info, &endpoint.domain, NULL));
	/* libfabric 2.1 reports success here when it cannot register memory for the domain. */
	if (!endpoint.domain)
		fail("fi_domain", "it returned no domain");
	check("fi_cq_open",
	      fi_cq_open(endpoint.domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_MSG }, &endpoint.cq, NULL));
	return endpoint_open_sharing_cq(&endpoint);
}

struct endpoint endpoint_open(struct fi_info *info)
{
	return open_all(info, false);
}

struct endpoint endpoint_open_with_eq(struct fi_info *info)
{
	return open_all(info, true);
}

void endpoint_close(const struct endpoint *endpoint)
{
	struct fid *const fids[] = { &endpoint->ep->fid,
				     &endpoint->cq->fid,
				     &endpoint->av->fid,
				     &endpoint->domain->fid,
				     endpoint->eq ? &endpoint->eq->fid : NULL,
				     &endpoint->fabric->fid };

	for (size_t i = 0; i < sizeof(fids) / sizeof(fids[0]); i++)
		if (fids[i])
			check("fi_close", fi_close(fids[i]));
}

struct endpoint_name endpoint_getname(const struct endpoint *endpoint)
{
	struct endpoint_name name = { 0 };
	size_t size = sizeof(name.bytes);

	check("fi_getname", fi_getname(&endpoint->ep->fid, name.bytes, &size));
	return name;
}

fi_addr_t endpoint_av_insert(const struct endpoint *endpoint, const struct endpoint_name *name)
{
	fi_addr_t address;

	if (fi_av_insert(endpoint->av, name->bytes, 1, &address, 0, NULL) != 1)
		fail("fi_av_insert", "the peer's address was refused");
	return address;
}

bool endpoint_poll_cq(const struct endpoint *endpoint, const char *what)
{
	struct fi_cq_msg_entry completion;
	ssize_t result = fi_cq_read(endpoint->cq, &completion, 1);

	if (result == -FI_EAGAIN)
		return false;
	if (result == -FI_EAVAIL) {
		struct fi_cq_err_entry error = { 0 };

		if (fi_cq_readerr(endpoint->cq, &error, 0) == 1)
			result = -error.err;
	}
	check(what, result);
	return result > 0;
}

void endpoint_progress(const struct endpoint *endpoint)
{
	fi_cq_read(endpoint->cq, NULL, 0);
}
