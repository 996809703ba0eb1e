/* The application's registrations always go to the card, never to a cache, so closing one revokes its key at once. */
#include "core/region.h"

#include "peer/shm.h"

#define ALL_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)

static struct region *new_region(struct domain *domain, uintptr_t start, uintptr_t end, int card_access)
{
	struct region *region = malloc(sizeof(*region));

	if (region) {
		*region = (struct region){
			.domain = domain, .start = start, .end = end, .card_access = card_access, .references = 1
		};
		list_init(&region->in_cache);
	}
	return region;
}

static struct ibv_mr *ask_card(const struct region *region, const struct fi_mr_dmabuf *dmabuf)
{
	struct ibv_pd *pd = region->domain->nic.pd;
	const size_t length = region->end - region->start;

	if (region->accelerator && tunables.forbids_p2p) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	if (dmabuf)
		return ibv_reg_dmabuf_mr(pd, dmabuf->offset, length, region->start, dmabuf->fd, region->card_access);
	if (region->accelerator)
		return accelerator_register(region->accelerator, region->device, pd, region->start, length,
					    region->card_access);
	return ibv_reg_mr(pd, as_pointer(region->start), length, region->card_access);
}

/* What the cache holds in reserve counts against the same limits of the card. */
static int register_with_card(struct region *region, const struct fi_mr_dmabuf *dmabuf)
{
	int error;

	if (region->start == region->end)
		return 0;
	do {
		region->mr = ask_card(region, dmabuf);
		error = region->mr ? 0 : -errno;
	} while (error == -FI_ENOMEM && mr_cache_shed(&region->domain->cache));
	return error;
}

int region_create(struct domain *domain, uintptr_t start, uintptr_t end, int card_access, struct region **result)
{
	struct region *region = new_region(domain, start, end, card_access);
	const int error = region ? register_with_card(region, NULL) : -FI_ENOMEM;

	if (error)
		free(region);
	else
		*result = region;
	return error;
}

RARE void region_destroy(struct region *region)
{
	if (region->mr)
		ibv_dereg_mr(region->mr);
	if (region->shm_twin) /* only now, since shm cannot be stopped in the middle of a message */
		fi_close(&region->shm_twin->fid);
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
	map_take(&domain->descriptors, (uintptr_t)region);
	domain->children--;
	region_put(region);
	return 0;
}

static size_t raw_key_size(const struct region *region)
{
	return is_card_key(region->fid.key) ? sizeof(uint32_t) : sizeof(uint64_t);
}

/* A raw key is the key's own bytes. */
static int control(struct fid *fid, int command, void *argument)
{
	const struct region *region = container_of(fid, struct region, fid.fid);
	const struct fi_mr_raw_attr *raw = argument;
	size_t room;

	if (command != FI_GET_RAW_MR)
		return -FI_ENOSYS;
	if (!raw || !raw->key_size || raw->flags)
		return -FI_EINVAL;
	room = raw->raw_key ? *raw->key_size : 0;
	*raw->key_size = raw_key_size(region);
	if (room < *raw->key_size)
		return -FI_ETOOSMALL;
	memcpy(raw->raw_key, &region->fid.key, *raw->key_size);
	if (raw->base_addr)
		*raw->base_addr = region->start;
	return 0;
}

int region_map_raw_key(const struct fi_mr_map_raw *raw)
{
	if (!raw || !raw->key || !raw->raw_key || raw->flags ||
	    (raw->key_size != sizeof(uint32_t) && raw->key_size != sizeof(uint64_t)))
		return -FI_EINVAL;
	*raw->key = 0;
	memcpy(raw->key, raw->raw_key, raw->key_size);
	return 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_region, no_bind, control, no_ops_open, NULL, NULL };

static int card_access_for(const struct domain *domain, uint64_t access)
{
	const struct card *card = domain->nic.card;
	/* On the rdm path, the receiver of a send or of an emulated write may fetch the data itself. */
	const uint64_t fetched = FI_REMOTE_READ | (domain->offer.path == PATH_RDM ? FI_SEND | FI_WRITE : 0);

	return (access & (FI_RECV | FI_READ | FI_REMOTE_WRITE) ? IBV_ACCESS_LOCAL_WRITE : 0) |
	       (access & fetched && card->reads ? IBV_ACCESS_REMOTE_READ : 0) |
	       (access & FI_REMOTE_WRITE && card->writes ? IBV_ACCESS_REMOTE_WRITE : 0);
}

