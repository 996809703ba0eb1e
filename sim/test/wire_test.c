/* The wire's times, exactly, on a clock that leaps to whatever the engines say is due next. */
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

#include "test/bench.h"

#define NODES 3
#define LATENCY_NS 32000ULL
#define SHORTEST_PATH_NS (LATENCY_NS * 7 / 8)
#define LONGEST_PATH_NS (LATENCY_NS * 9 / 8)
#define PACKET_NS 1000ULL
#define GBPS 8 /* a byte takes a nanosecond */
#define BURST 200
#define SLOTS 100 /* of a large transfer */
#define LARGE (SLOTS * BENCH_SLOT_SIZE)
#define BLOCK 128

/* Node 0 sends to node 1, and the others to node 0. */
static struct {
	struct srdlab_fabric *fabric;
	struct side sides[NODES];
} world;
static struct side *const hub = &world.sides[0], *const first = &world.sides[1], *const second = &world.sides[2];

static void open_world(uint64_t seed)
{
	struct srdlab_profile profiles[NODES];
	const struct srdlab_config config = {
		.nodes = NODES, .nics = 1, .seed = seed, .profiles = profiles, .virtual_clock = true, .wire = true
	};

	for (int node = 0; node < NODES; node++) {
		profiles[node] = bench_profile;
		profiles[node].latency_ns = LATENCY_NS;
		profiles[node].packet_rate = NS_PER_S / PACKET_NS;
		profiles[node].link_gbps = GBPS;
	}
	memset(&world, 0, sizeof(world));
	assert_int_equal(srdlab_create(&config, &world.fabric), 0);
	for (int node = 0; node < NODES; node++)
		side_open(&world.sides[node], world.fabric, node);
}

static int set_up(void **state)
{
	(void)state;
	open_world(1);
	return 0;
}

static int tear_down(void **state)
{
	(void)state;
	for (int node = 0; node < NODES; node++)
		sim_process_unlock_slot(world.sides[node].engine.self);
	srdlab_close(world.fabric);
	return 0;
}

static uint64_t now_ns(void)
{
	return sim_fabric_now_ns(hub->engine.fabric);
}

static bool step_all(void)
{
	bool found = false;

	for (int node = 0; node < NODES; node++)
		found |= sim_engine_step(&world.sides[node].engine);
	return found;
}

/* Runs up to the next event, and shows that nothing happens before its time. False if nothing is on the wire. */
static bool leap(void)
{
	uint64_t due_ns = NEVER;

	while (step_all())
		;
	for (int node = 0; node < NODES; node++)
		if (world.sides[node].engine.waiting.occupied)
			due_ns = MIN(due_ns, world.sides[node].engine.waiting.next_due_ns);
	if (due_ns == NEVER)
		return false;
	srdlab_advance_clock(world.fabric, due_ns - now_ns() - 1);
	assert_false(step_all());
	srdlab_advance_clock(world.fabric, 1);
	assert_true(step_all());
	step_all();
	return true;
}

static const struct cqe *await(struct side *side)
{
	const struct cqe *entry;

	while (!(entry = side_next_completion(side)))
		assert_true(leap());
	return entry;
}

static void await_successes(struct side *side, int count)
{
	while (count--)
		assert_int_equal(await(side)->status, STATUS_OK);
}

/* Each send carries its number in its length, if it is given none. */
static void burst(struct side *from, struct side *to, int count, uint32_t length)
{
	for (int id = 0; id < count; id++) {
		side_post_receive(to, to->rq_written % BENCH_DEPTH);
		side_post_send(from, id, length ?: (uint32_t)id + 1);
	}
}

static void assert_one_path_after(uint64_t time_ns)
{
	assert_in_range(now_ns(), time_ns + SHORTEST_PATH_NS, time_ns + LONGEST_PATH_NS);
}

static void a_send_arrives_after_one_path_and_completes_after_another(void **state)
{
	uint64_t arrival_ns;

	(void)state;
	burst(first, hub, 1, 8);
	await_successes(hub, 1);
	assert_one_path_after(PACKET_NS);
	arrival_ns = now_ns();
	await_successes(first, 1);
	assert_one_path_after(arrival_ns);
}

