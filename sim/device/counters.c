#include "fabric/fabric.h"

#define PORT_PATH(name) "ports/1/hw_counters/" #name,
#define DRIVER_PATH(name) "hw_counters/" #name,

const char *srdlab_counter_path(uint32_t index)
{
	static const char *const paths[] = { PORT_COUNTERS(PORT_PATH) DRIVER_COUNTERS(DRIVER_PATH) };

	return index < COUNTER_COUNT ? paths[index] : NULL;
}

/* Adds up the word at that offset in each of the card's tallies. */
static uint64_t tallied(struct fabric *fabric, const struct card *card, size_t offset)
{
	uint64_t total = 0;

	for (uint32_t qpn = 0; qpn < load_acquire(&card->tables[OBJECT_QP].high_water); qpn++)
		total += load_relaxed((_Atomic uint64_t *)((char *)array_at(fabric, &card->tallies, qpn) + offset));
	return total;
}

uint64_t counter_value(struct fabric *fabric, const struct card *card, enum counter counter)
{
	const uint64_t others = load_relaxed(&card->counters[counter]);

	switch (counter) {
	case COUNTER_tx_pkts:
	case COUNTER_send_wrs:
		return others + tallied(fabric, card, offsetof(struct tally, sent.packets));
	case COUNTER_tx_bytes:
	case COUNTER_send_bytes:
		return others + tallied(fabric, card, offsetof(struct tally, sent.bytes));
	case COUNTER_rx_pkts:
	case COUNTER_recv_wrs:
		return others + tallied(fabric, card, offsetof(struct tally, received.packets));
	case COUNTER_rx_bytes:
	case COUNTER_recv_bytes:
		return others + tallied(fabric, card, offsetof(struct tally, received.bytes));
	default:
		return others;
	}
}

uint64_t srdlab_counter(const struct srdlab_fabric *fabric, uint32_t node, uint32_t nic, uint32_t index)
{
	const struct card *card = fabric_card(fabric->shared, node, nic);

	return card && index < COUNTER_COUNT ? counter_value(fabric->shared, card, index) : 0;
}

uint64_t srdlab_packet_count(const struct srdlab_fabric *fabric, uint32_t node, uint8_t type)
{
	const struct card *card;
	uint64_t total = 0;

	for (uint32_t nic = 0; (card = fabric_card(fabric->shared, node, nic)); nic++)
		total += tallied(fabric->shared, card,
				 offsetof(struct tally, delivered_by_type) + type * sizeof(uint64_t));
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
