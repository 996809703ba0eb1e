/* Opening and closing shm's objects beside ours, and keeping its MRs and its AV in step with ours. */
#include <arpa/inet.h>
#include <dirent.h>
#include <fcntl.h>
#include <rdma/fi_cm.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "shm/shm.h"

/* Private to libfabric: also look at providers that FI_PROVIDER hides. */
#define INCLUDE_HIDDEN (1ULL << 60)
#define API_VERSION FI_VERSION(2, 1)
#define SHM_FOLDER "/dev/shm"
#define NAME_SIZE 80
#define MAX_PROCESS_EPS 256
/* A removed peer keeps its file's memory in use until our endpoint closes. */
#define MAX_REMOVED_PEERS 32
/* The mode bit on the file of an srd endpoint that wants no new srd peers through shm. Upstream ignores it. */
#define IS_FULL S_ISVTX
/* An endpoint's file in /dev/shm, with shm's usual queue sizes. */
#define FILE_SIZE (16 << 20)

/*
 * The endpoints of this process, by qp_id(). shm would let them share their mappings, so that closing one crashes the
 * others. Between them we do not use shm.
 */
static _Atomic uint64_t process_eps[MAX_PROCESS_EPS];

static uint64_t qp_id(const struct srd_address *address)
{
	return (uint64_t)address->qpn << 32 | address->qkey;
}

/* False if there is no slot with the old value. */
static bool replace_process_ep(uint64_t old, uint64_t new)
{
	for (size_t i = 0; i < MAX_PROCESS_EPS; i++)
		if (atomic_compare_exchange_strong(&process_eps[i], &(uint64_t){ old }, new))
			return true;
	return false;
}