static void small_sends_go_at_the_packet_rate(void **state)
{
	(void)state;
	burst(first, hub, BURST, 8);
	await_successes(hub, BURST);
	assert_one_path_after(BURST * PACKET_NS);
}

static void full_sends_go_at_the_link_rate_in_both_directions_at_once(void **state)
{
	(void)state;
	burst(first, hub, BURST / 2, BENCH_SLOT_SIZE);
	burst(hub, first, BURST / 2, BENCH_SLOT_SIZE);
	await_successes(hub, BURST);
	assert_in_range(now_ns() - BURST / 2ULL * BENCH_SLOT_SIZE, 2 * SHORTEST_PATH_NS, 2 * LONGEST_PATH_NS);
}

static void incast_queues_at_the_receiver(void **state)
{
	(void)state;
	burst(first, hub, BURST / 2, BENCH_SLOT_SIZE);
	burst(second, hub, BURST / 2, BENCH_SLOT_SIZE);
	await_successes(hub, BURST);
	assert_one_path_after((uint64_t)BURST * BENCH_SLOT_SIZE);
}

static void a_backlog_of_one_qp_does_not_hold_up_another(void **state)
{
	(void)state;
	burst(first, hub, BURST, 8);
	step_all();
	burst(second, hub, 1, 8);
	await_successes(second, 1);
	assert_in_range(now_ns(), 0, 2 * (PACKET_NS + LONGEST_PATH_NS));
}

static uint64_t order_of_arrival(uint64_t seed, int *overtaken)
{
	uint64_t hash = 0;

	open_world(seed);
	burst(first, hub, BURST, 0);
	*overtaken = 0;
	for (int i = 0, latest = 0; i < BURST; i++) {
		const int number = await(hub)->length;

		*overtaken += number < latest;
		latest = MAX(latest, number);
		hash = mix(hash, number);
	}
	tear_down(NULL);
	return hash;
}

static void packets_pass_each_other_as_the_seed_says(void **state)
{
	int overtaken;
	const uint64_t order = order_of_arrival(1, &overtaken);

	(void)state;
	assert_in_range(overtaken, BURST / 10, BURST);
	assert_int_equal(order_of_arrival(1, &overtaken), order);
	assert_int_not_equal(order_of_arrival(2, &overtaken), order);
}

static void a_late_process_catches_up(void **state)
{
	(void)state;
	burst(first, hub, BURST, 8);
	step_all();
	srdlab_advance_clock(world.fabric, BURST * PACKET_NS + 2 * LONGEST_PATH_NS);
	step_all();
	assert_false(first->engine.waiting.occupied);
}

/* Between the first's memory and the hub's, from that offset on. Returns where the data goes. */
static const uint8_t *start_rdma(enum wire_op op, uint32_t offset, uint32_t length)
{
	struct side *from = op == WIRE_READ ? hub : first, *to = op == WIRE_READ ? first : hub;

	memset(from->memory, 1, sizeof(from->memory));
	memset(to->memory, 0, sizeof(to->memory));
	side_post_rdma(first, hub, op, offset, length);
	return (const uint8_t *)to->memory + offset;
}

static void large_rdma_lands_in_pieces_in_no_order(void **state)
{
	const enum wire_op ops[] = { WIRE_READ, WIRE_WRITE };
	const int rounds = 12;

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(ops); i++) {
		int end_before_start = 0, start_before_end = 0;

		for (int round = 0; round < rounds; round++) {
			const uint64_t start_ns = now_ns();
			const uint8_t *sink = start_rdma(ops[i], round, LARGE);

			while (!sink[0] && !sink[LARGE - 1])
				assert_true(leap());
			end_before_start += !sink[0];
			start_before_end += !sink[LARGE - 1];
			for (uint32_t at = -(uintptr_t)sink % BLOCK; at + BLOCK <= LARGE; at += BLOCK)
				assert_int_equal(sink[at], sink[at + BLOCK - 1]);
			await_successes(first, 1);
			assert_null(memchr(sink, 0, LARGE));
			assert_in_range(now_ns() - start_ns - LARGE, 2 * SHORTEST_PATH_NS,
					2 * (LONGEST_PATH_NS + PACKET_NS));
		}
		assert_in_range(end_before_start, 1, rounds - 1);
		assert_int_equal(end_before_start + start_before_end, rounds);
	}
}

