/* Attaching a process to the model, and reaping one that has died. */
#include <sched.h>

#include "device/bounce.h"
#include "device/inbox_lock.h"

/* Another process that is reaping the slot is worth a short wait, but it may be stopped in a debugger. */
#define REAP_ATTEMPTS 1000

/* Safe to repeat, since the process that reaps may die too. */
static void reap(struct model *model, struct process *dead)
{
	const uint32_t number = sim_process_number(&model->fabric, dead);
	struct inbox *inbox = sim_inbox_by_number(model, number);

	sim_inbox_close(model, inbox);
	sim_objects_reap(model, number);
	sim_spares_reap(model, number);
	sim_bounce_reap(model, number);
	sim_fabric_clear_element(&model->fabric, &model->replacements, number - 1);
	store_relaxed(&inbox->freezes, 0);
	sim_inbox_reopen(model, inbox);

	sim_process_vacate_slot(dead);
}

/* Locks a slot that no live process holds, and leaves it empty. */
static bool lock_and_reap(struct model *model, struct process *process)
{
	if (!sim_process_lock_slot(process))
		return false;
	if (sim_process_slot_occupied(process))
		reap(model, process);
	return true;
}

bool sim_attach_process_at(struct model *model, struct process *process, uint32_t node)
{
	if (!lock_and_reap(model, process))
		return false;
	process->node = node;
	sim_process_occupy_slot(&model->fabric, process);
	add_relaxed(&model->nodes[node].processes, 1);
	return true;
}

struct process *sim_attach_process(struct model *model, uint32_t node)
{
	for (uint32_t index = 0; index < MAX_PROCESSES; index++)
		if (sim_attach_process_at(model, &model->fabric.processes[index], node))
			return &model->fabric.processes[index];
	return NULL;
}

void sim_reap_dead_processes(struct model *model)
{
	for (uint32_t index = 0; index < load_acquire(&model->fabric.process_high_water); index++) {
		struct process *process = &model->fabric.processes[index];

		for (int i = 0; i < REAP_ATTEMPTS && sim_process_slot_occupied(process) && !sim_process_alive(process);
		     i++) {
			if (lock_and_reap(model, process))
				sim_process_unlock_slot(process);
			else
				sched_yield();
		}
	}
}
