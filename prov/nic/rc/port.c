/* An endpoint address has room only for a GID, so on InfiniBand the LID is carried inside the GID. */
#include "nic/rc/port.h"

#include <errno.h>
#include <netinet/ip.h>

#include "util/log.h"
#include "util/tunables.h"

#define HOP_LIMIT 64
#define LID_OFFSET 6 /* the end of the subnet prefix, which is the same for every LID in reach */

static bool is_infiniband(const struct srd_card *card)
{
	return card->port.link_layer != IBV_LINK_LAYER_ETHERNET;
}

static bool is_ipv4(const union ibv_gid *gid)
{
	return IN6_IS_ADDR_V4MAPPED((const struct in6_addr *)gid);
}

static int rank_of(const struct ibv_gid_entry *entry)
{
	if (entry->gid_type != IBV_GID_TYPE_ROCE_V2)
		return 1;
	return is_ipv4(&entry->gid) ? 4 : IN6_IS_ADDR_LINKLOCAL((const struct in6_addr *)&entry->gid) ? 2 : 3;
}

static union ibv_gid with_lid(union ibv_gid gid, uint16_t lid)
{
	memcpy(gid.raw + LID_OFFSET, &(uint16_t){ htons(lid) }, sizeof(lid));
	return gid;
}

bool srd_rc_port_describe(struct ibv_context *context, struct srd_card *card)
{
	int best = 0;

	for (int index = 0; index < MIN(card->port.gid_tbl_len, UINT8_MAX); index++) {
		struct ibv_gid_entry entry;

		if ((srd_tunables.gid_index == SRD_UNSET || srd_tunables.gid_index == (size_t)index) &&
		    !ibv_query_gid_ex(context, 1, index, &entry, 0) && rank_of(&entry) > best) {
			best = rank_of(&entry);
			card->gid = entry.gid;
			card->gid_index = index;
		}
	}
	if (!best && srd_tunables.gid_index != SRD_UNSET)
		srd_warn(FI_LOG_CORE, "%s has no GID at FI_SRD_GID_INDEX=%zu", card->device->name,
			 srd_tunables.gid_index);
	if (is_infiniband(card)) {
		memcpy(&card->prefix_end, card->gid.raw + LID_OFFSET, sizeof(card->prefix_end));
		card->gid = with_lid(card->gid, card->port.lid);
	}
	card->max_datagram = 128U << card->port.active_mtu;
	return best && card->port.state == IBV_PORT_ACTIVE;
}

struct ibv_ah_attr srd_rc_ah_attr(const struct srd_card *card, const union ibv_gid *gid)
{
	struct ibv_ah_attr ah_attr = { .grh = { .dgid = *gid, .sgid_index = card->gid_index, .hop_limit = HOP_LIMIT },
				       .is_global = 1,
				       .port_num = 1 };

	if (is_infiniband(card)) {
		ah_attr.dlid = gid->raw[LID_OFFSET] << 8 | gid->raw[LID_OFFSET + 1];
		ah_attr.grh.dgid = with_lid(*gid, ntohs(card->prefix_end));
	}
	return ah_attr;
}

union ibv_gid srd_rc_sgid_of(const struct srd_card *card, const void *grh, const struct ibv_wc *ibv_wc)
{
	const size_t ipv4_source = SRD_GRH_SIZE - sizeof(struct iphdr) + offsetof(struct iphdr, saddr);
	union ibv_gid gid = card->gid;

	if (is_ipv4(&gid))
		memcpy(gid.raw + sizeof(gid) - sizeof(in_addr_t), (const char *)grh + ipv4_source, sizeof(in_addr_t));
	else
		memcpy(&gid, (const char *)grh + offsetof(struct ibv_grh, sgid), sizeof(gid));
	return is_infiniband(card) ? with_lid(gid, ibv_wc->slid) : gid;
}

struct ibv_qp *srd_rc_create_ud_qp(struct srd_nic *nic, struct ibv_cq *cq, struct ibv_qp_cap capacity, uint32_t qkey)
{
	struct ibv_qp_init_attr attr = {
		.send_cq = cq, .recv_cq = cq, .cap = capacity, .qp_type = IBV_QPT_UD, .sq_sig_all = 1
	};
	struct ibv_qp_attr init = { .qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = qkey };
	struct ibv_qp *qp = ibv_create_qp(nic->pd, &attr);
	int error;

	if (!qp)
		return NULL;
	error = ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)	  ?:
			ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTR }, IBV_QP_STATE) ?:
			ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS },
				      IBV_QP_STATE | IBV_QP_SQ_PSN);
	if (!error)
		return qp;
	ibv_destroy_qp(qp);
	errno = error;
	return NULL;
}
