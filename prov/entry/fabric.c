#include "core/eq.h"
#include "entry/entry.h"

static struct list open_fabrics = { &open_fabrics, &open_fabrics }; /* the oldest first */
static pthread_mutex_t open_fabrics_lock = PTHREAD_MUTEX_INITIALIZER;

struct fid_fabric *srd_fabric_find_open(const char *name, const struct fid_fabric *wanted)
{
	struct fid_fabric *found = NULL;

	pthread_mutex_lock(&open_fabrics_lock);
	list_for_each(struct srd_fabric, fabric, &open_fabrics, link)
		if (!found && !strcmp(fabric->name, name) && (!wanted || wanted == &fabric->fid))
			found = &fabric->fid;
	pthread_mutex_unlock(&open_fabrics_lock);
	return found;
}

static int close_fabric(struct fid *fid)
{
	struct srd_fabric *fabric = container_of(fid, struct srd_fabric, fid.fid);

	if (fabric->children)
		return -FI_EBUSY;
	pthread_mutex_lock(&open_fabrics_lock);
	list_remove(&fabric->link);
	pthread_mutex_unlock(&open_fabrics_lock);
	free(fabric);
	return 0;
}

static int domain_open_with_flags(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **fid,
				  uint64_t flags, void *context)
{
	if (flags & FI_PEER)
		return -FI_EINVAL;
	return flags ? -FI_EBADFLAGS : srd_domain_open(fabric, info, fid, context);
}

static int try_wait(struct fid_fabric *fabric, struct fid **fids, int count)
{
	int error = 0;

	for (int i = 0; i < count && !error; i++) {
		if (fids[i]->fclass == FI_CLASS_CQ)
			error = srd_cq_try_wait(srd_to_cq(fids[i]));
		else if (fids[i]->fclass == FI_CLASS_CNTR)
			error = srd_cntr_try_wait(srd_to_cntr(fids[i]));
		else
			error = fids[i]->fclass == FI_CLASS_EQ ? srd_eq_try_wait(srd_to_eq(fids[i])) : -FI_EINVAL;
	}
	return error;
}

static struct fi_ops fid_ops = {
	sizeof(fid_ops), close_fabric, SRD_NO_BIND, SRD_NO_CONTROL, SRD_NO_OPS_OPEN, NULL, NULL
};
static struct fi_ops_fabric fabric_ops = {
	.size = sizeof(fabric_ops),
	.domain = srd_domain_open,
	.passive_ep = SRD_UNSUPPORTED(struct fi_ops_fabric, passive_ep),
	.eq_open = srd_eq_open,
	.wait_open = SRD_UNSUPPORTED(struct fi_ops_fabric, wait_open),
	.trywait = try_wait,
	.domain2 = domain_open_with_flags,
};

int srd_fabric_open(struct fi_fabric_attr *attr, struct fid_fabric **fid, void *context)
{
	const char *name = srd_fabric_is_named(attr->name, "srd") ? "srd" : "srd-direct";
	struct srd_fabric *fabric;

	if (!srd_fabric_is_named(attr->name, name))
		return -FI_ENODATA;
	fabric = calloc(1, sizeof(*fabric));
	if (!fabric)
		return -FI_ENOMEM;
	fabric->fid = (struct fid_fabric){ { FI_CLASS_FABRIC, context, &fid_ops }, &fabric_ops, attr->api_version };
	fabric->name = name;
	pthread_mutex_lock(&open_fabrics_lock);
	list_append(&open_fabrics, &fabric->link);
	pthread_mutex_unlock(&open_fabrics_lock);
	*fid = &fabric->fid;
	return 0;
}
