/* Extensions of the srd libfabric provider. Its endpoint options are the FI_OPT_EFA_* of <rdma/fi_ext.h>. */
#ifndef FI_EXT_SRD_H
#define FI_EXT_SRD_H

#include <stddef.h>
#include <stdint.h>

struct fid_ep;

/* A prov_errno below these is the card's own completion status. fi_cq_strerror() explains both kinds. */
enum {
	FI_SRD_ERR_ABORTED = 4127, /* efa's number, which programs that abort by closing an MR look for */
	FI_SRD_ERR_NO_MEMORY = 8192,
	FI_SRD_ERR_POST,
	FI_SRD_ERR_TRUNCATED,
	FI_SRD_ERR_NO_MESSAGE,
	FI_SRD_ERR_CANCELED,
	FI_SRD_ERR_ADDRESS_REMOVED,
	FI_SRD_ERR_MR_CLOSED,
	FI_SRD_ERR_BAD_KEY,
	FI_SRD_ERR_PEER_GAVE_UP,
	FI_SRD_ERR_ORDER_LOST,
	FI_SRD_ERR_NO_REGISTRATION,
	FI_SRD_ERR_ACCELERATOR,
	FI_SRD_ERR_NOT_BARE,
	FI_SRD_ERR_SHM,
	FI_SRD_ERR_OWNER,
	FI_SRD_ERR_FLOODED,
	FI_SRD_ERR_INJECT_DROPPED,
	FI_SRD_ERR_NO_AH,
	FI_SRD_ERR_CARD_LOST,
	FI_SRD_ERR_NOT_IN_ORDER,
};

/*
 * fi_open_ops(&ep->fid, FI_SRD_STATS_OPS, 0, (void **)&ops, NULL) gives a struct fi_srd_stats_ops. The statistics are:
 *
 *     sent.TYPE, received.TYPE          packets that succeeded
 *     rdma_reads, rdma_writes           RDMA work requests that succeeded
 *     data_path_direct                  1 if the endpoint drives the card's rings itself, and otherwise 0
 *     bare_sends                        headerless messages to a zero-copy receiver
 *     local.sent, local.received        packets that went through a ring; they count by their type too
 *     local.copies                      transfers that this endpoint fetched by one copy
 *     shm.sent, shm.received            messages that went through libfabric's shm
 *     shm.bounced                       those of them that needed a bounce buffer
 *     peers, operations                 how many there are now
 *     send_buffers                      how many registered buffers for packets there are now
 *     unexpected_messages               how many there are now
 *     unexpected_bytes                  the memory that they take
 *     unexpected_overflows              how often that has passed its limit
 *     rnr_retries                       work requests that were posted again after RNR
 *     device_errors                     work requests that failed
 *     probes                            probes of silent peers
 *     registration_fallbacks            operations that went by packets for want of a registration
 *     early_packets                     packets that overtook an earlier message
 *     stale_packets                     packets for an operation or a peer that is gone
 *     malformed_packets                 packets that were not valid, and were dropped
 *     mr_cache.regions, mr_cache.bytes  what the domain's cache holds
 *     mr_cache.hits, mr_cache.misses    lookups in that cache
 *     mr_cache.uncached                 registrations for one operation
 *     mr_cache.invalidations            MRs that were dropped because their mapping changed
 *     mr_cache.evictions                MRs that were dropped to make room
 */
#define FI_SRD_STATS_OPS "srd stats ops"

struct fi_srd_stat {
	const char *name; /* lasts as long as the provider is loaded */
	uint64_t value;
};

struct fi_srd_stats_ops {
	size_t size;
	/* Fills up to capacity entries, and returns how many there are. Later releases may add names. */
	size_t (*query)(struct fid_ep *ep, struct fi_srd_stat *stats, size_t capacity);
};

#endif
