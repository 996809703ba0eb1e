/* srdlab-hunt-driver FD NODE: runs that node's steps, phase by phase. FD is the descriptor of the shared state. */
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "driver.h"

/* A run is quiet after this long without progress, which is longer than any timer of a provider or the card. */
#define QUIET_NS (20000 * NS_PER_MS)
/* A loop that keeps the wire busy stops time from leaping, so this many yields without progress are quiet too. */
#define QUIET_YIELDS 10000
/* Less traffic than this may be only probes and handshakes. */
#define MIN_PROGRESS_BYTES 4096
#define DEFAULT_WAIT_NS (20 * NS_PER_MS)

struct hunt_shared_state *hunt_shared;
uint16_t hunt_self;
struct srdlab_fabric *hunt_fabric;
static char latest_call[sizeof(hunt_shared->nodes->call)];

static void note_progress(void)
{
	hunt_shared->quiet_since_ns = srdlab_sched_now_ns();
	hunt_shared->quiet_yields = 0;
	srdlab_sched_note_progress();
}

void hunt_append(struct hunt_event event)
{
	/* Only a provider that repeats completions without end fills the log, and the checker reports that. */
	if (hunt_shared->event_count == HUNT_MAX_EVENTS)
		_exit(0);
	event.node = hunt_self;
	event.phase = hunt_shared->phase;
	for (uint32_t node = 0; node < hunt_shared->node_count; node++)
		event.generations[node] = hunt_res.av_entries[node].ep_generation;
	event.generations[hunt_self] = hunt_shared->nodes[hunt_self].ep_generation;
	hunt_shared->events[hunt_shared->event_count++] = event;
}

void hunt_record(struct hunt_event event)
{
	hunt_append(event);
	note_progress();
}

void hunt_fail(enum hunt_event_kind kind, int error)
{
	struct hunt_event event = { .kind = kind, .step = HUNT_NONE, .error = error };

	memcpy(event.call, latest_call, sizeof(event.call));
	hunt_record(event);
	_exit(0);
}

void hunt_call_begin(const char *name)
{
	strncpy(latest_call, name, sizeof(latest_call) - 1);
	memcpy(hunt_shared->nodes[hunt_self].call, latest_call, sizeof(latest_call));
}

ssize_t hunt_call_end(ssize_t result)
{
	hunt_shared->nodes[hunt_self].call[0] = '\0';
	return result;
}

void hunt_call_end_or_fail(ssize_t result)
{
	if (hunt_call_end(result) < 0)
		hunt_fail(HUNT_EVENT_CALL_FAILED, (int)-result);
}

/* Whether the cards have delivered MIN_PROGRESS_BYTES since the last call that returned true. */
static bool data_has_moved(void)
{
	const uint64_t bytes = srdlab_sched_bytes_delivered();

	if (bytes - hunt_shared->bytes_seen < MIN_PROGRESS_BYTES)
		return false;
	hunt_shared->bytes_seen = bytes;
	return true;
}

static bool is_quiet(uint64_t periods)
{
	return srdlab_sched_now_ns() - hunt_shared->quiet_since_ns > periods * QUIET_NS ||
	       hunt_shared->quiet_yields > periods * QUIET_YIELDS;
}

bool hunt_is_stuck(void)
{
	return hunt_shared->phase > HUNT_PHASE_FAULTY && is_quiet(1);
}

static bool steps_are_left(void)
{
	for (uint32_t node = 0; node < hunt_shared->node_count; node++)
		if (hunt_shared->nodes[node].has_steps && srdlab_sched_rank_alive(node))
			return true;
	return false;
}

static void enter_next_phase(void)
{
	for (int id = 1; srdlab_fault_get(hunt_fabric, id, &(struct srdlab_fault_state){ 0 }) == 0; id++)
		srdlab_fault_remove(hunt_fabric, id);
	hunt_shared->phase++;
	for (uint32_t node = 0; node < hunt_shared->node_count; node++)
		hunt_shared->nodes[node].has_steps |= hunt_shared->phase > HUNT_PHASE_HEALED;
	note_progress();
}

static void on_scheduled(void)
{
	static uint64_t polls_inside;

	hunt_spin_timer_restart();
	hunt_device_errors_check();
	hunt_shared->quiet_yields++;
	if (data_has_moved())
		note_progress();
	polls_inside = hunt_shared->nodes[hunt_self].call[0] ? polls_inside + 1 : 0;
	if (hunt_shared->phase > HUNT_PHASE_FAULTY && is_quiet(2) && polls_inside > 16)
		hunt_fail(HUNT_EVENT_CALL_HUNG, 0);
	if (hunt_shared->phase < HUNT_PHASE_CLOSING && is_quiet(1) &&
	    (hunt_shared->phase == HUNT_PHASE_FAULTY || !steps_are_left()))
		enter_next_phase();
}

