/* What the direct and dgram paths can do: no more than the card itself. */
#include "direct/direct.h"

/* Sends and receives share a CQ, which must never overflow. */
size_t srd_direct_rx_size(const struct srd_card *card)
{
	const size_t receives = MIN(card->max_recv_wr / card->max_recv_sge, (size_t)card->dev_attr.max_cqe / 2);

	return MIN(srd_tunables.rx_size ?: SIZE_MAX, receives);
}

static void describe_qp(struct srd_prov_info *prov_info)
{
	const struct srd_card *card = prov_info->card;

	prov_info->mr_mode |= FI_MR_LOCAL;
	prov_info->inject = card->max_inline;
	prov_info->rx_size = srd_direct_rx_size(card);
	prov_info->tx_iov_limit = card->max_send_sge;
	prov_info->rx_iov_limit = card->max_recv_sge;
}

void srd_direct_describe(struct srd_prov_info *prov_info)
{
	const struct srd_card *card = prov_info->card;

	describe_qp(prov_info);
	prov_info->fabric_name = "srd-direct";
	prov_info->type = FI_EP_RDM;
	prov_info->max_message = card->mtu;
	prov_info->rma_iov_limit = 1;
	if (!srd_tunables.forbids_p2p && srd_hmem_is_present())
		prov_info->caps |= FI_HMEM;
	if (card->has_rdma_read && card->has_rdma_write && card->unsolicited_write_recv &&
	    srd_tunables.use_unsolicited_write_recv) {
		prov_info->caps |= SRD_RMA_CAPS;
		prov_info->max_rma = card->max_rdma_size;
	}
}

void srd_dgram_describe(struct srd_prov_info *prov_info)
{
	describe_qp(prov_info);
	prov_info->fabric_name = "srd";
	prov_info->type = FI_EP_DGRAM;
	prov_info->max_message = prov_info->card->max_datagram;
	prov_info->mode = FI_MSG_PREFIX;
	prov_info->prefix = SRD_GRH_SIZE;
}
