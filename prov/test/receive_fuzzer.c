/*
 * Fuzzes srd's receive path. The input is a script for two live endpoints and the wire between them: it starts
 * operations, and delivers, fails, alters, repeats or invents their packets. Altering real packets keeps the ids right,
 * so that bad values get as far as the operations that they are about.
 *
 * Each iov of a buffer is a heap block of its own, freed at its completion, so the sanitizer sees any access that is
 * out of bounds or late. If the script has done nothing that a healthy card would not, the data must be right too, and
 * nothing may fail or be left waiting.
 */
#include "rdm/wire.h"
#include "test/fixture.h"

#define MAX_OPERATIONS 48
#define MAX_SIZE 6000
#define MAX_SETTLING_ROUNDS 400
#define WHOLE_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)

struct side {
	struct srd_fixture fixture;
	fi_addr_t other; /* FI_ADDR_NOTAVAIL while it is removed */
	uint8_t *window; /* for the other's RMA and atomics */
	struct fid_mr *window_mr;
	uint64_t window_key;
};

static struct operation {
	struct side *side; /* NULL once it has ended */
	uint64_t flags;
	size_t size, count;
	struct iovec iovs[SRD_IOV_LIMIT];
	struct fid_mr *mrs[SRD_IOV_LIMIT];
	void *descs[SRD_IOV_LIMIT];
	bool is_claim; /* a peek, whose context is to claim the message */
} operations[MAX_OPERATIONS];

static struct side sides[2];
static size_t operation_count;
static bool is_healthy;
static const uint8_t *script, *script_end;

/* Past its end, the script is all zeroes. */
static uint64_t take(size_t size)
{
	uint64_t value = 0;

	size = MIN(size, (size_t)(script_end - script));
	memcpy(&value, script, size);
	script += size;
	return value;
}

static struct side *other_of(const struct side *side)
{
	return &sides[side == sides];
}

/* Buffers */

static uint8_t content_at(size_t offset)
{
	return offset % 251 + 1;
}

static struct operation *new_operation(struct side *side, uint64_t flags, size_t size, uint8_t shape)
{
	struct operation *operation = &operations[operation_count++];
	const bool is_source = !(flags & (FI_RECV | FI_READ)), is_registered = shape / SRD_IOV_LIMIT % 2;

	*operation = (struct operation){ side, flags, size, .count = shape % SRD_IOV_LIMIT + 1 };
	for (size_t i = 0, offset = 0; i < operation->count; i++) {
		const size_t length = (size - offset) / (operation->count - i);
		uint8_t *bytes = calloc(length ?: 1, 1);

		for (size_t at = 0; is_source && at < length; at++)
			bytes[at] = content_at(offset + at);
		operation->iovs[i] = (struct iovec){ bytes, length };
		if (is_registered &&
		    !fi_mr_reg(side->fixture.domain, bytes, length, WHOLE_ACCESS, 0, 0, 0, &operation->mrs[i], NULL))
			operation->descs[i] = fi_mr_desc(operation->mrs[i]);
		offset += length;
	}
	return operation;
}

static void close_mr(struct fid_mr **mr)
{
	REQUIRE(!*mr || !fi_close(&(*mr)->fid));
	*mr = NULL;
}

static void end(struct operation *operation)
{
	for (size_t i = 0; i < operation->count; i++) {
		close_mr(&operation->mrs[i]);
		free(operation->iovs[i].iov_base);
	}
	operation->side = NULL;
}

static void check_content(const struct operation *operation, size_t length)
{
	for (size_t i = 0, offset = 0; i < operation->count; i++)
		for (size_t at = 0; at < operation->iovs[i].iov_len; at++, offset++)
			REQUIRE(((uint8_t *)operation->iovs[i].iov_base)[at] ==
				(offset < length ? content_at(offset) : 0));
}

/* The applications */

static void completed(struct side *side, const struct fi_cq_err_entry *entry)
{
	struct operation *operation = entry->op_context;

	REQUIRE(!is_healthy || !entry->err || entry->err == FI_ETRUNC || entry->err == FI_ENOMSG ||
		entry->prov_errno == FI_SRD_ERR_CANCELED);
	if (!operation)
		return;
	REQUIRE(operation->side == side);
	if (operation->flags & FI_RECV && !(operation->flags & (FI_PEEK | FI_DISCARD)))
		REQUIRE(entry->len <= operation->size);
	if (is_healthy && (operation->flags & (FI_RECV | FI_PEEK | FI_DISCARD | FI_MULTI_RECV)) == FI_RECV)
		check_content(operation, entry->len);
	operation->is_claim = operation->flags & FI_PEEK && operation->flags & FI_CLAIM && !entry->err;
	if (!operation->is_claim && (!(operation->flags & FI_MULTI_RECV) || entry->flags & FI_MULTI_RECV))
		end(operation);
}

