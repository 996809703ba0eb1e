#include "fabric/fabric.h"

#include <errno.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fabric/process.h"

void sim_fabric_init_mutex(pthread_mutex_t *mutex)
{
	pthread_mutexattr_t attributes;

	pthread_mutexattr_init(&attributes);
	pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
	pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
	pthread_mutex_init(mutex, &attributes);
	pthread_mutexattr_destroy(&attributes);
}

void sim_fabric_init(struct fabric *fabric, const struct srdlab_config *config, size_t header_size)
{
	fabric->page_size = sysconf(_SC_PAGESIZE);
	fabric->size = align_up(header_size, fabric->page_size);
	fabric->seed = config->seed;
	fabric->run_id = config->run_id;
	fabric->launcher_pid = getpid();
	fabric->launcher_pid_namespace = sim_pid_namespace("/proc/self");
	fabric->node_count = config->nodes;
	fabric->virtual_clock = config->virtual_clock;
	fabric->start_ns = sim_system_time_ns(CLOCK_MONOTONIC);
	fabric->start_realtime_ns = config->virtual_clock ? 0 : sim_system_time_ns(CLOCK_REALTIME);
	for (uint32_t index = 0; index < MAX_PROCESSES; index++)
		sim_fabric_init_mutex(&fabric->processes[index].liveness);
}

struct array sim_fabric_add_array(struct fabric *fabric, uint64_t count, uint64_t stride)
{
	const struct array array = { fabric->size, stride };

	fabric->size = align_up(fabric->size + count * stride, fabric->page_size);
	return array;
}

int sim_fabric_map(int fd, uint64_t magic, struct fabric **fabric)
{
	struct {
		uint64_t magic, size;
	} start;
	void *mapping;

	if (pread(fd, &start, sizeof(start), 0) != sizeof(start) || start.magic != magic)
		return -EPROTO;
	mapping = mmap(NULL, start.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_NORESERVE, fd, 0);
	if (mapping == MAP_FAILED)
		return -errno;
	/* A core dump would otherwise fill in every hole. */
	madvise(mapping, start.size, MADV_DONTDUMP);
	*fabric = mapping;
	return 0;
}

void sim_fabric_unmap(struct fabric *fabric)
{
	munmap(fabric, fabric->size);
}

void sim_fabric_clear_element(struct fabric *fabric, const struct array *array, uint32_t index)
{
	void *element = sim_fabric_element(fabric, array, index);

	/* A raw call, since libfabric's hook on madvise() takes a lock. mlockall() forbids punching holes. */
	if (syscall(SYS_madvise, element, array->stride, (long)MADV_REMOVE))
		memset(element, 0, array->stride);
}
