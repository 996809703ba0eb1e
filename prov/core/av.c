#include "core/av.h"

#include <sched.h>
#include <stdio.h>

#include "core/path.h"

#define AH_WAIT_NS (1000 * NS_PER_MS)

static struct srd_av *to_av(struct fid_av *fid)
{
	return container_of(fid, struct srd_av, fid);
}

fi_addr_t srd_av_source(const struct srd_av *av, const struct srd_wc *wc)
{
	uint64_t key;

	return srd_wc_qp_key(&av->domain->ah_cache, wc, &key) ? srd_av_find(av, key) : FI_ADDR_NOTAVAIL;
}

static bool holds(const struct srd_av *av, fi_addr_t index, const struct srd_av_entry *av_entry)
{
	const struct srd_av_entry *entry = srd_av_entry_at(av, index);

	return entry && entry->qkey == av_entry->qkey && srd_av_entry_qp_key(entry) == srd_av_entry_qp_key(av_entry);
}

fi_addr_t srd_av_index_of(const struct srd_av *av, const struct srd_av_entry *av_entry)
{
	const fi_addr_t latest = srd_av_find(av, srd_av_entry_qp_key(av_entry));
	const bool has_older_entries = av->by_qp.count < av->count - av->hole_count;

	if (holds(av, latest, av_entry))
		return latest;
	for (fi_addr_t index = 0; has_older_entries && index < av->count; index++)
		if (holds(av, index, av_entry))
			return index;
	return FI_ADDR_NOTAVAIL;
}

static void add_hole(struct srd_av *av, uint32_t index)
{
	size_t at = av->hole_count++;

	for (; at && av->holes[(at - 1) / 2] > index; at = (at - 1) / 2)
		av->holes[at] = av->holes[(at - 1) / 2];
	av->holes[at] = index;
}

static void drop_lowest_hole(struct srd_av *av)
{
	const uint32_t last = av->holes[--av->hole_count];
	size_t at = 0;

	for (size_t child; (child = 2 * at + 1) < av->hole_count; at = child) {
		child += child + 1 < av->hole_count && av->holes[child + 1] < av->holes[child];
		if (last < av->holes[child])
			break;
		av->holes[at] = av->holes[child];
	}
	av->holes[at] = last;
}

/* The heap has room for every index, so that fi_av_remove() cannot fail for want of memory. */
static bool grow(struct srd_av *av)
{
	const size_t capacity = MAX(2 * av->capacity, 64);
	struct srd_av_entry *entries =
		capacity <= UINT32_MAX ? reallocarray(av->entries, capacity, sizeof(*entries)) : NULL;
	uint32_t *holes = entries ? reallocarray(av->holes, capacity, sizeof(*holes)) : NULL;

	av->entries = entries ?: av->entries;
	if (holes) {
		av->holes = holes;
		av->capacity = capacity;
	}
	return holes;
}

/* fi_av(3) promises the lowest index that is free. */
static fi_addr_t free_index(struct srd_av *av)
{
	if (av->hole_count)
		return av->holes[0];
	return av->count < av->capacity || grow(av) ? av->count : FI_ADDR_NOTAVAIL;
}

static bool keep_user_id(struct srd_av *av, fi_addr_t index, fi_addr_t user_id)
{
	return srd_map_put(&av->user_ids, index, as_pointer(user_id + 2));
}

/* On a full card, the AHs of senders that are not in the AV become free as their work requests complete. */
static int pin_ah(struct srd_av *av, const union ibv_gid *gid, struct srd_ah_entry **ah_entry)
{
	uint64_t deadline_ns = 0;
	int error;

	while ((error = srd_ah_cache_pin(&av->domain->ah_cache, gid, ah_entry)) == -FI_EAGAIN) {
		deadline_ns = deadline_ns ?: now_ns() + AH_WAIT_NS;
		if (now_ns() > deadline_ns)
			break;
		list_for_each(struct srd_ep, ep, &av->eps, in_av)
			if (ep->enabled)
				ep->path->progress(ep);
		sched_yield();
	}
	return error;
}

