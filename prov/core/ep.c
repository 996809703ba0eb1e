/* An endpoint's life: opening, binding, enabling, and its completions. closing.c has its end. */
#include "core/ep.h"

#include <rdma/fi_cm.h>
#include <rdma/fi_tagged.h>
#include <sys/random.h>

#include "core/eq.h"
#include "core/path.h"

#define PRIVILEGED_QKEY 0x80000000

static const uint64_t cntr_flags[SRD_CNTR_TYPES] = { FI_SEND,  FI_RECV,	       FI_READ,
						     FI_WRITE, FI_REMOTE_READ, FI_REMOTE_WRITE };

enum srd_cntr_type srd_cntr_type_of(uint64_t flags)
{
	enum srd_cntr_type type = 0;

	while (type < SRD_CNTR_TYPES - 1 && !(flags & cntr_flags[type]))
		type++;
	return type;
}

static NOINLINE void count_completion(struct srd_ep *ep, uint64_t flags, bool failed)
{
	struct srd_cntr *cntr = ep->cntrs[srd_cntr_type_of(flags)];

	if (cntr)
		srd_cntr_inc(cntr, failed);
}

/* False if there is no EQ, so that the error is only logged. */
static bool write_to_eq(struct srd_ep *ep, struct fid *about, void *context, int prov_errno)
{
	struct srd_eq *eq = ep->eq ?: ep->domain->eq;

	srd_warn(FI_LOG_EP_DATA, "%s", srd_strerror(prov_errno, NULL, NULL, 0));
	if (eq)
		srd_eq_write_error(eq, about, context, prov_errno);
	return eq;
}

/* An error of a side without a CQ goes to its counter and the EQ, or else to whatever the endpoint does have. */
static COLD void report_without_cq(struct srd_ep *ep, void *context, uint64_t flags, int prov_errno,
				   const struct srd_av_entry *peer)
{
	struct srd_cq *other_cq = ep->tx.cq ?: ep->rx.cq;
	enum srd_cntr_type type = 0;

	if (write_to_eq(ep, &ep->fid.fid, context, prov_errno) || ep->cntrs[srd_cntr_type_of(flags)])
		return;
	if (other_cq) {
		srd_cq_write(other_cq,
			     &(struct srd_completion){ .entry = { .op_context = context, .flags = flags },
						       .source = FI_ADDR_NOTAVAIL,
						       .prov_errno = prov_errno },
			     peer);
		return;
	}
	while (!ep->cntrs[type])
		type++;
	srd_cntr_inc(ep->cntrs[type], true);
}

void srd_ep_complete_for(struct srd_cq_reader *reader, struct srd_ep *ep, struct srd_completion *completion,
			 bool wanted, const struct srd_av_entry *peer)
{
	const uint64_t flags = completion->entry.flags;
	struct srd_cq *cq = flags & (FI_RECV | FI_REMOTE_WRITE) ? ep->rx.cq : ep->tx.cq;

	if (reader && likely(cq == reader->cq && wanted && !completion->prov_errno)) {
		srd_cq_reader_put(reader, &completion->entry);
	} else if (cq && (wanted || completion->prov_errno)) {
		if (completion->source != FI_ADDR_NOTAVAIL)
			completion->source = srd_av_user_id(ep->av, completion->source);
		srd_cq_write(cq, completion, peer);
	} else if (unlikely(completion->prov_errno) && !ep->closing) {
		report_without_cq(ep, completion->entry.op_context, flags, completion->prov_errno, peer);
	}
	if (ep->has_cntrs)
		count_completion(ep, flags, completion->prov_errno);
}

void srd_ep_complete(struct srd_ep *ep, struct srd_completion *completion, bool wanted, const struct srd_av_entry *peer)
{
	srd_ep_complete_for(NULL, ep, completion, wanted, peer);
}

COLD void srd_ep_report_error(struct srd_ep *ep, int prov_errno)
{
	/* The entry must not point to an endpoint that is being freed. */
	struct fid *about = ep->closing ? &ep->domain->fid.fid : &ep->fid.fid;

	write_to_eq(ep, about, about->context, prov_errno);
}

void srd_ep_complete_remote_write(struct srd_ep *ep, const struct srd_wc *wc, struct srd_cq_reader *reader)
{
	struct srd_completion completion = {
		.entry = { .flags = FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA,
			   .len = wc->status ? 0 : wc->length,
			   .data = wc->imm_data },
		.source = srd_ep_source(ep, wc),
		.prov_errno = wc->status,
	};

	srd_ep_complete_for(reader, ep, &completion, true, NULL);
}

