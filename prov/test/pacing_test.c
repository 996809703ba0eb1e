/* After RNR a sender goes at its receiver's pace, and the packets that it holds back hold up nothing else. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "core/ep.h"
#include "rdm/wire.h"
#include "test/fixture.h"

#define OK(call) assert_int_equal(call, 0)
#define MESSAGES 2000
#define BUFFERS 8
#define BURST (2 * BUFFERS + 4)

static struct srd_fixture sender, receiver;
static fi_addr_t peer;
static uint64_t value;

/* One round trip of the sender's. Returns how many of its operations have ended with that error. */
static size_t round_trip(int error)
{
	struct fi_cq_err_entry entry;
	size_t count = 0;

	while (srd_mock_inflight())
		srd_mock_deliver(0);
	for (; srd_fixture_next(&sender, &entry); count++)
		assert_int_equal(entry.err, error);
	return count;
}

static void let_back_off_end(void)
{
	srd_mock.now_ns += NS_PER_MS;
}

static int set_up(void **state)
{
	srd_fixture_reset();
	srd_tunables.rx_size = BUFFERS;
	srd_tunables.max_timeout = 1000;
	for (size_t i = 0; i < MOCK_CARDS; i++)
		srd_mock.cards[i].has_rdma_read = true;
	srd_fixture_open(&sender, 0);
	srd_fixture_open(&receiver, 1);
	peer = srd_fixture_insert(&sender, &receiver);
	srd_fixture_insert(&receiver, &sender);
	OK(fi_tinject(sender.ep, NULL, 0, peer, 1));
	for (int i = 0; i < 3; i++) {
		round_trip(0);
		fi_cq_read(receiver.cq, NULL, 0);
	}
	return 0;
}

static int tear_down(void **state)
{
	srd_fixture_close(&sender);
	srd_fixture_close(&receiver);
	return 0;
}

static void a_slow_receiver_gets_all_in_order_and_refuses_few(void **state)
{
	static uint64_t numbers[MESSAGES];
	size_t posted = 0, completed = 0;
	struct fi_cq_err_entry entry;

	for (size_t round = 0; completed < MESSAGES; round++) {
		assert_in_range(round, 0, 10 * MESSAGES);
		for (; posted < MESSAGES; posted++) {
			numbers[posted] = posted;
			if (fi_send(sender.ep, &numbers[posted], sizeof(numbers[0]), NULL, peer, NULL))
				break;
		}
		completed += round_trip(0);
		if (round % BUFFERS == 0) {
			fi_cq_read(receiver.cq, NULL, 0);
			let_back_off_end();
		}
	}
	assert_in_range(srd_fixture_stat(&sender, "rnr_retries"), 1, MESSAGES / 2);
	for (size_t i = 0; i < MESSAGES; i++) {
		OK(fi_recv(receiver.ep, &value, sizeof(value), NULL, FI_ADDR_UNSPEC, NULL));
		assert_true(srd_fixture_next(&receiver, &entry));
		assert_int_equal(value, i);
	}
}

/* The receiver makes no progress. Returns how many sends are left, once only the smallest window is in flight. */
static size_t stall(void *desc)
{
	size_t left = BURST;

	for (size_t i = 0; i < BURST; i++)
		OK(fi_send(sender.ep, &value, sizeof(value), i == BURST - 1 ? desc : NULL, peer, NULL));
	for (int i = 0; i < 3; i++) {
		left -= round_trip(0);
		let_back_off_end();
		fi_cq_read(sender.cq, NULL, 0);
	}
	assert_in_range(srd_mock_inflight(), 1, left / 2);
	return left;
}

static size_t go_on(int error)
{
	size_t count = 0;

	for (int i = 0; i < 4; i++) {
		count += round_trip(error);
		let_back_off_end();
		fi_cq_read(sender.cq, NULL, 0);
	}
	return count;
}

