/* fi_getinfo(): the provider info of each card and path that meets the hints, cut down to what the hints ask for. */
#include "entry/entry.h"

/* Private to libfabric: a utility provider is looking for something to stack on. */
#define CORE_PROVIDER_ONLY (1ULL << 59)
#define MR_BASIC 1
#define PATH_COUNT 3

#define KINDS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC)
#define COMM_CAPS (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define DOMAIN_CAPS (COMM_CAPS | FI_PEER | FI_AV_USER_ID)
#define TX_CAPS (KINDS | FI_HMEM | FI_SEND | FI_READ | FI_WRITE)
#define RX_CAPS \
	(KINDS | FI_HMEM | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_MULTI_RECV | FI_SOURCE | FI_DIRECTED_RECV)
#define ANY_TAG_FORMAT 0xaaaaaaaaaaaaaaaa

/* The hints, with an empty struct for each that the caller left out. */
struct hints {
	struct fi_info info;
	struct fi_tx_attr tx;
	struct fi_rx_attr rx;
	struct fi_ep_attr ep;
	struct fi_domain_attr domain;
	struct fi_fabric_attr fabric;
	bool anything; /* there were no hints at all */
	bool has_source, has_destination;
	struct srd_address source, destination;
};

#define COPY_IF_GIVEN(to, from) ((from) ? (void)((to) = *(from)) : (void)0)

static bool take_address(const void *raw, size_t size, struct srd_address *address, bool *has)
{
	if (raw && size == sizeof(*address)) {
		memcpy(address, raw, size);
		*has = true;
	}
	return !raw || *has;
}

static bool read_hints(const char *node, const char *service, uint64_t flags, const struct fi_info *given,
		       struct hints *hints)
{
	const bool names_source = flags & FI_SOURCE;