size_t srd_ep_waits(const struct srd_ep *ep, struct srd_wait *waits[SRD_MAX_WAITS])
{
	size_t count = 0;

	if (ep->tx.cq)
		waits[count++] = &ep->tx.cq->wait;
	if (ep->rx.cq)
		waits[count++] = &ep->rx.cq->wait;
	for (enum srd_cntr_type type = 0; type < SRD_CNTR_TYPES; type++)
		if (ep->cntrs[type])
			waits[count++] = &ep->cntrs[type]->wait;
	return count;
}

void srd_ep_wake_sleepers(const struct srd_ep *ep)
{
	struct srd_wait *waits[SRD_MAX_WAITS];

	for (size_t count = srd_ep_waits(ep, waits); count--;)
		srd_wait_wake(waits[count]);
}

bool srd_ep_may_have_sleepers(const struct srd_ep *ep)
{
	struct srd_wait *waits[SRD_MAX_WAITS];

	for (size_t count = srd_ep_waits(ep, waits); count--;)
		if (waits[count]->wait_obj == FI_WAIT_FD)
			return true;
	return false;
}

void srd_ep_add_to_waits(const struct srd_ep *ep, int fd)
{
	struct srd_wait *waits[SRD_MAX_WAITS];

	for (size_t count = srd_ep_waits(ep, waits); count--;)
		srd_wait_add_fd(waits[count], fd);
}

static uint32_t new_connection_id(void)
{
	uint32_t bits;

	if (getrandom(&bits, sizeof(bits), GRND_NONBLOCK) != sizeof(bits))
		bits = srd_hash(now_ns());
	return bits & ~PRIVILEGED_QKEY ?: 1;
}

static void has_completions(void *owner)
{
	struct srd_ep *ep = owner;

	if (ep->closing)
		return;
	srd_wait_activate(ep);
	srd_ep_wake_sleepers(ep);
}

int srd_ep_create_qp(struct srd_ep *ep, struct srd_qp_init_attr attr, struct srd_qp **qp)
{
	struct srd_nic *nic = &ep->domain->nic;
	struct srd_cq *cq = ep->rx.cq ?: ep->tx.cq;
	int error;

	attr.datagram = ep->domain->prov_info.type == FI_EP_DGRAM;
	attr.qkey = attr.datagram ? 0 : qp == &ep->qp ? new_connection_id() : ep->address.qkey;
	attr.rnr_retries = ep->options.rnr_retries;
	attr.rdma = ep->options.uses_rdma;
	attr.unsolicited_write_recv = ep->options.unsolicited_write_recv;
	attr.extra_cqe = attr.unsolicited_write_recv ? MIN(srd_tunables.cq_size, UINT32_MAX) : 0;
	attr.low_latency = ep->low_latency;
	attr.notifies = srd_ep_may_have_sleepers(ep);
	attr.cq_group = cq && qp == &ep->qp ? &cq->group : NULL;
	attr.has_completions = has_completions;
	attr.owner = ep;

	error = nic->card->ops->create_qp(nic, &attr, qp);
	if (error) {
		srd_warn(FI_LOG_EP_CTRL, "cannot create a queue pair: %s", strerror(-error));
		return error;
	}
	srd_ep_add_to_waits(ep, (*qp)->event_fd);
	if (qp == &ep->qp)
		ep->address = (struct srd_address){ .gid = nic->card->gid, .qpn = (*qp)->qpn, .qkey = attr.qkey };
	return 0;
}

static int bind_cq(struct srd_ep *ep, struct srd_cq *cq, uint64_t flags)
{
	struct srd_ep_side *sides[] = { flags & FI_TRANSMIT ? &ep->tx : NULL, flags & FI_RECV ? &ep->rx : NULL };

	if (flags & ~(FI_TRANSMIT | FI_RECV | FI_SELECTIVE_COMPLETION) || !(sides[0] || sides[1]))
		return -FI_EBADFLAGS;
	if (cq->wait.domain != ep->domain || (sides[0] && sides[0]->cq) || (sides[1] && sides[1]->cq))
		return -FI_EINVAL;
	if (srd_wait_attach(&cq->wait, ep))
		return -FI_ENOMEM;
	for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
		if (sides[i]) {
			sides[i]->cq = cq;
			sides[i]->forced_flags = flags & FI_SELECTIVE_COMPLETION ? 0 : FI_COMPLETION;
		}
	}
	return 0;
}

static int bind_cntr(struct srd_ep *ep, struct srd_cntr *cntr, uint64_t flags)
{
	uint64_t unknown = flags;

	for (enum srd_cntr_type type = 0; type < SRD_CNTR_TYPES; type++) {
		unknown &= ~cntr_flags[type];
		if (flags & cntr_flags[type] && ep->cntrs[type])
			return -FI_EINVAL;
	}
	if (unknown || !flags)
		return -FI_EBADFLAGS;
	if (cntr->wait.domain != ep->domain)
		return -FI_EINVAL;
	if (srd_wait_attach(&cntr->wait, ep))
		return -FI_ENOMEM;
	for (enum srd_cntr_type type = 0; type < SRD_CNTR_TYPES; type++)
		if (flags & cntr_flags[type])
			ep->cntrs[type] = cntr;
	ep->has_cntrs = true;
	return 0;
}

