/*
 * Fuzzes srd's receive path. The input is a script for two live endpoints and the wire between them: it starts
 * operations, and delivers, fails, alters, repeats or invents their packets. Altering real packets keeps the ids right,
 * so that bad values get as far as the transfers that they are about.
 *
 * Each piece of a buffer is a heap block of its own, freed at its completion, so the sanitizer sees any access that is
 * out of bounds or late. If the script has done nothing that a healthy card would not, the data must be right too, and
 * nothing may fail or be left waiting.
 */
#include "rdm/wire.h"
#include "test/station.h"

#define MAX_OPERATIONS 48
#define MAX_SIZE 6000
#define MAX_SETTLING_ROUNDS 400
#define WHOLE_ACCESS (FI_SEND | FI_RECV | FI_READ | FI_WRITE | FI_REMOTE_READ | FI_REMOTE_WRITE)

struct side {
	struct station station;
	fi_addr_t other; /* FI_ADDR_NOTAVAIL while it is removed */
	uint8_t *window; /* for the other's RMA and atomics */
	struct fid_mr *window_mr;
	uint64_t window_key;
};

static struct operation {
	struct side *side; /* NULL once it has ended */
	uint64_t flags;
	size_t size, count;
	struct iovec pieces[MAX_PIECES];
	struct fid_mr *mrs[MAX_PIECES];
	void *descriptors[MAX_PIECES];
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
	const bool is_source = !(flags & (FI_RECV | FI_READ)), is_registered = shape / MAX_PIECES % 2;

	*operation = (struct operation){ side, flags, size, .count = shape % MAX_PIECES + 1 };
	for (size_t i = 0, offset = 0; i < operation->count; i++) {
		const size_t length = (size - offset) / (operation->count - i);
		uint8_t *bytes = calloc(length ?: 1, 1);

		for (size_t at = 0; is_source && at < length; at++)
			bytes[at] = content_at(offset + at);
		operation->pieces[i] = (struct iovec){ bytes, length };
		if (is_registered &&
		    !fi_mr_reg(side->station.domain, bytes, length, WHOLE_ACCESS, 0, 0, 0, &operation->mrs[i], NULL))
			operation->descriptors[i] = fi_mr_desc(operation->mrs[i]);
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
		free(operation->pieces[i].iov_base);
	}
	operation->side = NULL;
}

