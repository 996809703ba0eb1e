#include "fabric/fabric.h"

#define PORT_PATH(name) "ports/1/hw_counters/" #name,
#define DRIVER_PATH(name) "hw_counters/" #name,

const char *srdlab_counter_path(uint32_t index)
{
	static const char *const paths[] = { PORT_COUNTERS(PORT_PATH) DRIVER_COUNTERS(DRIVER_PATH) };

	return index < COUNTER_COUNT ? paths[index] : NULL;
}

uint64_t srdlab_counter(const struct srdlab_fabric *fabric, uint32_t node, uint32_t nic, uint32_t index)
{
	const struct card *card = fabric_card(fabric->shared, node, nic);

	return card && index < COUNTER_COUNT ? load_relaxed(&card->counters[index]) : 0;
}

uint64_t srdlab_packet_count(const struct srdlab_fabric *fabric, uint32_t node, uint8_t type)
{
	const struct card *card;
	uint64_t total = 0;

	for (uint32_t nic = 0; (card = fabric_card(fabric->shared, node, nic)); nic++)
		total += load_relaxed(&card->packets[type]);
	return total;
}

uint64_t srdlab_status_count(const struct srdlab_fabric *fabric, uint32_t node, uint8_t status)
{
	const struct card *card;
	uint64_t total = 0;

	for (uint32_t nic = 0; (card = fabric_card(fabric->shared, node, nic)); nic++)
		total += load_relaxed(&card->statuses[status]);
	return total;
}
