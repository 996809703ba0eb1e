/* The three paths, and what each can do on a card. */
#include <stdio.h>

#include "core/info.h"
#include "hmem/accelerator.h"
#include "rdm/wire.h"

#define COMMON_CAPS (FI_MSG | FI_SEND | FI_RECV | FI_SOURCE | FI_LOCAL_COMM | FI_REMOTE_COMM)
#define RMA_CAPS (FI_RMA | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)
#define RDM_ORDER (FI_ORDER_SAS | FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW)
#define KEY_MODES (FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY)
#define MAX_RDM_INJECT 4096 /* shm's limit, for atomics too */
#define RDM_RX_SIZE 65536   /* only a promise: posted receives cost the card nothing */

static void offer_rdm(struct offer *offer)
{
	const size_t payload = offer->card->mtu - MIN(offer->card->mtu, MAX_REQUEST_HEADER_SIZE);

	offer->caps |= FI_TAGGED | FI_ATOMIC | RMA_CAPS | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_PEER | FI_AV_USER_ID;
	offer->order = RDM_ORDER;
	offer->max_message = offer->max_rma = SIZE_MAX;
	offer->max_atomic = offer->inject = MIN(payload, MAX_RDM_INJECT);
	offer->rx_size = RDM_RX_SIZE;
	offer->tx_pieces = offer->rx_pieces = offer->remote_pieces = MAX_PIECES;
}

static void offer_bare(struct offer *offer)
{
	const struct card *card = offer->card;
	/* Sends and receives share a CQ, which must never overflow. */
	const size_t receives = MIN(card->max_receives / card->max_receive_spans, (size_t)card->verbs.max_cqe / 2);

	offer->mr_mode |= FI_MR_LOCAL;
	offer->max_message = card->mtu;
	offer->inject = card->max_inline;
	offer->rx_size = MIN(tunables.rx_size ?: SIZE_MAX, receives);
	offer->tx_pieces = card->max_send_spans;
	offer->rx_pieces = card->max_receive_spans;
	if (offer->path == PATH_DGRAM) {
		offer->max_message = card->max_datagram;
		offer->mode = FI_MSG_PREFIX;
		offer->prefix = NIC_DATAGRAM_PREFIX;
	} else if (card->reads && card->writes && card->writes_without_receive && tunables.use_unsolicited_write_recv) {
		offer->caps |= RMA_CAPS;
		offer->max_rma = card->max_rdma_size;
		offer->remote_pieces = 1;
	}
}

struct offer offer_of(const struct card *card, enum path path)
{
	struct offer offer = {
		.card = card,
		.path = path,
		.fabric_name = path == PATH_DIRECT ? "srd-direct" : "srd",
		.type = path == PATH_DGRAM ? FI_EP_DGRAM : FI_EP_RDM,
		.caps = COMMON_CAPS,
		.mr_mode = KEY_MODES,
		.tx_size = MIN(tunables.tx_size ?: SIZE_MAX, MIN(card->max_sends, (size_t)card->verbs.max_cqe / 2)),
	};

	snprintf(offer.domain_name, sizeof(offer.domain_name), "%s-%s", card->device->name,
		 path == PATH_DGRAM ? "dgrm" : "rdm");
	if ((path == PATH_RDM || (path == PATH_DIRECT && !tunables.forbids_p2p)) && any_accelerator_is_present())
		offer.caps |= FI_HMEM;
	if (path == PATH_RDM)
		offer_rdm(&offer);
	else
		offer_bare(&offer);
	return offer;
}

int offer_find(const struct fi_info *info, struct offer *offer)
{
	if (!info || !info->fabric_attr || !info->fabric_attr->name || !info->domain_attr || !info->domain_attr->name)
		return -FI_EINVAL;
	for (const struct card *card = cards(); card; card = card->next) {
		for (enum path path = 0; path < PATH_COUNT; path++) {
			*offer = offer_of(card, path);
			if (!strcmp(info->fabric_attr->name, offer->fabric_name) &&
			    !strcmp(info->domain_attr->name, offer->domain_name))
				return 0;
		}
	}
	return -FI_ENODEV;
}

uint64_t caps_implied(uint64_t caps)
{
	if (caps & (FI_MSG | FI_TAGGED) && !(caps & (FI_SEND | FI_RECV)))
		caps |= FI_SEND | FI_RECV;
	if (caps & (FI_RMA | FI_ATOMIC) && !(caps & RMA_CAPS & ~FI_RMA))
		caps |= RMA_CAPS & ~FI_RMA;
	return caps;
}
