/*
 * struct fi_peer_rx_entry, for every release. Up to libfabric 2.2 it begins with two list links, which 2.3 dropped, so
 * the pointer that is exchanged with another provider depends on the library that we have been loaded into.
 */
#ifndef PROV_PEER_RX_ENTRY_H
#define PROV_PEER_RX_ENTRY_H

#include <rdma/fi_domain.h>
#include <rdma/providers/fi_peer.h>

#include "core/provider.h"

#define OLD_LINKS_SIZE (2 * sizeof(void *))

struct rx_entry {
	struct fid_peer_srx *srx;
	fi_addr_t source;
	size_t size;
	uint64_t tag, data, flags;
	void *context;
	size_t piece_count;
	void **descriptors;
	void *peer_context, *owner_context;
	struct iovec *pieces;
};

/* For an owner, which must have room for the links. */
struct own_rx_entry {
	char old_links[OLD_LINKS_SIZE];
	struct rx_entry entry;
};

static inline size_t rx_entry_offset(void)
{
	return FI_VERSION_LT(provider.fi_version, FI_VERSION(2, 3)) ? OLD_LINKS_SIZE : 0;
}

static inline struct fi_peer_rx_entry *rx_entry_export(struct rx_entry *entry)
{
	return (struct fi_peer_rx_entry *)((char *)entry - rx_entry_offset());
}

static inline struct rx_entry *rx_entry_import(struct fi_peer_rx_entry *exported)
{
	return (struct rx_entry *)((char *)exported + rx_entry_offset());
}

#endif
