/* srdlab-hunt-driver BOARD: the script's steps, and the phases that follow them. BOARD is a descriptor. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

#define NS_PER_MS 1000000ULL
/* Longer than any timer of a provider or the card; and, for a loop that keeps the wire busy, so many turns. */
#define QUIET_NS (20000 * NS_PER_MS)
#define QUIET_TURNS 10000
#define TRICKLE_BYTES 4096
#define PATIENCE_NS (20 * NS_PER_MS)

struct hunt_board *board;
uint16_t self;
static struct srdlab_fabric *fabric;
static char latest_call[sizeof(board->nodes->call)];

static void break_quiet(void)
{
	board->quiet_since_ns = srdlab_sched_now_ns();
	board->quiet_turns = 0;
	srdlab_sched_note_progress();
}

void record(struct hunt_event event)
{
	/* Only a provider that repeats itself without end fills the board, and the checker has then seen enough. */
	if (board->event_count == HUNT_MAX_EVENTS)
		_exit(0);
	event.node = self;
	event.phase = board->phase;
	board->events[board->event_count++] = event;
	break_quiet();
}

void give_up(enum hunt_event_kind kind, int error)
{
	struct hunt_event event = { .kind = kind, .step = HUNT_NONE, .error = error };

	memcpy(event.call, latest_call, sizeof(event.call));
	record(event);
	_exit(0);
}

void call_begin(const char *name)
{
	strncpy(latest_call, name, sizeof(latest_call) - 1);
	memcpy(board->nodes[self].call, latest_call, sizeof(latest_call));
}

ssize_t call_end(ssize_t result)
{
	board->nodes[self].call[0] = '\0';
	return result;
}

void call_must_succeed(ssize_t result)
{
	if (call_end(result) < 0)
		give_up(HUNT_FAILED, (int)-result);
}

/* Whether the cards have carried more, since this last held, than probes and handshakes would add up to. */
static bool data_has_moved(void)
{
	const uint64_t bytes = srdlab_sched_bytes_delivered();

	if (bytes - board->bytes_seen < TRICKLE_BYTES)
		return false;
	board->bytes_seen = bytes;
	return true;
}

static bool is_quiet(uint64_t spans)
{
	return srdlab_sched_now_ns() - board->quiet_since_ns > spans * QUIET_NS ||
	       board->quiet_turns > spans * QUIET_TURNS;
}

bool is_stuck(void)
{
	return board->phase > HUNT_FAULTY && is_quiet(1);
}

static bool steps_are_left(void)
{
	for (uint32_t node = 0; node < board->node_count; node++)
		if (board->nodes[node].has_steps && srdlab_sched_node_alive(node))
			return true;
	return false;
}

static void enter_next_phase(void)
{
	for (int id = 1; srdlab_fault_get(fabric, id, &(struct srdlab_fault_state){ 0 }) == 0; id++)
		srdlab_fault_remove(fabric, id);
	board->phase++;
	for (uint32_t node = 0; node < board->node_count; node++)
		board->nodes[node].has_steps |= board->phase > HUNT_HEALED;
	break_quiet();
}

static void on_turn(void)
{
	static uint64_t polls_inside;

	spin_timer_restart();
	board->quiet_turns++;
	if (data_has_moved())
		break_quiet();
	polls_inside = board->nodes[self].call[0] ? polls_inside + 1 : 0;
	if (board->phase > HUNT_FAULTY && is_quiet(2) && polls_inside > 16)
		give_up(HUNT_SPUN, 0);
	if (board->phase < HUNT_CLOSING && is_quiet(1) && (board->phase == HUNT_FAULTY || !steps_are_left()))
		enter_next_phase();
}

/* Keeps a receive posted for any message, tagged or not, unless the last one was refused. */
static void sweep(bool tagged)
{
	static uint16_t latest[2];
	static uint32_t life[2];
	const uint32_t own_life = board->nodes[self].life;

	if (life[tagged] == own_life && (operations[latest[tagged]].open || !operations[latest[tagged]].local.reused))
		return;
	if (board->step_count == HUNT_MAX_STEPS)
		return;
	life[tagged] = own_life;
	latest[tagged] = board->step_count++;
	board->steps[latest[tagged]] = (struct hunt_step){
		.action = HUNT_RECV,
		.node = self,
		.peer = HUNT_NONE,
		.size = board->largest_message,
		.pieces = 1,
		.tagged = tagged,
		.ignore = tagged ? UINT64_MAX : 0,
	};
	operation_post(latest[tagged], false);
}

void progress(void)
{
	completions_read();
	if (board->phase == HUNT_HEALED || board->phase == HUNT_FAREWELL) {
		sweep(false);
		if (!board->direct)
			sweep(true);
	}
	srdlab_sched_yield();
}

static bool is_calm_with(uint16_t peer)
{
	const struct hunt_node *here = &board->nodes[self], *there = &board->nodes[peer];

	return !here->open_with[peer] && !there->open_with[self] && !here->unreceived && !there->unreceived;
}

static bool is_postable(const struct hunt_step *step)
{
	return step->action <= HUNT_RECV && (step->peer == HUNT_NONE || own.contacts[step->peer].life);
}

/* FI_MORE is a promise, which only the node's very next step can keep. */
static bool another_follows(uint16_t index)
{
	const struct hunt_step *step = &board->steps[index], *next = step + 1;

	while (next < board->steps + board->step_count && next->node != self)
		next++;
	return next < board->steps + board->step_count && next->phase == step->phase && is_postable(next) &&
	       (next->action == HUNT_RECV) == (step->action == HUNT_RECV);
}

