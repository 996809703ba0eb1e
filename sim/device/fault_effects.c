/* What each kind of fault does to a work request. */
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "device/engine.h"
#include "device/faults.h"
#include "device/reset.h"
#include "device/tracepoints.h"

#define DEFAULT_SHUFFLE_NS NS_PER_MS
#define DEFAULT_CHAOS_NS (200 * NS_PER_US)
#define DEATH_WAIT_MS 2000

struct firing {
	struct engine *engine;
	uint32_t rule_id;
	const struct srdlab_fault *fault;
	struct work_request *wr;
	uint64_t random;
};

static uint64_t time_or(const struct firing *firing, uint64_t default_ns)
{
	return firing->fault->time_ns ? firing->fault->time_ns : default_ns;
}

static uint64_t from_now(const struct firing *firing, uint64_t time_ns)
{
	const uint64_t now_ns = sim_fabric_now_ns(firing->engine->fabric);

	return time_ns > NEVER - now_ns ? NEVER : now_ns + time_ns;
}

/* rnr: this attempt finds no receive, and the QP's rnr_retry decides what follows. */
static bool force_rnr(const struct firing *firing)
{
	firing->wr->faults.force_rnr = true;
	return true;
}

/* Lets 0 to window-1 later work requests overtake. If too few come in time, the waiting ones leave in seeded order. */
static bool shuffle(const struct firing *firing, uint64_t timeout_ns)
{
	firing->wr->wait.passes_left = firing->random % firing->fault->window;
	if (!firing->wr->wait.passes_left)
		return true;
	return sim_wr_wait(firing->wr, SRDLAB_WAIT_SHUFFLE, from_now(firing, timeout_ns));
}

static bool reorder(const struct firing *firing)
{
	return shuffle(firing, time_or(firing, DEFAULT_SHUFFLE_NS));
}

/* hold and delay: until a release, the time, or enough later work requests have gone by. */
static bool hold(const struct firing *firing)
{
	firing->wr->wait.passes_left = firing->fault->passed;
	return sim_wr_wait(firing->wr, SRDLAB_WAIT_HELD, from_now(firing, time_or(firing, NEVER)));
}

static bool end_with_error(const struct firing *firing)
{
	if (firing->fault->delivered) {
		firing->wr->faults.status = firing->fault->status;
		return true;
	}
	sim_trace_outcome(firing->engine, firing->wr, firing->fault->status, NULL);
	return sim_wr_finish(firing->wr, firing->fault->status);
}

static bool drop(const struct firing *firing)
{
	sim_trace_drop(firing->engine, firing->wr);
	return sim_wr_finish(firing->wr, STATUS_OK);
}

/* The card goes on retransmitting until its timeout, so a rule that is removed by then does no harm. */
static bool get_no_answer(const struct firing *firing)
{
	const struct qp *qp = firing->wr->qp;

	if (qp->datagram)
		return drop(firing);
	return sim_wr_wait(firing->wr, SRDLAB_WAIT_TIMEOUT,
			   from_now(firing, time_or(firing, qp->card->profile.transport_timeout_ns)));
}

/* Holds this work request; the rest of its send queue waits behind it. */
static bool stall(const struct firing *firing)
{
	firing->wr->qp->stalled = firing->wr;
	return sim_wr_wait(firing->wr, SRDLAB_WAIT_STALL, from_now(firing, time_or(firing, NEVER)));
}

static bool can_signal(const struct engine *engine, const struct process *process)
{
	return process->pid_namespace == engine->self->pid_namespace;
}

/* A process that no signal reaches is ended by its progress thread, which the virtual clock would not let run. */
static bool find_killable_target(struct engine *engine, const struct work_request *wr, struct target *target)
{
	return sim_wire_find_target(engine, wr, target) &&
	       (can_signal(engine, target->process) || !engine->fabric->virtual_clock);
}

