/* The verbs back end on mock cards, where the test loses CM messages, moves the clock and makes verbs fail. */
#include <arpa/inet.h>
#include <poll.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>

#include <cmocka.h>

#include "nic/rc/cm.h"
#include "test/mock_verbs.h"
#include "util/tunables.h"

#define DEPTH 512
#define TIMEOUT_MS 1600
#define REQ_INTERVAL_MS 101
#define BAD_KEY (MOCK_KEY + 1)

static struct node {
	struct srd_card card;
	struct ibv_pd pd;
	struct srd_nic nic;
	struct srd_ah ah; /* for this node's card */
	struct srd_qp *qp;
	uint32_t qkey;
	bool is_busy; /* does not poll */

	struct srd_wr wrs[DEPTH];
	uint64_t numbers[DEPTH]; /* what each WR sends: its index */
	uint64_t inbox[DEPTH][16];
	struct srd_wc sent[DEPTH], received[DEPTH];
	size_t wr_count, recv_count, sent_count, received_count;
} nodes[MOCK_CARDS], *const a = &nodes[0], *const b = &nodes[1], *const c = &nodes[2];

static const struct srd_nic_ops *const ops = &srd_rc_ops;

static struct mock_card *mock_of(const struct node *node)
{
	return &mock_verbs.cards[node - nodes];
}

/* The GID is prefix followed by the node's number. */
static void set_gid(const struct node *node, size_t index, enum ibv_gid_type type, const char *prefix)
{
	struct ibv_gid_entry *entry = &mock_of(node)->gids[index];
	char text[INET6_ADDRSTRLEN];

	snprintf(text, sizeof(text), "%s%td", prefix, node - nodes + 1);
	assert_int_equal(inet_pton(AF_INET6, text, &entry->gid), 1);
	entry->gid_type = type;
}

static bool describe(struct node *node)
{
	return ops->describe(&mock_of(node)->context, &node->card);
}

static int create_qp(struct node *node, bool datagram)
{
	static uint32_t next_qkey = 0x1234;
	const struct srd_qp_init_attr attr = {
		DEPTH, DEPTH, 1, .qkey = node->qkey = next_qkey++, .datagram = datagram, .notifies = true
	};

	node->wr_count = node->recv_count = node->sent_count = node->received_count = 0;
	return ops->create_qp(&node->nic, &attr, &node->qp);
}

static void destroy_qp(struct node *node)
{
	if (node->qp)
		ops->destroy_qp(node->qp);
	node->qp = NULL;
}

static void open_nodes(bool datagram)
{
	for (struct node *node = nodes; node < nodes + MOCK_CARDS; node++) {
		assert_true(describe(node));
		assert_int_equal(ops->create_ah(&node->nic, &node->card.gid, &node->ah), 0);
		assert_int_equal(create_qp(node, datagram), 0);
	}
}

static void close_nodes(void)
{
	for (struct node *node = nodes; node < nodes + MOCK_CARDS; node++) {
		destroy_qp(node);
		if (node->ah.ibv_ah)
			ops->destroy_ah(&node->ah);
		node->ah.ibv_ah = NULL;
	}
}

static size_t open_fds(void)
{
	size_t count = 0;

	for (int fd = 0; fd < 64; fd++) {
		struct pollfd probe = { .fd = fd };

		count += !poll(&probe, 1, 0) || probe.revents != POLLNVAL;
	}
	return count;
}

static size_t fds_before;

