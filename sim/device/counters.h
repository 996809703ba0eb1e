/* The card's hardware counters, in three groups that different processes write. */
#ifndef SIM_DEVICE_COUNTERS_H
#define SIM_DEVICE_COUNTERS_H

/* The first sixteen fill two cache lines, so that a card's own senders and its peers never share one. */
// clang-format off
#define PORT_COUNTERS(X) \
	X(tx_bytes) X(tx_pkts) X(send_bytes) X(send_wrs) X(rdma_read_wrs) X(rdma_read_bytes) X(rdma_read_wr_err) \
	X(rdma_write_wrs) X(rdma_write_bytes) X(rdma_write_wr_err) X(retrans_bytes) X(retrans_pkts) \
	X(retrans_timeout_events) X(unresponsive_remote_events) X(impaired_remote_conn_events) X(rx_drops) \
	X(rx_bytes) X(rx_pkts) X(recv_bytes) X(recv_wrs) X(rdma_read_resp_bytes) X(rdma_write_recv_bytes)

#define DRIVER_COUNTERS(X) \
	X(submitted_cmds) X(completed_cmds) X(cmds_err) X(no_completion_cmds) X(keep_alive_rcvd) X(alloc_pd_err) \
	X(create_qp_err) X(create_cq_err) X(reg_mr_err) X(alloc_ucontext_err) X(create_ah_err) X(mmap_err)
// clang-format on

#define AS_COUNTER(name) COUNTER_##name,
enum counter { PORT_COUNTERS(AS_COUNTER) DRIVER_COUNTERS(AS_COUNTER) COUNTER_COUNT };
#undef AS_COUNTER

#define count(card, name, amount) add_relaxed(&(card)->counters[COUNTER_##name], amount)

#endif
