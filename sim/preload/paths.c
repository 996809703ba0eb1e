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
#include "util/hook.h"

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

/* The names of the files in which nodes differ. The launcher writes their overrides (targets/model/sysfs.py). */
static const char *const overridden_names[] = { "node_guid", "0" /* a GID */, "board_asset_tag" };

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

bool (*sim_path_find_shm_object)(const char *name, char path[PATH_MAX]);

const char *sim_path_redirect(const char *path, char buffer[PATH_MAX])
{
	const char *object = path && sim_path_find_shm_object ? after_prefix(path, "/dev/shm/") : NULL;

	if (object && sim_path_find_shm_object(object, buffer))
		return buffer;
	/* UCX, NCCL and others tell hosts apart by this, and use shared memory where it is the same. */
	if (path && !strcmp(path, "/proc/sys/kernel/random/boot_id") && sim_run_get())
		path = "/boot_id";
	else if (!path || !is_redirected(path))
		return path;
	return snprintf(buffer, PATH_MAX, "%s%s", sim_run_get()->root, path) < PATH_MAX ? buffer : path;
}

/* What follows the folder of any of the run's nodes, or NULL. A node's links may lead into another's sysfs. */
static const char *after_node_folder(const char *path)
{
	const char *root = sim_run_get()->root;
	const size_t length = strrchr(root, '/') - root + strlen("/node");

	return strncmp(path, root, length) ? NULL : path + length + strspn(path + length, "0123456789");
}

void sim_path_restore(char *path)
{
	const char *rest = path && sim_run_get() ? after_node_folder(path) : NULL;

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

/* The path by which programs know fd's file. Asks /proc, since the program may have used any path. */
static bool path_behind(int fd, char path[PATH_MAX])
{
	char link[32];
	ssize_t length;

	snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	length = readlink(link, path, PATH_MAX - 1);
	if (length < 0)
		return false;
	path[length] = '\0';
	sim_path_restore(path);
	return true;
}

/* The PCI bus of the card that fd's file belongs to, or -1. */
static int bus_behind(int fd)
{
	char path[PATH_MAX];
	const bool on_pci = path_behind(fd, path) && after_prefix(path, "/sys/devices/pci" PCI_DOMAIN_TEXT ":");
	const char *rest = on_pci ? strstr(path, CARD_FOLDER) : NULL;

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

static bool may_be_overridden(const char *path)
{
	for (size_t i = 0; i < ARRAY_SIZE(overridden_names); i++)
		if (!strcmp(last_part(path), overridden_names[i]))
			return true;
	return false;
}

/* An override's name is the file's path, with each slash made a '!'. */
static bool find_override(int fd, char override[PATH_MAX])
{
	char path[PATH_MAX];

	if (!path_behind(fd, path) || !after_prefix(path, "/sys/"))
		return false;
	for (char *slash = path; (slash = strchr(slash, '/'));)
		*slash = '!';
	return snprintf(override, PATH_MAX, "%s/%s", sim_run_get()->root, path) < PATH_MAX && !access(override, F_OK);
}

/* Not inlined, so that other files' calls do not take this much of a small stack. */
static __attribute__((noinline)) const char *overridden(int directory, const char *path, char buffer[PATH_MAX])
{
	const int saved_errno = errno;
	const int fd = NEXT(openat)(directory, path, O_PATH | O_NOFOLLOW | O_CLOEXEC);
	char override[PATH_MAX];

	if (fd >= 0) {
		if (find_override(fd, override))
			path = memcpy(buffer, override, strlen(override) + 1);
		close(fd);
	}
	errno = saved_errno;
	return path;
}

const char *sim_path_locate(int directory, const char *path, char buffer[PATH_MAX])
{
	path = sim_path_redirect(path, buffer);
	return path && sim_run_get() && may_be_overridden(path) ? overridden(directory, path, buffer) : path;
}
