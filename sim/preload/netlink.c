/*
 * RDMA netlink, by which libibverbs and the rdma tool list devices. The host's would show the host's devices, so the
 * program gets a NETLINK_USERSOCK socket instead. The kernel refuses what that socket sends to it; the hooks then send
 * the replies from the socket to itself.
 */
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_netlink.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/sysmacros.h>

#include "device/reset.h"
#include "preload/driver.h"
#include "preload/run.h"
#include "util/hook.h"

#define MAX_REQUEST 1024
#define MAX_REPLY 4096
#define ONLY_PORT 1
#define PHYS_STATE_LINK_UP 5
#define KERNEL_NODE_UNSPECIFIED 7
#define EFA_ABI_VERSION 1

struct exchange {
	int fd;
	struct sockaddr_nl self;
	const struct nlmsghdr *request;
	struct model *model;
	union {
		struct nlmsghdr header;
		char bytes[MAX_REPLY];
	} reply;
};

/* Attributes */

/* The payload of the request's attribute, or NULL if there is none of at least that size. */
static const void *attribute(const struct exchange *exchange, uint16_t type, size_t size)
{
	const char *request = (const char *)exchange->request;

	for (size_t offset = NLMSG_HDRLEN; offset + NLA_HDRLEN <= exchange->request->nlmsg_len;) {
		const struct nlattr *each = (const struct nlattr *)(request + offset);

		if (each->nla_len < NLA_HDRLEN || offset + each->nla_len > exchange->request->nlmsg_len)
			break;
		if (each->nla_type == type && each->nla_len >= NLA_HDRLEN + size)
			return each + 1;
		offset += NLA_ALIGN(each->nla_len);
	}
	return NULL;
}

static char *reply_end(struct exchange *exchange)
{
	return exchange->reply.bytes + exchange->reply.header.nlmsg_len;
}

static void append(struct exchange *exchange, const void *bytes, size_t size)
{
	assert(exchange->reply.header.nlmsg_len + NLA_ALIGN(size) <= MAX_REPLY);
	memset(mempcpy(reply_end(exchange), bytes, size), 0, NLA_ALIGN(size) - size);
	exchange->reply.header.nlmsg_len += NLA_ALIGN(size);
}

static struct nlattr *put(struct exchange *exchange, uint16_t type, const void *payload, size_t size)
{
	struct nlattr *head = (struct nlattr *)reply_end(exchange);

	append(exchange, &(struct nlattr){ NLA_HDRLEN + size, type }, NLA_HDRLEN);
	append(exchange, payload, size);
	return head;
}

#define PUT(exchange, type, c_type, value) put(exchange, type, &(c_type){ value }, sizeof(c_type))

static void put_string(struct exchange *exchange, uint16_t type, const char *text)
{
	put(exchange, type, text, strlen(text) + 1);
}

static struct nlattr *begin_nest(struct exchange *exchange, uint16_t type)
{
	return put(exchange, type | NLA_F_NESTED, "", 0);
}

static void end_nest(struct exchange *exchange, struct nlattr *nest)
{
	nest->nla_len = reply_end(exchange) - (char *)nest;
}

/* What the replies say */

static void put_identity(struct exchange *exchange, const struct card *card)
{
	char name[IBV_SYSFS_NAME_MAX];

	snprintf(name, sizeof(name), "rdmap%us0", card->pci_bus);
	PUT(exchange, RDMA_NLDEV_ATTR_DEV_INDEX, uint32_t, card->nic);
	put_string(exchange, RDMA_NLDEV_ATTR_DEV_NAME, name);
	PUT(exchange, RDMA_NLDEV_ATTR_PORT_INDEX, uint32_t, ONLY_PORT);
}

static void put_device(struct exchange *exchange, const struct card *card)
{
	put_identity(exchange, card);
	PUT(exchange, RDMA_NLDEV_ATTR_CAP_FLAGS, uint64_t, 0);
	PUT(exchange, RDMA_NLDEV_ATTR_NODE_GUID, uint64_t, sim_card_guid(card));
	PUT(exchange, RDMA_NLDEV_ATTR_SYS_IMAGE_GUID, uint64_t, 0);
	PUT(exchange, RDMA_NLDEV_ATTR_DEV_NODE_TYPE, uint8_t, KERNEL_NODE_UNSPECIFIED);
	PUT(exchange, RDMA_NLDEV_ATTR_DEV_DIM, uint8_t, false);
}

static void put_port(struct exchange *exchange, const struct card *card)
{
	put_identity(exchange, card);
	PUT(exchange, RDMA_NLDEV_ATTR_PORT_STATE, uint8_t, IBV_PORT_ACTIVE);
	PUT(exchange, RDMA_NLDEV_ATTR_PORT_PHYS_STATE, uint8_t, PHYS_STATE_LINK_UP);
}

