/*
 * srdlab-transfer [-p PROVIDER] [-s BYTES] PORT [SERVER]: one message from a client to a server, checked byte for byte.
 *
 * The buffers are left unregistered, so the provider must register them itself to use RDMA. libfabric is loaded at run
 * time and asked for an old API version, so that one binary serves 1.x releases as well as 2.x.
 */
#include <arpa/inet.h>
#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_tagged.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define NEWEST_API FI_VERSION(1, 18)
#define TAG_GREETING 1
#define TAG_MESSAGE 2

static struct {
	__typeof__(&fi_version) fi_version;
	__typeof__(&fi_dupinfo) fi_dupinfo;
	__typeof__(&fi_getinfo) fi_getinfo;
	__typeof__(&fi_fabric) fi_fabric;
	__typeof__(&fi_strerror) fi_strerror;
} library;

struct link {
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;
	struct fid_cq *cq;
	struct fid_ep *ep;
	fi_addr_t peer;
	int socket;
};

__attribute__((noreturn)) static void fail(const char *what, const char *why)
{
	fprintf(stderr, "srdlab-transfer: %s: %s\n", what, why);
	exit(1);
}

static void check(const char *what, ssize_t result)
{
	if (result < 0)
		fail(what, library.fi_strerror((int)-result));
}

static void load_libfabric(void)
{
	void *handle = dlopen("libfabric.so.1", RTLD_NOW);

	if (!handle)
		fail("cannot load libfabric", dlerror());
#define LOAD(name) (library.name = dlsym(handle, #name))
	if (!LOAD(fi_version) || !LOAD(fi_dupinfo) || !LOAD(fi_getinfo) || !LOAD(fi_fabric) || !LOAD(fi_strerror))
		fail("cannot load libfabric", dlerror());
}

static void open_endpoint(struct link *link, const char *provider)
{
	const uint32_t version = library.fi_version() < NEWEST_API ? library.fi_version() : NEWEST_API;
	struct fi_info *hints = library.fi_dupinfo(NULL), *info;

	hints->caps = FI_TAGGED;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup(provider);
	check("fi_getinfo", library.fi_getinfo(version, NULL, NULL, 0, hints, &info));
	check("fi_fabric", library.fi_fabric(info->fabric_attr, &link->fabric, NULL));
	check("fi_domain", fi_domain(link->fabric, info, &link->domain, NULL));
	/* libfabric 2.1 reports success here when it cannot register memory for the domain. */
	if (!link->domain)
		fail("fi_domain", "it returned no domain");
	check("fi_av_open", fi_av_open(link->domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &link->av, NULL));
	check("fi_cq_open",
	      fi_cq_open(link->domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_MSG }, &link->cq, NULL));
	check("fi_endpoint", fi_endpoint(link->domain, info, &link->ep, NULL));
	check("fi_ep_bind", fi_ep_bind(link->ep, &link->av->fid, 0));
	check("fi_ep_bind", fi_ep_bind(link->ep, &link->cq->fid, FI_SEND | FI_RECV));
	check("fi_enable", fi_enable(link->ep));
	/* The efa provider posts its receives at first progress; until then the peer would meet RNR. */
	fi_cq_read(link->cq, NULL, 0);
}

static void close_endpoint(const struct link *link)
{
	struct fid *const fids[] = { &link->ep->fid, &link->cq->fid, &link->av->fid, &link->domain->fid,
				     &link->fabric->fid };

	for (size_t i = 0; i < sizeof(fids) / sizeof(fids[0]); i++)
		check("fi_close", fi_close(fids[i]));
}

static int connect_socket(const char *port, const char *server)
{
	struct sockaddr_in address = { .sin_family = AF_INET, .sin_port = htons(strtoul(port, NULL, 10)) };
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	if (!inet_aton(server ? server : "127.0.0.1", &address.sin_addr))
		fail(server, "not an IPv4 address");
	if (server)
		fd = connect(fd, (struct sockaddr *)&address, sizeof(address)) ? -1 : fd;
	else
		fd = bind(fd, (struct sockaddr *)&address, sizeof(address)) || listen(fd, 1) ? -1 :
											       accept(fd, NULL, NULL);
	if (fd < 0)
		fail("cannot reach the other side", strerror(errno));
	return fd;
}

