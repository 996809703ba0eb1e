/* What fi_open_ops() gives on a domain of libfabric's efa provider. A libfabric without efa lacks <rdma/fi_ext_efa.h>.
 */
#include <infiniband/efadv.h>

#include "core/domain.h"
#include "nic/efa/query.h"

#define DOMAIN_OPS_NAME "efa domain ops"

/* struct fi_efa_mr_attr. The bits that say which interconnect ids are valid are libefa's. */
struct mr_attr {
	uint16_t validity, recv_id, rdma_read_id, rdma_recv_id;
};

static int query_mr(struct fid_mr *fid, struct mr_attr *result)
{
	const uint16_t known_ids = EFADV_MR_ATTR_VALIDITY_RECV_IC_ID | EFADV_MR_ATTR_VALIDITY_RDMA_READ_IC_ID |
				   EFADV_MR_ATTR_VALIDITY_RDMA_RECV_IC_ID;
	struct efadv_mr_attr attr = { 0 };
	struct ibv_mr *ibv_mr;
	int error;

	if (!fid || !result)
		return -FI_EINVAL;
	/* The card does not know an empty MR, or accelerator memory without P2P, so neither has an interconnect. */
	ibv_mr = container_of(fid, struct srd_mr, fid)->ibv_mr;
	error = ibv_mr ? srd_efa_query_mr(ibv_mr, &attr) : 0;
	*result = (struct mr_attr){ attr.ic_id_validity & known_ids, attr.recv_ic_id, attr.rdma_read_ic_id,
				    attr.rdma_recv_ic_id };
	return error;
}

int srd_domain_open_ops(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context)
{
	static struct {
		int (*query_mr)(struct fid_mr *fid, struct mr_attr *result);
	} domain_ops = { query_mr };

	if (!name || !ops)
		return -FI_EINVAL;
	if (strcmp(name, DOMAIN_OPS_NAME) != 0)
		return -FI_ENOSYS;
	*ops = &domain_ops;
	return 0;
}
