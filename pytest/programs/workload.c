/*
 * srdlab-workload [OPTIONS] WORKLOAD [HOST PORT]: what `srdlab bench` measures where no program of fabtests fits.
 *
 * It prints lines of "figure NAME NUMBER". Each measured iteration runs inside counted(), the function to which
 * `srdlab bench` limits callgrind's counting.
 */
#include <errno.h>
#include <fi_ext_srd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "oob.h"

#define WARM_UP_MESSAGES 300
#define COUNTED_EMPTY_POLLS 2048
#define WARM_UP_POLLS 2048
#define SLEEP_US 200
#define SLOW_RECEIVES 64
#define SLOW_RECEIVER_PAUSE_US 1000
#define MAX_STATS 512
#define USAGE \
	"[-p PROVIDER] [-d] [-u] [-s] [-e] [-n ITERATIONS] [-b BACKLOG] [-q QPS] [-r RANK] [-R RANKS] " \
	"WORKLOAD [HOST PORT]"

static struct {
	struct endpoint_options endpoint;
	bool unexpected;     /* a message arrives before its receive is posted */
	bool sleeps;	     /* after each empty poll, to keep empty polls few */
	bool early_receiver; /* the receiver polls before the sender does */
	unsigned int iterations, backlog, qps, rank, ranks;
	const char *host, *port;
} options = {
	.endpoint = { .provider = "efa", .newest_api = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), .tuned = true },
	.iterations = 1,
	.qps = 1,
	.ranks = 2,
};

/* An endpoint, and registered slots for 8-byte messages with their contexts. */
struct side {
	struct endpoint endpoint;
	struct slot {
		struct fi_context2 context;
		uint64_t word;
	} * slots;
	void *desc;
	struct fid_mr *mr;
	const struct endpoint *peer; /* if it is in this process; shm takes no send until its peer has polled */
};

struct pair {
	struct side sender, receiver;
	fi_addr_t to_receiver;
	uint64_t next_tag;
	unsigned long empty_polls;
};

static void report(const char *name, double value)
{
	printf("figure %s %.3f\n", name, value);
}

/* One of srd's statistics. Other providers have none, and report nothing. */
static void report_stat(const struct side *side, const char *name)
{
	static struct fi_srd_stat stats[MAX_STATS];
	struct fid *ep = &side->endpoint.ep->fid;
	struct fi_srd_stats_ops *ops;
	size_t count;

	if (!ep->ops->ops_open || fi_open_ops(ep, FI_SRD_STATS_OPS, 0, (void **)&ops, NULL))
		return;
	count = ops->query(side->endpoint.ep, stats, MAX_STATS);
	for (size_t i = 0; i < count && i < MAX_STATS; i++)
		if (!strcmp(stats[i].name, name))
			report(name, (double)stats[i].value);
}

static double now_ns(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return (double)time.tv_sec * 1e9 + (double)time.tv_nsec;
}

/* "Rss" is all that is resident; in "Pss", a page that several processes have is divided among them. */
static double memory_bytes(const char *kind)
{
	FILE *file = fopen("/proc/self/smaps_rollup", "r");
	char line[256];

	while (file && fgets(line, sizeof(line), file)) {
		if (!strncmp(line, kind, strlen(kind)) && line[strlen(kind)] == ':') {
			fclose(file);
			return strtod(line + strlen(kind) + 1, NULL) * 1024;
		}
	}
	fail("/proc/self/smaps_rollup", "it does not tell the resident memory");
}

static double counted(void (*step)(void *), void *state, unsigned int iterations)
{
	const double start_ns = now_ns();

	for (unsigned int i = 0; i < iterations; i++)
		step(state);
	return (now_ns() - start_ns) / iterations;
}

/* Returns nanoseconds per step. The volatile pointer keeps the compiler from inlining or renaming counted(). */
static __typeof__(&counted) const volatile measure = counted;

static struct side open_side(struct fi_info *info, size_t slots)
{
	struct side side = { .endpoint = endpoint_open(info), .slots = calloc(slots, sizeof(struct slot)) };

	if (!side.slots)
		fail("the buffers", strerror(ENOMEM));
	check("fi_mr_reg", fi_mr_reg(side.endpoint.domain, side.slots, slots * sizeof(struct slot), FI_SEND | FI_RECV,
				     0, 0, 0, &side.mr, NULL));
	side.desc = fi_mr_desc(side.mr);
	return side;
}

