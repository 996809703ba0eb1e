/* The local back end alone, on a clock that only the tests move. Its peers are QPs of this process, or children. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "nic/local/qp.h"
#include "nic/local/socket.h"

#define MTU 8192
#define MAX_WRS 1024
#define ENOUGH_POLLS 2000
#define MANY_LINKS 300
#define NOBODY 65534

static uint64_t clock_now_ns = NS_PER_MS;
static size_t socket_checks;
static uint32_t run_id;

int clock_gettime(clockid_t clock, struct timespec *now)
{
	*now = as_timespec(clock_now_ns);
	return 0;
}

int epoll_wait(int fd, struct epoll_event *events, int capacity, int timeout_ms)
{
	socket_checks++;
	return epoll_pwait(fd, events, capacity, timeout_ms, NULL);
}

/* Each packet holds its number among all that the test has sent. */
static struct {
	struct srd_wr wrs[MAX_WRS];
	uint64_t buffers[MAX_WRS];
	size_t posted, sent, returned, received, hang_ups;
	uint64_t sum; /* of the numbers that were received */
	struct srd_local_source *source;
	bool refuses;
} seen;

static bool may_receive(void *owner)
{
	return !seen.refuses;
}

static void received(void *owner, struct srd_local_source *source, const void *pkt, size_t size)
{
	seen.received++;
	seen.sum += *(const uint64_t *)pkt;
	seen.source = source;
}

static void sent(struct srd_wr *wr)
{
	seen.sent++;
}

static void returned(struct srd_wr *wr)
{
	assert_int_equal(seen.buffers[wr - seen.wrs], wr - seen.wrs + 1);
	seen.returned++;
}

static void hung_up(void *context)
{
	struct srd_outbound **link = context;

	srd_local_disconnect(*link);
	*link = NULL;
	seen.hang_ups++;
}

static void idle_work(void *owner, uint64_t time_ns)
{
}

static struct srd_local_address address_of(uint32_t qpn)
{
	return (struct srd_local_address){ .qpn = qpn, .qkey = run_id };
}

static struct srd_qp *open_qp(uint32_t qpn)
{
	static const struct srd_local_handlers handlers = { may_receive, received, sent,     returned,
							    hung_up,	 NULL,	   idle_work };
	struct srd_qp *qp = NULL;

	assert_int_equal(
		srd_local_create_qp(&(struct srd_local_init_attr){ address_of(qpn), MTU, true, &handlers, NULL }, &qp),
		0);
	return qp;
}

static void connect_to(struct srd_qp *qp, uint32_t qpn, struct srd_outbound **link)
{
	const struct srd_local_address address = address_of(qpn);

	*link = srd_local_connect(qp, &address, link);
}

static enum srd_local_room send_one(struct srd_outbound *link)
{
	struct srd_wr *wr = &seen.wrs[seen.posted % MAX_WRS];
	char *pkt;
	const enum srd_local_room room = srd_local_reserve(link, sizeof(uint64_t), &pkt);

	if (room == SRD_LOCAL_READY) {
		wr->sg_list[0] = (struct ibv_sge){ (uintptr_t)&seen.buffers[wr - seen.wrs], sizeof(uint64_t), 0 };
		*(uint64_t *)pkt = ++seen.posted;
		srd_local_send(link, wr);
	}
	return room;
}

/* Includes a look at the sockets, and lasts until empty links are idle. */
static void settle(struct srd_qp *qp)
{
	clock_now_ns += NS_PER_MS;
	for (int i = 0; i < ENOUGH_POLLS; i++)
		srd_local_poll(qp);
}

static bool has_event(const struct srd_qp *qp)
{
	return poll(&(struct pollfd){ qp->event_fd, POLLIN, 0 }, 1, 0);
}

static void prepare_to_sleep(struct srd_qp *qp)
{
	for (int tries = 0; tries < 3; tries++) {
		qp->ops->arm(qp);
		srd_local_poll(qp);
	}
	assert_false(has_event(qp));
}

