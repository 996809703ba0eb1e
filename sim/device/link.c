#include "device/link.h"

#define BITS_PER_BYTE 8
#define PATHS 9
/* The longest path and the shortest differ by the latency divided by this. */
#define PATH_SPREAD 4

uint64_t sim_link_time_ns(const struct card *card, struct load load)
{
	const uint64_t gbps = card->profile.link_gbps, packet_rate = card->profile.packet_rate;
	const uint64_t bytes_ns = gbps ? howmany(load.bytes * BITS_PER_BYTE, gbps) : 0;
	const uint64_t packets_ns = packet_rate ? howmany(load.packets * NS_PER_S, packet_rate) : 0;

	return MAX(bytes_ns, packets_ns);
}

static uint64_t reserve(_Atomic uint64_t *free_ns, uint64_t now_ns, uint64_t time_ns)
{
	uint64_t seen_ns = load_relaxed(free_ns), end_ns;

	do
		end_ns = MAX(seen_ns, now_ns) + time_ns;
	while (!atomic_compare_exchange_weak(free_ns, &seen_ns, end_ns));
	return end_ns;
}

uint64_t sim_link_reserve(struct card *from, struct card *to, struct load load, uint64_t now_ns)
{
	const uint64_t sent_ns = reserve(&from->tx_free_ns, now_ns, sim_link_time_ns(from, load));
	const uint64_t received_ns = reserve(&to->rx_free_ns, now_ns, sim_link_time_ns(to, load));

	return MAX(sent_ns, received_ns);
}

uint64_t sim_link_path_ns(const struct card *from, const struct card *to, uint64_t random)
{
	const uint64_t latency_ns = from->profile.latency_ns / 2 + to->profile.latency_ns / 2;
	const uint64_t spread_ns = latency_ns / PATH_SPREAD;

	return latency_ns - spread_ns / 2 + spread_ns / (PATHS - 1) * (random % PATHS);
}
