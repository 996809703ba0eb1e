/*
 * fi_getinfo(): the provider info of each card and path that meets the hints, cut down to what the hints ask for.
 * A field has the value that libfabric's efa provider gives it, unless srd really differs.
 */
#include "entry/entry.h"
#include "entry/hints.h"

/* Private to libfabric: a utility provider is looking for something to stack on. */
#define CORE_PROVIDER_ONLY (1ULL << 59)
#define PATH_COUNT 3

#define KINDS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC)
#define TX_CAPS (KINDS | FI_HMEM | SRD_TX_ONLY_CAPS)
#define RX_CAPS (KINDS | FI_HMEM | SRD_RX_ONLY_CAPS)
#define TARGET_MR_MODES (FI_MR_VIRT_ADDR | FI_MR_PROV_KEY)
#define ANY_TAG_FORMAT 0xaaaaaaaaaaaaaaaa
#define USUAL_CONTEXT_COUNT 1024

/* FI_MULTI_RECV rules out zero-copy receive, so an endpoint that might use that has FI_MULTI_RECV only on request. */
static bool suits_zero_copy(const struct srd_hints *hints, uint64_t caps)
{
	return !(caps & (FI_TAGGED | FI_ATOMIC | FI_DIRECTED_RECV)) && hints->domain.mr_mode & FI_MR_LOCAL &&
	       !((hints->tx.msg_order | hints->rx.msg_order) & FI_ORDER_SAS) &&
	       !((hints->info.caps | hints->rx.caps) & FI_MULTI_RECV);
}

/* A caller that names capabilities gets those, the directions that they imply, and the ones that cost nothing. */
static uint64_t grant_caps(const struct srd_hints *hints, const struct srd_prov_info *prov_info)
{
	const uint64_t asked = hints->info.caps;
	/* lnx adds FI_PEER to its caller's capabilities, even if those are 0 and so stand for all. */
	const uint64_t for_owner = asked & FI_PEER && !(asked & KINDS) ? KINDS : 0;
	const bool accepts_keys = hints->info.domain_attr && !(TARGET_MR_MODES & ~srd_hints_mr_modes(hints));
	uint64_t caps = asked ? srd_caps_implied(asked | for_owner) | FI_MULTI_RECV | SRD_COMM_CAPS : ~SRD_SPECIAL_CAPS;

	caps &= prov_info->caps;
	if (prov_info->has_protocol && (asked & SRD_COMM_CAPS) == FI_REMOTE_COMM)
		caps &= ~FI_LOCAL_COMM;
	if (suits_zero_copy(hints, caps))
		caps &= ~FI_MULTI_RECV;
	if (hints->are_given && !accepts_keys && srd_is_rma_target(caps))
		caps &= ~SRD_REMOTE_CAPS;
	return caps;
}

/* The same for tx_attr or rx_attr. available is what the path has on that side. */
static uint64_t grant_side_caps(uint64_t available, uint64_t caps, uint64_t asked)
{
	const uint64_t named = asked ? asked & ~(SRD_COMM_CAPS | FI_MULTI_RECV) : (caps | FI_SOURCE) & available;

	return named | ((srd_caps_implied(named) | (caps & FI_MULTI_RECV)) & available);
}

/* Leaves out the mr_mode bits that make no difference to an endpoint with these capabilities. */
static int relevant_mr_modes(int mr_mode, uint64_t caps)
{
	if (!(caps & FI_HMEM))
		mr_mode &= ~FI_MR_HMEM;
	if (srd_is_rma_target(caps))
		return mr_mode;
	return mr_mode & (FI_MR_LOCAL | FI_MR_HMEM) ? mr_mode & ~TARGET_MR_MODES : 0;
}