/* The cards differ in their MTUs and their limits on reads, on which each connection has to agree. */
static int set_up_cards(void **state)
{
	static struct ibv_device device = { .transport_type = IBV_TRANSPORT_IB, .name = "mock_0" };

	mock_verbs_reset();
	fds_before = open_fds();
	srd_tunables = (struct srd_tunables){ .gid_index = SRD_UNSET, .verbs_timeout = TIMEOUT_MS };
	memset(nodes, 0, sizeof(nodes));
	for (int i = 0; i < MOCK_CARDS; i++) {
		struct node *node = &nodes[i];

		node->card = (struct srd_card){ .device = &device,
						.dev_attr = { .max_srq = 1,
							      .max_qp_wr = DEPTH,
							      .max_srq_wr = DEPTH,
							      .max_sge = 4,
							      .max_srq_sge = 4,
							      .max_qp_rd_atom = 16 >> i,
							      .max_qp_init_rd_atom = 16 },
						.port = { .state = IBV_PORT_ACTIVE,
							  .active_mtu = IBV_MTU_1024 + i,
							  .gid_tbl_len = MOCK_GIDS,
							  .link_layer = IBV_LINK_LAYER_ETHERNET } };
		node->pd.context = &mock_of(node)->context;
		node->nic = (struct srd_nic){ &node->card, node->pd.context, &node->pd };
		set_gid(node, 1, IBV_GID_TYPE_ROCE_V2, "::ffff:192.0.2.");
	}
	return 0;
}

static int set_up(void **state)
{
	set_up_cards(state);
	open_nodes(false);
	return 0;
}

static int tear_down(void **state)
{
	close_nodes();
	assert_int_equal(mock_verbs.objects, 0);
	assert_int_equal(open_fds(), fds_before);
	return 0;
}

static void post_recv(struct node *node, uint32_t length)
{
	void *buffer = node->inbox[node->recv_count++];
	struct ibv_sge sge = { (uintptr_t)buffer, length, MOCK_KEY };
	struct ibv_recv_wr *bad_wr, wr = { .wr_id = (uintptr_t)buffer, .sg_list = &sge, .num_sge = 1 };

	assert_int_equal(ops->post_recv(node->qp, &wr, &bad_wr), 0);
}

static void post_recvs(struct node *node, size_t count)
{
	while (count--)
		post_recv(node, sizeof(node->inbox[0]));
}

/* A WR for 8 bytes. An RDMA one reaches the last buffer of the destination's inbox. */
static struct srd_wr *new_wr(struct node *from, struct node *to, enum srd_opcode opcode)
{
	const size_t index = from->wr_count++;

	from->numbers[index] = index;
	from->wrs[index] = (struct srd_wr){ .ah = &to->ah,
					    .qpn = to->qp->qpn,
					    .qkey = to->qkey,
					    .opcode = opcode,
					    .num_sge = 1,
					    .sg_list = { { (uintptr_t)&from->numbers[index], 8, MOCK_KEY } },
					    .remote_addr = (uintptr_t)to->inbox[DEPTH - 1],
					    .rkey = MOCK_KEY };
	return &from->wrs[index];
}

static void post(struct node *from, struct srd_wr *wr)
{
	assert_int_equal(ops->post_send(from->qp, wr), 0);
}

static void post_sends(struct node *from, struct node *to, size_t count)
{
	while (count--)
		post(from, new_wr(from, to, SRD_OPCODE_SEND));
}

static void take_completions(struct node *node)
{
	struct srd_wc wcs[5];

	for (size_t count; (count = ops->poll(node->qp, wcs, ARRAY_SIZE(wcs)));)
		for (const struct srd_wc *wc = wcs; wc < wcs + count; wc++)
			if (wc->opcode == SRD_OPCODE_SEND)
				node->sent[node->sent_count++] = *wc;
			else
				node->received[node->received_count++] = *wc;
}

/* Moves the clock on, and then gives everything enough turns to settle. */
static void run(uint64_t ms)
{
	for (int turn = 0; turn < 10; turn++) {
		mock_verbs_run(turn ? 0 : ms);
		for (struct node *node = nodes; node < nodes + MOCK_CARDS; node++)
			if (node->qp && !node->is_busy)
				take_completions(node);
	}
}

static void run_for_timeouts(size_t count)
{
	while (count--)
		run(TIMEOUT_MS + 1);
}

/* Exactly these WRs have completed since the last check, in the order of their posting. */
#define assert_sent(node, ...) \
	check_sent(node, (const uint8_t[]){ __VA_ARGS__ }, sizeof((const uint8_t[]){ __VA_ARGS__ }))

