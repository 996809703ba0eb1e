/* libfabric's objects. The library is loaded at run time, so that one binary serves 1.x releases as well as 2.x. */
#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "driver.h"

struct hunt_resources hunt_res;

/* The AV's entries for endpoints that their nodes have since replaced. Each took a step to replace. */
static struct {
	fi_addr_t addresses[HUNT_MAX_PLANNED];
	size_t count;
} stale;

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

static bool has_multi_recv(void)
{
	for (uint32_t index = 0; index < hunt_shared->step_count; index++)
		if (hunt_shared->steps[index].multi && hunt_shared->steps[index].node == hunt_self)
			return true;
	return false;
}

static struct fi_info *alloc_hints(bool hmem)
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
		hints->caps |=
			FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | (has_multi_recv() ? FI_MULTI_RECV : 0);
		hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	}
	if (hmem) {
		hints->caps |= FI_HMEM;
		hints->domain_attr->mr_mode |= FI_MR_HMEM;
	}
	return hints;
}

void hunt_domain_open(void)
{
	const uint32_t newest = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION),
		       version = MIN(library.fi_version(), newest);
	int result;

	hunt_call_begin("fi_getinfo");
	result = library.fi_getinfo(version, NULL, NULL, 0, alloc_hints(hunt_shared->accel), &hunt_res.info);
	/* A build without CUDA runs the same steps in host memory. */
	if (result == -FI_ENODATA && hunt_shared->accel)
		result = library.fi_getinfo(version, NULL, NULL, 0, alloc_hints(false), &hunt_res.info);
	hunt_call_end_or_fail(result);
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
	if (!hunt_shared->direct)
		hunt_counters_open();
	if (has_multi_recv())
		MUST(fi_setopt, &hunt_res.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV,
		     &(size_t){ hunt_min_multi_recv() }, sizeof(size_t));
	MUST(fi_enable, hunt_res.ep);
	hunt_stats_begin();
	/* The efa provider registers its pools at first progress, which must come before any mr-exhausted fault. */
	hunt_cq_drain();
	MUST(fi_getname, &hunt_res.ep->fid, node->name, &(size_t){ sizeof(node->name) });
	node->ep_generation++;
}

static bool is_on_own_rings(void)
{
	struct srdlab_qp_state qps[4 * HUNT_MAX_NODES];
	const size_t count = srdlab_list_qps(hunt_fabric, qps, ARRAY_SIZE(qps));

	for (size_t i = 0; i < MIN(count, ARRAY_SIZE(qps)); i++)
		if (qps[i].pid == (uint32_t)getpid() && qps[i].unread_unknown)
			return true;
	return false;
}

/* An application may remove the addresses of endpoints that are gone, or leave them to fi_close(). Nodes differ. */
static void remove_stale_addresses(void)
{
	for (size_t i = 0; i < stale.count && hunt_self % 2 == 0; i++)
		MUST(fi_av_remove, hunt_res.av, &stale.addresses[i], 1, 0);
	stale.count = 0;
}

void hunt_ep_close(void)
{
	hunt_shared->nodes[hunt_self].own_rings |= is_on_own_rings();
	hunt_stats_update();
	/* Closing may wait for the card, in a loop that no hook sees if the provider reads the ring itself. */
	srdlab_sched_preempt_spins(true);
	MUST(fi_close, &hunt_res.ep->fid);
	srdlab_sched_preempt_spins(false);
	hunt_counters_close();
	MUST(fi_close, &hunt_res.cq->fid);
	remove_stale_addresses();
	MUST(fi_close, &hunt_res.av->fid);
	memset(hunt_res.av_entries, 0, sizeof(hunt_res.av_entries));
}

void hunt_av_insert(uint16_t node)
{
	const struct hunt_node peer = hunt_shared->nodes[node];

	if (hunt_res.av_entries[node].ep_generation)
		stale.addresses[stale.count++] = hunt_res.av_entries[node].address;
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