static bool kill_process(const struct firing *firing)
{
	struct target target;

	if (!firing->fault->kill_target)
		kill(getpid(), SIGKILL);
	if (!find_killable_target(firing->engine, firing->wr, &target))
		return true;
	if (can_signal(firing->engine, target.process)) {
		kill((pid_t)target.process->pid, SIGKILL);
	} else {
		store_release(&target.process->must_die, true);
		sim_process_wake(target.process);
	}
	/* This very work request must find its target dead, however late the kernel runs the target. */
	for (int waited_ms = 0; waited_ms < DEATH_WAIT_MS && sim_process_alive(target.process); waited_ms++)
		syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &(struct timespec){ .tv_nsec = NS_PER_MS }, NULL);
	return true;
}

/* Inverts a run of bytes, at a seeded place from the rule's offset on. */
static bool corrupt(const struct firing *firing)
{
	const uint32_t room = firing->wr->length - firing->fault->offset;
	const uint32_t bytes = MIN(firing->fault->bytes, room);

	firing->wr->faults.corrupt_bytes = bytes;
	firing->wr->faults.corrupt_offset = firing->fault->offset + firing->random % (room - bytes + 1);
	return true;
}

static bool fail_recv(const struct firing *firing)
{
	firing->wr->faults.recv_status = firing->fault->status;
	return true;
}

static bool hide_ah(const struct firing *firing)
{
	firing->wr->faults.hides_ah = true;
	return true;
}

static struct card *victim_card(struct model *model, const struct srdlab_fault *fault, const struct work_request *wr)
{
	return fault->kill_target ? &model->cards[wr->to_card] : wr->qp->card;
}

/* What then becomes of this work request is the same as for any other from that card or to it (fault_points.c). */
static bool lose_card(const struct firing *firing)
{
	struct model *model = firing->engine->model;

	sim_card_reset(model, victim_card(model, firing->fault, firing->wr),
		       firing->fault->kind == SRDLAB_FAULT_CARD_REMOVED ? firing->rule_id : 0);
	return true;
}

static bool has_recv_cqe(const struct work_request *wr)
{
	return wr->op == SRDLAB_OP_SEND || wr->op == SRDLAB_OP_WRITE_IMM;
}

static bool consumes_recv(const struct work_request *wr)
{
	return wr->op == SRDLAB_OP_SEND || (wr->op == SRDLAB_OP_WRITE_IMM && !wr->qp->unsolicited_write_recv);
}

static bool will_arrive(struct engine *engine, const struct work_request *wr)
{
	struct target target;

	return sim_wire_find_target(engine, wr, &target) &&
	       (!consumes_recv(wr) || (!wr->faults.force_rnr && sim_rq_has_recv(engine->model, &target)));
}

static bool target_knows_sender(struct engine *engine, const struct work_request *wr)
{
	struct target target;

	return sim_wire_find_target(engine, wr, &target) &&
	       sim_ah_reverse_lookup(engine->model, target.card, target.qp, wr->qp->card) != UNKNOWN_AH;
}

/* Only what a healthy card may do: reorder or delay a packet or completion, or NAK a packet that it will retry. */
static bool chaos(const struct firing *firing)
{
	const struct work_request *wr = firing->wr;
	const uint64_t limit_ns = time_or(firing, DEFAULT_CHAOS_NS);
	const uint64_t choice = mix(firing->random, 1) % 8;

	if (choice == 0 && wr->state == WR_ON_WIRE && consumes_recv(wr) && !wr->qp->datagram && wr->qp->rnr_retry)
		return force_rnr(firing);
	if (choice < 4)
		return sim_wr_wait(firing->wr, SRDLAB_WAIT_HELD, from_now(firing, firing->random % limit_ns));
	return shuffle(firing, limit_ns);
}

static bool (*const effects[])(const struct firing *) = {
	[SRDLAB_FAULT_RNR] = force_rnr,
	[SRDLAB_FAULT_REORDER] = reorder,
	[SRDLAB_FAULT_DELAY] = hold,
	[SRDLAB_FAULT_HOLD] = hold,
	[SRDLAB_FAULT_ERROR] = end_with_error,
	[SRDLAB_FAULT_PARTITION] = get_no_answer,
	[SRDLAB_FAULT_STALL] = stall,
	[SRDLAB_FAULT_KILL] = kill_process,
	[SRDLAB_FAULT_DROP] = drop,
	[SRDLAB_FAULT_CORRUPT] = corrupt,
	[SRDLAB_FAULT_CHAOS] = chaos,
	[SRDLAB_FAULT_RECV_ERROR] = fail_recv,
	[SRDLAB_FAULT_UNKNOWN_AH] = hide_ah,
	[SRDLAB_FAULT_CARD_RESET] = lose_card,
	[SRDLAB_FAULT_CARD_REMOVED] = lose_card,
};

