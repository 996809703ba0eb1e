#include "nic/local/socket.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "nic/local/shared.h"
#include "util/map.h"

#define SOCKET_FLAGS (SOCK_NONBLOCK | SOCK_CLOEXEC)
#define SEALS (F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL)
#define MAX_DISCARDED 64

/* A child of fork() closes all our sockets. If it kept them, nobody would see a hang-up when its parent dies. */
static pthread_mutex_t sockets_lock = PTHREAD_MUTEX_INITIALIZER;
static struct srd_map sockets; /* from a descriptor to itself plus 1 */

static void lock_sockets(void)
{
	pthread_mutex_lock(&sockets_lock);
}

static void unlock_sockets(void)
{
	pthread_mutex_unlock(&sockets_lock);
}

static void close_inherited(void *fd_plus_1)
{
	close((int)((uintptr_t)fd_plus_1 - 1));
}

static void after_fork_in_child(void)
{
	srd_map_clear(&sockets, close_inherited);
	unlock_sockets();
}

static void watch_forks(void)
{
	pthread_atfork(lock_sockets, unlock_sockets, after_fork_in_child);
}

/* A new socket, or with a listener the next that has connected to it. */
static int open_socket(int listener)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int fd;

	pthread_once(&once, watch_forks);
	lock_sockets();
	fd = listener < 0 ? socket(AF_UNIX, SOCK_SEQPACKET | SOCKET_FLAGS, 0) :
			    accept4(listener, NULL, NULL, SOCKET_FLAGS);
	if (fd < 0)
		fd = -errno;
	else /* without memory for the entry, a child merely keeps the socket */
		srd_map_put(&sockets, fd, as_pointer(fd + 1ULL));
	unlock_sockets();
	return fd;
}

void srd_socket_close(int fd)
{
	lock_sockets();
	srd_map_take(&sockets, fd);
	if (!sockets.count)
		srd_map_clear(&sockets, NULL);
	/* A child of vfork() or clone() may still have the socket. */
	shutdown(fd, SHUT_RDWR);
	close(fd);
	unlock_sockets();
}

static int close_with(int fd, int error)
{
	srd_socket_close(fd);
	return error;
}

/* A new descriptor is the lowest that is free. */
bool srd_socket_fds_are_scarce(int fd)
{
	struct rlimit limit;

	return !getrlimit(RLIMIT_NOFILE, &limit) && (rlim_t)fd >= limit.rlim_cur - limit.rlim_cur / 4;
}

static socklen_t name_of(const struct srd_local_address *address, uint32_t mtu, struct sockaddr_un *name)
{
	char gid[INET6_ADDRSTRLEN];

	*name = (struct sockaddr_un){ .sun_family = AF_UNIX };
	inet_ntop(AF_INET6, &address->gid, gid, sizeof(gid));
	return offsetof(struct sockaddr_un, sun_path) + 1 +
	       snprintf(name->sun_path + 1, sizeof(name->sun_path) - 1, "srd%d/%u/%s/%u/%u", SRD_LOCAL_VERSION, mtu,
			gid, address->qpn, address->qkey);
}

/* The abstract namespace has no permissions, so each end asks the kernel who the other is. */
static bool is_our_user(int fd, pid_t *pid)
{
	struct ucred other;

	if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &other, &(socklen_t){ sizeof(other) }))
		return false;
	*pid = other.pid;
	return other.uid == geteuid();
}

int srd_socket_listen(const struct srd_local_address *address, uint32_t mtu)
{
	struct sockaddr_un name;
	const socklen_t size = name_of(address, mtu, &name);
	const int fd = open_socket(-1);

	if (fd < 0)
		return fd;
	if (srd_socket_fds_are_scarce(fd))
		return close_with(fd, -EMFILE);
	return bind(fd, (struct sockaddr *)&name, size) || listen(fd, SOMAXCONN) ? close_with(fd, -errno) : fd;
}

int srd_socket_connect(const struct srd_local_address *address, uint32_t mtu)
{
	struct sockaddr_un name;
	const socklen_t size = name_of(address, mtu, &name);
	const int fd = open_socket(-1);

	if (fd < 0)
		return fd;
	if (srd_socket_fds_are_scarce(fd))
		return close_with(fd, -EMFILE);
	if (connect(fd, (struct sockaddr *)&name, size))
		return close_with(fd, -errno);
	return is_our_user(fd, &(pid_t){ 0 }) ? fd : close_with(fd, -EACCES);
}

