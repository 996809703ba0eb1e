/* An endpoint's life: opening, binding, enabling and closing. */
#include "core/endpoint.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <sys/random.h>

#include "core/eq.h"
#include "peer/imported.h"

#define PRIVILEGED_QKEY 0x80000000
#define MAX_DRIVERS (2 + TALLY_COUNT)

static const uint64_t tally_flags[TALLY_COUNT] = {
	FI_SEND, FI_RECV, FI_READ, FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE
};

static enum tally tally_of(uint64_t flags)
{
	enum tally tally = 0;

	while (tally < TALLY_COUNT - 1 && !(flags & tally_flags[tally]))
		tally++;
	return tally;
}

static APART void count_completion(struct endpoint *endpoint, uint64_t flags, bool failed)
{
	struct counter *counter = endpoint->counters[tally_of(flags)];

	if (counter)
		counter_count(counter, failed);
}

void endpoint_complete_for(struct cq_reader *reader, struct endpoint *endpoint, struct completion *completion,
			   bool wanted, const struct place *peer)
{
	const uint64_t flags = completion->entry.flags;
	struct cq *cq = flags & (FI_RECV | FI_REMOTE_WRITE) ? endpoint->rx.cq : endpoint->tx.cq;

	if (reader && likely(cq == reader->cq && wanted && !completion->cause)) {
		cq_hand_over(reader, &completion->entry);
	} else if (cq && (wanted || completion->cause)) {
		if (completion->source != FI_ADDR_NOTAVAIL)
			completion->source = av_user_id(endpoint->av, completion->source);
		cq_write(cq, completion, peer);
	}
	if (endpoint->has_counters)
		count_completion(endpoint, flags, completion->cause);
}

void endpoint_complete(struct endpoint *endpoint, struct completion *completion, bool wanted, const struct place *peer)
{
	endpoint_complete_for(NULL, endpoint, completion, wanted, peer);
}

RARE void endpoint_complain(struct endpoint *endpoint, int cause)
{
	struct eq *eq = endpoint->eq ?: endpoint->domain->eq;

	log_warning(FI_LOG_EP_DATA, "%s", cause_explain(cause, NULL, NULL, 0));
	if (eq)
		eq_write_error(eq, &endpoint->fid.fid, cause);
}

void endpoint_written(struct endpoint *endpoint, const struct nic_completion *written, struct cq_reader *reader)
{
	struct completion completion = {
		.entry = { .flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
			   .len = written->length,
			   .data = written->immediate },
		.source = endpoint_sender(endpoint, written),
	};

	endpoint_complete_for(reader, endpoint, &completion, true, NULL);
}

/* Its CQs and counters; one that is bound twice comes twice. */
static size_t drivers_of(const struct endpoint *endpoint, struct driven *drivers[MAX_DRIVERS])
{
	size_t count = 0;

	if (endpoint->tx.cq)
		drivers[count++] = &endpoint->tx.cq->driven;
	if (endpoint->rx.cq)
		drivers[count++] = &endpoint->rx.cq->driven;
	for (enum tally tally = 0; tally < TALLY_COUNT; tally++)
		if (endpoint->counters[tally])
			drivers[count++] = &endpoint->counters[tally]->driven;
	return count;
}

static uint32_t new_connection_id(void)
{
	uint32_t bits;

	if (getrandom(&bits, sizeof(bits), GRND_NONBLOCK) != sizeof(bits))
		bits = hash(now_ns());
	return bits & ~PRIVILEGED_QKEY ?: 1;
}

