/*
 * libc's file calls. On 64-bit systems a name with 64 in it is the same function, and the names with underscores are
 * what fortified builds and older glibc headers turn calls into.
 */
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "preload/driver.h"
#include "preload/numa.h"
#include "preload/open_mpi.h"
#include "preload/paths.h"
#include "preload/symbols.h"
#include "util/hook.h"

#define ALIAS(name, target) __asm__(".globl " #name "\n.type " #name ", %function\n.set " #name ", " #target)

/* Opening */

static int open_at(int directory, const char *path, int flags, mode_t mode)
{
	const int nic = sim_path_uverbs_number(path);
	int fd;

	if (nic >= 0 && !(flags & (O_PATH | O_DIRECTORY)))
		return sim_driver_open(nic, flags);
	fd = NEXT(openat)(directory, LOCATE(directory, path), flags, mode);
	sim_path_fill_counter(path, fd);
	return fd;
}

#define MODE_ARGUMENT(flags) \
	({ \
		va_list arguments; \
		va_start(arguments, flags); \
		const mode_t mode = __OPEN_NEEDS_MODE(flags) ? va_arg(arguments, mode_t) : 0; \
		va_end(arguments); \
		mode; \
	})

EXPORT int open(const char *path, int flags, ...)
{
	return open_at(AT_FDCWD, path, flags, MODE_ARGUMENT(flags));
}
ALIAS(open64, open);
ALIAS(__open_2, open);
ALIAS(__open64_2, open);

EXPORT int openat(int directory, const char *path, int flags, ...)
{
	return open_at(directory, path, flags, MODE_ARGUMENT(flags));
}
ALIAS(openat64, openat);
ALIAS(__openat_2, openat);
ALIAS(__openat64_2, openat);

EXPORT FILE *fopen(const char *path, const char *mode)
{
	FILE *stream = NEXT(fopen)(LOCATE(AT_FDCWD, path), mode);

	if (stream) {
		sim_path_fill_counter(path, fileno(stream));
		sim_numa_fill_status(path, fileno(stream));
	}
	return stream;
}
ALIAS(fopen64, fopen);

/* The device */

EXPORT int ioctl(int fd, unsigned long request, ...)
{
	struct uverbs_file *file = (uint32_t)request == RDMA_VERBS_IOCTL ? sim_uverbs_file_find(fd) : NULL;
	va_list arguments;
	void *argument;
	int result;

	va_start(arguments, request);
	argument = va_arg(arguments, void *);
	va_end(arguments);
	if (file && file->card)
		return sim_driver_ioctl(file, argument);
	result = NEXT(ioctl)(fd, request, argument);
	if (!result)
		sim_open_mpi_amend_ioctl(request, argument);
	return result;
}

EXPORT int close(int fd)
{
	struct uverbs_file *file = sim_uverbs_file_find(fd);

	if (file)
		sim_driver_close(file);
	return NEXT(close)(fd);
}

/* Status. These hooks ask the kernel, since glibc before 2.33 has no stat(), and later ones hide __xstat(). */

static int as_device(int result, int nic, struct stat *status)
{
	if (!result && nic >= 0) {
		status->st_mode = S_IFCHR | 0666;
		status->st_rdev = makedev(UVERBS_MAJOR, UVERBS_FIRST_MINOR + nic);
		status->st_size = 0;
	}
	return result;
}

EXPORT int fstat(int fd, struct stat *status)
{
	const struct uverbs_file *file = sim_uverbs_file_find(fd);

	return as_device((int)NEXT(syscall)(SYS_fstat, fd, status), file && file->card ? (int)file->card->nic : -1,
			 status);
}
ALIAS(fstat64, fstat);

EXPORT int fstatat(int directory, const char *path, struct stat *status, int flags)
{
	return as_device((int)NEXT(syscall)(SYS_newfstatat, directory, LOCATE(directory, path), status, flags),
			 sim_path_uverbs_number(path), status);
}
ALIAS(fstatat64, fstatat);

EXPORT int stat(const char *path, struct stat *status)
{
	return fstatat(AT_FDCWD, path, status, 0);
}
ALIAS(stat64, stat);

EXPORT int lstat(const char *path, struct stat *status)
{
	return fstatat(AT_FDCWD, path, status, AT_SYMLINK_NOFOLLOW);
}
ALIAS(lstat64, lstat);