static int lowest_free_fd(void)
{
	const int fd = dup(STDOUT_FILENO);

	close(fd);
	return fd;
}

/* Every test has a sender, with a link to a receiver that has not polled yet. */
enum { SENDER = 1, RECEIVER, CHILD };
static struct srd_qp *sender, *receiver;
static struct srd_outbound *out;
static int first_free_fd;

static int set_up(void **state)
{
	memset(&seen, 0, sizeof(seen));
	run_id = getpid();
	first_free_fd = lowest_free_fd();
	sender = open_qp(SENDER);
	receiver = open_qp(RECEIVER);
	connect_to(sender, RECEIVER, &out);
	return !out;
}

static void close_receiver(void)
{
	receiver->ops->destroy_qp(receiver);
	receiver = NULL;
}

static int tear_down(void **state)
{
	if (out)
		srd_local_disconnect(out);
	if (receiver)
		close_receiver();
	sender->ops->destroy_qp(sender);
	return lowest_free_fd() != first_free_fd;
}

static void send_needs_no_poll_of_the_receiver_and_outlives_its_link(void **state)
{
	send_one(out);
	settle(sender);
	assert_int_equal(seen.sent, 1);
	srd_local_disconnect(out);
	out = NULL;
	settle(receiver);
	assert_int_equal(seen.received, 1);
	assert_true(list_empty(&srd_to_local_qp(receiver)->inbound));
}

static void packet_for_a_closed_qp_is_returned(void **state)
{
	send_one(out);
	settle(receiver);
	close_receiver();
	send_one(out);
	settle(sender);
	assert_int_equal(seen.sent, 1);
	assert_int_equal(seen.returned, 1);
	assert_null(out);
}

static void exchange_makes_no_system_call_and_wraps_the_ring(void **state)
{
	const size_t count = 3 * SRD_RING_SIZE / SRD_RECORD_ALIGNMENT;

	/* A QP's first poll looks at its sockets. */
	srd_local_poll(receiver);
	srd_local_poll(sender);
	socket_checks = 0;
	for (size_t i = 1; i <= count; i++) {
		send_one(out);
		srd_local_poll(receiver);
		srd_local_poll(sender);
		assert_int_equal(seen.sent, i);
	}
	assert_int_equal(seen.sum, count * (count + 1) / 2);
	assert_int_equal(socket_checks, 0);
}

static void full_ring_is_waited_for_and_then_given_up(void **state)
{
	enum srd_local_room room;

	seen.refuses = true;
	while ((room = send_one(out)) == SRD_LOCAL_READY)
		settle(sender);
	assert_int_equal(room, SRD_LOCAL_FULL);
	clock_now_ns += 1000 * NS_PER_MS;
	settle(receiver);
	assert_int_equal(send_one(out), SRD_LOCAL_STALLED);
	assert_int_equal(seen.received, 0);
	srd_local_drain(receiver, &srd_to_local_qp(sender)->attr.address);
	assert_int_equal(seen.received, seen.posted);
	assert_int_equal(send_one(out), SRD_LOCAL_READY);
}

static void idle_links_are_not_polled_but_are_heard_at_once(void **state)
{
	const struct srd_local_qp *qp = srd_to_local_qp(receiver);
	static struct srd_outbound *links[MANY_LINKS];

	for (size_t i = 0; i < MANY_LINKS; i++)
		connect_to(sender, RECEIVER, &links[i]);
	settle(receiver);
	assert_true(list_empty(&qp->active));
	socket_checks = 0;
	for (size_t i = 0; i < MANY_LINKS; i++) {
		assert_non_null(links[i]);
		send_one(links[i]);
		srd_local_poll(receiver);
		assert_int_equal(seen.received, i + 1);
	}
	assert_int_equal(socket_checks, 0);
	for (size_t i = 0; i < MANY_LINKS; i++)
		srd_local_disconnect(links[i]);
	settle(receiver);
	assert_ptr_equal(qp->inbound.next, qp->inbound.prev);
}