	*hints = (struct hints){ .anything = !given };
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

static int mr_modes_accepted(const struct hints *hints)
{
	if (hints->anything)
		return ~(FI_MR_LOCAL | MR_BASIC);
	return hints->domain.mr_mode |
	       (hints->domain.mr_mode & MR_BASIC ? FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY : 0);
}

static uint64_t grant_caps(const struct srd_prov_info *prov_info, const struct hints *hints)
{
	const uint64_t asked = hints->info.caps | hints->tx.caps | hints->rx.caps;
	uint64_t caps = asked;

	if (!asked)
		caps = prov_info->caps & ~(SRD_SPECIAL_CAPS & ~(hints->anything ? FI_HMEM : 0));
	else if (!(asked & KINDS))
		caps |= prov_info->caps & KINDS;
	/* A caller that named no kind of transfer, and cannot use our MR modes, gets all but RMA and atomics. */
	if (!(asked & KINDS) && !hints->anything && prov_info->mr_mode & ~mr_modes_accepted(hints))
		caps &= ~(FI_RMA | FI_ATOMIC | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE);
	return srd_caps_implied(caps) | (caps & COMM_CAPS ? 0 : COMM_CAPS);
}

/* Messages alone need no keys, and on the rdm path no registration either. */
static int mr_modes_needed(const struct srd_prov_info *prov_info, uint64_t caps)
{
	return (prov_info->mr_mode & (caps & (FI_RMA | FI_ATOMIC) ? ~0 : FI_MR_LOCAL)) |
	       (caps & FI_HMEM ? FI_MR_HMEM : 0);
}

/* lnx reports its peer's protocol version as its own, and then accepts none but 1. */
static uint32_t protocol_version(const struct srd_prov_info *prov_info, uint64_t caps)
{
	return prov_info->has_protocol && !(caps & FI_PEER) ? 4 : 1;
}

#define REQUIRE(condition) \
	do { \
		if (!(condition)) \
			return #condition; \
	} while (0)
#define WITHIN(bits, allowed) (!((bits) & ~(allowed)))

static bool name_fits(const char *wanted, const char *name)
{
	return !wanted || !strcasecmp(wanted, name);
}

static const char *unmet_by_domain(const struct srd_prov_info *prov_info, const struct hints *hints)
{
	const struct fi_domain_attr *domain = &hints->domain;
	const struct ibv_device_attr *limits = &prov_info->card->dev_attr;

	REQUIRE(name_fits(hints->fabric.name, prov_info->fabric_name));
	REQUIRE(name_fits(domain->name, prov_info->domain_name));
	REQUIRE(!domain->domain || srd_domain_find_open(prov_info, domain->domain));
	REQUIRE(!hints->has_source || !memcmp(&hints->source.gid, &prov_info->card->gid, sizeof(union ibv_gid)));
	REQUIRE(domain->threading <= FI_THREAD_ENDPOINT && domain->av_type <= FI_AV_TABLE);
	REQUIRE(domain->data_progress != FI_PROGRESS_AUTO || !prov_info->has_protocol);
	REQUIRE(domain->resource_mgmt != FI_RM_ENABLED || prov_info->type != FI_EP_DGRAM);
	REQUIRE(WITHIN(domain->caps, prov_info->caps & DOMAIN_CAPS) && domain->cq_data_size <= SRD_CQ_DATA_SIZE);
	REQUIRE(domain->cq_cnt <= (size_t)limits->max_cq && domain->ep_cnt <= (size_t)limits->max_qp);
	REQUIRE(domain->max_ep_tx_ctx <= 1 && domain->max_ep_rx_ctx <= 1);
	REQUIRE(!domain->max_ep_stx_ctx && !domain->max_ep_srx_ctx && !domain->auth_key_size);
	REQUIRE(domain->mr_iov_limit <= 1 && domain->mr_cnt <= (size_t)limits->max_mr);
	REQUIRE(domain->tx_ctx_cnt <= (size_t)limits->max_qp && domain->rx_ctx_cnt <= (size_t)limits->max_qp);
	REQUIRE(domain->mr_key_size <= sizeof(uint64_t) && domain->max_err_data <= SRD_MAX_ERROR_TEXT);
	REQUIRE(!domain->max_ep_auth_key && !domain->max_group_id);
	return NULL;
}

static const char *unmet_by_ep(const struct srd_prov_info *prov_info, const struct hints *hints)
{
	const struct fi_ep_attr *ep = &hints->ep;
	const struct fi_tx_attr *tx = &hints->tx;
	const struct fi_rx_attr *rx = &hints->rx;
	const uint64_t caps = grant_caps(prov_info, hints);

	REQUIRE(!hints->info.addr_format || hints->info.addr_format == FI_ADDR_EFA);
	REQUIRE(!ep->type || ep->type == prov_info->type);
	REQUIRE(!ep->protocol || ep->protocol == FI_PROTO_EFA);
	REQUIRE(ep->protocol_version <= protocol_version(prov_info, caps));
	REQUIRE(WITHIN(caps, prov_info->caps));
	REQUIRE((!tx->mode || WITHIN(prov_info->mode, tx->mode)) && (!rx->mode || WITHIN(prov_info->mode, rx->mode)));
	REQUIRE(hints->anything || WITHIN(prov_info->mode, hints->info.mode));
	REQUIRE(hints->anything || WITHIN(mr_modes_needed(prov_info, caps), mr_modes_accepted(hints)));
	REQUIRE(ep->max_msg_size <= MAX(prov_info->max_message, caps & FI_RMA ? prov_info->max_rma : 0));
	REQUIRE(MAX(ep->max_order_raw_size, MAX(ep->max_order_war_size, ep->max_order_waw_size)) <=
		prov_info->max_atomic);
	REQUIRE(ep->tx_ctx_cnt <= 1 && ep->rx_ctx_cnt <= 1 && !ep->auth_key_size);
	REQUIRE(WITHIN(tx->msg_order | rx->msg_order, prov_info->order) && !tx->comp_order && !rx->comp_order);
	REQUIRE(WITHIN(tx->op_flags, SRD_TX_OP_FLAGS) && WITHIN(rx->op_flags, SRD_RX_OP_FLAGS));
	REQUIRE(tx->inject_size <= prov_info->inject);
	REQUIRE(tx->size <= prov_info->tx_size && rx->size <= prov_info->rx_size);
	REQUIRE(tx->iov_limit <= prov_info->tx_iov_limit && rx->iov_limit <= prov_info->rx_iov_limit);
	REQUIRE(tx->rma_iov_limit <= prov_info->rma_iov_limit);
	return NULL;
}

static void fill_ep(struct fi_info *info, const struct srd_prov_info *prov_info, const struct hints *hints)
{
	*info->tx_attr = (struct fi_tx_attr){
		.caps = info->caps & TX_CAPS,
		.mode = info->mode,
		.op_flags = hints->tx.op_flags,
		.msg_order = hints->anything ? prov_info->order : hints->tx.msg_order,
		.inject_size = hints->tx.inject_size ?: prov_info->inject,
		.size = hints->tx.size ?: prov_info->tx_size,
		.iov_limit = prov_info->tx_iov_limit,
		.rma_iov_limit = prov_info->rma_iov_limit,
		.tclass = hints->tx.tclass,
	};
	*info->rx_attr = (struct fi_rx_attr){
		.caps = info->caps & RX_CAPS,
		.mode = info->mode,
		.op_flags = hints->rx.op_flags,
		.msg_order = hints->anything ? prov_info->order : hints->rx.msg_order,
		.size = hints->rx.size ?: prov_info->rx_size,
		.iov_limit = prov_info->rx_iov_limit,
	};
	*info->ep_attr = (struct fi_ep_attr){
		.type = prov_info->type,
		.protocol = FI_PROTO_EFA,
		.protocol_version = protocol_version(prov_info, info->caps),
		.max_msg_size = hints->ep.max_msg_size ?:
					MAX(prov_info->max_message, info->caps & FI_RMA ? prov_info->max_rma : 0),
		.msg_prefix_size = prov_info->prefix,
		.max_order_raw_size = prov_info->max_atomic,
		.max_order_war_size = prov_info->max_atomic,
		.max_order_waw_size = prov_info->max_atomic,
		.mem_tag_format = info->caps & FI_TAGGED ? hints->ep.mem_tag_format ?: ANY_TAG_FORMAT : 0,
		.tx_ctx_cnt = 1,
		.rx_ctx_cnt = 1,
	};
}

/* Later releases of libfabric have a longer struct here, which fi_allocinfo() has zeroed. */
static void fill_domain(struct fi_info *info, const struct srd_prov_info *prov_info, const struct hints *hints)
{
	const struct ibv_device_attr *limits = &prov_info->card->dev_attr;
	const int usable_modes = prov_info->mr_mode | FI_MR_LOCAL;
	const int mr_mode = mr_modes_needed(prov_info, info->caps) | (usable_modes & mr_modes_accepted(hints));

	*info->domain_attr = (struct fi_domain_attr){
		.domain = srd_domain_find_open(prov_info, hints->domain.domain),
		.name = strdup(prov_info->domain_name),
		.threading = hints->domain.threading ?: FI_THREAD_SAFE,
		.control_progress = hints->domain.control_progress ?: FI_PROGRESS_AUTO,
		.data_progress = hints->domain.data_progress	 ?:
					 prov_info->has_protocol ? FI_PROGRESS_MANUAL :
								   FI_PROGRESS_AUTO,
		.resource_mgmt = hints->domain.resource_mgmt		?:
					 prov_info->type == FI_EP_DGRAM ? FI_RM_DISABLED :
									  FI_RM_ENABLED,
		.av_type = hints->domain.av_type ?: FI_AV_TABLE,
		.mr_mode = hints->domain.mr_mode & MR_BASIC ? MR_BASIC | (mr_mode & FI_MR_LOCAL) : mr_mode,
		.mr_key_size =
			MAX(hints->domain.mr_key_size, info->caps & FI_HMEM ? sizeof(uint64_t) : sizeof(uint32_t)),
		.cq_data_size = SRD_CQ_DATA_SIZE,
		.cq_cnt = limits->max_cq,
		.ep_cnt = limits->max_qp,
		.tx_ctx_cnt = limits->max_qp,
		.rx_ctx_cnt = limits->max_qp,
		.max_ep_tx_ctx = 1,
		.max_ep_rx_ctx = 1,
		.cntr_cnt = MAX(hints->domain.cntr_cnt, (size_t)limits->max_cq),
		.mr_iov_limit = 1,
		.caps = COMM_CAPS | ((info->caps | hints->domain.caps) & DOMAIN_CAPS),
		.max_err_data = SRD_MAX_ERROR_TEXT,
		.mr_cnt = limits->max_mr,
		.tclass = hints->domain.tclass,
	};
}

static void *copy_of(const struct srd_address *address, size_t *size)
{
	void *copy = malloc(sizeof(*address));

	*size = sizeof(*address);
	return copy ? memcpy(copy, address, sizeof(*address)) : NULL;
}

/* libfabric itself fills in the provider's name and the versions. */
static struct fi_info *describe(const struct srd_prov_info *prov_info, const struct hints *hints)
{
	struct fi_info *info = fi_allocinfo();

