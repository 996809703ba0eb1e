/* Creating, opening and laying out a fabric. */
#include "fabric/fabric.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

#include "device/objects.h"
#include "device/request.h"
#include "fabric/inbox.h"
#include "fabric/process.h"
#include "trace/trace.h"

/* Two builds share a fabric only if they agree on its layout. */
#define FABRIC_MAGIC mix(mix(mix(0x7372646c616231, sizeof(struct fabric)), sizeof(struct qp)), sizeof(struct request))

static bool within(uint64_t value, uint64_t low, uint64_t high)
{
	return value >= low && value <= high;
}

/* Only what the layout and the ring formats depend on. */
static bool profile_fits(const struct srdlab_profile *profile)
{
	return within(profile->max_contexts, 1, 4096) && within(profile->max_pd, 1, 4096) &&
	       within(profile->max_ah, 1, UNKNOWN_AH) && within(profile->max_qp, 1, 4096) &&
	       within(profile->max_cq, 1, 8192) && within(profile->max_cqe, 1, 32768) &&
	       within(profile->max_mr, 1, 1 << 20) && within(profile->max_sq_wr, 1, 32768) &&
	       within(profile->max_rq_wr, 1, 32768) && within(profile->max_sq_sge, 1, MAX_SEND_SGE) &&
	       within(profile->max_rq_sge, 1, MAX_RECV_SGE) && within(profile->sub_cqs, 1, MAX_SUB_CQS) &&
	       within(profile->max_llq_size, WQE_SIZE, 4 << 20) && within(profile->mtu, 1, MAX_MTU) &&
	       profile->inline_size <= MAX_INLINE && profile->inline_size_ex <= MAX_WIDE_INLINE;
}

static bool config_fits(const struct srdlab_config *config)
{
	if (!within(config->nodes, 1, SRDLAB_MAX_NODES) || !within(config->nics, 1, SRDLAB_MAX_NICS) ||
	    config->nodes * config->nics > SRDLAB_MAX_CARDS || config->accels > SRDLAB_MAX_ACCELS || !config->profiles)
		return false;
	for (uint32_t node = 0; node < config->nodes; node++)
		if (!profile_fits(&config->profiles[node]))
			return false;
	return true;
}

struct layout {
	uint64_t end, page_size;
};

static struct array reserve(struct layout *layout, uint64_t count, uint64_t stride)
{
	struct array array = { layout->end, stride };

	layout->end = align_up(layout->end + count * stride, layout->page_size);
	return array;
}

static void lay_out_card(struct layout *layout, struct card *card, uint32_t card_count)
{
	const struct srdlab_profile *profile = &card->profile;
	const uint64_t page = layout->page_size;
	const struct {
		uint64_t capacity, size;
	} tables[OBJECT_KINDS] = {
		[OBJECT_CONTEXT] = { profile->max_contexts, sizeof(struct context) },
		[OBJECT_PD] = { profile->max_pd, sizeof(struct pd) + card_count * sizeof(uint16_t) },
		[OBJECT_AH] = { profile->max_ah, sizeof(struct ah) },
		[OBJECT_MR] = { profile->max_mr, sizeof(struct mr) },
		[OBJECT_CQ] = { profile->max_cq, sizeof(struct cq) },
		[OBJECT_QP] = { profile->max_qp, sizeof(struct qp) },
	};

	for (int kind = 0; kind < OBJECT_KINDS; kind++) {
		card->tables[kind].capacity = tables[kind].capacity;
		card->tables[kind].slots =
			reserve(layout, tables[kind].capacity, align_up(tables[kind].size, CACHE_LINE));
	}
	card->tallies = reserve(layout, profile->max_qp, sizeof(struct tally));
	card->key_index_bits = ceil_log2(profile->max_mr);

	/* A QP: doorbell page, send ring, receive ring, requests. A CQ: doorbell page, rings. */
	card->rq_offset = page + align_up(profile->max_llq_size, page);
	card->requests_offset = card->rq_offset + align_up(profile->max_rq_wr * sizeof(struct rx_desc), page);
	card->qp_memory = reserve(layout, profile->max_qp,
				  align_up(card->requests_offset + profile->max_sq_wr * sizeof(struct request), page));
	card->cq_memory =
		reserve(layout, profile->max_cq,
			page + align_up((profile->sub_cqs * sizeof(struct cqe)) << ceil_log2(profile->max_cqe), page));
}