/* An address that is in the AV already keeps its index. */
static int insert_one(struct srd_av *av, const struct srd_address *address, const fi_addr_t *user_id, fi_addr_t *index)
{
	struct srd_av_entry av_entry = { .qkey = address->qkey, .qpn = address->qpn };
	const int error = pin_ah(av, &address->gid, &av_entry.ah_entry);

	if (error)
		return error;
	*index = srd_av_find(av, srd_av_entry_qp_key(&av_entry));
	if (*index != FI_ADDR_NOTAVAIL && av->entries[*index].qkey == av_entry.qkey) {
		srd_ah_entry_unpin(av_entry.ah_entry);
		return 0;
	}
	*index = free_index(av);
	if (*index == FI_ADDR_NOTAVAIL || (user_id && !keep_user_id(av, *index, *user_id)) ||
	    !srd_map_put(&av->by_qp, srd_av_entry_qp_key(&av_entry), as_pointer(*index + 1))) {
		srd_map_take(&av->user_ids, *index);
		srd_ah_entry_unpin(av_entry.ah_entry);
		return -FI_ENOMEM;
	}
	av->entries[*index] = av_entry;
	if (av->hole_count)
		drop_lowest_hole(av);
	else
		av->count++;
	list_for_each(struct srd_ep, ep, &av->eps, in_av)
		if (ep->enabled && ep->path->address_inserted)
			ep->path->address_inserted(ep, &av_entry, *index);
	return 0;
}

static int insert(struct fid_av *fid, const void *addresses, size_t count, fi_addr_t *indices, uint64_t flags,
		  void *context)
{
	struct srd_av *av = to_av(fid);
	int inserted = 0;
	SRD_LOCK(av->domain);

	if (flags & ~(FI_MORE | FI_SYNC_ERR | FI_AV_USER_ID))
		return -FI_EBADFLAGS;
	if ((count && !addresses) || (flags & FI_SYNC_ERR && !context) ||
	    (flags & FI_AV_USER_ID && (!indices || av->has_only_user_ids)))
		return -FI_EINVAL;
	for (size_t i = 0; i < count; i++) {
		char text[SRD_ADDRESS_TEXT_SIZE];
		struct srd_address address;
		fi_addr_t index;
		int error;

		memcpy(&address, (const char *)addresses + i * sizeof(address), sizeof(address));
		error = insert_one(av, &address, flags & FI_AV_USER_ID ? &indices[i] : NULL, &index);
		if (error) {
			srd_address_text(&address, text);
			srd_warn(FI_LOG_AV, "cannot reach %s: %s", text, fi_strerror(-error));
		}
		if (indices)
			indices[i] = error ? FI_ADDR_NOTAVAIL : index;
		if (flags & FI_SYNC_ERR)
			((int *)context)[i] = -error;
		inserted += !error;
	}
	return inserted;
}

static int insert_by_name(struct fid_av *fid, const char *node, const char *service, fi_addr_t *index, uint64_t flags,
			  void *context)
{
	struct srd_address address;

	return node && srd_address_parse(node, service, &address) ? insert(fid, &address, 1, index, flags, context) :
								    -FI_EINVAL;
}

static void remove_one(struct srd_av *av, fi_addr_t index)
{
	const struct srd_av_entry av_entry = av->entries[index];

	list_for_each(struct srd_ep, ep, &av->eps, in_av)
		if (ep->enabled && ep->path->address_removed)
			ep->path->address_removed(ep, &av_entry, index);
	if (srd_av_find(av, srd_av_entry_qp_key(&av_entry)) == index)
		srd_map_take(&av->by_qp, srd_av_entry_qp_key(&av_entry));
	srd_map_take(&av->user_ids, index);
	av->entries[index].ah_entry = NULL;
	add_hole(av, index);
	srd_ah_entry_unpin(av_entry.ah_entry);
}

