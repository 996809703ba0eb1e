/* The control API: reading back counters, misuses, failed commands and the trace. */
#include "device/failures.h"
#include "device/misuse.h"

uint64_t srdlab_counter(const struct srdlab_fabric *fabric, uint32_t node, uint32_t nic, uint32_t index)
{
	const struct card *card = sim_card_at(fabric->model, node, nic);

	return card && index < COUNTER_COUNT ? sim_counter_value(fabric->model, card, index) : 0;
}

uint64_t srdlab_packet_count(const struct srdlab_fabric *fabric, uint32_t node, uint8_t type)
{
	const struct card *card;
	uint64_t total = 0;

	for (uint32_t nic = 0; (card = sim_card_at(fabric->model, node, nic)); nic++)
		total += sim_counter_packets_delivered(fabric->model, card, type);
	return total;
}

uint64_t srdlab_status_count(const struct srdlab_fabric *fabric, uint32_t node, uint8_t status)
{
	const struct card *card;
	uint64_t total = 0;

	for (uint32_t nic = 0; (card = sim_card_at(fabric->model, node, nic)); nic++)
		total += load_relaxed(&card->statuses[status]);
	return total;
}

size_t srdlab_list_misuse(const struct srdlab_fabric *fabric, struct srdlab_misuse *entries, size_t capacity)
{
	size_t total = 0;

	for (uint32_t index = 0; index < sim_misuses_stored(fabric->model); index++) {
		const struct misuse_record *record = &fabric->model->misuses[index];
		const uint64_t times = load_acquire(&record->count);

		if (times && total++ < capacity) {
			*entries = record->misuse;
			entries++->count = times;
		}
	}
	return total;
}

size_t srdlab_list_failed_commands(const struct srdlab_fabric *fabric, struct srdlab_failed_command *entries,
				   size_t capacity)
{
	size_t total = 0;

	for (uint32_t index = 0; index < sim_failures_stored(fabric->model); index++) {
		const struct failure_record *record = &fabric->model->failures[index];
		const uint64_t times = load_acquire(&record->count);

		if (times && total++ < capacity) {
			*entries = record->command;
			entries++->count = times;
		}
	}
	return total;
}

int srdlab_write_trace(const struct srdlab_fabric *fabric, const char *path, uint64_t *dropped)
{
	return sim_pcapng_write(&fabric->model->fabric, &fabric->model->trace, path, dropped);
}