static int grant_mr_mode(const struct srd_hints *hints, const struct srd_prov_info *prov_info, uint64_t caps)
{
	const int offered = hints->info.domain_attr ? hints->domain.mr_mode : ~FI_MR_LOCAL | prov_info->mr_mode;
	/* The rdm path does not need FI_MR_LOCAL, but descriptors save it copies. */
	const int usable = prov_info->mr_mode | (offered & FI_MR_LOCAL) | (prov_info->caps & FI_HMEM ? FI_MR_HMEM : 0);

	/*
	 * MPICH 4.3 and 5.0.1 first ask with version 0 and no hints, and then offer the mr_mode that they got. They
	 * take FI_MR_BASIC alone to mean offsets and keys of their own choice, and their RMA fails, as it does on efa.
	 */
	if (!hints->version && !hints->are_given)
		return SRD_MR_BASIC | SRD_MR_KEY_MODES;
	if (srd_hints_use_basic_mr(hints))
		return SRD_MR_BASIC | (usable & hints->domain.mr_mode);
	return usable & ~offered ? relevant_mr_modes(usable & offered, caps) : usable;
}

/* efa needs FI_CONTEXT2 on the paths without a protocol. We do not, but a caller that offers it gets efa's answer. */
static uint64_t grant_mode(const struct srd_hints *hints, const struct srd_prov_info *prov_info)
{
	const uint64_t offered = hints->are_given ? hints->info.mode : FI_CONTEXT2;

	return prov_info->mode | (prov_info->has_protocol ? 0 : offered & FI_CONTEXT2);
}

static size_t ordered_size(const struct fi_info *info, const struct srd_prov_info *prov_info, uint64_t order,
			   size_t asked)
{
	if (asked && info->caps & (FI_RMA | FI_ATOMIC))
		return MIN(asked, prov_info->max_ordered);
	return info->tx_attr->msg_order & order ? prov_info->max_ordered : 0;
}

static void fill_ep(struct fi_info *info, const struct srd_hints *hints, const struct srd_prov_info *prov_info)
{
	*info->tx_attr = (struct fi_tx_attr){
		.caps = grant_side_caps(prov_info->caps & TX_CAPS, info->caps, hints->tx.caps),
		.mode = grant_mode(hints, prov_info),
		.op_flags = hints->tx.op_flags,
		.msg_order = hints->info.tx_attr ? hints->tx.msg_order : prov_info->order,
		.inject_size = hints->tx.inject_size ?: prov_info->inject,
		.size = hints->tx.size ?: prov_info->tx_size,
		.iov_limit = hints->tx.iov_limit ?: prov_info->tx_iov_limit,
		.rma_iov_limit = hints->tx.rma_iov_limit ?: prov_info->rma_iov_limit,
		.tclass = hints->tx.tclass,
	};
	*info->rx_attr = (struct fi_rx_attr){
		.caps = grant_side_caps(prov_info->caps & RX_CAPS, info->caps, hints->rx.caps),
		.mode = grant_mode(hints, prov_info),
		.op_flags = hints->rx.op_flags,
		.msg_order = hints->info.rx_attr ? hints->rx.msg_order : prov_info->order,
		.size = hints->rx.size ?: prov_info->rx_size,
		.iov_limit = hints->rx.iov_limit ?: prov_info->rx_iov_limit,
	};
	*info->ep_attr = (struct fi_ep_attr){
		.type = prov_info->type,
		.protocol = FI_PROTO_EFA,
		.protocol_version = srd_protocol_version(prov_info, info->caps),
		.max_msg_size = srd_max_msg_size(prov_info, info->caps),
		.msg_prefix_size = prov_info->prefix,
		.max_order_raw_size = ordered_size(info, prov_info, FI_ORDER_ATOMIC_RAW, hints->ep.max_order_raw_size),
		.max_order_war_size = ordered_size(info, prov_info, FI_ORDER_ATOMIC_WAR, hints->ep.max_order_war_size),
		.max_order_waw_size = ordered_size(info, prov_info, FI_ORDER_ATOMIC_WAW, hints->ep.max_order_waw_size),
		.mem_tag_format = prov_info->caps & FI_TAGGED ? ANY_TAG_FORMAT : 0,
		.tx_ctx_cnt = 1,
		.rx_ctx_cnt = 1,
	};
}

/* Libfabric 2.5 added max_cntr_value and max_err_cntr_value to the struct, which fi_allocinfo() has made room for. */
static void fill_counter_limits(struct fi_domain_attr *attr)
{
	const uint64_t limits[] = { UINT64_MAX, UINT64_MAX };

	if (FI_VERSION_GE(fi_version(), FI_VERSION(2, 5)))
		memcpy((char *)attr + roundup(offsetof(struct fi_domain_attr, max_group_id) + 1, sizeof(uint64_t)),
		       limits, sizeof(limits));
}