static void meet_everyone(void)
{
	for (uint32_t node = 0; node < board->node_count; node++)
		if (node != self)
			contact_meet(node);
}

/* Makes progress until there is something to do. False if the step is to be left out. */
static bool prepare(const struct hunt_step *step)
{
	const uint64_t end_ns = srdlab_sched_now_ns() + (step->time_ns ?: PATIENCE_NS);

	switch (step->action) {
	case HUNT_WAIT:
	case HUNT_POLL:
		while (srdlab_sched_now_ns() < end_ns && (step->action == HUNT_POLL || operations[step->subject].open))
			progress();
		return false;
	case HUNT_SLEEP:
		while (srdlab_sched_now_ns() < end_ns)
			srdlab_sched_yield();
		return false;
	case HUNT_FORGET:
		while (srdlab_sched_now_ns() < end_ns && !step->reckless && !is_calm_with(step->peer))
			progress();
		return own.contacts[step->peer].life && (step->reckless || is_calm_with(step->peer));
	case HUNT_MEET:
		return own.contacts[step->peer].life != board->nodes[step->peer].life;
	case HUNT_CLOSE_MR:
		return operations[step->subject].local.mr || operations[step->subject].target.mr;
	case HUNT_FAULT:
		return board->phase == HUNT_FAULTY;
	default:
		return step->action > HUNT_RECV || is_postable(step);
	}
}

static void perform(uint16_t index)
{
	const struct hunt_step *step = &board->steps[index];

	if (step->action <= HUNT_RECV) {
		operation_post(index, step->more && another_follows(index));
		return;
	}
	record((struct hunt_event){ .kind = HUNT_BEGAN, .step = index });
	switch (step->action) {
	case HUNT_CANCEL:
		return operation_cancel(step->subject);
	case HUNT_FAULT:
		srdlab_fault_add(fabric, &step->fault);
		return;
	case HUNT_RELEASE:
		return srdlab_fault_release(fabric);
	case HUNT_FORGET:
		return contact_forget(step->peer);
	case HUNT_MEET:
		return contact_meet(step->peer);
	case HUNT_CLOSE_MR:
		return operation_close_mr(step->subject);
	case HUNT_REOPEN:
		endpoint_close();
		operations_drop();
		endpoint_open();
		return meet_everyone();
	default:
		raise(SIGKILL);
	}
}

static void play(enum hunt_phase phase, uint32_t scripted)
{
	while (board->phase < phase)
		progress();
	for (uint32_t index = 0; index < scripted; index++) {
		if (board->steps[index].node != self || board->steps[index].phase != phase)
			continue;
		break_quiet();
		if (prepare(&board->steps[index])) {
			perform(index);
			srdlab_sched_yield();
		}
	}
	for (uint32_t index = 0; phase == HUNT_TIDYING && index < board->step_count; index++)
		if (board->steps[index].action == HUNT_RECV)
			operation_cancel(index);
	board->nodes[self].has_steps = false;
}

static void record_leak(const char *what, uint32_t count)
{
	struct hunt_event event = { .kind = HUNT_LEAKED, .step = HUNT_NONE, .length = count };

	snprintf(event.call, sizeof(event.call), "%s", what);
	if (count)
		record(event);
}

static void close_everything(void)
{
	struct srdlab_object_counts left;

	counters_record();
	endpoint_close();
	operations_drop();
	operations_audit();
	/* Closing the domain may close the card, which would hide these. Only a cache of regions may last until then.
	 */
	left = srdlab_sched_count_objects();
	record_leak("an address handle", left.ahs);
	record_leak("a completion queue", left.cqs);
	record_leak("a queue pair", left.qps);
	domain_close();
	record_leak("a memory region", srdlab_sched_count_objects().mrs);
	record((struct hunt_event){ .kind = HUNT_FINISHED, .step = HUNT_NONE });
}

/* Waits for the others to get as far. If one never will, there is no run. */
static void reach(enum hunt_readiness readiness)
{
	board->nodes[self].readiness = readiness;
	for (uint32_t node = 0; node < board->node_count; node++) {
		while (board->nodes[node].readiness < readiness) {
			if (!srdlab_sched_node_alive(node))
				_exit(0);
			break_quiet();
			srdlab_sched_yield();
		}
	}
}

int main(int argc, char **argv)
{
	const char *node = getenv("SRDLAB_NODE");
	uint32_t scripted;

	board = argc == 2 && node ? mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED,
					 (int)strtol(argv[1], NULL, 10), 0) :
				    MAP_FAILED;
	if (board == MAP_FAILED) {
		fputs("srdlab-hunt-driver: this is a part of `srdlab hunt`\n", stderr);
		return 2;
	}
	self = strtoul(node, NULL, 10);
	scripted = board->step_count;
	crashes_report();
	libfabric_load();
	fabric = srdlab_sched_join(on_turn);
	if (!fabric) {
		perror("srdlab-hunt-driver: cannot join the run");
		return 1;
	}

	domain_open();
	steps_keep_to_limits();
	reach(HUNT_HAS_DOMAIN);
	targets_offer();
	endpoint_open();
	reach(HUNT_HAS_ENDPOINT);
	meet_everyone();

	play(HUNT_FAULTY, scripted);
	for (enum hunt_phase phase = HUNT_FAREWELL; phase <= HUNT_CLOSING; phase++)
		play(phase, scripted);
	close_everything();
	/* Destructors would run with no turn to take. */
	_exit(0);
}
