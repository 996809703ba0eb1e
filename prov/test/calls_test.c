/* The short forms of libfabric's calls, which the scenarios leave out for the fi_*msg() that can do everything. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <rdma/fi_cm.h>

#include "test/fixture.h"

#define OK(call) assert_int_equal(call, 0)
#define TARGET peer, (uintptr_t)window, fi_mr_key(window_mr)

static struct srd_fixture initiator, target;
static fi_addr_t peer;
static uint64_t window[2];
static struct fid_mr *window_mr;
static struct fi_cq_err_entry initiator_entry, target_entry; /* the latest of each side */

static int set_up(void **state)
{
	srd_fixture_reset();
	srd_fixture_open(&initiator, 0);
	srd_fixture_open(&target, 1);
	peer = srd_fixture_insert(&initiator, &target);
	srd_fixture_insert(&target, &initiator);
	window[0] = 100;
	window[1] = 200;
	return fi_mr_reg(target.domain, window, sizeof(window), FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &window_mr,
			 NULL);
}

static int tear_down(void **state)
{
	OK(fi_close(&window_mr->fid));
	srd_fixture_close(&initiator);
	srd_fixture_close(&target);
	return 0;
}

static void take_latest(struct srd_fixture *fixture, struct fi_cq_err_entry *latest)
{
	for (struct fi_cq_err_entry entry; srd_fixture_next(fixture, &entry); *latest = entry)
		OK(entry.err);
}

/* Lets the call run to its end. The context is that of its completion, or NULL if it has none. */
static void expect(ssize_t result, const void *context, uint64_t first, uint64_t second)
{
	OK(result);
	initiator_entry = target_entry = (struct fi_cq_err_entry){ 0 };
	do {
		while (srd_mock_inflight())
			srd_mock_deliver(0);
		take_latest(&target, &target_entry);
		take_latest(&initiator, &initiator_entry);
	} while (srd_mock_inflight());
	assert_ptr_equal(initiator_entry.op_context, context);
	assert_int_equal(initiator_entry.flags != 0, context != NULL);
	assert_int_equal(window[0], first);
	assert_int_equal(window[1], second);
}

static void atomics_in_every_form(void **state)
{
	uint64_t add[] = { 1, 2 }, old[2], wanted[] = { 105, 0 };
	struct fi_ioc adds[] = { { &add[1], 1 }, { &add[0], 1 } }, olds = { old, 2 }, wanteds = { wanted, 2 };
	struct fid_ep *ep = initiator.ep;

	expect(fi_atomic(ep, add, 2, NULL, TARGET, FI_UINT64, FI_SUM, add), add, 101, 202);
	expect(fi_atomicv(ep, adds, NULL, 2, TARGET, FI_UINT64, FI_SUM, adds), adds, 103, 203);
	expect(fi_inject_atomic(ep, add, 1, TARGET, FI_UINT64, FI_SUM), NULL, 104, 203);
	expect(fi_fetch_atomic(ep, add, 2, NULL, old, NULL, TARGET, FI_UINT64, FI_SUM, old), old, 105, 205);
	assert_true(old[0] == 104 && old[1] == 203);
	expect(fi_fetch_atomicv(ep, NULL, NULL, 0, &olds, NULL, 1, TARGET, FI_UINT64, FI_ATOMIC_READ, old), old, 105,
	       205);
	assert_true(old[0] == 105 && old[1] == 205);
	expect(fi_compare_atomic(ep, add, 2, NULL, wanted, NULL, old, NULL, TARGET, FI_UINT64, FI_CSWAP, old), old, 1,
	       205);
	expect(fi_compare_atomicv(ep, adds, NULL, 2, &wanteds, NULL, 1, &olds, NULL, 1, TARGET, FI_UINT64, FI_CSWAP_NE,
				  old),
	       old, 2, 1);
	assert_true(old[0] == 1 && old[1] == 205);
}

static void atomics_state_their_limits(void **state)
{
	struct fi_atomic_attr plain, compare;
	size_t count;

	OK(fi_query_atomic(initiator.domain, FI_UINT32, FI_SUM, &plain, 0));
	OK(fi_query_atomic(initiator.domain, FI_UINT32, FI_CSWAP, &compare, FI_COMPARE_ATOMIC));
	assert_int_equal(plain.size, sizeof(uint32_t));
	assert_int_equal(compare.count, plain.count / 2);
	OK(fi_fetch_atomicvalid(initiator.ep, FI_UINT32, FI_SUM, &count));
	assert_int_equal(count, plain.count);
	assert_int_equal(fi_atomicvalid(initiator.ep, FI_FLOAT, FI_BOR, &count), -FI_EOPNOTSUPP);
	assert_int_equal(fi_query_atomic(initiator.domain, FI_UINT32, FI_SUM, &plain, FI_TAGGED), -FI_EOPNOTSUPP);
}