static void post_send(const struct side *side, size_t index, fi_addr_t peer, uint64_t tag)
{
	struct slot *slot = &side->slots[index];
	struct fid_ep *ep = side->endpoint.ep;
	ssize_t result;

	slot->word = tag;
	while ((result = options.endpoint.direct ?
				 fi_send(ep, &slot->word, sizeof(slot->word), side->desc, peer, &slot->context) :
				 fi_tsend(ep, &slot->word, sizeof(slot->word), side->desc, peer, tag,
					  &slot->context)) == -FI_EAGAIN) {
		endpoint_progress(&side->endpoint);
		if (side->peer)
			endpoint_progress(side->peer);
	}
	check("posting a send", result);
}

static void post_receive(const struct side *side, size_t index, uint64_t tag)
{
	struct slot *slot = &side->slots[index];
	struct fid_ep *ep = side->endpoint.ep;
	const ssize_t result = options.endpoint.direct ? fi_recv(ep, &slot->word, sizeof(slot->word), side->desc,
								 FI_ADDR_UNSPEC, &slot->context) :
							 fi_trecv(ep, &slot->word, sizeof(slot->word), side->desc,
								  FI_ADDR_UNSPEC, tag, 0, &slot->context);

	check("posting a receive", result);
}

/* A message carries its own tag. */
static void check_received(const struct side *side, size_t index, uint64_t tag)
{
	if (side->slots[index].word != tag)
		fail("a message", "it is not the one that was sent");
}

/* Returns how many polls found nothing. */
static unsigned long await(const struct side *side, unsigned int completions)
{
	unsigned long empty_polls = 0;

	while (completions) {
		if (endpoint_poll_cq(&side->endpoint, "a transfer")) {
			completions--;
			continue;
		}
		empty_polls++;
		if (options.sleeps)
			usleep(SLEEP_US);
	}
	return empty_polls;
}

static void send_unexpected(struct pair *pair, uint64_t tag)
{
	post_send(&pair->sender, 0, pair->to_receiver, tag);
	pair->empty_polls += await(&pair->sender, 1);
	endpoint_progress(&pair->receiver.endpoint);
}

static void pass_message(void *state)
{
	struct pair *pair = state;
	const uint64_t tag = pair->next_tag++;

	if (options.unexpected) {
		send_unexpected(pair, tag);
		post_receive(&pair->receiver, 0, tag);
	} else {
		post_receive(&pair->receiver, 0, tag);
		post_send(&pair->sender, 0, pair->to_receiver, tag);
		if (!options.early_receiver)
			pair->empty_polls += await(&pair->sender, 1);
	}
	pair->empty_polls += await(&pair->receiver, 1);
	if (options.early_receiver && !options.unexpected)
		pair->empty_polls += await(&pair->sender, 1);
	check_received(&pair->receiver, 0, tag);
}

static void poll_empty_cq(void *side)
{
	if (endpoint_poll_cq(&((struct side *)side)->endpoint, "an idle endpoint"))
		fail("an idle endpoint", "it had a completion");
}

/* One process has both endpoints, so neither spins while the other works. The backlog's tags never match. */
static void messages(void)
{
	struct fi_info *info = endpoint_getinfo(&options.endpoint);
	struct pair pair = { open_side(info, 1), open_side(info, 1 + options.backlog), .next_tag = 1 };
	const struct endpoint_name sender = endpoint_getname(&pair.sender.endpoint),
				   receiver = endpoint_getname(&pair.receiver.endpoint);

	pair.sender.peer = &pair.receiver.endpoint;
	pair.to_receiver = endpoint_av_insert(&pair.sender.endpoint, &receiver);
	endpoint_av_insert(&pair.receiver.endpoint, &sender);
	for (unsigned int i = 1; i <= options.backlog; i++) {
		if (options.unexpected)
			send_unexpected(&pair, pair.next_tag++);
		else
			post_receive(&pair.receiver, i, pair.next_tag++);
	}
	for (int i = 0; i < WARM_UP_MESSAGES; i++)
		pass_message(&pair);

	pair.empty_polls = 0;
	report("ns", measure(pass_message, &pair, options.iterations));
	report("empty_polls", (double)pair.empty_polls);
	/* Counts a known number of empty polls, so that the caller can subtract the cost of those above. */
	measure(poll_empty_cq, &pair.receiver, COUNTED_EMPTY_POLLS);
	report("counted_empty_polls", COUNTED_EMPTY_POLLS);
}

