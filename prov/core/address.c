#include "core/address.h"

#include <arpa/inet.h>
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
