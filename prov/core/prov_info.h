/* What a path can do on a card. fi_getinfo() cuts this down to a caller's hints, and a domain keeps a copy. */
#ifndef PROV_CORE_PROV_INFO_H
#define PROV_CORE_PROV_INFO_H

#include "nic/nic.h"

#define SRD_CQ_DATA_SIZE 4
#define SRD_MAX_ERROR_TEXT 256
/* These change how the provider works, so nobody gets them without asking. */
#define SRD_SPECIAL_CAPS (FI_HMEM | FI_PEER | FI_AV_USER_ID)
#define SRD_TX_OP_FLAGS (FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE)
#define SRD_RX_OP_FLAGS (FI_COMPLETION | FI_MULTI_RECV)
#define SRD_REMOTE_CAPS (FI_REMOTE_READ | FI_REMOTE_WRITE)
#define SRD_RMA_CAPS (FI_RMA | FI_READ | FI_WRITE | SRD_REMOTE_CAPS)
#define SRD_COMM_CAPS (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define SRD_DOMAIN_CAPS (SRD_COMM_CAPS | FI_PEER | FI_AV_USER_ID)
#define SRD_TX_ONLY_CAPS (FI_SEND | FI_READ | FI_WRITE)
#define SRD_RX_ONLY_CAPS (FI_RECV | SRD_REMOTE_CAPS | FI_MULTI_RECV | FI_SOURCE | FI_DIRECTED_RECV)
#define SRD_MR_KEY_MODES (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)

struct srd_prov_info {
	const struct srd_card *card;
	const struct srd_path_ops *path;
	const char *fabric_name;
	char domain_name[IBV_SYSFS_NAME_MAX + 8];
	enum fi_ep_type type;
	uint64_t caps, mode, order;
	int mr_mode;
	bool has_protocol; /* its own headers let the path emulate RMA, back off, and copy through the host */
	size_t max_message, max_rma, max_atomic, prefix, inject;
	size_t max_ordered; /* the size up to which the atomic orders hold */
	size_t tx_size, rx_size, tx_iov_limit, rx_iov_limit, rma_iov_limit;
};

/* An fi_ep_attr has one limit for messages and RMA. */
static inline size_t srd_max_msg_size(const struct srd_prov_info *prov_info, uint64_t caps)
{
	return MAX(prov_info->max_message, caps & FI_RMA ? prov_info->max_rma : 0);
}

/* Adds the capabilities that these imply: FI_MSG alone means FI_SEND and FI_RECV too. */
static inline uint64_t srd_caps_implied(uint64_t caps)
{
	if (caps & (FI_MSG | FI_TAGGED) && !(caps & (FI_SEND | FI_RECV)))
		caps |= FI_SEND | FI_RECV;
	if (caps & (FI_RMA | FI_ATOMIC) && !(caps & SRD_RMA_CAPS & ~FI_RMA))
		caps |= SRD_RMA_CAPS & ~FI_RMA;
	return caps;
}

#endif
