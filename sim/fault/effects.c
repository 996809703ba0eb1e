/* What each kind of fault does to a work request. */
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "device/engine.h"
#include "fault/fault.h"
#include "trace/trace.h"

#define DEFAULT_SHUFFLE_NS NS_PER_MS
#define DEFAULT_CHAOS_NS (200 * NS_PER_US)
#define DEATH_WAIT_MS 2000

struct firing {
	struct engine *engine;
	const struct srdlab_fault *fault;
	struct request *request;
	uint64_t random;
};

static uint64_t time_or(const struct firing *firing, uint64_t default_ns)
{
	return firing->fault->time_ns ? firing->fault->time_ns : default_ns;
}

static uint64_t from_now(const struct firing *firing, uint64_t time_ns)
{
	const uint64_t now_ns = fabric_now_ns(firing->engine->fabric);

	return time_ns > NEVER - now_ns ? NEVER : now_ns + time_ns;
}

/* rnr: this attempt finds no receive, and the QP's rnr_retry decides what follows. */
static bool refuse(const struct firing *firing)
{
	firing->request->faults.no_receive = true;
	return true;
}

/* Lets 0 to window-1 later requests go first. If too few come in time, those waiting leave in a seeded order. */
static bool shuffle(const struct firing *firing, uint64_t patience_ns)
{
	firing->request->faults.passes_left = firing->random % firing->fault->window;
	if (!firing->request->faults.passes_left)
		return true;
	return request_wait(firing->request, SRDLAB_WAIT_SHUFFLE, from_now(firing, patience_ns));
}

static bool reorder(const struct firing *firing)
{
	return shuffle(firing, time_or(firing, DEFAULT_SHUFFLE_NS));
}

/* hold and delay: until a release, the time, or enough later requests have gone by. */
static bool hold(const struct firing *firing)
{
	firing->request->faults.passes_left = firing->fault->passed;
	return request_wait(firing->request, SRDLAB_WAIT_HELD, from_now(firing, time_or(firing, NEVER)));
}

static bool end_with_error(const struct firing *firing)
{
	if (firing->fault->delivered) {
		firing->request->faults.status = firing->fault->status;
		return true;
	}
	trace_request(firing->engine, firing->request, firing->fault->status, NULL);
	return request_end(firing->request, firing->fault->status);
}

static bool drop(const struct firing *firing)
{
	trace_loss(firing->engine, firing->request);
	return request_end(firing->request, STATUS_OK);
}

/* The card goes on retransmitting until its timeout, so a partition that is removed by then does no harm. */
static bool partition(const struct firing *firing)
{
	const struct qp *qp = firing->request->qp;

	if (qp->datagram)
		return drop(firing);
	return request_wait(firing->request, SRDLAB_WAIT_TIMEOUT,
			    from_now(firing, time_or(firing, qp->card->profile.transport_timeout_ns)));
}

void effect_time_out(struct engine *engine, struct request *request)
{
	struct card *card = request->qp->card;
	const enum status status =
		load_relaxed(&card->answered_by[request->to_card]) ? STATUS_UNRESPONSIVE : STATUS_UNREACHABLE;

	count(card, retrans_timeout_events, 1);
	count(card, unresponsive_remote_events, 1);
	trace_request(engine, request, status, NULL);
	request->faults.last_rule = 0;
	request_end(request, status);
}

/* Holds this request; the rest of the queue lines up behind it. */
static bool stall(const struct firing *firing)
{
	firing->request->qp->stalled = firing->request;
	return request_wait(firing->request, SRDLAB_WAIT_STALL, from_now(firing, time_or(firing, NEVER)));
}

static bool find_victim(struct engine *engine, const struct request *request, struct target *target)
{
	return target_find(engine, request, target) && target->process->pid_namespace == engine->self->pid_namespace;
}

static bool kill_process(const struct firing *firing)
{
	struct target target;

	if (!firing->fault->kill_target)
		kill(getpid(), SIGKILL);
	if (!find_victim(firing->engine, firing->request, &target))
		return true;
	kill((pid_t)target.process->pid, SIGKILL);
	/* So that this very request meets a dead peer, whatever the scheduler does. */
	for (int waited_ms = 0; waited_ms < DEATH_WAIT_MS && process_alive(target.process); waited_ms++)
		syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, 0, &(struct timespec){ .tv_nsec = NS_PER_MS }, NULL);
	return true;
}

