/* Gives each node a host name of its own, which resolves to loopback, and hides the host's real RDMA devices. */
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <linux/netlink.h>
#include <netdb.h>
#include <rdma/rdma_netlink.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "preload/run.h"
#include "util/hook.h"

#define HOST_PREFIX "srdlab-node"

EXPORT int uname(struct utsname *names)
{
	const int result = NEXT(uname)(names);

	if (!result && sim_run_get())
		snprintf(names->nodename, sizeof(names->nodename), HOST_PREFIX "%u", sim_run_get()->node);
	return result;
}

EXPORT int gethostname(char *name, size_t size)
{
	struct utsname names;

	if (uname(&names))
		return -1;
	if ((size_t)snprintf(name, size, "%s", names.nodename) < size)
		return 0;
	errno = ENAMETOOLONG;
	return -1;
}

EXPORT int __gethostname_chk(char *name, size_t size, size_t room);

int __gethostname_chk(char *name, size_t size, size_t room)
{
	return gethostname(name, MIN(size, room));
}

static const char *resolve(const char *host)
{
	return host && sim_run_get() && !strncmp(host, HOST_PREFIX, strlen(HOST_PREFIX)) ? "127.0.0.1" : host;
}

EXPORT int getaddrinfo(const char *host, const char *service, const struct addrinfo *hints, struct addrinfo **result)
{
	return NEXT(getaddrinfo)(resolve(host), service, hints, result);
}

EXPORT struct hostent *gethostbyname(const char *host)
{
	return NEXT(gethostbyname)(resolve(host));
}

EXPORT int gethostbyname_r(const char *host, struct hostent *entry, char *buffer, size_t size, struct hostent **result,
			   int *error)
{
	return NEXT(gethostbyname_r)(resolve(host), entry, buffer, size, result, error);
}

/*
 * RDMA netlink. The program gets a netlink socket with no kernel behind it, on which a request fails. libibverbs then
 * lists devices from sysfs.
 */
EXPORT int socket(int domain, int type, int protocol)
{
	const bool is_rdma = domain == AF_NETLINK && protocol == NETLINK_RDMA && sim_run_get();

	return NEXT(socket)(domain, type, is_rdma ? NETLINK_USERSOCK : protocol);
}

static const struct nlmsghdr *rdma_system_query(int fd, const struct msghdr *message)
{
	const struct sockaddr_nl *target;
	const struct nlmsghdr *request;
	int protocol;

	if (!message || !message->msg_name || message->msg_namelen != sizeof(*target) || !sim_run_get())
		return NULL;
	target = message->msg_name;
	if (target->nl_family != AF_NETLINK || target->nl_pid || message->msg_iovlen != 1 ||
	    message->msg_iov->iov_len < sizeof(*request))
		return NULL;
	if (getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){ sizeof(protocol) }) ||
	    protocol != NETLINK_USERSOCK)
		return NULL;
	request = message->msg_iov->iov_base;
	return request->nlmsg_type == RDMA_NL_GET_TYPE(RDMA_NL_NLDEV, RDMA_NLDEV_CMD_SYS_GET) ? request : NULL;
}

static int answer_copy_on_fork(int fd, const struct nlmsghdr *request)
{
	struct sockaddr_nl self;
	const struct {
		struct nlmsghdr header;
		struct nlattr attribute;
		uint8_t value[NLA_ALIGNTO];
	} reply = {
		.header = { .nlmsg_len = sizeof(reply),
			    .nlmsg_type = request->nlmsg_type,
			    .nlmsg_seq = request->nlmsg_seq },
		.attribute = { .nla_len = NLA_HDRLEN + 1, .nla_type = RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK },
		.value = { true },
	};

	if (getsockname(fd, (struct sockaddr *)&self, &(socklen_t){ sizeof(self) }))
		return -1;
	return sendto(fd, &reply, sizeof(reply), 0, (struct sockaddr *)&self, sizeof(self)) < 0 ? -1 : 0;
}

/*
 * One request is answered: whether fork() is safe with registered memory. A program that finds ibv_is_fork_initialized
 * by dlsym on libibverbs bypasses the hook in driver.c, and must get the same answer.
 */
EXPORT ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	const struct nlmsghdr *query = rdma_system_query(fd, message);

	if (!query)
		return NEXT(sendmsg)(fd, message, flags);
	return answer_copy_on_fork(fd, query) ? -1 : (ssize_t)message->msg_iov->iov_len;
}
