#include "core/av.h"

#include <stdio.h>

#include "core/endpoint.h"

static struct av *to_av(struct fid_av *fid)
{
	return container_of(fid, struct av, fid);
}

fi_addr_t av_sender(const struct av *av, const struct nic_completion *completion)
{
	uint64_t key;

	return sender_key(&av->domain->hosts, completion, &key) ? av_find(av, key) : FI_ADDR_NOTAVAIL;
}

static void add_hole(struct av *av, uint32_t index)
{
	size_t at = av->hole_count++;

	for (; at && av->holes[(at - 1) / 2] > index; at = (at - 1) / 2)
		av->holes[at] = av->holes[(at - 1) / 2];
	av->holes[at] = index;
}

static void drop_lowest_hole(struct av *av)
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

/* There is room for every index to become a hole, so that removing cannot fail. */
static bool grow(struct av *av)
{
	const size_t capacity = MAX(2 * av->capacity, 64);
	struct place *places = capacity <= UINT32_MAX ? reallocarray(av->places, capacity, sizeof(*places)) : NULL;
	uint32_t *holes = places ? reallocarray(av->holes, capacity, sizeof(*holes)) : NULL;

	av->places = places ?: av->places;
	if (holes) {
		av->holes = holes;
		av->capacity = capacity;
	}
	return holes;
}

/* fi_av(3) promises the lowest index that is free. */
static fi_addr_t free_index(struct av *av)
{
	if (av->hole_count)
		return av->holes[0];
	return av->count < av->capacity || grow(av) ? av->count : FI_ADDR_NOTAVAIL;
}

static bool keep_user_id(struct av *av, fi_addr_t index, fi_addr_t user_id)
{
	return map_put(&av->user_ids, index, as_pointer(user_id + 2));
}

/* An address that is there already keeps its index. */
static int insert_one(struct av *av, const struct address *address, const fi_addr_t *user_id, fi_addr_t *index)
{
	struct place place = { .qkey = address->qkey, .qpn = address->qpn };
	const int error = host_get(&av->domain->hosts, &address->gid, &place.host);

	if (error)
		return error;
	*index = av_find(av, place_queue_key(&place));
	if (*index != FI_ADDR_NOTAVAIL && av->places[*index].qkey == place.qkey) {
		host_put(place.host);
		return 0;
	}
	*index = free_index(av);
	if (*index == FI_ADDR_NOTAVAIL || (user_id && !keep_user_id(av, *index, *user_id)) ||
	    !map_put(&av->by_queue, place_queue_key(&place), as_pointer(*index + 1))) {
		map_take(&av->user_ids, *index);
		host_put(place.host);
		return -FI_ENOMEM;
	}
	av->places[*index] = place;
	if (av->hole_count)
		drop_lowest_hole(av);
	else
		av->count++;
	list_for_each(struct endpoint, endpoint, &av->endpoints, in_av)
		if (endpoint->enabled && endpoint->path->address_inserted)
			endpoint->path->address_inserted(endpoint, &place, *index);
	return 0;
}

