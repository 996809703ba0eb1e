/* Random faults on a virtual clock: the long tail of chaos, and decisions that RNR must not shift. */
#include <string.h>

#include "test/bench.h"

#define SEEDS 200
#define STEP_NS (20 * NS_PER_US)
#define REQUESTS 64

static struct bench *open_bench(uint64_t seed, const struct srdlab_fault *fault)
{
	void *state;
	struct bench *bench;

	assert_int_equal(bench_set_up(&state), 0);
	bench = state;
	bench->fabric->model->fabric.seed = seed;
	assert_int_equal(srdlab_fault_add(bench->fabric, fault), 1);
	return bench;
}

static void close_bench(void *bench)
{
	bench_tear_down(&bench);
}

static struct srdlab_fault chaos_with_tail(uint64_t tail_ns)
{
	struct srdlab_fault fault;

	srdlab_fault_init(&fault, SRDLAB_FAULT_CHAOS);
	fault.probability = 0.2;
	fault.tail_ns = tail_ns;
	return fault;
}

static uint64_t now_ns(const struct bench *bench)
{
	return sim_fabric_now_ns(&bench->fabric->model->fabric);
}

static void step(struct bench *bench, uint64_t time_ns)
{
	srdlab_advance_clock(bench->fabric, time_ns);
	sim_engine_step(&bench->sides[0].engine);
	sim_engine_step(&bench->sides[1].engine);
}

static const struct cqe *await(struct bench *bench, struct side *side)
{
	const uint64_t deadline_ns = now_ns(bench) + NS_PER_S;
	const struct cqe *entry;

	for (step(bench, 0); !(entry = side_next_completion(side)); step(bench, STEP_NS))
		assert_true(now_ns(bench) < deadline_ns);
	return entry;
}

/* The sender sends data and then a flag. The receiver sees the flag, and counts on the data 10 ms later. */
static bool trust_in_order_fails(uint64_t seed, const struct srdlab_fault *fault, uint16_t data_count)
{
	enum { DATA_SIZE = 1, FLAG_SIZE };
	struct bench *bench = open_bench(seed, fault);
	struct side *sender = &bench->sides[0], *receiver = &bench->sides[1];
	uint16_t arrived = 0;

	for (uint16_t id = 0; id <= data_count; id++) {
		side_post_receive(receiver, id);
		side_post_send(sender, id, id < data_count ? DATA_SIZE : FLAG_SIZE);
	}
	while (await(bench, receiver)->length != FLAG_SIZE)
		arrived++;
	for (int ms = 0; ms < 10; ms++)
		step(bench, NS_PER_MS);
	while (side_next_completion(receiver))
		arrived++;
	for (uint16_t late = arrived; late < data_count; late++)
		await(bench, receiver);
	close_bench(bench);
	return arrived < data_count;
}

static void tail_exposes_trust_in_order(void **state)
{
	const struct srdlab_fault usual = chaos_with_tail(0), without_tail = chaos_with_tail(1);

	for (uint16_t data_count = 1; data_count <= 64; data_count *= 8) {
		int failures = 0;

		for (uint64_t seed = 0; seed < SEEDS; seed++)
			failures += trust_in_order_fails(seed, &usual, data_count);
		assert_in_range(failures, SEEDS * 2 / 5, SEEDS);
	}
	for (uint64_t seed = 0; seed < SEEDS; seed++)
		assert_false(trust_in_order_fails(seed, &without_tail, 8));
}

static uint64_t time_of_windows(uint64_t seed, const struct srdlab_fault *fault, int windows, uint16_t window)
{
	struct bench *bench = open_bench(seed, fault);
	uint64_t time_ns;

	while (windows--) {
		for (uint16_t id = 0; id < window; id++) {
			side_post_receive(&bench->sides[1], id);
			side_post_send(&bench->sides[0], id, 1);
		}
		for (int i = 0; i < 2 * window; i++)
			assert_int_equal(await(bench, &bench->sides[i % 2])->status, STATUS_OK);
	}
	time_ns = now_ns(bench);
	close_bench(bench);
	return time_ns;
}

/* Here a program takes no time of its own, which is the worst case. */
static void tail_costs_a_long_run_little(void **state)
{
	const struct srdlab_fault usual = chaos_with_tail(0), without_tail = chaos_with_tail(1);

	for (uint16_t window = 1; window <= 64; window *= 8) {
		const uint64_t least_ns = time_of_windows(window, &without_tail, 2000, window);

		assert_in_range(time_of_windows(window, &usual, 2000, window), least_ns + 1, 3 * least_ns);
	}
}

struct fate {
	uint64_t time_ns;
	uint64_t status;
};

static struct fate send_one(struct bench *bench, uint16_t id)
{
	const uint64_t start_ns = now_ns(bench);
	enum status status;

	bench->sides[0].memory[id][0] = id;
	side_post_send(&bench->sides[0], id, 1);
	status = await(bench, &bench->sides[0])->status;
	return (struct fate){ now_ns(bench) - start_ns, status };
}

/* Sends requests one by one. The first meets no receive until it has failed that many times. */
static void record_fates(const struct srdlab_fault *fault, int refusals, struct fate fates[REQUESTS])
{
	struct bench *bench = open_bench(1, fault);

	while (refusals--)
		assert_int_equal(send_one(bench, 0).status, STATUS_RNR);
	for (uint16_t id = 0; id < REQUESTS; id++) {
		side_post_receive(&bench->sides[1], id);
		fates[id] = send_one(bench, id);
	}
	close_bench(bench);
}

static void rnr_shifts_no_later_decision(void **state)
{
	static const enum srdlab_fault_kind kinds[] = { SRDLAB_FAULT_CHAOS, SRDLAB_FAULT_DELAY, SRDLAB_FAULT_REORDER,
							SRDLAB_FAULT_RNR, SRDLAB_FAULT_RECV_ERROR };

	for (size_t i = 0; i < 2 * ARRAY_SIZE(kinds); i++) {
		struct fate without_rnr[REQUESTS], with_rnr[REQUESTS];
		struct srdlab_fault fault;

		srdlab_fault_init(&fault, kinds[i / 2]);
		fault.on_completion = i % 2;
		fault.probability = 0.5;
		fault.time_ns = 10 * STEP_NS;
		fault.status = STATUS_FLUSHED;
		record_fates(&fault, 0, without_rnr);
		/* The fault has treated some requests differently from others. */
		assert_memory_not_equal(&without_rnr[1], &without_rnr[2], (REQUESTS - 2) * sizeof(struct fate));
		for (int refusals = 1; refusals <= 3; refusals++) {
			record_fates(&fault, refusals, with_rnr);
			assert_memory_equal(&with_rnr[1], &without_rnr[1], (REQUESTS - 1) * sizeof(struct fate));
		}
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(tail_exposes_trust_in_order),
		cmocka_unit_test(tail_costs_a_long_run_little),
		cmocka_unit_test(rnr_shifts_no_later_decision),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
