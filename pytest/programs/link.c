#include "link.h"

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

uint32_t link_load_libfabric(void)
{
	if (!dlopen("libfabric.so.1", RTLD_NOW | RTLD_GLOBAL))
		fail("cannot load libfabric", dlerror());
/* As for a linked program, a preloaded library's definition comes first. */
#define LOAD(name) (library.name = dlsym(RTLD_DEFAULT, #name))
	if (!LOAD(fi_version) || !LOAD(fi_dupinfo) || !LOAD(fi_getinfo) || !LOAD(fi_fabric) || !LOAD(fi_strerror))
		fail("cannot load libfabric", dlerror());
	return library.fi_version();
}

struct fi_info *link_find(const struct link_wishes *wishes)
{
	const uint32_t version = library.fi_version() < wishes->newest_api ? library.fi_version() : wishes->newest_api;
	struct fi_info *hints = library.fi_dupinfo(NULL), *info;

	hints->caps = wishes->direct ? FI_MSG : FI_TAGGED;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup(wishes->provider);
	if (wishes->tuned) {
		hints->mode = FI_CONTEXT | FI_CONTEXT2;
		hints->domain_attr->mr_mode |= FI_MR_LOCAL;
		hints->domain_attr->threading = FI_THREAD_DOMAIN;
	}
	check("fi_getinfo", library.fi_getinfo(version, NULL, NULL, 0, hints, &info));
	while (info && wishes->direct != (strstr(info->fabric_attr->name, "-direct") != NULL))
		info = info->next;
	if (!info)
		fail(wishes->provider, wishes->direct ? "it has no direct path" : "it has only a direct path");
	return info;
}

struct link link_open_beside(const struct link *first)
{
	struct link link = *first;

	check("fi_av_open", fi_av_open(link.domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &link.av, NULL));
	check("fi_endpoint", fi_endpoint(link.domain, link.info, &link.ep, NULL));
	check("fi_ep_bind", fi_ep_bind(link.ep, &link.av->fid, 0));
	check("fi_ep_bind", fi_ep_bind(link.ep, &link.cq->fid, FI_SEND | FI_RECV));
	check("fi_enable", fi_enable(link.ep));
	/* The efa provider posts its receives at first progress; until then the peer would meet RNR. */
	link_progress(&link);
	return link;
}

struct link link_open(struct fi_info *info)
{
	struct link link = { .info = info };

	check("fi_fabric", library.fi_fabric(info->fabric_attr, &link.fabric, NULL));
	check("fi_domain", fi_domain(link.fabric, info, &link.domain, NULL));
	/* libfabric 2.1 reports success here when it cannot register memory for the domain. */
	if (!link.domain)
		fail("fi_domain", "it returned no domain");
	check("fi_cq_open",
	      fi_cq_open(link.domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_MSG }, &link.cq, NULL));
	return link_open_beside(&link);
}

void link_close(const struct link *link)
{
	struct fid *const fids[] = { &link->ep->fid, &link->cq->fid, &link->av->fid, &link->domain->fid,
				     &link->fabric->fid };

	for (size_t i = 0; i < sizeof(fids) / sizeof(fids[0]); i++)
		check("fi_close", fi_close(fids[i]));
}

struct link_name link_name(const struct link *link)
{
	struct link_name name = { 0 };
	size_t size = sizeof(name.bytes);

	check("fi_getname", fi_getname(&link->ep->fid, name.bytes, &size));
	return name;
}

fi_addr_t link_insert(const struct link *link, const struct link_name *name)
{
	fi_addr_t address;

	if (fi_av_insert(link->av, name->bytes, 1, &address, 0, NULL) != 1)
		fail("fi_av_insert", "the peer's address was refused");
	return address;
}

bool link_poll(const struct link *link, const char *what)
{
	struct fi_cq_msg_entry completion;
	ssize_t result = fi_cq_read(link->cq, &completion, 1);

	if (result == -FI_EAGAIN)
		return false;
	if (result == -FI_EAVAIL) {
		struct fi_cq_err_entry error = { 0 };

		if (fi_cq_readerr(link->cq, &error, 0) == 1)
			result = -error.err;
	}
	check(what, result);
	return result > 0;
}

void link_progress(const struct link *link)
{
	fi_cq_read(link->cq, NULL, 0);
}
