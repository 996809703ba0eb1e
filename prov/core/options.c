/* fi_getopt() and fi_setopt(). The FI_OPT_EFA_* options have the numbers and meanings that they have for efa. */
#include <rdma/fi_ext.h>

#include "core/endpoint.h"

/* These two came after the headers of libfabric 2.1. */
#define OPTION_HOMOGENEOUS_PEERS (FI_OPT_EFA_RNR_RETRY + 7)
#define OPTION_USE_UNSOLICITED_WRITE_RECV (FI_OPT_EFA_RNR_RETRY + 8)

#define RDM_RNR_RETRIES 3
#define DEFAULT_MIN_MULTI_RECV 64

void options_init(struct endpoint *endpoint, const struct fi_info *info)
{
	const struct offer *offer = &endpoint->domain->offer;
	const struct card *card = offer->card;
	const size_t any = info->ep_attr->max_msg_size ?: SIZE_MAX;
	const size_t inject = MIN(info->tx_attr->inject_size ?: SIZE_MAX, offer->inject);
	const bool is_rdm = offer->path == PATH_RDM;

	endpoint->options = (struct options){
		.max_size = { MIN(any, offer->max_message), is_rdm ? any : 0, MIN(any, offer->max_rma),
			      offer->max_atomic },
		.inject_size = { inject, is_rdm ? inject : 0, offer->max_rma ? inject : 0, is_rdm ? inject : 0 },
		.min_multi_recv = DEFAULT_MIN_MULTI_RECV,
		/* The rdm path backs off by itself, and so keeps one slow peer from filling the send queue. */
		.rnr_retries = is_rdm ? RDM_RNR_RETRIES : NIC_RETRY_FOREVER,
		.uses_rdma = is_rdm ? card->reads && tunables.use_device_rdma : offer->max_rma > 0,
		.writes_without_receive = offer->path != PATH_DGRAM && card->writes_without_receive &&
					  tunables.use_unsolicited_write_recv,
		.shm_permitted = true,
		.cuda_permitted = true,
	};
}

/* Where an option's value is. */
struct setting {
	void *value;
	size_t size;
	size_t limit;
	bool shapes_the_queue; /* so it cannot change once the endpoint is enabled */
};

#define SETTING(field, limit, shapes_the_queue) \
	((struct setting){ &options->field, sizeof(options->field), limit, shapes_the_queue })

static struct setting setting_for(struct endpoint *endpoint, int name)
{
	const struct offer *offer = &endpoint->domain->offer;
	const size_t max_sizes[] = { offer->max_message, offer->max_message, offer->max_rma, offer->max_atomic };
	struct options *options = &endpoint->options;

	switch (name) {
	case FI_OPT_MAX_MSG_SIZE ... FI_OPT_MAX_ATOMIC_SIZE:
		return SETTING(max_size[name - FI_OPT_MAX_MSG_SIZE], max_sizes[name - FI_OPT_MAX_MSG_SIZE], false);
	case FI_OPT_INJECT_MSG_SIZE ... FI_OPT_INJECT_ATOMIC_SIZE:
		return SETTING(inject_size[name - FI_OPT_INJECT_MSG_SIZE], offer->inject, false);
	case FI_OPT_MIN_MULTI_RECV:
		return SETTING(min_multi_recv, SIZE_MAX, false);
	case FI_OPT_FI_HMEM_P2P:
		return SETTING(p2p, FI_HMEM_P2P_DISABLED, false);
	case FI_OPT_CUDA_API_PERMITTED:
		return SETTING(cuda_permitted, true, false);
	case FI_OPT_SHARED_MEMORY_PERMITTED:
		return SETTING(shm_permitted, true, true);
	case FI_OPT_EFA_RNR_RETRY:
		return SETTING(rnr_retries, NIC_RETRY_FOREVER, true);
	case FI_OPT_EFA_USE_DEVICE_RDMA:
		return SETTING(uses_rdma, true, true);
	case OPTION_HOMOGENEOUS_PEERS:
		return SETTING(peers_are_alike, true, false);
	case OPTION_USE_UNSOLICITED_WRITE_RECV:
		return SETTING(writes_without_receive, true, true);
	default:
		return (struct setting){ 0 };
	}
}

