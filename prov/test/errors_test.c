/* Every error reaches the application, however many there are and whatever the endpoint is bound to. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <sys/resource.h>

#include "core/ep.h"
#include "test/fixture.h"

#define OK(call) assert_int_equal(call, 0)
#define MANY_ERRORS 3000
#define LARGE_RING (1 << 17)
#define WRONG_KEY 999

static struct srd_fixture initiator, target;
static fi_addr_t peer;
static struct fid_eq *eq;
static uint64_t value;

static int set_up(void **state)
{
	srd_fixture_reset();
	srd_fixture_open(&initiator, 0);
	srd_fixture_open(&target, 1);
	peer = srd_fixture_insert(&initiator, &target);
	return fi_eq_open(target.fabric, &(struct fi_eq_attr){ 0 }, &eq, NULL);
}

static int tear_down(void **state)
{
	srd_fixture_close(&initiator);
	srd_fixture_close_ep(&target);
	OK(fi_close(&eq->fid));
	srd_fixture_close(&target);
	return 0;
}

static void exchange_packets(void)
{
	while (srd_mock_inflight())
		srd_mock_deliver(0);
	fi_cq_read(initiator.cq, NULL, 0);
	fi_cq_read(target.cq, NULL, 0);
}

static void the_eq_keeps_any_number_of_errors(void **state)
{
	struct fi_eq_err_entry error;
	size_t count = 0;

	OK(fi_ep_bind(target.ep, &eq->fid, 0));
	for (int i = 0; i < MANY_ERRORS; i++) {
		OK(fi_inject_write(initiator.ep, &value, sizeof(value), peer, 0, WRONG_KEY));
		exchange_packets();
	}
	for (; fi_eq_readerr(eq, &error, 0) > 0; count++)
		assert_int_equal(error.prov_errno, FI_SRD_ERR_BAD_KEY);
	assert_int_equal(count, MANY_ERRORS);
}

static void a_write_that_fails_at_its_target_after_its_completion_is_reported_there(void **state)
{
	static char source[2 * MOCK_MTU], window[sizeof(source)];
	struct fi_cq_err_entry entry;
	struct fi_eq_err_entry error;
	struct fid_mr *mr;

	OK(fi_ep_bind(target.ep, &eq->fid, 0));
	OK(fi_mr_reg(target.domain, window, sizeof(window), FI_REMOTE_WRITE, 0, 0, 0, &mr, NULL));
	OK(fi_write(initiator.ep, source, sizeof(source), NULL, peer, (uintptr_t)window, fi_mr_key(mr), NULL));
	exchange_packets();
	exchange_packets();
	OK(fi_close(&mr->fid));
	exchange_packets();
	assert_true(srd_fixture_next(&initiator, &entry));
	assert_int_equal(entry.err, 0);
	assert_true(fi_eq_readerr(eq, &error, 0) > 0);
	assert_int_equal(error.prov_errno, FI_SRD_ERR_MR_CLOSED);
}

/* Replaces the target's endpoint by one that is bound for receiving only, and fails a send of that. */
static void fail_a_send_without_a_cq(struct fid *for_receives, bool has_eq)
{
	struct fi_info info = { .caps = FI_MSG,
				.tx_attr = &(struct fi_tx_attr){ 0 },
				.rx_attr = &(struct fi_rx_attr){ 0 },
				.ep_attr = &(struct fi_ep_attr){ .type = FI_EP_RDM },
				.domain_attr = &(struct fi_domain_attr){ 0 } };

	srd_fixture_close_ep(&target);
	OK(fi_endpoint(target.domain, &info, &target.ep, NULL));
	OK(fi_ep_bind(target.ep, &target.av->fid, 0));
	OK(fi_ep_bind(target.ep, for_receives, FI_RECV));
	OK(has_eq ? fi_ep_bind(target.ep, &eq->fid, 0) : 0);
	OK(fi_enable(target.ep));
	OK(fi_send(target.ep, &value, sizeof(value), NULL, srd_fixture_insert(&target, &initiator), &value));
	srd_mock_complete(0, SRD_WC_UNREACHABLE);
}

static void an_error_of_a_side_without_a_cq_goes_to_the_eq(void **state)
{
	struct fi_eq_err_entry error;

	fail_a_send_without_a_cq(&target.cq->fid, true);
	assert_int_equal(fi_cq_read(target.cq, NULL, 0), -FI_EAGAIN);
	assert_true(fi_eq_readerr(eq, &error, 0) > 0);
	assert_int_equal(error.err, FI_EHOSTUNREACH);
	assert_ptr_equal(error.context, &value);
}

static void or_else_to_the_other_cq(void **state)
{
	struct fi_cq_err_entry entry;

	fail_a_send_without_a_cq(&target.cq->fid, false);
	assert_true(srd_fixture_next(&target, &entry));
	assert_int_equal(entry.err, FI_EHOSTUNREACH);
	assert_ptr_equal(entry.op_context, &value);
}

static void or_else_to_any_counter(void **state)
{
	struct fid_cntr *cntr;
	uint64_t errors;

	OK(fi_cntr_open(target.domain, &(struct fi_cntr_attr){ 0 }, &cntr, NULL));
	fail_a_send_without_a_cq(&cntr->fid, false);
	errors = fi_cntr_readerr(cntr);
	fail_a_send_without_a_cq(&target.cq->fid, false);
	OK(fi_close(&cntr->fid));
	assert_int_equal(errors, 1);
}

static void a_cq_that_cannot_grow_keeps_errors_and_says_overrun(void **state)
{
	struct srd_cq *cq = srd_to_cq(&initiator.cq->fid);
	struct fi_cq_err_entry entry = { 0 };
	struct rlimit old, now;

	for (int i = 0; i < LARGE_RING; i++)
		srd_cq_write(cq, &(struct srd_completion){ 0 }, NULL);
	OK(getrlimit(RLIMIT_AS, &old));
	OK(setrlimit(RLIMIT_AS, &(struct rlimit){ 0, old.rlim_max }));
	if (!getrlimit(RLIMIT_AS, &now) && now.rlim_cur) {
		print_message("needs RLIMIT_AS, which qemu-user ignores\n");
		skip();
	}
	for (uint64_t tag = 1; tag <= 2; tag++)
		srd_cq_write(cq, &(struct srd_completion){ .entry.tag = tag, .prov_errno = FI_SRD_ERR_CANCELED }, NULL);
	OK(setrlimit(RLIMIT_AS, &old));
	while (fi_cq_read(initiator.cq, &entry, 1) == 1)
		;
	for (uint64_t tag = 1; tag <= 2; tag++) {
		assert_int_equal(fi_cq_readerr(initiator.cq, &entry, 0), 1);
		assert_int_equal(entry.tag, tag);
	}
	assert_int_equal(fi_cq_read(initiator.cq, &entry, 1), -FI_EOVERRUN);
}

#define WITH_FIXTURES(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_FIXTURES(the_eq_keeps_any_number_of_errors),
		WITH_FIXTURES(a_write_that_fails_at_its_target_after_its_completion_is_reported_there),
		WITH_FIXTURES(an_error_of_a_side_without_a_cq_goes_to_the_eq),
		WITH_FIXTURES(or_else_to_the_other_cq),
		WITH_FIXTURES(or_else_to_any_counter),
		WITH_FIXTURES(a_cq_that_cannot_grow_keeps_errors_and_says_overrun),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