/* Each new endpoint shares the first one's CQ, sends it one message, and is idle from then on. */
static void add_idle_qps(const struct side *first, unsigned int count)
{
	const struct endpoint_name name = endpoint_getname(&first->endpoint);

	for (unsigned int i = 1; i <= count; i++) {
		const struct side idle = { endpoint_open_sharing_cq(&first->endpoint), first->slots, first->desc,
					   first->mr, NULL };

		post_receive(first, 0, i);
		post_send(&idle, 1, endpoint_av_insert(&idle.endpoint, &name), i);
		await(first, 2);
		check_received(first, 0, i);
	}
}

static void polls(void)
{
	struct side side = open_side(endpoint_getinfo(&options.endpoint), 2);

	add_idle_qps(&side, options.qps);
	for (int i = 0; i < WARM_UP_POLLS; i++)
		poll_empty_cq(&side);
	report("ns", measure(poll_empty_cq, &side, options.iterations));
}

static void qp_memory(void)
{
	const struct side side = open_side(endpoint_getinfo(&options.endpoint), 2);
	double bytes[3];

	for (int i = 0; i < 3; i++) {
		add_idle_qps(&side, i ? options.qps : 1);
		bytes[i] = memory_bytes("Rss");
	}
	report("first_bytes", (bytes[1] - bytes[0]) / options.qps);
	report("second_bytes", (bytes[2] - bytes[1]) / options.qps);
}

/* Rank 0 is ready before it listens, so rank 1's figures are its own start-up alone. */
static void startup(void)
{
	const double start_bytes = memory_bytes("Rss"), start_ns = now_ns();
	struct fi_info *info = endpoint_getinfo(&options.endpoint);
	const double found_ns = now_ns();
	const struct side side = open_side(info, 1);
	struct oob oob = { .endpoint = &side.endpoint, .rank = options.rank, .ranks = 2 };

	if (!oob.rank)
		post_receive(&side, 0, 1);
	oob_connect(&oob, options.host, options.port);
	if (oob.rank)
		post_send(&side, 0, oob.peers[0], 1);
	await(&side, 1);
	report("ns", now_ns() - start_ns);
	report("getinfo_ns", found_ns - start_ns);
	report("bytes", memory_bytes("Rss") - start_bytes);
	check_received(&side, 0, 1);
	oob_barrier(&oob);
	/* On a real host, nobody else would remove the endpoint's shared memory. */
	check("fi_close", fi_close(&side.mr->fid));
	endpoint_close(&side.endpoint);
}

/* Reads its CQ once in each pause, and has only so many receives posted. */
static void receive_slowly(const struct side *side)
{
	struct fi_cq_msg_entry entries[SLOW_RECEIVES];

	for (unsigned int posted = 0, done = 0; done < options.iterations; usleep(SLOW_RECEIVER_PAUSE_US)) {
		ssize_t count;

		for (; posted < options.iterations && posted - done < SLOW_RECEIVES; posted++)
			post_receive(side, posted, 1);
		count = fi_cq_read(side->endpoint.cq, entries, SLOW_RECEIVES);
		if (count != -FI_EAGAIN)
			check("fi_cq_read", count);
		for (; count > 0; count--)
			check_received(side, done++, 1);
	}
}

/* Rank 1 sends as fast as its provider lets it. */
static void slow_receiver(void)
{
	const struct side side = open_side(endpoint_getinfo(&options.endpoint), options.iterations);
	struct oob oob = { .endpoint = &side.endpoint, .rank = options.rank, .ranks = 2 };

	oob_connect(&oob, options.host, options.port);
	oob_barrier(&oob);
	if (oob.rank) {
		for (unsigned int i = 0; i < options.iterations; i++)
			post_send(&side, i, oob.peers[0], 1);
		await(&side, options.iterations);
		report_stat(&side, "rnr_retries");
	} else {
		receive_slowly(&side);
	}
	oob_barrier(&oob);
	check("fi_close", fi_close(&side.mr->fid));
	endpoint_close(&side.endpoint);
}

