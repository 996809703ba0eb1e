#include "test/fixture.h"

#include <rdma/fi_cm.h>

#include "entry/entry.h"

#define VERSION FI_VERSION(2, 1)
#define MAX_STATS 256

void srd_fixture_reset(void)
{
	srd_mock_reset();
#define AS_DEFAULT(name, kind, fallback, meaning) srd_tunables.name = fallback;
	SRD_TUNABLES(AS_DEFAULT)
	srd_tunables.enable_shm_transfer = srd_tunables.mr_cache_enable = false;
	srd_tunables.inter_max_medium_message_size = MAX_MEDIUM_SIZE;
	srd_tunables.inter_min_read_message_size = srd_tunables.inter_min_read_write_size = MIN_READ_SIZE;
	srd_tunables.tx_min_credits = 2;
	srd_tunables.max_memcpy_size = MOCK_MTU / 4;
}

void srd_fixture_open(struct srd_fixture *fixture, size_t card)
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

	snprintf(name, sizeof(name), "%s-rdm", srd_mock.cards[card].device->name);
	REQUIRE(!srd_fabric_open(&fabric, &fixture->fabric, NULL));
	REQUIRE(!fi_domain(fixture->fabric, &info, &fixture->domain, NULL));
	REQUIRE(!fi_av_open(fixture->domain, &(struct fi_av_attr){ 0 }, &fixture->av, NULL));
	REQUIRE(!fi_cq_open(fixture->domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &fixture->cq,
			    NULL));
	REQUIRE(!fi_endpoint(fixture->domain, &info, &fixture->ep, NULL));
	REQUIRE(!fi_ep_bind(fixture->ep, &fixture->av->fid, 0));
	REQUIRE(!fi_ep_bind(fixture->ep, &fixture->cq->fid, FI_TRANSMIT | FI_RECV));
	REQUIRE(!fi_enable(fixture->ep));
}

fi_addr_t srd_fixture_insert(struct srd_fixture *fixture, const struct srd_fixture *other)
{
	char name[FI_NAME_MAX];
	fi_addr_t address;

	REQUIRE(!fi_getname(&other->ep->fid, name, &(size_t){ sizeof(name) }));
	REQUIRE(fi_av_insert(fixture->av, name, 1, &address, 0, NULL) == 1);
	return address;
}

bool srd_fixture_next(struct srd_fixture *fixture, struct fi_cq_err_entry *entry)
{
	ssize_t result;

	/* An error entry starts as a tagged one does. */
	*entry = (struct fi_cq_err_entry){ 0 };
	result = fi_cq_readfrom(fixture->cq, entry, 1, &entry->src_addr);
	if (result == -FI_EAVAIL)
		result = fi_cq_readerr(fixture->cq, entry, 0);
	REQUIRE(result == 1 || result == -FI_EAGAIN);
	return result == 1;
}

uint64_t srd_fixture_stat(const struct srd_fixture *fixture, const char *name)
{
	struct fi_srd_stat stats[MAX_STATS];
	struct fi_srd_stats_ops *ops;
	size_t count, index = 0;

	REQUIRE(!fi_open_ops(&fixture->ep->fid, FI_SRD_STATS_OPS, 0, (void **)&ops, NULL));
	count = ops->query(fixture->ep, stats, MAX_STATS);
	while (index < count && strcmp(stats[index].name, name) != 0)
		index++;
	REQUIRE(index < count);
	return stats[index].value;
}

void srd_fixture_close_ep(struct srd_fixture *fixture)
{
	/* Closing lingers for packets that nobody will deliver, so let them time out. */
	srd_mock.times_out = true;
	srd_mock.tick_ns = 100 * NS_PER_MS;
	REQUIRE(!fi_close(&fixture->ep->fid));
	srd_mock.times_out = false;
	srd_mock.tick_ns = 0;
	fixture->ep = NULL;
}

void srd_fixture_close(struct srd_fixture *fixture)
{
	if (fixture->ep)
		srd_fixture_close_ep(fixture);
	REQUIRE(!fi_close(&fixture->cq->fid));
	REQUIRE(!fi_close(&fixture->av->fid));
	REQUIRE(!fi_close(&fixture->domain->fid));
	REQUIRE(!fi_close(&fixture->fabric->fid));
}
