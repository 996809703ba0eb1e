/*
 * Programs are tested against libfabric's efa provider, so hints that efa accepts are accepted here, even where
 * fi_getinfo(3) would allow a refusal. The result then shows the caller what it gets.
 */
#include "entry/hints.h"

#include <inttypes.h>
#include <stdio.h>

#include "entry/entry.h"

#define COPY_IF_GIVEN(to, from) ((from) ? (void)((to) = *(from)) : (void)0)

static bool take_address(const void *raw, size_t size, struct srd_address *address, bool *has)
{
	if (raw && size == sizeof(*address)) {
		memcpy(address, raw, size);
		*has = true;
	}
	return !raw || *has;
}

bool srd_hints_read(struct srd_hints *hints, uint32_t version, const char *node, const char *service, uint64_t flags,
		    const struct fi_info *given)
{
	const bool names_source = flags & FI_SOURCE;

	*hints = (struct srd_hints){ .version = version, .are_given = given };
	COPY_IF_GIVEN(hints->info, given);
	COPY_IF_GIVEN(hints->tx, hints->info.tx_attr);
	COPY_IF_GIVEN(hints->rx, hints->info.rx_attr);
	COPY_IF_GIVEN(hints->ep, hints->info.ep_attr);
	COPY_IF_GIVEN(hints->domain, hints->info.domain_attr);
	COPY_IF_GIVEN(hints->fabric, hints->info.fabric_attr);

	if (node) {
		*(names_source ? &hints->has_source : &hints->has_destination) = true;
		if (!srd_address_parse(node, service, names_source ? &hints->source : &hints->destination))
			return false;
	}
	return (names_source ||
		take_address(hints->info.src_addr, hints->info.src_addrlen, &hints->source, &hints->has_source)) &&
	       (hints->has_destination || take_address(hints->info.dest_addr, hints->info.dest_addrlen,
						       &hints->destination, &hints->has_destination));
}

int srd_hints_mr_modes(const struct srd_hints *hints)
{
	const int mr_mode = hints->domain.mr_mode;
	const bool has_bits = mr_mode & ~SRD_MR_BASIC;

	if (!hints->are_given || (!hints->info.domain_attr && !srd_hints_use_basic_mr(hints)))
		return ~0;
	return mr_mode | (srd_hints_use_basic_mr(hints) ? SRD_MR_KEY_MODES : 0) |
	       (hints->info.mode & SRD_LOCAL_MR && !has_bits ? FI_MR_LOCAL : 0);
}

/* An mr_mode of 0 leaves the keys open: such a caller gets an endpoint that is no target of RMA. */
static int mr_modes_required(const struct srd_hints *hints, const struct srd_prov_info *prov_info)
{
	const uint64_t caps = hints->info.caps;
	const bool is_target = srd_is_rma_target(caps) && hints->domain.mr_mode;

	return (prov_info->mr_mode & (FI_MR_LOCAL | (is_target ? SRD_MR_KEY_MODES : 0))) |
	       (caps & FI_HMEM && hints->info.domain_attr ? FI_MR_HMEM : 0);
}

#define TEXT_OF(value, type) fi_tostr_r((char[SRD_REFUSAL_SIZE]){ 0 }, SRD_REFUSAL_SIZE, value, type)

/* Each of these returns from its function if the hint cannot be met. */
#define REQUIRE(condition, ...) \
	do { \
		if (!(condition)) { \
			snprintf(refusal, SRD_REFUSAL_SIZE, __VA_ARGS__); \
			return false; \
		} \
	} while (0)
#define AT_MOST(field, limit) \
	REQUIRE((field) <= (uint64_t)(limit), #field " is %" PRIu64 ", and may be at most %" PRIu64, \
		(uint64_t)(field), (uint64_t)(limit))