static void sleeper_wakes_for_a_packet_a_completion_a_link_and_a_hang_up(void **state)
{
	struct srd_outbound *second;

	prepare_to_sleep(receiver);
	prepare_to_sleep(sender);
	send_one(out);
	assert_true(has_event(receiver) && has_event(sender));
	/* Another thread's poll must not take the event away. */
	settle(receiver);
	assert_true(has_event(receiver));

	prepare_to_sleep(receiver);
	connect_to(sender, RECEIVER, &second);
	assert_true(has_event(receiver));
	srd_local_disconnect(second);

	prepare_to_sleep(sender);
	close_receiver();
	assert_true(has_event(sender));
}

static void receiver_without_descriptors_takes_what_was_sent_and_returns_the_rest(void **state)
{
	struct rlimit usual;

	send_one(out);
	settle(sender);
	send_one(out);
	getrlimit(RLIMIT_NOFILE, &usual);
	setrlimit(RLIMIT_NOFILE, &(struct rlimit){ lowest_free_fd(), usual.rlim_max });
	settle(receiver);
	setrlimit(RLIMIT_NOFILE, &usual);
	send_one(out);
	settle(sender);
	settle(receiver);
	assert_int_equal(seen.sum, 1 + 2);
	assert_int_equal(seen.sent, 2);
	assert_int_equal(seen.returned, 1);
}

static void corrupt_ring_closes_only_its_link(void **state)
{
	for (int damage = 0; damage < 3; damage++) {
		struct srd_outbound *bad;

		connect_to(sender, RECEIVER, &bad);
		send_one(bad);
		if (damage == 0)
			bad->ring->head += 2 * SRD_RING_SIZE;
		else
			srd_ring_record(bad->ring, 0)->size = damage == 1 ? UINT64_MAX : MTU;
		settle(receiver);
		settle(sender);
		assert_null(bad);
	}
	assert_int_equal(seen.received, 0);
	send_one(out);
	settle(receiver);
	assert_int_equal(seen.received, 1);
}

static void memory_that_could_shrink_is_refused(void **state)
{
	const struct srd_local_address address = address_of(RECEIVER);
	const int fd = srd_socket_connect(&address, MTU), unsealed = memfd_create("test", 0);

	assert_int_equal(ftruncate(unsealed, sizeof(struct srd_ring)), 0);
	srd_socket_send_memory(fd, &(struct srd_link_request){ 0 }, sizeof(struct srd_link_request), unsealed);
	settle(receiver);
	assert_true(srd_socket_has_hung_up(fd));
	close(unsealed);
	srd_socket_close(fd);
}

static void key_serves_until_it_is_revoked_or_its_link_is_closed(void **state)
{
	const uint64_t secret = 42, first = srd_local_grant(out), second = srd_local_grant(out);
	uint64_t copy = 0;

	if (process_vm_readv(getpid(), NULL, 0, NULL, 0, 0) && errno == ENOSYS) {
		print_message("needs process_vm_readv(), which qemu-user lacks\n");
		skip();
	}
	send_one(out);
	settle(receiver);
	srd_local_revoke(out, first);
	assert_false(srd_local_read(seen.source, first, (uintptr_t)&secret, &copy, sizeof(copy)));
	assert_int_equal(copy, 0);
	assert_true(srd_local_read(seen.source, second, (uintptr_t)&secret, &copy, sizeof(copy)));
	assert_int_equal(copy, secret);
	srd_local_disconnect(out);
	out = NULL;
	copy = 0;
	assert_false(srd_local_read(seen.source, second, (uintptr_t)&secret, &copy, sizeof(copy)));
	assert_int_equal(copy, 0);
}

/* The child runs work(), and then stops. */
static pid_t start_child(void (*work)(void))
{
	const pid_t child = fork();
	int status;

	if (!child) {
		work();
		raise(SIGSTOP);
		_exit(0);
	}
	waitpid(child, &status, WUNTRACED);
	assert_true(WIFSTOPPED(status));
	return child;
}

