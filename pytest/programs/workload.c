/*
 * srdlab-workload [OPTIONS] WORKLOAD [HOST PORT]: what `srdlab bench` measures where no program of fabtests fits.
 *
 * It prints lines of "figure NAME NUMBER". Whatever is measured for each iteration runs inside counted(), by which name
 * callgrind is told where to start and stop.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "party.h"

#define WARM_UP_MESSAGES 300
#define COUNTED_EMPTY_POLLS 2048
#define NAP_US 200
#define USAGE \
	"[-p PROVIDER] [-d] [-u] [-s] [-n ITERATIONS] [-b BACKLOG] [-q QPS] [-r RANK] [-R RANKS] WORKLOAD [HOST PORT]"

static struct {
	struct link_wishes wishes;
	bool unexpected; /* a message arrives before its receive is posted */
	bool naps;	 /* after an empty poll, so that there are few of them */
	unsigned int iterations, backlog, qps, rank, ranks;
	const char *host, *port;
} options = {
	.wishes = { .provider = "efa", .newest_api = FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), .tuned = true },
	.iterations = 1,
	.qps = 1,
	.ranks = 2,
};

/* An endpoint, and registered room for 8-byte messages with their contexts. */
struct side {
	struct link link;
	struct slot {
		struct fi_context2 context;
		uint64_t word;
	} * slots;
	void *descriptor;
	struct fid_mr *mr;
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

/* Returns the nanoseconds for each step. The compiler can neither inline nor rename what is called this way. */
static __typeof__(&counted) const volatile measure = counted;

static struct side open_side(struct fi_info *info, size_t slots)
{
	struct side side = { .link = link_open(info), .slots = calloc(slots, sizeof(struct slot)) };

	if (!side.slots)
		fail("the buffers", strerror(ENOMEM));
	check("fi_mr_reg", fi_mr_reg(side.link.domain, side.slots, slots * sizeof(struct slot), FI_SEND | FI_RECV, 0, 0,
				     0, &side.mr, NULL));
	side.descriptor = fi_mr_desc(side.mr);
	return side;
}

static void post_send(const struct side *side, size_t index, fi_addr_t peer, uint64_t tag)
{
	struct slot *slot = &side->slots[index];
	struct fid_ep *ep = side->link.ep;
	ssize_t result;

	slot->word = tag;
	while ((result = options.wishes.direct ?
				 fi_send(ep, &slot->word, sizeof(slot->word), side->descriptor, peer, &slot->context) :
				 fi_tsend(ep, &slot->word, sizeof(slot->word), side->descriptor, peer, tag,
					  &slot->context)) == -FI_EAGAIN)
		link_progress(&side->link);
	check("posting a send", result);
}

static void post_receive(const struct side *side, size_t index, uint64_t tag)
{
	struct slot *slot = &side->slots[index];
	struct fid_ep *ep = side->link.ep;

	check("posting a receive",
	      options.wishes.direct ?
		      fi_recv(ep, &slot->word, sizeof(slot->word), side->descriptor, FI_ADDR_UNSPEC, &slot->context) :
		      fi_trecv(ep, &slot->word, sizeof(slot->word), side->descriptor, FI_ADDR_UNSPEC, tag, 0,
			       &slot->context));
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
		if (link_poll(&side->link, "a transfer")) {
			completions--;
			continue;
		}
		empty_polls++;
		if (options.naps)
			usleep(NAP_US);
	}
	return empty_polls;
}

static void send_ahead(struct pair *pair, uint64_t tag)
{
	post_send(&pair->sender, 0, pair->to_receiver, tag);
	pair->empty_polls += await(&pair->sender, 1);
	link_progress(&pair->receiver.link);
}

static void pass_message(void *state)
{
	struct pair *pair = state;
	const uint64_t tag = pair->next_tag++;

	if (options.unexpected) {
		send_ahead(pair, tag);
		post_receive(&pair->receiver, 0, tag);
	} else {
		post_receive(&pair->receiver, 0, tag);
		post_send(&pair->sender, 0, pair->to_receiver, tag);
		pair->empty_polls += await(&pair->sender, 1);
	}
	pair->empty_polls += await(&pair->receiver, 1);
	check_received(&pair->receiver, 0, tag);
}

static void poll_in_vain(void *side)
{
	if (link_poll(&((struct side *)side)->link, "an idle endpoint"))
		fail("an idle endpoint", "it had a completion");
}

