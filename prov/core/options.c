/* fi_getopt() and fi_setopt(). The FI_OPT_EFA_* options have the numbers and meanings that they have for efa. */
#include <rdma/fi_ext.h>

#include "core/ep.h"
#include "nic/efa/query.h"

/* These two came after the headers of libfabric 2.1. */
#define OPTION_HOMOGENEOUS_PEERS (FI_OPT_EFA_RNR_RETRY + 7)
#define OPTION_USE_UNSOLICITED_WRITE_RECV (FI_OPT_EFA_RNR_RETRY + 8)

#define RDM_RNR_RETRIES 3
#define DEFAULT_MIN_MULTI_RECV 64

void srd_ep_options_init(struct srd_ep *ep, const struct fi_info *info)
{
	const struct srd_prov_info *prov_info = &ep->domain->prov_info;
	const struct srd_card *card = prov_info->card;
	const size_t any = info->ep_attr->max_msg_size ?: SIZE_MAX;
	const size_t inject = MIN(info->tx_attr->inject_size ?: SIZE_MAX, prov_info->inject);
	const bool has_protocol = prov_info->has_protocol;

	ep->options = (struct srd_ep_options){
		.max_size = { MIN(any, prov_info->max_message), has_protocol ? any : 0, MIN(any, prov_info->max_rma),
			      prov_info->max_atomic },
		.inject_size = { inject, has_protocol ? inject : 0, prov_info->max_rma ? inject : 0,
				 has_protocol ? inject : 0 },
		.min_multi_recv = DEFAULT_MIN_MULTI_RECV,
		/* The rdm path backs off by itself, and so keeps one slow peer from filling the send queue. */
		.rnr_retries = has_protocol ? RDM_RNR_RETRIES : SRD_RNR_RETRY_FOREVER,
		.uses_rdma =
			has_protocol ? card->has_rdma_read && srd_tunables.use_device_rdma : prov_info->max_rma > 0,
		.unsolicited_write_recv = prov_info->type != FI_EP_DGRAM && card->unsolicited_write_recv &&
					  srd_tunables.use_unsolicited_write_recv,
		.shm_permitted = true,
		.cuda_permitted = true,
	};
}

/* Where an option's value is kept, and what it may be set to. */
struct setting {
	void *value;
	size_t size;
	size_t limit;
	bool is_fixed_at_enable; /* the QP is created with it */
};

#define SETTING(field, limit, is_fixed_at_enable) \
	((struct setting){ &options->field, sizeof(options->field), limit, is_fixed_at_enable })

static struct setting setting_for(struct srd_ep *ep, int name)
{
	const struct srd_prov_info *prov_info = &ep->domain->prov_info;
	const size_t max_sizes[] = { prov_info->max_message, prov_info->max_message, prov_info->max_rma,
				     prov_info->max_atomic };
	struct srd_ep_options *options = &ep->options;

	switch (name) {
	case FI_OPT_MAX_MSG_SIZE ... FI_OPT_MAX_ATOMIC_SIZE:
		return SETTING(max_size[name - FI_OPT_MAX_MSG_SIZE], max_sizes[name - FI_OPT_MAX_MSG_SIZE], false);
	case FI_OPT_INJECT_MSG_SIZE ... FI_OPT_INJECT_ATOMIC_SIZE:
		return SETTING(inject_size[name - FI_OPT_INJECT_MSG_SIZE], prov_info->inject, false);
	case FI_OPT_MIN_MULTI_RECV:
		return SETTING(min_multi_recv, SIZE_MAX, false);
	case FI_OPT_FI_HMEM_P2P:
		return SETTING(p2p, FI_HMEM_P2P_DISABLED, false);
	case FI_OPT_CUDA_API_PERMITTED:
		return SETTING(cuda_permitted, true, false);
	case FI_OPT_SHARED_MEMORY_PERMITTED:
		return SETTING(shm_permitted, true, true);
	case FI_OPT_EFA_RNR_RETRY:
		return SETTING(rnr_retries, SRD_RNR_RETRY_FOREVER, true);
	case FI_OPT_EFA_USE_DEVICE_RDMA:
		return SETTING(uses_rdma, true, true);
	case OPTION_HOMOGENEOUS_PEERS:
		return SETTING(homogeneous_peers, true, false);
	case OPTION_USE_UNSOLICITED_WRITE_RECV:
		return SETTING(unsolicited_write_recv, true, true);
	case FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES:
		return SETTING(messages_in_order, true, false);
	case FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES:
		return SETTING(writes_in_order, true, false);
	default:
		return (struct setting){ 0 };
	}
}

/* The options that can only be read. False if name is not one of them. */
static bool read_only_value(const struct srd_ep *ep, int name, bool *flag)
{
	const bool has_protocol = ep->domain->prov_info.has_protocol;

	switch (name) {
	case FI_OPT_EFA_EMULATED_READ:
		*flag = has_protocol && !ep->options.uses_rdma;
		return true;
	case FI_OPT_EFA_EMULATED_WRITE:
		*flag = has_protocol && !(ep->options.uses_rdma && ep->domain->nic.card->has_rdma_write);
		return true;
	case FI_OPT_EFA_EMULATED_ATOMICS:
		*flag = has_protocol;
		return true;
	default:
		return false;
	}
}

