/* What only an EFA card can be asked. Any other card answers -EOPNOTSUPP. */
#ifndef PROV_NIC_EFA_QUERY_H
#define PROV_NIC_EFA_QUERY_H

#include "nic/nic.h"

#define SRD_ORDERED_BLOCK_SIZE 128

struct efadv_mr_attr;

/* 0 if the card places each aligned block of such a work request's data in order. */
int srd_efa_query_in_order(const struct srd_nic *nic, enum ibv_wr_opcode opcode);
/* -ENOSYS with an rdma-core that is too old to ask. */
int srd_efa_query_mr(struct ibv_mr *mr, struct efadv_mr_attr *attr);

#endif
