/*
 * kv_server prefill|decode FILE: two servers of a language model, which are started apart. The prefill server computes
 * a KV cache, says in FILE where it is, and serves it until it is ended. A decode server reads it by RDMA and checks
 * it. They share nothing but that file and the network. FI_PROVIDER chooses a provider other than efa.
 */
#include <errno.h>
#include <limits.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_rma.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CACHE_WORDS (1 << 19)
#define IDLE_US 1000
#define CHECK(call) check(#call, call)

/* The content of FILE. */
struct location {
	char endpoint[FI_NAME_MAX];
	uint64_t address, key;
};

static uint64_t cache[CACHE_WORDS];
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_eq *eq;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static struct fid_mr *mr;

static void check(const char *what, long result)
{
	if (result >= 0)
		return;
	fprintf(stderr, "%s: %s\n", what, fi_strerror((int)-result));
	exit(1);
}

static uint64_t word_at(size_t index)
{
	return (index + 1) * 0x9e3779b97f4a7c15;
}

static void open_endpoint(uint64_t access)
{
	struct fi_info *hints = fi_allocinfo(), *info;

	hints->caps = FI_MSG | FI_RMA;
	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup(getenv("FI_PROVIDER") ?: "efa");
	CHECK(fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &info));
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_eq_open(fabric, &(struct fi_eq_attr){ 0 }, &eq, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
	CHECK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	CHECK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_CONTEXT }, &cq, NULL));
	CHECK(fi_endpoint(domain, info, &ep, NULL));
	CHECK(fi_ep_bind(ep, &eq->fid, 0)); /* without one, efa aborts when a peer dies */
	CHECK(fi_ep_bind(ep, &av->fid, 0));
	CHECK(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	CHECK(fi_enable(ep));
	CHECK(fi_mr_reg(domain, cache, sizeof(cache), access, 0, 0, 0, &mr, NULL));
	fi_freeinfo(info);
	fi_freeinfo(hints);
}

static void close_endpoint(void)
{
	struct fid *const objects[] = { &ep->fid, &mr->fid, &cq->fid, &av->fid, &domain->fid, &eq->fid, &fabric->fid };

	for (size_t i = 0; i < sizeof(objects) / sizeof(objects[0]); i++)
		CHECK(fi_close(objects[i]));
}

/* Whether an operation has completed. */
static int progress(void)
{
	struct fi_cq_err_entry failure = { 0 };
	const ssize_t count = fi_cq_read(cq, &(struct fi_cq_entry){ 0 }, 1);

	if (count == -FI_EAVAIL && fi_cq_readerr(cq, &failure, 0) > 0)
		check("the transfer", -failure.err);
	if (count == -FI_EAGAIN)
		usleep(IDLE_US);
	return count > 0;
}

static _Noreturn void prefill(const char *path)
{
	struct location location = { .address = (uintptr_t)cache };
	char draft[PATH_MAX];
	FILE *file;

	for (size_t i = 0; i < CACHE_WORDS; i++)
		cache[i] = word_at(i);
	open_endpoint(FI_REMOTE_READ);
	location.key = fi_mr_key(mr);
	CHECK(fi_getname(&ep->fid, location.endpoint, &(size_t){ sizeof(location.endpoint) }));

	snprintf(draft, sizeof(draft), "%s.new", path);
	file = fopen(draft, "w");
	if (!file || fwrite(&location, sizeof(location), 1, file) != 1 || fclose(file) || rename(draft, path))
		check(path, -errno);
	for (;;)
		progress();
}

static int decode(const char *path)
{
	struct location location;
	size_t wrong = 0;
	fi_addr_t peer;
	ssize_t result;
	FILE *file;

	while (!(file = fopen(path, "r")))
		usleep(IDLE_US);
	check(path, fread(&location, sizeof(location), 1, file) ? 0 : -FI_EINVAL);
	fclose(file);
	open_endpoint(FI_READ);
	check("fi_av_insert", fi_av_insert(av, location.endpoint, 1, &peer, 0, NULL) == 1 ? 0 : -FI_EINVAL);
	while ((result = fi_read(ep, cache, sizeof(cache), fi_mr_desc(mr), peer, location.address, location.key,
				 NULL)) == -FI_EAGAIN)
		progress();
	check("fi_read", result);
	while (!progress())
		;

	for (size_t i = 0; i < CACHE_WORDS; i++)
		wrong += cache[i] != word_at(i);
	printf("read a KV cache of %zu bytes: %zu wrong words\n", sizeof(cache), wrong);
	close_endpoint();
	return wrong != 0;
}

int main(int argc, char **argv)
{
	if (argc == 3 && !strcmp(argv[1], "prefill"))
		prefill(argv[2]);
	if (argc == 3 && !strcmp(argv[1], "decode"))
		return decode(argv[2]);
	fprintf(stderr, "usage: kv_server prefill|decode FILE\n");
	return 2;
}