EXPORT int statx(int directory, const char *path, int flags, unsigned int mask, struct statx *status)
{
	const int result = NEXT(statx)(directory, LOCATE(directory, path), flags, mask, status),
		  nic = sim_path_uverbs_number(path);

	if (!result && nic >= 0) {
		status->stx_mode = S_IFCHR | 0666;
		status->stx_rdev_major = UVERBS_MAJOR;
		status->stx_rdev_minor = UVERBS_FIRST_MINOR + nic;
	}
	return result;
}

/* Defines a call that glibc's headers no longer declare. */
#define UNDECLARED(type, name, parameters, call) \
	EXPORT type name parameters; \
	type name parameters \
	{ \
		return call; \
	}

/* ThreadSanitizer implements fstat() and its kin by these, so a call by the public name would go round for ever. */
#define OWN(name) static __typeof__(name) own_##name __attribute__((alias(#name), nothrow))
OWN(stat);
OWN(lstat);
OWN(fstat);
OWN(fstatat);

UNDECLARED(int, __xstat, (int version, const char *path, struct stat *status), own_stat(path, status))
UNDECLARED(int, __lxstat, (int version, const char *path, struct stat *status), own_lstat(path, status))
UNDECLARED(int, __fxstat, (int version, int fd, struct stat *status), own_fstat(fd, status))
UNDECLARED(int, __fxstatat, (int version, int directory, const char *path, struct stat *status, int flags),
	   own_fstatat(directory, path, status, flags))
ALIAS(__xstat64, __xstat);
ALIAS(__lxstat64, __lxstat);
ALIAS(__fxstat64, __fxstat);
ALIAS(__fxstatat64, __fxstatat);

/* Calls that only need their path redirected */

#define FORWARD(type, name, parameters, arguments) \
	EXPORT type name parameters \
	{ \
		return NEXT(name) arguments; /* NOLINT(bugprone-macro-parentheses) */ \
	}

FORWARD(int, access, (const char *path, int mode), (REDIRECT(path), mode))
FORWARD(int, euidaccess, (const char *path, int mode), (REDIRECT(path), mode))
FORWARD(int, faccessat, (int directory, const char *path, int mode, int flags),
	(directory, REDIRECT(path), mode, flags))
FORWARD(int, chdir, (const char *path), (REDIRECT(path)))
FORWARD(DIR *, opendir, (const char *path), (REDIRECT(path)))
FORWARD(int, scandir,
	(const char *path, struct dirent ***entries, int (*filter)(const struct dirent *),
	 int (*compare)(const struct dirent **, const struct dirent **)),
	(REDIRECT(path), entries, filter, compare))
FORWARD(ssize_t, readlink, (const char *path, char *target, size_t size), (REDIRECT(path), target, size))
FORWARD(ssize_t, readlinkat, (int directory, const char *path, char *target, size_t size),
	(directory, REDIRECT(path), target, size))
FORWARD(ssize_t, getxattr, (const char *path, const char *name, void *value, size_t size),
	(REDIRECT(path), name, value, size))
FORWARD(ssize_t, lgetxattr, (const char *path, const char *name, void *value, size_t size),
	(REDIRECT(path), name, value, size))
FORWARD(ssize_t, llistxattr, (const char *path, char *names, size_t size), (REDIRECT(path), names, size))
UNDECLARED(ssize_t, __readlink_chk, (const char *path, char *target, size_t size, size_t room),
	   readlink(path, target, MIN(size, room)))
ALIAS(eaccess, euidaccess);
ALIAS(scandir64, scandir);

/* Calls that also return paths */

EXPORT char *realpath(const char *path, char *resolved)
{
	resolved = NEXT_DEFAULT(realpath)(REDIRECT(path), resolved);
	sim_path_restore(resolved);
	return resolved;
}
UNDECLARED(char *, __realpath_chk, (const char *path, char *resolved, size_t room), realpath(path, resolved))

EXPORT char *canonicalize_file_name(const char *path)
{
	return realpath(path, NULL);
}

EXPORT int glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *found)
{
	const char *redirected = REDIRECT(pattern);
	const int result = NEXT_DEFAULT(glob)(redirected, flags, on_error, found);

	for (size_t i = 0; !result && redirected != pattern && i < found->gl_pathc; i++)
		sim_path_restore(found->gl_pathv[found->gl_offs + i]);
	return result;
}
ALIAS(glob64, glob);
