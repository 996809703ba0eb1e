/*
 * Matching, against the plainest reading of fi_tagged(3): two lists in order of age, searched from the start. Seeded
 * steps go to both that and a live endpoint, and each must give exactly the completions that the lists predict.
 */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>

#include "srx/match.h"
#include "test/fixture.h"

#define SEEDS 60
#define STEPS 500
#define SENDERS 2
#define MAX_MULTI_PARTS 3

/* A message, or a receive. */
struct item {
	bool is_waiting, is_tagged;
	uint64_t tag, ignore;
	fi_addr_t source;
	uint64_t words[MAX_MULTI_PARTS]; /* each message is one word: its own number */
	size_t room, used;
	struct item *claimed;
};

static struct srd_fixture receiver, senders[SENDERS];
static fi_addr_t names_of_receiver[SENDERS];
static struct item messages[STEPS], receives[STEPS];
static size_t step;
static unsigned int seed;
static struct {
	size_t expected, unexpected, parts, claimed, discarded, canceled;
} seen;

static size_t draw(size_t limit)
{
	return rand_r(&seed) % limit;
}

/* There are few tags, so that they often match. The last one shares the first one's bucket. */
static uint64_t draw_tag(void)
{
	static uint64_t tags[] = { 0, 1, 2, 3, 1ULL << 63, 4 };
	uint64_t *last = &tags[ARRAY_SIZE(tags) - 1];

	while (srd_hash(*last) % SRD_TAG_BUCKETS != srd_hash(tags[0]) % SRD_TAG_BUCKETS)
		++*last;
	return tags[draw(ARRAY_SIZE(tags))];
}

static bool fits(const struct item *message, const struct item *receive)
{
	return message->is_tagged == receive->is_tagged &&
	       (message->tag | receive->ignore) == (receive->tag | receive->ignore) &&
	       (receive->source == FI_ADDR_UNSPEC || receive->source == message->source);
}

static struct item *oldest_message_for(const struct item *receive)
{
	for (struct item *message = messages; message < messages + step; message++)
		if (message->is_waiting && fits(message, receive))
			return message;
	return NULL;
}

static struct fi_cq_err_entry expect(const struct item *receive, int error, const struct item *message)
{
	struct fi_cq_err_entry entry;

	assert_true(srd_fixture_next(&receiver, &entry));
	assert_ptr_equal(entry.op_context, receive);
	assert_int_equal(entry.err, error);
	if (message) {
		assert_int_equal(entry.tag, message->tag);
		assert_int_equal(entry.src_addr, message->source);
		assert_int_equal(entry.len, sizeof(uint64_t));
	}
	return entry;
}

static void expect_match(struct item *receive, struct item *message)
{
	const uint64_t flags = expect(receive, 0, message).flags;

	assert_int_equal(receive->words[receive->used++], message - messages);
	message->is_waiting = false;
	receive->is_waiting = receive->used < receive->room;
	assert_int_equal(!!(flags & FI_MULTI_RECV), receive->room > 1 && !receive->is_waiting);
	seen.parts += receive->used > 1;
}

static void send_one(void)
{
	const size_t from = draw(SENDERS);
	const bool is_tagged = draw(4);
	const uint64_t word = step, tag = is_tagged ? draw_tag() : 0;
	struct fid_ep *ep = senders[from].ep;
	struct fi_cq_err_entry entry;

	messages[step] = (struct item){ true, is_tagged, tag, .source = from };
	assert_int_equal(is_tagged ? fi_tinject(ep, &word, sizeof(word), names_of_receiver[from], tag) :
				     fi_inject(ep, &word, sizeof(word), names_of_receiver[from]),
			 0);
	while (srd_mock_inflight())
		srd_mock_deliver(0);
	assert_false(srd_fixture_next(&senders[from], &entry));
	for (struct item *receive = receives; receive < receives + step; receive++) {
		if (receive->is_waiting && fits(&messages[step], receive)) {
			expect_match(receive, &messages[step]);
			seen.expected++;
			break;
		}
	}
}

static struct item *draw_receive(bool is_tagged)
{
	static const uint64_t ignores[] = { 0, 0, 0, 1, 3, UINT64_MAX };
	struct item *receive = &receives[step];

