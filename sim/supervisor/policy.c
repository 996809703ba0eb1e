/*
 * Who runs next, and what the time is. A round ends when every thread that can run has polled in vain. The clock then
 * leaps: to whatever is due next, but the less far the more recently something happened, since a poller may be watching
 * the clock.
 */
#include <signal.h>
#include <unistd.h>

#include "fabric/policy.h"
#include "supervisor/timers.h"
#include "supervisor/tracee.h"
#include "supervisor/world.h"

#define POLICY_STREAM 0x706f6c69
#define SLICE_NS 10
#define SHORTEST_LEAP_NS 50
/* A card's next event is leapt to at once if it is this near. */
#define NEAR_NS (20 * NS_PER_US)
/* A leap is a quarter of the idle time up to this length, and then a small share of it. */
#define LONG_LEAP_NS (2 * NS_PER_MS)
#define LONG_LEAP_SHARE 256
/* Budgets double after so many idle rounds, so that a long computation between polls is not taken for a hang. */
#define ROUNDS_PER_DOUBLING 256
#define MAX_DOUBLINGS 7
/* A thread that spends this much without any progress counts as polling. */
#define IDLE_SPENDING 2048
/*
 * A poller mostly yields with its lock held, and would keep a sibling from that lock for ever. So after this many idle
 * rounds, some slices of threads with siblings end at the first scheduling point, and any thread may follow.
 */
#define ROUNDS_TO_FAIRNESS 8
#define FAIR_SLICES 16
#define ROUNDS_TO_MEMORY_CHECK 1024
#define ROUNDS_TO_LIVELOCK 3584
/*
 * A run that looks stuck may be polling to a deadline. After the first of these idle times, short timeouts no longer
 * hold the clock back, so that it gets to the second in few rounds.
 */
#define HURRY_NS (60 * NS_PER_S)
#define LIVELOCK_NS (24ULL * 3600 * NS_PER_S)
#define LONGEST_STARVATION_LOG2_US 15
/* Before a deadlock is declared, the kernel and the outside get this much real time. */
#define REAL_WAITS 30
#define REAL_WAIT_US 10000

static struct {
	uint64_t draws, round, idle_rounds, idle_since_ns;
	uint64_t progress_seen, stirrings_seen, signals_seen, memory_hash;
	struct thread *last;
	uint64_t fair_slices; /* that are left */
	bool last_was_preempted, last_was_fair, is_hurrying;
} policy = { .round = 1 };

static uint64_t draw(void)
{
	return mix(mix(sim_world.fabric->seed, POLICY_STREAM), policy.draws++);
}

/* A number below limit that is fixed for the whole run. */
static uint64_t trait(uint64_t which, uint64_t limit)
{
	return mix(mix(sim_world.fabric->seed, POLICY_STREAM + 1), which) % limit;
}

enum trait { TRAIT_BUDGET, TRAIT_STARVES, TRAIT_STARVATION_ODDS };

static bool is_ready(const struct thread *thread)
{
	if (thread->has_ended || thread->group->is_stopped || thread->wait > WAIT_TIME ||
	    thread->starved_until_ns > sim_world_now_ns())
		return false;
	return thread->wait == WAIT_NOTHING || thread->call.is_woken ||
	       thread->call.deadline_ns <= sim_world_now_ns() || thread->signals_seen != sim_world.signals ||
	       (thread->wait == WAIT_EFFECT && thread->effects_seen != sim_world.effects);
}

static bool is_candidate(const struct thread *thread)
{
	return is_ready(thread) && thread->idle_in_round != policy.round;
}

/*
 * A switch takes the core from a thread that has work to do, or starves that thread. A hunt shrinks a failure by
 * leaving switches out, and the thread then goes on.
 */
static bool may_switch(void)
{
	sim_world.switches++;
	return sim_world.switches >= sim_world.first_switch && sim_world.switches <= sim_world.last_switch;
}

/* NULL at the end of a round. */
static struct thread *choose(void)
{
	struct thread *thread;
	uint32_t count = 0;
	uint64_t choice;
	bool is_sticky;

	TAILQ_FOREACH(thread, &sim_threads, link)
	{
		/* The kernel offers a process's signals to its main thread first. */
		if (thread == thread->group->leader && thread->signals_seen != sim_world.signals && is_ready(thread))
			return thread;
		count += is_candidate(thread);
	}
	if (!count)
		return NULL;
	is_sticky = policy.last && !policy.last_was_fair && is_candidate(policy.last);
	choice = draw();
	if (is_sticky && !sim_policy_switches(sim_world.fabric, choice))
		return policy.last;
	count = sim_policy_pick(choice, count);
	TAILQ_FOREACH(thread, &sim_threads, link)
	if (is_candidate(thread) && !count--)
		break;
	if (is_sticky && policy.last_was_preempted && thread != policy.last && !may_switch())
		return policy.last;
	return thread;
}

static void continue_stopped(void)
{
	struct thread *thread;

	TAILQ_FOREACH(thread, &sim_threads, link)
	if (thread->group->is_stopped && sim_tracee_pending_signals(thread) & sim_signal_bit(SIGCONT))
		thread->group->is_stopped = false;
	policy.signals_seen = sim_world.signals;
}

