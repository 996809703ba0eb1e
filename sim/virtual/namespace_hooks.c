/*
 * A deterministic run has its own abstract sockets and shared memory objects. Providers name these after a card's GID,
 * which is the same in every deterministic run on the machine.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "preload/paths.h"
#include "preload/run.h"
#include "util/hook.h"
#include "virtual/virtual.h"

#define NAME_OFFSET (offsetof(struct sockaddr_un, sun_path) + 1)

/* The folder that the names belong to. A launcher may take two nodes for one host, and have them share memory. */
static const char *names_folder(char path[PATH_MAX])
{
	snprintf(path, PATH_MAX, sim_virtual.names_by_node ? "%s" : "%s/../node0", sim_run_get()->root);
	return path;
}

/* Scrambles an abstract name with the identity of that folder. A prefix would not fit before a long name. */
static const struct sockaddr *in_this_run(const struct sockaddr *address, socklen_t length, struct sockaddr_un *copy)
{
	char path[PATH_MAX];
	struct stat folder;

	if (!address || length <= NAME_OFFSET || length > sizeof(*copy) || address->sa_family != AF_UNIX)
		return address;
	memcpy(copy, address, length);
	if (copy->sun_path[0] || !sim_run_get() || stat(names_folder(path), &folder))
		return address;
	for (size_t i = 0; i < length - NAME_OFFSET; i++)
		((uint8_t *)copy)[NAME_OFFSET + i] ^= (uint8_t)mix(mix(folder.st_dev, folder.st_ino), i);
	return (const struct sockaddr *)copy;
}

EXPORT int bind(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
	struct sockaddr_un copy;

	address.__sockaddr__ = in_this_run(address.__sockaddr__, length, &copy);
	return NEXT(bind)(fd, address, length);
}

EXPORT int connect(int fd, __CONST_SOCKADDR_ARG address, socklen_t length)
{
	struct sockaddr_un copy;

	address.__sockaddr__ = in_this_run(address.__sockaddr__, length, &copy);
	return NEXT(connect)(fd, address, length);
}

/* srdlab/targets/model/folder.py removes the files that killed processes leave. */
static const char *object_path(const char *name, char path[PATH_MAX])
{
	const size_t length = strlen(names_folder(path));

	snprintf(path + length, PATH_MAX - length, "/shm-object.%s", name + strspn(name, "/"));
	return path;
}

/* libfabric's shm provider looks for a peer's object by its path, too. */
static bool find_object(const char *name, char path[PATH_MAX])
{
	const int saved_errno = errno;
	const bool found = !sim_virtual.names_by_node && sim_run_get() && !strchr(name, '/') &&
			   !access(object_path(name, path), F_OK);

	errno = saved_errno;
	return found;
}

__attribute__((constructor)) static void redirect_objects(void)
{
	sim_path_find_shm_object = find_object;
}

EXPORT int shm_open(const char *name, int flags, mode_t mode)
{
	char path[PATH_MAX];

	return sim_run_get() ? open(object_path(name, path), flags | O_CLOEXEC, mode) :
			       NEXT(shm_open)(name, flags, mode);
}

EXPORT int shm_unlink(const char *name)
{
	char path[PATH_MAX];

	return sim_run_get() ? unlink(object_path(name, path)) : NEXT(shm_unlink)(name);
}