static void check_content(const struct operation *operation, size_t length)
{
	for (size_t i = 0, offset = 0; i < operation->count; i++)
		for (size_t at = 0; at < operation->pieces[i].iov_len; at++, offset++)
			REQUIRE(((uint8_t *)operation->pieces[i].iov_base)[at] ==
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
	for (struct fi_cq_err_entry entry; station_next(&side->station, &entry);)
		completed(side, &entry);
}

static void started(struct operation *operation, ssize_t result)
{
	if (result)
		end(operation);
}

static ssize_t post_message(struct operation *operation, fi_addr_t peer, uint64_t tag, uint64_t ignore)
{
	struct fid_ep *ep = operation->side->station.ep;
	const uint64_t flags = operation->flags & ~(FI_SEND | FI_RECV | FI_TAGGED);
	const struct fi_msg plain = { operation->pieces, operation->descriptors, operation->count, peer, operation, 7 };
	const struct fi_msg_tagged tagged = {
		operation->pieces, operation->descriptors, operation->count, peer, tag, ignore, operation, 7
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
			       (bits & 8 && size < MEMORY_MTU / 2 ? FI_INJECT : 0);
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
						    bits >> 8 & (kind & FI_MULTI_RECV ? MAX_PIECES : UINT8_MAX));

	started(operation,
		post_message(operation, bits & 16 ? side->other : FI_ADDR_UNSPEC, bits >> 5 & 1, bits >> 6 & 1));
}

/* The other's window, in one piece or two. */
static size_t aim(const struct side *side, size_t size, bool splits, struct fi_rma_iov far[2])
{
	const struct side *other = other_of(side);
	const size_t first = splits ? align_down(size / 2, sizeof(uint64_t)) : size;

	far[0] = (struct fi_rma_iov){ (uintptr_t)other->window + MAX_SIZE - first, first, other->window_key };
	far[1] = (struct fi_rma_iov){ (uintptr_t)other->window, size - first, other->window_key };
	return 1 + splits;
}

static void start_rma(struct side *side)
{
	const uint8_t bits = take(1);
	const uint64_t flags = bits & 4 ? 0 : transmit_flags(bits);
	struct operation *operation = new_operation(side, bits & 4 ? FI_READ : FI_WRITE, take_size(), bits >> 5);
	struct fi_rma_iov far[2];
	const size_t far_count = aim(side, operation->size, bits & 8, far);
	const struct fi_msg_rma message = {
		operation->pieces, operation->descriptors, operation->count, side->other, far, far_count, operation, 7
	};

	started(operation, (bits & 4 ? fi_readmsg : fi_writemsg)(side->station.ep, &message, flags));
}

static void start_atomic(struct side *side)
{
	const uint8_t bits = take(1);
	const size_t count = (bits >> 4) + 1;
	struct operation *operation = new_operation(side, FI_WRITE, count * sizeof(uint64_t), 0);
	struct fi_ioc values = { operation->pieces[0].iov_base, count };
	struct fi_rma_iov far[2];
	const size_t far_count = aim(side, operation->size, bits & 8, far);
	const struct fi_rma_ioc targets[2] = { { far[0].addr, far[0].len / sizeof(uint64_t), far[0].key },
					       { far[1].addr, far[1].len / sizeof(uint64_t), far[1].key } };
	const struct fi_msg_atomic message = { &values,	  NULL,	     1,		side->other,
					       targets,	  far_count, FI_UINT64, bits & 4 ? FI_CSWAP : FI_SUM,
					       operation, 0 };
	struct fid_ep *ep = side->station.ep;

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
		fi_cancel(&operation->side->station.ep->fid, operation);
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
		side->other = station_meet(&side->station, &other_of(side)->station);
	} else {
		REQUIRE(!fi_av_remove(side->station.av, &side->other, 1, 0));
		side->other = FI_ADDR_NOTAVAIL;
	}
}

/* The wire */

