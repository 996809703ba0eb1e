/* Clocks and random bytes. */
#include <elf.h>
#include <errno.h>
#include <signal.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/times.h>
#include <unistd.h>

#include "supervisor/calls.h"

#define AT_RANDOM_SIZE 16
#define RANDOM_STREAM 0x72616e64

void sim_random_fill(struct thread *thread, uint64_t address, uint64_t size)
{
	const uint64_t stream =
		mix(mix(sim_world.fabric->seed, RANDOM_STREAM + thread->is_choosing_name), thread->number);
	uint64_t *draws = thread->is_choosing_name ? &thread->draws_for_names : &thread->random_draws;
	uint64_t words[512];

	for (uint64_t done = 0; done < size; done += sizeof(words)) {
		const size_t length = MIN(size - done, sizeof(words));

		for (size_t i = 0; i * sizeof(*words) < length; i++)
			words[i] = mix(stream, (*draws)++);
		sim_tracee_write(thread, address + done, words, length);
	}
}

static enum handling enter_getrandom(struct thread *thread)
{
	if (sim_argument(thread, 1) && !sim_tracee_read(thread, sim_argument(thread, 0), &(char){ 0 }, 1))
		return CALL_PASS;
	sim_random_fill(thread, sim_argument(thread, 0), sim_argument(thread, 1));
	return sim_call_answer(thread, (long)sim_argument(thread, 1));
}

static uint64_t read_clock(const struct thread *thread, clockid_t clock)
{
	const uint64_t reading_ns = sim_virtual_clock_read(sim_world.fabric, clock);

	if (thread->is_choosing_name)
		add_relaxed(&sim_world.fabric->virtual_ns, -CLOCK_READING_NS);
	return reading_ns;
}

static enum handling enter_clock_gettime(struct thread *thread)
{
	sim_call_write_time(thread, sim_argument(thread, 1), false,
			    read_clock(thread, (clockid_t)sim_argument(thread, 0)));
	return sim_call_answer(thread, sim_argument(thread, 1) ? 0 : -EFAULT);
}

static enum handling enter_gettimeofday(struct thread *thread)
{
	sim_call_write_time(thread, sim_argument(thread, 0), true, read_clock(thread, CLOCK_REALTIME));
	return sim_call_answer(thread, 0);
}

static enum handling enter_time(struct thread *thread)
{
	const time_t seconds = (time_t)(read_clock(thread, CLOCK_REALTIME) / NS_PER_S);

	if (sim_argument(thread, 0))
		sim_tracee_write(thread, sim_argument(thread, 0), &seconds, sizeof(seconds));
	return sim_call_answer(thread, seconds);
}

/* Every process seems to have had a core since the run began. */
static enum handling enter_getrusage(struct thread *thread)
{
	if (!sim_tracee_write(thread, sim_argument(thread, 1), &(struct rusage){ 0 }, sizeof(struct rusage)))
		return CALL_PASS;
	sim_call_write_time(thread, sim_argument(thread, 1), true,
			    read_clock(thread, CLOCK_MONOTONIC) - VIRTUAL_UPTIME_NS);
	return sim_call_answer(thread, 0);
}

static enum handling enter_times(struct thread *thread)
{
	const uint64_t tick_ns = NS_PER_S / sysconf(_SC_CLK_TCK), uptime_ns = read_clock(thread, CLOCK_MONOTONIC);
	const struct tms times = { .tms_utime = (clock_t)((uptime_ns - VIRTUAL_UPTIME_NS) / tick_ns) };

	if (sim_argument(thread, 0))
		sim_tracee_write(thread, sim_argument(thread, 0), &times, sizeof(times));
	return sim_call_answer(thread, (long)(uptime_ns / tick_ns));
}

static enum ending leave_clock(struct thread *thread)
{
	return thread->is_choosing_name ? ENDING_NONE : sim_call_point(thread, COST_CLOCK);
}

void sim_clock_prepare_program(struct thread *thread)
{
	struct registers registers;
	Elf64_auxv_t entry;
	uint64_t address, word;

	/* The stack starts with argc, and two lists that each end with NULL. The auxiliary vector follows. */
	sim_registers_get(thread->tid, &registers);
	address = sim_stack_pointer(&registers) + sizeof(word);
	for (int lists = 0; lists < 2 && sim_tracee_read(thread, address, &word, sizeof(word)); address += sizeof(word))
		lists += !word;
	for (; sim_tracee_read(thread, address, &entry, sizeof(entry)) && entry.a_type; address += sizeof(entry)) {
		if (entry.a_type == AT_RANDOM)
			sim_random_fill(thread, entry.a_un.a_val, AT_RANDOM_SIZE);
		if (entry.a_type == AT_SYSINFO_EHDR)
			sim_tracee_write(thread, address, &(Elf64_auxv_t){ .a_type = AT_IGNORE }, sizeof(entry));
	}
}

bool sim_clock_emulate_rdtsc(struct thread *thread)
{
	struct registers registers;
	uint32_t instruction = 0;
	siginfo_t signal;

	sim_registers_get(thread->tid, &registers);
	if (ptrace(PTRACE_GETSIGINFO, thread->tid, NULL, &signal) || signal.si_code != SI_KERNEL)
		return false;
	sim_tracee_read(thread, sim_instruction_pointer(&registers), &instruction, 3);
	if ((uint16_t)instruction != INSTRUCTION_RDTSC && instruction != INSTRUCTION_RDTSCP)
		return false;
	sim_registers_finish_rdtsc(&registers, read_clock(thread, CLOCK_MONOTONIC), instruction == INSTRUCTION_RDTSCP);
	sim_registers_set(thread->tid, &registers);
	return true;
}

const struct call_rule sim_clock_rules[] = {
	{ SYS_clock_gettime, enter_clock_gettime, leave_clock, 0 },
	{ SYS_gettimeofday, enter_gettimeofday, leave_clock, 0 },
	{ SYS_time, enter_time, leave_clock, 0 },
	{ SYS_getrusage, enter_getrusage, leave_clock, 0 },
	{ SYS_times, enter_times, leave_clock, 0 },
	{ SYS_getrandom, enter_getrandom, NULL, 0 },
	{ 0 },
};
