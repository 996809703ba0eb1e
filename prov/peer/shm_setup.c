/* Opening and closing shm's objects beside ours, and keeping its regions and addresses in step. */
#include <arpa/inet.h>
#include <fcntl.h>
#include <rdma/fi_cm.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "peer/shm.h"

/* Private to libfabric: also look at providers that FI_PROVIDER hides. */
#define INCLUDE_HIDDEN (1ULL << 60)
#define API_VERSION FI_VERSION(2, 1)
#define NAME_SIZE 80
#define MAX_HOUSEMATES 256
/* Each keeps its file's memory in use until we close. */
#define MAX_DEPARTED 32
/* On the file of an endpoint that takes no new neighbours. */
#define IS_FULL S_ISVTX
/* An endpoint's file in /dev/shm, with shm's usual queue sizes. */
#define FILE_SIZE (16 << 20)

/*
 * The endpoints of this process, by queue_id(). shm lets them share their mappings, so that closing one crashes the
 * others; among themselves they use the card.
 */
static _Atomic uint64_t housemates[MAX_HOUSEMATES];

static uint64_t queue_id(const struct address *address)
{
	return (uint64_t)address->qpn << 32 | address->qkey;
}

/* False if there is no slot with the old value. */
static bool replace_housemate(uint64_t old, uint64_t new)
{
	for (size_t i = 0; i < MAX_HOUSEMATES; i++)
		if (atomic_compare_exchange_strong(&housemates[i], &(uint64_t){ old }, new))
			return true;
	return false;
}

static bool is_housemate(const struct address *address)
{
	return replace_housemate(queue_id(address), queue_id(address));
}

static void close_if_open(struct fid *fid)
{
	if (fid)
		fi_close(fid);
}

/* Each of libfabric's objects begins with its fid. */
#define CLOSE(object) close_if_open((struct fid *)(object))

static struct fi_info *find_shm(uint64_t more_caps)
{
	struct fi_info *hints = fi_allocinfo(), *info = NULL;

	if (!hints)
		return NULL;
	hints->caps =
		FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_SOURCE | FI_LOCAL_COMM | more_caps;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->domain_attr->caps = FI_LOCAL_COMM | FI_PEER | FI_AV_USER_ID;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | (more_caps & FI_HMEM ? FI_MR_HMEM : 0);
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->fabric_attr->prov_name = strdup("shm");
	if (!hints->fabric_attr->prov_name || fi_getinfo(API_VERSION, NULL, NULL, INCLUDE_HIDDEN, hints, &info))
		info = NULL;
	fi_freeinfo(hints);
	return info;
}

void shm_domain_close(struct domain *domain)
{
	if (!domain->shm)
		return;
	CLOSE(domain->shm->domain);
	CLOSE(domain->shm->fabric);
	fi_freeinfo(domain->shm->info);
	free(domain->shm);
	domain->shm = NULL;
}

void shm_domain_open(struct domain *domain, const struct fi_info *info)
{
	struct shm_domain *shm;

	if (domain->offer.path != PATH_RDM || !tunables.enable_shm_transfer || info->caps & FI_PEER ||
	    (info->caps & (FI_LOCAL_COMM | FI_REMOTE_COMM)) == FI_REMOTE_COMM)
		return;
	shm = domain->shm = calloc(1, sizeof(*shm));
	if (!shm)
		return;
	shm->info = (info->caps & FI_HMEM ? find_shm(FI_HMEM) : NULL) ?: find_shm(0);
	if (!shm->info || fi_fabric(shm->info->fabric_attr, &shm->fabric, NULL) ||
	    fi_domain(shm->fabric, shm->info, &shm->domain, NULL)) {
		log_info(FI_LOG_DOMAIN,
			 "there is no usable shm provider, so the card carries traffic within this node");
		shm_domain_close(domain);
	}
}

