/*
 * soak_member BOARD SEAT KILLS SEED LIFE_MS MANNER: a process of the soak. It sends to, reads from and writes to
 * whoever is on the board, and closes and opens its endpoint about every LIFE_MS, or never if that is 0.
 *
 * An "abrupt" member closes with operations under way; a "patient" one lets them end first; a "small" one is abrupt,
 * but sends only what shm completes at once. SIGTERM ends it in good order, and SIGUSR1 kills it between two calls.
 *
 * It exits with 1 if data is wrong, if an operation does not end, or if one fails though its peer is still there.
 */
#include <err.h>
#include <fcntl.h>
#include <fi_ext_srd.h>
#include <poll.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <signal.h>
#include <stdbool.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "checked.h"

#define SEATS 6
#define SLOTS 6 /* for transmits, and as many for receives */
#define MAX_SIZE (1 << 18)
#define SHM_INJECT_SIZE 4096
#define CONTENT_OFFSETS 251
#define PATIENCE_MS 30000
#define PAUSE_NS 1500000
#define MAX_STATS 256

/* test_soak.py has the same layout. */
static struct seat {
	_Atomic uint64_t kills; /* the test counts each one before it strikes */
	_Atomic uint64_t rounds, opened, verified, verified_by_shm, failed;
	_Atomic uint64_t epoch, kills_at_birth; /* the former is odd while the card below is valid */
	struct card {
		char name[32];
		uint64_t window, key;
	} card;
} * board, *own;

static struct peer {
	uint64_t epoch; /* 0 if it is not inserted */
	struct card card;
	fi_addr_t address;
	bool lingers; /* once it is gone, its operations are left to fail by themselves */
	uint64_t refused_since_ms;
} peers[SEATS];

static struct slot {
	uint64_t kind; /* 0 if it is free */
	struct peer *peer;
	uint64_t epoch, started_ms;
	size_t size, offset;
	char bytes[MAX_SIZE];
} transmits[SLOTS], receives[SLOTS];

/* All data is a stretch of this, so a write never changes a window unless it goes wrong. */
static char content[MAX_SIZE + CONTENT_OFFSETS], window[sizeof(content)];

static struct fi_info *info;
static struct fid_fabric *fabric;
static struct fid_domain *domain;
static struct fid_av *av;
static struct fid_cq *cq;
static struct fid_ep *ep;
static struct fid_mr *window_mr;
static uint64_t shm_received;
static bool is_patient, sends_small;
static sigset_t no_signals;
static volatile sig_atomic_t is_ending;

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

/* Peers */

static bool is_there(const struct peer *peer, uint64_t epoch)
{
	const struct seat *seat = &board[peer - peers];

	return epoch % 2 && seat->kills == seat->kills_at_birth && seat->epoch == epoch;
}

static bool is_in_use(const struct peer *peer)
{
	for (const struct slot *slot = transmits; slot < transmits + SLOTS; slot++)
		if (slot->kind && slot->peer == peer)
			return true;
	return false;
}

static void follow(struct peer *peer)
{
	const struct seat *seat = &board[peer - peers];
	struct peer latest = { .epoch = seat->epoch, .lingers = draw(2) };

	if (peer->epoch && !is_there(peer, peer->epoch) && !(peer->lingers && is_in_use(peer))) {
		CHECK(fi_av_remove(av, &peer->address, 1, 0));
		peer->epoch = 0;
	}
	latest.card = seat->card;
	if (!peer->epoch && is_there(peer, latest.epoch)) {
		CHECK(fi_av_insert(av, latest.card.name, 1, &latest.address, 0, NULL) - 1);
		*peer = latest;
	}
}

/* Operations */

static ssize_t post(struct slot *slot)
{
	const struct peer *peer = slot->peer;
	const struct iovec piece = { slot->bytes, slot->size };
	const uint64_t far = peer->card.window + slot->offset, tag = slot->size * CONTENT_OFFSETS + slot->offset;

	if (slot->kind == FI_READ) {
		memset(slot->bytes, 0, slot->size);
		return fi_read(ep, slot->bytes, slot->size, NULL, peer->address, far, peer->card.key, slot);
	}
	memcpy(slot->bytes, content + slot->offset, slot->size);
	if (slot->kind == FI_WRITE)
		return fi_write(ep, slot->bytes, slot->size, NULL, peer->address, far, peer->card.key, slot);
	/* Only these show a message that is lost, or stuck behind one that is. */
	return fi_tsendmsg(ep, &(struct fi_msg_tagged){ &piece, NULL, 1, peer->address, tag, 0, slot, 0 },
			   sends_small || draw(4) ? 0 : FI_DELIVERY_COMPLETE);
}

