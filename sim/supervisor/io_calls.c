/* The calls on descriptors. The schedule sees those on the run's own pipes, sockets and event descriptors. */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/major.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

#include "supervisor/calls.h"
#include "supervisor/timers.h"

#define PTY_MASTER "/dev/ptmx"
#define MINOR_RANDOM 8
#define MINOR_URANDOM 9

/* The details of a transfer. */
#define READS 0x1
#define WRITES 0x2
#define BY_BUFFER 0x10
#define BY_IOVEC 0x20
#define BY_MSGHDR 0x40
#define FLAGS_AT(index) ((index) << 8)

/* A file of which the supervisor has to remember something. */
struct known_file {
	struct known_file *next;
	dev_t device;
	ino_t inode;
	bool is_inherited;
	uint64_t timeout_ns[2]; /* SO_RCVTIMEO and SO_SNDTIMEO; 0 for none */
};

static struct known_file *known_files;

static struct known_file *find(const struct stat *status)
{
	struct known_file *file = known_files;

	while (file && (file->device != status->st_dev || file->inode != status->st_ino))
		file = file->next;
	return file;
}

/* NULL for want of memory. */
static struct known_file *find_or_add(const struct stat *status)
{
	struct known_file *file = find(status);

	if (!file && (file = malloc(sizeof(*file)))) {
		*file = (struct known_file){ .next = known_files, .device = status->st_dev, .inode = status->st_ino };
		known_files = file;
	}
	return file;
}

void sim_io_note_inherited(const struct thread *thread)
{
	char path[sizeof("/proc/4294967295/fd")];
	const struct dirent *entry;
	struct known_file *file;
	struct stat status;
	DIR *folder;

	snprintf(path, sizeof(path), "/proc/%d/fd", thread->tid);
	folder = opendir(path);
	while (folder && (entry = readdir(folder)))
		if (*entry->d_name != '.' && !fstatat(dirfd(folder), entry->d_name, &status, 0) &&
		    (file = find_or_add(&status)))
			file->is_inherited = true;
	if (folder)
		closedir(folder);
}

static bool is_memory_device(const struct stat *status)
{
	return S_ISCHR(status->st_mode) && major(status->st_rdev) == MEM_MAJOR;
}

/* An eventfd and its like have no type. */
static bool may_block(const struct stat *status)
{
	return !S_ISREG(status->st_mode) && !S_ISDIR(status->st_mode) && !S_ISBLK(status->st_mode) &&
	       !is_memory_device(status);
}

/* The part of the caller's buffers that follows the first offset bytes, up to the end of that buffer. */
static struct iovec piece_after(const struct thread *thread, uint64_t offset)
{
	const uint64_t detail = thread->call.rule->detail;
	struct msghdr message = { .msg_iov = as_pointer(sim_argument(thread, 1)),
				  .msg_iovlen = sim_argument(thread, 2) };
	struct iovec piece = { message.msg_iov, message.msg_iovlen };

	if (detail & BY_BUFFER)
		message.msg_iovlen = 1;
	else if (!(detail & BY_IOVEC) &&
		 !(detail & BY_MSGHDR && sim_tracee_read(thread, sim_argument(thread, 1), &message, sizeof(message))))
		message.msg_iovlen = 0;
	for (size_t i = 0; i < message.msg_iovlen; i++, offset -= piece.iov_len) {
		if (!(detail & BY_BUFFER) &&
		    !sim_tracee_read(thread, (uintptr_t)(message.msg_iov + i), &piece, sizeof(piece)))
			break;
		if (offset < piece.iov_len)
			return (struct iovec){ (char *)piece.iov_base + offset, piece.iov_len - offset };
	}
	return (struct iovec){ 0 };
}

static uint64_t message_flags(const struct thread *thread)
{
	const int index = (int)(thread->call.rule->detail >> 8);

	return index ? sim_argument(thread, index) : 0;
}

static void continue_transfer(struct thread *thread)
{
	const struct iovec piece = piece_after(thread, thread->call.transferred);
	const uint64_t detail = thread->call.rule->detail;

	sim_call_substitute(thread,
			    detail & READS ? SYS_recvfrom :
			    detail >> 8	   ? SYS_sendto :
					     SYS_write,
			    (uint64_t[6]){ sim_argument(thread, 0), (uintptr_t)piece.iov_base, piece.iov_len,
					   message_flags(thread) });
}

