/*
 * A node's shared memory objects are removed with the node. libfabric and MPI leave them behind when they are killed,
 * so each one that the run creates is noted in the node's folder, as a link from its name to its inode number.
 */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "preload/run.h"
#include "util/hook.h"

static void note_creation(const char *name, int fd)
{
	char path[PATH_MAX], inode[24];
	struct stat status;

	if (fstat(fd, &status))
		return;
	snprintf(path, sizeof(path), "%s/shm.%s", sim_run_get()->root, name + strspn(name, "/"));
	snprintf(inode, sizeof(inode), "%lu", status.st_ino);
	/* An earlier object of this name is gone. If the note cannot be made, the object merely stays. */
	unlink(path);
	(void)!symlink(inode, path);
}

EXPORT int shm_open(const char *name, int flags, mode_t mode)
{
	const int saved_errno = errno;
	int fd;

	if (!(flags & O_CREAT) || !sim_run_get())
		return NEXT(shm_open)(name, flags, mode);
	/* Only an exclusive open tells a new object from one that was there already. */
	fd = NEXT(shm_open)(name, flags | O_EXCL, mode);
	if (fd < 0)
		return NEXT(shm_open)(name, flags, mode);
	note_creation(name, fd);
	errno = saved_errno;
	return fd;
}
