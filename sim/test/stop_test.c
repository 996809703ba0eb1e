/* A process is stopped at each instruction of the card's work in turn. The others go on, and nothing is lost or
 * repeated. */
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include "device/bounce.h"
#include "device/inbox_lock.h"
#include "test/bench.h"

/* Reaching an instruction takes a step for each one before it, so a long path is stopped only at every few. */
#define STEP_BUDGET 300000
#define SMALL 64
#define MESSAGES_PER_LAP (SEGMENT_SIZE / BENCH_SLOT_SIZE)
#define PARENT 'p'
#define CHILD 'c'

/* What the child does between its two stops, and what the parent does around that. */
struct scenario {
	void (*prepare)(struct bench *bench);
	void (*post)(struct bench *bench);
	void (*interrupt)(struct bench *bench, pid_t child);
};

static struct {
	uint64_t by_parent, by_child, breaks;
	uint16_t next_id;
} received;

static int wait_for(pid_t child)
{
	int status;

	assert_int_equal(waitpid(child, &status, 0), child);
	return status;
}

/* The child exits with the status of its work request. */
static pid_t start_child(struct bench *bench, const struct scenario *scenario)
{
	struct side *side = &bench->sides[0];
	const struct cqe *cqe;
	const pid_t child = fork();

	if (child)
		return child;
	if (ptrace(PTRACE_TRACEME, 0, NULL, NULL))
		_exit(errno);
	side_open(side, bench->fabric, 0);
	memset(side->memory[0], CHILD, BENCH_SLOT_SIZE);
	scenario->post(bench);
	raise(SIGSTOP);
	sim_engine_process_sq(&side->engine, side->qp);
	kill(getpid(), SIGUSR1);
	while (!(cqe = side_next_completion(side)))
		sim_engine_step(&side->engine);
	_exit(cqe->status);
}

/* Returns how many steps it has taken, which is fewer if the child has got to its second stop. */
static size_t step(pid_t child, size_t count)
{
	if (!WIFSTOPPED(wait_for(child))) {
		print_message("needs ptrace\n");
		skip();
	}
	for (size_t steps = 0; steps < count; steps++) {
		assert_int_equal(ptrace(PTRACE_SINGLESTEP, child, NULL, NULL), 0);
		if (WSTOPSIG(wait_for(child)) != SIGTRAP)
			return steps;
	}
	return count;
}

static enum status resume(pid_t child)
{
	int status;

	do
		assert_int_equal(ptrace(PTRACE_CONT, child, NULL, NULL), 0);
	while (WIFSTOPPED(status = wait_for(child)) && WSTOPSIG(status) == SIGUSR1);
	assert_true(WIFEXITED(status));
	return WEXITSTATUS(status);
}

static void at_each_instruction(struct bench *bench, const struct scenario *scenario)
{
	size_t length = 0;

	bench_need_robust_lists();
	memset(&received, 0, sizeof(received));
	memset(bench->sides[0].memory[0], PARENT, BENCH_SLOT_SIZE);
	for (int id = 0; id < BENCH_DEPTH; id++)
		side_post_receive(&bench->sides[1], id);
	/* The first round measures the path. */
	for (size_t stop = 0; !length || stop < length; stop += length * length / 2 / STEP_BUDGET + 1) {
		size_t steps;
		pid_t child;

		if (scenario->prepare)
			scenario->prepare(bench);
		child = start_child(bench, scenario);
		steps = step(child, length ? stop : SIZE_MAX);
		length = length ?: steps;
		scenario->interrupt(bench, child);
	}
}

/* Receives complete in the order of their posting, each with one sender's bytes. */
static void receive_all(struct side *receiver)
{
	sim_engine_step(&receiver->engine);
	for (const struct cqe *cqe; (cqe = side_next_completion(receiver));) {
		uint8_t *bytes = receiver->memory[cqe->id];

		assert_int_equal(cqe->status, STATUS_OK);
		assert_int_equal(cqe->id, received.next_id++ % BENCH_DEPTH);
		assert_true(bytes[0] == PARENT || bytes[0] == CHILD);
		assert_int_equal(memcmp(bytes, bytes + 1, cqe->length - 1), 0);
		++*(bytes[0] == PARENT ? &received.by_parent : &received.by_child);
		memset(bytes, 0, cqe->length);
		side_post_receive(receiver, cqe->id);
	}
}

