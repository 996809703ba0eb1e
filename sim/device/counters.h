/* The card's hardware counters. */
#ifndef SIM_DEVICE_COUNTERS_H
#define SIM_DEVICE_COUNTERS_H

#include <stdalign.h>

#include "util/util.h"

/* The first sixteen, mostly written by the card's own senders, fill two cache lines; its peers write the rest. */
// clang-format off
#define PORT_COUNTERS(X) \
	X(tx_bytes) X(tx_pkts) X(send_bytes) X(send_wrs) X(rdma_read_wrs) X(rdma_read_bytes) X(rdma_read_wr_err) \
	X(rdma_write_wrs) X(rdma_write_bytes) X(rdma_write_wr_err) X(retrans_bytes) X(retrans_pkts) \
	X(retrans_timeout_events) X(unresponsive_remote_events) X(impaired_remote_conn_events) X(rx_drops) \
	X(rx_bytes) X(rx_pkts) X(recv_bytes) X(recv_wrs) X(rdma_read_resp_bytes) X(rdma_write_recv_bytes)

#define DRIVER_COUNTERS(X) \
	X(submitted_cmds) X(completed_cmds) X(cmds_err) X(no_completion_cmds) X(keep_alive_rcvd) X(alloc_pd_err) \
	X(create_qp_err) X(create_cq_err) X(reg_mr_err) X(alloc_ucontext_err) X(create_ah_err) X(mmap_err) \
	X(alloc_mr_err) X(get_dma_mr_err)
// clang-format on

#define AS_COUNTER(name) COUNTER_##name,
enum counter { PORT_COUNTERS(AS_COUNTER) DRIVER_COUNTERS(AS_COUNTER) COUNTER_COUNT };
#undef AS_COUNTER

#define counter_add(card, name, amount) add_relaxed(&(card)->counters[COUNTER_##name], amount)

struct traffic {
	_Atomic uint64_t packets, bytes;
};

/*
 * Sends are counted for each QPN, over all the QPs that have had it, and their arrivals for each sending process. The
 * counts are added up when a counter is read. Each word then has one writer, and needs no locked instruction.
 */
struct qp_counters {
	alignas(CACHE_LINE) struct traffic sent;
	_Atomic uint64_t delivered_by_type[256];
};

/* For a word that has one writer at a time. */
static inline void sim_counter_add_exclusive(_Atomic uint64_t *word, uint64_t amount)
{
	store_relaxed(word, load_relaxed(word) + amount);
}

static inline void sim_count_packet(struct traffic *traffic, uint32_t length)
{
	sim_counter_add_exclusive(&traffic->packets, 1);
	sim_counter_add_exclusive(&traffic->bytes, length);
}

struct card;
struct model;

uint64_t sim_counter_value(struct model *model, const struct card *card, enum counter counter);
/* RDM packets of that type which the card sent and their targets accepted. */
uint64_t sim_counter_packets_delivered(struct model *model, const struct card *card, uint8_t type);

#endif