/* Posts a receive for any message once the previous one has completed. After a refusal, posts no more. */
static void keep_wildcard_recv_posted(bool tagged)
{
	static uint16_t latest[2];
	static uint32_t posted_on[2]; /* the endpoint's generation */
	const uint32_t ep_generation = hunt_shared->nodes[hunt_self].ep_generation;

	if (posted_on[tagged] == ep_generation &&
	    (hunt_ops[latest[tagged]].outstanding || !hunt_ops[latest[tagged]].local.poisoned))
		return;
	if (hunt_shared->step_count == HUNT_MAX_STEPS)
		return;
	posted_on[tagged] = ep_generation;
	latest[tagged] = hunt_shared->step_count++;
	hunt_shared->steps[latest[tagged]] = (struct hunt_step){
		.action = HUNT_ACTION_RECV,
		.node = hunt_self,
		.peer = HUNT_NONE,
		.of_index = HUNT_NONE,
		.completion = true,
		.size = hunt_shared->largest_message,
		.pieces = 1,
		.tagged = tagged,
		.ignore = tagged ? UINT64_MAX : 0,
	};
	hunt_op_post(latest[tagged], false);
}

void hunt_progress(void)
{
	hunt_cq_drain();
	hunt_injects_poll();
	if (hunt_stats_update())
		note_progress();
	if (hunt_shared->phase == HUNT_PHASE_HEALED || hunt_shared->phase == HUNT_PHASE_PINGING) {
		keep_wildcard_recv_posted(false);
		if (!hunt_shared->direct)
			keep_wildcard_recv_posted(true);
	}
	srdlab_sched_yield();
}

static bool is_idle_with(uint16_t peer)
{
	const struct hunt_node *ours = &hunt_shared->nodes[hunt_self], *theirs = &hunt_shared->nodes[peer];

	return !ours->outstanding_with[peer] && !theirs->outstanding_with[hunt_self] && !ours->unreceived &&
	       !theirs->unreceived;
}

static bool is_postable(const struct hunt_step *step)
{
	return step->action <= HUNT_ACTION_RECV &&
	       (step->peer == HUNT_NONE || hunt_res.av_entries[step->peer].ep_generation);
}

/* FI_MORE promises another post to the same queue, so the node's very next step must be such a post. */
static bool next_step_continues_batch(uint16_t index)
{
	const struct hunt_step *step = &hunt_shared->steps[index], *next = step + 1;

	while (next < hunt_shared->steps + hunt_shared->step_count && next->node != hunt_self)
		next++;
	return next < hunt_shared->steps + hunt_shared->step_count && next->phase == step->phase && is_postable(next) &&
	       !is_peek(next) && (next->action == HUNT_ACTION_RECV) == (step->action == HUNT_ACTION_RECV);
}

static void insert_all_peers(void)
{
	for (uint32_t node = 0; node < hunt_shared->node_count; node++)
		if (node != hunt_self)
			hunt_av_insert(node);
}

/* Any other fault on the card's loopback would excuse the failure or the delay of operations that never went there. */
static bool suits_one_node(const struct srdlab_fault *fault)
{
	return fault->kind == SRDLAB_FAULT_MR_EXHAUSTED || fault->kind == SRDLAB_FAULT_REORDER ||
	       fault->kind == SRDLAB_FAULT_CHAOS || fault->kind == SRDLAB_FAULT_CORRUPT ||
	       fault->kind == SRDLAB_FAULT_NO_P2P;
}

/* Does the waiting that a step asks for. Returns whether anything is left for perform() to do. */
static bool prepare(const struct hunt_step *step)
{
	const uint64_t end_ns = srdlab_sched_now_ns() + (step->time_ns ?: DEFAULT_WAIT_NS);

	switch (step->action) {
	case HUNT_ACTION_WAIT:
	case HUNT_ACTION_POLL:
		while (srdlab_sched_now_ns() < end_ns &&
		       (step->action == HUNT_ACTION_POLL || hunt_ops[step->of_index].outstanding))
			hunt_progress();
		return false;
	case HUNT_ACTION_SLEEP:
		while (srdlab_sched_now_ns() < end_ns)
			srdlab_sched_yield();
		/* Or time would go on leaping, and the phase could end before the node has polled more than a few
		 * times. */
		note_progress();
		return false;
	case HUNT_ACTION_FORGET:
		while (srdlab_sched_now_ns() < end_ns && !step->reckless && !is_idle_with(step->peer))
			hunt_progress();
		return hunt_res.av_entries[step->peer].ep_generation && (step->reckless || is_idle_with(step->peer));
	case HUNT_ACTION_MEET:
		return hunt_res.av_entries[step->peer].ep_generation != hunt_shared->nodes[step->peer].ep_generation;
	case HUNT_ACTION_CLOSE_MR:
		return hunt_ops[step->of_index].local.mr || hunt_ops[step->of_index].target.mr;
	case HUNT_ACTION_FAULT:
		return hunt_shared->phase == HUNT_PHASE_FAULTY &&
		       (!hunt_shared->one_node || suits_one_node(&step->fault));
	default:
		return step->action > HUNT_ACTION_RECV || is_postable(step);
	}
}

