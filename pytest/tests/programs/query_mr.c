/* query_mr PROVIDER: efa's query_mr(), against the card, and then against a stand-in that knows interconnects. */
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/efadv.h>
#include <rdma/fabric.h>
#include <rdma/fi_ext_efa.h>
#include <stdio.h>
#include <string.h>

#include "checked.h"

static enum { CARD, STAND_IN, REFUSAL } answer;

int efadv_query_mr(struct ibv_mr *mr, struct efadv_mr_attr *attr, uint32_t size)
{
	const __typeof__(&efadv_query_mr) query = dlsym(RTLD_NEXT, "efadv_query_mr");

	if (answer != STAND_IN)
		return answer == CARD ? query(mr, attr, size) : EOPNOTSUPP;
	attr->ic_id_validity = EFADV_MR_ATTR_VALIDITY_RECV_IC_ID | EFADV_MR_ATTR_VALIDITY_RDMA_RECV_IC_ID;
	attr->recv_ic_id = 7;
	attr->rdma_recv_ic_id = 9;
	return 0;
}

int main(int argc, char **argv)
{
	struct fi_info *hints = fi_allocinfo(), *info;
	struct fi_efa_ops_domain *ops;
	struct fi_efa_mr_attr attr;
	struct fid_fabric *fabric;
	struct fid_domain *domain;
	struct fid_mr *mr;
	static char buffer[4096];
	int error;

	hints->ep_attr->type = FI_EP_RDM;
	hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->fabric_attr->prov_name = strdup(argv[argc - 1]);
	CHECK(fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &info));
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
	CHECK(fi_mr_reg(domain, buffer, sizeof(buffer), FI_RECV, 0, 0, 0, &mr, NULL));
	CHECK(fi_open_ops(&domain->fid, FI_EFA_DOMAIN_OPS, 0, (void **)&ops, NULL));

	memset(&attr, 0xff, sizeof(attr));
	error = ops->query_mr(mr, &attr);
	printf("card: %d valid %u\n", error, attr.ic_id_validity);
	answer = STAND_IN;
	error = ops->query_mr(mr, &attr);
	printf("stand-in: %d valid %u recv %u rdma_recv %u\n", error, attr.ic_id_validity, attr.recv_ic_id,
	       attr.rdma_recv_ic_id);
	answer = REFUSAL;
	printf("refused: %d\n", ops->query_mr(mr, &attr));
	return 0;
}
