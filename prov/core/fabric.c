#include "core/counter.h"
#include "core/cq.h"
#include "core/domain.h"
#include "core/eq.h"

static int close_fabric(struct fid *fid)
{
	struct fabric *fabric = container_of(fid, struct fabric, fid.fid);

	if (fabric->children)
		return -FI_EBUSY;
	free(fabric);
	return 0;
}

static int domain_open_with_flags(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **fid,
				  uint64_t flags, void *context)
{
	if (flags & FI_PEER)
		return -FI_EINVAL;
	return flags ? -FI_EBADFLAGS : domain_open(fabric, info, fid, context);
}

static int try_wait(struct fid_fabric *fabric, struct fid **fids, int count)
{
	int error = 0;

	for (int i = 0; i < count && !error; i++) {
		if (fids[i]->fclass == FI_CLASS_CQ)
			error = cq_try_wait(to_cq(fids[i]));
		else if (fids[i]->fclass == FI_CLASS_CNTR)
			error = counter_try_wait(to_counter(fids[i]));
		else
			error = fids[i]->fclass == FI_CLASS_EQ ? eq_try_wait(to_eq(fids[i])) : -FI_EINVAL;
	}
	return error;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_fabric, no_bind, no_control, no_ops_open, NULL, NULL };
static struct fi_ops_fabric fabric_ops = {
	.size = sizeof(fabric_ops),
	.domain = domain_open,
	.passive_ep = UNSUPPORTED(struct fi_ops_fabric, passive_ep),
	.eq_open = eq_open,
	.wait_open = UNSUPPORTED(struct fi_ops_fabric, wait_open),
	.trywait = try_wait,
	.domain2 = domain_open_with_flags,
};

int fabric_open(struct fi_fabric_attr *attributes, struct fid_fabric **fid, void *context)
{
	struct fabric *fabric;

	if (strcmp(attributes->name, "srd") != 0 && strcmp(attributes->name, "srd-direct") != 0)
		return -FI_ENODATA;
	fabric = calloc(1, sizeof(*fabric));
	if (!fabric)
		return -FI_ENOMEM;
	fabric->fid =
		(struct fid_fabric){ { FI_CLASS_FABRIC, context, &fid_ops }, &fabric_ops, attributes->api_version };
	*fid = &fabric->fid;
	return 0;
}
