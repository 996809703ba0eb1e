#include "device/model.h"

#define PORT_PATH(name) "ports/1/hw_counters/" #name,
#define DRIVER_PATH(name) "hw_counters/" #name,

const char *srdlab_counter_path(uint32_t index)
{
	static const char *const paths[] = { PORT_COUNTERS(PORT_PATH) DRIVER_COUNTERS(DRIVER_PATH) };

	return index < COUNTER_COUNT ? paths[index] : NULL;
}

/* Adds up the word at that offset in each of the array's first elements. */
static uint64_t sum(struct model *model, const struct array *array, uint32_t count, size_t offset)
{
	uint64_t total = 0;

	while (count--) {
		const char *counters = sim_fabric_element(&model->fabric, array, count);

		total += load_relaxed((const _Atomic uint64_t *)(counters + offset));
	}
	return total;
}

static uint64_t sum_over_qps(struct model *model, const struct card *card, size_t offset)
{
	return sum(model, &card->qp_counters, load_acquire(&card->tables[OBJECT_QP].high_water), offset);
}

static uint64_t sum_over_senders(struct model *model, const struct card *card, size_t offset)
{
	return sum(model, &card->received, load_acquire(&model->fabric.process_high_water), offset);
}

uint64_t sim_counter_value(struct model *model, const struct card *card, enum counter counter)
{
	const uint64_t others = load_relaxed(&card->counters[counter]);

	switch (counter) {
	case COUNTER_tx_pkts:
	case COUNTER_send_wrs:
		return others + sum_over_qps(model, card, offsetof(struct qp_counters, sent.packets));
	case COUNTER_tx_bytes:
	case COUNTER_send_bytes:
		return others + sum_over_qps(model, card, offsetof(struct qp_counters, sent.bytes));
	case COUNTER_rx_pkts:
	case COUNTER_recv_wrs:
		return others + sum_over_senders(model, card, offsetof(struct traffic, packets));
	case COUNTER_rx_bytes:
	case COUNTER_recv_bytes:
		return others + sum_over_senders(model, card, offsetof(struct traffic, bytes));
	default:
		return others;
	}
}

uint64_t sim_counter_packets_delivered(struct model *model, const struct card *card, uint8_t type)
{
	return sum_over_qps(model, card, offsetof(struct qp_counters, delivered_by_type) + type * sizeof(uint64_t));
}
