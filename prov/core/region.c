/* The application's registrations always go to the card, never to a cache, so closing one revokes its key at once. */
#include "core/region.h"

#include "core/domain.h"

#define ALL_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)

int region_create(struct domain *domain, uintptr_t start, uintptr_t end, int card_access, struct region **result)
{
	struct region *region = calloc(1, sizeof(*region));
	int error;

	if (!region)
		return -FI_ENOMEM;
	*region = (struct region){
		.domain = domain, .start = start, .end = end, .card_access = card_access, .references = 1
	};
	list_init(&region->in_cache);
	/* What the cache holds in reserve counts against the same limits of the card. */
	do {
		region->mr =
			start < end ? ibv_reg_mr(domain->nic.pd, as_pointer(start), end - start, card_access) : NULL;
		error = start < end && !region->mr ? -errno : 0;
	} while (error == -FI_ENOMEM && mr_cache_shed(&domain->cache));
	if (error) {
		free(region);
		return error;
	}
	*result = region;
	return 0;
}

void region_destroy(struct region *region)
{
	if (region->mr)
		ibv_dereg_mr(region->mr);
	free(region);
}

struct region *region_for_peer(struct domain *domain, uint64_t key, uint64_t address, uint64_t length, uint64_t access)
{
	struct region *region = map_get(&domain->regions, key);

	return region && (region->access & access) == access && region_covers(region, address, length) ? region : NULL;
}

static int close_region(struct fid *fid)
{
	struct region *region = container_of(fid, struct region, fid.fid);
	struct domain *domain = region->domain;
	int error;
	LOCK(domain);

	error = region->mr ? ibv_dereg_mr(region->mr) : 0;
	if (error)
		return -error;
	region->mr = NULL;
	region->closed = true;
	map_take(&domain->regions, region->fid.key);
	domain->children--;
	region_put(region);
	return 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_region, no_bind, no_control, no_ops_open, NULL, NULL };

static int card_access_for(const struct domain *domain, uint64_t access)
{
	const struct card *card = domain->nic.card;
	/* On the rdm path, the receiver of a send or of an emulated write may fetch the data itself. */
	const uint64_t fetched = FI_REMOTE_READ | (domain->offer.path == PATH_RDM ? FI_SEND | FI_WRITE : 0);

	return (access & (FI_RECV | FI_READ | FI_REMOTE_WRITE) ? IBV_ACCESS_LOCAL_WRITE : 0) |
	       (access & fetched && card->reads ? IBV_ACCESS_REMOTE_READ : 0) |
	       (access & FI_REMOTE_WRITE && card->writes ? IBV_ACCESS_REMOTE_WRITE : 0);
}

static int register_with_attributes(struct fid *fid, const struct fi_mr_attr *attributes, uint64_t flags,
				    struct fid_mr **result)
{
	struct domain *domain = container_of(fid, struct domain, fid.fid);
	const bool has_interface = FI_VERSION_GE(domain->fabric->fid.api_version, FI_VERSION(1, 10));
	struct region *region;
	uintptr_t start, end;
	uint64_t access;
	int error;
	LOCK(domain);

	if (flags & ~(FI_MR_SINGLE_USE | FI_HMEM_HOST_ALLOC))
		return -FI_EBADFLAGS;
	if (!attributes || attributes->iov_count != 1 || !attributes->mr_iov || attributes->offset ||
	    attributes->access & ~(ALL_ACCESS | FI_COLLECTIVE))
		return -FI_EINVAL;
	if (has_interface && attributes->iface != FI_HMEM_SYSTEM)
		return -FI_ENOSYS;
	start = (uintptr_t)attributes->mr_iov->iov_base;
	if (__builtin_add_overflow(start, attributes->mr_iov->iov_len, &end))
		return -FI_EINVAL;

	access = attributes->access ?: FI_SEND | FI_RECV;
	error = region_create(domain, start, end, card_access_for(domain, access), &region);
	if (error) {
		log_warning(FI_LOG_MR, "cannot register %zu bytes: %s", (size_t)(end - start), strerror(-error));
		return error;
	}
	region->access = access;
	region->fid = (struct fid_mr){ { FI_CLASS_MR, attributes->context, &fid_ops }, region, 0 };
	/* An empty region is unknown to the card, and gets a key that none of the card's can equal. */
	region->fid.key = region->mr ? region->mr->rkey : ++domain->keyless_regions << 32;
	if (!map_put(&domain->regions, region->fid.key, region)) {
		region_destroy(region);
		return -FI_ENOMEM;
	}
	domain->children++;
	*result = &region->fid;
	return 0;
}

static int register_vector(struct fid *fid, const struct iovec *pieces, size_t count, uint64_t access, uint64_t offset,
			   uint64_t key, uint64_t flags, struct fid_mr **result, void *context)
{
	const struct fi_mr_attr attributes = {
		.mr_iov = pieces, .iov_count = count, .access = access, .offset = offset, .context = context
	};

	return register_with_attributes(fid, &attributes, flags, result);
}

static int register_buffer(struct fid *fid, const void *buffer, size_t length, uint64_t access, uint64_t offset,
			   uint64_t key, uint64_t flags, struct fid_mr **result, void *context)
{
	return register_vector(fid, &(struct iovec){ (void *)buffer, length }, 1, access, offset, key, flags, result,
			       context);
}

struct fi_ops_mr region_ops = { sizeof(region_ops), register_buffer, register_vector, register_with_attributes };