int endpoint_open_queue(struct endpoint *endpoint, struct queue_wishes wishes, struct queue **queue)
{
	struct nic *nic = &endpoint->domain->nic;
	struct driven *drivers[MAX_DRIVERS];
	const size_t driver_count = drivers_of(endpoint, drivers);
	int error;

	wishes.datagram = endpoint->domain->offer.path == PATH_DGRAM;
	wishes.qkey = wishes.datagram ? 0 : queue == &endpoint->queue ? new_connection_id() : endpoint->address.qkey;
	wishes.rnr_retries = endpoint->options.rnr_retries;
	wishes.rdma = endpoint->options.uses_rdma;
	wishes.writes_without_receive = endpoint->options.writes_without_receive;
	wishes.spare_completions = wishes.writes_without_receive ? MIN(tunables.cq_size, UINT32_MAX) : 0;
	wishes.low_latency = endpoint->low_latency;
	for (size_t i = 0; i < driver_count; i++)
		wishes.notifies |= drivers[i]->wait_object == FI_WAIT_FD;

	error = nic->card->driver->open_queue(nic, &wishes, queue);
	if (error) {
		log_warning(FI_LOG_EP_CTRL, "cannot create a queue pair: %s", strerror(-error));
		return error;
	}
	for (size_t i = 0; i < driver_count; i++)
		driven_listen(drivers[i], (*queue)->event_fd);
	if (queue == &endpoint->queue)
		endpoint->address =
			(struct address){ .gid = nic->card->gid, .qpn = (*queue)->number, .qkey = wishes.qkey };
	return 0;
}

static int bind_cq(struct endpoint *endpoint, struct cq *cq, uint64_t flags)
{
	struct side *sides[] = { flags & FI_TRANSMIT ? &endpoint->tx : NULL, flags & FI_RECV ? &endpoint->rx : NULL };

	if (flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION) || !(sides[0] || sides[1]))
		return -FI_EBADFLAGS;
	if (cq->driven.domain != endpoint->domain || (sides[0] && sides[0]->cq) || (sides[1] && sides[1]->cq))
		return -FI_EINVAL;
	if (driven_attach(&cq->driven, endpoint))
		return -FI_ENOMEM;
	for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
		if (sides[i]) {
			sides[i]->cq = cq;
			sides[i]->always = flags & FI_SELECTIVE_COMPLETION ? 0 : FI_COMPLETION;
		}
	}
	return 0;
}

static int bind_counter(struct endpoint *endpoint, struct counter *counter, uint64_t flags)
{
	uint64_t unknown = flags;

	for (enum tally tally = 0; tally < TALLY_COUNT; tally++) {
		unknown &= ~tally_flags[tally];
		if (flags & tally_flags[tally] && endpoint->counters[tally])
			return -FI_EINVAL;
	}
	if (unknown || !flags)
		return -FI_EBADFLAGS;
	if (counter->driven.domain != endpoint->domain)
		return -FI_EINVAL;
	if (driven_attach(&counter->driven, endpoint))
		return -FI_ENOMEM;
	for (enum tally tally = 0; tally < TALLY_COUNT; tally++)
		if (flags & tally_flags[tally])
			endpoint->counters[tally] = counter;
	endpoint->has_counters = true;
	return 0;
}

static int bind_av(struct endpoint *endpoint, struct av *av)
{
	if (endpoint->av || av->domain != endpoint->domain)
		return -FI_EINVAL;
	endpoint->av = av;
	list_append(&av->endpoints, &endpoint->in_av);
	return 0;
}

static int bind_receives(struct endpoint *endpoint, struct imported_receives *imported)
{
	if (endpoint->imported || imported->domain != endpoint->domain)
		return -FI_EINVAL;
	endpoint->imported = imported;
	imported->users++;
	return 0;
}

static int bind_eq(struct endpoint *endpoint, struct eq *eq)
{
	if (endpoint->eq)
		return -FI_EINVAL;
	endpoint->eq = eq;
	eq->users++;
	return 0;
}

static int bind_to(struct fid *fid, struct fid *other, uint64_t flags)
{
	struct endpoint *endpoint = to_endpoint(fid);
	LOCK(endpoint->domain);

	if (endpoint->enabled && other && other->fclass != FI_CLASS_EQ)
		return -FI_EOPBADSTATE;
	switch (other ? other->fclass : FI_CLASS_UNSPEC) {
	case FI_CLASS_CQ:
		return bind_cq(endpoint, to_cq(other), flags);
	case FI_CLASS_CNTR:
		return bind_counter(endpoint, to_counter(other), flags);
	case FI_CLASS_AV:
		return bind_av(endpoint, container_of(other, struct av, fid.fid));
	case FI_CLASS_SRX_CTX:
		return bind_receives(endpoint, container_of(other, struct imported_receives, fid.fid));
	case FI_CLASS_EQ:
		return bind_eq(endpoint, to_eq(other));
	default:
		return -FI_EINVAL;
	}
}

