/* libfabric's objects. The library is loaded at run time, so that one binary serves 1.x releases as well as 2.x. */
#include <dlfcn.h>
#include <rdma/fi_cm.h>
#include <stdlib.h>
#include <string.h>

#include "driver.h"

static const uint64_t COUNTED[ARRAY_SIZE(own.counters)] = { FI_SEND, FI_RECV, FI_READ, FI_WRITE };

struct link own;

static struct {
	__typeof__(&fi_version) fi_version;
	__typeof__(&fi_dupinfo) fi_dupinfo;
	__typeof__(&fi_getinfo) fi_getinfo;
	__typeof__(&fi_fabric) fi_fabric;
} library;

void libfabric_load(void)
{
	void *handle = dlopen("libfabric.so.1", RTLD_LAZY);

#define LOAD(name) (library.name = dlsym(handle, #name))
	if (!handle || !LOAD(fi_version) || !LOAD(fi_dupinfo) || !LOAD(fi_getinfo) || !LOAD(fi_fabric)) {
		fprintf(stderr, "cannot load libfabric: %s\n", dlerror());
		exit(1);
	}
	board->nodes[self].version = library.fi_version();
}

static struct fi_info *hints(void)
{
	struct fi_info *wanted = library.fi_dupinfo(NULL);

	wanted->caps = FI_MSG | FI_SOURCE;
	wanted->mode = FI_CONTEXT | FI_CONTEXT2;
	wanted->ep_attr->type = FI_EP_RDM;
	wanted->domain_attr->threading = FI_THREAD_DOMAIN;
	wanted->domain_attr->resource_mgmt = FI_RM_ENABLED;
	wanted->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	wanted->fabric_attr->prov_name = strdup(board->nodes[self].provider);
	if (board->direct) {
		wanted->domain_attr->mr_mode |= FI_MR_LOCAL;
	} else {
		wanted->caps |= FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV;
		wanted->tx_attr->msg_order = wanted->rx_attr->msg_order = FI_ORDER_SAS;
	}
	return wanted;
}

void domain_open(void)
{
	const uint32_t newest = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), loaded = library.fi_version();

	call_begin("fi_getinfo");
	call_must_succeed(library.fi_getinfo(MIN(loaded, newest), NULL, NULL, 0, hints(), &own.info));
	while (own.info && !strstr(own.info->fabric_attr->name, "-direct") == board->direct)
		own.info = own.info->next;
	if (!own.info)
		give_up(HUNT_FAILED, FI_ENODATA);
	call_begin("fi_fabric");
	call_must_succeed(library.fi_fabric(own.info->fabric_attr, &own.fabric, NULL));
	MUST(fi_domain, own.fabric, own.info, &own.domain, NULL);
	if (board->event_queue)
		MUST(fi_eq_open, own.fabric, &(struct fi_eq_attr){ 0 }, &own.eq, NULL);
}

void domain_close(void)
{
	if (own.eq)
		MUST(fi_close, &own.eq->fid);
	MUST(fi_close, &own.domain->fid);
	MUST(fi_close, &own.fabric->fid);
}

void endpoint_open(void)
{
	struct fi_cq_attr cq = { .format = board->direct ? FI_CQ_FORMAT_DATA : FI_CQ_FORMAT_TAGGED, .size = 1024 };
	struct hunt_node *node = &board->nodes[self];

	MUST(fi_av_open, own.domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &own.av, NULL);
	MUST(fi_cq_open, own.domain, &cq, &own.cq, NULL);
	MUST(fi_endpoint, own.domain, own.info, &own.ep, NULL);
	MUST(fi_ep_bind, own.ep, &own.av->fid, 0);
	MUST(fi_ep_bind, own.ep, &own.cq->fid, FI_SEND | FI_RECV);
	if (own.eq)
		MUST(fi_ep_bind, own.ep, &own.eq->fid, 0);
	for (size_t i = 0; i < ARRAY_SIZE(COUNTED) && !board->direct; i++) {
		MUST(fi_cntr_open, own.domain, &(struct fi_cntr_attr){ 0 }, &own.counters[i], NULL);
		MUST(fi_ep_bind, own.ep, &own.counters[i]->fid, COUNTED[i]);
	}
	MUST(fi_enable, own.ep);
	/* The efa provider registers its pools at first progress, and a fault must not get there first. */
	completions_read();
	MUST(fi_getname, &own.ep->fid, node->name, &(size_t){ sizeof(node->name) });
	node->life++;
}

void endpoint_close(void)
{
	MUST(fi_close, &own.ep->fid);
	for (size_t i = 0; i < ARRAY_SIZE(COUNTED) && own.counters[i]; i++)
		MUST(fi_close, &own.counters[i]->fid);
	MUST(fi_close, &own.cq->fid);
	MUST(fi_close, &own.av->fid);
	memset(own.contacts, 0, sizeof(own.contacts));
}

void counters_record(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(COUNTED) && own.counters[i]; i++)
		record((struct hunt_event){ .kind = HUNT_COUNTED,
					    .step = HUNT_NONE,
					    .flags = COUNTED[i],
					    .length = CALL(fi_cntr_read, own.counters[i]) });
}

void contact_meet(uint16_t node)
{
	const struct hunt_node there = board->nodes[node];

	if (CALL(fi_av_insert, own.av, there.name, 1, &own.contacts[node].address, 0, NULL) != 1)
		give_up(HUNT_FAILED, FI_EADDRNOTAVAIL);
	own.contacts[node].life = there.life;
}

void contact_forget(uint16_t node)
{
	MUST(fi_av_remove, own.av, &own.contacts[node].address, 1, 0);
	own.contacts[node].life = 0;
}

uint16_t contact_at(fi_addr_t address)
{
	for (uint32_t node = 0; node < board->node_count; node++)
		if (own.contacts[node].life && own.contacts[node].address == address)
			return node;
	return HUNT_NONE;
}