static void put_chardev(struct exchange *exchange, const struct card *card)
{
	char name[IBV_SYSFS_NAME_MAX];

	snprintf(name, sizeof(name), "uverbs%u", card->nic);
	PUT(exchange, RDMA_NLDEV_ATTR_UVERBS_DRIVER_ID, uint32_t, RDMA_DRIVER_EFA);
	PUT(exchange, RDMA_NLDEV_ATTR_CHARDEV, uint64_t, makedev(UVERBS_MAJOR, UVERBS_FIRST_MINOR + card->nic));
	PUT(exchange, RDMA_NLDEV_ATTR_CHARDEV_ABI, uint64_t, EFA_ABI_VERSION);
	put_string(exchange, RDMA_NLDEV_ATTR_CHARDEV_NAME, name);
}

static void put_port_counters(struct exchange *exchange, const struct card *card)
{
#define AS_NAME(name) #name,
	static const char *const names[] = { PORT_COUNTERS(AS_NAME) };
#undef AS_NAME
	struct nlattr *table;

	put_identity(exchange, card);
	table = begin_nest(exchange, RDMA_NLDEV_ATTR_STAT_HWCOUNTERS);
	for (size_t counter = 0; counter < ARRAY_SIZE(names); counter++) {
		struct nlattr *entry = begin_nest(exchange, RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY);

		put_string(exchange, RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_NAME, names[counter]);
		PUT(exchange, RDMA_NLDEV_ATTR_STAT_HWCOUNTER_ENTRY_VALUE, uint64_t,
		    sim_counter_value(exchange->model, card, counter));
		end_nest(exchange, entry);
	}
	end_nest(exchange, table);
}

static void put_system(struct exchange *exchange, const struct card *card)
{
	PUT(exchange, RDMA_NLDEV_SYS_ATTR_NETNS_MODE, uint8_t, true); /* shared among namespaces */
	PUT(exchange, RDMA_NLDEV_SYS_ATTR_COPY_ON_FORK, uint8_t, !card->profile.no_copy_on_fork);
}

/* Requests. The functions that answer one return 0 or an errno. */

typedef void put_function(struct exchange *exchange, const struct card *card);

static bool is_dump(const struct exchange *exchange)
{
	return (exchange->request->nlmsg_flags & NLM_F_DUMP) == NLM_F_DUMP;
}

static void begin_reply(struct exchange *exchange, uint16_t type, uint16_t flags)
{
	exchange->reply.header = (struct nlmsghdr){ .nlmsg_len = NLMSG_HDRLEN,
						    .nlmsg_type = type,
						    .nlmsg_flags = flags,
						    .nlmsg_seq = exchange->request->nlmsg_seq,
						    .nlmsg_pid = exchange->self.nl_pid };
}

/* As with the kernel's replies, one that does not fit the socket's buffer is lost. */
static void send_reply(struct exchange *exchange)
{
	sendto(exchange->fd, &exchange->reply, exchange->reply.header.nlmsg_len, MSG_DONTWAIT,
	       (struct sockaddr *)&exchange->self, sizeof(exchange->self));
}

static int describe(struct exchange *exchange, put_function *fill, const struct card *card)
{
	if (!card)
		return EINVAL;
	begin_reply(exchange, exchange->request->nlmsg_type, is_dump(exchange) ? NLM_F_MULTI : 0);
	fill(exchange, card);
	send_reply(exchange);
	return 0;
}

static const struct card *card_at(const struct exchange *exchange, uint32_t nic)
{
	return sim_card_at(exchange->model, sim_run_get()->node, nic);
}

/* NULL also while a fault has removed the card. */
static const struct card *present_card_at(const struct exchange *exchange, uint32_t nic)
{
	const struct card *card = card_at(exchange, nic);

	return card && !sim_card_removed_by(exchange->model, card) ? card : NULL;
}

static const struct card *requested_device(const struct exchange *exchange)
{
	const uint32_t *index = attribute(exchange, RDMA_NLDEV_ATTR_DEV_INDEX, sizeof(*index));

	return index ? present_card_at(exchange, *index) : NULL;
}

static const struct card *requested_port(const struct exchange *exchange)
{
	const uint32_t *port = attribute(exchange, RDMA_NLDEV_ATTR_PORT_INDEX, sizeof(*port));

	return is_dump(exchange) || (port && *port == ONLY_PORT) ? requested_device(exchange) : NULL;
}

static int dump_devices(struct exchange *exchange)
{
	for (uint32_t nic = 0; nic < exchange->model->nics; nic++)
		if (present_card_at(exchange, nic))
			describe(exchange, put_device, card_at(exchange, nic));
	return 0;
}

static int get_chardev(struct exchange *exchange)
{
	static const char uverbs[] = "uverbs";
	const char *type = attribute(exchange, RDMA_NLDEV_ATTR_CHARDEV_TYPE, sizeof(uverbs));

	if (!type || memcmp(type, uverbs, sizeof(uverbs)) != 0)
		return ENOENT;
	return describe(exchange, put_chardev, requested_device(exchange));
}

