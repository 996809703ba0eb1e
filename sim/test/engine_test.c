/* What only a hand-driven engine can show: exact timing, staging, and what a death leaves behind. */
#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "test/bench.h"

#define SIDES(state) \
	struct bench *bench = *(state); \
	struct side *sender = &bench->sides[0], *receiver = &bench->sides[1]

/* Shows that nothing completes until exactly that much time has passed. */
static void pass_time(struct bench *bench, struct side *side, uint64_t time_ns)
{
	srdlab_advance_clock(bench->fabric, time_ns - 1);
	assert_false(sim_engine_step(&side->engine));
	assert_null(side_next_completion(side));
	srdlab_advance_clock(bench->fabric, 1);
	assert_true(sim_engine_step(&side->engine));
}

static void send_completes_before_the_receiver_runs(void **state)
{
	SIDES(state);

	memcpy(sender->memory[3], "staged", 7);
	side_post_receive(receiver, 5);
	side_post_send(sender, 3, 7);
	sim_engine_step(&sender->engine);
	side_expect_completion(sender, 3, STATUS_OK);
	assert_null(side_next_completion(receiver));

	memset(sender->memory[3], 0, 7);
	sim_engine_step(&receiver->engine);
	side_expect_completion(receiver, 5, STATUS_OK);
	assert_string_equal((char *)receiver->memory[5], "staged");
}

static void rnr_retries_are_spaced_by_the_clock(void **state)
{
	SIDES(state);

	side_post_send(sender, 0, 1);
	sim_engine_step(&sender->engine);
	pass_time(bench, sender, BENCH_RNR_DELAY_NS);
	pass_time(bench, sender, BENCH_RNR_DELAY_NS);
	side_expect_completion(sender, 0, STATUS_RNR);
	assert_false(sim_engine_step(&receiver->engine));
}

static void delay_and_partition_follow_the_clock(void **state)
{
	SIDES(state);
	struct srdlab_fault fault;

	srdlab_fault_init(&fault, SRDLAB_FAULT_DELAY);
	fault.time_ns = 777;
	assert_int_equal(srdlab_fault_add(bench->fabric, &fault), 1);
	srdlab_fault_init(&fault, SRDLAB_FAULT_PARTITION);
	assert_int_equal(srdlab_fault_add(bench->fabric, &fault), 2);

	side_post_send(sender, 0, 1);
	sim_engine_step(&sender->engine);
	pass_time(bench, sender, 777);
	pass_time(bench, sender, BENCH_TIMEOUT_NS);
	side_expect_completion(sender, 0, STATUS_UNREACHABLE);
	assert_false(sim_engine_step(&receiver->engine));
}

static void full_inbox_delays_and_keeps_order(void **state)
{
	SIDES(state);

	for (int id = 0; id < BENCH_DEPTH; id++) {
		side_post_receive(receiver, id);
		memset(sender->memory[id], id, BENCH_SLOT_SIZE);
		/* A small one would fit where a large one did not. */
		side_post_send(sender, id, id % 4 ? BENCH_SLOT_SIZE : 1);
	}
	sim_engine_step(&sender->engine);
	assert_true(sender->engine.waiting.occupied);
	while (sim_engine_step(&receiver->engine))
		sim_engine_step(&sender->engine);
	for (int id = 0; id < BENCH_DEPTH; id++) {
		side_expect_completion(sender, id, STATUS_OK);
		side_expect_completion(receiver, id, STATUS_OK);
		assert_memory_equal(receiver->memory[id], sender->memory[id], id % 4 ? BENCH_SLOT_SIZE : 1);
	}
}

static struct qp *add_idle_qp(struct side *side)
{
	const struct qp *busy = side->qp;
	const struct qp_config config = {
		.send_cq = busy->send_cq,
		.recv_cq = busy->recv_cq,
		.limits = busy->limits,
		.sq_ring_size = BENCH_DEPTH * WQE_SIZE,
		.rq_ring_size = BENCH_DEPTH * sizeof(struct rx_desc),
	};
	struct model *model = side->engine.model;
	struct qp *qp;

	assert_int_equal(
		sim_qp_create(&side->engine, sim_object_find(model, busy->card, OBJECT_CONTEXT, busy->obj.context),
			      sim_object_find(model, busy->card, OBJECT_PD, busy->obj.pd & UINT16_MAX), &config, &qp),
		0);
	return qp;
}

static int scans_until_sent(struct side *sender, struct side *receiver)
{
	int scans = 1;

	side_post_receive(receiver, 0);
	side_post_send(sender, 0, 1);
	while (!sim_engine_scan_sqs(&sender->engine))
		assert_in_range(++scans, 0, 100);
	side_expect_completion(sender, 0, STATUS_OK);
	return scans;
}

