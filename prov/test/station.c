#include "test/station.h"

#include <rdma/fi_cm.h>

#define VERSION FI_VERSION(2, 1)
#define MAX_STATS 256

void stations_reset(void)
{
	world_reset();
#define AS_DEFAULT(name, kind, fallback, meaning) tunables.name = fallback;
	TUNABLES(AS_DEFAULT)
	tunables.enable_shm_transfer = tunables.mr_cache_enable = false;
	tunables.inter_max_medium_message_size = MAX_MEDIUM_SIZE;
	tunables.inter_min_read_message_size = tunables.inter_min_read_write_size = MIN_READ_SIZE;
	tunables.tx_min_credits = 2;
	tunables.max_memcpy_size = MEMORY_MTU / 4;
}

void station_open(struct station *station, size_t card)
{
	char name[IBV_SYSFS_NAME_MAX + sizeof("-rdm")];
	struct fi_fabric_attr fabric = { .name = "srd", .api_version = VERSION };
	struct fi_info info = {
		.caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_SOURCE,
		.tx_attr = &(struct fi_tx_attr){ .msg_order = FI_ORDER_SAS },
		.rx_attr = &(struct fi_rx_attr){ .msg_order = FI_ORDER_SAS },
		.ep_attr = &(struct fi_ep_attr){ .type = FI_EP_RDM },
		.domain_attr = &(struct fi_domain_attr){ .name = name, .threading = FI_THREAD_DOMAIN },
		.fabric_attr = &fabric,
	};

	snprintf(name, sizeof(name), "%s-rdm", world.cards[card].device->name);
	REQUIRE(!provider.fabric(&fabric, &station->fabric, NULL));
	REQUIRE(!fi_domain(station->fabric, &info, &station->domain, NULL));
	REQUIRE(!fi_av_open(station->domain, &(struct fi_av_attr){ 0 }, &station->av, NULL));
	REQUIRE(!fi_cq_open(station->domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &station->cq,
			    NULL));
	REQUIRE(!fi_endpoint(station->domain, &info, &station->ep, NULL));
	REQUIRE(!fi_ep_bind(station->ep, &station->av->fid, 0));
	REQUIRE(!fi_ep_bind(station->ep, &station->cq->fid, FI_TRANSMIT | FI_RECV));
	REQUIRE(!fi_enable(station->ep));
}

fi_addr_t station_meet(struct station *station, const struct station *other)
{
	char name[FI_NAME_MAX];
	fi_addr_t address;

	REQUIRE(!fi_getname(&other->ep->fid, name, &(size_t){ sizeof(name) }));
	REQUIRE(fi_av_insert(station->av, name, 1, &address, 0, NULL) == 1);
	return address;
}

bool station_next(struct station *station, struct fi_cq_err_entry *entry)
{
	ssize_t result;

	/* An error entry starts as a tagged one does. */
	*entry = (struct fi_cq_err_entry){ 0 };
	result = fi_cq_readfrom(station->cq, entry, 1, &entry->src_addr);
	if (result == -FI_EAVAIL)
		result = fi_cq_readerr(station->cq, entry, 0);
	REQUIRE(result == 1 || result == -FI_EAGAIN);
	return result == 1;
}

uint64_t station_stat(const struct station *station, const char *name)
{
	struct fi_srd_stat stats[MAX_STATS];
	struct fi_srd_stats_ops *ops;
	size_t count, index = 0;

	REQUIRE(!fi_open_ops(&station->ep->fid, FI_SRD_STATS_OPS, 0, (void **)&ops, NULL));
	count = ops->query(station->ep, stats, MAX_STATS);
	while (index < count && strcmp(stats[index].name, name) != 0)
		index++;
	REQUIRE(index < count);
	return stats[index].value;
}

void station_close_endpoint(struct station *station)
{
	/* It lingers for packets that nobody will deliver. */
	world.tick_ns = 100 * NS_PER_MS;
	REQUIRE(!fi_close(&station->ep->fid));
	world.tick_ns = 0;
	station->ep = NULL;
}

void station_close(struct station *station)
{
	if (station->ep)
		station_close_endpoint(station);
	REQUIRE(!fi_close(&station->cq->fid));
	REQUIRE(!fi_close(&station->av->fid));
	REQUIRE(!fi_close(&station->domain->fid));
	REQUIRE(!fi_close(&station->fabric->fid));
}