static uint32_t segment_at_head(const struct bench *bench)
{
	return sim_inbox_segment_of(bench->sides[1].engine.inbox->head);
}

static void send_at_once(struct bench *bench, uint32_t length)
{
	const uint64_t before = received.by_parent;

	side_post_send(&bench->sides[0], 0, length);
	sim_engine_step(&bench->sides[0].engine);
	side_expect_completion(&bench->sides[0], 0, STATUS_OK);
	receive_all(&bench->sides[1]);
	assert_int_equal(received.by_parent, before + 1);
}

static void send_laps(struct bench *bench, int laps)
{
	for (int i = 0; i < laps * MESSAGES_PER_LAP; i++)
		send_at_once(bench, BENCH_SLOT_SIZE);
}

/* The inbox comes back to its own segment and goes round it, unless the child's hazard keeps it out. */
static void others_go_on(struct bench *bench)
{
	const uint32_t before = segment_at_head(bench);

	send_at_once(bench, SMALL);
	received.breaks += segment_at_head(bench) != before;
	send_laps(bench, 2);
}

static void post_send(struct bench *bench)
{
	side_post_send(&bench->sides[0], 0, SMALL);
}

/* Late writes must not hit a message that is staged. */
static void continue_child(struct bench *bench, pid_t child)
{
	const uint64_t by_child = received.by_child;
	uint64_t by_parent;

	others_go_on(bench);
	by_parent = received.by_parent;
	for (int i = 0; i < MESSAGES_PER_LAP / 2; i++)
		side_post_send(&bench->sides[0], 0, BENCH_SLOT_SIZE);
	sim_engine_step(&bench->sides[0].engine);
	assert_int_equal(resume(child), STATUS_OK);
	receive_all(&bench->sides[1]);
	for (int i = 0; i < MESSAGES_PER_LAP / 2; i++)
		side_expect_completion(&bench->sides[0], 0, STATUS_OK);
	assert_int_equal(received.by_parent, by_parent + MESSAGES_PER_LAP / 2);
	assert_int_equal(received.by_child, by_child + 1);
	assert_int_equal(sim_counter_value(bench->fabric->model, bench->sides[1].qp->card, COUNTER_rx_pkts),
			 received.by_parent + received.by_child);
	send_laps(bench, 1);
}

static void kill_child(struct bench *bench, pid_t child)
{
	const uint64_t by_child = received.by_child;

	kill(child, SIGKILL);
	wait_for(child);
	others_go_on(bench);
	assert_in_range(received.by_child, by_child, by_child + 1);
}

static void check_senders(void **state, void (*prepare)(struct bench *), void (*interrupt)(struct bench *, pid_t))
{
	struct bench *bench = *state;

	at_each_instruction(bench, &(struct scenario){ prepare, post_send, interrupt });
	assert_true(received.breaks > 0);
	assert_true(received.by_child > 0);
	assert_int_equal(bench->fabric->model->misuse_count, 0);
	send_laps(bench, 2);
	assert_true(segment_at_head(bench) < MAX_PROCESSES);
}

static void stopped_sender_holds_up_no_other(void **state)
{
	check_senders(state, NULL, continue_child);
}

static void killed_sender_holds_up_no_other(void **state)
{
	check_senders(state, NULL, kill_child);
}

static void fill_segment(struct bench *bench)
{
	const struct inbox *inbox = bench->sides[1].engine.inbox;

	for (uint64_t left; (left = SEGMENT_SIZE - inbox->head % SEGMENT_SIZE) > 2 * INBOX_ALIGNMENT;)
		send_at_once(bench, left > 2 * BENCH_SLOT_SIZE ? BENCH_SLOT_SIZE : 1);
}

static void sender_may_stop_in_a_jump(void **state)
{
	check_senders(state, fill_segment, continue_child);
}