static int bind_av(struct srd_ep *ep, struct srd_av *av)
{
	if (ep->av || av->domain != ep->domain)
		return -FI_EINVAL;
	ep->av = av;
	list_append(&av->eps, &ep->in_av);
	return 0;
}

static int bind_eq(struct srd_ep *ep, struct srd_eq *eq)
{
	if (ep->eq)
		return -FI_EINVAL;
	ep->eq = eq;
	eq->users++;
	return 0;
}

static int bind_to(struct fid *fid, struct fid *other, uint64_t flags)
{
	struct srd_ep *ep = srd_to_ep(fid);
	SRD_LOCK(ep->domain);

	if (ep->enabled && other && other->fclass != FI_CLASS_EQ)
		return -FI_EOPBADSTATE;
	switch (other ? other->fclass : FI_CLASS_UNSPEC) {
	case FI_CLASS_CQ:
		return bind_cq(ep, srd_to_cq(other), flags);
	case FI_CLASS_CNTR:
		return bind_cntr(ep, srd_to_cntr(other), flags);
	case FI_CLASS_AV:
		return bind_av(ep, container_of(other, struct srd_av, fid.fid));
	case FI_CLASS_SRX_CTX:
		return ep->path->bind_srx ? ep->path->bind_srx(ep, other) : -FI_EINVAL;
	case FI_CLASS_EQ:
		return bind_eq(ep, srd_to_eq(other));
	default:
		return -FI_EINVAL;
	}
}

static int enable(struct srd_ep *ep)
{
	struct srd_wait *waits[SRD_MAX_WAITS];
	int error;

	if (ep->enabled)
		return 0;
	if (!ep->av)
		return -FI_ENOAV;
	if (!srd_ep_waits(ep, waits))
		return -FI_ENOCQ;
	error = srd_timer_queue_open(&ep->timers, srd_ep_may_have_sleepers(ep));
	if (error)
		return error;
	error = srd_ep_hold_cuda_permit(ep, ep->options.cuda_permitted) ?: ep->path->enable(ep);
	if (error) {
		srd_timer_queue_close(&ep->timers);
		return error;
	}
	ep->enabled = true;
	srd_ep_add_to_waits(ep, ep->timers.fd);
	srd_ep_wake_sleepers(ep);
	return 0;
}

static int access_default_flags(struct srd_ep *ep, bool sets, uint64_t *flags)
{
	struct srd_ep_side *side = *flags & FI_TRANSMIT ? &ep->tx : &ep->rx;

	if (!(*flags & FI_TRANSMIT) == !(*flags & FI_RECV))
		return -FI_EINVAL;
	if (sets && *flags & ~(FI_TRANSMIT | FI_RECV | (side == &ep->tx ? SRD_TX_OP_FLAGS : SRD_RX_OP_FLAGS)))
		return -FI_EBADFLAGS;
	if (sets)
		side->default_flags = *flags & ~(FI_TRANSMIT | FI_RECV);
	else
		*flags = side->default_flags;
	return 0;
}

static int control(struct fid *fid, int command, void *argument)
{
	SRD_LOCK(srd_to_ep(fid)->domain);

	if (command == FI_GETOPSFLAG || command == FI_SETOPSFLAG)
		return argument ? access_default_flags(srd_to_ep(fid), command == FI_SETOPSFLAG, argument) : -FI_EINVAL;
	return command == FI_ENABLE ? enable(srd_to_ep(fid)) : -FI_ENOSYS;
}

static size_t query_stats(struct fid_ep *fid, struct fi_srd_stat *entries, size_t capacity)
{
	const struct srd_ep *ep = srd_to_ep(&fid->fid);
	const struct srd_mr_cache *cache = &ep->domain->mr_table.cache;
	struct srd_stats stats = { entries, 0, entries ? capacity : 0 };
	SRD_LOCK(ep->domain);

	srd_stats_add(&stats, "mr_cache.regions", cache->count);
	srd_stats_add(&stats, "mr_cache.bytes", cache->bytes);
	srd_stats_add(&stats, "mr_cache.hits", cache->hits);
	srd_stats_add(&stats, "mr_cache.misses", cache->misses);
	srd_stats_add(&stats, "mr_cache.uncached", cache->uncached);
	srd_stats_add(&stats, "mr_cache.invalidations", cache->invalidations);
	srd_stats_add(&stats, "mr_cache.evictions", cache->evictions);
	if (ep->enabled) {
		srd_stats_add(&stats, "data_path_direct", ep->qp->drives_rings);
		ep->path->add_stats(ep, &stats);
	}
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
	const struct srd_ep *ep = srd_to_ep(fid);
	const size_t room = name && size ? *size : 0;

	if (!size)
		return -FI_EINVAL;
	*size = sizeof(ep->address);
	if (room)
		memcpy(name, &ep->address, MIN(room, *size));
	return room < *size ? -FI_ETOOSMALL : ep->enabled ? 0 : -FI_EOPBADSTATE;
}