int srd_ep_getopt(struct fid *fid, int level, int name, void *value, size_t *size)
{
	struct setting setting = setting_for(srd_to_ep(fid), name);
	size_t room;
	bool flag;
	SRD_LOCK(srd_to_ep(fid)->domain);

	if (read_only_value(srd_to_ep(fid), name, &flag))
		setting = (struct setting){ .value = &flag, .size = sizeof(flag) };
	if (level != FI_OPT_ENDPOINT || !setting.value)
		return -FI_ENOPROTOOPT;
	if (!value || !size)
		return -FI_EINVAL;
	room = *size;
	*size = setting.size;
	if (room < setting.size)
		return -FI_ETOOSMALL;
	memcpy(value, setting.value, setting.size);
	return 0;
}

/* The rdm path needs CUDA's calls for its copies, and the direct path has no way but P2P. */
static bool suits_hmem(const struct srd_ep *ep, int name, size_t number)
{
	const bool has_protocol = ep->domain->prov_info.has_protocol;

	if (name == FI_OPT_CUDA_API_PERMITTED)
		return number || !has_protocol;
	if (name == FI_OPT_FI_HMEM_P2P && number == FI_HMEM_P2P_DISABLED)
		return has_protocol;
	return name != FI_OPT_FI_HMEM_P2P || number != FI_HMEM_P2P_REQUIRED ||
	       srd_mr_table_has_p2p(&ep->domain->mr_table);
}

/* CUDA's copies keep no order. And an enabled rdm endpoint may be letting shm or the card fill its receives. */
static int check_messages_in_order(const struct srd_ep *ep)
{
	const bool has_protocol = ep->domain->prov_info.has_protocol;
	const int error = has_protocol && ep->caps & FI_HMEM ? -FI_EOPNOTSUPP :
							       srd_efa_query_in_order(&ep->domain->nic, IBV_WR_SEND);

	return !error && has_protocol && ep->enabled && !ep->options.messages_in_order ? -FI_EOPBADSTATE : error;
}

static int check_writes_in_order(const struct srd_ep *ep)
{
	const struct srd_nic *nic = &ep->domain->nic;

	if (!ep->options.uses_rdma || !nic->card->has_rdma_write || nic->card->max_rdma_size < SRD_ORDERED_BLOCK_SIZE)
		return -FI_EOPNOTSUPP;
	return srd_efa_query_in_order(nic, IBV_WR_RDMA_WRITE);
}

static int check_against_card(const struct srd_ep *ep, int name, size_t number)
{
	const struct srd_card *card = ep->domain->nic.card;

	if (name == FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES && number)
		return check_messages_in_order(ep);
	if (name == FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES && number)
		return check_writes_in_order(ep);
	if (name == FI_OPT_EFA_USE_DEVICE_RDMA && !number && ep->options.writes_in_order)
		return -FI_EOPNOTSUPP;
	if (name == FI_OPT_CUDA_API_PERMITTED && !srd_hmem_ops_for(FI_HMEM_CUDA))
		return -FI_EINVAL;
	if (ep->caps & FI_HMEM && !suits_hmem(ep, name, number))
		return -FI_EOPNOTSUPP;
	if (name == FI_OPT_EFA_USE_DEVICE_RDMA && srd_tunables.use_device_rdma != SRD_UNSET &&
	    srd_tunables.use_device_rdma != number)
		return -FI_EINVAL;
	if ((name == FI_OPT_EFA_USE_DEVICE_RDMA && number && !card->has_rdma_read) ||
	    (name == OPTION_USE_UNSOLICITED_WRITE_RECV && number && !card->unsolicited_write_recv) ||
	    (name == FI_OPT_EFA_RNR_RETRY && !card->has_rnr_retry))
		return -FI_EOPNOTSUPP;
	return 0;
}

int srd_ep_hold_cuda_permit(struct srd_ep *ep, bool holds)
{
	struct srd_mr_table *table = &ep->domain->mr_table;
	const int error = holds && !ep->options.holds_cuda_permit ? srd_mr_table_permit_hmem_calls(table) : 0;

	if (!holds && ep->options.holds_cuda_permit)
		srd_mr_table_withdraw_permit(table);
	ep->options.holds_cuda_permit = holds && !error;
	return error;
}

int srd_ep_setopt(struct fid *fid, int level, int name, const void *value, size_t size)
{
	struct srd_ep *ep = srd_to_ep(fid);
	const struct setting setting = setting_for(ep, name);
	size_t number = 0;
	int error;
	SRD_LOCK(ep->domain);

	if (level != FI_OPT_ENDPOINT || !setting.value)
		return -FI_ENOPROTOOPT;
	if (!value || size != setting.size)
		return -FI_EINVAL;
	memcpy(&number, value, size); /* the wire format limits us to little-endian hosts */
	if (number > setting.limit)
		return -FI_EINVAL;
	if (setting.is_fixed_at_enable && ep->enabled)
		return -FI_EOPBADSTATE;
	error = check_against_card(ep, name, number);
	if (!error && name == FI_OPT_CUDA_API_PERMITTED)
		error = srd_ep_hold_cuda_permit(ep, number && ep->enabled);
	if (!error)
		memcpy(setting.value, value, size);
	return error;
}
