/* fi_getinfo(): each offer that meets the hints, cut down to what they ask for. */
#include "core/info.h"

#include <rdma/fi_endpoint.h>

#include "core/domain.h"

/* Private to libfabric: a utility provider is looking for something to stack on. */
#define CORE_PROVIDER_ONLY (1ULL << 59)
#define MR_BASIC 1

#define KINDS (FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC)
#define COMM_CAPS (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define DOMAIN_CAPS (COMM_CAPS | FI_PEER | FI_AV_USER_ID)
#define TX_CAPS (KINDS | FI_HMEM | FI_SEND | FI_READ | FI_WRITE)
#define RX_CAPS \
	(KINDS | FI_HMEM | FI_RECV | FI_REMOTE_READ | FI_REMOTE_WRITE | FI_MULTI_RECV | FI_SOURCE | FI_DIRECTED_RECV)
#define ANY_TAG_FORMAT 0xaaaaaaaaaaaaaaaa

/* The hints, with an empty struct for each that the caller left out. */
struct wanted {
	struct fi_info info;
	struct fi_tx_attr tx;
	struct fi_rx_attr rx;
	struct fi_ep_attr ep;
	struct fi_domain_attr domain;
	struct fi_fabric_attr fabric;
	bool anything; /* there were no hints at all */
	bool has_source, has_destination;
	struct address source, destination;
};

#define COPY_IF_GIVEN(to, from) ((from) ? (void)((to) = *(from)) : (void)0)

static bool take_address(const void *given, size_t size, struct address *address, bool *has)
{
	if (given && size == sizeof(*address)) {
		memcpy(address, given, size);
		*has = true;
	}
	return !given || *has;
}

static bool read_hints(const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
		       struct wanted *wanted)
{
	const bool names_source = flags & FI_SOURCE;

	*wanted = (struct wanted){ .anything = !hints };
	COPY_IF_GIVEN(wanted->info, hints);
	COPY_IF_GIVEN(wanted->tx, wanted->info.tx_attr);
	COPY_IF_GIVEN(wanted->rx, wanted->info.rx_attr);
	COPY_IF_GIVEN(wanted->ep, wanted->info.ep_attr);
	COPY_IF_GIVEN(wanted->domain, wanted->info.domain_attr);
	COPY_IF_GIVEN(wanted->fabric, wanted->info.fabric_attr);

	if (node) {
		*(names_source ? &wanted->has_source : &wanted->has_destination) = true;
		if (!address_parse(node, service, names_source ? &wanted->source : &wanted->destination))
			return false;
	}
	return (names_source ||
		take_address(wanted->info.src_addr, wanted->info.src_addrlen, &wanted->source, &wanted->has_source)) &&
	       (wanted->has_destination || take_address(wanted->info.dest_addr, wanted->info.dest_addrlen,
							&wanted->destination, &wanted->has_destination));
}

static int mr_modes_accepted(const struct wanted *wanted)
{
	if (wanted->anything)
		return ~(FI_MR_LOCAL | MR_BASIC);
	return wanted->domain.mr_mode |
	       (wanted->domain.mr_mode & MR_BASIC ? FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY : 0);
}

static uint64_t grant_caps(const struct offer *offer, const struct wanted *wanted)
{
	const uint64_t asked = wanted->info.caps | wanted->tx.caps | wanted->rx.caps;
	uint64_t caps = asked;

	if (!asked)
		caps = offer->caps & ~(SPECIAL_CAPS & ~(wanted->anything ? FI_HMEM : 0));
	else if (!(asked & KINDS))
		caps |= offer->caps & KINDS;
	/* A caller that did not ask for keys, and cannot deal with ours, gets the rest. */
	if (!(asked & KINDS) && !wanted->anything && offer->mr_mode & ~mr_modes_accepted(wanted))
		caps &= ~(FI_RMA | FI_ATOMIC | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE);
	return caps_implied(caps) | (caps & COMM_CAPS ? 0 : COMM_CAPS);
}

