/* The data path on the rings, against plain memory: what the model cannot see, or never does. */
#include <errno.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cmocka.h>

#include "nic/efa/efa.h"

#define DEPTH 4096
#define CQ_SIZE 4
#define QPN 7

/* As in rdma-core's efadv.h. */
static struct offered_wq {
	uint64_t comp_mask;
	void *buffer;
	uint32_t entry_size, num_entries;
	uint32_t *doorbell;
	uint32_t max_batch;
	uint16_t caps, reserved;
} offered_sq, offered_rq;

static uint32_t sq_doorbell, rq_doorbell, cq_doorbell;
static struct efa_cqe cqes[CQ_SIZE];
static struct efa_rx_desc rx_descs[8];
static struct efa_cq cq;
static struct efa_qp qp;
static struct srd_wr wrs[DEPTH + 1];
static const struct srd_ah ah = { .ahn = 3 };

static int query_wqs(struct ibv_qp *ibv_qp, struct offered_wq *sq, struct offered_wq *rq, uint32_t size)
{
	assert_int_equal(size, sizeof(*sq));
	*sq = offered_sq;
	*rq = offered_rq;
	return 0;
}

void *__wrap_dlsym(void *library, const char *name);
void *__wrap_dlsym(void *library, const char *name)
{
	return strcmp(name, "efadv_query_qp_wqs") ? NULL : query_wqs;
}

static int open_qp(void)
{
	return srd_efa_rings_open_qp(&qp, &(struct ibv_qp_cap){ DEPTH, 4, 2, 2, SRD_MAX_INLINE });
}

static int set_up(void **state)
{
	static struct ibv_qp_ex ibv_qp;
	void *ring = mmap(NULL, (size_t)DEPTH * EFA_WIDE_WQE_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
			  -1, 0);

	offered_sq = (struct offered_wq){ 0, ring, EFA_WQE_SIZE, DEPTH, &sq_doorbell, UINT16_MAX, 0, 0 };
	offered_rq = (struct offered_wq){ 0, rx_descs, sizeof(*rx_descs), 8, &rq_doorbell, 8, 0, 0 };
	sq_doorbell = rq_doorbell = cq_doorbell = 0;
	memset(cqes, 0, sizeof(cqes));
	cq = (struct efa_cq){ .ring = { cqes, &cq_doorbell, cqes, cqes + CQ_SIZE, 0, 0, EFA_CQE_PHASE },
			      .size = CQ_SIZE };
	qp = (struct efa_qp){ .qp.qpn = QPN, .cq = &cq, .ibv_qp = &ibv_qp };
	return ring == MAP_FAILED;
}

static int tear_down(void **state)
{
	srd_efa_rings_close_qp(&qp);
	return munmap(offered_sq.buffer, (size_t)DEPTH * EFA_WIDE_WQE_SIZE);
}

static struct srd_wr *list_of(size_t count)
{
	for (size_t i = 0; i < count; i++)
		wrs[i] = (struct srd_wr){ .next = i + 1 < count ? &wrs[i + 1] : NULL, .ah = &ah, .num_sge = 1 };
	return wrs;
}

static volatile uint32_t doorbell_at_fault;

static void note_doorbell(int number, siginfo_t *info, void *context)
{
	doorbell_at_fault = sq_doorbell;
	mprotect(info->si_addr, 1, PROT_READ | PROT_WRITE);
}

/* The ring's second page is read-only, so its first WQE shows the doorbell in the middle of the post. */
static void a_long_list_is_rung_in_batches(void **state)
{
	const size_t page_size = getpagesize(), in_a_page = page_size / EFA_WQE_SIZE;
	struct sigaction before;

	offered_sq.max_batch = 24;
	assert_int_equal(open_qp(), 0);
	mprotect((char *)offered_sq.buffer + page_size, page_size, PROT_READ);
	sigaction(SIGSEGV, &(struct sigaction){ .sa_sigaction = note_doorbell, .sa_flags = SA_SIGINFO }, &before);
	assert_int_equal(srd_efa_rings_post_send(&qp, list_of(in_a_page + 5)), 0);
	sigaction(SIGSEGV, &before, NULL);
	assert_int_equal(doorbell_at_fault, in_a_page / 24 * 24);
	assert_int_equal(sq_doorbell, in_a_page + 5);
}

static void a_wide_wqe_is_written_whole(void **state)
{
	const uint64_t *second = (uint64_t *)offered_sq.buffer + 2UL * EFA_WQE_WORDS;

	offered_sq.entry_size = EFA_WIDE_WQE_SIZE;
	memset(offered_sq.buffer, 0xff, 3UL * EFA_WIDE_WQE_SIZE);
	assert_int_equal(open_qp(), 0);
	assert_int_equal(srd_efa_rings_post_send(&qp, list_of(2)), 0);
	assert_int_equal(second[0], 0x000100001c800001);
	assert_int_equal(second[1], 0x0000000300000000);
	assert_memory_equal(second + 2, (uint64_t[14]){ 0 }, 14 * sizeof(uint64_t));
	assert_int_equal(second[16], UINT64_MAX);
}

