/* All that the supervisor knows of x86-64, the one architecture on which it runs. */
#ifndef SIM_SUPERVISOR_REGISTERS_H
#define SIM_SUPERVISOR_REGISTERS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/ptrace.h>
#include <sys/types.h>
#include <sys/user.h>

#define RED_ZONE 128
/* Instructions, as the little-endian number that their bytes make. */
#define INSTRUCTION_SYSCALL 0x050f
#define INSTRUCTION_RDTSC 0x310f
#define INSTRUCTION_RDTSCP 0xf9010f
#define TRAP_FLAG 0x100
#define RESUME_FLAG 0x10000

struct registers {
	struct user_regs_struct all;
};

static inline void sim_registers_get(pid_t tid, struct registers *registers)
{
	ptrace(PTRACE_GETREGS, tid, NULL, &registers->all);
}

static inline void sim_registers_set(pid_t tid, const struct registers *registers)
{
	ptrace(PTRACE_SETREGS, tid, NULL, &registers->all);
}

static inline long sim_call_number(const struct registers *registers)
{
	return (long)registers->all.orig_rax;
}

static inline uint64_t sim_call_argument(const struct registers *registers, int index)
{
	const struct user_regs_struct *all = &registers->all;

	return (const uint64_t[]){ all->rdi, all->rsi, all->rdx, all->r10, all->r8, all->r9 }[index];
}

static inline void sim_call_replace(struct registers *registers, long number, const uint64_t arguments[6])
{
	struct user_regs_struct *all = &registers->all;

	all->orig_rax = number;
	all->rdi = arguments[0];
	all->rsi = arguments[1];
	all->rdx = arguments[2];
	all->r10 = arguments[3];
	all->r8 = arguments[4];
	all->r9 = arguments[5];
}

static inline long sim_call_result(const struct registers *registers)
{
	return (long)registers->all.rax;
}

static inline void sim_call_set_result(struct registers *registers, long result)
{
	registers->all.rax = result;
}

static inline uint64_t sim_instruction_pointer(const struct registers *registers)
{
	return registers->all.rip;
}

static inline uint64_t sim_stack_pointer(const struct registers *registers)
{
	return registers->all.rsp;
}

/* Does what the trapped rdtsc or rdtscp would have. */
static inline void sim_registers_finish_rdtsc(struct registers *registers, uint64_t ticks, bool is_rdtscp)
{
	registers->all.rax = (uint32_t)ticks;
	registers->all.rdx = ticks >> 32;
	registers->all.rip += is_rdtscp ? 3 : 2;
	if (is_rdtscp)
		registers->all.rcx = 0;
}

/* Clears what depends on how the thread was stopped, and not on its program. */
static inline void sim_registers_normalise(struct registers *registers)
{
	registers->all.orig_rax = 0;
	registers->all.eflags &= ~(TRAP_FLAG | RESUME_FLAG);
}

#endif