static void perform(uint16_t index)
{
	const struct hunt_step *step = &hunt_shared->steps[index];

	if (step->action <= HUNT_ACTION_RECV) {
		hunt_op_post(index, step->more && next_step_continues_batch(index));
		return;
	}
	hunt_record((struct hunt_event){ .kind = HUNT_EVENT_STARTED, .step = index });
	switch (step->action) {
	case HUNT_ACTION_CANCEL:
		return hunt_op_cancel(step->of_index);
	case HUNT_ACTION_COUNT:
		return hunt_counters_record();
	case HUNT_ACTION_FAULT:
		srdlab_fault_add(hunt_fabric, &step->fault);
		return;
	case HUNT_ACTION_RELEASE:
		return srdlab_fault_release(hunt_fabric);
	case HUNT_ACTION_FORGET:
		return hunt_av_remove(step->peer);
	case HUNT_ACTION_MEET:
		return hunt_av_insert(step->peer);
	case HUNT_ACTION_CLOSE_MR:
		return hunt_op_close_mr(step->of_index);
	case HUNT_ACTION_REOPEN:
		hunt_ep_close();
		hunt_ops_discard();
		hunt_ep_open();
		return insert_all_peers();
	default:
		hunt_stats_update();
		hunt_targets_record();
		raise(SIGKILL);
	}
}

static void run_phase(enum hunt_phase phase, uint32_t planned)
{
	while (hunt_shared->phase < phase)
		hunt_progress();
	for (uint32_t index = 0; index < planned; index++) {
		if (hunt_shared->steps[index].node != hunt_self || hunt_shared->steps[index].phase != phase)
			continue;
		note_progress();
		if (prepare(&hunt_shared->steps[index])) {
			perform(index);
			srdlab_sched_yield();
		}
	}
	for (uint32_t index = 0; phase == HUNT_PHASE_CANCELLING && index < hunt_shared->step_count; index++)
		if (hunt_shared->steps[index].action == HUNT_ACTION_RECV)
			hunt_op_cancel(index);
	hunt_shared->nodes[hunt_self].has_steps = false;
}

static void record_leak(const char *what, uint32_t count)
{
	struct hunt_event event = { .kind = HUNT_EVENT_LEAK, .step = HUNT_NONE, .length = count };

	snprintf(event.call, sizeof(event.call), "%s", what);
	if (count)
		hunt_record(event);
}

static void close_everything(void)
{
	struct srdlab_object_counts left;

	hunt_counters_record();
	hunt_ep_close();
	hunt_ops_discard();
	hunt_targets_record();
	hunt_ops_check_memory();
	/* Closing the domain may close the card and hide leaks. Only cached MRs may last until the domain closes. */
	left = srdlab_sched_count_objects();
	record_leak("an address handle", left.ahs);
	record_leak("a completion queue", left.cqs);
	record_leak("a queue pair", left.qps);
	hunt_domain_close();
	record_leak("a memory region", srdlab_sched_count_objects().mrs);
	hunt_record((struct hunt_event){ .kind = HUNT_EVENT_FINISHED, .step = HUNT_NONE });
}

/* Waits until every node has set up as much. Exits if a node dies first, since the plan cannot run. */
static void setup_barrier(enum hunt_setup setup)
{
	hunt_shared->nodes[hunt_self].setup = setup;
	for (uint32_t node = 0; node < hunt_shared->node_count; node++) {
		while (hunt_shared->nodes[node].setup < setup) {
			if (!srdlab_sched_rank_alive(node))
				_exit(0);
			note_progress();
			srdlab_sched_yield();
		}
	}
}

int main(int argc, char **argv)
{
	uint32_t planned;

	hunt_shared = argc == 3 ? mmap(NULL, sizeof(*hunt_shared), PROT_READ | PROT_WRITE, MAP_SHARED,
				       (int)strtol(argv[1], NULL, 10), 0) :
				  MAP_FAILED;
	if (hunt_shared == MAP_FAILED) {
		fputs("srdlab-hunt-driver: this is a part of `srdlab hunt`\n", stderr);
		return 2;
	}
	hunt_self = strtoul(argv[2], NULL, 10);
	planned = hunt_shared->step_count;
	hunt_crash_handler_install();
	hunt_libfabric_load();
	hunt_fabric = srdlab_sched_join(hunt_self, hunt_shared->node_count, on_scheduled);
	if (!hunt_fabric) {
		perror("srdlab-hunt-driver: cannot join the run");
		return 1;
	}

	if (!hunt_shared->remote_copies)
		srdlab_sched_forbid_remote_copies();
	hunt_domain_open();
	hunt_steps_clamp_to_provider();
	setup_barrier(HUNT_SETUP_DOMAIN);
	hunt_targets_register();
	hunt_ep_open();
	setup_barrier(HUNT_SETUP_ENDPOINT);
	insert_all_peers();

	run_phase(HUNT_PHASE_FAULTY, planned);
	for (enum hunt_phase phase = HUNT_PHASE_PINGING; phase <= HUNT_PHASE_CLOSING; phase++)
		run_phase(phase, planned);
	close_everything();
	/* exit() would run the libraries' destructors outside the scheduler's control. */
	_exit(0);
}