static void scans_visit_idle_sqs_in_turn_and_busy_ones_always(void **state)
{
	SIDES(state);
	struct qp *idle[] = { add_idle_qp(sender), add_idle_qp(sender), add_idle_qp(sender) };
	int slowest = 0;

	for (int pause = 5000; pause < 5008; pause++) {
		for (int i = 0; i < pause; i++)
			assert_false(sim_engine_scan_sqs(&sender->engine));
		const int scans = scans_until_sent(sender, receiver);

		slowest = MAX(slowest, scans);
		assert_int_equal(scans_until_sent(sender, receiver), 1);
	}
	assert_in_range(slowest, 2, 1 + ARRAY_SIZE(idle));

	for (size_t i = 0; i < ARRAY_SIZE(idle); i++) {
		sim_qp_destroy(&sender->engine, idle[i]);
		assert_int_equal(scans_until_sent(sender, receiver), 1);
	}
}

static void counters_outlive_the_qp(void **state)
{
	SIDES(state);
	const struct card *from = sender->qp->card, *to = receiver->qp->card;

	side_post_receive(receiver, 0);
	side_post_send(sender, 0, 77);
	sim_engine_step(&sender->engine);
	sim_qp_destroy(&sender->engine, sender->qp);
	sim_qp_destroy(&receiver->engine, receiver->qp);
	assert_int_equal(sim_counter_value(bench->fabric->model, from, COUNTER_send_bytes), 77);
	assert_int_equal(sim_counter_value(bench->fabric->model, to, COUNTER_recv_bytes), 77);
	assert_int_equal(sim_counter_value(bench->fabric->model, to, COUNTER_rx_pkts), 1);
}

static void in_dying_process(struct bench *bench, void (*act)(struct bench *bench))
{
	pid_t child;
	int status;

	bench_need_robust_lists();
	child = fork();
	if (!child) {
		act(bench);
		_exit(0);
	}
	assert_int_equal(waitpid(child, &status, 0), child);
	assert_int_equal(status, 0);
}

static void claim_without_publishing(struct bench *bench)
{
	struct side *side = &bench->sides[0];

	side_open(side, bench->fabric, 0);
	while (sim_object_claim(&side->engine, side->qp->card, OBJECT_MR, NULL))
		;
}

static void half_made_objects_are_reaped(void **state)
{
	struct bench *bench = *state;
	struct side *side = &bench->sides[0];
	int claimed = 0;

	in_dying_process(bench, claim_without_publishing);
	while (sim_object_claim(&side->engine, side->qp->card, OBJECT_MR, NULL))
		claimed++;
	assert_int_equal(claimed, side->qp->card->profile.max_mr - 1);
}

static void providers_arming_survives_its_next_doorbell(void **state)
{
	SIDES(state);
	struct cq *cq = sender->qp->send_cq;
	struct pollfd event = { .events = POLLIN };
	int channel[2];

	assert_int_equal(socketpair(AF_UNIX, SOCK_STREAM, 0, channel), 0);
	event.fd = cq->channel_fd = channel[0];
	cq->event_fd = channel[1];
	cq->read_by_provider = true;
	/* Reading a CQE rings the doorbell. That is taken for an arming only if the program goes to sleep. */
	for (int id = 0; id < 3; id++) {
		side_post_receive(receiver, id);
		side_post_send(sender, id, 1);
		sim_engine_step(&sender->engine);
		assert_int_equal(poll(&event, 1, 0), id == 2);
		sim_cq_begin_provider_wait(&sender->engine);
		side_expect_completion(sender, id, STATUS_OK);
		sim_cq_end_provider_wait(&sender->engine, id == 1);
	}
	close(channel[0]);
	close(channel[1]);
}

static void control_api_refuses_nonsense(void **state)
{
	struct bench *bench = *state;
	struct srdlab_fault_state fault_state;
	struct srdlab_fabric *other;
	struct srdlab_fault fault;

	assert_int_equal(srdlab_create(&(struct srdlab_config){ .nodes = 1, .nics = 1 }, &other), -EINVAL);
	assert_int_equal(srdlab_open("/dev/zero", &other), -EPROTO);
	srdlab_fault_init(&fault, SRDLAB_FAULT_ERROR);
	assert_int_equal(srdlab_fault_add(bench->fabric, &fault), -EINVAL);
	srdlab_fault_init(&fault, SRDLAB_FAULT_RNR);
	fault.to = 2;
	assert_int_equal(srdlab_fault_add(bench->fabric, &fault), -EINVAL);
	assert_int_equal(srdlab_fault_remove(bench->fabric, 1), -ENOENT);
	assert_int_equal(srdlab_fault_get(bench->fabric, 0, &fault_state), -ENOENT);

	fault.to = 1;
	for (int id = 1; id <= SRDLAB_MAX_FAULTS; id++)
		assert_int_equal(srdlab_fault_add(bench->fabric, &fault), id);
	assert_int_equal(srdlab_fault_add(bench->fabric, &fault), -ENOSPC);
}

/* Polls as the hooks do. Returns how many of the polls needed the engine. */
static int scans_in(struct engine *engine, int polls)
{
	int scans = 0;

	while (polls--) {
		if (sim_engine_may_have_wqes(engine)) {
			sim_engine_scan_sqs(engine);
			scans++;
		}
	}
	return scans;
}

