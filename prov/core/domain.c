#include "core/domain.h"

#include "core/av.h"
#include "core/counter.h"
#include "core/cq.h"
#include "core/endpoint.h"
#include "core/eq.h"
#include "peer/imported.h"
#include "peer/shm.h"

static struct list open_domains = { &open_domains, &open_domains }; /* the oldest first */
static pthread_mutex_t open_domains_lock = PTHREAD_MUTEX_INITIALIZER;

struct fid_domain *domain_find_open(const struct offer *offer, const struct fid_domain *wanted)
{
	struct fid_domain *found = NULL;

	pthread_mutex_lock(&open_domains_lock);
	list_for_each(struct domain, domain, &open_domains, link)
		if (!found && domain->offer.card == offer->card && domain->offer.path == offer->path &&
		    (!wanted || wanted == &domain->fid))
			found = &domain->fid;
	pthread_mutex_unlock(&open_domains_lock);
	return found;
}

static void set_open(struct domain *domain, bool is_open)
{
	pthread_mutex_lock(&open_domains_lock);
	if (is_open)
		list_append(&open_domains, &domain->link);
	else
		list_remove(&domain->link);
	pthread_mutex_unlock(&open_domains_lock);
}

bool domain_has_p2p(struct domain *domain)
{
	if (domain->p2p == P2P_UNTRIED)
		domain->p2p = !tunables.forbids_p2p && accelerators_have_p2p(domain->nic.pd) ? P2P_WORKS : P2P_FAILS;
	return domain->p2p == P2P_WORKS;
}

static int close_domain(struct fid *fid)
{
	struct domain *domain = container_of(fid, struct domain, fid.fid);

	if (domain->children)
		return -FI_EBUSY;
	set_open(domain, false);
	shm_domain_close(domain);
	mr_cache_close(&domain->cache);
	map_clear(&domain->regions, NULL);
	map_clear(&domain->descriptors, NULL);
	nic_close(&domain->nic);
	if (domain->eq)
		domain->eq->users--;
	domain->fabric->children--;
	pthread_mutex_destroy(&domain->lock);
	free(domain);
	return 0;
}

/* Its EQ gets the errors of endpoints that have none of their own. */
static int bind_eq(struct fid *fid, struct fid *other, uint64_t flags)
{
	struct domain *domain = container_of(fid, struct domain, fid.fid);
	LOCK(domain);

	if (flags)
		return -FI_EBADFLAGS;
	if (!other || other->fclass != FI_CLASS_EQ || domain->eq)
		return -FI_EINVAL;
	domain->eq = to_eq(other);
	domain->eq->users++;
	return 0;
}

static int endpoint_open_with_flags(struct fid_domain *domain, struct fi_info *info, struct fid_ep **fid,
				    uint64_t flags, void *context)
{
	return flags ? -FI_EBADFLAGS : endpoint_open(domain, info, fid, context);
}

static int control(struct fid *fid, int command, void *argument)
{
	return command == FI_MAP_RAW_MR ? region_map_raw_key(argument) : command == FI_UNMAP_KEY ? 0 : -FI_ENOSYS;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_domain, bind_eq, control, no_ops_open, NULL, NULL };
static struct fi_ops_domain domain_ops = {
	.size = sizeof(domain_ops),
	.av_open = av_open,
	.cq_open = cq_open,
	.endpoint = endpoint_open,
	.scalable_ep = UNSUPPORTED(struct fi_ops_domain, scalable_ep),
	.cntr_open = counter_open,
	.poll_open = UNSUPPORTED(struct fi_ops_domain, poll_open),
	.stx_ctx = UNSUPPORTED(struct fi_ops_domain, stx_ctx),
	.srx_ctx = imported_open,
	.query_atomic = atomic_query,
	.query_collective = UNSUPPORTED(struct fi_ops_domain, query_collective),
	.endpoint2 = endpoint_open_with_flags,
};

int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **fid, void *context)
{
	struct domain *domain;
	struct offer offer;
	int error = offer_find(info, &offer);

	if (error)
		return error;
	domain = calloc(1, sizeof(*domain));
	if (!domain)
		return -FI_ENOMEM;
	error = nic_open(&domain->nic, offer.card);
	if (error) {
		log_warning(FI_LOG_DOMAIN, "cannot open %s: %s", offer.domain_name, strerror(-error));
		free(domain);
		return error;
	}
	domain->fid = (struct fid_domain){ { FI_CLASS_DOMAIN, context, &fid_ops }, &domain_ops, &region_ops };
	domain->fabric = container_of(fabric, struct fabric, fid);
	domain->fabric->children++;
	domain->offer = offer;
	domain->hosts.nic = &domain->nic;
	domain->shared = info->domain_attr->threading != FI_THREAD_DOMAIN;
	/* An owner registers memory from inside our calls to it. */
	domain->lock = info->caps & FI_PEER ? (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP :
					      (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	mr_cache_open(&domain->cache, domain);
	shm_domain_open(domain, info);
	set_open(domain, true);
	*fid = &domain->fid;
	return 0;
}