/* One process has both ends, so neither spins while the other works. The backlog's tags never match. */
static void messages(void)
{
	struct fi_info *info = link_find(&options.wishes);
	struct pair pair = { open_side(info, 1), open_side(info, 1 + options.backlog), .next_tag = 1 };
	const struct link_name sender = link_name(&pair.sender.link), receiver = link_name(&pair.receiver.link);

	pair.to_receiver = link_insert(&pair.sender.link, &receiver);
	link_insert(&pair.receiver.link, &sender);
	for (unsigned int i = 1; i <= options.backlog; i++) {
		if (options.unexpected)
			send_ahead(&pair, pair.next_tag++);
		else
			post_receive(&pair.receiver, i, pair.next_tag++);
	}
	for (int i = 0; i < WARM_UP_MESSAGES; i++)
		pass_message(&pair);

	pair.empty_polls = 0;
	report("ns", measure(pass_message, &pair, options.iterations));
	report("empty_polls", (double)pair.empty_polls);
	/* So that their cost can be taken off again. */
	measure(poll_in_vain, &pair.receiver, COUNTED_EMPTY_POLLS);
	report("counted_empty_polls", COUNTED_EMPTY_POLLS);
}

/* Each new endpoint shares the first one's CQ, sends it one message, and is idle from then on. */
static void add_idle_qps(const struct side *first, unsigned int count)
{
	const struct link_name name = link_name(&first->link);

	for (unsigned int i = 1; i <= count; i++) {
		const struct side idle = { link_open_beside(&first->link), first->slots, first->descriptor, first->mr };

		post_receive(first, 0, i);
		post_send(&idle, 1, link_insert(&idle.link, &name), i);
		await(first, 2);
		check_received(first, 0, i);
	}
}

static void polls(void)
{
	struct side side = open_side(link_find(&options.wishes), 2);

	add_idle_qps(&side, options.qps);
	report("ns", measure(poll_in_vain, &side, options.iterations));
}

static void qp_memory(void)
{
	const struct side side = open_side(link_find(&options.wishes), 2);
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
	struct fi_info *info = link_find(&options.wishes);
	const double found_ns = now_ns();
	const struct side side = open_side(info, 1);
	struct party party = { .link = &side.link, .rank = options.rank, .ranks = 2 };

	if (!party.rank)
		post_receive(&side, 0, 1);
	party_join(&party, options.host, options.port);
	if (party.rank)
		post_send(&side, 0, party.peers[0], 1);
	await(&side, 1);
	report("ns", now_ns() - start_ns);
	report("getinfo_ns", found_ns - start_ns);
	report("bytes", memory_bytes("Rss") - start_bytes);
	check_received(&side, 0, 1);
	party_barrier(&party);
	/* On a real host, nobody else would remove the endpoint's shared memory. */
	check("fi_close", fi_close(&side.mr->fid));
	link_close(&side.link);
}

static void exchange_with_all(const struct side *side, const struct party *party, uint64_t first_tag)
{
	for (unsigned int step = 1; step < party->ranks; step++)
		post_receive(side, step, first_tag + (party->rank + step) % party->ranks);
	for (unsigned int step = 1; step < party->ranks; step++)
		post_send(side, party->ranks + step, party->peers[(party->rank + step) % party->ranks],
			  first_tag + party->rank);
	await(side, 2 * (party->ranks - 1));
	for (unsigned int step = 1; step < party->ranks; step++)
		check_received(side, step, first_tag + (party->rank + step) % party->ranks);
}

static void all_to_all(void)
{
	const struct side side = open_side(link_find(&options.wishes), 2UL * options.ranks);
	struct party party = { .link = &side.link, .rank = options.rank, .ranks = options.ranks };
	double start_ns;

	party_join(&party, options.host, options.port);
	party_barrier(&party);
	start_ns = now_ns();
	for (uint64_t round = 1; round <= options.iterations; round++)
		exchange_with_all(&side, &party, round * party.ranks);
	party_barrier(&party);
	report("ns", (now_ns() - start_ns) / options.iterations);
	report("bytes", memory_bytes("Pss"));
	party_barrier(&party);
}

static void version(void)
{
	const uint32_t number = link_load_libfabric();

	report("major", FI_MAJOR(number));
	report("minor", FI_MINOR(number));
}

static const struct workload {
	const char *name;
	void (*run)(void);
	int operands;
} workloads[] = {
	{ "messages", messages, 0 }, { "polls", polls, 0 },	      { "qp-memory", qp_memory, 0 },
	{ "startup", startup, 2 },   { "all-to-all", all_to_all, 2 }, { "version", version, 0 },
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

	for (int option; (option = getopt(argc, argv, "p:dusn:b:q:r:R:")) != -1;) {
		switch (option) {
		case 'p':
			options.wishes.provider = optarg;
			break;
		case 'd':
			options.wishes.direct = true;
			break;
		case 'u':
			options.unexpected = true;
			break;
		case 's':
			options.naps = true;
			break;
		case 'n':
			options.iterations = number(1, many);
			break;
		case 'b':
			options.backlog = number(0, many);
			break;
		case 'q':
			options.qps = number(1, many);
			break;
		case 'r':
			options.rank = number(0, PARTY_MAX_RANKS - 1);
			break;
		case 'R':
			options.ranks = number(2, PARTY_MAX_RANKS);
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
		link_load_libfabric();
		workloads[i].run();
		/* Endpoints may still be open, and libfabric's destructors do not expect that. */
		_exit(fflush(stdout) != 0);
	}
	fail("usage", USAGE);
}