/* As a sender that has died. */
static void leave_locked(struct bench *bench)
{
	struct engine *holder = &bench->sides[1].engine;

	assert_non_null(sim_inbox_reserve(holder, holder->inbox, 0));
	sim_hazard_clear(&holder->self->hazard);
}

/* The receiver clears a spare segment when it leaves it. */
static void fill_spare(struct bench *bench)
{
	leave_locked(bench);
	send_at_once(bench, SMALL);
	assert_true(segment_at_head(bench) >= MAX_PROCESSES);
	fill_segment(bench);
}

static void kill_child_and_receive(struct bench *bench, pid_t child)
{
	kill(child, SIGKILL);
	waitid(P_PID, child, &(siginfo_t){ 0 }, WEXITED | WNOWAIT);
	receive_all(&bench->sides[1]);
	kill_child(bench, child);
}

static void sender_may_die_in_a_jump_that_the_receiver_takes(void **state)
{
	check_senders(state, fill_spare, kill_child_and_receive);
}

static void sender_may_stop_while_it_breaks_a_lock(void **state)
{
	check_senders(state, leave_locked, continue_child);
}

static void lock_is_broken_only_after_a_while(void **state)
{
	struct bench *bench = *state;
	struct side *sender = &bench->sides[0];
	struct fabric *fabric = sender->engine.fabric;
	uint64_t start_ns;

	fabric->virtual_clock = false;
	start_ns = sim_fabric_now_ns(fabric);
	leave_locked(bench);
	side_post_receive(&bench->sides[1], 0);
	side_post_send(sender, 0, SMALL);
	while (!side_next_completion(sender))
		sim_engine_step(&sender->engine);
	assert_true(sim_fabric_now_ns(fabric) - start_ns >= SPARE_PATIENCE_NS);

	/* The owner breaks it too, and so does not wait for the holder. */
	leave_locked(bench);
	sim_mr_destroy(&bench->sides[1].engine, bench->sides[1].qp->card, bench->sides[1].mr);
	assert_true(sim_fabric_now_ns(fabric) - start_ns >= 2 * SPARE_PATIENCE_NS);
	side_expect_completion(&bench->sides[1], 0, STATUS_OK);
}

/* The successor has the same process number, QP number and Q_Key. */
static void replace_receiver(struct bench *bench, pid_t child)
{
	struct side *receiver = &bench->sides[1];
	const uint64_t by_child = received.by_child;
	enum status status;

	sim_process_unlock_slot(receiver->engine.self);
	side_open(receiver, bench->fabric, 1);
	received.next_id = 0;
	for (int id = 0; id < BENCH_DEPTH; id++)
		side_post_receive(receiver, id);
	received.breaks += segment_at_head(bench) >= MAX_PROCESSES;
	status = resume(child);
	assert_true(status == STATUS_OK || status == STATUS_BAD_DEST_QP);
	send_laps(bench, 1);
	assert_in_range(received.by_child, by_child, by_child + (status == STATUS_OK));
}

static void stopped_sender_takes_nothing_of_the_receivers_successor(void **state)
{
	check_senders(state, NULL, replace_receiver);
}

static void post_write(struct bench *bench)
{
	side_post_rdma(&bench->sides[0], &bench->sides[1], WIRE_WRITE, 0, SMALL);
}

static void deregister(struct bench *bench, pid_t child)
{
	struct side *target = &bench->sides[1];
	struct model *model = bench->fabric->model;
	struct card *card = target->qp->card;
	const struct mr old = *target->mr;
	const struct mr_range range = { old.iova, old.length, old.address, .access = old.access };
	bool was_written;

	received.breaks += sim_hazard_is_within(&model->fabric, target->mr, sizeof(old));
	sim_mr_destroy(&target->engine, card, target->mr);
	was_written = target->memory[0][0] == CHILD;
	memset(target->memory[0], 0, SMALL);
	assert_int_equal(resume(child), was_written ? STATUS_OK : STATUS_BAD_ADDRESS);
	assert_int_equal(target->memory[0][0], 0);
	received.by_child += was_written;
	assert_int_equal(sim_mr_create(&target->engine, sim_object_find(model, card, OBJECT_CONTEXT, old.obj.context),
				       sim_object_find(model, card, OBJECT_PD, old.obj.pd & UINT16_MAX), &range,
				       &target->mr),
			 0);
}