static void note_progress(void)
{
	if (policy.progress_seen == sim_world.progress && policy.stirrings_seen == sim_world.stirrings)
		return;
	policy.round++;
	policy.stirrings_seen = sim_world.stirrings;
	if (policy.progress_seen == sim_world.progress)
		return;
	policy.progress_seen = sim_world.progress;
	policy.idle_rounds = policy.fair_slices = 0;
	policy.is_hurrying = false;
	policy.idle_since_ns = sim_world_now_ns();
}

static void maybe_starve(struct thread *thread)
{
	if (trait(TRAIT_STARVES, 3) || thread == thread->group->card_thread ||
	    draw() % (16 << 2 * trait(TRAIT_STARVATION_ODDS, 4)) || !may_switch())
		return;
	thread->starved_until_ns = sim_world_after_ns(NS_PER_US << draw() % LONGEST_STARVATION_LOG2_US);
}

static bool has_spent_in_vain(struct thread *thread, uint64_t spent, uint64_t doublings)
{
	if (thread->progress_seen != sim_world.progress)
		thread->spent_without_progress = 0;
	thread->progress_seen = sim_world.progress;
	thread->spent_without_progress += spent;
	if (thread->spent_without_progress < (uint64_t)IDLE_SPENDING << doublings)
		return false;
	thread->spent_without_progress = 0;
	return true;
}

static enum ending run_slice(struct thread *thread)
{
	const uint64_t doublings = MIN(policy.idle_rounds / ROUNDS_PER_DOUBLING, MAX_DOUBLINGS);
	const int64_t budget = (int64_t)((1 + draw() % (4 << 2 * trait(TRAIT_BUDGET, 4))) << doublings);
	struct schedule *schedule = &sim_world.fabric->schedule;
	struct thread_group *group = thread->group;
	const bool was_waiting = thread->wait != WAIT_NOTHING;
	const bool is_fair = policy.fair_slices && group->thread_count > 1 + (group->card_thread != NULL);
	enum ending ending;

	policy.fair_slices -= is_fair;
	store_relaxed(&schedule->budget, is_fair   ? COST_LOCK :
					 doublings ? MAX(budget, (int64_t)COST_EMPTY_POLL << doublings) :
						     budget);
	store_relaxed(&schedule->card_is_alone, group->leader->wait == WAIT_SIBLINGS && group->thread_count == 2);
	ending = sim_slice_run(thread);
	add_relaxed(&sim_world.fabric->virtual_ns, SLICE_NS);
	sim_digest_slice(thread, ending);
	note_progress();

	/* A thread that has only tried its call again has rung no doorbell. */
	if (group->card_thread && group->card_thread != thread && ending != ENDING_CARD_IDLE &&
	    !(was_waiting && thread->wait != WAIT_NOTHING && thread->call.is_retry))
		group->card_thread->call.is_woken = true;
	if (ending != ENDING_CARD_IDLE)
		group->card_due_ns = NEVER;
	if (ending == ENDING_IDLE || ending == ENDING_CARD_IDLE ||
	    has_spent_in_vain(thread, ending == ENDING_BLOCKED || is_fair ? COST_CALL : budget, doublings))
		thread->idle_in_round = policy.round;
	else if (ending == ENDING_PREEMPTED)
		maybe_starve(thread);
	policy.last = thread->has_ended ? NULL : thread;
	policy.last_was_preempted = ending == ENDING_PREEMPTED;
	policy.last_was_fair = is_fair;
	sim_threads_free_ended();
	return ending;
}

/* What the threads are waiting for, at the end of a round. */
struct outlook {
	uint64_t next_ns, card_next_ns;
	bool has_pollers, awaits_outside;
	bool has_sleeper, has_long_sleeper; /* the second has slept for most of the idle time */
};

static struct outlook look_ahead(uint64_t timer_ns)
{
	const uint64_t now_ns = sim_world_now_ns();
	struct outlook outlook = { .next_ns = timer_ns, .card_next_ns = NEVER };
	const struct thread *thread;

	TAILQ_FOREACH(thread, &sim_threads, link)
	{
		const struct call *call = &thread->call;
		const bool waits = thread->wait != WAIT_NOTHING && thread->wait <= WAIT_TIME;
		const uint64_t next_ns = thread->starved_until_ns > now_ns ? thread->starved_until_ns :
					 waits				   ? call->deadline_ns :
									     NEVER;

		outlook.awaits_outside |= thread->group->is_stopped || (waits && call->awaits_outside);
		if (thread->group->is_stopped)
			continue;
		outlook.has_pollers |= is_ready(thread);
		outlook.next_ns = MIN(outlook.next_ns, next_ns);
		outlook.card_next_ns =
			MIN(outlook.card_next_ns, thread == thread->group->card_thread ? next_ns : NEVER);
		outlook.card_next_ns = MIN(outlook.card_next_ns, thread->group->card_due_ns);
		outlook.has_sleeper |= thread->wait == WAIT_TIME && next_ns != NEVER;
		outlook.has_long_sleeper |= thread->wait == WAIT_TIME && next_ns != NEVER &&
					    now_ns - call->started_ns >= (now_ns - policy.idle_since_ns) / 2;
	}
	outlook.next_ns = MIN(outlook.next_ns, outlook.card_next_ns);
	return outlook;
}