static void rdma_passes_the_packets_that_are_held(void **state)
{
	uint64_t remote = 7, local = 0;
	struct fid_mr *mr;

	OK(fi_mr_reg(receiver.domain, &remote, sizeof(remote), FI_REMOTE_READ, 0, 0, 0, &mr, NULL));
	stall(NULL);
	OK(fi_read(sender.ep, &local, sizeof(local), NULL, peer, (uintptr_t)&remote, fi_mr_key(mr), NULL));
	assert_int_equal(go_on(0), 1);
	assert_int_equal(local, remote);
	OK(fi_close(&mr->fid));
}

static void closing_its_mr_ends_a_send_that_is_held_behind_others(void **state)
{
	struct fid_mr *mr;

	OK(fi_mr_reg(sender.domain, &value, sizeof(value), FI_SEND, 0, 0, 0, &mr, NULL));
	stall(fi_mr_desc(mr));
	OK(fi_close(&mr->fid));
	assert_int_equal(go_on(FI_ECANCELED), 1);
}

static void a_response_passes_the_requests_that_are_held(void **state)
{
	static char message[2 * MAX_MEDIUM_SIZE - 1];
	const size_t left = stall(NULL);
	uint8_t bytes[MOCK_MTU];
	size_t ahead = 0;

	OK(fi_recv(sender.ep, message, sizeof(message), NULL, FI_ADDR_UNSPEC, NULL));
	OK(fi_send(receiver.ep, message, sizeof(message), NULL, 0, NULL));
	srd_mock_deliver(srd_mock_inflight() - 1);
	fi_cq_read(sender.cq, NULL, 0);
	for (; srd_mock_peek(0, bytes) && bytes[0] != CTS; ahead++) {
		srd_mock_complete(0, SRD_WC_SUCCESS);
		fi_cq_read(sender.cq, NULL, 0);
	}
	assert_in_range(ahead, 1, left / 2);
}

static void packets_for_a_dead_host_time_out_together(void **state)
{
	const size_t left = stall(NULL);

	srd_mock_complete(0, SRD_WC_UNRESPONSIVE);
	fi_cq_read(sender.cq, NULL, 0);
	assert_true(srd_mock_inflight() >= left - 1);
}

static void pacing_ends_when_the_receiver_has_caught_up(void **state)
{
	for (size_t left = stall(NULL); left; left -= round_trip(0)) {
		fi_cq_read(receiver.cq, NULL, 0);
		let_back_off_end();
	}
	for (size_t i = 0; i < BURST; i++)
		OK(fi_send(sender.ep, &value, sizeof(value), NULL, peer, NULL));
	assert_int_equal(srd_mock_inflight(), BURST);
}

static void closing_fails_each_inject_for_a_dead_peer_and_reports_nothing_else(void **state)
{
	struct fi_cq_err_entry entry;
	size_t count = 0;

	stall(NULL);
	for (int i = 0; i < 3; i++)
		OK(fi_inject(sender.ep, &value, sizeof(value), peer));
	srd_fixture_close_ep(&sender);
	for (; srd_fixture_next(&sender, &entry); count++)
		assert_int_equal(entry.prov_errno, SRD_WC_UNRESPONSIVE);
	assert_int_equal(count, 3);
}

#define WITH_FIXTURES(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_FIXTURES(a_slow_receiver_gets_all_in_order_and_refuses_few),
		WITH_FIXTURES(rdma_passes_the_packets_that_are_held),
		WITH_FIXTURES(closing_its_mr_ends_a_send_that_is_held_behind_others),
		WITH_FIXTURES(a_response_passes_the_requests_that_are_held),
		WITH_FIXTURES(packets_for_a_dead_host_time_out_together),
		WITH_FIXTURES(pacing_ends_when_the_receiver_has_caught_up),
		WITH_FIXTURES(closing_fails_each_inject_for_a_dead_peer_and_reports_nothing_else),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
