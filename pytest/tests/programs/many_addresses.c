/* many_addresses FABRIC COUNT: inserts that many into srd's table, replaces them at both ends, and removes them. */
#include <rdma/fi_domain.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(call) check(call, #call)
#define ADDRESS_SIZE 32
#define QPN_OFFSET 16
#define QKEY_OFFSET 20

static void check(ssize_t result, const char *call)
{
	if (result < 0) {
		fprintf(stderr, "%s: %s\n", call, fi_strerror((int)-result));
		exit(1);
	}
}

static fi_addr_t insert(struct fid_av *av, const void *own, uint32_t number)
{
	char address[ADDRESS_SIZE];
	fi_addr_t index = FI_ADDR_NOTAVAIL;

	memcpy(address, own, sizeof(address));
	memcpy(address + QPN_OFFSET, &(uint16_t){ number }, sizeof(uint16_t));
	memcpy(address + QKEY_OFFSET, &number, sizeof(number));
	CHECK(fi_av_insert(av, address, 1, &index, 0, NULL));
	return index;
}

/* A profiler counts what happens in here. */
__attribute__((noinline)) static size_t churn(struct fid_av *av, const void *own, uint32_t count)
{
	size_t misplaced = 0;

	for (uint32_t i = 0; i < count; i++)
		misplaced += insert(av, own, i) != i;
	for (uint32_t i = 0; i < count; i += 2) {
		CHECK(fi_av_remove(av, (fi_addr_t[]){ count - 1, 0 }, 2, 0));
		misplaced += insert(av, own, count + i) != 0;
		misplaced += insert(av, own, count + i + 1) != count - 1;
	}
	for (fi_addr_t i = 0; i < count; i++)
		CHECK(fi_av_remove(av, &i, 1, 0));
	return misplaced;
}

int main(int argc, char **argv)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_av *av;

	hints->mode = FI_CONTEXT2;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup("srd");
	hints->fabric_attr->name = strdup(argv[1]);
	CHECK(fi_getinfo(FI_VERSION(2, 1), NULL, NULL, 0, hints, &info));
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
	CHECK(fi_av_open(domain, &(struct fi_av_attr){ .type = FI_AV_TABLE }, &av, NULL));
	printf("%zu misplaced\n", churn(av, info->src_addr, strtoul(argv[2], NULL, 10)));
	return 0;
}