/* Under the same key, for an efa neighbour's RMA. A libfabric that lacks the accelerator refuses its memory. */
void shm_register(struct region *region, const struct fi_mr_attr *attributes, uint64_t flags)
{
	const struct shm_domain *shm = region->domain->shm;
	const struct iovec whole = { as_pointer(region->start), region->end - region->start };
	struct fi_mr_attr twin = { .mr_iov = &whole,
				   .iov_count = 1,
				   .access = attributes->access ?: FI_SEND | FI_RECV,
				   .requested_key = region->fid.key };

	if (!shm || !whole.iov_len || (region->accelerator && !(shm->info->caps & FI_HMEM)))
		return;
	if (region->accelerator) {
		twin.iface = attributes->iface;
		twin.device = attributes->device;
	}
	if (fi_mr_regattr(shm->domain, &twin, flags & FI_HMEM_DEVICE_ONLY, &region->shm_twin))
		region->shm_twin = NULL;
}

/* As libfabric's efa provider names its own, so that the two meet. */
static void name_of(const struct address *address, char name[NAME_SIZE])
{
	char gid[INET6_ADDRSTRLEN];

	inet_ntop(AF_INET6, &address->gid, gid, sizeof(gid));
	snprintf(name, NAME_SIZE, "%s_%04x_%08x_%04x", gid, address->qpn, address->qkey, getuid());
}

static int open_objects(struct shm *shm, const struct shm_domain *from)
{
	struct fi_peer_cq_context cq_context = { sizeof(cq_context), &shm->own_cq };
	struct fi_peer_srx_context receives_context = { sizeof(receives_context), &shm->own_receives };
	struct fi_rx_attr rx = *from->info->rx_attr;
	char name[NAME_SIZE];

	rx.op_flags |= FI_PEER;
	name_of(&shm->owner->address, name);
	/* shm crashes when it closes an endpoint that has its receives bound and is not enabled, so that comes last. */
	return fi_av_open(from->domain, &(struct fi_av_attr){ .type = FI_AV_TABLE, .count = MAX_NEIGHBOURS }, &shm->av, NULL) ?:
		       fi_cq_open(from->domain, &(struct fi_cq_attr){ .flags = FI_PEER }, &shm->cq, &cq_context) ?:
		       fi_srx_context(from->domain, &rx, &shm->receives, &receives_context)			 ?:
		       fi_endpoint(from->domain, from->info, &shm->endpoint, NULL)				 ?:
		       fi_setname(&shm->endpoint->fid, name, strlen(name) + 1)					 ?:
		       fi_ep_bind(shm->endpoint, &shm->av->fid, 0)						 ?:
		       fi_ep_bind(shm->endpoint, &shm->cq->fid, FI_SEND | FI_RECV);
}

/* shm's files are sparse, so that it meets a full /dev/shm as SIGBUS. It looks for room only in fi_getinfo(). */
static bool has_room_to_start(void)
{
	struct statvfs space;

	if (statvfs("/dev/shm", &space) || !space.f_blocks || space.f_bavail * space.f_bsize >= FILE_SIZE)
		return true;
	log_warning(FI_LOG_EP_CTRL, "/dev/shm is full, so the card carries this endpoint's traffic within the node");
	return false;
}

static int open_file_of(const struct address *address)
{
	char name[NAME_SIZE];

	name_of(address, name);
	return shm_open(name, O_RDWR, 0);
}

/* shm gives a place to whoever sends to us; with none left, it takes another's, whose messages then go astray. */
static void turn_newcomers_away(const struct shm *shm)
{
	const int fd = open_file_of(&shm->owner->address);

	if (fd >= 0) {
		fchmod(fd, S_IRUSR | S_IWUSR | IS_FULL);
		close(fd);
	}
}

/* False also if that endpoint has no file, or turns newcomers away. */
static bool fill_holes(const struct address *address)
{
	const int fd = open_file_of(address);
	struct stat status;
	int error;

	if (fd < 0)
		return false;
	if (fstat(fd, &status) || status.st_mode & IS_FULL)
		error = EUSERS;
	else
		while ((error = posix_fallocate(fd, 0, status.st_size)) == EINTR)
			;
	close(fd);
	if (error == ENOSPC)
		log_warning(FI_LOG_AV, "/dev/shm is full, so the card carries the traffic to a neighbour");
	return !error;
}

struct shm *shm_open_for(struct endpoint *owner, struct matcher *matcher)
{
	const bool wanted =
		owner->domain->shm && owner->options.shm_permitted && !owner->imported && !owner->second_queue;
	struct shm *shm = wanted && has_room_to_start() ? calloc(1, sizeof(*shm)) : NULL;
	int error;

