/*
 * soak_member BOARD SEAT SEED LIFE_MS STAT...: a process of the soak. It sends to, reads from and writes to whoever is
 * on the board, and closes and opens its endpoint about every LIFE_MS, or never if that is 0. It adds the statistics of
 * those names to its seat. SIGTERM ends it in good order.
 *
 * Each peer has its own lanes, a buffer for each direction, so a peer that does not answer takes none from the others.
 *
 * It exits with 1 if data is wrong, a message is lost, an operation does not end, or one fails though its peer is
 * there.
 */
#include <err.h>
#include <fcntl.h>
#include <fi_ext_srd.h>
#include <malloc.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <time.h>
#include <unistd.h>

#include "checked.h"

#define SEATS 6
#define MAX_SIZE (4 << 20)
#define CONTENT_OFFSETS 251
#define POISON ((char)UINT8_MAX) /* no byte of the content */
#define MAX_BURST 48
#define PATIENCE_MS 30000
#define LONGEST_ROUND_MS 200 /* a longer one means that this member was stopped */
#define PAUSE_US 3000
#define MAX_STATS 256
#define SEAT_STATS 16
#define FIRST_STAT_ARGUMENT 5

enum lane { LANE_BURST, LANE_SMALL, LANE_MEDIUM, LANE_LARGE, LANES };
static const size_t lane_sizes[LANES] = { 4 << 10, 16 << 10, 256 << 10, MAX_SIZE };

/* test_soak.py has the same layout, and says which fields it writes. */
static struct seat {
	_Atomic uint64_t signal, signal_at_close, is_stopped, keeps_endpoint;
	_Atomic uint64_t is_doomed, is_in_call, rounds, opened, verified, failed;
	_Atomic uint64_t heap_when_closed;
	_Atomic uint64_t epoch; /* odd while the card below is valid */
	_Atomic uint64_t received[SEATS][LANES], stats[SEAT_STATS];
	struct card {
		char name[32];
		uint64_t window, key;
	} card;
} * board, *own;

/* The seat and the lane choose the receive. */
#define EPOCH_BITS 14
#define SEQUENCE_BITS 12
union tag {
	uint64_t word;
	struct {
		uint64_t size : 23, offset : 8, sequence : SEQUENCE_BITS, epoch : EPOCH_BITS, lane : 2, seat : 3;
	};
};

static struct peer {
	uint64_t epoch; /* 0 if it is not inserted */
	struct card card;
	fi_addr_t address;
	bool lingers; /* once it is gone, its operations are left to fail by themselves */
	uint64_t sent[LANES];
} peers[SEATS];

static struct slot {
	uint64_t kind; /* 0 if it is free */
	size_t seat, lane;
	char *bytes;
	size_t size, offset;
	uint64_t epoch;		    /* the peer's; in a receive, that of the latest message */
	uint64_t waited_ms;	    /* for the transmit's end, or for the provider to accept one */
	bool is_refused;	    /* the latest transmit got -FI_EAGAIN */
	uint64_t expected_sequence; /* of a receive */
} transmits[SEATS * LANES], receives[SEATS * LANES];

/* All data is a stretch of this, so a write never changes a window unless it goes wrong. */
static char content[MAX_SIZE + CONTENT_OFFSETS];
/* Endpoints use these in turn. The idle one holds poison, which shows a read or a write after its MR was closed. */
static char windows[2][sizeof(content)], *window;

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static struct fid_mr *window_mr;
static bool sleeps_on_cq;
static char **stat_names;
static uint64_t stats_counted[SEAT_STATS];
static volatile sig_atomic_t is_ending;

/* Lets the test count the signals that came inside libfabric. */
#define CALL(call) \
	({ \
		own->is_in_call = true; \
		const ssize_t call_result = (call); \
		own->is_in_call = false; \
		call_result; \
	})

static size_t draw(size_t limit)
{
	return random() % limit;
}

