/* The control API: the processes on a fabric. */
#include "control/processes.h"

#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "device/model.h"

/* The last number of the line NSpid, or 0. */
static uint32_t innermost_pid(const char *folder)
{
	char text[256];
	uint32_t pid = 0;
	FILE *status;

	snprintf(text, sizeof(text), "%s/status", folder);
	status = fopen(text, "re");
	if (!status)
		return 0;
	while (!pid && fgets(text, sizeof(text), status))
		if (!strncmp(text, "NSpid:\t", strlen("NSpid:\t")))
			pid = strtoul(strrchr(text, '\t'), NULL, 10);
	fclose(status);
	return pid;
}

uint32_t sim_process_visible_pid(const struct process *process)
{
	uint32_t pid = 0;
	glob_t folders;

	if (process->pid_namespace == sim_pid_namespace("/proc/self"))
		return process->pid;
	if (glob("/proc/[0-9]*", GLOB_NOSORT, NULL, &folders))
		return 0;
	for (char **folder = folders.gl_pathv; *folder && !pid; folder++)
		if (sim_pid_namespace(*folder) == process->pid_namespace && innermost_pid(*folder) == process->pid)
			pid = strtoul(*folder + strlen("/proc/"), NULL, 10);
	globfree(&folders);
	return pid;
}

size_t srdlab_list_processes(struct srdlab_fabric *fabric, struct srdlab_process *entries, size_t capacity)
{
	const struct fabric *shared = &fabric->model->fabric;
	size_t total = 0;

	for (uint32_t index = 0; index < load_acquire(&shared->process_high_water); index++) {
		const struct process *process = &shared->processes[index];

		if (sim_process_alive(process) && total++ < capacity)
			*entries++ = (struct srdlab_process){ .node = process->node,
							      .pid = sim_process_visible_pid(process) };
	}
	return total;
}
