/* The control API: fault rules. Every change wakes all processes, since their waiting work requests may now move. */
#include <errno.h>

#include "device/model.h"

void srdlab_fault_init(struct srdlab_fault *fault, enum srdlab_fault_kind kind)
{
	*fault = (struct srdlab_fault){
		.kind = kind,
		.node = SRDLAB_ANY_NODE,
		.to = SRDLAB_ANY_NODE,
		.max_size = UINT64_MAX,
		.count = UINT64_MAX,
		.every = 1,
		.probability = 1,
		.window = 8,
		.bytes = 1,
	};
}

int srdlab_fault_add(struct srdlab_fabric *fabric, const struct srdlab_fault *fault)
{
	struct model *model = fabric->model;
	const int id =
		sim_fault_valid(fault, model->fabric.node_count) ? sim_rule_table_add(&model->rules, fault) : -EINVAL;

	if (id > 0)
		sim_process_wake_all(&model->fabric);
	return id;
}

int srdlab_fault_remove(struct srdlab_fabric *fabric, int id)
{
	const int error = sim_rule_table_remove(&fabric->model->rules, id);

	if (!error)
		sim_process_wake_all(&fabric->model->fabric);
	return error;
}

void srdlab_fault_release(struct srdlab_fabric *fabric)
{
	sim_rule_table_release(&fabric->model->rules);
	sim_process_wake_all(&fabric->model->fabric);
}

int srdlab_fault_get(const struct srdlab_fabric *fabric, int id, struct srdlab_fault_state *state)
{
	return sim_rule_table_get(&fabric->model->rules, id, fabric->model->fabric.node_count, state);
}