static uint64_t now_ms(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

/* A timer delivers the signal that the test has asked for, since the test's own kill() would mostly find us asleep. */
static void arm_signal(bool is_closing)
{
	static timer_t timer;
	static bool has_timer;
	struct sigevent event = { .sigev_notify = SIGEV_SIGNAL, .sigev_signo = (int)own->signal };
	const long delay_ns = 1000 + (long)draw((is_closing ? 200000 : 20000) << draw(8));

	if (!event.sigev_signo || own->signal_at_close != is_closing)
		return;
	own->signal = 0;
	own->is_doomed = event.sigev_signo == SIGKILL;
	if ((has_timer && timer_delete(timer)) || timer_create(CLOCK_MONOTONIC, &event, &timer) ||
	    timer_settime(timer, 0, &(struct itimerspec){ .it_value.tv_nsec = delay_ns }, NULL))
		err(1, "cannot set a timer");
	has_timer = true;
}

/* Peers */

/* Peers turn their backs on a member as soon as it is doomed. */
static bool is_there(size_t seat, uint64_t epoch)
{
	return epoch % 2 && !own->is_doomed && !board[seat].is_doomed &&
	       (board[seat].epoch - epoch) % (1 << EPOCH_BITS) == 0;
}

static bool is_in_use(size_t seat)
{
	for (size_t lane = 0; lane < LANES; lane++)
		if (transmits[seat * LANES + lane].kind)
			return true;
	return false;
}

static void follow(size_t seat)
{
	struct peer *peer = &peers[seat], latest = { .epoch = board[seat].epoch, .lingers = !draw(4) };

	if (own->is_doomed)
		return;
	if (peer->epoch && !is_there(seat, peer->epoch) && !(peer->lingers && is_in_use(seat))) {
		CHECK(CALL(fi_av_remove(av, &peer->address, 1, 0)));
		peer->epoch = 0;
	}
	latest.card = board[seat].card;
	if (!peer->epoch && is_there(seat, latest.epoch)) {
		CHECK(CALL(fi_av_insert(av, latest.card.name, 1, &latest.address, 0, NULL)) - 1);
		*peer = latest;
	}
}

/* Operations */

static ssize_t post_send(struct slot *slot)
{
	struct peer *peer = &peers[slot->seat];
	const union tag tag = { .size = slot->size,
				.offset = slot->offset,
				.sequence = peer->sent[slot->lane],
				.epoch = own->epoch,
				.lane = slot->lane,
				.seat = own - board };
	const struct iovec iov = { slot->bytes, slot->size };
	const struct fi_msg_tagged message = { &iov, NULL, 1, peer->address, tag.word, 0, slot, 0 };
	const ssize_t result = slot->lane == LANE_BURST ?
				       CALL(fi_tinject(ep, slot->bytes, slot->size, peer->address, tag.word)) :
				       CALL(fi_tsendmsg(ep, &message, draw(4) ? 0 : FI_DELIVERY_COMPLETE));

	peer->sent[slot->lane] += !result;
	return result;
}

static ssize_t post(struct slot *slot)
{
	const struct peer *peer = &peers[slot->seat];
	const uint64_t remote = peer->card.window + slot->offset;

	if (slot->kind == FI_READ) {
		memset(slot->bytes, POISON, slot->size);
		return CALL(fi_read(ep, slot->bytes, slot->size, NULL, peer->address, remote, peer->card.key, slot));
	}
	memcpy(slot->bytes, content + slot->offset, slot->size);
	if (slot->kind == FI_WRITE)
		return CALL(fi_write(ep, slot->bytes, slot->size, NULL, peer->address, remote, peer->card.key, slot));
	return post_send(slot);
}

/* As an application may, once the provider has given the buffer back. */
static void release(struct slot *slot)
{
	if (slot->kind & (FI_SEND | FI_WRITE))
		memset(slot->bytes, POISON, slot->size);
	slot->kind = 0;
}

/* Bursts to some seats are of large messages, so that a stopped peer runs out of bytes before it runs out of buffers.
 */
static size_t size_classes(const struct slot *slot)
{
	if (slot->lane == LANE_BURST)
		return slot->seat % 2 ? 2 : 12;
	return slot->lane == LANE_SMALL ? 12 : 4;
}

static void transmit(struct slot *slot)
{
	static const uint64_t kinds[] = { FI_SEND, FI_SEND, FI_SEND, FI_SEND, FI_READ, FI_WRITE };
	const bool is_burst = slot->lane == LANE_BURST;
	const size_t limit =
		is_burst ? MIN(lane_sizes[LANE_BURST], info->tx_attr->inject_size) : lane_sizes[slot->lane];

	if (slot->kind || !is_there(slot->seat, peers[slot->seat].epoch))
		return;
	for (size_t left = is_burst ? 1 + draw(MAX_BURST) : 1; left; left--) {
		ssize_t result;

		slot->kind = is_burst ? FI_SEND : kinds[draw(sizeof(kinds) / sizeof(kinds[0]))];
		slot->epoch = peers[slot->seat].epoch;
		slot->size = (slot->kind != FI_SEND) + draw(limit >> draw(size_classes(slot)));
		slot->offset = draw(CONTENT_OFFSETS);
		result = post(slot);
		slot->is_refused = result == -FI_EAGAIN;
		if (slot->is_refused || is_burst)
			release(slot);
		if (slot->is_refused)
			return;
		CHECK(result);
		slot->waited_ms = 0;
	}
}

static void check_for_hangs(uint64_t elapsed_ms)
{
	for (struct slot *slot = transmits; slot < transmits + SEATS * LANES; slot++) {
		if (!slot->kind && !(slot->is_refused && is_there(slot->seat, slot->epoch)))
			slot->waited_ms = 0;
		else if (!board[slot->seat].is_stopped)
			slot->waited_ms += MIN(elapsed_ms, LONGEST_ROUND_MS);
		if (slot->waited_ms > PATIENCE_MS)
			errx(1,
			     "hang: seat %td's operation %#lx (0: all are refused) of %zu bytes with seat %zu, which "
			     "is %s",
			     own - board, slot->kind, slot->size, slot->seat,
			     is_there(slot->seat, slot->epoch) ? "there" : "gone");
	}
}

static void receive(struct slot *slot)
{
	const union tag tag = { .lane = slot->lane, .seat = slot->seat }, all = { .lane = LANES - 1, .seat = 7 };

	slot->kind = FI_RECV;
	CHECK(CALL(fi_trecv(ep, slot->bytes, lane_sizes[slot->lane], NULL, FI_ADDR_UNSPEC, tag.word, ~all.word, slot)));
}

/* Only the last messages of an endpoint that has gone may be missing. */
static void check_sequence(struct slot *slot, union tag tag)
{
	if (!is_there(slot->seat, tag.epoch))
		return;
	if (slot->epoch != tag.epoch)
		slot->expected_sequence = 0;
	slot->epoch = tag.epoch;
	if (tag.sequence != slot->expected_sequence++ % (1 << SEQUENCE_BITS))
		errx(1, "seat %td got message %u of seat %zu's lane %zu out of turn", own - board,
		     (unsigned int)tag.sequence, slot->seat, slot->lane);
}

static void failed(struct slot *slot, const struct fi_cq_err_entry *entry)
{
	const uint64_t epoch = slot->kind == FI_RECV ? (union tag){ entry->tag }.epoch : slot->epoch;

	if (is_there(slot->seat, epoch))
		errx(1, "seat %td's operation %#lx of %zu bytes with seat %zu, which is there, has failed: %s",
		     own - board, slot->kind, slot->size, slot->seat,
		     fi_cq_strerror(cq, entry->prov_errno, entry->err_data, NULL, 0));
	own->failed++;
}

static void report_wrong_data(const struct slot *slot, uint64_t epoch)
{
	size_t first = 0, end = slot->size;

	while (slot->bytes[first] == content[slot->offset + first])
		first++;
	while (slot->bytes[end - 1] == content[slot->offset + end - 1])
		end--;
	errx(1,
	     "seat %td's operation %#lx of %zu bytes with seat %zu, which is %s, has %#x, wrong, from byte %zu to %zu",
	     own - board, slot->kind, slot->size, slot->seat, is_there(slot->seat, epoch) ? "there" : "gone",
	     (uint8_t)slot->bytes[first], first, end);
}

static void verify(struct slot *slot, const struct fi_cq_err_entry *entry)
{
	const union tag tag = { entry->tag };

	if (slot->kind == FI_RECV) {
		slot->size = tag.size;
		slot->offset = tag.offset;
		check_sequence(slot, tag);
		own->received[slot->seat][slot->lane]++;
	}
	if (slot->kind == FI_RECV && entry->len != slot->size)
		errx(1, "seat %td got %zu bytes of seat %zu's %zu", own - board, entry->len, slot->seat, slot->size);
	if (memcmp(slot->bytes, content + slot->offset, slot->size) != 0)
		report_wrong_data(slot, slot->kind == FI_RECV ? tag.epoch : slot->epoch);
	own->verified++;
}

static void completed(const struct fi_cq_err_entry *entry)
{
	struct slot *slot = entry->op_context;

	/* An inject has no context. If its peer is there, check_sequence() finds the gap. */
	if (!slot && entry->err)
		return;
	if (!slot || !slot->kind)
		errx(1, "seat %td got a completion for no operation", own - board);
	if (entry->err)
		failed(slot, entry);
	else if (slot->kind & (FI_RECV | FI_READ))
		verify(slot, entry);
	release(slot);
	if (slot->lane == LANE_BURST)
		receive(slot);
}

/* Bounded, since bursts may keep coming. Only the first read may sleep. */
static void take_completions(int timeout_ms)
{
	for (size_t taken = 0; taken < SEATS * MAX_BURST; taken++) {
		/* An error entry starts as a tagged one does. */
		struct fi_cq_err_entry entry = { 0 };
		const ssize_t result = timeout_ms && !taken ? fi_cq_sread(cq, &entry, 1, NULL, timeout_ms) :
							      CALL(fi_cq_read(cq, &entry, 1));

		if (result == -FI_EAGAIN || result == -FI_EINTR)
			return;
		CHECK(result == -FI_EAVAIL ? fi_cq_readerr(cq, &entry, 0) : result);
		completed(&entry);
	}
}

static void count_stats(void)
{
	struct fi_srd_stat stats[MAX_STATS];
	struct fi_srd_stats_ops *ops;

	CHECK(fi_open_ops(&ep->fid, FI_SRD_STATS_OPS, 0, (void **)&ops, NULL));
	for (size_t count = ops->query(ep, stats, MAX_STATS); count--;) {
		for (size_t i = 0; stat_names[i]; i++) {
			if (!strcmp(stats[count].name, stat_names[i])) {
				own->stats[i] += stats[count].value - stats_counted[i];
				stats_counted[i] = stats[count].value;
			}
		}
	}
}

/* Lives */

static void open_domain(void)
{
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(CALL(fi_domain(fabric, info, &domain, NULL)));
}

static void close_domain(void)
{
	CHECK(CALL(fi_close(&domain->fid)));
	CHECK(fi_close(&fabric->fid));
}

static void open_endpoint(void)
{
	struct fi_cq_attr cq_attr = { .format = FI_CQ_FORMAT_TAGGED };

	cq_attr.wait_obj = sleeps_on_cq ? FI_WAIT_FD : FI_WAIT_NONE;
	CHECK(fi_av_open(domain, &(struct fi_av_attr){ 0 }, &av, NULL));
	CHECK(fi_cq_open(domain, &cq_attr, &cq, NULL));
	CHECK(fi_endpoint(domain, info, &ep, NULL));
	CHECK(fi_ep_bind(ep, &av->fid, 0));
	CHECK(fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV));
	CHECK(CALL(fi_enable(ep)));

	window = windows[window == windows[0]];
	if (window[0] != POISON || memcmp(window, window + 1, sizeof(content) - 1) != 0)
		errx(1, "seat %td's memory was written after its MR was closed", own - board);
	memcpy(window, content, sizeof(content));
	CHECK(fi_mr_reg(domain, window, sizeof(content), FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &window_mr, NULL));
	own->card = (struct card){ .window = (uintptr_t)window, .key = fi_mr_key(window_mr) };
	CHECK(fi_getname(&ep->fid, own->card.name, &(size_t){ sizeof(own->card.name) }));
	own->opened++;
	own->epoch++;
}