static uint64_t leap_target_ns(const struct outlook *outlook)
{
	const uint64_t now_ns = sim_world_now_ns(), idle_ns = now_ns - policy.idle_since_ns;
	uint64_t leap_ns = MAX(MIN(idle_ns / 4, MAX(LONG_LEAP_NS, idle_ns / LONG_LEAP_SHARE)), SHORTEST_LEAP_NS);

	if (policy.is_hurrying && idle_ns < LIVELOCK_NS && outlook->card_next_ns == NEVER)
		return outlook->has_pollers ? now_ns + leap_ns : MAX(outlook->next_ns, now_ns + leap_ns);
	if (!outlook->has_pollers)
		return outlook->next_ns;
	if (outlook->card_next_ns <= sim_world_after_ns(NEAR_NS))
		leap_ns = MAX(leap_ns, NEAR_NS);
	return MAX(MIN(outlook->next_ns, sim_world_after_ns(leap_ns)), now_ns + 1);
}

static bool is_livelock(const struct outlook *outlook)
{
	uint64_t hash, idle_ns;

	if ((!outlook->has_pollers && outlook->has_sleeper) ||
	    policy.idle_rounds % ROUNDS_TO_MEMORY_CHECK != ROUNDS_TO_LIVELOCK % ROUNDS_TO_MEMORY_CHECK)
		return false;
	hash = sim_shared_memory_hash();
	sim_world.progress += policy.idle_rounds > ROUNDS_TO_MEMORY_CHECK && hash != policy.memory_hash;
	policy.memory_hash = hash;
	note_progress();
	idle_ns = sim_world_now_ns() - policy.idle_since_ns;
	policy.is_hurrying = policy.idle_rounds >= ROUNDS_TO_LIVELOCK && idle_ns >= HURRY_NS &&
			     outlook->card_next_ns == NEVER && !outlook->has_long_sleeper && !outlook->awaits_outside;
	return policy.is_hurrying && idle_ns >= LIVELOCK_NS;
}

/* Tries every waiting call again, with no draw and no time. True if one has ended, which nothing in the run caused. */
static bool try_all_again(void)
{
	const uint64_t progress = sim_world.progress;
	struct thread *thread;
	bool has_moved = false;

	sim_threads_settle();
	continue_stopped();
	TAILQ_FOREACH(thread, &sim_threads, link)
	{
		if (thread->has_ended || thread->group->is_stopped || thread->wait == WAIT_NOTHING ||
		    thread->wait > WAIT_TIME)
			continue;
		store_relaxed(&sim_world.fabric->schedule.budget, 0);
		if (sim_slice_run(thread) != ENDING_BLOCKED || !thread->call.is_retry) {
			if (!thread->has_ended && !thread->call.awaits_outside)
				sim_launcher_warn(
					thread, "something outside the run, or a timer of the kernel's, ended a wait");
			has_moved = true;
		}
	}
	policy.last = NULL;
	sim_threads_free_ended();
	return has_moved || progress != sim_world.progress;
}

static bool is_deadlock(const struct outlook *outlook)
{
	for (int waits = 0; waits < REAL_WAITS || outlook->awaits_outside; waits++) {
		const struct timespec end =
			sim_timespec_of(sim_system_time_ns(CLOCK_MONOTONIC) + REAL_WAIT_US * NS_PER_US);

		while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL))
			;
		sim_launcher_check();
		if (try_all_again() || look_ahead(NEVER).has_pollers)
			return false;
	}
	return true;
}

enum verdict sim_policy_run(uint64_t until_ns)
{
	for (sim_world.must_pause = false; !sim_world.must_pause && sim_world_now_ns() < until_ns;) {
		const uint64_t timer_ns = sim_timers_advance();
		struct outlook outlook;
		struct thread *thread;

		sim_launcher_check();
		if (policy.signals_seen != sim_world.signals) {
			/* A signal may have killed the last thread while the run was paused. */
			policy.last = NULL;
			sim_threads_free_ended();
			continue_stopped();
		}
		if ((thread = choose())) {
			if (run_slice(thread) == ENDING_BREAK) {
				sim_launcher_tell("break %d %d", thread->group->pid, thread->tid);
				return VERDICT_BREAK;
			}
			continue;
		}
		outlook = look_ahead(timer_ns);
		if (!outlook.has_pollers && outlook.next_ns == NEVER && until_ns == NEVER) {
			if (is_deadlock(&outlook))
				return VERDICT_DEADLOCK;
			continue;
		}
		policy.round++;
		if (++policy.idle_rounds % ROUNDS_TO_FAIRNESS == 0)
			policy.fair_slices = FAIR_SLICES;
		if (until_ns == NEVER && is_livelock(&outlook))
			return VERDICT_LIVELOCK;
		store_relaxed(&sim_world.fabric->virtual_ns, MIN(leap_target_ns(&outlook), until_ns));
	}
	return VERDICT_PAUSED;
}