static void rdma_of_any_length_moves_exactly_its_bytes(void **state)
{
	const uint32_t mtu = BENCH_SLOT_SIZE, lengths[] = { 0, 1, mtu, mtu + 1, 8 * mtu, 8 * mtu + 1, LARGE - 1 };

	(void)state;
	for (uint32_t i = 0; i < 2 * ARRAY_SIZE(lengths); i++) {
		const uint32_t length = lengths[i / 2];
		const uint8_t *sink = start_rdma(i % 2 ? WIRE_READ : WIRE_WRITE, 1 + 37 * i, length);

		await_successes(first, 1);
		assert_null(memchr(sink, 0, length));
		assert_int_equal(sink[-1] | sink[length], 0);
	}
}

static void closing_an_mr_aborts_a_transfer_half_way(void **state)
{
	const uint8_t *sink = start_rdma(WIRE_WRITE, 0, LARGE);

	(void)state;
	while (!memchr(sink, 1, LARGE))
		assert_true(leap());
	sim_mr_destroy(&first->engine, first->qp->card, first->mr);
	assert_int_equal(side_next_completion(first)->status, STATUS_INVALID_LKEY);
	assert_false(leap());
	assert_non_null(memchr(sink, 0, LARGE));
}

static void every_rnr_retry_crosses_the_wire(void **state)
{
	const uint64_t attempts = 3, waits_ns = attempts * PACKET_NS + (attempts - 1) * BENCH_RNR_DELAY_NS;

	(void)state;
	side_post_send(first, 0, 8);
	assert_int_equal(await(first)->status, STATUS_RNR);
	assert_in_range(now_ns() - waits_ns, (attempts + 1) * SHORTEST_PATH_NS, (attempts + 1) * LONGEST_PATH_NS);
}

static void a_held_send_leaves_only_when_the_passing_ones_have_arrived(void **state)
{
	struct srdlab_fault fault;

	(void)state;
	srdlab_fault_init(&fault, SRDLAB_FAULT_HOLD);
	fault.count = 1;
	fault.passed = 3;
	assert_int_equal(srdlab_fault_add(world.fabric, &fault), 1);
	burst(first, hub, 4, 0);
	await_successes(hub, 3);
	assert_int_equal(await(hub)->length, 1);
	assert_in_range(now_ns(), 2 * SHORTEST_PATH_NS, NEVER);
}

static void the_heap_stays_in_order_through_removals(void **state)
{
	static struct due_node nodes[4096];
	struct due_node *root = NULL;
	uint64_t last_ns = 0;
	size_t left = 0;

	(void)state;
	for (size_t i = 0; i < ARRAY_SIZE(nodes); i++)
		sim_due_heap_insert(&root, &nodes[i], mix(0, i) % 1000);
	for (size_t i = 0; i < ARRAY_SIZE(nodes); i += 2)
		sim_due_heap_remove(&nodes[i]);
	for (struct due_node *top; (top = root); left++) {
		assert_true(top->due_ns >= last_ns && (top - nodes) % 2);
		last_ns = top->due_ns;
		sim_due_heap_remove(top);
	}
	assert_int_equal(left, ARRAY_SIZE(nodes) / 2);
}

#define ON_WIRE(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_WIRE(a_send_arrives_after_one_path_and_completes_after_another),
		ON_WIRE(small_sends_go_at_the_packet_rate),
		ON_WIRE(full_sends_go_at_the_link_rate_in_both_directions_at_once),
		ON_WIRE(incast_queues_at_the_receiver),
		ON_WIRE(a_backlog_of_one_qp_does_not_hold_up_another),
		cmocka_unit_test(packets_pass_each_other_as_the_seed_says),
		ON_WIRE(a_late_process_catches_up),
		ON_WIRE(large_rdma_lands_in_pieces_in_no_order),
		ON_WIRE(rdma_of_any_length_moves_exactly_its_bytes),
		ON_WIRE(closing_an_mr_aborts_a_transfer_half_way),
		ON_WIRE(every_rnr_retry_crosses_the_wire),
		ON_WIRE(a_held_send_leaves_only_when_the_passing_ones_have_arrived),
		cmocka_unit_test(the_heap_stays_in_order_through_removals),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