static void check_sent(struct node *node, const uint8_t *statuses, size_t count)
{
	assert_int_equal(node->sent_count, count);
	for (size_t i = 0; i < count; i++) {
		assert_ptr_equal(node->sent[i].wr, &node->wrs[node->wr_count - count + i]);
		assert_int_equal(node->sent[i].status, statuses[i]);
	}
	node->sent_count = 0;
}

static void assert_source(const struct srd_wc *wc, const struct node *from)
{
	assert_int_equal(wc->status, SRD_WC_SUCCESS);
	assert_true(wc->has_gid);
	assert_memory_equal(&wc->gid, &from->card.gid, sizeof(wc->gid));
	assert_int_equal(wc->qpn, from->qp->qpn);
}

static void assert_last_received(const struct node *to, const struct node *from)
{
	const struct srd_wc *wc = &to->received[to->received_count - 1];

	assert_int_equal(to->received_count, to->recv_count);
	assert_source(wc, from);
	assert_int_equal(wc->length, 8);
	assert_int_equal(*(uint64_t *)wc->wr, from->wr_count - 1);
}

static void transfer(struct node *from, struct node *to)
{
	post_recvs(to, 1);
	post_sends(from, to, 1);
	run(0);
	assert_sent(from, SRD_WC_SUCCESS);
	assert_last_received(to, from);
}

/* Connecting */

static void test_one_connection_carries_more_than_its_send_queue_holds(void **state)
{
	const size_t count = 3 * SRD_RC_SQ_DEPTH + 1;

	post_recvs(b, count);
	post_sends(a, b, count);
	run(0);
	check_sent(a, (const uint8_t[DEPTH]){ SRD_WC_SUCCESS }, count);
	assert_int_equal(b->received_count, count);
	for (size_t i = 0; i < count; i++) {
		assert_source(&b->received[i], a);
		assert_int_equal(b->inbox[i][0], i);
	}
	assert_int_equal(mock_verbs.rc_qps_created, 2);
	assert_int_equal(mock_verbs.datagrams, 2);
}

static void test_two_sides_connect_at_once(void **state)
{
	post_recvs(a, 1);
	post_recvs(b, 1);
	post_sends(a, b, 1);
	post_sends(b, a, 1);
	run(0);
	assert_sent(a, SRD_WC_SUCCESS);
	assert_sent(b, SRD_WC_SUCCESS);
	assert_last_received(a, b);
	assert_last_received(b, a);
	assert_int_equal(mock_verbs.rc_qps_created, 4);
}

static void test_a_qp_connects_to_itself(void **state)
{
	transfer(a, a);
}

static void test_lost_cm_messages_are_repeated(void **state)
{
	mock_verbs.datagrams_to_drop = 1 << 0 | 1 << 2; /* the first request, and the reply to the second */
	post_recvs(b, 1);
	post_sends(a, b, 1);
	run(0);
	run(REQ_INTERVAL_MS);
	assert_int_equal(mock_verbs.datagrams, 3);
	assert_int_equal(a->sent_count, 0);
	run(REQ_INTERVAL_MS);
	assert_sent(a, SRD_WC_SUCCESS);
	assert_last_received(b, a);
	assert_int_equal(mock_verbs.datagrams, 5);
	assert_int_equal(mock_verbs.rc_qps_created, 2);
}

static void test_duplicate_cm_messages_make_one_connection(void **state)
{
	mock_verbs.datagrams_to_repeat = UINT64_MAX;
	transfer(a, b);
	assert_int_equal(mock_verbs.datagrams, 3);
	assert_int_equal(mock_verbs.rc_qps_created, 2);
}

static void test_a_silent_peer_is_unreachable_after_the_timeout(void **state)
{
	mock_of(b)->is_unplugged = true;
	post_sends(a, b, 2);
	run(0);
	run(TIMEOUT_MS - 1);
	assert_int_equal(a->sent_count, 0);
	run(REQ_INTERVAL_MS);
	assert_sent(a, SRD_WC_UNREACHABLE, SRD_WC_UNREACHABLE);
	assert_int_equal(mock_verbs.rc_qps, 0);

	mock_of(b)->is_unplugged = false;
	transfer(a, b);
}

static void test_a_silent_peer_holds_up_no_other(void **state)
{
	mock_of(b)->is_unplugged = true;
	post_sends(a, b, 1);
	transfer(a, c);
}

