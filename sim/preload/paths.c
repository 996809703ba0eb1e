#include "preload/paths.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "preload/numa.h"
#include "preload/run.h"

/* A card's name is rdmap followed by its PCI bus number. */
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

static const char *const instance_prefixes[] = {
	"/sys/devices/system/node",
	"/sys/devices/system/cpu",
	"/sys/bus/node/devices",
	"/sys/bus/cpu/devices",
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

static bool is_redirected(const char *path)
{
	for (size_t i = 0; i < ARRAY_SIZE(prefixes); i++)
		if (after_prefix(path, prefixes[i]))
			return sim_run_get();
	for (size_t i = 0; i < ARRAY_SIZE(instance_prefixes); i++)
		if (after_prefix(path, instance_prefixes[i]))
			return sim_numa_node_count();
	return false;
}

const char *sim_path_redirect(const char *path, char buffer[PATH_MAX])
{
	if (!path || !is_redirected(path))
		return path;
	return snprintf(buffer, PATH_MAX, "%s%s", sim_run_get()->root, path) < PATH_MAX ? buffer : path;
}

void sim_path_restore(char *path)
{
	const char *rest = path && sim_run_get() ? after_prefix(path, sim_run_get()->root) : NULL;

	if (rest && (after_prefix(rest, "/sys/") || after_prefix(rest, "/dev/")))
		memmove(path, rest, strlen(rest) + 1);
}

int sim_path_uverbs_number(const char *path)
{
	const char *digits = path ? after_prefix(path, "/dev/infiniband/uverbs") : NULL;
	char *end;
	unsigned long number;

	if (!digits || !*digits || !sim_run_get())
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

/* The PCI bus of the card that fd's file belongs to, or -1. Asks /proc, since the program may have used any path. */
static int bus_behind(int fd)
{
	char link[32], target[PATH_MAX] = "";
	const char *rest;

	snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	if (readlink(link, target, sizeof(target) - 1) < 0)
		return -1;
	sim_path_restore(target);
	rest = after_prefix(target, "/sys/devices/pci" PCI_DOMAIN_TEXT ":") ? strstr(target, CARD_FOLDER) : NULL;
	return rest ? (int)strtoul(rest + strlen(CARD_FOLDER), NULL, 10) : -1;
}

static const struct card *card_on_bus(struct model *model, int bus)
{
	const struct card *card;
	uint32_t nic = 0;

	while ((card = sim_card_at(model, sim_run_get()->node, nic)) && card->pci_bus != bus)
		nic++;
	return card;
}

void sim_path_replace_file(int fd, int replacement)
{
	lseek(replacement, 0, SEEK_SET);
	dup3(replacement, fd, fcntl(fd, F_GETFD) & FD_CLOEXEC ? O_CLOEXEC : 0);
	close(replacement);
}

void sim_path_fill_counter(const char *path, int fd)
{
	const int counter = fd >= 0 && sim_run_get() ? counter_named(last_part(path)) : -1;
	const int saved_errno = errno;
	const int bus = counter >= 0 ? bus_behind(fd) : -1;
	struct model *model = bus >= 0 ? sim_run_model() : NULL;
	const struct card *card = model ? card_on_bus(model, bus) : NULL;
	const int value_fd = card ? memfd_create(last_part(path), MFD_CLOEXEC) : -1;

	if (value_fd >= 0) {
		dprintf(value_fd, "%lu\n", sim_counter_value(model, card, counter));
		sim_path_replace_file(fd, value_fd);
	}
	errno = saved_errno;
}