static int find_range(const struct fi_mr_attr *attributes, const struct fi_mr_dmabuf *dmabuf, uintptr_t *start,
		      uintptr_t *end)
{
	if (attributes->iov_count != 1 || !attributes->mr_iov || attributes->offset)
		return -FI_EINVAL;
	*start = dmabuf ? (uintptr_t)dmabuf->base_addr + dmabuf->offset : (uintptr_t)attributes->mr_iov->iov_base;
	return __builtin_add_overflow(*start, dmabuf ? dmabuf->len : attributes->mr_iov->iov_len, end) ? -FI_EINVAL : 0;
}

static int find_accelerator(struct region *region, const struct fi_mr_attr *attributes)
{
	if (FI_VERSION_LT(region->domain->fabric->fid.api_version, FI_VERSION(1, 10)) ||
	    attributes->iface == FI_HMEM_SYSTEM)
		return 0;
	region->accelerator = region->domain->offer.caps & FI_HMEM ? accelerator_for(attributes->iface) : NULL;
	region->device = attributes->device.cuda;
	if (!region->accelerator)
		return -FI_ENOSYS;
	return region->start == region->end || region->accelerator->adopt(region->start) ? 0 : -FI_EINVAL;
}

/* The rdm path can do without the card's help for accelerator memory: it copies through the host. */
static int register_if_possible(struct region *region, const struct fi_mr_dmabuf *dmabuf)
{
	const int error = register_with_card(region, dmabuf);
	const size_t length = region->end - region->start;

	if (error && region->accelerator && region->domain->offer.path == PATH_RDM) {
		log_info(FI_LOG_MR, "the card cannot reach %zu bytes of accelerator memory: %s", length,
			 strerror(-error));
		return 0;
	}
	if (error)
		log_warning(FI_LOG_MR, "cannot register %zu bytes: %s", length, strerror(-error));
	return error;
}

static int register_with_attributes(struct fid *fid, const struct fi_mr_attr *attributes, uint64_t flags,
				    struct fid_mr **result)
{
	struct domain *domain = container_of(fid, struct domain, fid.fid);
	const struct fi_mr_dmabuf *dmabuf = attributes && flags & FI_MR_DMABUF ? attributes->dmabuf : NULL;
	struct region *region;
	uintptr_t start, end;
	int error;
	LOCK(domain);

	if (flags & ~(FI_MR_DMABUF | FI_HMEM_HOST_ALLOC | FI_HMEM_DEVICE_ONLY))
		return -FI_EBADFLAGS;
	if (!attributes || attributes->access & ~(ALL_ACCESS | FI_COLLECTIVE) || attributes->auth_key_size ||
	    find_range(attributes, dmabuf, &start, &end))
		return -FI_EINVAL;
	if (FI_VERSION_GE(domain->fabric->fid.api_version, FI_VERSION(2, 0)) && attributes->base_mr)
		return -FI_ENOSYS;
	region = new_region(domain, start, end, card_access_for(domain, attributes->access ?: FI_SEND | FI_RECV));
	if (!region)
		return -FI_ENOMEM;
	error = find_accelerator(region, attributes) ?: register_if_possible(region, dmabuf);
	region->access = attributes->access;
	region->fid = (struct fid_mr){ { FI_CLASS_MR, attributes->context, &fid_ops }, region, 0 };
	/* One that is unknown to the card gets a key that means nothing there, even if a peer cuts it to 32 bits. */
	region->fid.key = region->mr ? region->mr->rkey : ++domain->keyless_regions << 32 | UINT32_MAX;
	if (error || !map_put(&domain->descriptors, (uintptr_t)region, region) ||
	    !map_put(&domain->regions, region->fid.key, region)) {
		map_take(&domain->descriptors, (uintptr_t)region);
		region_destroy(region);
		return error ?: -FI_ENOMEM;
	}
	shm_register(region, attributes, flags);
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