static enum handling enter_transfer(struct thread *thread)
{
	struct call *call = &thread->call;
	const bool writes = call->rule->detail & WRITES;
	const int fd = (int)sim_argument(thread, 0);
	const struct known_file *file;
	struct stat status;

	if (call->transferred)
		continue_transfer(thread);
	if (call->is_retry)
		return CALL_TRY;
	if (!sim_tracee_stat(thread, fd, &status))
		return CALL_PASS;
	call->is_random_source = !writes && is_memory_device(&status) &&
				 (minor(status.st_rdev) == MINOR_RANDOM || minor(status.st_rdev) == MINOR_URANDOM);
	if (!may_block(&status))
		return call->is_random_source ? CALL_RUN : CALL_PASS;
	file = find(&status);
	call->awaits_outside = (file && file->is_inherited) || S_ISCHR(status.st_mode);
	/* Whoever reads the run's output may be slow, and the whole run then waits. */
	if (call->awaits_outside && writes)
		return CALL_PASS;
	if (file && file->timeout_ns[writes])
		call->deadline_ns = sim_world_after_ns(file->timeout_ns[writes]);
	call->timeout_result = -EAGAIN;
	return CALL_TRY;
}

/* Whether the kernel, left to block, would have gone on with this call. */
static bool is_unfinished(const struct thread *thread)
{
	const uint64_t flags = message_flags(thread);

	return (thread->call.rule->detail & WRITES || (flags & (MSG_WAITALL | MSG_PEEK)) == MSG_WAITALL) &&
	       !(flags & MSG_DONTWAIT) && piece_after(thread, thread->call.transferred).iov_len &&
	       !(sim_tracee_descriptor_number(thread, (int)sim_argument(thread, 0), "flags:", 8) & O_NONBLOCK);
}

static void fill_randomly(struct thread *thread)
{
	struct iovec piece;

	for (long done = 0; done < thread->call.result && (piece = piece_after(thread, done)).iov_len;
	     done += (long)piece.iov_len)
		sim_random_fill(thread, (uintptr_t)piece.iov_base,
				MIN(piece.iov_len, (size_t)(thread->call.result - done)));
}

static enum ending leave_timerfd(struct thread *thread)
{
	if (thread->call.result == sizeof(uint64_t)) {
		const uint64_t count = sim_timers_take_expirations(thread->group, (int)sim_argument(thread, 0));
		struct iovec piece;

		for (size_t done = 0; count && done < sizeof(count) && (piece = piece_after(thread, done)).iov_len;
		     done += piece.iov_len)
			sim_tracee_write(thread, (uintptr_t)piece.iov_base, (const char *)&count + done,
					 MIN(piece.iov_len, sizeof(count) - done));
	}
	/* A timerfd that is read at each expiry would otherwise look like progress for ever. */
	return sim_call_point(thread, COST_CALL);
}

static enum ending leave_transfer(struct thread *thread)
{
	struct call *call = &thread->call;

	if (call->is_random_source) {
		fill_randomly(thread);
		return ENDING_NONE;
	}
	if (sim_call_would_block(call)) {
		enum ending ending;

		call->timeout_result = call->transferred ? (long)call->transferred : -EAGAIN;
		ending = sim_call_wait(thread, WAIT_EFFECT);
		/* An interrupted connect() has connected all the same. */
		sim_world.effects += call->rule->number == SYS_connect && !call->is_retry;
		return ending;
	}
	if (call->result == -EAGAIN)
		return sim_call_point(thread, COST_EMPTY_POLL);
	if (call->result > 0 && call->awaits_outside)
		sim_launcher_warn(thread, "input came from outside the run");
	if (call->result > 0) {
		call->transferred += call->result;
		if (is_unfinished(thread)) {
			call->result = -ERESTARTSYS;
			thread->wait = WAIT_EFFECT;
			sim_call_had_effect(thread);
			return ENDING_BLOCKED;
		}
	}
	if (call->transferred)
		call->result = (long)call->transferred;
	if (sim_timers_own(thread->group, (int)sim_argument(thread, 0)))
		return leave_timerfd(thread);
	return sim_call_had_effect(thread);
}

static enum handling enter_close(struct thread *thread)
{
	const int fd = (int)sim_argument(thread, 0);
	struct stat status;