static void progress(struct side *side)
{
	for (struct fi_cq_err_entry entry; srd_fixture_next(&side->fixture, &entry);)
		completed(side, &entry);
}

static void started(struct operation *operation, ssize_t result)
{
	if (result)
		end(operation);
}

static ssize_t post_message(struct operation *operation, fi_addr_t peer, uint64_t tag, uint64_t ignore)
{
	struct fid_ep *ep = operation->side->fixture.ep;
	const uint64_t flags = operation->flags & ~(FI_SEND | FI_RECV | FI_TAGGED);
	const struct fi_msg plain = { operation->iovs, operation->descs, operation->count, peer, operation, 7 };
	const struct fi_msg_tagged tagged = {
		operation->iovs, operation->descs, operation->count, peer, tag, ignore, operation, 7
	};

	if (operation->flags & FI_TAGGED)
		return (operation->flags & FI_SEND ? fi_tsendmsg : fi_trecvmsg)(ep, &tagged, flags);
	return (operation->flags & FI_SEND ? fi_sendmsg : fi_recvmsg)(ep, &plain, flags);
}

static uint64_t transmit_flags(uint8_t bits)
{
	return (bits & 1 ? FI_DELIVERY_COMPLETE : 0) | (bits & 2 ? FI_REMOTE_CQ_DATA : 0);
}

/* Small sizes are as likely as large ones. */
static size_t take_size(void)
{
	const uint16_t bits = take(2);

	return bits / 4 % MAX_SIZE >> (bits % 4 ? 0 : 4);
}

static void start_send(struct side *side)
{
	const uint8_t bits = take(1);
	const size_t size = take_size();
	const uint64_t flags = FI_SEND | transmit_flags(bits) | (bits & 4 ? FI_TAGGED : 0) |
			       (bits & 8 && size < MOCK_MTU / 2 ? FI_INJECT : 0);
	struct operation *operation = new_operation(side, flags, size, bits >> 5);

	started(operation, post_message(operation, side->other, bits >> 4 & 1, 0));
}

static void start_receive(struct side *side)
{
	static const uint64_t kinds[] = {
		0,
		0,
		FI_MULTI_RECV,
		FI_TAGGED,
		FI_TAGGED,
		FI_TAGGED | FI_PEEK,
		FI_TAGGED | FI_PEEK | FI_DISCARD,
		FI_TAGGED | FI_PEEK | FI_CLAIM,
	};
	const uint16_t bits = take(2);
	const uint64_t kind = kinds[bits % ARRAY_SIZE(kinds)];
	struct operation *operation = new_operation(side, FI_RECV | kind, bits & 8 ? MAX_SIZE : take_size(),
						    bits >> 8 & (kind & FI_MULTI_RECV ? SRD_IOV_LIMIT : UINT8_MAX));

	started(operation,
		post_message(operation, bits & 16 ? side->other : FI_ADDR_UNSPEC, bits >> 5 & 1, bits >> 6 & 1));
}

/* The other side's window, as one RMA iov or two. */
static size_t aim(const struct side *side, size_t size, bool splits, struct fi_rma_iov rma_iov[2])
{
	const struct side *other = other_of(side);
	const size_t first = splits ? align_down(size / 2, sizeof(uint64_t)) : size;

	rma_iov[0] = (struct fi_rma_iov){ (uintptr_t)other->window + MAX_SIZE - first, first, other->window_key };
	rma_iov[1] = (struct fi_rma_iov){ (uintptr_t)other->window, size - first, other->window_key };
	return 1 + splits;
}

static void start_rma(struct side *side)
{
	const uint8_t bits = take(1);
	const uint64_t flags = bits & 4 ? 0 : transmit_flags(bits);
	struct operation *operation = new_operation(side, bits & 4 ? FI_READ : FI_WRITE, take_size(), bits >> 5);
	struct fi_rma_iov rma_iov[2];
	const size_t rma_iov_count = aim(side, operation->size, bits & 8, rma_iov);
	const struct fi_msg_rma message = { operation->iovs, operation->descs, operation->count, side->other,
					    rma_iov,	     rma_iov_count,    operation,	 7 };

	started(operation, (bits & 4 ? fi_readmsg : fi_writemsg)(side->fixture.ep, &message, flags));
}