/* A link-local EUI-64 address, as on EC2, made of the run's id and the card's index. */
static void make_gid(uint8_t gid[16], uint32_t run_id, uint32_t index)
{
	const uint8_t bytes[16] = {
		0xfe, 0x80, [8] = run_id >> 24, run_id >> 16, run_id >> 8, 0xff, 0xfe, run_id, index >> 8, index,
	};

	memcpy(gid, bytes, sizeof(bytes));
}

/* Fills in the header, and with it the size that the file must have. */
static void lay_out(struct fabric *fabric, const struct srdlab_config *config)
{
	struct layout layout = { .page_size = sysconf(_SC_PAGESIZE) };

	fabric->page_size = layout.page_size;
	fabric->seed = config->seed;
	fabric->run_id = config->run_id;
	fabric->launcher_pid = getpid();
	fabric->node_count = config->nodes;
	fabric->nics = config->nics;
	fabric->accels = config->accels;
	for (uint32_t accel = 0; accel < config->accels; accel++)
		fabric->accel_buses[accel] = config->accel_buses ? config->accel_buses[accel] : FIRST_ACCEL_BUS + accel;
	fabric->card_count = config->nodes * config->nics;
	fabric->virtual_clock = config->virtual_clock;
	fabric->start_ns = system_time_ns(CLOCK_MONOTONIC);
	fabric->start_realtime_ns = config->virtual_clock ? 0 : system_time_ns(CLOCK_REALTIME);
	if (getrandom(&fabric->salt, sizeof(fabric->salt), GRND_NONBLOCK) < 0)
		fabric->salt = mix(fabric->start_ns, fabric->launcher_pid);

	reserve(&layout, 1, sizeof(*fabric));
	fabric->inboxes = reserve(&layout, MAX_PROCESSES, align_up(sizeof(struct inbox), layout.page_size));
	for (uint32_t index = 0; index < fabric->card_count; index++) {
		struct card *card = &fabric->cards[index];

		card->index = index;
		card->node = index / config->nics;
		card->nic = index % config->nics;
		card->pci_bus = config->nic_buses ? config->nic_buses[card->nic] : FIRST_NIC_BUS + card->nic;
		card->profile = config->profiles[card->node];
		make_gid(card->gid, config->run_id, index);
		lay_out_card(&layout, card, fabric->card_count);
	}
	fabric->trace_bytes = config->trace_bytes;
	fabric->trace_capacity = trace_capacity(config->trace_bytes);
	fabric->trace_offset = reserve(&layout, fabric->trace_capacity, sizeof(struct trace_record)).offset;
	fabric->size = layout.end;

	for (uint32_t index = 0; index < MAX_PROCESSES; index++)
		process_init_slot(&fabric->processes[index]);
	fabric->magic = FABRIC_MAGIC;
}