static void injected_writes(void **state)
{
	const uint64_t words[] = { 1, 2 };

	expect(fi_inject_write(initiator.ep, words, sizeof(words[0]), TARGET), NULL, 1, 200);
	assert_int_equal(target_entry.flags, 0);
	expect(fi_inject_writedata(initiator.ep, words, sizeof(words), 77, TARGET), NULL, 1, 2);
	assert_int_equal(target_entry.data, 77);
}

static void tagged_messages_with_data(void **state)
{
	uint64_t word = 5;

	OK(fi_trecv(target.ep, &window[0], sizeof(word), NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	OK(fi_trecv(target.ep, &window[1], sizeof(word), NULL, FI_ADDR_UNSPEC, 2, 0, NULL));
	expect(fi_tsenddata(initiator.ep, &word, sizeof(word), NULL, 77, peer, 2, &word), &word, 100, 5);
	assert_int_equal(target_entry.data, 77);
	expect(fi_tinjectdata(initiator.ep, &word, sizeof(word), 88, peer, 1), NULL, 5, 5);
	assert_int_equal(target_entry.data, 88);
}

static void default_flags_can_be_changed(void **state)
{
	uint64_t word = 5, flags = FI_TRANSMIT;

	OK(fi_control(&initiator.ep->fid, FI_SETOPSFLAG, &(uint64_t){ FI_TRANSMIT | FI_DELIVERY_COMPLETE }));
	OK(fi_control(&initiator.ep->fid, FI_GETOPSFLAG, &flags));
	assert_int_equal(flags, FI_DELIVERY_COMPLETE);
	expect(fi_write(initiator.ep, &word, sizeof(word), NULL, TARGET, &word), &word, 5, 200);
	assert_int_equal(srd_fixture_stat(&target, "sent.RECEIPT"), 1);
	assert_int_equal(fi_control(&initiator.ep->fid, FI_GETOPSFLAG, &(uint64_t){ FI_TRANSMIT | FI_RECV }),
			 -FI_EINVAL);
}

static void an_address_survives_as_text(void **state)
{
	char name[FI_NAME_MAX], text[100];
	fi_addr_t again = FI_ADDR_NOTAVAIL;

	OK(fi_getname(&target.ep->fid, name, &(size_t){ sizeof(name) }));
	fi_av_straddr(initiator.av, name, text, &(size_t){ sizeof(text) });
	assert_int_equal(fi_av_insertsvc(initiator.av, text, NULL, &again, 0, NULL), 1);
	assert_int_equal(again, peer);
	for (const char *cut = ":]"; *cut; cut++) {
		*strrchr(text, *cut) = '\0';
		assert_int_equal(fi_av_insertsvc(initiator.av, text, NULL, &again, 0, NULL), -FI_EINVAL);
	}
}

static void a_changed_counter_forbids_sleep_once(void **state)
{
	struct fid_cntr *cntr;
	struct fid *fid;

	OK(fi_cntr_open(initiator.domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_FD }, &cntr, NULL));
	fid = &cntr->fid;
	OK(fi_trywait(initiator.fabric, &fid, 1));
	OK(fi_cntr_add(cntr, 3));
	assert_int_equal(fi_trywait(initiator.fabric, &fid, 1), -FI_EAGAIN);
	OK(fi_trywait(initiator.fabric, &fid, 1));
	assert_int_equal(fi_cntr_read(cntr), 3);
	OK(fi_close(fid));
}

#define WITH_FIXTURES(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_FIXTURES(atomics_in_every_form),
		WITH_FIXTURES(atomics_state_their_limits),
		WITH_FIXTURES(injected_writes),
		WITH_FIXTURES(tagged_messages_with_data),
		WITH_FIXTURES(default_flags_can_be_changed),
		WITH_FIXTURES(an_address_survives_as_text),
		WITH_FIXTURES(a_changed_counter_forbids_sleep_once),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