static void transmit(struct slot *slot, struct peer *peer)
{
	static const uint64_t kinds[] = { FI_SEND, FI_SEND, FI_SEND, FI_SEND, FI_READ, FI_WRITE };
	ssize_t result;

	if (slot->kind || !peer->epoch || !is_there(peer, peer->epoch))
		return;
	slot->kind = kinds[draw(sizeof(kinds) / sizeof(kinds[0]))];
	slot->peer = peer;
	slot->epoch = peer->epoch;
	slot->started_ms = now_ms();
	slot->size = 1 + draw(sends_small && slot->kind == FI_SEND ? SHM_INJECT_SIZE : MAX_SIZE >> 3 * draw(4));
	slot->offset = draw(CONTENT_OFFSETS);
	result = post(slot);
	if (result == -FI_EAGAIN) {
		peer->refused_since_ms = peer->refused_since_ms ?: slot->started_ms;
		if (slot->started_ms - peer->refused_since_ms > PATIENCE_MS)
			errx(1, "hang: every operation with seat %td is refused", peer - peers);
		slot->kind = 0;
		return;
	}
	CHECK(result);
	peer->refused_since_ms = 0;
}

static bool awaits_a_transmit(void)
{
	bool awaits = false;

	for (const struct slot *slot = transmits; slot < transmits + SLOTS; slot++) {
		if (slot->kind && now_ms() - slot->started_ms > PATIENCE_MS)
			errx(1, "hang: operation %#lx of %zu bytes with seat %td, which is %s", slot->kind, slot->size,
			     slot->peer - peers, is_there(slot->peer, slot->epoch) ? "there" : "gone");
		awaits |= slot->kind != 0;
	}
	return awaits;
}

static void receive(struct slot *slot)
{
	slot->kind = FI_RECV;
	CHECK(fi_trecv(ep, slot->bytes, MAX_SIZE, NULL, FI_ADDR_UNSPEC, 0, UINT64_MAX, slot));
}

static void completed(const struct fi_cq_err_entry *entry)
{
	struct slot *slot = entry->op_context;

	if (!slot->kind)
		errx(1, "an operation has completed twice");
	if (slot->kind == FI_RECV) {
		slot->size = entry->tag / CONTENT_OFFSETS;
		slot->offset = entry->tag % CONTENT_OFFSETS;
	}
	if (entry->err) {
		/* Peers turn their backs on a member as soon as the test has picked it. */
		if (slot->kind != FI_RECV && is_there(slot->peer, slot->epoch) && own->kills == own->kills_at_birth)
			errx(1, "operation %#lx of %zu bytes with seat %td, which is there, has failed: %s", slot->kind,
			     slot->size, slot->peer - peers,
			     fi_cq_strerror(cq, entry->prov_errno, entry->err_data, NULL, 0));
		own->failed++;
	} else if (slot->kind & (FI_RECV | FI_READ)) {
		if ((slot->kind == FI_RECV && entry->len != slot->size) ||
		    memcmp(slot->bytes, content + slot->offset, slot->size) != 0)
			errx(1, "operation %#lx of %zu bytes has brought wrong data", slot->kind, slot->size);
		own->verified++;
	}
	slot->kind = 0;
}

static void take_completions(void)
{
	for (;;) {
		/* An error entry starts as a tagged one does. */
		struct fi_cq_err_entry entry = { 0 };
		const ssize_t result = fi_cq_read(cq, &entry, 1);

		if (result == -FI_EAGAIN)
			return;
		CHECK(result == -FI_EAVAIL ? fi_cq_readerr(cq, &entry, 0) : result);
		completed(&entry);
	}
}