static ssize_t cancel(struct fid *fid, void *context)
{
	struct srd_ep *ep = srd_to_ep(fid);
	SRD_LOCK(ep->domain);

	if (!ep->path->cancel)
		return -FI_ENOSYS;
	return ep->enabled ? ep->path->cancel(ep, context) : 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), srd_ep_close, bind_to, control, open_extension, NULL, NULL };
static struct fi_ops_ep ep_ops = {
	.size = sizeof(ep_ops),
	.cancel = cancel,
	.getopt = srd_ep_getopt,
	.setopt = srd_ep_setopt,
	.tx_ctx = SRD_UNSUPPORTED(struct fi_ops_ep, tx_ctx),
	.rx_ctx = SRD_UNSUPPORTED(struct fi_ops_ep, rx_ctx),
	.rx_size_left = SRD_UNSUPPORTED(struct fi_ops_ep, rx_size_left),
	.tx_size_left = SRD_UNSUPPORTED(struct fi_ops_ep, tx_size_left),
};
static struct fi_ops_cm connection_ops = {
	.size = sizeof(connection_ops),
	.setname = SRD_UNSUPPORTED(struct fi_ops_cm, setname),
	.getname = get_name,
	.getpeer = SRD_UNSUPPORTED(struct fi_ops_cm, getpeer),
	.connect = SRD_UNSUPPORTED(struct fi_ops_cm, connect),
	.listen = SRD_UNSUPPORTED(struct fi_ops_cm, listen),
	.accept = SRD_UNSUPPORTED(struct fi_ops_cm, accept),
	.reject = SRD_UNSUPPORTED(struct fi_ops_cm, reject),
	.shutdown = SRD_UNSUPPORTED(struct fi_ops_cm, shutdown),
	.join = SRD_UNSUPPORTED(struct fi_ops_cm, join),
};

int srd_ep_open(struct fid_domain *domain_fid, struct fi_info *info, struct fid_ep **fid, void *context)
{
	struct srd_domain *domain = srd_to_domain(domain_fid);
	const struct srd_prov_info *prov_info = &domain->prov_info;
	const struct srd_path_ops *path = prov_info->path;
	struct srd_ep *ep;
	SRD_LOCK(domain);

	if (!info || !info->ep_attr || !info->tx_attr || !info->rx_attr || !info->domain_attr)
		return -FI_EINVAL;
	if (info->ep_attr->type != prov_info->type || info->caps & ~prov_info->caps ||
	    info->tx_attr->size > prov_info->tx_size || info->rx_attr->size > prov_info->rx_size ||
	    info->ep_attr->auth_key_size)
		return -FI_EINVAL;
	ep = calloc(1, path->ep_size);
	if (!ep)
		return -FI_ENOMEM;
	*ep = (struct srd_ep){
		.fid = { { FI_CLASS_EP, context, &fid_ops },
			 &ep_ops,
			 &connection_ops,
			 path->msg_calls,
			 &srd_rma_calls,
			 srd_tagged_calls_of(path),
			 &srd_atomic_calls,
			 NULL },
		.domain = domain,
		.path = path,
		.tx = { .default_flags = info->tx_attr->op_flags & SRD_TX_OP_FLAGS,
			.size = info->tx_attr->size ?: prov_info->tx_size },
		.rx = { .default_flags = info->rx_attr->op_flags & SRD_RX_OP_FLAGS,
			.size = info->rx_attr->size ?: prov_info->rx_size },
		.caps = srd_caps_implied(info->caps ?: prov_info->caps & ~SRD_SPECIAL_CAPS),
		.manages_resources = info->domain_attr->resource_mgmt != FI_RM_DISABLED,
		.keeps_order = (info->tx_attr->msg_order | info->rx_attr->msg_order) & FI_ORDER_SAS,
		.has_mr_local = info->domain_attr->mr_mode & FI_MR_LOCAL,
		.low_latency = (info->tx_attr->tclass ?: info->domain_attr->tclass) == FI_TC_LOW_LATENCY,
	};
	list_init(&ep->in_av);
	srd_ep_options_init(ep, info);
	domain->children++;
	*fid = &ep->fid;
	return 0;
}