static int enable(struct endpoint *endpoint)
{
	struct driven *drivers[MAX_DRIVERS];
	int error;

	if (endpoint->enabled)
		return 0;
	if (!endpoint->av)
		return -FI_ENOAV;
	if (!drivers_of(endpoint, drivers))
		return -FI_ENOCQ;
	error = endpoint->path->enable(endpoint);
	endpoint->enabled = !error;
	return error;
}

static int access_default_flags(struct endpoint *endpoint, bool sets, uint64_t *flags)
{
	struct side *side = *flags & FI_TRANSMIT ? &endpoint->tx : &endpoint->rx;

	if (!(*flags & FI_TRANSMIT) == !(*flags & FI_RECV))
		return -FI_EINVAL;
	if (sets && *flags & ~(FI_TRANSMIT | FI_RECV | (side == &endpoint->tx ? TX_OP_FLAGS : RX_OP_FLAGS)))
		return -FI_EBADFLAGS;
	if (sets)
		side->default_flags = *flags & ~(FI_TRANSMIT | FI_RECV);
	else
		*flags = side->default_flags;
	return 0;
}

static int control(struct fid *fid, int command, void *argument)
{
	LOCK(to_endpoint(fid)->domain);

	if (command == FI_GETOPSFLAG || command == FI_SETOPSFLAG)
		return argument ? access_default_flags(to_endpoint(fid), command == FI_SETOPSFLAG, argument) :
				  -FI_EINVAL;
	return command == FI_ENABLE ? enable(to_endpoint(fid)) : -FI_ENOSYS;
}

/* Operations that are still under way end without a completion, as fi_endpoint(3) allows. */
static int close_endpoint(struct fid *fid)
{
	struct endpoint *endpoint = to_endpoint(fid);
	struct driven *drivers[MAX_DRIVERS];
	LOCK(endpoint->domain);

	for (size_t count = drivers_of(endpoint, drivers); count--;)
		driven_detach(drivers[count], endpoint);
	endpoint->tx.cq = endpoint->rx.cq = NULL;
	memset(endpoint->counters, 0, sizeof(endpoint->counters));
	if (endpoint->enabled)
		endpoint->path->disable(endpoint);
	list_remove(&endpoint->in_av);
	if (endpoint->imported)
		endpoint->imported->users--;
	if (endpoint->eq)
		endpoint->eq->users--;
	endpoint->domain->children--;
	free(endpoint);
	return 0;
}

static size_t query_stats(struct fid_ep *fid, struct fi_srd_stat *entries, size_t capacity)
{
	const struct endpoint *endpoint = to_endpoint(&fid->fid);
	const struct mr_cache *cache = &endpoint->domain->cache;
	struct stats stats = { entries, 0, entries ? capacity : 0 };
	LOCK(endpoint->domain);

	stats_add(&stats, "mr_cache.regions", cache->count);
	stats_add(&stats, "mr_cache.bytes", cache->bytes);
	stats_add(&stats, "mr_cache.hits", cache->hits);
	stats_add(&stats, "mr_cache.misses", cache->misses);
	stats_add(&stats, "mr_cache.uncached", cache->uncached);
	stats_add(&stats, "mr_cache.invalidations", cache->invalidations);
	stats_add(&stats, "mr_cache.evictions", cache->evictions);
	if (endpoint->enabled)
		endpoint->path->add_stats(endpoint, &stats);
	return stats.count;
}

static int open_extension(struct fid *fid, const char *name, uint64_t flags, void **ops, void *context)
{
	static struct fi_srd_stats_ops stats_ops = { sizeof(stats_ops), query_stats };

	if (!name || strcmp(name, FI_SRD_STATS_OPS) != 0)
		return -FI_ENOSYS;
	*ops = &stats_ops;
	return 0;
}

static int get_name(struct fid *fid, void *name, size_t *size)
{
	const struct endpoint *endpoint = to_endpoint(fid);
	const size_t room = name && size ? *size : 0;

	if (!size)
		return -FI_EINVAL;
	*size = sizeof(endpoint->address);
	if (room)
		memcpy(name, &endpoint->address, MIN(room, *size));
	return room < *size ? -FI_ETOOSMALL : endpoint->enabled ? 0 : -FI_EOPBADSTATE;
}

