#include "core/address.h"

#include <arpa/inet.h>
#include <search.h>
#include <stdio.h>

#define TEXT_PREFIX "fi_addr_efa://["

bool srd_address_parse(const char *node, const char *service, struct srd_address *address)
{
	char gid[INET6_ADDRSTRLEN], *end;

	*address = (struct srd_address){ .qpn = service ? strtoul(service, NULL, 10) : 0 };
	if (strncmp(node, TEXT_PREFIX, strlen(TEXT_PREFIX)) != 0)
		return inet_pton(AF_INET6, node, &address->gid) == 1;

	node += strlen(TEXT_PREFIX);
	end = strstr(node, "]:");
	if (!end)
		return false;
	snprintf(gid, sizeof(gid), "%.*s", (int)(end - node), node);
	address->qpn = strtoul(end + 2, &end, 10);
	if (*end != ':')
		return false;
	address->qkey = strtoul(end + 1, &end, 10);
	return !*end && inet_pton(AF_INET6, gid, &address->gid) == 1;
}

void srd_address_text(const struct srd_address *address, char text[SRD_ADDRESS_TEXT_SIZE])
{
	char gid[INET6_ADDRSTRLEN];

	inet_ntop(AF_INET6, &address->gid, gid, sizeof(gid));
	snprintf(text, SRD_ADDRESS_TEXT_SIZE, TEXT_PREFIX "%s]:%u:%u", gid, address->qpn, address->qkey);
}

/* An entry starts with its GID, so a plain GID can serve as the search key. */
static int compare_gids(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(union ibv_gid));
}

static NOINLINE struct srd_ah_entry *find_entry(const struct srd_ah_cache *ah_cache, const union ibv_gid *gid)
{
	struct srd_ah_entry **found = tfind(gid, &ah_cache->by_gid, compare_gids);

	return found ? *found : NULL;
}

int srd_ah_cache_get(struct srd_ah_cache *ah_cache, const union ibv_gid *gid, struct srd_ah_entry **result)
{
	const struct srd_nic_ops *ops = ah_cache->nic->card->ops;
	struct srd_ah_entry *ah_entry = find_entry(ah_cache, gid);
	int error;

	if (!ah_entry) {
		ah_entry = malloc(sizeof(*ah_entry));
		if (!ah_entry)
			return -FI_ENOMEM;
		*ah_entry = (struct srd_ah_entry){ .gid = *gid, .cache = ah_cache };
		error = ops->create_ah(ah_cache->nic, gid, &ah_entry->ah);
		if (!error && !tsearch(ah_entry, &ah_cache->by_gid, compare_gids)) {
			ops->destroy_ah(&ah_entry->ah);
			error = -FI_ENOMEM;
		}
		if (error) {
			free(ah_entry);
			return error;
		}
	}
	ah_entry->refcount++;
	*result = ah_entry;
	return 0;
}

static COLD void destroy_entry(struct srd_ah_entry *ah_entry)
{
	tdelete(ah_entry, &ah_entry->cache->by_gid, compare_gids);
	ah_entry->cache->nic->card->ops->destroy_ah(&ah_entry->ah);
	free(ah_entry);
}

void srd_ah_entry_put(struct srd_ah_entry *ah_entry)
{
	if (!--ah_entry->refcount)
		destroy_entry(ah_entry);
}

/* For a moment after an AH is created, the card may still report its sender by GID alone. */
bool srd_wc_qp_key(const struct srd_ah_cache *ah_cache, const struct srd_wc *wc, uint64_t *key)
{
	const struct srd_ah_entry *ah_entry = wc->has_gid ? find_entry(ah_cache, &wc->gid) : NULL;

	*key = srd_qp_key(ah_entry ? ah_entry->ah.ahn : wc->ahn, wc->qpn);
	return ah_entry || wc->has_ah;
}
