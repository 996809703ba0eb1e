#include "supervisor/spin.h"

#include <signal.h>
#include <sys/wait.h>

#include "supervisor/tracee.h"
#include "supervisor/world.h"

#define LONGEST_LOOP 2048
#define STEPPED 0

struct state {
	uint64_t instruction, hash;
};

/* The budget and the clock are in the hash, since the hooks change them in memory alone. */
static struct state state_of(const struct thread *thread)
{
	uint64_t hash = mix(load_relaxed(&sim_world.fabric->schedule.budget), sim_world_now_ns());
	struct registers registers;

	sim_registers_get(thread->tid, &registers);
	sim_registers_normalise(&registers);
	for (size_t i = 0; i < sizeof(registers) / sizeof(uint64_t); i++)
		hash = mix(hash, ((const unsigned long long *)&registers)[i]);
	return (struct state){ sim_instruction_pointer(&registers), hash };
}

static int step(struct thread *thread, struct state *state)
{
	uint16_t instruction = 0;
	int status;

	/* A single step would carry out a system call unseen. */
	sim_tracee_read(thread, state->instruction, &instruction, sizeof(instruction));
	if (instruction == INSTRUCTION_SYSCALL)
		return SPIN_NOT_FOUND;
	status = sim_slice_step(thread, PTRACE_SINGLESTEP);
	if (status < 0 || status >> 8 != SIGTRAP)
		return status;
	*state = state_of(thread);
	return STEPPED;
}

static bool is_before(const struct state *one, const struct state *other)
{
	return one->instruction != other->instruction ? one->instruction < other->instruction : one->hash < other->hash;
}

int sim_spin_examine(struct thread *thread, size_t longest)
{
	static struct state loop[LONGEST_LOOP];
	struct state state = state_of(thread);
	size_t length = 0, first = 0;
	struct registers registers;
	int result;

	/* A thread on its way out of a system call may be about to restart it, which a single step would hide. */
	sim_registers_get(thread->tid, &registers);
	if (sim_call_number(&registers) >= 0)
		return SPIN_NOT_FOUND;
	do {
		if (length == MIN(longest, LONGEST_LOOP))
			return SPIN_NOT_FOUND;
		loop[length] = state;
		first = is_before(&state, &loop[first]) ? length : first;
		length++;
		if ((result = step(thread, &state)))
			return result;
	} while (state.hash != loop[0].hash);

	/* A counter in memory shows in a register somewhere in the next pass. */
	for (size_t i = 1; i <= length + first; i++) {
		if ((result = step(thread, &state)))
			return result;
		if (state.hash != loop[i % length].hash)
			return SPIN_NOT_FOUND;
	}
	thread->spin_length = length;
	return SPIN_FOUND;
}