static void test_closing_while_connecting_frees_everything(void **state)
{
	mock_of(b)->is_unplugged = true;
	post_sends(a, b, 1);
	run(0);
	assert_int_equal(mock_verbs.rc_qps, 1);
	destroy_qp(a);
	run_for_timeouts(1);
	assert_int_equal(mock_verbs.rc_qps, 0);
	assert_int_equal(mock_verbs.datagrams, 1);
}

/* Work requests */

static void test_rdma_and_immediate_data(void **state)
{
	struct srd_wr *read = new_wr(a, b, SRD_OPCODE_RDMA_READ), *write = new_wr(a, b, SRD_OPCODE_RDMA_WRITE),
		      *send = new_wr(a, b, SRD_OPCODE_SEND);

	b->inbox[DEPTH - 1][0] = 77;
	read->next = write;
	write->next = send;
	write->has_imm = send->has_imm = send->is_inline = true;
	write->imm_data = 5;
	send->imm_data = 6;
	send->sg_list[0].lkey = BAD_KEY; /* inline data needs none */
	send->num_sge = 2;		 /* the second is empty */
	post_recv(b, 0);
	post_recvs(b, 1);
	post(a, read);
	run(0);
	assert_sent(a, SRD_WC_SUCCESS, SRD_WC_SUCCESS, SRD_WC_SUCCESS);
	assert_int_equal(a->numbers[0], 77);
	assert_int_equal(b->inbox[DEPTH - 1][0], 1);
	assert_source(&b->received[0], a);
	assert_last_received(b, a);
	for (size_t i = 0; i < 2; i++) {
		assert_int_equal(b->received[i].opcode, i ? SRD_OPCODE_RECV : SRD_OPCODE_RECV_RDMA_IMM);
		assert_true(b->received[i].has_imm);
		assert_int_equal(b->received[i].imm_data, 5 + i);
	}
}

/* RC flushes the send behind the bad WR, which a second connection must then deliver, once. */
static void assert_fails_alone(struct srd_wr *wr, enum srd_wc_status status)
{
	post_recvs(b, 1);
	post(a, wr);
	post_sends(a, b, 1);
	run(0);
	assert_sent(a, status, SRD_WC_SUCCESS);
	assert_last_received(b, a);
	assert_int_equal(mock_verbs.rc_qps_created, 4);
	assert_int_equal(mock_verbs.rc_qps, 2);
}

static void test_a_bad_rkey_fails_alone(void **state)
{
	struct srd_wr *wr = new_wr(a, b, SRD_OPCODE_RDMA_WRITE);

	wr->rkey = BAD_KEY;
	assert_fails_alone(wr, SRD_WC_BAD_RKEY);
}

static void test_a_bad_lkey_fails_alone(void **state)
{
	struct srd_wr *wr = new_wr(a, b, SRD_OPCODE_SEND);

	wr->sg_list[0].lkey = BAD_KEY;
	assert_fails_alone(wr, SRD_WC_BAD_LKEY);
}

static void test_a_short_receive_fails_alone(void **state)
{
	post_recv(b, 4);
	assert_fails_alone(new_wr(a, b, SRD_OPCODE_SEND), SRD_WC_RECV_TOO_SHORT);
	assert_int_equal(b->received[0].status, SRD_WC_RECV_TOO_SHORT);
}

static void test_what_the_peer_may_have_executed_is_not_repeated(void **state)
{
	struct srd_wr *read = new_wr(a, b, SRD_OPCODE_RDMA_READ);

	read->sg_list[0].lkey = BAD_KEY;
	post(a, read);
	post_sends(a, b, 1);
	run(0);
	assert_sent(a, SRD_WC_BAD_LKEY, SRD_WC_FLUSHED);
	transfer(a, b);
}

static void test_rnr_fails_the_sends_but_not_the_rdma_behind_them(void **state)
{
	post_sends(a, b, 2);
	post(a, new_wr(a, b, SRD_OPCODE_RDMA_WRITE));
	run(0);
	assert_sent(a, SRD_WC_RNR, SRD_WC_RNR, SRD_WC_SUCCESS);
	assert_int_equal(b->inbox[DEPTH - 1][0], 2);
	transfer(a, b);
}