static void end_child(pid_t child)
{
	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
}

static void do_nothing(void)
{
}

static void pid_of_another_process_gives_no_data(void **state)
{
	static const uint64_t secret = 42;
	const uint64_t key = srd_local_grant(out);
	const pid_t twin = start_child(do_nothing);

	send_one(out);
	settle(receiver);
	container_of(seen.source, struct srd_inbound, source)->pid = twin;
	assert_false(srd_local_read(seen.source, key, (uintptr_t)&secret, &(uint64_t){ 0 }, sizeof(secret)));
	end_child(twin);
}

static int lifeline[2];

/* Its own child lives until the test closes the lifeline. */
static void listen_and_fork(void)
{
	int started[2];

	close(lifeline[1]);
	open_qp(CHILD);
	if (pipe(started) || !fork()) {
		close(started[1]);
		_exit(read(lifeline[0], &(char){ 0 }, 1) != 0);
	}
	close(started[1]);
	assert_int_equal(read(started[0], &(char){ 0 }, 1), 0);
}

static void death_shows_although_a_forked_child_lives_on(void **state)
{
	struct srd_outbound *link;
	pid_t child;

	assert_int_equal(pipe(lifeline), 0);
	child = start_child(listen_and_fork);
	connect_to(sender, CHILD, &link);
	assert_non_null(link);
	end_child(child);
	send_one(link);
	settle(sender);
	assert_int_equal(seen.returned, 1);
	close(lifeline[0]);
	close(lifeline[1]);
}

/* The other user is our own child, which connects without the check that srd_socket_connect() would make. */
static struct sockaddr_storage receivers_name;
static socklen_t receivers_name_size = sizeof(receivers_name);

static void act_as_another_user(void)
{
	struct srd_ring *ring;
	const int ring_fd = srd_shared_memory_create(sizeof(*ring), (void **)&ring);
	int fd;

	if (setuid(NOBODY))
		_exit(1);
	open_qp(CHILD);
	srd_ring_record(ring, 0)->size = sizeof(uint64_t);
	ring->head = srd_record_size(sizeof(uint64_t));
	fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
	if (connect(fd, (struct sockaddr *)&receivers_name, receivers_name_size) ||
	    srd_socket_send_memory(fd, &(struct srd_link_request){ 0 }, sizeof(struct srd_link_request), ring_fd))
		_exit(1);
}

static void another_user_is_neither_heard_nor_sent_to(void **state)
{
	struct srd_outbound *link;
	pid_t child;

	if (geteuid())
		skip();
	getsockname(srd_to_local_qp(receiver)->listener.fd, (struct sockaddr *)&receivers_name, &receivers_name_size);
	child = start_child(act_as_another_user);
	settle(receiver);
	connect_to(sender, CHILD, &link);
	end_child(child);
	assert_int_equal(seen.received, 0);
	assert_null(link);
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, set_up, tear_down)

int main(void)
{
	const struct CMUnitTest tests[] = {
		TEST(send_needs_no_poll_of_the_receiver_and_outlives_its_link),
		TEST(packet_for_a_closed_qp_is_returned),
		TEST(exchange_makes_no_system_call_and_wraps_the_ring),
		TEST(full_ring_is_waited_for_and_then_given_up),
		TEST(idle_links_are_not_polled_but_are_heard_at_once),
		TEST(sleeper_wakes_for_a_packet_a_completion_a_link_and_a_hang_up),
		TEST(receiver_without_descriptors_takes_what_was_sent_and_returns_the_rest),
		TEST(corrupt_ring_closes_only_its_link),
		TEST(memory_that_could_shrink_is_refused),
		TEST(key_serves_until_it_is_revoked_or_its_link_is_closed),
		TEST(pid_of_another_process_gives_no_data),
		TEST(death_shows_although_a_forked_child_lives_on),
		TEST(another_user_is_neither_heard_nor_sent_to),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