static int dispatch(struct exchange *exchange)
{
	if (RDMA_NL_GET_CLIENT(exchange->request->nlmsg_type) != RDMA_NL_NLDEV)
		return EINVAL;
	exchange->model = sim_run_model();
	if (!exchange->model)
		return errno;
	switch (RDMA_NL_GET_OP(exchange->request->nlmsg_type)) {
	case RDMA_NLDEV_CMD_GET:
		return is_dump(exchange) ? dump_devices(exchange) :
					   describe(exchange, put_device, requested_device(exchange));
	case RDMA_NLDEV_CMD_PORT_GET:
		return describe(exchange, put_port, requested_port(exchange));
	case RDMA_NLDEV_CMD_GET_CHARDEV:
		return get_chardev(exchange);
	case RDMA_NLDEV_CMD_SYS_GET:
		return describe(exchange, put_system, card_at(exchange, 0));
	case RDMA_NLDEV_CMD_STAT_GET:
		/* With this attribute the request is for counters of QPs or MRs, which EFA does not have. */
		if (attribute(exchange, RDMA_NLDEV_ATTR_STAT_RES, 0))
			return EOPNOTSUPP;
		return describe(exchange, put_port_counters, requested_port(exchange));
	default:
		return EOPNOTSUPP;
	}
}

static void answer(struct exchange *exchange)
{
	const int status = -dispatch(exchange);

	if (!status && is_dump(exchange)) {
		begin_reply(exchange, NLMSG_DONE, NLM_F_MULTI);
		append(exchange, &status, sizeof(status));
		send_reply(exchange);
	} else if (status || (exchange->request->nlmsg_flags & NLM_F_ACK)) {
		begin_reply(exchange, NLMSG_ERROR, NLM_F_CAPPED);
		append(exchange, &(struct nlmsgerr){ status, *exchange->request }, sizeof(struct nlmsgerr));
		send_reply(exchange);
	}
}

/* The hooks */

/* Whether a send that has just returned this result was meant for RDMA netlink. Keeps errno. */
static bool was_request(int fd, ssize_t result)
{
	int domain = 0, protocol = 0;

	if (result >= 0 || errno != ECONNREFUSED || !sim_run_get())
		return false;
	getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &(socklen_t){ sizeof(domain) });
	getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){ sizeof(protocol) });
	errno = ECONNREFUSED;
	return domain == AF_NETLINK && protocol == NETLINK_USERSOCK;
}

/* Answers each request of a datagram, and returns as send() does. Not inlined, to keep its buffers off other sends. */
static __attribute__((noinline)) ssize_t serve(int fd, const struct iovec *iov, size_t count)
{
	alignas(struct nlmsghdr) char datagram[MAX_REQUEST];
	struct exchange exchange = { .fd = fd, .request = (struct nlmsghdr *)datagram };
	ssize_t size = 0;

	for (size_t i = 0; i < count; i++) {
		if (iov[i].iov_len > sizeof(datagram) - size) {
			errno = EMSGSIZE;
			return -1;
		}
		memcpy(datagram + size, iov[i].iov_base, iov[i].iov_len);
		size += (ssize_t)iov[i].iov_len;
	}
	if (getsockname(fd, (struct sockaddr *)&exchange.self, &(socklen_t){ sizeof(exchange.self) }))
		return -1;
	exchange.self.nl_groups = 0;
	for (ssize_t left = size; NLMSG_OK(exchange.request, left);
	     exchange.request = NLMSG_NEXT(exchange.request, left))
		answer(&exchange);
	return size;
}

static bool is_for_kernel(const void *address)
{
	return !address || !((const struct sockaddr_nl *)address)->nl_pid;
}

EXPORT int socket(int domain, int type, int protocol)
{
	const bool is_rdma = domain == AF_NETLINK && protocol == NETLINK_RDMA && sim_run_get();

	return NEXT(socket)(domain, type, is_rdma ? NETLINK_USERSOCK : protocol);
}

EXPORT ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	const ssize_t result = NEXT(sendmsg)(fd, message, flags);

	if (!was_request(fd, result) || !is_for_kernel(message->msg_namelen ? message->msg_name : NULL))
		return result;
	return serve(fd, message->msg_iov, message->msg_iovlen);
}

EXPORT ssize_t sendto(int fd, const void *bytes, size_t size, int flags, __CONST_SOCKADDR_ARG address, socklen_t length)
{
	const ssize_t result = NEXT(sendto)(fd, bytes, size, flags, address, length);

	if (!was_request(fd, result) || !is_for_kernel(length ? address.__sockaddr__ : NULL))
		return result;
	return serve(fd, &(struct iovec){ (void *)bytes, size }, 1);
}

EXPORT ssize_t send(int fd, const void *bytes, size_t size, int flags)
{
	const ssize_t result = NEXT(send)(fd, bytes, size, flags);

	return was_request(fd, result) ? serve(fd, &(struct iovec){ (void *)bytes, size }, 1) : result;
}