static void test_a_receiver_that_does_not_poll_keeps_a_bounded_number_of_qps(void **state)
{
	b->is_busy = true;
	for (int i = 0; i < 200; i++) {
		post_sends(a, b, 1);
		run(0);
		assert_sent(a, SRD_WC_RNR);
	}
	assert_in_range(mock_verbs.rc_qps, 2, 65);
	b->is_busy = false;
	run(0);
	assert_int_equal(mock_verbs.rc_qps, 1);
	transfer(a, b);
}

static void test_a_message_keeps_its_source_after_the_sender_has_reconnected(void **state)
{
	b->is_busy = true;
	post_recvs(b, 20);
	post_sends(a, b, 21);
	run(0);
	assert_int_equal(a->sent[20].status, SRD_WC_RNR);
	post(a, new_wr(a, b, SRD_OPCODE_RDMA_WRITE));
	run(0);
	assert_int_equal(mock_verbs.rc_qps, 3);
	b->is_busy = false;
	run(0);
	assert_int_equal(b->received_count, 20);
	for (size_t i = 0; i < 20; i++)
		assert_source(&b->received[i], a);
	assert_int_equal(mock_verbs.rc_qps, 2);
}

static void test_a_peer_that_stops_answering_fails_all_wrs(void **state)
{
	uint8_t statuses[SRD_RC_SQ_DEPTH + 10];

	transfer(a, b);
	mock_of(b)->is_unplugged = true;
	post_sends(a, b, sizeof(statuses));
	run(0);
	check_sent(a, memset(statuses, SRD_WC_UNRESPONSIVE, sizeof(statuses)), sizeof(statuses));
	mock_of(b)->is_unplugged = false;
	transfer(a, b);
}

static void test_wrs_that_the_driver_refuses_complete_with_an_error(void **state)
{
	transfer(a, b);
	mock_verbs.refuses_sends = true;
	post_sends(a, b, 2);
	run(0);
	assert_sent(a, SRD_WC_QP_ERROR, SRD_WC_QP_ERROR);
	mock_verbs.refuses_sends = false;
	transfer(a, b);
}

/* The keepalive */

static void test_both_ends_free_the_qps_of_a_peer_that_has_gone(void **state)
{
	transfer(a, b);
	transfer(b, a);
	transfer(a, c);
	destroy_qp(b);
	assert_int_equal(mock_verbs.rc_qps, 4);
	run_for_timeouts(6);
	assert_int_equal(mock_verbs.rc_qps, 2);
	assert_int_equal(a->sent_count, 0);
	transfer(a, c);
	assert_int_equal(mock_verbs.rc_qps_created, 6);
}

static void test_a_peer_that_does_not_poll_keeps_its_connections(void **state)
{
	transfer(a, b);
	transfer(b, a);
	b->is_busy = true;
	run_for_timeouts(20);
	assert_in_range(mock_verbs.empty_writes, 2, 10);
	b->is_busy = false;
	transfer(a, b);
	transfer(b, a);
	assert_int_equal(mock_verbs.rc_qps_created, 4);
}

static void test_a_connection_in_use_is_not_probed(void **state)
{
	for (int i = 0; i < 10; i++) {
		transfer(a, b);
		run_for_timeouts(1);
	}
	assert_int_equal(mock_verbs.empty_writes, 0);
}

/* Events */

static bool is_signalled(const struct node *node)
{
	return poll(&(struct pollfd){ node->qp->event_fd, POLLIN, 0 }, 1, 0);
}

static void test_a_sleeper_is_woken_by_a_connection_and_by_a_completion(void **state)
{
	post_recvs(b, 1);
	post_sends(a, b, 1);
	ops->arm(a->qp);
	ops->arm(b->qp);
	assert_false(is_signalled(a));
	mock_verbs_run(0);
	assert_true(is_signalled(a));

	ops->arm(a->qp);
	ops->arm(b->qp);
	take_completions(a);
	assert_false(is_signalled(a) || is_signalled(b));
	mock_verbs_run(0);
	assert_true(is_signalled(a) && is_signalled(b));
	ops->arm(b->qp);
	assert_false(is_signalled(b));
}

