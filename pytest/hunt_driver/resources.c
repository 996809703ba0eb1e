/* libfabric's objects. The library is loaded at run time, so that one binary serves 1.x releases as well as 2.x. */
#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

static const uint64_t COUNTER_FLAGS[ARRAY_SIZE(hunt_res.counters)] = { FI_SEND, FI_RECV, FI_READ, FI_WRITE };

struct hunt_resources hunt_res;

static struct {
	__typeof__(&fi_version) fi_version;
	__typeof__(&fi_dupinfo) fi_dupinfo;
	__typeof__(&fi_getinfo) fi_getinfo;
	__typeof__(&fi_fabric) fi_fabric;
} library;

void hunt_libfabric_load(void)
{
	void *handle = dlopen("libfabric.so.1", RTLD_LAZY);

#define LOAD(name) (library.name = dlsym(handle, #name))
	if (!handle || !LOAD(fi_version) || !LOAD(fi_dupinfo) || !LOAD(fi_getinfo) || !LOAD(fi_fabric)) {
		fprintf(stderr, "cannot load libfabric: %s\n", dlerror());
		exit(1);
	}
	hunt_shared->nodes[hunt_self].version = library.fi_version();
}

static struct fi_info *alloc_hints(void)
{
	struct fi_info *hints = library.fi_dupinfo(NULL);

	hints->caps = FI_MSG | FI_SOURCE;
	hints->mode = FI_CONTEXT | FI_CONTEXT2;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->domain_attr->resource_mgmt = FI_RM_ENABLED;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup(hunt_shared->nodes[hunt_self].provider);
	if (hunt_shared->direct) {
		hints->domain_attr->mr_mode |= FI_MR_LOCAL;
	} else {
		hints->caps |= FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV;
		hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	}
	return hints;
}

void hunt_domain_open(void)
{
	const uint32_t newest = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), loaded = library.fi_version();

	hunt_call_begin("fi_getinfo");
	hunt_call_end_or_fail(library.fi_getinfo(MIN(loaded, newest), NULL, NULL, 0, alloc_hints(), &hunt_res.info));
	while (hunt_res.info && !strstr(hunt_res.info->fabric_attr->name, "-direct") == hunt_shared->direct)
		hunt_res.info = hunt_res.info->next;
	if (!hunt_res.info)
		hunt_fail(HUNT_EVENT_CALL_FAILED, FI_ENODATA);
	hunt_call_begin("fi_fabric");
	hunt_call_end_or_fail(library.fi_fabric(hunt_res.info->fabric_attr, &hunt_res.fabric, NULL));
	MUST(fi_domain, hunt_res.fabric, hunt_res.info, &hunt_res.domain, NULL);
	if (hunt_shared->event_queue)
		MUST(fi_eq_open, hunt_res.fabric, &(struct fi_eq_attr){ 0 }, &hunt_res.eq, NULL);
}

void hunt_domain_close(void)
{
	if (hunt_res.eq)
		MUST(fi_close, &hunt_res.eq->fid);
	MUST(fi_close, &hunt_res.domain->fid);
	MUST(fi_close, &hunt_res.fabric->fid);
}

void hunt_ep_open(void)
{
	struct fi_cq_attr cq = { .format = hunt_shared->direct ? FI_CQ_FORMAT_DATA : FI_CQ_FORMAT_TAGGED,
				 .size = 1024 };
	struct hunt_node *node = &hunt_shared->nodes[hunt_self];

	MUST(fi_av_open, hunt_res.domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &hunt_res.av, NULL);
	MUST(fi_cq_open, hunt_res.domain, &cq, &hunt_res.cq, NULL);
	MUST(fi_endpoint, hunt_res.domain, hunt_res.info, &hunt_res.ep, NULL);
	MUST(fi_ep_bind, hunt_res.ep, &hunt_res.av->fid, 0);
	MUST(fi_ep_bind, hunt_res.ep, &hunt_res.cq->fid, FI_SEND | FI_RECV);
	if (hunt_res.eq)
		MUST(fi_ep_bind, hunt_res.ep, &hunt_res.eq->fid, 0);
	for (size_t i = 0; i < ARRAY_SIZE(COUNTER_FLAGS) && !hunt_shared->direct; i++) {
		MUST(fi_cntr_open, hunt_res.domain, &(struct fi_cntr_attr){ 0 }, &hunt_res.counters[i], NULL);
		MUST(fi_ep_bind, hunt_res.ep, &hunt_res.counters[i]->fid, COUNTER_FLAGS[i]);
	}
	MUST(fi_enable, hunt_res.ep);
	hunt_stats_begin();
	/* The efa provider registers its pools at first progress, which must come before any mr-exhausted fault. */
	hunt_cq_drain();
	MUST(fi_getname, &hunt_res.ep->fid, node->name, &(size_t){ sizeof(node->name) });
	node->ep_generation++;
}

void hunt_ep_close(void)
{
	hunt_stats_update();
	MUST(fi_close, &hunt_res.ep->fid);
	for (size_t i = 0; i < ARRAY_SIZE(COUNTER_FLAGS) && hunt_res.counters[i]; i++)
		MUST(fi_close, &hunt_res.counters[i]->fid);
	MUST(fi_close, &hunt_res.cq->fid);
	MUST(fi_close, &hunt_res.av->fid);
	memset(hunt_res.av_entries, 0, sizeof(hunt_res.av_entries));
}

void hunt_counters_record(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(COUNTER_FLAGS) && hunt_res.counters[i]; i++)
		hunt_record((struct hunt_event){ .kind = HUNT_EVENT_COUNTER,
						 .step = HUNT_NONE,
						 .flags = COUNTER_FLAGS[i],
						 .length = CALL(fi_cntr_read, hunt_res.counters[i]) });
}

void hunt_av_insert(uint16_t node)
{
	const struct hunt_node peer = hunt_shared->nodes[node];

	if (CALL(fi_av_insert, hunt_res.av, peer.name, 1, &hunt_res.av_entries[node].address, 0, NULL) != 1)
		hunt_fail(HUNT_EVENT_CALL_FAILED, FI_EADDRNOTAVAIL);
	hunt_res.av_entries[node].ep_generation = peer.ep_generation;
}

void hunt_av_remove(uint16_t node)
{
	MUST(fi_av_remove, hunt_res.av, &hunt_res.av_entries[node].address, 1, 0);
	hunt_res.av_entries[node].ep_generation = 0;
}

uint16_t hunt_av_find_node(fi_addr_t address)
{
	for (uint32_t node = 0; node < hunt_shared->node_count; node++)
		if (hunt_res.av_entries[node].ep_generation && hunt_res.av_entries[node].address == address)
			return node;
	return HUNT_NONE;
}