int srd_socket_accept(int listener, pid_t *pid)
{
	const int fd = open_socket(listener);

	return fd < 0 || is_our_user(fd, pid) ? fd : close_with(fd, -EACCES);
}

bool srd_socket_has_hung_up(int fd)
{
	struct pollfd state = { .fd = fd, .events = POLLRDHUP };

	return poll(&state, 1, 0) > 0;
}

void srd_socket_send_byte(int fd)
{
	send(fd, "", 1, MSG_NOSIGNAL);
}

void srd_socket_discard_input(int fd)
{
	for (int count = 0; count < MAX_DISCARDED && recv(fd, &(char){ 0 }, 1, 0) > 0; count++)
		;
}

static int map(int memory_fd, size_t size, void **memory)
{
	void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);

	if (start == MAP_FAILED)
		return errno == ENOMEM || errno == EAGAIN ? -ENOMEM : -EPIPE;
	madvise(start, size, MADV_DONTFORK);
	*memory = start;
	return 0;
}

int srd_shared_memory_create(size_t size, void **memory)
{
	struct rlimit limit;
	int fd, error;

	/* ftruncate() would raise SIGXFSZ. */
	if (!getrlimit(RLIMIT_FSIZE, &limit) && limit.rlim_cur < size)
		return -EFBIG;
	fd = memfd_create("srd-local", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (fd < 0)
		return -errno;
	error = ftruncate(fd, (off_t)size) || fcntl(fd, F_ADD_SEALS, SEALS) ? -errno : map(fd, size, memory);
	if (error)
		close(fd);
	return error ?: fd;
}

/* Memory that can shrink would raise SIGBUS. */
static bool is_safe_to_map(int memory_fd, size_t size)
{
	const int seals = fcntl(memory_fd, F_GET_SEALS);
	struct stat status;

	return seals >= 0 && (seals & SEALS) == SEALS && !fstat(memory_fd, &status) && (size_t)status.st_size == size;
}

union one_fd {
	struct cmsghdr header;
	char bytes[CMSG_SPACE(sizeof(int))];
};

int srd_socket_send_memory(int fd, const void *message, size_t size, int memory_fd)
{
	union one_fd control = { .bytes = { 0 } };
	const struct msghdr header = { .msg_iov = &(struct iovec){ (void *)message, size },
				       .msg_iovlen = 1,
				       .msg_control = &control,
				       .msg_controllen = sizeof(control) };

	control.header = (struct cmsghdr){ .cmsg_len = CMSG_LEN(sizeof(int)),
					   .cmsg_level = SOL_SOCKET,
					   .cmsg_type = SCM_RIGHTS };
	memcpy(CMSG_DATA(&control.header), &memory_fd, sizeof(memory_fd));
	return sendmsg(fd, &header, MSG_NOSIGNAL) < 0 ? -errno : 0;
}

/* The message is only peeked at until its memory is mapped, since the kernel drops a descriptor that it cannot pass. */
int srd_socket_receive_memory(int fd, void *message, size_t size, size_t memory_size, void **memory)
{
	union one_fd control;
	struct msghdr header = { .msg_iov = &(struct iovec){ message, size },
				 .msg_iovlen = 1,
				 .msg_control = &control,
				 .msg_controllen = CMSG_LEN(sizeof(int)) };
	const ssize_t length = recvmsg(fd, &header, MSG_PEEK | MSG_TRUNC | MSG_CMSG_CLOEXEC);
	int memory_fd, error;

	if (length < 0)
		return errno == EAGAIN || errno == ENOMEM ? -errno : -EPIPE;
	if (!CMSG_FIRSTHDR(&header) || control.header.cmsg_type != SCM_RIGHTS)
		return header.msg_flags & MSG_CTRUNC ? -EMFILE : -EPIPE;
	memcpy(&memory_fd, CMSG_DATA(&control.header), sizeof(memory_fd));
	error = (size_t)length == size && is_safe_to_map(memory_fd, memory_size) ? map(memory_fd, memory_size, memory) :
										   -EPIPE;
	close(memory_fd);
	if (!error)
		recv(fd, &(char){ 0 }, 1, 0);
	return error;
}