#define ONLY(field, allowed, type) \
	REQUIRE(!((field) & ~(allowed)), #field " asks for %s", TEXT_OF(&(uint64_t){ (field) & ~(allowed) }, type))
#define OFFERS(field, needed) \
	REQUIRE(!((needed) & ~(field)), #field " lacks %s", TEXT_OF(&(uint64_t){ (needed) & ~(field) }, FI_TYPE_MODE))

static bool name_fits(const char *wanted, const char *name)
{
	return !wanted || !strcasecmp(wanted, name);
}

/* Like efa, we compare only the bus number, so callers leave the rest of the PCI address unset. */
static bool bus_fits(const struct fid_nic *wanted, const struct srd_card *card)
{
	return !wanted || !wanted->bus_attr || wanted->bus_attr->bus_type != FI_BUS_PCI ||
	       wanted->bus_attr->attr.pci.bus_id == srd_bus_of(card).attr.pci.bus_id;
}

static bool check_identity(const struct srd_hints *hints, const struct srd_prov_info *prov_info, char *refusal)
{
	struct fid_fabric *fabric = hints->fabric.fabric;
	struct fid_domain *domain = hints->domain.domain;

	REQUIRE(!hints->ep.type || hints->ep.type == prov_info->type, "ep_attr->type is %s",
		TEXT_OF(&hints->ep.type, FI_TYPE_EP_TYPE));
	REQUIRE(name_fits(hints->fabric.name, prov_info->fabric_name), "fabric_attr->name is %s", hints->fabric.name);
	REQUIRE(name_fits(hints->domain.name, prov_info->domain_name), "domain_attr->name is %s", hints->domain.name);
	REQUIRE(!fabric || srd_fabric_find_open(prov_info->fabric_name, fabric), "fabric_attr->fabric is another one");
	REQUIRE(!domain || srd_domain_find_open(prov_info, &fabric, domain, false),
		"domain_attr->domain is another one");
	REQUIRE(!hints->has_source || !memcmp(&hints->source.gid, &prov_info->card->gid, sizeof(union ibv_gid)),
		"the source address has another card's GID");
	REQUIRE(bus_fits(hints->info.nic, prov_info->card), "nic->bus_attr names another PCI bus");
	REQUIRE(!hints->info.addr_format || hints->info.addr_format == FI_ADDR_EFA, "addr_format is %s",
		TEXT_OF(&hints->info.addr_format, FI_TYPE_ADDR_FORMAT));
	REQUIRE(!hints->ep.protocol || hints->ep.protocol == FI_PROTO_EFA, "ep_attr->protocol is %s",
		TEXT_OF(&hints->ep.protocol, FI_TYPE_PROTOCOL));
	return true;
}

static bool check_caps_and_modes(const struct srd_hints *hints, const struct srd_prov_info *prov_info, char *refusal)
{
	const uint64_t caps = hints->info.caps, mode = hints->info.mode;
	const struct fi_tx_attr *tx_attr = &hints->tx;
	const struct fi_rx_attr *rx_attr = &hints->rx;
	const int mr_mode = hints->domain.mr_mode;
	const int lacking = mr_modes_required(hints, prov_info) & ~srd_hints_mr_modes(hints);

	ONLY(caps, prov_info->caps, FI_TYPE_CAPS);
	ONLY(tx_attr->caps, prov_info->caps | SRD_RX_ONLY_CAPS | FI_RMA_EVENT | FI_SOURCE_ERR, FI_TYPE_CAPS);
	ONLY(rx_attr->caps, prov_info->caps | SRD_TX_ONLY_CAPS | FI_FENCE | FI_MULTICAST | FI_NAMED_RX_CTX,
	     FI_TYPE_CAPS);
	if (hints->are_given)
		OFFERS(mode, prov_info->mode);
	if (tx_attr->mode)
		OFFERS(tx_attr->mode, prov_info->mode);
	if (rx_attr->mode)
		OFFERS(rx_attr->mode, prov_info->mode);
	REQUIRE(!(mr_mode & SRD_MR_SCALABLE) || mr_mode & SRD_MR_BASIC, "domain_attr->mr_mode asks for FI_MR_SCALABLE");
	REQUIRE(!lacking, "domain_attr->mr_mode lacks %s", TEXT_OF(&lacking, FI_TYPE_MR_MODE));
	return true;
}

static bool check_domain(const struct srd_hints *hints, const struct srd_prov_info *prov_info, char *refusal)
{
	const struct fi_domain_attr *domain_attr = &hints->domain;
	const struct ibv_device_attr *limits = &prov_info->card->dev_attr;

	AT_MOST(domain_attr->threading, FI_THREAD_ENDPOINT);
	AT_MOST(domain_attr->av_type, FI_AV_TABLE);
	REQUIRE(domain_attr->data_progress != FI_PROGRESS_AUTO || !prov_info->has_protocol,
		"domain_attr->progress is FI_PROGRESS_AUTO, and the rdm path has no progress thread");
	REQUIRE(domain_attr->resource_mgmt != FI_RM_ENABLED || prov_info->type != FI_EP_DGRAM,
		"domain_attr->resource_mgmt is FI_RM_ENABLED, and datagrams are not retried");
	ONLY(domain_attr->caps, prov_info->caps & SRD_DOMAIN_CAPS, FI_TYPE_CAPS);
	AT_MOST(domain_attr->cq_data_size, SRD_CQ_DATA_SIZE);
	AT_MOST(domain_attr->tx_ctx_cnt, limits->max_qp);
	AT_MOST(domain_attr->rx_ctx_cnt, limits->max_qp);
	AT_MOST(domain_attr->mr_iov_limit, 1);
	AT_MOST(domain_attr->mr_cnt, limits->max_mr);
	AT_MOST(domain_attr->mr_key_size, sizeof(uint64_t));
	AT_MOST(domain_attr->max_err_data, SRD_MAX_ERROR_TEXT);
	AT_MOST(domain_attr->auth_key_size, 0);
	AT_MOST(domain_attr->max_ep_auth_key, 0);
	AT_MOST(domain_attr->max_group_id, 0);
	return true;
}

static bool check_ep(const struct srd_hints *hints, const struct srd_prov_info *prov_info, char *refusal)
{
	const struct fi_ep_attr *ep_attr = &hints->ep;
	const uint64_t caps = hints->info.caps;

	AT_MOST(ep_attr->protocol_version, srd_protocol_version(prov_info, caps));
	AT_MOST(ep_attr->max_msg_size, srd_max_msg_size(prov_info, caps));
	AT_MOST(ep_attr->tx_ctx_cnt, 1);
	AT_MOST(ep_attr->rx_ctx_cnt, 1);
	AT_MOST(ep_attr->auth_key_size, 0);
	if (caps & (FI_RMA | FI_ATOMIC)) {
		AT_MOST(ep_attr->max_order_raw_size, prov_info->max_ordered);
		AT_MOST(ep_attr->max_order_war_size, prov_info->max_ordered);
		AT_MOST(ep_attr->max_order_waw_size, prov_info->max_ordered);
	}
	return true;
}

static bool check_tx(const struct fi_tx_attr *tx_attr, const struct srd_prov_info *prov_info, char *refusal)
{
	ONLY(tx_attr->op_flags, SRD_TX_OP_FLAGS, FI_TYPE_OP_FLAGS);
	ONLY(tx_attr->msg_order, prov_info->order, FI_TYPE_MSG_ORDER);
	AT_MOST(tx_attr->comp_order, 0);
	AT_MOST(tx_attr->inject_size, prov_info->inject);
	AT_MOST(tx_attr->size, prov_info->tx_size);
	AT_MOST(tx_attr->iov_limit, prov_info->tx_iov_limit);
	AT_MOST(tx_attr->rma_iov_limit, prov_info->rma_iov_limit);
	return true;
}

static bool check_rx(const struct fi_rx_attr *rx_attr, const struct srd_prov_info *prov_info, char *refusal)
{
	ONLY(rx_attr->op_flags, FI_COMPLETION | (prov_info->caps & FI_MULTI_RECV), FI_TYPE_OP_FLAGS);
	ONLY(rx_attr->msg_order, prov_info->order, FI_TYPE_MSG_ORDER);
	AT_MOST(rx_attr->comp_order, 0);
	AT_MOST(rx_attr->size, prov_info->rx_size);
	AT_MOST(rx_attr->iov_limit, prov_info->rx_iov_limit);
	return true;
}

bool srd_hints_are_met(const struct srd_hints *hints, const struct srd_prov_info *prov_info,
		       char refusal[SRD_REFUSAL_SIZE])
{
	return check_identity(hints, prov_info, refusal) && check_caps_and_modes(hints, prov_info, refusal) &&
	       check_domain(hints, prov_info, refusal) && check_ep(hints, prov_info, refusal) &&
	       check_tx(&hints->tx, prov_info, refusal) && check_rx(&hints->rx, prov_info, refusal);
}