/* Inverts a run of bytes, at a seeded place from the rule's offset on. */
static bool corrupt(const struct firing *firing)
{
	const uint32_t room = firing->request->length - firing->fault->offset;
	const uint32_t bytes = MIN(firing->fault->bytes, room);

	firing->request->faults.corrupt_bytes = bytes;
	firing->request->faults.corrupt_offset = firing->fault->offset + firing->random % (room - bytes + 1);
	return true;
}

static bool takes_a_receive(const struct request *request)
{
	return request->op == SRDLAB_OP_SEND ||
	       (request->op == SRDLAB_OP_WRITE_IMM && !request->qp->unsolicited_write_recv);
}

static bool will_arrive(struct engine *engine, const struct request *request)
{
	struct target target;

	return target_find(engine, request, &target) &&
	       (!takes_a_receive(request) ||
		(!request->faults.no_receive && receive_is_posted(engine->fabric, &target)));
}

/* Only what a healthy card may do: reorder or delay a packet or completion, or refuse a packet that it will retry. */
static bool chaos(const struct firing *firing)
{
	const struct request *request = firing->request;
	const uint64_t limit_ns = time_or(firing, DEFAULT_CHAOS_NS);
	const uint64_t choice = mix(firing->random, 1) % 8;

	if (choice == 0 && request->stage == STAGE_ON_WIRE && takes_a_receive(request) && !request->qp->datagram &&
	    request->qp->rnr_retry)
		return refuse(firing);
	if (choice < 4)
		return request_wait(firing->request, SRDLAB_WAIT_HELD, from_now(firing, firing->random % limit_ns));
	return shuffle(firing, limit_ns);
}

static bool (*const effects[])(const struct firing *) = {
	[SRDLAB_FAULT_RNR] = refuse,	  [SRDLAB_FAULT_REORDER] = reorder,	 [SRDLAB_FAULT_DELAY] = hold,
	[SRDLAB_FAULT_HOLD] = hold,	  [SRDLAB_FAULT_ERROR] = end_with_error, [SRDLAB_FAULT_PARTITION] = partition,
	[SRDLAB_FAULT_STALL] = stall,	  [SRDLAB_FAULT_KILL] = kill_process,	 [SRDLAB_FAULT_DROP] = drop,
	[SRDLAB_FAULT_CORRUPT] = corrupt, [SRDLAB_FAULT_CHAOS] = chaos,
};

bool effect_exists(const struct srdlab_fault *fault)
{
	return effects[fault->kind];
}

bool effect_acts_at(const struct srdlab_fault *fault, enum stage stage)
{
	switch (fault->kind) {
	case SRDLAB_FAULT_STALL:
		return stage == STAGE_FETCHED;
	case SRDLAB_FAULT_RNR:
	case SRDLAB_FAULT_PARTITION:
	case SRDLAB_FAULT_CORRUPT:
		return stage == STAGE_REFUSED;
	case SRDLAB_FAULT_REORDER:
	case SRDLAB_FAULT_DELAY:
	case SRDLAB_FAULT_HOLD:
		return stage == (fault->on_completion ? STAGE_ACKNOWLEDGED : STAGE_ON_WIRE);
	case SRDLAB_FAULT_CHAOS:
		return stage == STAGE_ON_WIRE || stage == STAGE_ACKNOWLEDGED;
	default:
		return effect_exists(fault) && stage == STAGE_ON_WIRE;
	}
}

bool effect_applies(struct engine *engine, const struct srdlab_fault *fault, const struct request *request)
{
	struct target target;

	switch (fault->kind) {
	case SRDLAB_FAULT_RNR:
		return takes_a_receive(request);
	case SRDLAB_FAULT_PARTITION:
		/* Cutting a node off leaves its cards their loopback. */
		return request->to_card != request->qp->card->index || fault->to == fault->node;
	case SRDLAB_FAULT_KILL:
		return !fault->kill_target || find_victim(engine, request, &target);
	case SRDLAB_FAULT_DROP:
		return request->qp->datagram;
	case SRDLAB_FAULT_CORRUPT:
		return request->length > fault->offset && !request->faults.corrupt_bytes &&
		       will_arrive(engine, request);
	default:
		return true;
	}
}

bool effect_apply(struct engine *engine, const struct srdlab_fault *fault, struct request *request, uint64_t random)
{
	return effects[fault->kind](&(struct firing){ engine, fault, request, random });
}
