/* What every part of the provider shares: its log, its tunables and its errors. */
#ifndef PROV_CORE_PROVIDER_H
#define PROV_CORE_PROVIDER_H

#include <errno.h>
#include <fi_ext_srd.h>
#include <rdma/fabric.h>
#include <rdma/fi_errno.h>
#include <rdma/providers/fi_log.h>
#include <rdma/providers/fi_prov.h>

#include "util/basics.h"

extern struct fi_provider provider;

#define log_warning(subsystem, format, ...) FI_WARN(&provider, subsystem, format "\n", ##__VA_ARGS__)
#define log_info(subsystem, format, ...) FI_INFO(&provider, subsystem, format "\n", ##__VA_ARGS__)

#define UNSET SIZE_MAX

/* Each is FI_SRD_<NAME>: X(name, kind, default, meaning). */
// clang-format off
#define TUNABLES(X) \
	X(use_device_rdma, BOOL, UNSET, "Whether the rdm path uses the card's RDMA read and write") \
	X(use_unsolicited_write_recv, BOOL, 1, "Whether a write with CQ data may arrive without a posted receive") \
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
	X(max_unexpected_size, SIZE_T, 1073741824, "Bytes of unexpected messages past which an endpoint makes senders wait") \
	X(cq_size, SIZE_T, 8192, "Room in the card's CQ for writes that take no receive") \
	X(timeout_interval, SIZE_T, 0, "First wait after RNR, in microseconds; 0 for a random one") \
	X(max_timeout, SIZE_T, 1000000, "Longest wait after RNR, in microseconds") \
	X(peer_probe_interval, SIZE_T, 5000, "Milliseconds that an operation waits before its peer is probed; 0 for never") \
	X(use_zcpy_rx, BOOL, 1, "Whether an rdm endpoint that needs no headers receives without a copy") \
	X(enable_shm_transfer, BOOL, 1, "Whether traffic within a node goes through the shm provider") \
	X(mr_cache_enable, BOOL, 1, "Whether the provider's own registrations outlive their operations") \
	X(mr_max_cached_count, SIZE_T, 4096, "Most registrations that a domain's cache keeps") \
	X(mr_max_cached_size, SIZE_T, UNSET, "Most bytes that it keeps registered") \
	X(gid_index, SIZE_T, UNSET, "Which GID of a plain verbs card to use; by default the first for RoCE v2 over IPv4") \
	X(verbs_timeout, SIZE_T, 5000, "Milliseconds that a plain verbs card waits at most for a peer to answer") \
	X(fork_safe, BOOL, 0, "Calls ibv_fork_init(), which kernels before 5.13 need for fork()")
// clang-format on

#define AS_FIELD(name, ...) size_t name;
extern struct tunables {
	TUNABLES(AS_FIELD)
	char *iface; /* or NULL */
	bool forbids_p2p;
} tunables;
#undef AS_FIELD

/* errors.c. A cause is a prov_errno: an enum nic_status, or an FI_SRD_ERR_*. */

/* The positive FI_E* number for it. */
int cause_errno(int cause);
/* For fi_cq_strerror() and fi_eq_strerror(). */
const char *cause_explain(int cause, const void *detail, char *buffer, size_t size);

/* An entry of one of libfabric's tables that only returns -FI_ENOSYS. In the C ABIs of Linux, it may ignore arguments.
 */
#define UNSUPPORTED(table, entry) ((__typeof__(((table *)0)->entry))(void (*)(void))unsupported)
#define no_bind UNSUPPORTED(struct fi_ops, bind)
#define no_control UNSUPPORTED(struct fi_ops, control)
#define no_ops_open UNSUPPORTED(struct fi_ops, ops_open)

ssize_t unsupported(void);

#endif