/* The options that only tell. False if it is none of them. */
static bool fact_for(const struct endpoint *endpoint, int name, bool *fact)
{
	const bool is_rdm = endpoint->domain->offer.path == PATH_RDM;

	switch (name) {
	case FI_OPT_EFA_EMULATED_READ:
		*fact = is_rdm && !endpoint->options.uses_rdma;
		return true;
	case FI_OPT_EFA_EMULATED_WRITE:
		*fact = is_rdm && !(endpoint->options.uses_rdma && endpoint->domain->nic.card->writes);
		return true;
	case FI_OPT_EFA_EMULATED_ATOMICS:
		*fact = is_rdm;
		return true;
	case FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES:
	case FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES:
		*fact = false;
		return true;
	default:
		return false;
	}
}

int option_get(struct fid *fid, int level, int name, void *value, size_t *size)
{
	struct setting setting = setting_for(to_endpoint(fid), name);
	size_t room;
	bool fact;
	LOCK(to_endpoint(fid)->domain);

	if (fact_for(to_endpoint(fid), name, &fact))
		setting = (struct setting){ .value = &fact, .size = sizeof(fact) };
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
static bool suits_accelerators(const struct endpoint *endpoint, int name, size_t number)
{
	const bool is_rdm = endpoint->domain->offer.path == PATH_RDM;

	if (name == FI_OPT_CUDA_API_PERMITTED)
		return number || !is_rdm;
	if (name == FI_OPT_FI_HMEM_P2P && number == FI_HMEM_P2P_DISABLED)
		return is_rdm;
	return name != FI_OPT_FI_HMEM_P2P || number != FI_HMEM_P2P_REQUIRED || domain_has_p2p(endpoint->domain);
}

static int check_against_card(const struct endpoint *endpoint, int name, size_t number)
{
	const struct card *card = endpoint->domain->nic.card;

	if (name == FI_OPT_CUDA_API_PERMITTED && !accelerator_for(FI_HMEM_CUDA))
		return -FI_EINVAL;
	if (endpoint->caps & FI_HMEM && !suits_accelerators(endpoint, name, number))
		return -FI_EOPNOTSUPP;
	if (name == FI_OPT_EFA_USE_DEVICE_RDMA && tunables.use_device_rdma != UNSET &&
	    tunables.use_device_rdma != number)
		return -FI_EINVAL;
	if ((name == FI_OPT_EFA_USE_DEVICE_RDMA && number && !card->reads) ||
	    (name == OPTION_USE_UNSOLICITED_WRITE_RECV && number && !card->writes_without_receive) ||
	    (name == FI_OPT_EFA_RNR_RETRY && !card->limits_retries))
		return -FI_EOPNOTSUPP;
	return 0;
}

int option_set(struct fid *fid, int level, int name, const void *value, size_t size)
{
	struct endpoint *endpoint = to_endpoint(fid);
	const struct setting setting = setting_for(endpoint, name);
	const bool promises_order = name == FI_OPT_EFA_SENDRECV_IN_ORDER_ALIGNED_128_BYTES ||
				    name == FI_OPT_EFA_WRITE_IN_ORDER_ALIGNED_128_BYTES;
	size_t number = 0;
	int error;
	LOCK(endpoint->domain);

	if (level != FI_OPT_ENDPOINT || !(setting.value || promises_order))
		return -FI_ENOPROTOOPT;
	if (!value || size != (promises_order ? sizeof(bool) : setting.size))
		return -FI_EINVAL;
	memcpy(&number, value, size); /* all of our hosts are little-endian, as the wire format needs */
	if (promises_order)
		return number ? -FI_EOPNOTSUPP : 0;
	if (number > setting.limit)
		return -FI_EINVAL;
	if (setting.shapes_the_queue && endpoint->enabled)
		return -FI_EOPBADSTATE;
	error = check_against_card(endpoint, name, number);
	if (!error)
		memcpy(setting.value, value, size);
	return error;
}