/* Verbs that fail */

static void test_a_qp_that_cannot_be_created_leaves_nothing(void **state)
{
	size_t objects, fds;

	destroy_qp(a);
	objects = mock_verbs.objects;
	fds = open_fds();
	for (int datagram = 1; datagram >= 0; datagram--) {
		size_t call = 1;
		int error;

		destroy_qp(a);
		for (mock_verbs.failing_call = call; (error = create_qp(a, datagram));
		     mock_verbs.failing_call = ++call) {
			assert_int_equal(error, -ENOMEM);
			assert_int_equal(mock_verbs.objects, objects);
			assert_int_equal(open_fds(), fds);
		}
		/* No failure was passed over. */
		assert_int_equal(mock_verbs.failing_call, 1);
		assert_true(call > 5);
		mock_verbs.failing_call = 0;
	}
	transfer(a, b);
}

static void test_a_failure_at_any_step_of_connecting_is_reported_or_overcome(void **state)
{
	size_t reported = 0, overcome = 0;

	for (size_t call = 1;; call++) {
		close_nodes();
		assert_int_equal(mock_verbs.objects, 0);
		open_nodes(false);
		mock_verbs.failing_call = call;
		post_recvs(b, 1);
		post_sends(a, b, 1);
		run(0);
		if (mock_verbs.failing_call)
			break;
		run(REQ_INTERVAL_MS);
		assert_int_equal(a->sent_count, 1);
		assert_int_equal(b->received_count, !a->sent[0].status);
		if (!a->sent[0].status) {
			overcome++;
			continue;
		}
		reported++;
		a->sent_count = 0;
		post_sends(a, b, 1);
		run(0);
		assert_sent(a, SRD_WC_SUCCESS);
		assert_last_received(b, a);
	}
	/* Each side takes an AH, a QP and three changes of state. The passive side's failures look like a lost reply.
	 */
	assert_int_equal(reported, 5);
	assert_int_equal(overcome, 5);
}

/* Ports and datagrams */

static void test_the_gid_that_routes_best_is_chosen(void **state)
{
	static const int best_first[] = { 1, 3, 2, 0 };

	set_gid(a, 0, IBV_GID_TYPE_ROCE_V1, "::ffff:192.0.2.");
	set_gid(a, 2, IBV_GID_TYPE_ROCE_V2, "fe80::");
	set_gid(a, 3, IBV_GID_TYPE_ROCE_V2, "2001:db8::");
	for (size_t i = 0; i < MOCK_GIDS; i++) {
		struct ibv_gid_entry *entry = &mock_of(a)->gids[best_first[i]];

		assert_true(describe(a));
		assert_int_equal(a->card.gid_index, best_first[i]);
		assert_memory_equal(&a->card.gid, &entry->gid, sizeof(entry->gid));
		*entry = (struct ibv_gid_entry){ 0 };
	}
	assert_false(describe(a));
}

static void test_the_tunable_chooses_the_gid(void **state)
{
	set_gid(a, 2, IBV_GID_TYPE_ROCE_V2, "fe80::");
	srd_tunables.gid_index = 2;
	assert_true(describe(a));
	assert_int_equal(a->card.gid_index, 2);
	srd_tunables.gid_index = 3;
	assert_false(describe(a));
}

static void test_a_card_needs_an_active_port_and_srqs(void **state)
{
	a->card.port.state = IBV_PORT_DOWN;
	b->card.dev_attr.max_srq = 0;
	assert_false(describe(a));
	assert_false(describe(b));
	assert_true(describe(c));
	assert_int_equal(c->card.max_datagram, 4096);
}

static void assert_both_kinds_of_qp_tell_the_source(void)
{
	open_nodes(false);
	transfer(a, b);
	close_nodes();

	open_nodes(true);
	post_recvs(c, 2);
	post_sends(a, c, 1);
	post_sends(b, c, 1);
	run(0);
	assert_sent(a, SRD_WC_SUCCESS);
	assert_int_equal(c->received_count, 2);
	assert_source(&c->received[0], a);
	assert_source(&c->received[1], b);
	assert_int_equal(c->received[0].length, SRD_GRH_SIZE + 8);
}

