#include "core/address.h"

#include <arpa/inet.h>
#include <search.h>
#include <stdio.h>

#include "core/provider.h"

#define TEXT_PREFIX "fi_addr_efa://["

bool address_parse(const char *node, const char *service, struct address *address)
{
	char gid[INET6_ADDRSTRLEN], *end;

	*address = (struct address){ .qpn = service ? strtoul(service, NULL, 10) : 0 };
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

void address_text(const struct address *address, char text[ADDRESS_TEXT_SIZE])
{
	char gid[INET6_ADDRSTRLEN];

	inet_ntop(AF_INET6, &address->gid, gid, sizeof(gid));
	snprintf(text, ADDRESS_TEXT_SIZE, TEXT_PREFIX "%s]:%u:%u", gid, address->qpn, address->qkey);
}

/* A host starts with its GID, so either can be the key. */
static int compare_gids(const void *left, const void *right)
{
	return memcmp(left, right, sizeof(union ibv_gid));
}

static APART struct host *host_find(const struct hosts *hosts, const union ibv_gid *gid)
{
	struct host **found = tfind(gid, &hosts->by_gid, compare_gids);

	return found ? *found : NULL;
}

int host_get(struct hosts *hosts, const union ibv_gid *gid, struct host **result)
{
	const struct nic_driver *driver = hosts->nic->card->driver;
	struct host *host = host_find(hosts, gid);
	int error;

	if (!host) {
		host = malloc(sizeof(*host));
		if (!host)
			return -FI_ENOMEM;
		*host = (struct host){ .gid = *gid, .table = hosts };
		error = driver->open_route(hosts->nic, gid, &host->route);
		if (!error && !tsearch(host, &hosts->by_gid, compare_gids)) {
			driver->close_route(&host->route);
			error = -FI_ENOMEM;
		}
		if (error) {
			free(host);
			return error;
		}
	}
	host->references++;
	*result = host;
	return 0;
}

static RARE void host_destroy(struct host *host)
{
	tdelete(host, &host->table->by_gid, compare_gids);
	host->table->nic->card->driver->close_route(&host->route);
	free(host);
}

void host_put(struct host *host)
{
	if (!--host->references)
		host_destroy(host);
}

/* A card can call a sender unknown for a moment after its route was made. */
bool sender_key(const struct hosts *hosts, const struct nic_completion *completion, uint64_t *key)
{
	const struct host *host = completion->has_gid ? host_find(hosts, &completion->gid) : NULL;

	*key = queue_key(host ? host->route.number : completion->route_number, completion->qpn);
	return host || completion->has_route;
}
