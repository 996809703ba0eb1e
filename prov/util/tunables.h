/* The settings that come from the environment. They are read once, when libfabric loads the provider. */
#ifndef PROV_UTIL_TUNABLES_H
#define PROV_UTIL_TUNABLES_H

#include "util/basics.h"

#define SRD_UNSET SIZE_MAX

/* Each is FI_SRD_<NAME>: X(name, kind, default, meaning). as_efa is first, since it bears on the rest. */
// clang-format off
#define SRD_TUNABLES(X) \
	X(as_efa, BOOL, 0, "Whether srd takes the place of the provider efa, with its names and its FI_EFA_* variables") \
	X(use_device_rdma, BOOL, SRD_UNSET, "Whether the rdm path uses the card's RDMA read and write") \
	X(use_unsolicited_write_recv, BOOL, 1, "Whether a write with CQ data may arrive without a posted receive") \
	X(use_data_path_direct, BOOL, 1, "Whether to write WQEs and read CQEs without libefa, where rdma-core offers the rings") \
	X(inter_max_medium_message_size, SIZE_T, 65536, "Largest message that is sent without waiting for its receive") \
	X(inter_min_read_message_size, SIZE_T, 1048576, "Smallest message that its receiver fetches by RDMA read") \
	X(inter_min_read_write_size, SIZE_T, 65536, "Smallest emulated write that its target fetches by RDMA read") \
	X(inter_read_segment_size, SIZE_T, 1073741824, "Most bytes in one RDMA read") \
	X(runt_size, SIZE_T, 0, "Bytes for each peer that may be sent ahead of an RDMA read") \
	X(tx_min_credits, SIZE_T, 32, "Packets that one CTS allows") \
	X(max_memcpy_size, SIZE_T, 4096, "Largest payload that is copied although its memory is registered") \
	X(tx_size, SIZE_T, 0, "Depth of the send queue; 0 for the card's limit") \
	X(rx_size, SIZE_T, 0, "Depth of the receive queue; 0 for what suits the card and the path") \
	X(internal_rx_refill_threshold, SIZE_T, 8, "Used receive buffers that are posted again together") \
	X(max_unexpected_size, SIZE_T, SRD_UNSET, "Bytes of unexpected messages past which senders wait; by default, the memory left") \
	X(cq_size, SIZE_T, 8192, "Room in the card's CQ for writes that take no receive") \
	X(timeout_interval, SIZE_T, 0, "First wait after RNR, in microseconds; 0 for a random one") \
	X(max_timeout, SIZE_T, 1000000, "Longest wait after RNR, in microseconds") \
	X(peer_probe_interval, SIZE_T, 5000, "Milliseconds that an operation waits before its peer or card is probed; 0 for never") \
	X(linger_timeout, SIZE_T, 5000, "Milliseconds that fi_close() waits for a busy peer, after which an rdm endpoint lingers in a thread") \
	X(use_zcpy_rx, BOOL, 1, "Whether an rdm endpoint that needs no headers receives without a copy") \
	X(enable_shm_transfer, BOOL, 1, "Whether traffic within a node goes through shared memory, and not the card") \
	X(send_by_shm, BOOL, 0, "Whether messages within a node are sent through libfabric's shm provider") \
	X(mr_cache_enable, BOOL, 1, "Whether the provider's own registrations outlive their operations") \
	X(mr_max_cached_count, SIZE_T, 4096, "Most registrations that a domain's cache keeps") \
	X(mr_max_cached_size, SIZE_T, SRD_UNSET, "Most bytes that it keeps registered") \
	X(gid_index, SIZE_T, SRD_UNSET, "Which GID of a plain verbs card to use; by default the first for RoCE v2 over IPv4") \
	X(verbs_timeout, SIZE_T, 5000, "Milliseconds that a plain verbs card waits at most for a peer to answer") \
	X(fork_safe, BOOL, 0, "Calls ibv_fork_init(), which kernels before 5.13 need for fork()")
// clang-format on

#define AS_FIELD(name, ...) size_t name;
extern struct srd_tunables {
	SRD_TUNABLES(AS_FIELD)
	char *iface; /* or NULL */
	bool forbids_p2p;
} srd_tunables;
#undef AS_FIELD

/* Defines them to libfabric, for fi_info -g, and reads them. */
void srd_tunables_init(void);

#endif
