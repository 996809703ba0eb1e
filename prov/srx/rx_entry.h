/*
 * struct fi_peer_rx_entry, for every release. Up to libfabric 2.2 it begins with two list links, which 2.3 dropped, so
 * the pointer that is exchanged with another provider depends on the library that we have been loaded into.
 */
#ifndef PROV_SRX_RX_ENTRY_H
#define PROV_SRX_RX_ENTRY_H

#include <rdma/fi_domain.h>
#include <rdma/providers/fi_peer.h>

#include "util/log.h"

#define SRD_OLD_LINKS_SIZE (2 * sizeof(void *))

struct srd_rx_entry {
	struct fid_peer_srx *srx;
	fi_addr_t source;
	size_t size;
	uint64_t tag, data, flags;
	void *context;
	size_t iov_count;
	void **descs;
	void *peer_context, *owner_context;
	struct iovec *iovs;
};

/* An entry that we allocate as the owner, with room for the links. */
struct srd_owned_rx_entry {
	char old_links[SRD_OLD_LINKS_SIZE];
	struct srd_rx_entry entry;
};

static inline size_t srd_rx_entry_offset(void)
{
	return FI_VERSION_LT(srd_provider.fi_version, FI_VERSION(2, 3)) ? SRD_OLD_LINKS_SIZE : 0;
}

static inline struct fi_peer_rx_entry *srd_rx_entry_export(struct srd_rx_entry *entry)
{
	return (struct fi_peer_rx_entry *)((char *)entry - srd_rx_entry_offset());
}

static inline struct srd_rx_entry *srd_rx_entry_import(struct fi_peer_rx_entry *exported)
{
	return (struct srd_rx_entry *)((char *)exported + srd_rx_entry_offset());
}

#endif