static void close_endpoint(void)
{
	count_stats();
	own->epoch++;
	CHECK(CALL(fi_close(&window_mr->fid)));
	if (memcmp(window, content, sizeof(content)) != 0)
		errx(1, "a write to seat %td has brought wrong data", own - board);
	memset(window, POISON, sizeof(content));
	arm_signal(true);
	CHECK(CALL(fi_close(&ep->fid)));
	for (size_t i = 0; i < SEATS * LANES; i++) {
		release(&transmits[i]);
		release(&receives[i]);
		receives[i].epoch = transmits[i].epoch = 0;
	}
	CHECK(fi_close(&cq->fid));
	CHECK(fi_close(&av->fid));
	own->heap_when_closed = mallinfo2().uordblks + mallinfo2().hblkhd;
	memset(peers, 0, sizeof(peers));
	memset(stats_counted, 0, sizeof(stats_counted));
}

static void work_until(uint64_t end_ms)
{
	for (uint64_t before_ms = now_ms(); !is_ending && (before_ms < end_ms || own->keeps_endpoint);) {
		const uint64_t time_ms = now_ms();

		check_for_hangs(time_ms - before_ms);
		before_ms = time_ms;
		arm_signal(false);
		for (size_t seat = 0; seat < SEATS; seat++)
			if (&board[seat] != own)
				follow(seat);
		for (struct slot *slot = receives; slot < receives + SEATS * LANES; slot++)
			if (!slot->kind && !draw(3))
				receive(slot);
		for (size_t left = draw(SEATS); left; left--)
			transmit(&transmits[draw(SEATS * LANES)]);
		take_completions(0);
		if (++own->rounds % 64 == 0)
			count_stats();
		if (sleeps_on_cq && draw(2))
			take_completions(1 + (int)draw(PAUSE_US / 1000));
		else
			usleep(draw(PAUSE_US));
	}
}

