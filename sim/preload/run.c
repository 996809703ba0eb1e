#include "preload/run.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "preload/placement.h"
#include "util/environment.h"

static struct run run;

static uint32_t number_in(const char *text)
{
	return text ? strtoul(text, NULL, 10) : 0;
}

/* A process learns of its run while it has one thread: before main(), or as a worker that has just been forked. */
const struct run *sim_run_get(void)
{
	static bool known;

	if (!known && environ) {
		const char *directory = sim_environment_get("SRDLAB_RUN");

		known = directory;
		if (directory && strlen(directory) < MAX_RUN_PATH - sizeof("/node4294967295"))
			run.node_count = number_in(sim_environment_get("SRDLAB_NODES"));
		if (run.node_count) {
			run.node = sim_placement_node(run.node_count);
			snprintf(run.fabric_path, sizeof(run.fabric_path), "%s/fabric", directory);
			snprintf(run.root, sizeof(run.root), "%s/node%u", directory, run.node);
		}
	}
	return run.node_count ? &run : NULL;
}

/* Keeps no descriptor, since programs close those that they do not know. Returns 0 or an errno. */
static int map_model(struct model **model)
{
	const int fd = open(run.fabric_path, O_RDWR | O_CLOEXEC);
	int error;

	if (fd < 0)
		return errno;
	error = -sim_model_map(fd, model);
	close(fd);
	return error;
}

struct model *sim_run_model(void)
{
	static struct model *_Atomic mapped;
	struct model *model = load_acquire(&mapped), *earlier = NULL;
	int error;

	if (model)
		return model;
	error = sim_run_get() ? map_model(&model) : ENODEV;
	if (error) {
		errno = error;
		return NULL;
	}
	if (atomic_compare_exchange_strong(&mapped, &earlier, model))
		return model;
	sim_fabric_unmap(&model->fabric);
	return earlier;
}

/* The node's own variables: NAME=VALUE to set or NAME to unset, each ended by a NUL. NULL if nodes do not differ. */
static char *read_node_environment(size_t *size)
{
	char path[PATH_MAX], *text = NULL;
	struct stat status;
	int fd;

	snprintf(path, sizeof(path), "%s/environment", run.root);
	fd = open(path, O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		return NULL;
	if (!fstat(fd, &status) && status.st_size) {
		*size = status.st_size;
		text = calloc(*size + 1, 1);
	}
	if (text && read(fd, text, *size) != status.st_size) {
		free(text);
		text = NULL;
	}
	close(fd);
	return text;
}

/* An MPI launcher starts every rank with its own node's environment. */
__attribute__((constructor)) static void move_to_rank_node(int argc, char **argv)
{
	static char assignment[sizeof(NODE_VARIABLE) + 16];
	char **entry = sim_environment_find(environ, NODE_VARIABLE, strlen(NODE_VARIABLE)), *changes;
	size_t size;

	if (!sim_run_get() || !entry || !argc || number_in(sim_environment_get(NODE_VARIABLE)) == run.node)
		return;
	snprintf(assignment, sizeof(assignment), NODE_VARIABLE "=%u", run.node);
	*entry = assignment;
	changes = read_node_environment(&size);
	if (!changes)
		return;
	sim_environment_restart(argv, changes, size);
	fprintf(stderr, "srdlab: cannot give %s the environment of node %u: %m\n", argv[0], run.node);
	_exit(125);
}
