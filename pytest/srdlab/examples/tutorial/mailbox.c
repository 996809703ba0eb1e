/*
 * mailbox PORT [SERVER]: the client writes a record into the server's memory by RDMA, and then a flag which says that
 * the record is there. The program has a bug, which srdlab's tutorial finds.
 */
#include <netdb.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define RECORD 42

static volatile struct {
	uint64_t record, flag;
} mailbox;

/* What each side tells the other over TCP. */
struct details {
	char address[FI_NAME_MAX];
	uint64_t key, record, flag;
};

static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static struct fid_mr *mr;
static fi_addr_t peer;

static void check(const char *what, long result)
{
	if (result < 0) {
		fprintf(stderr, "mailbox: %s: %s\n", what, fi_strerror((int)-result));
		exit(1);
	}
}
#define CHECK(call) check(#call, call)

static void open_endpoint(void)
{
	struct fi_info *hints = fi_allocinfo(), *info;

	hints->fabric_attr->prov_name = strdup("efa");
	hints->ep_attr->type = FI_EP_RDM;
	hints->caps = FI_MSG | FI_RMA;
	hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	CHECK(fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &info));
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
	CHECK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	CHECK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &cq, NULL));
	CHECK(fi_endpoint(domain, info, &ep, NULL));
	CHECK(fi_ep_bind(ep, &av->fid, 0));
	CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	CHECK(fi_enable(ep));
	CHECK(fi_mr_reg(domain, (void *)&mailbox, sizeof(mailbox), FI_WRITE | FI_REMOTE_WRITE, 0, 0, 0, &mr, NULL));
	fi_freeinfo(info);
	fi_freeinfo(hints);
}

static void close_endpoint(void)
{
	struct fid *all[] = { &ep->fid, &mr->fid, &cq->fid, &av->fid, &domain->fid, &fabric->fid };

	for (size_t i = 0; i < sizeof(all) / sizeof(all[0]); i++)
		fi_close(all[i]);
}

/* server is NULL on the server. */
static int connect_by_tcp(const char *port, const char *server)
{
	const struct addrinfo hints = { .ai_flags = AI_PASSIVE, .ai_family = AF_INET, .ai_socktype = SOCK_STREAM };
	int fd = socket(AF_INET, SOCK_STREAM, 0);
	struct addrinfo *found;

	if (getaddrinfo(server, port, &hints, &found))
		check("getaddrinfo", -FI_EINVAL);
	if (server ? connect(fd, found->ai_addr, found->ai_addrlen) :
		     bind(fd, found->ai_addr, found->ai_addrlen) || listen(fd, 1) || (fd = accept(fd, NULL, NULL)) < 0)
		check("connecting by TCP", -errno);
	freeaddrinfo(found);
	return fd;
}

static struct details exchange_details(int tcp)
{
	struct details own = { .key = fi_mr_key(mr),
			       .record = (uintptr_t)&mailbox.record,
			       .flag = (uintptr_t)&mailbox.flag },
		       other;

	CHECK(fi_getname(&ep->fid, own.address, &(size_t){ sizeof(own.address) }));
	if (write(tcp, &own, sizeof(own)) < 0 || recv(tcp, &other, sizeof(other), MSG_WAITALL) != sizeof(other))
		check("exchanging addresses", -FI_ECONNRESET);
	CHECK(fi_av_insert(av, other.address, 1, &peer, 0, NULL));
	return other;
}

static void make_progress(void)
{
	fi_cq_read(cq, NULL, 0);
}

static void post_write(volatile uint64_t *from, uint64_t to, uint64_t key)
{
	ssize_t result;

	while ((result = fi_write(ep, (void *)from, sizeof(*from), fi_mr_desc(mr), peer, to, key, NULL)) == -FI_EAGAIN)
		make_progress();
	check("fi_write", result);
}

static void wait_for_write(void)
{
	struct fi_cq_err_entry entry = { 0 };
	ssize_t result;

	while ((result = fi_cq_read(cq, &entry, 1)) == -FI_EAGAIN)
		continue;
	if (result == -FI_EAVAIL && fi_cq_readerr(cq, &entry, 0) > 0)
		result = -entry.err;
	check("a write has failed", result);
}

static void run_client(const struct details *server)
{
	mailbox.record = RECORD;
	mailbox.flag = 1;
	post_write(&mailbox.record, server->record, server->key);
	post_write(&mailbox.flag, server->flag, server->key);
	wait_for_write();
	wait_for_write();
}

static void run_server(int tcp)
{
	while (!mailbox.flag)
		make_progress();
	if (mailbox.record != RECORD) {
		fputs("mailbox: the flag is set, but the record has not arrived\n", stderr);
		exit(1);
	}
	printf("the record is %d\n", RECORD);
	/* The client's writes may need our progress until it hangs up. */
	while (recv(tcp, &(char){ 0 }, 1, MSG_DONTWAIT) < 0 && errno == EAGAIN)
		make_progress();
}

int main(int argc, char **argv)
{
	struct details other;
	int tcp;

	if (argc < 2) {
		fputs("usage: mailbox PORT [SERVER]\n", stderr);
		return 2;
	}
	open_endpoint();
	atexit(close_endpoint);
	tcp = connect_by_tcp(argv[1], argv[2]);
	other = exchange_details(tcp);
	if (argv[2])
		run_client(&other);
	else
		run_server(tcp);
	return 0;
}