static void test_sources_on_ipv4(void **state)
{
	assert_both_kinds_of_qp_tell_the_source();
}

static void test_sources_on_ipv6(void **state)
{
	for (struct node *node = nodes; node < nodes + MOCK_CARDS; node++)
		set_gid(node, 1, IBV_GID_TYPE_ROCE_V2, "2001:db8::");
	assert_both_kinds_of_qp_tell_the_source();
}

static void test_sources_on_infiniband(void **state)
{
	for (struct node *node = nodes; node < nodes + MOCK_CARDS; node++) {
		set_gid(node, 1, IBV_GID_TYPE_IB, "fe80:0:0:1234::");
		node->card.port.link_layer = IBV_LINK_LAYER_INFINIBAND;
		node->card.port.lid = mock_of(node)->lid = 0x102 + (node - nodes);
	}
	assert_both_kinds_of_qp_tell_the_source();
}

static void test_a_datagram_that_the_driver_refuses_is_not_posted(void **state)
{
	open_nodes(true);
	mock_verbs.refuses_sends = true;
	assert_int_equal(ops->post_send(a->qp, new_wr(a, b, SRD_OPCODE_SEND)), -EINVAL);
	run(0);
	assert_int_equal(a->sent_count, 0);
}

#define WITH_QPS(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)
#define WITH_CARDS(test) cmocka_unit_test_setup_teardown(test, set_up_cards, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		WITH_QPS(test_one_connection_carries_more_than_its_send_queue_holds),
		WITH_QPS(test_two_sides_connect_at_once),
		WITH_QPS(test_a_qp_connects_to_itself),
		WITH_QPS(test_lost_cm_messages_are_repeated),
		WITH_QPS(test_duplicate_cm_messages_make_one_connection),
		WITH_QPS(test_a_silent_peer_is_unreachable_after_the_timeout),
		WITH_QPS(test_a_silent_peer_holds_up_no_other),
		WITH_QPS(test_closing_while_connecting_frees_everything),
		WITH_QPS(test_rdma_and_immediate_data),
		WITH_QPS(test_a_bad_rkey_fails_alone),
		WITH_QPS(test_a_bad_lkey_fails_alone),
		WITH_QPS(test_a_short_receive_fails_alone),
		WITH_QPS(test_what_the_peer_may_have_executed_is_not_repeated),
		WITH_QPS(test_rnr_fails_the_sends_but_not_the_rdma_behind_them),
		WITH_QPS(test_a_receiver_that_does_not_poll_keeps_a_bounded_number_of_qps),
		WITH_QPS(test_a_message_keeps_its_source_after_the_sender_has_reconnected),
		WITH_QPS(test_a_peer_that_stops_answering_fails_all_wrs),
		WITH_QPS(test_wrs_that_the_driver_refuses_complete_with_an_error),
		WITH_QPS(test_both_ends_free_the_qps_of_a_peer_that_has_gone),
		WITH_QPS(test_a_peer_that_does_not_poll_keeps_its_connections),
		WITH_QPS(test_a_connection_in_use_is_not_probed),
		WITH_QPS(test_a_sleeper_is_woken_by_a_connection_and_by_a_completion),
		WITH_QPS(test_a_qp_that_cannot_be_created_leaves_nothing),
		WITH_QPS(test_a_failure_at_any_step_of_connecting_is_reported_or_overcome),
		WITH_CARDS(test_the_gid_that_routes_best_is_chosen),
		WITH_CARDS(test_the_tunable_chooses_the_gid),
		WITH_CARDS(test_a_card_needs_an_active_port_and_srqs),
		WITH_CARDS(test_sources_on_ipv4),
		WITH_CARDS(test_sources_on_ipv6),
		WITH_CARDS(test_sources_on_infiniband),
		WITH_CARDS(test_a_datagram_that_the_driver_refuses_is_not_posted),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
