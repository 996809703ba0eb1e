/* What each card offers on each path, and how that is matched with a caller's hints. */
#ifndef PROV_CORE_INFO_H
#define PROV_CORE_INFO_H

#include "core/provider.h"
#include "nic/nic.h"

#define MAX_PIECES 4 /* of a local or a remote buffer, on the rdm path */
#define CQ_DATA_SIZE 4
#define MAX_ERROR_TEXT 256
/* These change how the provider works, so nobody gets them without asking. */
#define SPECIAL_CAPS (FI_HMEM | FI_PEER | FI_AV_USER_ID)
#define TX_OP_FLAGS (FI_COMPLETION | FI_INJECT | FI_INJECT_COMPLETE | FI_TRANSMIT_COMPLETE | FI_DELIVERY_COMPLETE)
#define RX_OP_FLAGS (FI_COMPLETION | FI_MULTI_RECV)

enum path { PATH_DIRECT, PATH_RDM, PATH_DGRAM, PATH_COUNT };

/* What a path can do on a card. */
struct offer {
	const struct card *card;
	enum path path;
	const char *fabric_name;
	char domain_name[IBV_SYSFS_NAME_MAX + 8];
	enum fi_ep_type type;
	uint64_t caps, mode, order;
	int mr_mode;
	size_t max_message, max_rma, max_atomic, prefix, inject;
	size_t tx_size, rx_size, tx_pieces, rx_pieces, remote_pieces;
};

struct offer offer_of(const struct card *card, enum path path);
/* The one that a result of fi_getinfo() came from. */
int offer_find(const struct fi_info *info, struct offer *offer);
/* The capabilities that these imply: FI_MSG alone means FI_SEND and FI_RECV too. */
uint64_t caps_implied(uint64_t caps);

int info_get(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
	     struct fi_info **results);

/* nic_info.c. NULL for want of memory. */
struct fid_nic *nic_info_of(const struct card *card);

#endif
