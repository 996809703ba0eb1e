/* The forms of fi_mr_reg(). They never use the MR cache, so closing an MR revokes its key at once. */
#include "core/path.h"

#define REMOTE_ACCESS (FI_REMOTE_READ | FI_REMOTE_WRITE)
#define ALL_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE | REMOTE_ACCESS)
/* efa's hint that the card may reorder its writes to the MR. To keep their order is always right. */
#define RELAXED_ORDERING (1ULL << 61)

static struct srd_domain *domain_of(const struct srd_mr *mr)
{
	return container_of(mr->table, struct srd_domain, mr_table);
}

static int close_mr(struct fid *fid)
{
	struct srd_mr *mr = container_of(fid, struct srd_mr, fid.fid);
	struct srd_domain *domain = domain_of(mr);
	int error;
	SRD_LOCK(domain);

	error = srd_mr_close(mr);
	if (error)
		return error;
	srd_mr_table_remove(&domain->mr_table, mr);
	if (mr->refcount > 1 && domain->prov_info.path->mr_closed)
		domain->prov_info.path->mr_closed(domain);
	domain->children--;
	srd_mr_put(mr);
	return 0;
}

static size_t raw_key_size(const struct srd_mr *mr)
{
	return srd_key_is_rkey(mr->fid.key) ? sizeof(uint32_t) : sizeof(uint64_t);
}

/* A raw key is the key's own bytes. */
static int control(struct fid *fid, int command, void *argument)
{
	const struct srd_mr *mr = container_of(fid, struct srd_mr, fid.fid);
	const struct fi_mr_raw_attr *raw = argument;
	size_t room;

	if (command != FI_GET_RAW_MR)
		return -FI_ENOSYS;
	if (!raw || !raw->key_size || raw->flags)
		return -FI_EINVAL;
	room = raw->raw_key ? *raw->key_size : 0;
	*raw->key_size = raw_key_size(mr);
	if (room < *raw->key_size)
		return -FI_ETOOSMALL;
	memcpy(raw->raw_key, &mr->fid.key, *raw->key_size);
	if (raw->base_addr)
		*raw->base_addr = mr->start;
	return 0;
}

int srd_mr_map_raw_key(const struct fi_mr_map_raw *raw)
{
	if (!raw || !raw->key || !raw->raw_key || raw->flags ||
	    (raw->key_size != sizeof(uint32_t) && raw->key_size != sizeof(uint64_t)))
		return -FI_EINVAL;
	*raw->key = 0;
	memcpy(raw->key, raw->raw_key, raw->key_size);
	return 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_mr, SRD_NO_BIND, control, SRD_NO_OPS_OPEN, NULL, NULL };

static int ibv_access_for(const struct srd_domain *domain, uint64_t access)
{
	const struct srd_card *card = domain->nic.card;
	/* An rkey that the application never sees can serve long read, which then needs no alias. */
	const bool serves_long_read = domain->prov_info.has_protocol && !(access & REMOTE_ACCESS);
	const uint64_t fetched = serves_long_read ? FI_SEND | FI_WRITE : FI_REMOTE_READ;

	return (access & (FI_RECV | FI_READ | FI_REMOTE_WRITE) ? IBV_ACCESS_LOCAL_WRITE : 0) |
	       (access & fetched && card->has_rdma_read ? IBV_ACCESS_REMOTE_READ : 0) |
	       (access & FI_REMOTE_WRITE && card->has_rdma_write ? IBV_ACCESS_REMOTE_WRITE : 0);
}

static uint64_t key_for(struct srd_mr *mr)
{
	/* Without an rkey, make up a key that the card rejects even if a peer cuts it to 32 bits. */
	if (!mr->ibv_mr)
		return ++mr->table->keyless_count << 32 | SRD_KEY_NO_ACCESS;
	return mr->ibv_access & IBV_ACCESS_REMOTE_READ && !(mr->access & FI_REMOTE_READ) ? SRD_KEY_NO_ACCESS :
											   mr->ibv_mr->rkey;
}

static int find_range(const struct fi_mr_attr *attr, const struct fi_mr_dmabuf *dmabuf, uintptr_t *start,
		      uintptr_t *end)
{
	if (attr->iov_count != 1 || !attr->mr_iov || attr->offset)
		return -FI_EINVAL;
	*start = dmabuf ? (uintptr_t)dmabuf->base_addr + dmabuf->offset : (uintptr_t)attr->mr_iov->iov_base;
	return __builtin_add_overflow(*start, dmabuf ? dmabuf->len : attr->mr_iov->iov_len, end) ? -FI_EINVAL : 0;
}

