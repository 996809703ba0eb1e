/* A late packet acts only on its own operation, and a peer's messages arrive, whatever has happened in between. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <rdma/fi_cm.h>

#include "rdm/peer.h"
#include "test/fixture.h"

#define OK(call) assert_int_equal(call, 0)
#define SMALL 8
#define MEDIUM (2 * MOCK_MTU)
#define ROUNDS 20
#define MANY_PEERS 10000

static struct side {
	struct srd_fixture fixture;
	fi_addr_t other;
	size_t successes, errors;
} sender, receiver;
static char message[MIN_READ_SIZE], inbox[MIN_READ_SIZE];

static struct srd_rdm_ep *rdm_of(const struct side *side)
{
	return srd_to_rdm_ep(srd_to_ep(&side->fixture.ep->fid));
}

static struct srd_peer *peer_of(const struct side *side)
{
	return srd_peer_find(rdm_of(side), srd_av_entry_at(rdm_of(side)->ep.av, side->other));
}

static void progress(struct side *side)
{
	for (struct fi_cq_err_entry entry; srd_fixture_next(&side->fixture, &entry);)
		++*(entry.err ? &side->errors : &side->successes);
}

/* Leaves the oldest held WRs in flight. */
static void settle(size_t held)
{
	for (int round = 0; round < ROUNDS; round++) {
		while (srd_mock_inflight() > held)
			srd_mock_deliver(held);
		progress(&sender);
		progress(&receiver);
	}
}

static void post_send(uint64_t tag, size_t size, uint64_t flags)
{
	const struct fi_msg_tagged send = { &(struct iovec){ message, size }, NULL, 1, sender.other, tag, 0, NULL, 0 };

	OK(fi_tsendmsg(sender.fixture.ep, &send, flags));
}

static void post_receive(uint64_t tag)
{
	OK(fi_trecv(receiver.fixture.ep, inbox, sizeof(inbox), NULL, FI_ADDR_UNSPEC, tag, 0, NULL));
}

static void assert_received(uint64_t tag, size_t held)
{
	const size_t before = receiver.successes;

	post_receive(tag);
	settle(held);
	assert_int_equal(receiver.successes, before + 1);
}

static void transfer(uint64_t flags, size_t held)
{
	post_send(0, SMALL, flags);
	assert_received(0, held);
}

static void reinsert(struct side *side, const struct side *other)
{
	OK(fi_av_remove(side->fixture.av, &side->other, 1, 0));
	side->other = srd_fixture_insert(&side->fixture, &other->fixture);
}

/* As if so many messages had gone by. */
static void skip_msg_ids(uint64_t count)
{
	peer_of(&sender)->next_msg_id += count;
	peer_of(&receiver)->expected_msg_id += count;
}

static int set_up(void **state)
{
	srd_fixture_reset();
	srd_mock.cards[0].has_rdma_read = srd_mock.cards[1].has_rdma_read = true;
	sender = receiver = (struct side){ 0 };
	srd_fixture_open(&sender.fixture, 0);
	srd_fixture_open(&receiver.fixture, 1);
	sender.other = srd_fixture_insert(&sender.fixture, &receiver.fixture);
	receiver.other = srd_fixture_insert(&receiver.fixture, &sender.fixture);
	return 0;
}

static int tear_down(void **state)
{
	srd_fixture_close(&sender.fixture);
	srd_fixture_close(&receiver.fixture);
	return 0;
}

static void cancel_a_send_that_has_arrived(uint64_t tag)
{
	const size_t before = sender.errors;

	post_send(tag, SMALL, FI_DELIVERY_COMPLETE);
	settle(0);
	reinsert(&sender, &receiver);
	settle(0);
	assert_int_equal(sender.errors, before + 1);
}

/* The cancelled send has tag 1. */
static void assert_its_receipt_is_stale(void)
{
	const size_t before = sender.successes, stale = srd_fixture_stat(&sender.fixture, "stale_packets");

	post_send(2, SMALL, FI_DELIVERY_COMPLETE);
	settle(0);
	assert_received(1, 0);
	assert_int_equal(srd_fixture_stat(&sender.fixture, "stale_packets"), stale + 1);
	assert_int_equal(sender.successes, before);
	assert_received(2, 0);
	assert_int_equal(sender.successes, before + 1);
}

static void a_late_receipt_finds_no_other_send(void **state)
{
	for (int between = 1; between <= 1 << 12; between *= 2) {
		cancel_a_send_that_has_arrived(1);
		for (int i = 1; i < between; i++)
			transfer(FI_DELIVERY_COMPLETE, 0);
		assert_its_receipt_is_stale();
	}
}

static void a_late_receipt_finds_no_other_send_when_the_ids_come_round(void **state)
{
	cancel_a_send_that_has_arrived(1);
	transfer(0, 0);
	peer_of(&sender)->last_op_id = UINT32_MAX;
	assert_its_receipt_is_stale();
}

static void a_waiting_message_does_not_take_the_packets_of_one_with_its_msg_id(void **state)
{
	post_send(1, MEDIUM, 0);
	settle(0);
	skip_msg_ids(UINT32_MAX);
	post_send(2, MEDIUM, 0);
	assert_received(2, 0);
	assert_received(1, 0);
	assert_int_equal(srd_fixture_stat(&receiver.fixture, "malformed_packets"), 0);
}

static void a_very_old_message_can_fall_back_to_long_cts(void **state)
{
	const uint64_t ages[] = { 3ULL << 30, UINT32_MAX - 1, UINT32_MAX };

	for (size_t i = 0; i < ARRAY_SIZE(ages); i++) {
		post_send(1, MIN_READ_SIZE, 0);
		settle(0);
		skip_msg_ids(ages[i]);
		transfer(0, 0);
		srd_mock.refuses_registration = true;
		assert_received(1, 0);
		srd_mock.refuses_registration = false;
		assert_int_equal(srd_fixture_stat(&receiver.fixture, "sent.READ_NACK"), i + 1);
		transfer(0, 0);
	}
}

