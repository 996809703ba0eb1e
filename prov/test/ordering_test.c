/*
 * However the wire shuffles and refuses packets, the nth receive gets the nth message, whole. Seeds choose the sizes,
 * and so the protocols; when each receive is posted; and the order of everything in flight.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "rdm/peer.h"
#include "test/fixture.h"

#define SEEDS 200
#define MESSAGES 60
#define MAX_SIZE (2 * MIN_READ_SIZE)
#define MAX_STEPS 100000

static struct message {
	size_t size;
	uint8_t sent[MAX_SIZE], received[MAX_SIZE];
	bool has_left, has_arrived;
} messages[MESSAGES];

static struct srd_fixture sender, receiver;
static fi_addr_t name_of_receiver, name_of_sender;
static size_t sends, receives, completions;
static unsigned int seed;

static size_t draw(size_t limit)
{
	return rand_r(&seed) % limit;
}

static void send_next(void)
{
	struct message *message = &messages[sends];
	const struct iovec iov = { message->sent, draw(draw(2) ? MOCK_MTU : MAX_SIZE) };
	const struct fi_msg_tagged tagged = { &iov, NULL, 1, name_of_receiver, sends, 0, message, 0 };
	ssize_t result;

	message->size = iov.iov_len;
	memset(message->sent, 0, MAX_SIZE);
	for (size_t i = 0; i < message->size; i++)
		message->sent[i] = draw(UINT8_MAX) + 1;
	result = fi_tsendmsg(sender.ep, &tagged, draw(4) ? 0 : FI_DELIVERY_COMPLETE);
	assert_true(!result || result == -FI_EAGAIN);
	sends += !result;
}

static void receive_next(void)
{
	struct message *message = &messages[receives++];

	assert_int_equal(
		fi_trecv(receiver.ep, message->received, MAX_SIZE, NULL, FI_ADDR_UNSPEC, 0, UINT64_MAX, message), 0);
}

static void take_completions(struct srd_fixture *fixture)
{
	for (struct fi_cq_err_entry entry; srd_fixture_next(fixture, &entry); completions++) {
		struct message *message = entry.op_context;
		bool *is_done = fixture == &sender ? &message->has_left : &message->has_arrived;

		assert_int_equal(entry.err, 0);
		assert_false(*is_done);
		*is_done = true;
		if (fixture == &receiver) {
			assert_int_equal(entry.tag, message - messages);
			assert_int_equal(entry.len, message->size);
			assert_memory_equal(message->received, message->sent, MAX_SIZE);
		}
	}
}

/* Some seeds starve the oldest packet, so that many others get ahead of it. */
static void move_a_packet(bool starves)
{
	const size_t spared = starves && srd_mock_inflight() > 1, index = spared + draw(srd_mock_inflight() - spared);

	if (draw(16))
		srd_mock_deliver(index);
	else
		srd_mock_complete(index, SRD_WC_RNR);
}

static struct srd_peer *peer_of(const struct srd_fixture *fixture, fi_addr_t address)
{
	struct srd_ep *ep = container_of(fixture->ep, struct srd_ep, fid);

	return srd_peer_get_or_create(srd_to_rdm_ep(ep), srd_av_entry_at(ep->av, address), address);
}

static void open_fixtures(uint32_t first_msg_id)
{
	srd_fixture_reset();
	srd_tunables.runt_size = draw(2) * 2 * MOCK_MTU;
	srd_mock.cards[0].has_rdma_read = srd_mock.cards[1].has_rdma_read = draw(3);
	srd_fixture_open(&sender, 0);
	srd_fixture_open(&receiver, 1);
	name_of_receiver = srd_fixture_insert(&sender, &receiver);
	name_of_sender = srd_fixture_insert(&receiver, &sender);
	peer_of(&sender, name_of_receiver)->next_msg_id = first_msg_id;
	peer_of(&receiver, name_of_sender)->expected_msg_id = first_msg_id;
}

static void play(void)
{
	const bool starves = draw(2);
	const size_t receive_odds = 1 + draw(20);

	memset(messages, 0, sizeof(messages));
	sends = receives = completions = 0;
	for (size_t step = 0; completions < 2 * MESSAGES; step++) {
		assert_true(step < MAX_STEPS);
		srd_mock.now_ns += 20 * NS_PER_US;
		if (sends < MESSAGES && !draw(3))
			send_next();
		if (receives < MESSAGES && !draw(receive_odds))
			receive_next();
		if (srd_mock_inflight())
			move_a_packet(starves);
		take_completions(draw(2) ? &sender : &receiver);
	}
}

static void keeps_order_from(uint32_t first_msg_id)
{
	static const char *const evidence[] = {
		"early_packets",
		"rnr_retries",
		"received.EAGER_TAGRTM",
		"received.MEDIUM_TAGRTM",
		"received.LONGCTS_TAGRTM",
		"received.LONGREAD_TAGRTM",
		"received.RUNTREAD_TAGRTM",
		"sent.RECEIPT",
	};
	uint64_t totals[ARRAY_SIZE(evidence)] = { 0 };

	for (unsigned int first = 1; first <= SEEDS; first++) {
		seed = first;
		open_fixtures(first_msg_id);
		play();
		for (size_t i = 0; i < ARRAY_SIZE(evidence); i++)
			totals[i] += srd_fixture_stat(&receiver, evidence[i]);
		assert_int_equal(srd_fixture_stat(&receiver, "stale_packets"), 0);
		srd_fixture_close(&sender);
		srd_fixture_close(&receiver);
	}
	for (size_t i = 0; i < ARRAY_SIZE(evidence); i++)
		if (!totals[i])
			fail_msg("no seed has %s", evidence[i]);
}

static void messages_keep_their_order(void **state)
{
	keeps_order_from(0);
}

static void messages_keep_their_order_as_their_ids_wrap(void **state)
{
	keeps_order_from(INT32_MAX - MESSAGES / 2);
	keeps_order_from(UINT32_MAX - MESSAGES / 2);
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(messages_keep_their_order),
		cmocka_unit_test(messages_keep_their_order_as_their_ids_wrap),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