/* Messages alone need no keys, and on the rdm path no registration either. */
static int mr_modes_needed(const struct offer *offer, uint64_t caps)
{
	return (offer->mr_mode & (caps & (FI_RMA | FI_ATOMIC) ? ~0 : FI_MR_LOCAL)) | (caps & FI_HMEM ? FI_MR_HMEM : 0);
}

/* lnx takes its peer's version for its own, and then accepts none but 1. */
static uint32_t protocol_version(const struct offer *offer, uint64_t caps)
{
	return offer->path == PATH_RDM && !(caps & FI_PEER) ? 4 : 1;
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

static const char *unmet_by_domain(const struct offer *offer, const struct wanted *wanted)
{
	const struct fi_domain_attr *domain = &wanted->domain;
	const struct ibv_device_attr *limits = &offer->card->verbs;

	REQUIRE(name_fits(wanted->fabric.name, offer->fabric_name));
	REQUIRE(name_fits(domain->name, offer->domain_name));
	REQUIRE(!domain->domain || domain_find_open(offer, domain->domain));
	REQUIRE(!wanted->has_source || !memcmp(&wanted->source.gid, &offer->card->gid, sizeof(union ibv_gid)));
	REQUIRE(domain->threading <= FI_THREAD_ENDPOINT && domain->av_type <= FI_AV_TABLE);
	REQUIRE(domain->data_progress != FI_PROGRESS_AUTO || offer->path != PATH_RDM);
	REQUIRE(domain->resource_mgmt != FI_RM_ENABLED || offer->path != PATH_DGRAM);
	REQUIRE(WITHIN(domain->caps, offer->caps & DOMAIN_CAPS) && domain->cq_data_size <= CQ_DATA_SIZE);
	REQUIRE(domain->cq_cnt <= (size_t)limits->max_cq && domain->ep_cnt <= (size_t)limits->max_qp);
	REQUIRE(domain->max_ep_tx_ctx <= 1 && domain->max_ep_rx_ctx <= 1);
	REQUIRE(!domain->max_ep_stx_ctx && !domain->max_ep_srx_ctx && !domain->auth_key_size);
	REQUIRE(domain->mr_iov_limit <= 1 && domain->mr_cnt <= (size_t)limits->max_mr);
	REQUIRE(domain->tx_ctx_cnt <= (size_t)limits->max_qp && domain->rx_ctx_cnt <= (size_t)limits->max_qp);
	REQUIRE(domain->mr_key_size <= sizeof(uint64_t) && domain->max_err_data <= MAX_ERROR_TEXT);
	REQUIRE(!domain->max_ep_auth_key && !domain->max_group_id);
	return NULL;
}

static const char *unmet_by_endpoint(const struct offer *offer, const struct wanted *wanted)
{
	const struct fi_ep_attr *ep = &wanted->ep;
	const struct fi_tx_attr *tx = &wanted->tx;
	const struct fi_rx_attr *rx = &wanted->rx;
	const uint64_t caps = grant_caps(offer, wanted);

	REQUIRE(!wanted->info.addr_format || wanted->info.addr_format == FI_ADDR_EFA);
	REQUIRE(!ep->type || ep->type == offer->type);
	REQUIRE(!ep->protocol || ep->protocol == FI_PROTO_EFA);
	REQUIRE(ep->protocol_version <= protocol_version(offer, caps));
	REQUIRE(WITHIN(caps, offer->caps));
	REQUIRE((!tx->mode || WITHIN(offer->mode, tx->mode)) && (!rx->mode || WITHIN(offer->mode, rx->mode)));
	REQUIRE(wanted->anything || WITHIN(offer->mode, wanted->info.mode));
	REQUIRE(wanted->anything || WITHIN(mr_modes_needed(offer, caps), mr_modes_accepted(wanted)));
	REQUIRE(ep->max_msg_size <= MAX(offer->max_message, caps & FI_RMA ? offer->max_rma : 0));
	REQUIRE(MAX(ep->max_order_raw_size, MAX(ep->max_order_war_size, ep->max_order_waw_size)) <= offer->max_atomic);
	REQUIRE(ep->tx_ctx_cnt <= 1 && ep->rx_ctx_cnt <= 1 && !ep->auth_key_size);
	REQUIRE(WITHIN(tx->msg_order | rx->msg_order, offer->order) && !tx->comp_order && !rx->comp_order);
	REQUIRE(WITHIN(tx->op_flags, TX_OP_FLAGS) && WITHIN(rx->op_flags, RX_OP_FLAGS));
	REQUIRE(tx->inject_size <= offer->inject);
	REQUIRE(tx->size <= offer->tx_size && rx->size <= offer->rx_size);
	REQUIRE(tx->iov_limit <= offer->tx_pieces && rx->iov_limit <= offer->rx_pieces);
	REQUIRE(tx->rma_iov_limit <= offer->remote_pieces);
	return NULL;
}

static void fill_endpoint(struct fi_info *info, const struct offer *offer, const struct wanted *wanted)
{
	*info->tx_attr = (struct fi_tx_attr){
		.caps = info->caps & TX_CAPS,
		.mode = info->mode,
		.op_flags = wanted->tx.op_flags,
		.msg_order = wanted->anything ? offer->order : wanted->tx.msg_order,
		.inject_size = wanted->tx.inject_size ?: offer->inject,
		.size = wanted->tx.size ?: offer->tx_size,
		.iov_limit = offer->tx_pieces,
		.rma_iov_limit = offer->remote_pieces,
		.tclass = wanted->tx.tclass,
	};
	*info->rx_attr = (struct fi_rx_attr){
		.caps = info->caps & RX_CAPS,
		.mode = info->mode,
		.op_flags = wanted->rx.op_flags,
		.msg_order = wanted->anything ? offer->order : wanted->rx.msg_order,
		.size = wanted->rx.size ?: offer->rx_size,
		.iov_limit = offer->rx_pieces,
	};
	*info->ep_attr = (struct fi_ep_attr){
		.type = offer->type,
		.protocol = FI_PROTO_EFA,
		.protocol_version = protocol_version(offer, info->caps),
		.max_msg_size =
			wanted->ep.max_msg_size ?: MAX(offer->max_message, info->caps & FI_RMA ? offer->max_rma : 0),
		.msg_prefix_size = offer->prefix,
		.max_order_raw_size = offer->max_atomic,
		.max_order_war_size = offer->max_atomic,
		.max_order_waw_size = offer->max_atomic,
		.mem_tag_format = info->caps & FI_TAGGED ? wanted->ep.mem_tag_format ?: ANY_TAG_FORMAT : 0,
		.tx_ctx_cnt = 1,
		.rx_ctx_cnt = 1,
	};
}

/* Later releases of libfabric have a longer struct here, which fi_allocinfo() has zeroed. */
static void fill_domain(struct fi_info *info, const struct offer *offer, const struct wanted *wanted)
{
	const struct ibv_device_attr *limits = &offer->card->verbs;
	const int offered_modes = offer->mr_mode | FI_MR_LOCAL;
	const int mr_mode = mr_modes_needed(offer, info->caps) | (offered_modes & mr_modes_accepted(wanted));

	*info->domain_attr = (struct fi_domain_attr){
		.domain = domain_find_open(offer, wanted->domain.domain),
		.name = strdup(offer->domain_name),
		.threading = wanted->domain.threading ?: FI_THREAD_SAFE,
		.control_progress = wanted->domain.control_progress ?: FI_PROGRESS_AUTO,
		.data_progress = wanted->domain.data_progress	 ?:
					 offer->path == PATH_RDM ? FI_PROGRESS_MANUAL :
								   FI_PROGRESS_AUTO,
		.resource_mgmt = wanted->domain.resource_mgmt	   ?:
					 offer->path == PATH_DGRAM ? FI_RM_DISABLED :
								     FI_RM_ENABLED,
		.av_type = wanted->domain.av_type ?: FI_AV_TABLE,
		.mr_mode = wanted->domain.mr_mode & MR_BASIC ? MR_BASIC | (mr_mode & FI_MR_LOCAL) : mr_mode,
		.mr_key_size =
			MAX(wanted->domain.mr_key_size, info->caps & FI_HMEM ? sizeof(uint64_t) : sizeof(uint32_t)),
		.cq_data_size = CQ_DATA_SIZE,
		.cq_cnt = limits->max_cq,
		.ep_cnt = limits->max_qp,
		.tx_ctx_cnt = limits->max_qp,
		.rx_ctx_cnt = limits->max_qp,
		.max_ep_tx_ctx = 1,
		.max_ep_rx_ctx = 1,
		.cntr_cnt = MAX(wanted->domain.cntr_cnt, (size_t)limits->max_cq),
		.mr_iov_limit = 1,
		.caps = COMM_CAPS | ((info->caps | wanted->domain.caps) & DOMAIN_CAPS),
		.max_err_data = MAX_ERROR_TEXT,
		.mr_cnt = limits->max_mr,
		.tclass = wanted->domain.tclass,
	};
}

static void *copy_of(const struct address *address, size_t *size)
{
	void *copy = malloc(sizeof(*address));

	*size = sizeof(*address);
	return copy ? memcpy(copy, address, sizeof(*address)) : NULL;
}

/* libfabric itself fills in the provider's name and the versions. */
static struct fi_info *describe(const struct offer *offer, const struct wanted *wanted)
{
	struct fi_info *info = fi_allocinfo();

	if (!info)
		return NULL;
	info->caps = grant_caps(offer, wanted);
	info->mode = offer->mode;
	info->addr_format = FI_ADDR_EFA;
	info->src_addr = copy_of(&(struct address){ .gid = offer->card->gid }, &info->src_addrlen);
	if (wanted->has_destination)
		info->dest_addr = copy_of(&wanted->destination, &info->dest_addrlen);
	fill_endpoint(info, offer, wanted);
	fill_domain(info, offer, wanted);
	info->fabric_attr->name = strdup(offer->fabric_name);
	info->nic = nic_info_of(offer->card);
	if (info->src_addr && (info->dest_addr || !wanted->has_destination) && info->domain_attr->name &&
	    info->fabric_attr->name && info->nic)
		return info;
	fi_freeinfo(info);
	return NULL;
}

int info_get(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
	     struct fi_info **results)
{
	/* Programs take the first. Upstream's is the direct path, but only for those that offer FI_CONTEXT2. */
	static const enum path orders[][PATH_COUNT] = { { PATH_RDM, PATH_DIRECT, PATH_DGRAM },
							{ PATH_DIRECT, PATH_RDM, PATH_DGRAM } };
	const enum path *order = orders[!hints || hints->mode & FI_CONTEXT2];
	struct fi_info **last = results;
	struct wanted wanted;

	*results = NULL;
	if (flags & CORE_PROVIDER_ONLY || FI_VERSION_LT(version, FI_VERSION(1, 5)) ||
	    !read_hints(node, service, flags, hints, &wanted))
		return -FI_ENODATA;
	for (const enum path *path = order; path < order + PATH_COUNT; path++) {
		for (const struct card *card = cards(); card; card = card->next) {
			const struct offer offer = offer_of(card, *path);
			const char *unmet = unmet_by_domain(&offer, &wanted) ?: unmet_by_endpoint(&offer, &wanted);

			if (!card_is_listed(card, cards(), hints && hints->domain_attr && hints->domain_attr->name))
				continue;
			if (unmet) {
				log_info(FI_LOG_CORE, "%s of %s needs %s", offer.domain_name, offer.fabric_name, unmet);
				continue;
			}
			*last = describe(&offer, &wanted);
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
