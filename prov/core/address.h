/* Endpoint addresses, in the format that libfabric calls FI_ADDR_EFA, and the hosts that they lead to. */
#ifndef PROV_CORE_ADDRESS_H
#define PROV_CORE_ADDRESS_H

#include "nic/nic.h"
#include "util/map.h"

#define ADDRESS_TEXT_SIZE 80

struct address {
	union ibv_gid gid;
	uint32_t qpn;  /* an EFA card's has 16 bits, and upstream calls the rest padding */
	uint32_t qkey; /* also the connection id, which tells an endpoint from an earlier one with its QP number */
	uint64_t reserved;
};

_Static_assert(sizeof(struct address) == 32, "the raw address is part of the wire format");

/* node is a GID, with a QP number in service, or the whole text that address_text() writes. */
bool address_parse(const char *node, const char *service, struct address *address);
void address_text(const struct address *address, char text[ADDRESS_TEXT_SIZE]);

/* A card that a domain can reach. All of its endpoints share one route. */
struct host {
	union ibv_gid gid;
	struct route route;
	size_t references;
	struct hosts *table;
};

struct hosts {
	struct nic *nic;
	void *by_gid; /* a tsearch() tree */
};

/* Gives a reference. */
int host_get(struct hosts *hosts, const union ibv_gid *gid, struct host **host);
void host_put(struct host *host);

/* A remote endpoint. */
struct place {
	struct host *host;
	uint32_t qkey;
	uint32_t qpn;
};

/* Equal for all endpoints that have had that QP number. */
static inline uint64_t queue_key(uint32_t route_number, uint32_t qpn)
{
	return (uint64_t)route_number << 32 | qpn;
}

static inline uint64_t place_queue_key(const struct place *place)
{
	return queue_key(place->host->route.number, place->qpn);
}

static inline struct address place_address(const struct place *place)
{
	return (struct address){ .gid = place->host->gid, .qpn = place->qpn, .qkey = place->qkey };
}

/* The queue_key() of a completion's sender. False if we have no route to it. */
bool sender_key(const struct hosts *hosts, const struct nic_completion *completion, uint64_t *key);

#endif
