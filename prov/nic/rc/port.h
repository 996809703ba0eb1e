/* Addressing on a verbs card's first port: what differs between RoCE and InfiniBand. */
#ifndef PROV_NIC_RC_PORT_H
#define PROV_NIC_RC_PORT_H

#include "nic/nic.h"

bool srd_rc_port_describe(struct ibv_context *context, struct srd_card *card);
struct ibv_ah_attr srd_rc_ah_attr(const struct srd_card *card, const union ibv_gid *gid);
/* The source GID of a datagram, from the GRH in its receive buffer. */
union ibv_gid srd_rc_sgid_of(const struct srd_card *card, const void *grh, const struct ibv_wc *ibv_wc);
/* A UD QP in the RTS state. NULL, with errno set, on failure. */
struct ibv_qp *srd_rc_create_ud_qp(struct srd_nic *nic, struct ibv_cq *cq, struct ibv_qp_cap capacity, uint32_t qkey);

#endif