static void exchange_with_all(const struct side *side, const struct oob *oob, uint64_t first_tag)
{
	for (unsigned int step = 1; step < oob->ranks; step++)
		post_receive(side, step, first_tag + (oob->rank + step) % oob->ranks);
	for (unsigned int step = 1; step < oob->ranks; step++)
		post_send(side, oob->ranks + step, oob->peers[(oob->rank + step) % oob->ranks], first_tag + oob->rank);
	await(side, 2 * (oob->ranks - 1));
	for (unsigned int step = 1; step < oob->ranks; step++)
		check_received(side, step, first_tag + (oob->rank + step) % oob->ranks);
}

static void all_to_all(void)
{
	const struct side side = open_side(endpoint_getinfo(&options.endpoint), 2UL * options.ranks);
	struct oob oob = { .endpoint = &side.endpoint, .rank = options.rank, .ranks = options.ranks };
	double start_ns;

	oob_connect(&oob, options.host, options.port);
	oob_barrier(&oob);
	start_ns = now_ns();
	for (uint64_t round = 1; round <= options.iterations; round++)
		exchange_with_all(&side, &oob, round * oob.ranks);
	oob_barrier(&oob);
	report("ns", (now_ns() - start_ns) / options.iterations);
	report("bytes", memory_bytes("Pss"));
	oob_barrier(&oob);
}

static void data_path(void)
{
	const struct side side = open_side(endpoint_getinfo(&options.endpoint), 1);

	report_stat(&side, "data_path_direct");
	check("fi_close", fi_close(&side.mr->fid));
	endpoint_close(&side.endpoint);
}

static void version(void)
{
	const uint32_t number = load_libfabric();

	report("major", FI_MAJOR(number));
	report("minor", FI_MINOR(number));
}

static const struct workload {
	const char *name;
	void (*run)(void);
	int operands;
} workloads[] = {
	{ "messages", messages, 0 },   { "polls", polls, 0 },		{ "qp-memory", qp_memory, 0 },
	{ "startup", startup, 2 },     { "all-to-all", all_to_all, 2 }, { "slow-receiver", slow_receiver, 2 },
	{ "data-path", data_path, 0 }, { "version", version, 0 },
};

static unsigned int number(unsigned int low, unsigned int high)
{
	char *end;
	const unsigned long value = strtoul(optarg, &end, 10);

	if (end == optarg || *end || value < low || value > high)
		fail(optarg, "not a number that this option takes");
	return value;
}

static void read_options(int argc, char **argv)
{
	const unsigned int many = 1U << 30;

	for (int option; (option = getopt(argc, argv, "p:dusen:b:q:r:R:")) != -1;) {
		switch (option) {
		case 'p':
			options.endpoint.provider = optarg;
			break;
		case 'd':
			options.endpoint.direct = true;
			break;
		case 'u':
			options.unexpected = true;
			break;
		case 's':
			options.sleeps = true;
			break;
		case 'e':
			options.early_receiver = true;
			break;
		case 'n':
			options.iterations = number(1, many);
			break;
		case 'b':
			options.backlog = number(0, many);
			break;
		case 'q':
			options.qps = number(0, many);
			break;
		case 'r':
			options.rank = number(0, OOB_MAX_RANKS - 1);
			break;
		case 'R':
			options.ranks = number(2, OOB_MAX_RANKS);
			break;
		default:
			fail("usage", USAGE);
		}
	}
	if (options.rank >= options.ranks)
		fail("-r", "the rank must be less than the number of ranks");
}

int main(int argc, char **argv)
{
	read_options(argc, argv);
	for (size_t i = 0; optind < argc && i < sizeof(workloads) / sizeof(workloads[0]); i++) {
		if (strcmp(argv[optind], workloads[i].name) != 0 || argc - optind - 1 != workloads[i].operands)
			continue;
		if (workloads[i].operands) {
			options.host = argv[optind + 1];
			options.port = argv[optind + 2];
		}
		load_libfabric();
		workloads[i].run();
		/* Endpoints may still be open, and libfabric's destructors do not expect that. */
		_exit(fflush(stdout) != 0);
	}
	fail("usage", USAGE);
}