/* Fields are aligned words. A value that is nearly right, or at a limit, gets further than a random one. */
static void alter(uint8_t packet[MEMORY_MTU], size_t *size)
{
	static const uint64_t limits[] = {
		0, 1, MEMORY_MTU, INT32_MAX, 1U << 31, UINT32_MAX, INT64_MAX, UINT64_MAX - 1
	};
#define AS_ID(name, id, ...) id,
	static const uint8_t types[] = { PACKETS(AS_ID) };
	const uint8_t how = take(1);
	uint8_t *field = packet + how / 8 * sizeof(uint32_t);
	uint64_t value;

	memcpy(&value, field, sizeof(value));
	switch (how % 8) {
	case 0:
		packet[0] = types[take(1) % ARRAY_SIZE(types)];
		return;
	case 1:
		*size = take(2) % (MEMORY_MTU + 1);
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

static void forge(size_t flight, uint8_t bits)
{
	uint8_t packet[MEMORY_MTU] = { 0 };
	size_t size = flight_peek(flight, packet);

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
	flight_forge(flight, packet, size);
	if (bits & 4)
		flight_end(flight, NIC_OK);
}

static void fail(size_t flight, uint8_t bits)
{
	static const uint8_t statuses[] = { NIC_NOT_READY, NIC_NO_SUCH_QUEUE, NIC_UNRESPONSIVE, NIC_BAD_RESPONSE };
	const enum nic_status status = statuses[bits % ARRAY_SIZE(statuses)];

	is_healthy &= status == NIC_NOT_READY;
	flight_end(flight, status);
}

static void deliver_all(void)
{
	for (size_t count = flight_count(); count; count--)
		flight_deliver(0);
}

/* The script */

static void misbehave(struct side *side, uint8_t bits)
{
	switch (bits % 8) {
	case 0:
		remove_or_insert(side);
		break;
	case 1:
		world.refuses_registration ^= true;
		break;
	case 2:
		is_healthy = false;
		world.refuses_posts ^= true;
		break;
	case 3:
		is_healthy = false;
		close_mr(&side->window_mr);
		break;
	case 4:
		act_on_an_operation();
		break;
	default:
		world.now_ns += 1ULL << (bits / 8 + 4);
	}
}

static void step(void)
{
	static void (*const starts[])(struct side *) = { start_send,	start_send, start_receive,
							 start_receive, start_rma,  start_atomic };
	const uint8_t bits = take(1), action = bits % 16;
	struct side *side = &sides[bits >> 4 & 1];
	const size_t flight = (bits >> 4) % (flight_count() ?: 1);

	if (action < ARRAY_SIZE(starts)) {
		if (operation_count < MAX_OPERATIONS)
			starts[action](side);
	} else if (action == 6) {
		misbehave(side, take(1));
	} else if (action < 10) {
		deliver_all();
	} else if (flight_count()) {
		if (action < 12)
			flight_deliver(flight);
		else
			(action == 12 ? fail : forge)(flight, take(1));
	}
	/* Mostly at once, but not always, so that one poll can find several packets. */
	if (!(bits & 0x80) || action == 7) {
		progress(&sides[0]);
		progress(&sides[1]);
	}
}

static void open_sides(uint8_t bits)
{
	stations_reset();
	tunables.runt_size = bits & 1 ? 2 * MEMORY_MTU : 0;
	tunables.tx_size = bits & 2 ? 2 : 0;
	tunables.inter_read_segment_size = bits & 4 ? 1000 : 0;
	for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
		const uint8_t generation = bits >> (4 + 2 * i) & 3;
		struct side *side = &sides[i];

		world.cards[i].reads = generation > 0;
		world.cards[i].writes = generation > 1;
		world.cards[i].writes_without_receive = generation > 2;
		station_open(&side->station, i);
		side->window = calloc(MAX_SIZE, 1);
		REQUIRE(!fi_mr_reg(side->station.domain, side->window, MAX_SIZE, WHOLE_ACCESS, 0, 0, 0,
				   &side->window_mr, NULL));
		side->window_key = fi_mr_key(side->window_mr);
	}
	sides[0].other = station_meet(&sides[0].station, &sides[1].station);
	sides[1].other = bits & 8 ? FI_ADDR_NOTAVAIL : station_meet(&sides[1].station, &sides[0].station);
}

/* Only a message may wait for ever: for its receive, or as a receive for its message. */
static void settle(void)
{
	world.refuses_posts = false;
	for (int round = 0, quiet = 0; round < MAX_SETTLING_ROUNDS && quiet < 2; round++) {
		world.now_ns += tunables.max_timeout * NS_PER_US;
		deliver_all();
		progress(&sides[0]);
		progress(&sides[1]);
		quiet = flight_count() ? 0 : quiet + 1;
	}
	for (size_t i = 0; is_healthy && i < operation_count; i++)
		REQUIRE(!operations[i].side || operations[i].flags & (FI_SEND | FI_RECV));
	for (size_t i = 0; is_healthy && i < ARRAY_SIZE(sides); i++)
		REQUIRE(!station_stat(&sides[i].station, "malformed_packets"));
}

static void close_sides(void)
{
	for (size_t i = 0; i < ARRAY_SIZE(sides); i++)
		station_close_endpoint(&sides[i].station);
	for (size_t i = 0; i < operation_count; i++)
		if (operations[i].side)
			end(&operations[i]);
	for (size_t i = 0; i < ARRAY_SIZE(sides); i++) {
		close_mr(&sides[i].window_mr);
		free(sides[i].window);
		station_close(&sides[i].station);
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