static int format(int fd, const struct srdlab_config *config)
{
	struct fabric *header;
	int error = 0;

	if (fchmod(fd, 0600) || ftruncate(fd, sizeof(*header)))
		return -errno;
	header = mmap(NULL, sizeof(*header), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (header == MAP_FAILED)
		return -errno;
	lay_out(header, config);
	if (ftruncate(fd, (off_t)header->size) || fcntl(fd, F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SHRINK))
		error = -errno;
	munmap(header, sizeof(*header));
	return error;
}

/* Takes over fd, also on failure. */
static int map(int fd, struct srdlab_fabric **handle)
{
	struct fabric *shared;
	uint64_t start[2];
	int error = -EPROTO;

	if (pread(fd, start, sizeof(start), 0) != sizeof(start) || start[0] != FABRIC_MAGIC)
		goto close_fd;
	shared = mmap(NULL, start[1], PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
	error = -errno;
	if (shared == MAP_FAILED)
		goto close_fd;
	/* A core dump would otherwise fill in every hole. */
	madvise(shared, shared->size, MADV_DONTDUMP);

	*handle = malloc(sizeof(**handle));
	error = -ENOMEM;
	if (!*handle)
		goto unmap;
	**handle = (struct srdlab_fabric){ shared, fd };
	return 0;

unmap:
	munmap(shared, shared->size);
close_fd:
	close(fd);
	return error;
}

int srdlab_create(const struct srdlab_config *config, struct srdlab_fabric **fabric)
{
	int fd, error;

	if (!config_fits(config))
		return -EINVAL;
	fd = memfd_create("srdlab-fabric", MFD_CLOEXEC | MFD_ALLOW_SEALING);
	if (fd < 0)
		return -errno;
	error = format(fd, config);
	if (error) {
		close(fd);
		return error;
	}
	return map(fd, fabric);
}

int srdlab_open(const char *path, struct srdlab_fabric **fabric)
{
	int fd = open(path, O_RDWR | O_CLOEXEC);

	return fd < 0 ? -errno : map(fd, fabric);
}

void srdlab_close(struct srdlab_fabric *fabric)
{
	munmap(fabric->shared, fabric->shared->size);
	close(fabric->fd);
	free(fabric);
}

int srdlab_fd(const struct srdlab_fabric *fabric)
{
	return fabric->fd;
}

void srdlab_get_config(const struct srdlab_fabric *fabric, struct srdlab_config *config)
{
	const struct fabric *shared = fabric->shared;

	*config = (struct srdlab_config){
		.nodes = shared->node_count,
		.nics = shared->nics,
		.accels = shared->accels,
		.run_id = shared->run_id,
		.seed = shared->seed,
		.trace_bytes = shared->trace_bytes,
		.virtual_clock = shared->virtual_clock,
	};
}

int srdlab_get_node(struct srdlab_fabric *fabric, uint32_t node, struct srdlab_node_info *info)
{
	const uint32_t miss = load_relaxed(&fabric->shared->first_miss);
	const struct node *state;

	if (node >= fabric->shared->node_count)
		return -ENOENT;
	process_reap_dead(fabric->shared);
	state = &fabric->shared->nodes[node];
	*info = (struct srdlab_node_info){
		.processes = state->processes,
		.lost_processes = state->lost_processes,
		.last_error = state->last_error,
		.first_missed_by = (uint16_t)miss == node ? miss >> MISS_NODE_BITS : 0,
	};
	memcpy(info->libfabric, state->libfabric, sizeof(info->libfabric) - 1);
	return 0;
}

int srdlab_get_card(const struct srdlab_fabric *fabric, uint32_t node, uint32_t nic, struct srdlab_card_info *info)
{
	const struct card *card = fabric_card(fabric->shared, node, nic);

	if (!card)
		return -ENOENT;
	*info = (struct srdlab_card_info){ .guid = card_guid(card) };
	memcpy(info->gid, card->gid, sizeof(info->gid));
	return 0;
}

int srdlab_advance_clock(struct srdlab_fabric *fabric, uint64_t delta_ns)
{
	if (!fabric->shared->virtual_clock)
		return -EINVAL;
	atomic_fetch_add(&fabric->shared->virtual_ns, delta_ns);
	process_wake_all(fabric->shared);
	return 0;
}

struct card *fabric_card(struct fabric *fabric, uint32_t node, uint32_t nic)
{
	return node < fabric->node_count && nic < fabric->nics ? &fabric->cards[node * fabric->nics + nic] : NULL;
}

struct card *fabric_card_by_gid(struct fabric *fabric, const uint8_t gid[16])
{
	uint32_t index = gid[14] << 8 | gid[15];

	if (index >= fabric->card_count || memcmp(gid, fabric->cards[index].gid, 16) != 0)
		return NULL;
	return &fabric->cards[index];
}

void fabric_clear(struct fabric *fabric, const struct array *array, uint32_t index)
{
	void *piece = array_at(fabric, array, index);

	/* mlockall() forbids punching holes. */
	if (madvise(piece, array->stride, MADV_REMOVE))
		memset(piece, 0, array->stride);
}