static enum fi_resource_mgmt resource_mgmt(const struct srd_hints *hints, const struct srd_prov_info *prov_info)
{
	if (prov_info->has_protocol)
		return hints->domain.resource_mgmt ?: FI_RM_ENABLED;
	return prov_info->type == FI_EP_DGRAM ? FI_RM_DISABLED : FI_RM_ENABLED;
}

static void fill_domain(struct fi_info *info, const struct srd_hints *hints, const struct srd_prov_info *prov_info)
{
	const struct ibv_device_attr *limits = &prov_info->card->dev_attr;
	const enum fi_progress own_progress = prov_info->has_protocol ? FI_PROGRESS_MANUAL : FI_PROGRESS_AUTO;
	const enum fi_progress progress = hints->domain.data_progress ?: own_progress;
	const size_t key_size = info->caps & FI_HMEM ? sizeof(uint64_t) : sizeof(uint32_t);
	const size_t contexts = MIN(limits->max_qp, USUAL_CONTEXT_COUNT);

	*info->domain_attr = (struct fi_domain_attr){
		.name = strdup(prov_info->domain_name),
		.threading = hints->domain.threading ?: FI_THREAD_SAFE,
		.control_progress = hints->domain.control_progress ?: progress,
		.data_progress = progress,
		.resource_mgmt = resource_mgmt(hints, prov_info),
		.av_type = hints->domain.av_type ?: FI_AV_TABLE,
		.mr_mode = grant_mr_mode(hints, prov_info, info->caps),
		.mr_key_size = MAX(hints->domain.mr_key_size, key_size),
		.cq_data_size = SRD_CQ_DATA_SIZE,
		.cq_cnt = limits->max_cq,
		.ep_cnt = limits->max_qp,
		.tx_ctx_cnt = MAX(hints->domain.tx_ctx_cnt, contexts),
		.rx_ctx_cnt = MAX(hints->domain.rx_ctx_cnt, contexts),
		.max_ep_tx_ctx = 1,
		.max_ep_rx_ctx = 1,
		.cntr_cnt = MAX(hints->domain.cntr_cnt, (size_t)limits->max_cq),
		.mr_iov_limit = 1,
		.caps = SRD_COMM_CAPS | ((info->caps | hints->domain.caps) & SRD_DOMAIN_CAPS),
		.max_err_data = SRD_MAX_ERROR_TEXT,
		.mr_cnt = limits->max_mr,
		.tclass = hints->domain.tclass,
	};
	fill_counter_limits(info->domain_attr);
}

/* Open MPI's components share what is returned here, and count their references by it. */
static void fill_open_objects(struct fi_info *info, const struct srd_hints *hints,
			      const struct srd_prov_info *prov_info)
{
	struct fid_fabric *fabric = hints->fabric.fabric;

	info->domain_attr->domain = srd_domain_find_open(prov_info, &fabric, hints->domain.domain,
							 info->domain_attr->threading != FI_THREAD_DOMAIN);
	info->fabric_attr->fabric = fabric ?: srd_fabric_find_open(prov_info->fabric_name, NULL);
}

static void *copy_of(const struct srd_address *address, size_t *size)
{
	void *copy = malloc(sizeof(*address));

	*size = sizeof(*address);
	return copy ? memcpy(copy, address, sizeof(*address)) : NULL;
}

/* libfabric itself fills in the provider's name and the versions. */
static struct fi_info *describe(const struct srd_hints *hints, const struct srd_prov_info *prov_info)
{
	struct fi_info *info = fi_allocinfo();