static void cancelling_a_very_old_message_spares_the_next_with_its_msg_id(void **state)
{
	post_send(1, SMALL, FI_DELIVERY_COMPLETE);
	settle(0);
	skip_msg_ids(UINT32_MAX);
	reinsert(&sender, &receiver);
	settle(0);
	assert_int_equal(srd_fixture_stat(&receiver.fixture, "received.PEER_ERROR"), 1);
	transfer(0, 0);
}

/* The first message has the raw address in every packet, as a peer's has that counts from 0 again. */
static void a_late_segment_is_not_taken_for_a_restart(void **state)
{
	post_receive(1);
	post_send(1, MEDIUM, 0);
	settle(1);
	transfer(0, 1);
	reinsert(&receiver, &sender);
	assert_int_equal(srd_fixture_stat(&receiver.fixture, "stale_packets"), 0);
	settle(0);
	transfer(0, 0);
	assert_int_equal(srd_fixture_stat(&receiver.fixture, "stale_packets"), 1);
}

static void a_receiver_asks_for_a_message_that_others_have_overtaken(void **state)
{
	transfer(0, 0);
	post_send(1, SMALL, 0);
	post_send(2, SMALL, 0);
	srd_mock_deliver(1);
	srd_mock_complete(0, SRD_WC_BAD_RESPONSE);
	progress(&sender);
	srd_mock_complete(0, SRD_WC_BAD_RESPONSE); /* the PEER_ERROR */
	progress(&sender);
	OK(fi_av_remove(sender.fixture.av, &sender.other, 1, 0));
	for (int round = 0; round < 3; round++) {
		settle(0);
		srd_mock.now_ns += srd_tunables.peer_probe_interval * NS_PER_MS;
	}
	assert_received(2, 0);
	assert_int_equal(srd_fixture_stat(&receiver.fixture, "probes"), 1);
}

static void lose_the_sender_and_every_other_message(void)
{
	transfer(0, 0);
	for (uint64_t tag = 1; tag <= 4; tag++)
		post_send(tag, SMALL, 0);
	srd_mock_deliver(3);
	srd_mock_deliver(1);
	progress(&receiver);
	assert_int_equal(srd_fixture_stat(&receiver.fixture, "early_packets"), 2);
	while (srd_mock_inflight())
		srd_mock_complete(0, SRD_WC_BAD_RESPONSE);
}

/* The sender makes no more progress, and the receiver's probes find its QP gone. */
static void assert_the_rest_is_received(void)
{
	const size_t before = receiver.successes;

	post_receive(2);
	post_receive(4);
	for (int round = 0; round < ROUNDS; round++) {
		srd_mock.now_ns += srd_tunables.peer_probe_interval * NS_PER_MS;
		progress(&receiver);
		while (srd_mock_inflight())
			srd_mock_complete(0, SRD_WC_BAD_DEST_QPN);
		progress(&receiver);
	}
	assert_int_equal(receiver.successes, before + 2);
	assert_int_equal(srd_fixture_stat(&receiver.fixture, "probes"), 1);
}

static void messages_behind_a_dead_senders_lost_one_are_received(void **state)
{
	lose_the_sender_and_every_other_message();
	assert_the_rest_is_received();
}

static void so_are_those_of_a_sender_that_is_not_in_the_av(void **state)
{
	OK(fi_av_remove(receiver.fixture.av, &receiver.other, 1, 0));
	lose_the_sender_and_every_other_message();
	assert_the_rest_is_received();
}

static void a_removed_peer_is_remembered_unless_it_has_gone(void **state)
{
	struct srd_address gone;

	transfer(0, 0);
	OK(fi_av_remove(receiver.fixture.av, &receiver.other, 1, 0));
	OK(fi_getname(&sender.fixture.ep->fid, &gone, &(size_t){ sizeof(gone) }));
	for (gone.qpn = 1; gone.qpn <= MANY_PEERS; gone.qpn++) {
		fi_addr_t address;

		assert_int_equal(fi_av_insert(receiver.fixture.av, &gone, 1, &address, 0, NULL), 1);
		OK(fi_inject(receiver.fixture.ep, message, SMALL, address));
		OK(fi_av_remove(receiver.fixture.av, &address, 1, 0));
		srd_mock.now_ns += NS_PER_MS;
		settle(0);
	}
	assert_in_range(rdm_of(&receiver)->dormant_by_key.count, 1, MANY_PEERS / 2);
	transfer(0, 0);
}

#define WITH_FIXTURES(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_FIXTURES(a_late_receipt_finds_no_other_send),
		WITH_FIXTURES(a_late_receipt_finds_no_other_send_when_the_ids_come_round),
		WITH_FIXTURES(a_waiting_message_does_not_take_the_packets_of_one_with_its_msg_id),
		WITH_FIXTURES(a_very_old_message_can_fall_back_to_long_cts),
		WITH_FIXTURES(cancelling_a_very_old_message_spares_the_next_with_its_msg_id),
		WITH_FIXTURES(a_late_segment_is_not_taken_for_a_restart),
		WITH_FIXTURES(a_receiver_asks_for_a_message_that_others_have_overtaken),
		WITH_FIXTURES(messages_behind_a_dead_senders_lost_one_are_received),
		WITH_FIXTURES(so_are_those_of_a_sender_that_is_not_in_the_av),
		WITH_FIXTURES(a_removed_peer_is_remembered_unless_it_has_gone),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
