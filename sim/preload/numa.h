/* The NUMA nodes of a whole instance, which the launcher has laid out in the node's sysfs. */
#ifndef SIM_PRELOAD_NUMA_H
#define SIM_PRELOAD_NUMA_H

/* 0 unless the run is of whole instances. The host's NUMA nodes then show. */
int sim_numa_node_count(void);
/* If fd has just been opened on /proc/self/status, makes it allow the instance's NUMA nodes. libnuma reads it. */
void sim_numa_fill_status(const char *path, int fd);

#endif
