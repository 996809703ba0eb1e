/*
 * The send and receive queues, the inbox and the CQs against counters: the nth send fills the nth receive. Seeds choose
 * bursts, sizes and when each engine runs, for long enough that every index wraps.
 */
#include <stdlib.h>
#include <string.h>

#include "test/bench.h"

#define SEEDS 3
#define MESSAGES (UINT16_MAX + 4 * BENCH_DEPTH)

static struct {
	uint32_t sends, receives, sent, received;
	uint32_t lengths[2 * BENCH_DEPTH];
	bool inbox_was_full;
} counts;
static unsigned int seed;

static uint32_t draw(uint32_t limit)
{
	return rand_r(&seed) % limit;
}

static uint32_t *length_of(uint32_t number)
{
	return &counts.lengths[number % ARRAY_SIZE(counts.lengths)];
}

static uint8_t content_of(uint32_t number)
{
	return number % 251 + 1;
}

static void post_receives(struct side *side, uint32_t burst)
{
	for (; burst && counts.receives - counts.received < BENCH_DEPTH; burst--) {
		memset(side->memory[counts.receives % BENCH_DEPTH], 0, BENCH_SLOT_SIZE);
		side_post_receive(side, counts.receives++ % BENCH_DEPTH);
	}
}

/* Never more than there are receives, since RNR would change the order. */
static void post_sends(struct side *side, uint32_t burst)
{
	const uint32_t limit = draw(2) ? BENCH_SLOT_SIZE : 100;

	for (; burst && counts.sends < counts.receives && counts.sends - counts.sent < BENCH_DEPTH; burst--) {
		const uint32_t number = counts.sends++;

		*length_of(number) = limit - draw(MIN(limit, 2000) + 1);
		memset(side->memory[number % BENCH_DEPTH], content_of(number), *length_of(number));
		side_post_send(side, number % BENCH_DEPTH, *length_of(number));
	}
}

static const struct cqe *take_completion(struct side *side, uint32_t number)
{
	const struct cqe *entry = side_next_completion(side);

	if (entry) {
		assert_int_equal(entry->status, STATUS_OK);
		assert_int_equal(entry->id, number % BENCH_DEPTH);
	}
	return entry;
}

static void take_recv_completions(struct side *side, uint32_t burst)
{
	static uint8_t expected[BENCH_SLOT_SIZE];

	for (const struct cqe *entry; burst && (entry = take_completion(side, counts.received)); burst--) {
		const uint32_t number = counts.received++, length = *length_of(number);

		assert_int_equal(entry->length, length);
		memset(expected, content_of(number), length);
		memset(expected + length, 0, BENCH_SLOT_SIZE - length);
		assert_false(memcmp(side->memory[entry->id], expected, BENCH_SLOT_SIZE));
	}
}

static void step(struct side *sender, struct side *receiver)
{
	uint32_t burst = 1 + draw(draw(2) ? 4 : BENCH_DEPTH);

	switch (draw(6)) {
	case 0:
		post_receives(receiver, burst);
		break;
	case 1:
		post_sends(sender, burst);
		break;
	case 2:
		sim_engine_step(&sender->engine);
		counts.inbox_was_full |= sender->engine.waiting.occupied;
		break;
	case 3:
		sim_engine_step(&receiver->engine);
		break;
	case 4:
		while (burst-- && take_completion(sender, counts.sent))
			counts.sent++;
		break;
	default:
		take_recv_completions(receiver, burst);
	}
}

static void the_nth_send_fills_the_nth_receive(void **state)
{
	for (unsigned int first = 1; first <= SEEDS; first++) {
		struct bench *bench;

		seed = first;
		memset(&counts, 0, sizeof(counts));
		assert_int_equal(bench_set_up((void **)&bench), 0);
		for (uint32_t steps = 0; counts.received < MESSAGES; steps++) {
			assert_true(steps < 10 * MESSAGES);
			step(&bench->sides[0], &bench->sides[1]);
		}
		assert_true(counts.inbox_was_full);
		bench_tear_down((void **)&bench);
	}
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(the_nth_send_fills_the_nth_receive) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