	if (!info)
		return NULL;
	info->caps = grant_caps(hints, prov_info);
	info->mode = grant_mode(hints, prov_info);
	info->addr_format = FI_ADDR_EFA;
	info->handle = hints->info.handle;
	info->src_addr = copy_of(&(struct srd_address){ .gid = prov_info->card->gid }, &info->src_addrlen);
	if (hints->has_destination)
		info->dest_addr = copy_of(&hints->destination, &info->dest_addrlen);
	fill_ep(info, hints, prov_info);
	fill_domain(info, hints, prov_info);
	if (prov_info->mr_mode & FI_MR_LOCAL & ~info->domain_attr->mr_mode)
		info->mode |= SRD_LOCAL_MR;
	fill_open_objects(info, hints, prov_info);
	info->fabric_attr->name = strdup(prov_info->fabric_name);
	info->nic = srd_nic_info_of(prov_info->card);
	if (info->src_addr && (info->dest_addr || !hints->has_destination) && info->domain_attr->name &&
	    info->fabric_attr->name && info->nic)
		return info;
	fi_freeinfo(info);
	return NULL;
}

/* Appends a result for each card on which the path meets the hints, and logs at that level why others do not. */
static int list_path(const struct srd_hints *hints, const struct srd_path_ops *path, enum fi_log_level level,
		     struct fi_info ***last)
{
	for (const struct srd_card *card = srd_card_list(); card; card = card->next) {
		const struct srd_prov_info prov_info = srd_prov_info_of(card, path);
		char refusal[SRD_REFUSAL_SIZE] = "FI_SRD_IFACE, or the presence of an EFA card, leaves this card out";

		if (!srd_card_is_listed(card, srd_card_list(), hints->domain.name) ||
		    !srd_hints_are_met(hints, &prov_info, refusal)) {
			FI_LOG(&srd_provider, level, FI_LOG_CORE, "not offering %s of %s: %s\n", prov_info.domain_name,
			       prov_info.fabric_name, refusal);
			continue;
		}
		**last = describe(hints, &prov_info);
		if (!**last)
			return -FI_ENOMEM;
		*last = &(**last)->next;
	}
	return 0;
}

/* Programs take the first result. efa's is its direct path, for a caller that accepts all of that path's modes. */
static bool prefers_direct(const struct srd_hints *hints)
{
	const uint64_t mode = hints->info.mode;

	return !hints->are_given || (mode & (hints->tx.mode ?: mode) & (hints->rx.mode ?: mode) & FI_CONTEXT2 &&
				     (!hints->domain.mr_mode || srd_hints_mr_modes(hints) & FI_MR_ALLOCATED));
}

static int list_paths(const struct srd_hints *hints, enum fi_log_level level, struct fi_info **results)
{
	static const struct srd_path_ops *const orders[][PATH_COUNT] = {
		{ &srd_rdm_path, &srd_direct_path, &srd_dgram_path },
		{ &srd_direct_path, &srd_rdm_path, &srd_dgram_path }
	};
	const struct srd_path_ops *const *order = orders[prefers_direct(hints)];
	struct fi_info **last = results;

	for (size_t i = 0; i < PATH_COUNT; i++) {
		if (list_path(hints, order[i], level, &last)) {
			fi_freeinfo(*results);
			*results = NULL;
			return -FI_ENOMEM;
		}
	}
	return *results ? 0 : -FI_ENODATA;
}

static int decline(enum fi_log_level level, const char *why)
{
	FI_LOG(&srd_provider, level, FI_LOG_CORE, "not offering anything: %s\n", why);
	return -FI_ENODATA;
}

int srd_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *given,
		struct fi_info **results)
{
	/* As in libfabric's own log, a refusal is a warning only for a caller that has asked for us by name. */
	const char *wanted = given && given->fabric_attr ? given->fabric_attr->prov_name : NULL;
	const enum fi_log_level level = wanted && !strcasecmp(wanted, srd_provider.name) ? FI_LOG_WARN : FI_LOG_INFO;
	struct srd_hints hints;
	int error;

	*results = NULL;
	if (flags & CORE_PROVIDER_ONLY)
		return decline(FI_LOG_INFO, "utility providers are not to be stacked on srd");
	if (!srd_hints_read(&hints, version, node, service, flags, given))
		return decline(level, "the node is no GID, or an address in the hints does not have 32 bytes");
	if (!srd_card_list())
		return decline(level, "libibverbs lists no card that srd supports");
	error = list_paths(&hints, FI_LOG_INFO, results);
	if (error == -FI_ENODATA && level == FI_LOG_WARN && !fi_log_enabled(&srd_provider, FI_LOG_INFO, FI_LOG_CORE))
		return list_paths(&hints, level, results);
	return error;
}
