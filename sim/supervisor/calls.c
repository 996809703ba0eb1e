/* A system call's way in and out. */
#include "supervisor/calls.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/syscall.h>

#include "supervisor/timers.h"

#define CALL_NS 200
#define NO_CALL (-1)

static const struct call_rule *rule_for(long number)
{
	static const struct call_rule *const tables[] = { sim_process_rules, sim_wait_rules, sim_io_rules,
							  sim_clock_rules, sim_timer_rules };

	for (size_t i = 0; i < ARRAY_SIZE(tables); i++)
		for (const struct call_rule *rule = tables[i]; rule->enter; rule++)
			if (rule->number == number)
				return rule;
	return NULL;
}

static bool is_retry(const struct thread *thread, const struct registers *entry)
{
	const struct registers *waiting = &thread->call.entry;

	return thread->wait != WAIT_NOTHING && sim_call_number(entry) == sim_call_number(waiting) &&
	       sim_instruction_pointer(entry) == sim_instruction_pointer(waiting) &&
	       sim_stack_pointer(entry) == sim_stack_pointer(waiting);
}

/* Nagle's algorithm would hold bytes back until a timer of the kernel's, which runs in real time. */
static bool take_tcp_socket(struct thread *thread, struct registers *call)
{
	const int on = 1;

	if (thread->new_tcp_socket < 0)
		return false;
	sim_call_replace(call, SYS_setsockopt,
			 (uint64_t[6]){ thread->new_tcp_socket, IPPROTO_TCP, TCP_NODELAY,
					sim_tracee_push(thread, &on, sizeof(on)), sizeof(on) });
	thread->new_tcp_socket = -1;
	return true;
}

/* Runs a call that the supervisor needs, or none, and has the kernel restart the thread's own after it. */
static bool inject(struct thread *thread, const struct registers *entry, bool interrupted)
{
	struct registers *call = &thread->injection.call;

	*call = *entry;
	thread->injection.finish = NULL;
	if (interrupted)
		sim_call_replace(call, NO_CALL, (uint64_t[6]){ 0 });
	else if (sim_timers_take_expired(thread, call))
		thread->injection.finish = sim_timers_await_kernel;
	else if (!take_tcp_socket(thread, call))
		return false;
	thread->injection.is_running = true;
	thread->injection.entry = *entry;
	thread->injection.restart_code = is_retry(thread, entry) ? thread->call.result : -ERESTARTNOINTR;
	sim_registers_set(thread->tid, call);
	ptrace(PTRACE_INTERRUPT, thread->tid, NULL, NULL);
	return true;
}

static void finish_injection(struct thread *thread)
{
	thread->injection.is_running = false;
	sim_call_set_result(&thread->injection.entry, thread->injection.restart_code);
	sim_registers_set(thread->tid, &thread->injection.entry);
	if (thread->injection.finish)
		thread->injection.finish(thread, &thread->injection.call);
}

void sim_call_enter(struct thread *thread, bool interrupted)
{
	struct call *call = &thread->call;
	struct registers entry;
	enum handling handling;

	sim_registers_get(thread->tid, &entry);
	if (inject(thread, &entry, interrupted))
		return;
	if (is_retry(thread, &entry))
		call->is_retry = true;
	else
		*call = (struct call){ .entry = entry, .started_ns = sim_world_now_ns(), .deadline_ns = NEVER };
	thread->wait = WAIT_NOTHING;
	thread->is_choosing_name &=
		sim_call_number(&entry) == SYS_getrandom || sim_call_number(&entry) == SYS_clock_gettime;
	call->rule = thread->is_before_exec ? NULL : rule_for(sim_call_number(&entry));
	handling = call->rule ? call->rule->enter(thread) : CALL_PASS;
	call->is_skipped = handling == CALL_SKIP;
	if (handling == CALL_PASS)
		call->rule = NULL;
	if (call->is_skipped)
		sim_call_substitute(thread, NO_CALL, (uint64_t[6]){ 0 });
	/* The kernel restarts a call only on its way to a signal. */
	if (handling == CALL_TRY || (call->is_skipped && sim_call_would_block(call)))
		ptrace(PTRACE_INTERRUPT, thread->tid, NULL, NULL);
}

enum ending sim_call_leave(struct thread *thread)
{
	struct call *call = &thread->call;
	struct registers registers;
	enum ending ending;

