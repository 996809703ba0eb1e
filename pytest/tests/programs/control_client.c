/* Uses the control API from C, inside a run: adds a fault, and removes it again. */
#include <srdlab.h>
#include <stdio.h>
#include <stdlib.h>

int main(void)
{
	struct srdlab_fault_state state;
	struct srdlab_fabric *fabric;
	struct srdlab_fault fault;
	char path[1024];
	int id;

	snprintf(path, sizeof(path), "%s/fabric", getenv("SRDLAB_RUN"));
	if (srdlab_open(path, &fabric))
		return 1;
	srdlab_fault_init(&fault, SRDLAB_FAULT_MR_EXHAUSTED);
	snprintf(fault.spec, sizeof(fault.spec), "from C");
	id = srdlab_fault_add(fabric, &fault);
	printf("pingpong %s\n", system("ibv_ud_pingpong -g 0 -p 0 2>/dev/null") ? "failed" : "ran");
	if (srdlab_fault_remove(fabric, id) || srdlab_fault_get(fabric, id, &state))
		return 1;
	printf("%s fired %lu\n", state.spec, state.fired);
	srdlab_close(fabric);
	return 0;
}