static ssize_t cancel(struct fid *fid, void *context)
{
	struct endpoint *endpoint = to_endpoint(fid);
	LOCK(endpoint->domain);

	if (!endpoint->path->cancel)
		return -FI_ENOSYS;
	if (endpoint->second_queue) /* its receives are with the card */
		return -FI_EOPNOTSUPP;
	if (endpoint->enabled && context)
		endpoint->path->cancel(endpoint, context);
	return 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_endpoint, bind_to, control, open_extension, NULL, NULL };
static struct fi_ops_ep endpoint_ops = {
	.size = sizeof(endpoint_ops),
	.cancel = cancel,
	.getopt = option_get,
	.setopt = option_set,
	.tx_ctx = UNSUPPORTED(struct fi_ops_ep, tx_ctx),
	.rx_ctx = UNSUPPORTED(struct fi_ops_ep, rx_ctx),
	.rx_size_left = UNSUPPORTED(struct fi_ops_ep, rx_size_left),
	.tx_size_left = UNSUPPORTED(struct fi_ops_ep, tx_size_left),
};
static struct fi_ops_cm connection_ops = {
	.size = sizeof(connection_ops),
	.setname = UNSUPPORTED(struct fi_ops_cm, setname),
	.getname = get_name,
	.getpeer = UNSUPPORTED(struct fi_ops_cm, getpeer),
	.connect = UNSUPPORTED(struct fi_ops_cm, connect),
	.listen = UNSUPPORTED(struct fi_ops_cm, listen),
	.accept = UNSUPPORTED(struct fi_ops_cm, accept),
	.reject = UNSUPPORTED(struct fi_ops_cm, reject),
	.shutdown = UNSUPPORTED(struct fi_ops_cm, shutdown),
	.join = UNSUPPORTED(struct fi_ops_cm, join),
};

int endpoint_open(struct fid_domain *domain_fid, struct fi_info *info, struct fid_ep **fid, void *context)
{
	struct domain *domain = to_domain(domain_fid);
	const struct offer *offer = &domain->offer;
	const struct path_ops *path = offer->path == PATH_RDM ? &rdm_path : &bare_path;
	struct endpoint *endpoint;
	LOCK(domain);

	if (!info || !info->ep_attr || !info->tx_attr || !info->rx_attr || !info->domain_attr)
		return -FI_EINVAL;
	if (info->ep_attr->type != offer->type || info->caps & ~offer->caps || info->tx_attr->size > offer->tx_size ||
	    info->rx_attr->size > offer->rx_size || info->ep_attr->auth_key_size)
		return -FI_EINVAL;
	endpoint = calloc(1, path->size);
	if (!endpoint)
		return -FI_ENOMEM;
	*endpoint = (struct endpoint){
		.fid = { { FI_CLASS_EP, context, &fid_ops },
			 &endpoint_ops,
			 &connection_ops,
			 path->message_calls,
			 &rma_calls,
			 &tagged_calls,
			 &atomic_calls,
			 NULL },
		.domain = domain,
		.path = path,
		.tx = { .default_flags = info->tx_attr->op_flags & TX_OP_FLAGS,
			.size = info->tx_attr->size ?: offer->tx_size },
		.rx = { .default_flags = info->rx_attr->op_flags & RX_OP_FLAGS,
			.size = info->rx_attr->size ?: offer->rx_size },
		.caps = caps_implied(info->caps ?: offer->caps & ~SPECIAL_CAPS),
		.manages_resources = info->domain_attr->resource_mgmt != FI_RM_DISABLED,
		.keeps_order = (info->tx_attr->msg_order | info->rx_attr->msg_order) & FI_ORDER_SAS,
		.gets_descriptors = info->domain_attr->mr_mode & FI_MR_LOCAL,
		.low_latency = (info->tx_attr->tclass ?: info->domain_attr->tclass) == FI_TC_LOW_LATENCY,
	};
	list_init(&endpoint->in_av);
	options_init(endpoint, info);
	domain->children++;
	*fid = &endpoint->fid;
	return 0;
}