	sim_tracee_pop(thread);
	if (thread->injection.is_running) {
		finish_injection(thread);
		return ENDING_NONE;
	}
	if (!call->rule)
		return ENDING_NONE;
	if (!call->is_skipped) {
		sim_registers_get(thread->tid, &registers);
		call->result = sim_call_result(&registers);
	}
	ending = call->rule->leave ? call->rule->leave(thread) : ENDING_NONE;
	registers = call->entry;
	sim_call_set_result(&registers, call->result);
	sim_registers_set(thread->tid, &registers);
	return ending;
}

void sim_call_interrupt(struct thread *thread)
{
	const struct call *call = &thread->call;
	const long number = sim_call_number(&call->entry);
	const uint64_t left_ns = call->deadline_ns - MIN(call->deadline_ns, sim_world_now_ns());
	struct registers registers = call->entry;

	if (call->transferred) {
		sim_call_set_result(&registers, (long)call->transferred);
		sim_registers_set(thread->tid, &registers);
	}
	if (number == SYS_nanosleep)
		sim_call_write_time(thread, sim_argument(thread, 1), false, left_ns);
	else if (number == SYS_clock_nanosleep && !(sim_argument(thread, 1) & TIMER_ABSTIME))
		sim_call_write_time(thread, sim_argument(thread, 3), false, left_ns);
	thread->wait = WAIT_NOTHING;
}

enum handling sim_call_run(struct thread *thread)
{
	return CALL_RUN;
}

enum handling sim_call_answer(struct thread *thread, long result)
{
	thread->call.result = result;
	return CALL_SKIP;
}

void sim_call_substitute(struct thread *thread, long number, const uint64_t arguments[6])
{
	struct registers registers = thread->call.entry;

	sim_call_replace(&registers, number, arguments);
	sim_registers_set(thread->tid, &registers);
}

enum ending sim_call_point(struct thread *thread, enum cost cost)
{
	if (cost != COST_CLOCK)
		add_relaxed(&sim_world.fabric->virtual_ns, CALL_NS);
	if (!sim_budget_spend(sim_world.fabric, cost))
		return ENDING_NONE;
	return cost == COST_CALL ? ENDING_PREEMPTED : ENDING_IDLE;
}

enum ending sim_call_had_effect(struct thread *thread)
{
	sim_world.effects++;
	sim_world.progress++;
	return sim_call_point(thread, COST_CALL);
}

bool sim_call_would_block(const struct call *call)
{
	return call->result == -ERESTARTSYS || call->result == -ERESTARTNOHAND ||
	       call->result == -ERESTART_RESTARTBLOCK || call->result == -EINTR;
}

enum ending sim_call_wait(struct thread *thread, enum wait_kind wait)
{
	struct call *call = &thread->call;

	if (call->deadline_ns <= sim_world_now_ns()) {
		call->result = call->timeout_result;
		return sim_call_point(thread, call->is_retry ? COST_CALL : COST_EMPTY_POLL);
	}
	/* The two other results would not bring the same call back. */
	if (call->result != -ERESTARTSYS)
		call->result = -ERESTARTNOHAND;
	thread->wait = wait;
	thread->effects_seen = sim_world.effects;
	return ENDING_BLOCKED;
}

bool sim_call_read_time(const struct thread *thread, uint64_t address, bool is_timeval, uint64_t *time_ns)
{
	const uint64_t unit_ns = is_timeval ? NS_PER_US : 1;
	int64_t parts[2];

	*time_ns = NEVER;
	if (!address)
		return true;
	if (!sim_tracee_read(thread, address, parts, sizeof(parts)) || parts[0] < 0 || parts[1] < 0 ||
	    (!is_timeval && (uint64_t)parts[1] >= NS_PER_S))
		return false;
	if ((uint64_t)parts[0] < NEVER / NS_PER_S - 1)
		*time_ns = parts[0] * NS_PER_S + parts[1] * unit_ns;
	return true;
}

void sim_call_write_time(const struct thread *thread, uint64_t address, bool is_timeval, uint64_t time_ns)
{
	const uint64_t parts[] = { time_ns / NS_PER_S, time_ns % NS_PER_S / (is_timeval ? NS_PER_US : 1) };

	if (address)
		sim_tracee_write(thread, address, parts, sizeof(parts));
}
