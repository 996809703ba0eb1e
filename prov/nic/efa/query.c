#include "nic/efa/query.h"

#include <dlfcn.h>
#include <errno.h>
#include <infiniband/efadv.h>

/* Verbs ask this of a QP, and an endpoint's options are set before it has one. */
static int query_with_cq(const struct srd_nic *nic, struct ibv_cq *cq, enum ibv_wr_opcode opcode)
{
	struct ibv_qp_init_attr attr = {
		.send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 }, .qp_type = IBV_QPT_DRIVER, .sq_sig_all = 1
	};
	struct ibv_qp *qp = efadv_create_driver_qp(nic->pd, &attr, EFADV_QP_DRIVER_TYPE_SRD);
	int orders;

	if (!qp)
		return -errno;
	orders = ibv_query_qp_data_in_order(qp, opcode, IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS);
	ibv_destroy_qp(qp);
	return orders & IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES ? 0 : -EOPNOTSUPP;
}

int srd_efa_query_in_order(const struct srd_nic *nic, enum ibv_wr_opcode opcode)
{
	struct ibv_cq *cq;
	int error;

	if (nic->card->is_fallback)
		return -EOPNOTSUPP;
	cq = ibv_create_cq(nic->context, 1, NULL, NULL, 0);
	if (!cq)
		return -errno;
	error = query_with_cq(nic, cq, opcode);
	ibv_destroy_cq(cq);
	return error;
}

int srd_efa_query_mr(struct ibv_mr *mr, struct efadv_mr_attr *attr)
{
	/* To link to it would keep srd from loading beside any rdma-core before 50. */
	const __typeof__(&efadv_query_mr) query = dlsym(RTLD_DEFAULT, "efadv_query_mr");

	return query ? -query(mr, attr, sizeof(*attr)) : -ENOSYS;
}
