/* The card's part of /sys and /dev, which the launcher has laid out in a folder for each node. */
#ifndef SIM_PRELOAD_PATHS_H
#define SIM_PRELOAD_PATHS_H

#include <limits.h>
#include <stdbool.h>

/* Set if the run keeps its shared memory objects elsewhere than in /dev/shm. False if it has none of that name. */
extern bool (*sim_path_find_shm_object)(const char *name, char path[PATH_MAX]);

/* The path to hand to the system: the given one, or its counterpart for this node, written into buffer. */
const char *sim_path_redirect(const char *path, char buffer[PATH_MAX]);
/* The same, for a call that opens a file or asks its status. It finds the node's override of a shared file. */
const char *sim_path_locate(int directory, const char *path, char buffer[PATH_MAX]);
/* The reverse of sim_path_redirect(), in place. */
void sim_path_restore(char *path);
/* N for /dev/infiniband/uverbsN, and otherwise -1. */
int sim_path_uverbs_number(const char *path);
/* Makes fd read the replacement from its start, and closes the replacement's own descriptor. */
void sim_path_replace_file(int fd, int replacement);
/* If fd has just been opened on a hardware counter, makes it read as the counter's value now. */
void sim_path_fill_counter(const char *path, int fd);

#define REDIRECT(path) sim_path_redirect(path, __builtin_alloca(PATH_MAX))
#define LOCATE(directory, path) sim_path_locate(directory, path, __builtin_alloca(PATH_MAX))

#endif