static void start_atomic(struct side *side)
{
	const uint8_t bits = take(1);
	const size_t count = (bits >> 4) + 1;
	struct operation *operation = new_operation(side, FI_WRITE, count * sizeof(uint64_t), 0);
	struct fi_ioc values = { operation->iovs[0].iov_base, count };
	struct fi_rma_iov rma_iov[2];
	const size_t rma_iov_count = aim(side, operation->size, bits & 8, rma_iov);
	const struct fi_rma_ioc targets[2] = { { rma_iov[0].addr, rma_iov[0].len / sizeof(uint64_t), rma_iov[0].key },
					       { rma_iov[1].addr, rma_iov[1].len / sizeof(uint64_t), rma_iov[1].key } };
	const struct fi_msg_atomic message = {
		&values,   NULL, 1, side->other, targets, rma_iov_count, FI_UINT64, bits & 4 ? FI_CSWAP : FI_SUM,
		operation, 0
	};
	struct fid_ep *ep = side->fixture.ep;

	if (bits & 4)
		started(operation, fi_compare_atomicmsg(ep, &message, &values, NULL, 1, &values, NULL, 1, 0));
	else if (bits & 2)
		started(operation, fi_fetch_atomicmsg(ep, &message, &values, NULL, 1, 0));
	else
		started(operation, fi_atomicmsg(ep, &message, transmit_flags(bits & 1)));
}

static void claim_or_cancel(struct operation *operation, bool discards)
{
	if (operation->is_claim) {
		operation->is_claim = false;
		operation->flags = FI_RECV | FI_TAGGED | FI_CLAIM | (discards ? FI_DISCARD : 0);
		REQUIRE(!post_message(operation, FI_ADDR_UNSPEC, 0, 0));
	} else {
		fi_cancel(&operation->side->fixture.ep->fid, operation);
	}
}

static void act_on_an_operation(void)
{
	const uint8_t bits = take(1);
	struct operation *operation = &operations[(bits >> 2) % (operation_count ?: 1)];

	if (!operation_count || !operation->side)
		return;
	if (bits & 2 && !operation->is_claim) {
		is_healthy = false;
		close_mr(&operation->mrs[0]);
	} else {
		claim_or_cancel(operation, bits & 1);
	}
}

static void remove_or_insert(struct side *side)
{
	is_healthy = false;
	if (side->other == FI_ADDR_NOTAVAIL) {
		side->other = srd_fixture_insert(&side->fixture, &other_of(side)->fixture);
	} else {
		REQUIRE(!fi_av_remove(side->fixture.av, &side->other, 1, 0));
		side->other = FI_ADDR_NOTAVAIL;
	}
}

/* The wire */

/* Fields are aligned words. A value that is nearly right, or at a limit, gets further than a random one. */
static void alter(uint8_t packet[MOCK_MTU], size_t *size)
{
	static const uint64_t limits[] = { 0, 1, MOCK_MTU, INT32_MAX, 1U << 31, UINT32_MAX, INT64_MAX, UINT64_MAX - 1 };
#define AS_ID(name, id, ...) id,
	static const uint8_t types[] = { SRD_PACKETS(AS_ID) };
	const uint8_t how = take(1);
	uint8_t *field = packet + how / 8 * sizeof(uint32_t);
	uint64_t value;

	memcpy(&value, field, sizeof(value));
	switch (how % 8) {
	case 0:
		packet[0] = types[take(1) % ARRAY_SIZE(types)];
		return;
	case 1:
		*size = take(2) % (MOCK_MTU + 1);
		return;
	case 2:
		value = limits[take(1) % ARRAY_SIZE(limits)];
		break;
	case 3:
		value ^= 1ULL << take(1) % 64;
		break;
	case 4:
		value = take(sizeof(value));
		break;
	case 5:
		value = value >> 32 << 32 | take(1);
		break;
	default:
		value += (int8_t)take(1);
	}
	memcpy(field, &value, sizeof(value));
}

static void forge(size_t index, uint8_t bits)
{
	uint8_t packet[MOCK_MTU] = { 0 };
	size_t size = srd_mock_peek(index, packet);

	if (!size)
		return;
	is_healthy = false;
	if (bits % 4 == 3) {
		size = take(1);
		for (size_t i = 0; i < size; i++)
			packet[i] = take(1);
	}
	for (int changes = bits % 4 % 3; changes; changes--)
		alter(packet, &size);
	srd_mock_forge(index, packet, size);
	if (bits & 4)
		srd_mock_complete(index, SRD_WC_SUCCESS);
}

static void fail(size_t index, uint8_t bits)
{
	static const uint8_t statuses[] = { SRD_WC_RNR, SRD_WC_BAD_DEST_QPN, SRD_WC_UNRESPONSIVE, SRD_WC_BAD_RESPONSE };
	const enum srd_wc_status status = statuses[bits % ARRAY_SIZE(statuses)];

	is_healthy &= status == SRD_WC_RNR;
	srd_mock_complete(index, status);
}

