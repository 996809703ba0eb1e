/* The short forms of libfabric's calls, which the scenarios leave out for the fi_*msg() that can do everything. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <rdma/fi_cm.h>

#include "test/station.h"

#define OK(call) assert_int_equal(call, 0)
#define TARGET peer, (uintptr_t)far, fi_mr_key(far_mr)

static struct station near_side, far_side;
static fi_addr_t peer;
static uint64_t far[2];
static struct fid_mr *far_mr;
static struct fi_cq_err_entry near_entry, far_entry; /* the latest of each side */

static int set_up(void **state)
{
	stations_reset();
	station_open(&near_side, 0);
	station_open(&far_side, 1);
	peer = station_meet(&near_side, &far_side);
	station_meet(&far_side, &near_side);
	far[0] = 100;
	far[1] = 200;
	return fi_mr_reg(far_side.domain, far, sizeof(far), FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &far_mr, NULL);
}

static int tear_down(void **state)
{
	OK(fi_close(&far_mr->fid));
	station_close(&near_side);
	station_close(&far_side);
	return 0;
}

static void take_latest(struct station *station, struct fi_cq_err_entry *latest)
{
	for (struct fi_cq_err_entry entry; station_next(station, &entry); *latest = entry)
		OK(entry.err);
}

/* Lets the call run to its end. The context is that of its completion, or NULL if it has none. */
static void expect(ssize_t result, const void *context, uint64_t first, uint64_t second)
{
	OK(result);
	near_entry = far_entry = (struct fi_cq_err_entry){ 0 };
	do {
		while (flight_count())
			flight_deliver(0);
		take_latest(&far_side, &far_entry);
		take_latest(&near_side, &near_entry);
	} while (flight_count());
	assert_ptr_equal(near_entry.op_context, context);
	assert_int_equal(near_entry.flags != 0, context != NULL);
	assert_int_equal(far[0], first);
	assert_int_equal(far[1], second);
}

static void atomics_in_every_form(void **state)
{
	uint64_t add[] = { 1, 2 }, old[2], wanted[] = { 105, 0 };
	struct fi_ioc adds[] = { { &add[1], 1 }, { &add[0], 1 } }, olds = { old, 2 }, wanteds = { wanted, 2 };
	struct fid_ep *ep = near_side.ep;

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

	OK(fi_query_atomic(near_side.domain, FI_UINT32, FI_SUM, &plain, 0));
	OK(fi_query_atomic(near_side.domain, FI_UINT32, FI_CSWAP, &compare, FI_COMPARE_ATOMIC));
	assert_int_equal(plain.size, sizeof(uint32_t));
	assert_int_equal(compare.count, plain.count / 2);
	OK(fi_fetch_atomicvalid(near_side.ep, FI_UINT32, FI_SUM, &count));
	assert_int_equal(count, plain.count);
	assert_int_equal(fi_atomicvalid(near_side.ep, FI_FLOAT, FI_BOR, &count), -FI_EOPNOTSUPP);
	assert_int_equal(fi_query_atomic(near_side.domain, FI_UINT32, FI_SUM, &plain, FI_TAGGED), -FI_EOPNOTSUPP);
}

static void injected_writes(void **state)
{
	const uint64_t words[] = { 1, 2 };

	expect(fi_inject_write(near_side.ep, words, sizeof(words[0]), TARGET), NULL, 1, 200);
	assert_int_equal(far_entry.flags, 0);
	expect(fi_inject_writedata(near_side.ep, words, sizeof(words), 77, TARGET), NULL, 1, 2);
	assert_int_equal(far_entry.data, 77);
}

static void tagged_messages_with_data(void **state)
{
	uint64_t word = 5;

	OK(fi_trecv(far_side.ep, &far[0], sizeof(word), NULL, FI_ADDR_UNSPEC, 1, 0, NULL));
	OK(fi_trecv(far_side.ep, &far[1], sizeof(word), NULL, FI_ADDR_UNSPEC, 2, 0, NULL));
	expect(fi_tsenddata(near_side.ep, &word, sizeof(word), NULL, 77, peer, 2, &word), &word, 100, 5);
	assert_int_equal(far_entry.data, 77);
	expect(fi_tinjectdata(near_side.ep, &word, sizeof(word), 88, peer, 1), NULL, 5, 5);
	assert_int_equal(far_entry.data, 88);
}

static void default_flags_can_be_changed(void **state)
{
	uint64_t word = 5, flags = FI_TRANSMIT;

	OK(fi_control(&near_side.ep->fid, FI_SETOPSFLAG, &(uint64_t){ FI_TRANSMIT | FI_DELIVERY_COMPLETE }));
	OK(fi_control(&near_side.ep->fid, FI_GETOPSFLAG, &flags));
	assert_int_equal(flags, FI_DELIVERY_COMPLETE);
	expect(fi_write(near_side.ep, &word, sizeof(word), NULL, TARGET, &word), &word, 5, 200);
	assert_int_equal(station_stat(&far_side, "sent.RECEIPT"), 1);
	assert_int_equal(fi_control(&near_side.ep->fid, FI_GETOPSFLAG, &(uint64_t){ FI_TRANSMIT | FI_RECV }),
			 -FI_EINVAL);
}

static void an_address_survives_as_text(void **state)
{
	char name[FI_NAME_MAX], text[100];
	fi_addr_t again = FI_ADDR_NOTAVAIL;

	OK(fi_getname(&far_side.ep->fid, name, &(size_t){ sizeof(name) }));
	fi_av_straddr(near_side.av, name, text, &(size_t){ sizeof(text) });
	assert_int_equal(fi_av_insertsvc(near_side.av, text, NULL, &again, 0, NULL), 1);
	assert_int_equal(again, peer);
	for (const char *cut = ":]"; *cut; cut++) {
		*strrchr(text, *cut) = '\0';
		assert_int_equal(fi_av_insertsvc(near_side.av, text, NULL, &again, 0, NULL), -FI_EINVAL);
	}
}

static void a_changed_counter_forbids_sleep_once(void **state)
{
	struct fid_cntr *counter;
	struct fid *fid;

	OK(fi_cntr_open(near_side.domain, &(struct fi_cntr_attr){ .wait_obj = FI_WAIT_FD }, &counter, NULL));
	fid = &counter->fid;
	OK(fi_trywait(near_side.fabric, &fid, 1));
	OK(fi_cntr_add(counter, 3));
	assert_int_equal(fi_trywait(near_side.fabric, &fid, 1), -FI_EAGAIN);
	OK(fi_trywait(near_side.fabric, &fid, 1));
	assert_int_equal(fi_cntr_read(counter), 3);
	OK(fi_close(fid));
}

#define ON_STATIONS(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		ON_STATIONS(atomics_in_every_form),
		ON_STATIONS(atomics_state_their_limits),
		ON_STATIONS(injected_writes),
		ON_STATIONS(tagged_messages_with_data),
		ON_STATIONS(default_flags_can_be_changed),
		ON_STATIONS(an_address_survives_as_text),
		ON_STATIONS(a_changed_counter_forbids_sleep_once),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