static void count_shm_messages(void)
{
	struct fi_srd_stat stats[MAX_STATS];
	struct fi_srd_stats_ops *ops;

	CHECK(fi_open_ops(&ep->fid, FI_SRD_STATS_OPS, 0, (void **)&ops, NULL));
	for (size_t count = ops->query(ep, stats, MAX_STATS); count--;) {
		if (!strcmp(stats[count].name, "shm.received")) {
			own->verified_by_shm += stats[count].value - shm_received;
			shm_received = stats[count].value;
		}
	}
}

/* Lives */

static void open_domain(void)
{
	CHECK(fi_fabric(info->fabric_attr, &fabric, NULL));
	CHECK(fi_domain(fabric, info, &domain, NULL));
}

static void close_domain(void)
{
	CHECK(fi_close(&domain->fid));
	CHECK(fi_close(&fabric->fid));
}

static void open_endpoint(void)
{
	CHECK(fi_av_open(domain, &(struct fi_av_attr){ 0 }, &av, NULL));
	CHECK(fi_cq_open(domain, &(struct fi_cq_attr){ .format = FI_CQ_FORMAT_TAGGED }, &cq, NULL));
	CHECK(fi_endpoint(domain, info, &ep, NULL));
	CHECK(fi_ep_bind(ep, &av->fid, 0));
	CHECK(fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV));
	CHECK(fi_enable(ep));
	CHECK(fi_mr_reg(domain, window, sizeof(window), FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 0, 0, &window_mr, NULL));
	own->card = (struct card){ .window = (uintptr_t)window, .key = fi_mr_key(window_mr) };
	CHECK(fi_getname(&ep->fid, own->card.name, &(size_t){ sizeof(own->card.name) }));
	own->opened++;
	own->epoch++;
}

static void close_endpoint(void)
{
	count_shm_messages();
	own->epoch++;
	CHECK(fi_close(&window_mr->fid));
	CHECK(fi_close(&ep->fid));
	CHECK(fi_close(&cq->fid));
	CHECK(fi_close(&av->fid));
	if (memcmp(window, content, sizeof(window)) != 0)
		errx(1, "a write has brought wrong data");
	memset(peers, 0, sizeof(peers));
	for (size_t i = 0; i < SLOTS; i++)
		transmits[i].kind = receives[i].kind = 0;
	shm_received = 0;
}

static void work_until(uint64_t end_ms)
{
	for (;;) {
		const bool is_over = is_ending || now_ms() >= end_ms, awaits = awaits_a_transmit();

		if (is_over && !(is_patient && awaits))
			return;
		for (struct peer *peer = peers; peer < peers + SEATS; peer++)
			if (&board[peer - peers] != own)
				follow(peer);
		for (size_t i = 0; i < SLOTS; i++)
			if (!receives[i].kind && draw(2))
				receive(&receives[i]);
		for (size_t left = is_over ? 0 : draw(SLOTS); left; left--)
			transmit(&transmits[draw(SLOTS)], &peers[draw(SEATS)]);
		take_completions();
		if (++own->rounds % 64 == 0)
			count_shm_messages();
		ppoll(NULL, 0, &(struct timespec){ .tv_nsec = (long)draw(2 * PAUSE_NS) }, &no_signals);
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
	sigset_t between_calls;
	uint64_t life_ms;

	if (argc != 7)
		errx(2, "usage: soak_member BOARD SEAT KILLS SEED LIFE_MS abrupt|patient|small");
	take_seat(argv[1], strtoul(argv[2], NULL, 10) % SEATS);
	own->kills_at_birth = strtoul(argv[3], NULL, 10);
	srandom(strtoul(argv[4], NULL, 10));
	life_ms = strtoul(argv[5], NULL, 10);
	is_patient = !strcmp(argv[6], "patient");
	sends_small = !strcmp(argv[6], "small");
	for (size_t i = 0; i < sizeof(content); i++)
		content[i] = window[i] = (char)(1 + (i * 2654435761U >> 13) % UINT8_MAX);

	sigemptyset(&no_signals);
	sigemptyset(&between_calls);
	sigaddset(&between_calls, SIGUSR1);
	sigprocmask(SIG_BLOCK, &between_calls, NULL);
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