static void deliver_all(void)
{
	for (size_t count = srd_mock_inflight(); count; count--)
		srd_mock_deliver(0);
}

/* The script */

static void misbehave(struct side *side, uint8_t bits)
{
	switch (bits % 8) {
	case 0:
		remove_or_insert(side);
		break;
	case 1:
		srd_mock.refuses_registration ^= true;
		break;
	case 2:
		is_healthy = false;
		srd_mock.refuses_posts ^= true;
		break;
	case 3:
		is_healthy = false;
		close_mr(&side->window_mr);
		break;
	case 4:
		act_on_an_operation();
		break;
	default:
		srd_mock.now_ns += 1ULL << (bits / 8 + 4);
	}
}

static void step(void)
{
	static void (*const starts[])(struct side *) = { start_send,	start_send, start_receive,
							 start_receive, start_rma,  start_atomic };
	const uint8_t bits = take(1), action = bits % 16;
	struct side *side = &sides[bits >> 4 & 1];
	const size_t index = (bits >> 4) % (srd_mock_inflight() ?: 1);

	if (action < ARRAY_SIZE(starts)) {
		if (operation_count < MAX_OPERATIONS)
			starts[action](side);
	} else if (action == 6) {
		misbehave(side, take(1));
	} else if (action < 10) {
		deliver_all();
	} else if (srd_mock_inflight()) {
		if (action < 12)
			srd_mock_deliver(index);
		else
			(action == 12 ? fail : forge)(index, take(1));
	}
	/* Mostly at once, but not always, so that one poll can find several packets. */
	if (!(bits & 0x80) || action == 7) {
		progress(&sides[0]);
		progress(&sides[1]);
	}
}

static void open_sides(uint8_t bits)
{
	srd_fixture_reset();
	srd_tunables.runt_size = bits & 1 ? 2 * MOCK_MTU : 0;
	srd_tunables.tx_size = bits & 2 ? 2 : 0;
	srd_tunables.inter_read_segment_size = bits & 4 ? 1000 : 0;
	for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
		const uint8_t generation = bits >> (4 + 2 * i) & 3;
		struct side *side = &sides[i];

		srd_mock.cards[i].has_rdma_read = generation > 0;
		srd_mock.cards[i].has_rdma_write = generation > 1;
		srd_mock.cards[i].unsolicited_write_recv = generation > 2;
		srd_fixture_open(&side->fixture, i);
		side->window = calloc(MAX_SIZE, 1);
		REQUIRE(!fi_mr_reg(side->fixture.domain, side->window, MAX_SIZE, WHOLE_ACCESS, 0, 0, 0,
				   &side->window_mr, NULL));
		side->window_key = fi_mr_key(side->window_mr);
	}
	sides[0].other = srd_fixture_insert(&sides[0].fixture, &sides[1].fixture);
	sides[1].other = bits & 8 ? FI_ADDR_NOTAVAIL : srd_fixture_insert(&sides[1].fixture, &sides[0].fixture);
}

/* Only a message may wait for ever: for its receive, or as a receive for its message. */
static void settle(void)
{
	srd_mock.refuses_posts = false;
	for (int round = 0, quiet = 0; round < MAX_SETTLING_ROUNDS && quiet < 2; round++) {
		srd_mock.now_ns += srd_tunables.max_timeout * NS_PER_US;
		deliver_all();
		progress(&sides[0]);
		progress(&sides[1]);
		quiet = srd_mock_inflight() ? 0 : quiet + 1;
	}
	for (size_t i = 0; is_healthy && i < operation_count; i++)
		REQUIRE(!operations[i].side || operations[i].flags & (FI_SEND | FI_RECV));
	for (size_t i = 0; is_healthy && i < ARRAY_SIZE(sides); i++)
		REQUIRE(!srd_fixture_stat(&sides[i].fixture, "malformed_packets"));
}

static void close_sides(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(sides); i++)
		srd_fixture_close_ep(&sides[i].fixture);
	for (size_t i = 0; i < operation_count; i++)
		if (operations[i].side)
			end(&operations[i]);
	for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
		close_mr(&sides[i].window_mr);
		free(sides[i].window);
		srd_fixture_close(&sides[i].fixture);
	}
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	script = data;
	script_end = data + size;
	operation_count = 0;
	is_healthy = true;
	open_sides(take(1));
	while (script < script_end)
		step();
	settle();
	close_sides();
	return 0;
}