static int insert(struct fid_av *fid, const void *addresses, size_t count, fi_addr_t *indices, uint64_t flags,
		  void *context)
{
	struct av *av = to_av(fid);
	int inserted = 0;
	LOCK(av->domain);

	if (flags & ~(FI_MORE | FI_SYNC_ERR | FI_AV_USER_ID))
		return -FI_EBADFLAGS;
	if ((count && !addresses) || (flags & FI_SYNC_ERR && !context) ||
	    (flags & FI_AV_USER_ID && (!indices || av->has_only_user_ids)))
		return -FI_EINVAL;
	for (size_t i = 0; i < count; i++) {
		char text[ADDRESS_TEXT_SIZE];
		struct address address;
		fi_addr_t index;
		int error;

		memcpy(&address, (const char *)addresses + i * sizeof(address), sizeof(address));
		error = insert_one(av, &address, flags & FI_AV_USER_ID ? &indices[i] : NULL, &index);
		if (error) {
			address_text(&address, text);
			log_warning(FI_LOG_AV, "cannot reach %s: %s", text, fi_strerror(-error));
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
	struct address address;

	return node && address_parse(node, service, &address) ? insert(fid, &address, 1, index, flags, context) :
								-FI_EINVAL;
}

static void remove_one(struct av *av, fi_addr_t index)
{
	const struct place place = av->places[index];

	list_for_each(struct endpoint, endpoint, &av->endpoints, in_av)
		if (endpoint->enabled && endpoint->path->address_removed)
			endpoint->path->address_removed(endpoint, &place, index);
	if (av_find(av, place_queue_key(&place)) == index)
		map_take(&av->by_queue, place_queue_key(&place));
	map_take(&av->user_ids, index);
	av->places[index].host = NULL;
	add_hole(av, index);
	host_put(place.host);
}

static int remove_addresses(struct fid_av *fid, fi_addr_t *indices, size_t count, uint64_t flags)
{
	struct av *av = to_av(fid);
	LOCK(av->domain);

	if (flags)
		return -FI_EBADFLAGS;
	for (size_t i = 0; i < count; i++)
		if (!indices || !av_place(av, indices[i]))
			return -FI_EINVAL;
	for (size_t i = 0; i < count; i++)
		if (av_place(av, indices[i]))
			remove_one(av, indices[i]);
	return 0;
}

static int look_up(struct fid_av *fid, fi_addr_t index, void *buffer, size_t *size)
{
	struct av *av = to_av(fid);
	struct address address;
	LOCK(av->domain);

	if (!av_place(av, index) || !size || (*size && !buffer))
		return -FI_EINVAL;
	address = place_address(av_place(av, index));
	if (*size)
		memcpy(buffer, &address, MIN(*size, sizeof(address)));
	*size = sizeof(address);
	return 0;
}

static int set_user_id(struct fid_av *fid, fi_addr_t index, fi_addr_t user_id, uint64_t flags)
{
	struct av *av = to_av(fid);
	LOCK(av->domain);

	if (flags)
		return -FI_EBADFLAGS;
	if (!av->has_only_user_ids || !av_place(av, index))
		return -FI_EINVAL;
	return keep_user_id(av, index, user_id) ? 0 : -FI_ENOMEM;
}

static const char *as_text(struct fid_av *fid, const void *raw, char *buffer, size_t *size)
{
	char text[ADDRESS_TEXT_SIZE];
	struct address address;

	memcpy(&address, raw, sizeof(address));
	address_text(&address, text);
	*size = snprintf(buffer, buffer ? *size : 0, "%s", text) + 1;
	return buffer;
}

static int close_av(struct fid *fid)
{
	struct av *av = container_of(fid, struct av, fid.fid);
	LOCK(av->domain);

	if (!list_empty(&av->endpoints))
		return -FI_EBUSY;
	for (size_t i = 0; i < av->count; i++)
		if (av->places[i].host)
			host_put(av->places[i].host);
	map_clear(&av->by_queue, NULL);
	map_clear(&av->user_ids, NULL);
	av->domain->children--;
	free(av->places);
	free(av->holes);
	free(av);
	return 0;
}

static struct fi_ops fid_ops = { sizeof(fid_ops), close_av, no_bind, no_control, no_ops_open, NULL, NULL };
static struct fi_ops_av av_ops = {
	.size = sizeof(av_ops),
	.insert = insert,
	.insertsvc = insert_by_name,
	.insertsym = UNSUPPORTED(struct fi_ops_av, insertsym),
	.remove = remove_addresses,
	.lookup = look_up,
	.straddr = as_text,
	.set_user_id = set_user_id,
};

/* An index serves as well for FI_AV_MAP, whose values may be anything. */
int av_open(struct fid_domain *domain, struct fi_av_attr *attributes, struct fid_av **fid, void *context)
{
	struct av *av;
	LOCK(to_domain(domain));

	if (!attributes || attributes->type > FI_AV_TABLE)
		return -FI_EINVAL;
	if (attributes->name || attributes->rx_ctx_bits ||
	    attributes->flags & ~(FI_SYMMETRIC | FI_UNIVERSE | FI_AV_USER_ID))
		return -FI_ENOSYS;
	av = calloc(1, sizeof(*av));
	if (!av)
		return -FI_ENOMEM;
	attributes->type = attributes->type ?: FI_AV_TABLE;
	av->fid = (struct fid_av){ { FI_CLASS_AV, context, &fid_ops }, &av_ops };
	av->domain = to_domain(domain);
	av->has_only_user_ids = attributes->flags & FI_AV_USER_ID;
	av->domain->children++;
	list_init(&av->endpoints);
	*fid = &av->fid;
	return 0;
}
