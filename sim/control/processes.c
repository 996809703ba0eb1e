/* The control API: the processes on a fabric. */
#include <sys/stat.h>

#include "device/model.h"

size_t srdlab_list_processes(struct srdlab_fabric *fabric, struct srdlab_process *entries, size_t capacity)
{
	const struct fabric *shared = &fabric->model->fabric;
	struct stat namespace = { 0 };
	size_t total = 0;

	stat("/proc/self/ns/pid", &namespace);
	for (uint32_t index = 0; index < load_acquire(&shared->process_high_water); index++) {
		const struct process *process = &shared->processes[index];

		if (sim_process_alive(process) && total++ < capacity)
			*entries++ = (struct srdlab_process){
				.node = process->node,
				.pid = process->pid_namespace == namespace.st_ino ? process->pid : 0,
			};
	}
	return total;
}