/* Sends bytes and replaces them with the other side's, keeping the provider going meanwhile. */
static void swap(const struct link *link, void *bytes, size_t size)
{
	if (send(link->socket, bytes, size, MSG_NOSIGNAL) == (ssize_t)size) {
		while (!poll(&(struct pollfd){ link->socket, POLLIN, 0 }, 1, 1))
			fi_cq_read(link->cq, NULL, 0);
		if (recv(link->socket, bytes, size, MSG_WAITALL) == (ssize_t)size)
			return;
	}
	fail("the other side", "it has gone away");
}

static void meet_peer(struct link *link)
{
	char name[FI_NAME_MAX] = "";
	size_t size = sizeof(name);

	check("fi_getname", fi_getname(&link->ep->fid, name, &size));
	swap(link, name, sizeof(name));
	if (fi_av_insert(link->av, name, 1, &link->peer, 0, NULL) != 1)
		fail("fi_av_insert", "the peer's address was refused");
	swap(link, name, 1);
}

static void transfer(const struct link *link, bool sending, void *buffer, size_t size, uint64_t tag)
{
	struct fi_cq_err_entry error = { 0 };
	struct fi_cq_msg_entry completion;
	ssize_t result;

	while ((result = sending ? fi_tsend(link->ep, buffer, size, NULL, link->peer, tag, NULL) :
				   fi_trecv(link->ep, buffer, size, NULL, FI_ADDR_UNSPEC, tag, 0, NULL)) == -FI_EAGAIN)
		fi_cq_read(link->cq, NULL, 0);
	check(sending ? "fi_tsend" : "fi_trecv", result);
	while ((result = fi_cq_read(link->cq, &completion, 1)) == -FI_EAGAIN)
		;
	if (result == -FI_EAVAIL && fi_cq_readerr(link->cq, &error, 0) == 1)
		result = -error.err;
	check(sending ? "the send" : "the receive", result);
}

/* No two pieces of the message look alike, so data in the wrong place is noticed too. */
static uint8_t pattern(size_t offset)
{
	return (offset + 1) * 0x9e3779b97f4a7c15 >> 56;
}

int main(int argc, char **argv)
{
	const char *provider = "efa", *server;
	size_t size = 4 << 20;
	struct link link = { 0 };
	char greeting = 0;
	uint8_t *message;
	int option;

	while ((option = getopt(argc, argv, "p:s:")) == 'p' || option == 's') {
		if (option == 'p')
			provider = optarg;
		else
			size = strtoull(optarg, NULL, 10);
	}
	if (option != -1 || optind == argc)
		fail("usage", "srdlab-transfer [-p PROVIDER] [-s BYTES] PORT [SERVER]");
	server = argv[optind + 1];
	message = calloc(size + 1, 1);
	if (!message)
		fail("the message", strerror(ENOMEM));
	for (size_t i = 0; server && i < size; i++)
		message[i] = pattern(i);

	load_libfabric();
	open_endpoint(&link, provider);
	link.socket = connect_socket(argv[optind], server);
	meet_peer(&link);
	/* A greeting each way gets the handshakes done, so that the sender knows what the receiver can do. */
	transfer(&link, server, &greeting, 1, TAG_GREETING);
	transfer(&link, !server, &greeting, 1, TAG_GREETING);
	transfer(&link, server, message, size, TAG_MESSAGE);
	swap(&link, &greeting, 1);
	close_endpoint(&link);

	for (size_t i = 0; i < size; i++)
		if (message[i] != pattern(i))
			fail("the message", "it arrived damaged");
	if (!server)
		printf("received %zu bytes intact\n", size);
	free(message);
	return 0;
}