	if (!info)
		return NULL;
	info->caps = grant_caps(prov_info, hints);
	info->mode = prov_info->mode;
	info->addr_format = FI_ADDR_EFA;
	info->src_addr = copy_of(&(struct srd_address){ .gid = prov_info->card->gid }, &info->src_addrlen);
	if (hints->has_destination)
		info->dest_addr = copy_of(&hints->destination, &info->dest_addrlen);
	fill_ep(info, prov_info, hints);
	fill_domain(info, prov_info, hints);
	info->fabric_attr->name = strdup(prov_info->fabric_name);
	info->nic = srd_nic_info_of(prov_info->card);
	if (info->src_addr && (info->dest_addr || !hints->has_destination) && info->domain_attr->name &&
	    info->fabric_attr->name && info->nic)
		return info;
	fi_freeinfo(info);
	return NULL;
}

int srd_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *given,
		struct fi_info **results)
{
	/* Programs take the first result. Upstream lists its direct path first, unless the hints lack FI_CONTEXT2. */
	static const struct srd_path_ops *const orders[][PATH_COUNT] = {
		{ &srd_rdm_path, &srd_direct_path, &srd_dgram_path },
		{ &srd_direct_path, &srd_rdm_path, &srd_dgram_path }
	};
	const struct srd_path_ops *const *order = orders[!given || given->mode & FI_CONTEXT2];
	struct fi_info **last = results;
	struct hints hints;

	*results = NULL;
	if (flags & CORE_PROVIDER_ONLY || FI_VERSION_LT(version, FI_VERSION(1, 5)) ||
	    !read_hints(node, service, flags, given, &hints))
		return -FI_ENODATA;
	for (size_t i = 0; i < PATH_COUNT; i++) {
		for (const struct srd_card *card = srd_card_list(); card; card = card->next) {
			const struct srd_prov_info prov_info = srd_prov_info_of(card, order[i]);
			const char *unmet = unmet_by_domain(&prov_info, &hints) ?: unmet_by_ep(&prov_info, &hints);

			if (!srd_card_is_listed(card, srd_card_list(),
						given && given->domain_attr && given->domain_attr->name))
				continue;
			if (unmet) {
				srd_info(FI_LOG_CORE, "%s of %s needs %s", prov_info.domain_name, prov_info.fabric_name,
					 unmet);
				continue;
			}
			*last = describe(&prov_info, &hints);
			if (!*last) {
				fi_freeinfo(*results);
				*results = NULL;
				return -FI_ENOMEM;
			}
			last = &(*last)->next;
		}
	}
	return *results ? 0 : -FI_ENODATA;
}