	if (!shm)
		return NULL;
	*shm = (struct shm){ .owner = owner,
			     .matcher = matcher,
			     .own_cq = { .fid.fclass = FI_CLASS_PEER_CQ, .owner_ops = &shm_completion_ops },
			     .own_receives = { .ep_fid.fid.fclass = FI_CLASS_SRX_CTX, .owner_ops = &shm_receive_ops },
			     .pool = { .object_size = sizeof(struct shm_transfer) } };
	list_init(&shm->transfers);
	list_init(&shm->ended);
	error = replace_housemate(0, queue_id(&owner->address)) ? open_objects(shm, owner->domain->shm) : -FI_EMFILE;
	if (!error && (error = fi_ep_bind(shm->endpoint, &shm->receives->fid, 0) ?: fi_enable(shm->endpoint))) {
		/* It cannot be closed now, and it keeps its domain open. */
		log_warning(FI_LOG_EP_CTRL, "shm cannot start (%s); is /dev/shm full?", fi_strerror(-error));
		return NULL; // NOLINT(clang-analyzer-unix.Malloc): shm has pointers into it
	}
	if (error) {
		log_info(FI_LOG_EP_CTRL, "cannot open an shm endpoint: %s", fi_strerror(-error));
		shm_close(shm);
		return NULL;
	}
	for (fi_addr_t index = 0; index < owner->av->count; index++)
		if (av_place(owner->av, index))
			shm_address_inserted(shm, av_place(owner->av, index), index);
	return shm;
}

void shm_close(struct shm *shm)
{
	CLOSE(shm->endpoint);
	CLOSE(shm->receives);
	CLOSE(shm->cq);
	CLOSE(shm->av);
	replace_housemate(queue_id(&shm->owner->address), 0);
	shm_drop_transfers(shm);
	map_clear(&shm->by_index, NULL);
	pool_destroy(&shm->pool);
	free(shm);
}

static bool is_on_this_node(const struct place *place)
{
	for (const struct card *card = cards(); card; card = card->next)
		if (!memcmp(&card->gid, &place->host->gid, sizeof(card->gid)))
			return true;
	return false;
}

struct neighbour *shm_find_neighbour(struct shm *shm, const struct address *address)
{
	for (struct neighbour *each = shm->neighbours; each < shm->neighbours + shm->neighbour_count; each++)
		if (!memcmp(&each->address, address, sizeof(*address)))
			return each;
	return NULL;
}

/* One that has turned shm off, or is in another container, has no file here; shm would wait for it for ever. */
static struct neighbour *find_or_add(struct shm *shm, const struct address *address, fi_addr_t index)
{
	struct neighbour *neighbour = shm_find_neighbour(shm, address);
	char name[NAME_SIZE];

	if (neighbour)
		return neighbour;
	if (is_housemate(address) && queue_id(address) != queue_id(&shm->owner->address))
		return NULL;
	if (shm->neighbour_count == MAX_NEIGHBOURS || !fill_holes(address) || !fill_holes(&shm->owner->address))
		return NULL;
	name_of(address, name);
	neighbour = &shm->neighbours[shm->neighbour_count];
	*neighbour = (struct neighbour){ *address, index, .theirs = shm->neighbour_count++ };
	if (fi_av_insert(shm->av, name, 1, &neighbour->theirs, FI_AV_USER_ID, NULL) == 1)
		return neighbour;
	shm->neighbour_count--;
	return NULL;
}

void shm_address_inserted(struct shm *shm, const struct place *place, fi_addr_t index)
{
	const struct address address = place_address(place);
	struct neighbour *neighbour = is_on_this_node(place) ? find_or_add(shm, &address, index) : NULL;

	if (neighbour)
		neighbour->index = map_put(&shm->by_index, index, neighbour) ? index : FI_ADDR_NOTAVAIL;
	if (neighbour && shm->neighbour_count == MAX_NEIGHBOURS)
		turn_newcomers_away(shm);
}

/* Operations that are under way with it run to their end. */
void shm_address_removed(struct shm *shm, fi_addr_t index)
{
	struct neighbour *neighbour = map_take(&shm->by_index, index);

	if (!neighbour)
		return;
	neighbour->index = FI_ADDR_NOTAVAIL;
	if (shm->neighbour_count - shm->by_index.count == MAX_DEPARTED)
		turn_newcomers_away(shm);
}
