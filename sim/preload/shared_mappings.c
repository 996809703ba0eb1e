/*
 * A note is a symlink in the run's folder, mapped/NODE.ACCESS.IDENTITY, to the object's name. ACCESS is r or w.
 * targets/model/shared_memory.py compares the nodes' notes.
 */
#include "preload/shared_mappings.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "preload/run.h"

#define MAX_IDENTITY 128
#define MAX_NAME 256
/* Past libc, in which a sanitizer or another library's hook may map memory in turn. */
#define RAW_CALL(name, ...) sim_raw_call(&(struct system_call){ .number = SYS_##name, .arguments = { __VA_ARGS__ } })

static void note(const char *identity, bool writable, const char *name)
{
	const struct run *run = sim_run_get();
	char path[MAX_RUN_PATH + MAX_IDENTITY + sizeof("/../mapped/4294967295.w.")];

	snprintf(path, sizeof(path), "%s/../mapped/%u.%c.%s", run->root, run->node, writable ? 'w' : 'r', identity);
	RAW_CALL(symlinkat, (uintptr_t)name, AT_FDCWD, (uintptr_t)path);
}

/* A file system reuses inode numbers, so the time of birth and the generation are part of a file's identity. */
static void note_file(int fd, bool writable)
{
	char link[32], identity[MAX_IDENTITY], name[MAX_NAME] = "?";
	struct statx status = { 0 };
	unsigned long generation = 0;
	long length;

	if (RAW_CALL(statx, fd, (uintptr_t) "", AT_EMPTY_PATH, STATX_TYPE | STATX_INO | STATX_BTIME,
		     (uintptr_t)&status) ||
	    !S_ISREG(status.stx_mode))
		return;
	RAW_CALL(ioctl, fd, FS_IOC_GETVERSION, (uintptr_t)&generation);
	snprintf(identity, sizeof(identity), "%08x.%08x.%016llx.%016llx.%08x.%016lx", status.stx_dev_major,
		 status.stx_dev_minor, status.stx_ino, status.stx_btime.tv_sec, status.stx_btime.tv_nsec, generation);
	snprintf(link, sizeof(link), "/proc/self/fd/%d", fd);
	length = RAW_CALL(readlinkat, AT_FDCWD, (uintptr_t)link, (uintptr_t)name, sizeof(name) - 1);
	name[MAX(length, 1)] = '\0';
	note(identity, writable, name);
}

/* Each IPC namespace numbers its own segments. */
static void note_segment(int id, bool writable)
{
	char identity[MAX_IDENTITY], name[MAX_NAME];
	struct statx namespace = { 0 };

	RAW_CALL(statx, AT_FDCWD, (uintptr_t) "/proc/self/ns/ipc", 0, STATX_INO, (uintptr_t) & namespace);
	snprintf(identity, sizeof(identity), "sysv.%016llx.%08x", namespace.stx_ino, id);
	snprintf(name, sizeof(name), "System V segment %d", id);
	note(identity, writable, name);
}

void sim_shared_mappings_note(const struct system_call *call)
{
	const uint64_t *arguments = call->arguments;
	const bool maps_file = call->number == SYS_mmap && (arguments[3] & (MAP_SHARED | MAP_ANONYMOUS)) == MAP_SHARED;
	const int saved_errno = errno;

	if (maps_file && sim_run_get())
		note_file((int)arguments[4], arguments[2] & PROT_WRITE);
	else if (call->number == SYS_shmat && sim_run_get())
		note_segment((int)arguments[0], !(arguments[2] & SHM_RDONLY));
	errno = saved_errno;
}