	*receive = (struct item){ .is_tagged = is_tagged, .room = is_tagged ? 1 : 1 + draw(MAX_MULTI_PARTS) };
	receive->source = draw(2) ? FI_ADDR_UNSPEC : draw(SENDERS);
	if (is_tagged) {
		receive->tag = draw_tag();
		receive->ignore = ignores[draw(ARRAY_SIZE(ignores))];
	}
	return receive;
}

static void post(struct item *receive, uint64_t flags)
{
	const struct iovec iov = { receive->words, receive->room * sizeof(uint64_t) };
	const struct fi_msg plain = { &iov, NULL, 1, receive->source, receive, 0 };
	const struct fi_msg_tagged tagged = {
		&iov, NULL, 1, receive->source, receive->tag, receive->ignore, receive, 0
	};

	assert_int_equal(receive->is_tagged ? fi_trecvmsg(receiver.ep, &tagged, flags) :
					      fi_recvmsg(receiver.ep, &plain, flags),
			 0);
}

static void receive_one(void)
{
	struct item *receive = draw_receive(draw(5)), *message;

	post(receive, receive->room > 1 ? FI_MULTI_RECV : 0);
	receive->is_waiting = true;
	for (; receive->is_waiting && (message = oldest_message_for(receive)); seen.unexpected++)
		expect_match(receive, message);
}

static void peek(void)
{
	static const uint64_t kinds[] = { 0, FI_CLAIM, FI_DISCARD };
	const uint64_t kind = kinds[draw(ARRAY_SIZE(kinds))];
	struct item *receive = draw_receive(true), *message = oldest_message_for(receive);

	post(receive, FI_PEEK | kind);
	expect(receive, message ? 0 : FI_ENOMSG, message);
	if (message && kind) {
		message->is_waiting = false;
		receive->claimed = kind == FI_CLAIM ? message : NULL;
		seen.discarded += kind == FI_DISCARD;
	}
}

static void claim_or_cancel(void)
{
	struct item *receive = &receives[draw(step + 1)];

	while (receive < receives + step && !receive->claimed && !receive->is_waiting)
		receive++;
	if (receive->claimed) {
		post(receive, FI_CLAIM);
		expect_match(receive, receive->claimed);
		receive->claimed = NULL;
		seen.claimed++;
	} else if (receive->is_waiting) {
		assert_int_equal(fi_cancel(&receiver.ep->fid, receive), 0);
		expect(receive, FI_ECANCELED, NULL);
		receive->is_waiting = false;
		seen.canceled++;
	}
}

static void play(void)
{
	/* Some seeds pile up messages, and others receives. */
	const size_t sends_in_ten = 3 + draw(5);
	struct fi_cq_err_entry entry;

	memset(messages, 0, sizeof(messages));
	memset(receives, 0, sizeof(receives));
	for (step = 0; step < STEPS; step++) {
		if (!draw(4))
			(draw(2) ? peek : claim_or_cancel)();
		else
			(draw(10) < sends_in_ten ? send_one : receive_one)();
		assert_false(srd_fixture_next(&receiver, &entry));
	}
}

static void matching_agrees_with_two_lists(void **state)
{
	for (unsigned int first = 1; first <= SEEDS; first++) {
		seed = first;
		srd_fixture_reset();
		srd_fixture_open(&receiver, SENDERS);
		assert_int_equal(fi_setopt(&receiver.ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV,
					   &(size_t){ sizeof(uint64_t) }, sizeof(size_t)),
				 0);
		for (size_t i = 0; i < SENDERS; i++) {
			srd_fixture_open(&senders[i], i);
			names_of_receiver[i] = srd_fixture_insert(&senders[i], &receiver);
			assert_int_equal(srd_fixture_insert(&receiver, &senders[i]), i);
		}
		play();
		for (size_t i = 0; i < SENDERS; i++)
			srd_fixture_close(&senders[i]);
		srd_fixture_close(&receiver);
	}
	assert_true(seen.expected && seen.unexpected && seen.parts && seen.claimed && seen.discarded && seen.canceled);
}

int main(void)
{
	const struct CMUnitTest tests[] = { cmocka_unit_test(matching_agrees_with_two_lists) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