static void end(int signal)
{
	is_ending = true;
}

static void take_seat(const char *path, size_t seat)
{
	board = mmap(NULL, SEATS * sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
	if (board == MAP_FAILED)
		err(1, "%s", path);
	own = &board[seat];
	own->epoch += own->epoch % 2;
	own->is_doomed = false;
}

/* All pages are touched now, so that using them later does not look like growth. */
static struct slot slot_for(size_t seat, size_t lane)
{
	char *bytes =
		mmap(NULL, lane_sizes[lane], PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);

	if (bytes == MAP_FAILED)
		err(1, "cannot map a buffer");
	return (struct slot){ .seat = seat, .lane = lane, .bytes = bytes };
}

static void find_srd(void)
{
	struct fi_info *hints = hints_for(FI_TAGGED | FI_RMA);

	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	CHECK(fi_getinfo(FI_VERSION(1, 18), NULL, NULL, 0, hints, &info));
	fi_freeinfo(hints);
}

int main(int argc, char **argv)
{
	uint64_t life_ms;

	if (argc < FIRST_STAT_ARGUMENT || argc > FIRST_STAT_ARGUMENT + SEAT_STATS)
		errx(2, "usage: soak_member BOARD SEAT SEED LIFE_MS STAT...");
	take_seat(argv[1], strtoul(argv[2], NULL, 10) % SEATS);
	srandom(strtoul(argv[3], NULL, 10));
	sleeps_on_cq = draw(2);
	life_ms = strtoul(argv[4], NULL, 10);
	stat_names = argv + FIRST_STAT_ARGUMENT;
	for (size_t i = 0; i < sizeof(content); i++)
		content[i] = (char)(1 + (i * 2654435761U >> 13) % (UINT8_MAX - 1));
	memset(windows, POISON, sizeof(windows));
	for (size_t i = 0; i < SEATS * LANES; i++) {
		transmits[i] = slot_for(i / LANES, i % LANES);
		receives[i] = slot_for(i / LANES, i % LANES);
	}

	find_srd();
	signal(SIGTERM, end);
	open_domain();
	while (!is_ending) {
		open_endpoint();
		work_until(life_ms ? now_ms() + draw(2 * life_ms) : UINT64_MAX);
		close_endpoint();
		if (!draw(4)) {
			close_domain();
			open_domain();
		}
	}
	close_domain();
	fi_freeinfo(info);
	return 0;
}