static int find_hmem_ops(struct srd_mr *mr, const struct fi_mr_attr *attr)
{
	if (FI_VERSION_LT(domain_of(mr)->fabric->fid.api_version, FI_VERSION(1, 10)) || attr->iface == FI_HMEM_SYSTEM)
		return 0;
	mr->hmem = domain_of(mr)->prov_info.caps & FI_HMEM ? srd_hmem_ops_for(attr->iface) : NULL;
	if (!mr->hmem)
		return -FI_ENOSYS;
	if (mr->start != mr->end && !mr->hmem->owns(mr->start))
		return -FI_EINVAL;
	return srd_mr_table_synchronize_copies(mr->table, mr);
}

/* The rdm path can do without the card's help for accelerator memory: it copies through the host. */
static int register_if_possible(struct srd_mr *mr, const struct fi_mr_dmabuf *dmabuf)
{
	const int error = srd_mr_register(mr, dmabuf);
	const size_t length = mr->end - mr->start;

	if (error && mr->hmem && domain_of(mr)->prov_info.has_protocol) {
		srd_info(FI_LOG_MR, "the card cannot reach %zu bytes of accelerator memory: %s", length,
			 strerror(-error));
		return 0;
	}
	if (error)
		srd_warn(FI_LOG_MR, "cannot register %zu bytes: %s", length, strerror(-error));
	return error;
}

static int register_with_attributes(struct fid *fid, const struct fi_mr_attr *attr, uint64_t flags,
				    struct fid_mr **result)
{
	struct srd_domain *domain = container_of(fid, struct srd_domain, fid.fid);
	const struct fi_mr_dmabuf *dmabuf = attr && flags & FI_MR_DMABUF ? attr->dmabuf : NULL;
	struct srd_mr *mr;
	uintptr_t start, end;
	int error;
	SRD_LOCK(domain);

	if (flags & ~(FI_MR_DMABUF | FI_HMEM_HOST_ALLOC | FI_HMEM_DEVICE_ONLY | RELAXED_ORDERING))
		return -FI_EBADFLAGS;
	if (!attr || attr->access & ~(ALL_ACCESS | FI_COLLECTIVE) || attr->auth_key_size ||
	    find_range(attr, dmabuf, &start, &end))
		return -FI_EINVAL;
	if (FI_VERSION_GE(domain->fabric->fid.api_version, FI_VERSION(2, 0)) && attr->base_mr)
		return -FI_ENOSYS;
	mr = srd_mr_alloc(&domain->mr_table, start, end, ibv_access_for(domain, attr->access ?: FI_SEND | FI_RECV));
	if (!mr)
		return -FI_ENOMEM;
	error = find_hmem_ops(mr, attr) ?: register_if_possible(mr, dmabuf);
	mr->access = attr->access;
	mr->fid = (struct fid_mr){ { FI_CLASS_MR, attr->context, &fid_ops }, mr, key_for(mr) };
	if (error || !srd_mr_table_insert(&domain->mr_table, mr)) {
		srd_mr_destroy(mr);
		return error ?: -FI_ENOMEM;
	}
	if (domain->prov_info.path->mr_registered)
		domain->prov_info.path->mr_registered(domain, mr, attr, flags);
	domain->children++;
	*result = &mr->fid;
	return 0;
}

static int register_vector(struct fid *fid, const struct iovec *iovs, size_t count, uint64_t access, uint64_t offset,
			   uint64_t key, uint64_t flags, struct fid_mr **result, void *context)
{
	const struct fi_mr_attr attr = {
		.mr_iov = iovs, .iov_count = count, .access = access, .offset = offset, .context = context
	};

	return register_with_attributes(fid, &attr, flags, result);
}

static int register_buffer(struct fid *fid, const void *buffer, size_t length, uint64_t access, uint64_t offset,
			   uint64_t key, uint64_t flags, struct fid_mr **result, void *context)
{
	return register_vector(fid, &(struct iovec){ (void *)buffer, length }, 1, access, offset, key, flags, result,
			       context);
}

struct fi_ops_mr srd_mr_ops = { sizeof(srd_mr_ops), register_buffer, register_vector, register_with_attributes };