static int remove_addresses(struct fid_av *fid, fi_addr_t *indices, size_t count, uint64_t flags)
{
	struct srd_av *av = to_av(fid);
	SRD_LOCK(av->domain);

	if (flags)
		return -FI_EBADFLAGS;
	for (size_t i = 0; i < count; i++)
		if (!indices || !srd_av_entry_at(av, indices[i]))
			return -FI_EINVAL;
	for (size_t i = 0; i < count; i++)
		if (srd_av_entry_at(av, indices[i]))
			remove_one(av, indices[i]);
	return 0;
}

static int look_up(struct fid_av *fid, fi_addr_t index, void *buffer, size_t *size)
{
	struct srd_av *av = to_av(fid);
	struct srd_address address;
	SRD_LOCK(av->domain);

	if (!srd_av_entry_at(av, index) || !size || (*size && !buffer))
		return -FI_EINVAL;
	address = srd_av_entry_address(srd_av_entry_at(av, index));
	if (*size)
		memcpy(buffer, &address, MIN(*size, sizeof(address)));
	*size = sizeof(address);
	return 0;
}

static int set_user_id(struct fid_av *fid, fi_addr_t index, fi_addr_t user_id, uint64_t flags)
{
	struct srd_av *av = to_av(fid);
	SRD_LOCK(av->domain);

	if (flags)
		return -FI_EBADFLAGS;
	if (!av->has_only_user_ids || !srd_av_entry_at(av, index))
		return -FI_EINVAL;
	return keep_user_id(av, index, user_id) ? 0 : -FI_ENOMEM;
}

static const char *as_text(struct fid_av *fid, const void *raw, char *buffer, size_t *size)
{
	char text[SRD_ADDRESS_TEXT_SIZE];
	struct srd_address address;

	memcpy(&address, raw, sizeof(address));
	srd_address_text(&address, text);
	*size = snprintf(buffer, buffer ? *size : 0, "%s", text) + 1;
	return buffer;
}

static int close_av(struct fid *fid)
{
	struct srd_av *av = container_of(fid, struct srd_av, fid.fid);
	SRD_LOCK(av->domain);

	if (!list_empty(&av->eps))
		return -FI_EBUSY;
	for (size_t i = 0; i < av->count; i++)
		if (av->entries[i].ah_entry)
			srd_ah_entry_unpin(av->entries[i].ah_entry);
	srd_map_clear(&av->by_qp, NULL);
	srd_map_clear(&av->user_ids, NULL);
	av->domain->children--;
	free(av->entries);
	free(av->holes);
	free(av);
	return 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_av, SRD_NO_BIND, SRD_NO_CONTROL, SRD_NO_OPS_OPEN, NULL, NULL };
static struct fi_ops_av av_ops = {
	.size = sizeof(av_ops),
	.insert = insert,
	.insertsvc = insert_by_name,
	.insertsym = SRD_UNSUPPORTED(struct fi_ops_av, insertsym),
	.remove = remove_addresses,
	.lookup = look_up,
	.straddr = as_text,
	.set_user_id = set_user_id,
};

/* FI_AV_MAP allows any value as an fi_addr_t, so both types of AV use indices. */
int srd_av_open(struct fid_domain *domain, struct fi_av_attr *attr, struct fid_av **fid, void *context)
{
	struct srd_av *av;
	SRD_LOCK(srd_to_domain(domain));

	if (!attr || attr->type > FI_AV_TABLE)
		return -FI_EINVAL;
	if (attr->name || attr->rx_ctx_bits || attr->flags & ~(FI_SYMMETRIC | FI_UNIVERSE | FI_AV_USER_ID))
		return -FI_ENOSYS;
	av = calloc(1, sizeof(*av));
	if (!av)
		return -FI_ENOMEM;
	attr->type = attr->type ?: FI_AV_TABLE;
	av->fid = (struct fid_av){ { FI_CLASS_AV, context, &fid_ops }, &av_ops };
	av->domain = srd_to_domain(domain);
	av->has_only_user_ids = attr->flags & FI_AV_USER_ID;
	av->domain->children++;
	list_init(&av->eps);
	*fid = &av->fid;
	return 0;
}
