/*
 * sleeper CASE [PROVIDER]: an event loop that makes progress only when the CQ's descriptor is readable, or fi_trywait()
 * refuses. Its peer is a child process, on that provider.
 */
#include <fi_ext_srd.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "checked.h"

#define PATIENCE_MS 20000
#define IDLE_MS 200
#define BURST 200
#define MAX_STATS 256

static struct {
	char names[2][FI_NAME_MAX];
	atomic_int named;
	atomic_bool may_start; /* the child does nothing until then */
} * shared;
static struct fixture own;
static unsigned long successes, turns;
static int error;
static char message[8];

static uint64_t statistic(const char *name)
{
	struct fi_srd_stat stats[MAX_STATS];
	struct fi_srd_stats_ops *ops;

	CHECK(fi_open_ops(&own.endpoint->fid, FI_SRD_STATS_OPS, 0, (void **)&ops, NULL));
	for (size_t i = ops->query(own.endpoint, stats, MAX_STATS); i--;)
		if (!strcmp(stats[i].name, name))
			return stats[i].value;
	abort();
}

static void drain(void)
{
	for (ssize_t result; (result = fi_cq_read(own.cq, &(struct fi_cq_entry){ 0 }, 1)) != -FI_EAGAIN;) {
		struct fi_cq_err_entry entry = { 0 };

		successes += result == 1;
		if (result != 1) {
			CHECK(fi_cq_readerr(own.cq, &entry, 0));
			error = entry.err;
		}
	}
}

/* False if the descriptor stays silent. */
static bool turn(int timeout_ms, bool lets_child_start)
{
	struct pollfd ready = { .events = POLLIN };

	turns++;
	CHECK(fi_control(&own.cq->fid, FI_GETWAIT, &ready.fd));
	if (!fi_trywait(own.fabric, &(struct fid *){ &own.cq->fid }, 1)) {
		if (lets_child_start)
			shared->may_start = true;
		if (!poll(&ready, 1, timeout_ms))
			return false;
	}
	drain();
	return true;
}

static void sleep_once(bool lets_child_start)
{
	if (!turn(PATIENCE_MS, lets_child_start))
		CHECK(-FI_ETIMEDOUT);
}

static void insert(int index)
{
	CHECK(fi_av_insert(own.av, shared->names[index], 1, NULL, 0, NULL));
}

static void send_one(uint64_t flags)
{
	const struct fi_msg send = { &(struct iovec){ message, sizeof(message) }, .iov_count = 1 };
	ssize_t result;

	while ((result = fi_sendmsg(own.endpoint, &send, FI_COMPLETION | flags)) == -FI_EAGAIN)
		drain();
	CHECK(result);
}

static long now_ms(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec * 1000 + time.tv_nsec / 1000000;
}

static void back_off(void)
{
	insert(1);
	for (int i = 0; i < BURST; i++)
		send_one(0);
	while (successes < BURST)
		sleep_once(statistic("rnr_retries") > 0);
}

static void death(void)
{
	insert(1);
	shared->may_start = true;
	send_one(FI_DELIVERY_COMPLETE);
	while (!error)
		sleep_once(false);
}

static void unknown_sender(void)
{
	CHECK(fi_recv(own.endpoint, message, sizeof(message), NULL, FI_ADDR_UNSPEC, NULL));
	while (!successes && !error)
		sleep_once(true);
}

static void idle(void)
{
	insert(0);
	insert(1);
	for (const long end_ms = now_ms() + IDLE_MS; now_ms() < end_ms;)
		turn(IDLE_MS, false);
}

static void serve(const char *name)
{
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	insert(0);
	while (!shared->may_start)
		usleep(1000);
	if (!strcmp(name, "unknown-sender"))
		send_one(0);
	for (;; usleep(100)) {
		drain();
		if (!strcmp(name, "death") && statistic("unexpected_messages"))
			raise(SIGKILL);
	}
}

int main(int argc, char **argv)
{
	const char *name = argv[1];
	pid_t child;

	shared = mmap(NULL, sizeof(*shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	child = fork();
	own = fixture_open_on(!child && argc > 2 ? argv[2] : "srd", FI_MSG, (struct fi_av_attr){ 0 },
			      (struct fi_cq_attr){ .wait_obj = child ? FI_WAIT_FD : FI_WAIT_NONE });
	memcpy(shared->names[!child], own.name, sizeof(own.name));
	for (shared->named++; shared->named < 2;)
		usleep(1000);
	if (!child)
		serve(name);
	else if (!strcmp(name, "back-off"))
		back_off();
	else if (!strcmp(name, "death"))
		death();
	else if (!strcmp(name, "unknown-sender"))
		unknown_sender();
	else
		idle();
	printf("turns=%lu error=%d rnr_retries=%zu probes=%zu by_shm=%zu\n", turns, error,
	       (size_t)statistic("rnr_retries"), (size_t)statistic("probes"), (size_t)statistic("shm.received"));
	kill(child, SIGKILL);
	wait(NULL);
	CHECK(fi_close(&own.endpoint->fid));
	return 0;
}