static bool is_same_process(const struct srd_address *address)
{
	return replace_process_ep(qp_id(address), qp_id(address));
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

void srd_shm_domain_close(struct srd_shm_domain *shm)
{
	CLOSE(shm->domain);
	CLOSE(shm->fabric);
	fi_freeinfo(shm->info);
	free(shm);
}

struct srd_shm_domain *srd_shm_domain_open(const struct fi_info *info)
{
	struct srd_shm_domain *shm;

	if (!srd_tunables.enable_shm_transfer || info->caps & FI_PEER ||
	    (info->caps & (FI_LOCAL_COMM | FI_REMOTE_COMM)) == FI_REMOTE_COMM)
		return NULL;
	shm = calloc(1, sizeof(*shm));
	if (!shm)
		return NULL;
	shm->info = (info->caps & FI_HMEM ? find_shm(FI_HMEM) : NULL) ?: find_shm(0);
	if (!shm->info || fi_fabric(shm->info->fabric_attr, &shm->fabric, NULL) ||
	    fi_domain(shm->fabric, shm->info, &shm->domain, NULL)) {
		srd_info(FI_LOG_DOMAIN,
			 "there is no usable shm provider, by which an upstream process on this node would send");
		srd_shm_domain_close(shm);
		return NULL;
	}
	return shm;
}

/*
 * Under the same key, for the RMA of a local upstream peer. shm refuses memory of an accelerator that libfabric lacks.
 */
void srd_shm_register(const struct srd_shm_domain *shm, struct srd_mr *mr, const struct fi_mr_attr *attr,
		      uint64_t flags)
{
	const struct iovec whole = { as_pointer(mr->start), mr->end - mr->start };
	struct fi_mr_attr peer_attr = { .mr_iov = &whole,
					.iov_count = 1,
					.access = attr->access ?: FI_SEND | FI_RECV,
					.requested_key = mr->ibv_mr ? mr->ibv_mr->rkey : mr->fid.key };

	if (!whole.iov_len || (mr->hmem && !(shm->info->caps & FI_HMEM)))
		return;
	if (mr->hmem) {
		peer_attr.iface = attr->iface;
		peer_attr.device = attr->device;
	}
	if (fi_mr_regattr(shm->domain, &peer_attr, flags & FI_HMEM_DEVICE_ONLY, &mr->peer_mr))
		mr->peer_mr = NULL;
}

/* The name that upstream gives its shm endpoint, so that the two providers find each other. */
static void name_of(const struct srd_address *address, char name[NAME_SIZE])
{
	char gid[INET6_ADDRSTRLEN];

	inet_ntop(AF_INET6, &address->gid, gid, sizeof(gid));
	snprintf(name, NAME_SIZE, "%s_%04x_%08x_%04x", gid, address->qpn, address->qkey, getuid());
}

static int open_objects(struct srd_shm *shm, const struct srd_shm_domain *from)
{
	struct fi_peer_cq_context cq_context = { sizeof(cq_context), &shm->peer_cq };
	struct fi_peer_srx_context srx_context = { sizeof(srx_context), &shm->peer_srx };
	struct fi_rx_attr rx = *from->info->rx_attr;
	char name[NAME_SIZE];

	rx.op_flags |= FI_PEER;
	name_of(&shm->owner->address, name);
	/* shm crashes on closing an endpoint that has an SRX but is not enabled, so the caller binds the SRX last. */
	return fi_av_open(from->domain, &(struct fi_av_attr){ .type = FI_AV_TABLE, .count = SRD_SHM_MAX_PEERS }, &shm->av, NULL) ?:
		       fi_cq_open(from->domain, &(struct fi_cq_attr){ .flags = FI_PEER }, &shm->cq, &cq_context) ?:
		       fi_srx_context(from->domain, &rx, &shm->srx_ep, &srx_context)				 ?:
		       fi_endpoint(from->domain, from->info, &shm->ep, NULL)					 ?:
		       fi_setname(&shm->ep->fid, name, strlen(name) + 1)					 ?:
		       fi_ep_bind(shm->ep, &shm->av->fid, 0)							 ?:
		       fi_ep_bind(shm->ep, &shm->cq->fid, FI_SEND | FI_RECV);
}

/* shm's files are sparse, so a full /dev/shm raises SIGBUS. shm itself checks for room only in fi_getinfo(). */
static bool has_room_to_start(void)
{
	struct statvfs space;

	if (statvfs(SHM_FOLDER, &space) || !space.f_blocks || space.f_bavail * space.f_bsize >= FILE_SIZE)
		return true;
	srd_warn(FI_LOG_EP_CTRL, "/dev/shm is full, so this endpoint cannot use libfabric's shm");
	return false;
}

static int open_file_of(const struct srd_address *address)
{
	char name[NAME_SIZE];

	name_of(address, name);
	return shm_open(name, O_RDWR, 0);
}

/* shm gives every sender a slot. With none left it reuses another sender's, whose messages then go astray. */
static void refuse_new_peers(const struct srd_shm *shm)
{
	const int fd = open_file_of(&shm->owner->address);

	if (fd >= 0) {
		fchmod(fd, S_IRUSR | S_IWUSR | IS_FULL);
		close(fd);
	}
}

/* Allocates all pages of an endpoint's file. False also if there is no such file. */
static bool fill_holes(const struct srd_address *address)
{
	const int fd = open_file_of(address);
	struct stat status;
	int error;

	if (fd < 0)
		return false;
	if (fstat(fd, &status))
		error = errno;
	else
		while ((error = posix_fallocate(fd, 0, status.st_size)) == EINTR)
			;
	close(fd);
	if (error == ENOSPC)
		srd_warn(FI_LOG_AV, "/dev/shm is full, so libfabric's shm cannot be used with a local peer");
	return !error;
}

struct srd_shm *srd_shm_open(const struct srd_shm_domain *domain, struct srd_ep *owner, struct srd_srx *srx)
{
	struct srd_shm *shm = has_room_to_start() ? calloc(1, sizeof(*shm)) : NULL;
	int error;

	if (!shm)
		return NULL;
	*shm = (struct srd_shm){ .owner = owner,
				 .srx = srx,
				 .peer_cq = { .fid.fclass = FI_CLASS_PEER_CQ, .owner_ops = &srd_shm_cq_ops },
				 .peer_srx = { .ep_fid.fid.fclass = FI_CLASS_SRX_CTX, .owner_ops = &srd_shm_srx_ops },
				 .pool = { .object_size = sizeof(struct srd_shm_op) } };
	list_init(&shm->op_list);
	list_init(&shm->ended);
	error = replace_process_ep(0, qp_id(&owner->address)) ? open_objects(shm, domain) : -FI_EMFILE;
	if (!error && (error = fi_ep_bind(shm->ep, &shm->srx_ep->fid, 0) ?: fi_enable(shm->ep))) {
		/* shm's endpoint would crash on closing, so it is leaked, and keeps shm's domain open. */
		srd_warn(FI_LOG_EP_CTRL, "shm cannot start (%s); is /dev/shm full?", fi_strerror(-error));
		return NULL; // NOLINT(clang-analyzer-unix.Malloc): shm has pointers into it
	}
	if (error) {
		srd_info(FI_LOG_EP_CTRL, "cannot open an shm endpoint: %s", fi_strerror(-error));
		srd_shm_close(shm);
		return NULL;
	}
	if (!srd_tunables.send_by_shm)
		refuse_new_peers(shm);
	for (fi_addr_t index = 0; index < owner->av->count; index++)
		if (srd_av_entry_at(owner->av, index))
			srd_shm_address_inserted(shm, srd_av_entry_at(owner->av, index), index);
	return shm;
}

void srd_shm_close(struct srd_shm *shm)
{
	CLOSE(shm->ep);
	CLOSE(shm->srx_ep);
	CLOSE(shm->cq);
	CLOSE(shm->av);
	replace_process_ep(qp_id(&shm->owner->address), 0);
	srd_shm_drop_ops(shm);
	srd_map_clear(&shm->by_index, NULL);
	srd_pool_destroy(&shm->pool);
	free(shm);
}

static bool takes_new_peers(const char *name)
{
	char path[sizeof(SHM_FOLDER) + NAME_MAX + 1];
	struct stat status;

	snprintf(path, sizeof(path), SHM_FOLDER "/%s", name);
	return !stat(path, &status) && status.st_uid == geteuid() && !(status.st_mode & IS_FULL);
}

bool srd_shm_is_used_by(const struct srd_av_entry *av_entry)
{
	const struct srd_address address = srd_av_entry_address(av_entry);
	char name[NAME_SIZE];

	if (!srd_gid_is_on_this_node(&address.gid))
		return false;
	name_of(&address, name);
	return takes_new_peers(name);
}

static bool starts_with_own_gid(const char *name)
{
	char text[INET6_ADDRSTRLEN];
	union ibv_gid gid;

	snprintf(text, sizeof(text), "%.*s", (int)strcspn(name, "_"), name);
	return inet_pton(AF_INET6, text, &gid) == 1 && srd_gid_is_on_this_node(&gid);
}

bool srd_shm_has_users(void)
{
	DIR *folder = opendir(SHM_FOLDER);
	const struct dirent *entry;
	bool found = false;

	if (!folder)
		return false;
	while (!found && (entry = readdir(folder)))
		found = starts_with_own_gid(entry->d_name) && takes_new_peers(entry->d_name);
	closedir(folder);
	return found;
}

struct srd_shm_peer *srd_shm_find_peer(struct srd_shm *shm, const struct srd_address *address)
{
	for (struct srd_shm_peer *each = shm->local_peers; each < shm->local_peers + shm->local_peer_count; each++)
		if (!memcmp(&each->address, address, sizeof(*address)))
			return each;
	return NULL;
}

static bool is_full(const struct srd_shm *shm)
{
	return shm->local_peer_count == SRD_SHM_MAX_PEERS ||
	       shm->local_peer_count - shm->by_index.count >= MAX_REMOVED_PEERS;
}

/* A peer that has turned shm off, or is in another container, has no file here, and shm would wait for it for ever. */
static struct srd_shm_peer *find_or_add(struct srd_shm *shm, const struct srd_address *address, fi_addr_t index)
{
	struct srd_shm_peer *local_peer = srd_shm_find_peer(shm, address);
	char name[NAME_SIZE];

	if (local_peer)
		return local_peer;
	if (is_same_process(address) && qp_id(address) != qp_id(&shm->owner->address))
		return NULL;
	name_of(address, name);
	if (is_full(shm) || !takes_new_peers(name) || !fill_holes(address) || !fill_holes(&shm->owner->address))
		return NULL;
	local_peer = &shm->local_peers[shm->local_peer_count];
	*local_peer = (struct srd_shm_peer){ *address, index, .shm_address = shm->local_peer_count++ };
	if (fi_av_insert(shm->av, name, 1, &local_peer->shm_address, FI_AV_USER_ID, NULL) == 1)
		return local_peer;
	shm->local_peer_count--;
	return NULL;
}

void srd_shm_address_inserted(struct srd_shm *shm, const struct srd_av_entry *av_entry, fi_addr_t index)
{
	const struct srd_address address = srd_av_entry_address(av_entry);
	struct srd_shm_peer *local_peer =
		srd_gid_is_on_this_node(&address.gid) ? find_or_add(shm, &address, index) : NULL;

	if (local_peer)
		local_peer->index = srd_map_put(&shm->by_index, index, local_peer) ? index : FI_ADDR_NOTAVAIL;
	if (local_peer && is_full(shm))
		refuse_new_peers(shm);
}

/* Operations that are under way with the peer run to their end. */
void srd_shm_address_removed(struct srd_shm *shm, fi_addr_t index)
{
	struct srd_shm_peer *local_peer = srd_map_take(&shm->by_index, index);

	if (!local_peer)
		return;
	local_peer->index = FI_ADDR_NOTAVAIL;
	if (is_full(shm))
		refuse_new_peers(shm);
}