static void doorbells_show_without_the_lock(void **state)
{
	SIDES(state);
	struct engine *engine = &sender->engine;
	struct qp *idle[3 * MAX_WATCHED_SQS];

	assert_int_equal(scans_in(engine, 10), 10);
	engine->fabric->virtual_clock = false;
	for (size_t i = 0; i < ARRAY_SIZE(idle); i++) {
		idle[i] = add_idle_qp(sender);
		assert_int_equal(scans_in(engine, 10), i + 2 <= MAX_WATCHED_SQS ? 0 : 10);
	}
	scans_in(engine, 2000);
	assert_int_equal(scans_in(engine, 800), 100);

	/* An idle queue is found within about a poll for each QP, and a busy one at once. */
	for (int id = 0; id < 2; id++) {
		side_post_receive(receiver, id);
		side_post_send(sender, id, 1);
		scans_in(engine, id ? 1 : 2 * ARRAY_SIZE(idle));
		side_expect_completion(sender, id, STATUS_OK);
	}
	assert_int_equal(scans_in(engine, 800), 100);

	for (size_t i = 0; i < ARRAY_SIZE(idle); i++)
		sim_qp_destroy(engine, idle[i]);
	assert_int_equal(scans_in(engine, 10), 0);
}

static void post_numbered(struct side *sender, struct side *receiver)
{
	for (int id = 0; id < BENCH_DEPTH; id++) {
		memset(sender->memory[id], id + 1, BENCH_SLOT_SIZE);
		side_post_receive(receiver, id);
		side_post_send(sender, id, BENCH_SLOT_SIZE);
	}
	sim_engine_step(&sender->engine);
}

static int spare_segments_in_use(const struct bench *bench)
{
	int count = 0;

	for (size_t i = 0; i < SPARE_SEGMENTS; i++)
		count += !!bench->fabric->model->spare_holders[i];
	return count;
}

/* The receiver's engine does not run, as if its process were stopped. */
static void fill_past_the_own_segment(struct bench *bench)
{
	struct side *sender = &bench->sides[0];

	post_numbered(sender, &bench->sides[1]);
	assert_true(sender->engine.waiting.occupied);
	assert_int_equal(spare_segments_in_use(bench), 0);
	srdlab_advance_clock(bench->fabric, NS_PER_S);
	sim_engine_step(&sender->engine);
	for (int id = 0; id < BENCH_DEPTH; id++)
		side_expect_completion(sender, id, STATUS_OK);
	assert_int_equal(spare_segments_in_use(bench), 2);
}

static void stopped_receiver_takes_a_message_for_each_receive(void **state)
{
	SIDES(state);

	/* Each round starts at another place in a segment. */
	for (int round = 0; round < 5; round++) {
		memset(receiver->memory, 0, sizeof(receiver->memory));
		fill_past_the_own_segment(bench);
		assert_true(sim_inbox_overlaps(bench->fabric->model, receiver->engine.inbox,
					       (uintptr_t)receiver->memory[BENCH_DEPTH - 1], 1));
		assert_true(sim_engine_drain_inbox(&receiver->engine));
		for (int id = 0; id < BENCH_DEPTH; id++)
			side_expect_completion(receiver, id, STATUS_OK);
		assert_memory_equal(receiver->memory, sender->memory, sizeof(sender->memory));

		for (int id = 0; id < BENCH_DEPTH / 2 + 7 * round; id++) {
			side_post_receive(receiver, id);
			side_post_send(sender, id, BENCH_SLOT_SIZE);
			sim_engine_step(&sender->engine);
			sim_engine_step(&receiver->engine);
			side_expect_completion(sender, id, STATUS_OK);
			side_expect_completion(receiver, id, STATUS_OK);
		}
		assert_int_equal(spare_segments_in_use(bench), 0);
	}
}

static void dead_receiver_gives_its_spare_segments_back(void **state)
{
	struct bench *bench = *state;
	struct engine *engine = &bench->sides[1].engine;

	fill_past_the_own_segment(bench);
	sim_process_unlock_slot(engine->self);
	side_open(&bench->sides[1], bench->fabric, 1);
	assert_int_equal(spare_segments_in_use(bench), 0);
	assert_false(sim_engine_drain_inbox(engine));
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_BENCH(send_completes_before_the_receiver_runs),
		ON_BENCH(rnr_retries_are_spaced_by_the_clock),
		ON_BENCH(delay_and_partition_follow_the_clock),
		ON_BENCH(full_inbox_delays_and_keeps_order),
		ON_BENCH(stopped_receiver_takes_a_message_for_each_receive),
		ON_BENCH(dead_receiver_gives_its_spare_segments_back),
		ON_BENCH(scans_visit_idle_sqs_in_turn_and_busy_ones_always),
		ON_BENCH(doorbells_show_without_the_lock),
		ON_BENCH(counters_outlive_the_qp),
		ON_BENCH(half_made_objects_are_reaped),
		ON_BENCH(providers_arming_survives_its_next_doorbell),
		ON_BENCH(control_api_refuses_nonsense),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
