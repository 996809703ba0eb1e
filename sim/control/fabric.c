/* The control API: creating, opening and describing a fabric. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "control/layout.h"
#include "device/inbox.h"

static int format(int fd, const struct srdlab_config *config)
{
	struct model *header;
	int error = 0;

	if (fchmod(fd, 0600) || ftruncate(fd, sizeof(*header)))
		return -errno;
	header = mmap(NULL, sizeof(*header), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (header == MAP_FAILED)
		return -errno;
	sim_layout_model(header, config);
	if (ftruncate(fd, (off_t)header->fabric.size) || fcntl(fd, F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SHRINK))
		error = -errno;
	munmap(header, sizeof(*header));
	return error;
}

/* Takes over fd, also on failure. */
static int map(int fd, struct srdlab_fabric **handle)
{
	struct model *model = NULL;
	int error = sim_model_map(fd, &model);

	if (error)
		goto close_fd;
	*handle = malloc(sizeof(**handle));
	error = -ENOMEM;
	if (!*handle)
		goto unmap;
	**handle = (struct srdlab_fabric){ model, fd };
	return 0;

unmap:
	sim_fabric_unmap(&model->fabric);
close_fd:
	close(fd);
	return error;
}

int srdlab_create(const struct srdlab_config *config, struct srdlab_fabric **fabric)
{
	int fd, error;

	if (!sim_layout_fits(config))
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
	sim_fabric_unmap(&fabric->model->fabric);
	close(fabric->fd);
	free(fabric);
}

int srdlab_fd(const struct srdlab_fabric *fabric)
{
	return fabric->fd;
}

void srdlab_get_config(const struct srdlab_fabric *fabric, struct srdlab_config *config)
{
	const struct model *model = fabric->model;

	*config = (struct srdlab_config){
		.nodes = model->fabric.node_count,
		.nics = model->nics,
		.accels = model->accels,
		.run_id = model->fabric.run_id,
		.seed = model->fabric.seed,
		.trace_bytes = model->trace.file_bytes,
		.virtual_clock = model->fabric.virtual_clock,
		.wire = model->wire,
	};
}

int srdlab_get_node(struct srdlab_fabric *fabric, uint32_t node, struct srdlab_node_info *info)
{
	const uint32_t dead_peer = load_relaxed(&fabric->model->first_dead_peer);
	const struct node *state;

	if (node >= fabric->model->fabric.node_count)
		return -ENOENT;
	sim_reap_dead_processes(fabric->model);
	state = &fabric->model->nodes[node];
	*info = (struct srdlab_node_info){
		.processes = state->processes,
		.lost_processes = state->lost_processes,
		.last_error = state->last_error,
		.uses_efa_provider = state->uses_efa_provider,
		.first_missed_by = (uint16_t)dead_peer == node ? dead_peer >> DEAD_PEER_NODE_BITS : 0,
	};
	memcpy(info->libfabric, state->libfabric, sizeof(info->libfabric) - 1);
	return 0;
}

const char *srdlab_get_libefa(const struct srdlab_fabric *fabric, uint32_t node, uint32_t index)
{
	for (size_t i = 0; node < fabric->model->fabric.node_count && i < MAX_LIBEFAS; i++) {
		const struct library_record *record = &fabric->model->nodes[node].libefas[i];

		if (load_acquire(&record->is_written) && !index--)
			return record->path;
	}
	return NULL;
}

int srdlab_get_card(const struct srdlab_fabric *fabric, uint32_t node, uint32_t nic, struct srdlab_card_info *info)
{
	const struct card *card = sim_card_at(fabric->model, node, nic);

	if (!card)
		return -ENOENT;
	*info = (struct srdlab_card_info){ .guid = sim_card_guid(card) };
	memcpy(info->gid, card->gid, sizeof(info->gid));
	return 0;
}

int srdlab_advance_clock(struct srdlab_fabric *fabric, uint64_t delta_ns)
{
	if (!fabric->model->fabric.virtual_clock)
		return -EINVAL;
	atomic_fetch_add(&fabric->model->fabric.virtual_ns, delta_ns);
	sim_process_wake_all(&fabric->model->fabric);
	return 0;
}