bool sim_effect_exists(const struct srdlab_fault *fault)
{
	return effects[fault->kind];
}

bool sim_effect_acts_at(const struct srdlab_fault *fault, enum wr_state state)
{
	switch (fault->kind) {
	case SRDLAB_FAULT_STALL:
		return state == WR_FETCHED;
	case SRDLAB_FAULT_RNR:
	case SRDLAB_FAULT_PARTITION:
	case SRDLAB_FAULT_CORRUPT:
	case SRDLAB_FAULT_RECV_ERROR:
	case SRDLAB_FAULT_UNKNOWN_AH:
		return state == WR_RNR_BACKOFF;
	case SRDLAB_FAULT_REORDER:
	case SRDLAB_FAULT_DELAY:
	case SRDLAB_FAULT_HOLD:
		return state == (fault->on_completion ? WR_ACKED : WR_ON_WIRE);
	case SRDLAB_FAULT_CHAOS:
		return state == WR_ON_WIRE || state == WR_ACKED;
	default:
		return sim_effect_exists(fault) && state == WR_ON_WIRE;
	}
}

bool sim_effect_applies(struct engine *engine, const struct srdlab_fault *fault, const struct work_request *wr)
{
	struct target target;

	switch (fault->kind) {
	case SRDLAB_FAULT_RNR:
		return consumes_recv(wr);
	case SRDLAB_FAULT_PARTITION:
		/* Cutting a node off leaves its cards their loopback. */
		return wr->to_card != wr->qp->card->index ||
		       (fault->to == fault->node &&
			MAX(fault->to, fault->last_to) == MAX(fault->node, fault->last_node));
	case SRDLAB_FAULT_KILL:
		return !fault->kill_target || find_killable_target(engine, wr, &target);
	case SRDLAB_FAULT_DROP:
		return wr->qp->datagram;
	case SRDLAB_FAULT_CORRUPT:
		return wr->length > fault->offset;
	case SRDLAB_FAULT_RECV_ERROR:
	case SRDLAB_FAULT_UNKNOWN_AH:
		return has_recv_cqe(wr);
	case SRDLAB_FAULT_CARD_RESET:
	case SRDLAB_FAULT_CARD_REMOVED:
		return !sim_qp_is_lost(engine->model, wr->qp) &&
		       !sim_card_removed_by(engine->model, victim_card(engine->model, fault, wr));
	default:
		return true;
	}
}

bool sim_effect_applies_now(struct engine *engine, const struct srdlab_fault *fault, const struct work_request *wr)
{
	switch (fault->kind) {
	case SRDLAB_FAULT_CORRUPT:
		return !wr->faults.corrupt_bytes && will_arrive(engine, wr);
	case SRDLAB_FAULT_RECV_ERROR:
		return !wr->faults.recv_status && will_arrive(engine, wr);
	case SRDLAB_FAULT_UNKNOWN_AH:
		return !wr->faults.hides_ah && will_arrive(engine, wr) && target_knows_sender(engine, wr);
	default:
		return true;
	}
}

bool sim_effect_apply(struct engine *engine, uint32_t id, struct work_request *wr, uint64_t random)
{
	const struct srdlab_fault *fault = &sim_rule_by_id(&engine->model->rules, id)->fault;

	return effects[fault->kind](&(struct firing){ engine, id, fault, wr, random });
}

bool sim_effect_get_no_answer(struct engine *engine, uint32_t id, struct work_request *wr)
{
	return get_no_answer(&(struct firing){ engine, id, &sim_rule_by_id(&engine->model->rules, id)->fault, wr, 0 });
}