static void a_list_with_one_bad_request_posts_nothing(void **state)
{
	const struct srd_wr bad[] = { { .num_sge = 3 },
				      { .is_inline = true, .sg_list = { { .length = SRD_MAX_INLINE + 1 } } },
				      { .opcode = SRD_OPCODE_RDMA_READ, .num_sge = 2 },
				      { .opcode = SRD_OPCODE_RDMA_WRITE, .num_sge = 1, .is_inline = true } };

	assert_int_equal(open_qp(), 0);
	assert_int_equal(srd_efa_rings_post_send(&qp, list_of(DEPTH + 1)), -ENOMEM);
	for (size_t i = 0; i < ARRAY_SIZE(bad); i++) {
		list_of(2)[1] = bad[i];
		assert_int_equal(srd_efa_rings_post_send(&qp, wrs), -EINVAL);
	}
	assert_int_equal(sq_doorbell, 0);
	assert_int_equal(srd_efa_rings_post_send(&qp, list_of(DEPTH)), 0);
}

static void receives_stop_at_the_first_that_does_not_fit(void **state)
{
	struct ibv_sge sges[3] = { { 0x1000, 100000, 0xff000005 }, { 0x2000, 9, 6 } };
	struct ibv_recv_wr list[5], *bad = NULL;

	assert_int_equal(open_qp(), 0);
	for (size_t i = 0; i < ARRAY_SIZE(list); i++)
		list[i] = (struct ibv_recv_wr){ i + 1, i < 4 ? &list[i + 1] : NULL, sges, i == 1 ? 3 : 2 };
	assert_int_equal(srd_efa_rings_post_recv(&qp, list, &bad), -EINVAL);
	assert_ptr_equal(bad, &list[1]);
	assert_memory_equal(rx_descs,
			    ((struct efa_rx_desc[]){ { 0x1000, 0, 0xffff, 0x40000005 }, { 0x2000, 0, 9, 0x80000006 } }),
			    2 * sizeof(*rx_descs));
	list[1].num_sge = 2;
	assert_int_equal(srd_efa_rings_post_recv(&qp, &list[1], &bad), -ENOMEM);
	assert_ptr_equal(bad, &list[4]);
	assert_int_equal(rq_doorbell, 8);
}

static void a_cqe_of_no_request_is_left_out(void **state)
{
	const uint8_t sent = EFA_CQE_SEND_QUEUE | EFA_CQE_PHASE;
	struct srd_wc wcs[CQ_SIZE];

	assert_int_equal(open_qp(), 0);
	assert_int_equal(srd_efa_rings_post_send(&qp, list_of(2)), 0);
	cqes[0] = (struct efa_cqe){ .id = 0, .flags = sent, .qpn = QPN + 1 };
	cqes[1] = cqes[2] = (struct efa_cqe){ .id = 1, .status = SRD_WC_RNR, .flags = sent, .qpn = QPN };
	cqes[3] = (struct efa_cqe){ .id = DEPTH, .flags = sent, .qpn = QPN };
	assert_int_equal(srd_efa_rings_poll(&cq, &qp, wcs, NULL, CQ_SIZE), 1);
	assert_ptr_equal(wcs[0].wr, &wrs[1]);
	assert_int_equal(wcs[0].status, SRD_WC_RNR);
	assert_int_equal(cq_doorbell, 4);

	/* A removed card leaves zeroes, which have the phase of the second lap. */
	memset(cqes, 0, sizeof(cqes));
	assert_int_equal(srd_efa_rings_poll(&cq, &qp, wcs, NULL, CQ_SIZE), 0);
	cq.ring.events = 5;
	srd_efa_rings_arm(&cq);
	assert_int_equal(cq_doorbell, 0xa0000008);
}

static void queues_of_an_unknown_form_are_refused(void **state)
{
	offered_sq.caps = 2;
	assert_int_equal(open_qp(), -EPROTO);
	offered_sq.caps = 1;
	offered_sq.entry_size = 256;
	assert_int_equal(open_qp(), -EPROTO);
	offered_sq.entry_size = EFA_WQE_SIZE;
	assert_int_equal(open_qp(), 0);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = { TEST(a_long_list_is_rung_in_batches),
					    TEST(a_wide_wqe_is_written_whole),
					    TEST(a_list_with_one_bad_request_posts_nothing),
					    TEST(receives_stop_at_the_first_that_does_not_fit),
					    TEST(a_cqe_of_no_request_is_left_out),
					    TEST(queues_of_an_unknown_form_are_refused) };

	return cmocka_run_group_tests(tests, NULL, NULL);
}