static void stopped_initiator_holds_up_no_deregistration(void **state)
{
	/* Under Yama, a child may otherwise not write to its parent. */
	prctl(PR_SET_PTRACER, getpid());
	at_each_instruction(*state, &(struct scenario){ NULL, post_write, deregister });
	assert_true(received.breaks > 0);
	assert_true(received.by_child > 0);
}

/* The second round is for a system that makes the target copy RDMA. */
static void run_both(struct bench *bench)
{
	for (int round = 0; round < 2; round++) {
		sim_engine_step(&bench->sides[0].engine);
		sim_engine_step(&bench->sides[1].engine);
	}
}

static void freeze_holds_up_only_its_own_mrs(void **state)
{
	struct bench *bench = *state;
	struct side *sender = &bench->sides[0], *receiver = &bench->sides[1];

	sim_pages_pin(&receiver->engine, receiver->mr);
	for (int is_in_mr = 0; is_in_mr < 2; is_in_mr++) {
		const uint64_t start = is_in_mr ? (uintptr_t)receiver->memory : 0;

		side_post_receive(receiver, 1);
		sim_pages_freeze(&receiver->engine, start, start + 1);
		side_post_send(sender, 1, SMALL);
		side_post_rdma(sender, receiver, WIRE_WRITE, 0, SMALL);
		run_both(bench);
		if (is_in_mr) {
			assert_null(side_next_completion(sender));
			sim_pages_thaw(&receiver->engine);
			run_both(bench);
		}
		side_expect_completion(sender, 1, STATUS_OK);
		side_expect_completion(sender, 0, STATUS_OK);
		if (!is_in_mr)
			sim_pages_thaw(&receiver->engine);
	}
}

static void stopped_target_holds_up_no_other_targets_chunks(void **state)
{
	struct bench *bench = *state;
	struct engine *engine = &bench->sides[0].engine;
	struct work_request stuck = { 0 }, behind = { 0 }, other = { 0 };
	struct bounce *own;

	assert_true(sim_bounce_take(engine, &stuck, 2));
	own = stuck.bounce;
	assert_false(sim_bounce_take(engine, &other, 3));
	srdlab_advance_clock(bench->fabric, SPARE_PATIENCE_NS);
	assert_false(sim_bounce_take(engine, &behind, 2));
	assert_true(sim_bounce_take(engine, &other, 3));
	assert_ptr_not_equal(other.bounce, own);
	sim_bounce_release(engine, &other);

	/* The target has stopped inside the copy of a chunk that is then given up. */
	sim_hazard_set(engine->fabric, &bench->sides[1].engine.self->hazard, own);
	sim_bounce_release(engine, &stuck);
	assert_true(sim_bounce_take(engine, &other, 3));
	assert_ptr_not_equal(other.bounce, own);
	sim_bounce_release(engine, &other);
	sim_hazard_clear(&bench->sides[1].engine.self->hazard);
	assert_true(sim_bounce_take(engine, &other, 3));
	assert_ptr_equal(other.bounce, own);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_BENCH(stopped_sender_holds_up_no_other),
		ON_BENCH(killed_sender_holds_up_no_other),
		ON_BENCH(sender_may_stop_in_a_jump),
		ON_BENCH(sender_may_die_in_a_jump_that_the_receiver_takes),
		ON_BENCH(sender_may_stop_while_it_breaks_a_lock),
		ON_BENCH(lock_is_broken_only_after_a_while),
		ON_BENCH(stopped_sender_takes_nothing_of_the_receivers_successor),
		ON_BENCH(stopped_initiator_holds_up_no_deregistration),
		ON_BENCH(freeze_holds_up_only_its_own_mrs),
		ON_BENCH(stopped_target_holds_up_no_other_targets_chunks),
	};
	cpu_set_t one = { 0 };

	/* A step is several times faster if it wakes no other core. */
	CPU_SET(sched_getcpu(), &one);
	sched_setaffinity(0, sizeof(one), &one);
	return cmocka_run_group_tests(tests, NULL, NULL);
}