	sim_timers_close(thread->group, fd);
	if (!sim_tracee_stat(thread, fd, &status))
		return CALL_PASS;
	if (find(&status) && find(&status)->is_inherited)
		return CALL_PASS;
	sim_world.effects += sim_world.uses_file_locks;
	return may_block(&status) ? CALL_RUN : CALL_PASS;
}

static enum ending leave_listen(struct thread *thread)
{
	/* The client of a pair starts here. */
	sim_world.must_pause = true;
	sim_call_had_effect(thread);
	return ENDING_PREEMPTED;
}

static enum ending leave_socket(struct thread *thread)
{
	const int domain = (int)sim_argument(thread, 0);
	const int type = (int)sim_argument(thread, 1) & ~(SOCK_NONBLOCK | SOCK_CLOEXEC);

	if (thread->call.result >= 0 && (domain == AF_INET || domain == AF_INET6) && type == SOCK_STREAM)
		thread->new_tcp_socket = (int)thread->call.result;
	return ENDING_NONE;
}

static enum ending leave_setsockopt(struct thread *thread)
{
	const int option = (int)sim_argument(thread, 2);
	struct known_file *file;
	struct stat status;

	if (!thread->call.result && sim_argument(thread, 1) == SOL_SOCKET &&
	    (option == SO_RCVTIMEO || option == SO_SNDTIMEO) &&
	    sim_tracee_stat(thread, (int)sim_argument(thread, 0), &status) && (file = find_or_add(&status)))
		sim_call_read_time(thread, sim_argument(thread, 3), true, &file->timeout_ns[option == SO_SNDTIMEO]);
	return ENDING_NONE;
}

static enum ending leave_epoll_ctl(struct thread *thread)
{
	sim_world.effects++;
	return ENDING_NONE;
}

/* A pseudo-terminal passes its bytes on in a kernel thread. Launchers use pipes where there is none. */
static enum handling enter_open(struct thread *thread)
{
	char path[sizeof(PTY_MASTER)];

	if (sim_tracee_read(thread, sim_argument(thread, 1), path, sizeof(path)) &&
	    !memcmp(path, PTY_MASTER, sizeof(path)))
		return sim_call_answer(thread, -ENOENT);
	return sim_argument(thread, 2) & O_EXCL ? CALL_RUN : CALL_PASS;
}

static enum ending leave_create(struct thread *thread)
{
	thread->is_choosing_name = thread->call.result == -EEXIST;
	return ENDING_NONE;
}

#define TRANSFER(name, detail) \
	{ \
		SYS_##name, enter_transfer, leave_transfer, detail \
	}

const struct call_rule sim_io_rules[] = {
	TRANSFER(read, READS | BY_BUFFER),
	TRANSFER(write, WRITES | BY_BUFFER),
	TRANSFER(readv, READS | BY_IOVEC),
	TRANSFER(writev, WRITES | BY_IOVEC),
	TRANSFER(recvfrom, READS | BY_BUFFER | FLAGS_AT(3)),
	TRANSFER(sendto, WRITES | BY_BUFFER | FLAGS_AT(3)),
	TRANSFER(recvmsg, READS | BY_MSGHDR | FLAGS_AT(2)),
	TRANSFER(sendmsg, WRITES | BY_MSGHDR | FLAGS_AT(2)),
	TRANSFER(recvmmsg, READS),
	TRANSFER(sendmmsg, WRITES),
	TRANSFER(sendfile, WRITES),
	TRANSFER(accept, READS),
	TRANSFER(accept4, READS),
	TRANSFER(connect, WRITES),
	{ SYS_close, enter_close, sim_call_had_effect, 0 },
	{ SYS_dup2, sim_call_run, sim_call_had_effect, 0 },
	{ SYS_dup3, sim_call_run, sim_call_had_effect, 0 },
	{ SYS_shutdown, sim_call_run, sim_call_had_effect, 0 },
	{ SYS_epoll_ctl, sim_call_run, leave_epoll_ctl, 0 },
	{ SYS_listen, sim_call_run, leave_listen, 0 },
	{ SYS_socket, sim_call_run, leave_socket, 0 },
	{ SYS_setsockopt, sim_call_run, leave_setsockopt, 0 },
	{ SYS_openat, enter_open, leave_create, 0 },
	{ SYS_mkdir, sim_call_run, leave_create, 0 },
	{ 0 },
};
