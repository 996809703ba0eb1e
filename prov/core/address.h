/* Endpoint addresses, in the format that libfabric calls FI_ADDR_EFA. */
#ifndef PROV_CORE_ADDRESS_H
#define PROV_CORE_ADDRESS_H

#include "core/ah_cache.h"
#include "util/map.h"

#define SRD_ADDRESS_TEXT_SIZE 80

struct srd_address {
	union ibv_gid gid;
	uint32_t qpn;  /* an EFA card's has 16 bits, and upstream calls the rest padding */
	uint32_t qkey; /* also the connection id, which tells an endpoint from an earlier one with its QP number */
	uint64_t reserved;
};

_Static_assert(sizeof(struct srd_address) == 32, "the raw address is part of the wire format");

/* node is a GID, with a QP number in service, or the whole text that srd_address_text() writes. */
bool srd_address_parse(const char *node, const char *service, struct srd_address *address);
void srd_address_text(const struct srd_address *address, char text[SRD_ADDRESS_TEXT_SIZE]);

/* A remote endpoint, as an AV keeps it and as a work request needs it. */
struct srd_av_entry {
	struct srd_ah_entry *ah_entry;
	uint32_t qkey;
	uint32_t qpn;
};

/* Names a remote QP. Endpoints that have had the same QP number, one after another, share a key. */
static inline uint64_t srd_qp_key(uint32_t card_id, uint32_t qpn)
{
	return (uint64_t)card_id << 32 | qpn;
}

static inline uint64_t srd_av_entry_qp_key(const struct srd_av_entry *av_entry)
{
	return srd_qp_key(av_entry->ah_entry->id, av_entry->qpn);
}

static inline struct srd_address srd_av_entry_address(const struct srd_av_entry *av_entry)
{
	return (struct srd_address){ .gid = av_entry->ah_entry->gid, .qpn = av_entry->qpn, .qkey = av_entry->qkey };
}

/* The srd_qp_key() of a work completion's source. False if the cache has no entry for that source. */
static inline bool srd_wc_qp_key(const struct srd_ah_cache *ah_cache, const struct srd_wc *wc, uint64_t *key)
{
	const uint32_t card_id = srd_ah_cache_source(ah_cache, wc);

	*key = srd_qp_key(card_id, wc->qpn);
	return card_id;
}

#endif
