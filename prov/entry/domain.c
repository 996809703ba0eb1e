#include "core/eq.h"
#include "entry/entry.h"

static struct list open_domains = { &open_domains, &open_domains }; /* the oldest first */
static pthread_mutex_t open_domains_lock = PTHREAD_MUTEX_INITIALIZER;

struct fid_domain *srd_domain_find_open(const struct srd_prov_info *prov_info, struct fid_fabric **fabric,
					const struct fid_domain *wanted, bool needs_lock)
{
	struct fid_domain *found = NULL;

	pthread_mutex_lock(&open_domains_lock);
	list_for_each(struct srd_domain, domain, &open_domains, link) {
		if (!found && domain->prov_info.card == prov_info->card && domain->prov_info.path == prov_info->path &&
		    (wanted ? wanted == &domain->fid : domain->shared || !needs_lock) &&
		    (!*fabric || *fabric == &domain->fabric->fid)) {
			found = &domain->fid;
			*fabric = &domain->fabric->fid;
		}
	}
	pthread_mutex_unlock(&open_domains_lock);
	return found;
}

static void set_open(struct srd_domain *domain, bool is_open)
{
	pthread_mutex_lock(&open_domains_lock);
	if (is_open)
		list_append(&open_domains, &domain->link);
	else
		list_remove(&domain->link);
	pthread_mutex_unlock(&open_domains_lock);
}

/* A closed endpoint that lingers still needs the card, but none of this. */
static void detach(struct srd_domain *domain)
{
	SRD_LOCK(domain);

	if (domain->prov_info.path->domain_destroy)
		domain->prov_info.path->domain_destroy(domain);
	if (domain->eq)
		domain->eq->users--;
	domain->eq = NULL;
	domain->fabric->children--;
}

static int close_domain(struct fid *fid)
{
	struct srd_domain *domain = container_of(fid, struct srd_domain, fid.fid);

	if (domain->children)
		return -FI_EBUSY;
	set_open(domain, false);
	detach(domain);
	srd_domain_put(domain);
	return 0;
}

/* The domain's EQ gets the errors of endpoints that have no EQ of their own. */
static int bind_eq(struct fid *fid, struct fid *other, uint64_t flags)
{
	struct srd_domain *domain = container_of(fid, struct srd_domain, fid.fid);
	SRD_LOCK(domain);

	if (flags)
		return -FI_EBADFLAGS;
	if (!other || other->fclass != FI_CLASS_EQ || domain->eq)
		return -FI_EINVAL;
	domain->eq = srd_to_eq(other);
	domain->eq->users++;
	return 0;
}

static int ep_open_with_flags(struct fid_domain *domain, struct fi_info *info, struct fid_ep **fid, uint64_t flags,
			      void *context)
{
	return flags ? -FI_EBADFLAGS : srd_ep_open(domain, info, fid, context);
}

static int open_srx(struct fid_domain *domain, struct fi_rx_attr *attr, struct fid_ep **fid, void *context)
{
	const struct srd_path_ops *path = srd_to_domain(domain)->prov_info.path;

	return path->srx_open ? path->srx_open(domain, attr, fid, context) : -FI_ENOSYS;
}

static int control(struct fid *fid, int command, void *argument)
{
	return command == FI_MAP_RAW_MR ? srd_mr_map_raw_key(argument) : command == FI_UNMAP_KEY ? 0 : -FI_ENOSYS;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_domain, bind_eq, control, srd_domain_open_ops, NULL, NULL };
static struct fi_ops_domain domain_ops = {
	.size = sizeof(domain_ops),
	.av_open = srd_av_open,
	.cq_open = srd_cq_open,
	.endpoint = srd_ep_open,
	.scalable_ep = SRD_UNSUPPORTED(struct fi_ops_domain, scalable_ep),
	.cntr_open = srd_cntr_open,
	.poll_open = SRD_UNSUPPORTED(struct fi_ops_domain, poll_open),
	.stx_ctx = SRD_UNSUPPORTED(struct fi_ops_domain, stx_ctx),
	.srx_ctx = open_srx,
	.query_atomic = srd_atomic_query,
	.query_collective = SRD_UNSUPPORTED(struct fi_ops_domain, query_collective),
	.endpoint2 = ep_open_with_flags,
};

int srd_domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **fid, void *context)
{
	struct srd_domain *domain;
	struct srd_prov_info prov_info;
	int error = srd_prov_info_find(info, &prov_info);

	if (error)
		return error;
	domain = calloc(1, prov_info.path->domain_size);
	if (!domain)
		return -FI_ENOMEM;
	error = srd_nic_open(&domain->nic, prov_info.card);
	if (error) {
		srd_warn(FI_LOG_DOMAIN, "cannot open %s: %s", prov_info.domain_name, strerror(-error));
		free(domain);
		return error;
	}
	domain->fid = (struct fid_domain){ { FI_CLASS_DOMAIN, context, &fid_ops }, &domain_ops, &srd_mr_ops };
	domain->fabric = container_of(fabric, struct srd_fabric, fid);
	domain->fabric->children++;
	domain->prov_info = prov_info;
	domain->refcount = 1;
	srd_ah_cache_init(&domain->ah_cache, &domain->nic);
	domain->shared = info->domain_attr->threading != FI_THREAD_DOMAIN;
	/* An owner provider registers memory from inside our callbacks, while we hold the lock. */
	domain->lock = info->caps & FI_PEER ? (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP :
					      (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	srd_mr_table_init(&domain->mr_table, &domain->nic);
	if (prov_info.path->domain_init)
		prov_info.path->domain_init(domain, info);
	set_open(domain, true);
	*fid = &domain->fid;
	return 0;
}
