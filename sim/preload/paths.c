#include "preload/paths.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "preload/run.h"

/* A card's name goes on with its PCI bus. */
#define CARD_FOLDER "/infiniband/rdmap"

static const char *const prefixes[] = {
	"/dev/infiniband",
	"/sys/class/infiniband",
	"/sys/bus/pci/devices",
	"/sys/bus/pci/drivers/efa",
	("/sys/class/pci_bus/" PCI_DOMAIN_TEXT),
	("/sys/devices/pci" PCI_DOMAIN_TEXT),
	"/sys/module/efa",
	"/sys/class/dmi/id/product_name",
	"/sys/class/dmi/id/board_asset_tag",
	"/sys/devices/virtual/dmi/id/product_name",
	"/sys/devices/virtual/dmi/id/board_asset_tag",
};

/* What follows the prefix, or NULL. Programs that join paths often double a slash. */
static const char *after_prefix(const char *path, const char *prefix)
{
	for (; *prefix; prefix++) {
		if (*path++ != *prefix)
			return NULL;
		while (*prefix == '/' && *path == '/')
			path++;
	}
	return path;
}

const char *path_redirect(const char *path, char buffer[PATH_MAX])
{
	for (size_t i = 0; path && i < ARRAY_SIZE(prefixes); i++)
		if (after_prefix(path, prefixes[i]) && current_run())
			return snprintf(buffer, PATH_MAX, "%s%s", current_run()->root, path) < PATH_MAX ? buffer : path;
	return path;
}

void path_restore(char *path)
{
	const char *rest = path && current_run() ? after_prefix(path, current_run()->root) : NULL;

	if (rest && (after_prefix(rest, "/sys/") || after_prefix(rest, "/dev/")))
		memmove(path, rest, strlen(rest) + 1);
}

int path_uverbs_number(const char *path)
{
	const char *digits = path ? after_prefix(path, "/dev/infiniband/uverbs") : NULL;
	char *end;
	unsigned long number;

	if (!digits || !*digits || !current_run())
		return -1;
	number = strtoul(digits, &end, 10);
	return *end || number >= SRDLAB_MAX_NICS ? -1 : (int)number;
}

static const char *last_part(const char *path)
{
	const char *slash = strrchr(path, '/');

	return slash ? slash + 1 : path;
}

static int counter_named(const char *name)
{
	for (int counter = 0; counter < COUNTER_COUNT; counter++)
		if (!strcmp(name, last_part(srdlab_counter_path(counter))))
			return counter;
	return -1;
}

/* Goes by where the descriptor really leads, since the program may have come by any link or relative path. */
static int bus_behind(int fd)
{
	char link[32], target[PATH_MAX] = "";
	const char *rest;

	snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	if (readlink(link, target, sizeof(target) - 1) < 0)
		return -1;
	path_restore(target);
	rest = after_prefix(target, "/sys/devices/pci" PCI_DOMAIN_TEXT ":") ? strstr(target, CARD_FOLDER) : NULL;
	return rest ? (int)strtoul(rest + strlen(CARD_FOLDER), NULL, 10) : -1;
}

static const struct card *card_on_bus(struct fabric *fabric, int bus)
{
	const struct card *card;
	uint32_t nic = 0;

	while ((card = fabric_card(fabric, current_run()->node, nic)) && card->pci_bus != bus)
		nic++;
	return card;
}

void path_fill_counter(const char *path, int fd)
{
	const int counter = fd >= 0 && current_run() ? counter_named(last_part(path)) : -1;
	const int saved_errno = errno;
	const int bus = counter >= 0 ? bus_behind(fd) : -1;
	const struct srdlab_fabric *fabric = bus >= 0 ? run_fabric() : NULL;
	const struct card *card = fabric ? card_on_bus(fabric->shared, bus) : NULL;
	const int value_fd = card ? memfd_create(last_part(path), MFD_CLOEXEC) : -1;

	if (value_fd >= 0) {
		dprintf(value_fd, "%lu\n", srdlab_counter(fabric, card->node, card->nic, counter));
		lseek(value_fd, 0, SEEK_SET);
		dup3(value_fd, fd, fcntl(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
		close(value_fd);
	}
	errno = saved_errno;
}
