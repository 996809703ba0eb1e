#include "test/memory_card.h"

#include <errno.h>
#include <sanitizer/asan_interface.h>

#include "core/provider.h"

#define DEPTH 32
#define MAX_KEYS 1024

struct memory_queue {
	struct queue queue;
	struct queue_wishes wishes;
	bool is_open;
	struct ibv_recv_wr receives[DEPTH];
	size_t receive_count, send_count;
	struct nic_completion completions[8 * DEPTH];
	size_t completion_count;
};

struct flight {
	struct memory_queue *from;
	struct nic_request *request;
};

struct key {
	struct ibv_mr mr;
	int access;
	bool is_live, holds_packets;
};

struct memory_world world;

static struct ibv_device devices[MEMORY_CARDS];
static struct ibv_pd pds[MEMORY_CARDS];
static struct memory_queue queues[MEMORY_CARDS];	 /* each card has one */
static struct ibv_ah routes[MEMORY_CARDS][MEMORY_CARDS]; /* the handle says whether it is open */
static struct flight flights[MEMORY_CARDS * DEPTH];
static struct key keys[MAX_KEYS];
static size_t flights_used, keys_used, live_keys;

/* The linker's --wrap sends the provider's calls here. */
int __wrap_clock_gettime(clockid_t clock, struct timespec *time);
ssize_t __wrap_getrandom(void *bytes, size_t size, unsigned int flags);

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
	world.now_ns += world.tick_ns;
	*time = (struct timespec){ (time_t)(world.now_ns / 1000000000), (long)(world.now_ns % 1000000000) };
	return 0;
}

ssize_t __wrap_getrandom(void *bytes, size_t size, unsigned int flags)
{
	memset(bytes, (uint8_t)(world.now_ns++ | 0x10), size);
	return (ssize_t)size;
}

/* Memory */

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access)
{
	const uint32_t number = keys_used;

	if (world.refuses_registration || number == MAX_KEYS) {
		errno = ENOMEM;
		return NULL;
	}
	keys[keys_used++] = (struct key){
		{ .pd = pd, .addr = addr, .length = length, .lkey = number, .rkey = number }, (int)access, true, false
	};
	live_keys++;
	return &keys[number].mr;
}

struct ibv_mr *(ibv_reg_mr)(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	struct key *key = container_of(mr, struct key, mr);

	REQUIRE(key->is_live);
	if (key->holds_packets)
		ASAN_UNPOISON_MEMORY_REGION(mr->addr, mr->length);
	key->is_live = false;
	live_keys--;
	return 0;
}

static bool key_allows(size_t card, uint32_t number, uint64_t address, uint64_t length, int access)
{
	const struct key *key = number < keys_used ? &keys[number] : NULL;
	const uint64_t offset = key ? address - (uintptr_t)key->mr.addr : 0;

	return key && key->is_live && key->mr.pd == &pds[card] && !(access & ~key->access) &&
	       offset <= key->mr.length && length <= key->mr.length - offset;
}

/* The driver */

static struct memory_queue *to_memory(struct queue *queue)
{
	return container_of(queue, struct memory_queue, queue);
}

static int open_route(struct nic *nic, const union ibv_gid *gid, struct route *route)
{
	for (uint32_t to = 0; to < MEMORY_CARDS; to++) {
		if (!memcmp(gid, &world.cards[to].gid, sizeof(*gid))) {
			*route = (struct route){ &routes[nic->card - world.cards][to], to, *gid };
			route->ah->handle = true;
			return 0;
		}
	}
	return -EINVAL;
}

static void close_route(struct route *route)
{
	route->ah->handle = false;
}

static int open_queue(struct nic *nic, const struct queue_wishes *wishes, struct queue **queue)
{
	struct memory_queue *own = &queues[nic->card - world.cards];

	REQUIRE(!own->is_open);
	own->queue = (struct queue){ .driver = nic->card->driver, .event_fd = -1 };
	own->wishes = *wishes;
	own->is_open = true;
	own->receive_count = own->send_count = own->completion_count = 0;
	*queue = &own->queue;
	return 0;
}

static void remove_flight(size_t index)
{
	memmove(&flights[index], &flights[index + 1], (--flights_used - index) * sizeof(flights[0]));
}

static void close_queue(struct queue *queue)
{
	for (size_t i = flights_used; i--;)
		if (flights[i].from == to_memory(queue))
			remove_flight(i);
	to_memory(queue)->is_open = false;
}

static uint64_t length_of(const struct nic_request *request)
{
	return request->spans[0].length + (request->span_count > 1 ? request->spans[1].length : 0);
}

static bool spans_are_registered(const struct memory_queue *from, const struct nic_request *request)
{
	for (const struct ibv_sge *span = request->spans; span < request->spans + request->span_count; span++)
		if (!key_allows(from - queues, span->lkey, span->addr, span->length,
				request->op == NIC_READ ? IBV_ACCESS_LOCAL_WRITE : 0))
			return false;
	return true;
}

static int post(struct queue *queue, struct nic_request *first)
{
	struct memory_queue *own = to_memory(queue);

	if (world.refuses_posts)
		return -EINVAL;
	for (struct nic_request *request = first; request; request = request->next) {
		REQUIRE(own->send_count++ < own->wishes.sends);
		REQUIRE(request->route->ah->handle);
		REQUIRE(request->op == NIC_SEND ? length_of(request) <= MEMORY_MTU : own->wishes.rdma);
		flights[flights_used++] = (struct flight){ own, request };
	}
	return 0;
}

/* The provider may touch only what has arrived in a buffer, and only until it posts that buffer again. */
static int post_receives(struct queue *queue, struct ibv_recv_wr *first, struct ibv_recv_wr **refused)
{
	struct memory_queue *own = to_memory(queue);

	for (const struct ibv_recv_wr *receive = first; receive; receive = receive->next) {
		const struct ibv_sge *span = receive->sg_list;

		REQUIRE(own->receive_count < own->wishes.receives && receive->num_sge == 1);
		REQUIRE(key_allows(own - queues, span->lkey, span->addr, MEMORY_MTU, IBV_ACCESS_LOCAL_WRITE));
		keys[span->lkey].holds_packets = true;
		ASAN_POISON_MEMORY_REGION(as_pointer(span->addr), span->length);
		own->receives[own->receive_count++] = *receive;
	}
	return 0;
}

static size_t poll_queue(struct queue *queue, struct nic_completion *completions, size_t capacity)
{
	struct memory_queue *own = to_memory(queue);
	const size_t count = MIN(capacity, own->completion_count);

	memcpy(completions, own->completions, count * sizeof(*completions));
	own->completion_count -= count;
	memmove(own->completions, own->completions + count, own->completion_count * sizeof(*completions));
	for (size_t i = 0; i < count; i++)
		own->send_count -= completions[i].op == NIC_SEND;
	return count;
}

static const struct nic_driver memory_driver = {
	.open_route = open_route,
	.close_route = close_route,
	.open_queue = open_queue,
	.close_queue = close_queue,
	.post = post,
	.post_receives = post_receives,
	.poll = poll_queue,
};

const struct card *cards(void)
{
	return world.cards;
}

bool card_is_listed(const struct card *card, const struct card *first, bool is_asked_for_by_name)
{
	return true;
}

void cards_forget(void)
{
}

int nic_open(struct nic *nic, const struct card *card)
{
	*nic = (struct nic){ .card = card, .pd = &pds[card - world.cards] };
	return 0;
}

void nic_close(struct nic *nic)
{
	for (size_t to = 0; to < MEMORY_CARDS; to++)
		REQUIRE(!routes[nic->card - world.cards][to].handle);
	for (size_t i = 0; i < keys_used; i++)
		REQUIRE(!keys[i].is_live || keys[i].mr.pd != nic->pd);
}

void world_reset(void)
{
	REQUIRE(!flights_used && !live_keys);
	keys_used = 0;
	world = (struct memory_world){ .now_ns = 1 };
	for (size_t i = 0; i < MEMORY_CARDS; i++) {
		snprintf(devices[i].name, sizeof(devices[i].name), "memory%zu", i);
		world.cards[i] = (struct card){
			.next = i + 1 < MEMORY_CARDS ? &world.cards[i + 1] : NULL,
			.driver = &memory_driver,
			.device = &devices[i],
			.verbs = { .max_cqe = 2 * DEPTH },
			.gid.raw = { 0xfe, 0x80, [15] = i },
			.mtu = MEMORY_MTU,
			.max_rdma_size = 8 * MEMORY_MTU,
			.max_inline = NIC_MAX_INLINE,
			.max_sends = DEPTH,
			.max_receives = DEPTH,
			.usual_receives = DEPTH,
			.max_send_spans = NIC_MAX_SEND_SPANS,
			.max_receive_spans = 1,
			.limits_retries = true,
		};
	}
}

/* The wire */

static void complete(struct memory_queue *queue, struct nic_completion completion)
{
	REQUIRE(queue->completion_count < ARRAY_SIZE(queue->completions));
	queue->completions[queue->completion_count++] = completion;
}

static struct memory_queue *target_of(const struct nic_request *request)
{
	struct memory_queue *target = &queues[request->route->number];

	return target->is_open && target->queue.number == request->qpn && target->wishes.qkey == request->qkey ?
		       target :
		       NULL;
}

/* Without bytes, it is a write's immediate that arrives. */
static enum nic_status arrive(const struct flight *flight, const uint8_t *bytes, size_t size)
{
	struct memory_queue *target = target_of(flight->request);
	const uint32_t from = flight->from - queues;
	struct nic_completion arrival = {
		.op = bytes ? NIC_RECEIVE : NIC_WRITTEN,
		.has_immediate = flight->request->has_immediate,
		.immediate = flight->request->immediate,
		.route_number = from,
		.gid = world.cards[from].gid,
		.length = size,
	};

	if (!target)
		return NIC_NO_SUCH_QUEUE;
	arrival.has_route = routes[target - queues][from].handle;
	arrival.has_gid = !arrival.has_route;
	if (bytes || !target->wishes.writes_without_receive) {
		const struct ibv_recv_wr *receive;

		if (!target->receive_count)
			return NIC_NOT_READY;
		receive = &target->receives[--target->receive_count];
		arrival.request = as_pointer(receive->wr_id);
		if (bytes) {
			ASAN_UNPOISON_MEMORY_REGION(as_pointer(receive->sg_list->addr), size);
			memcpy(as_pointer(receive->sg_list->addr), bytes, size);
		}
	}
	complete(target, arrival);
	return NIC_OK;
}

static enum nic_status move(const struct flight *flight)
{
	const struct nic_request *request = flight->request;
	const bool reads = request->op == NIC_READ;
	const size_t length = length_of(request);
	void *near = as_pointer(request->spans[0].addr), *far = as_pointer(request->remote_address);

	if (!target_of(request))
		return NIC_NO_SUCH_QUEUE;
	if (!key_allows(request->route->number, request->remote_key, request->remote_address, length,
			reads ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE))
		return NIC_BAD_REMOTE_KEY;
	memmove(reads ? near : far, reads ? far : near, length);
	return request->has_immediate ? arrive(flight, NULL, length) : NIC_OK;
}

size_t flight_count(void)
{
	return flights_used;
}

size_t flight_peek(size_t index, uint8_t bytes[MEMORY_MTU])
{
	const struct nic_request *request = flights[index].request;
	size_t size = 0;

	if (request->op != NIC_SEND || !spans_are_registered(flights[index].from, request))
		return 0;
	for (const struct ibv_sge *span = request->spans; span < request->spans + request->span_count; span++) {
		memcpy(bytes + size, as_pointer(span->addr), span->length);
		size += span->length;
	}
	return size;
}

void flight_end(size_t index, enum nic_status status)
{
	complete(flights[index].from,
		 (struct nic_completion){ .request = flights[index].request, .op = NIC_SEND, .status = status });
	remove_flight(index);
}

void flight_deliver(size_t index)
{
	const struct flight *flight = &flights[index];
	uint8_t bytes[MEMORY_MTU];

	if (!spans_are_registered(flight->from, flight->request))
		flight_end(index, NIC_BAD_LOCAL_KEY);
	else if (flight->request->op == NIC_SEND)
		flight_end(index, arrive(flight, bytes, flight_peek(index, bytes)));
	else
		flight_end(index, move(flight));
}

void flight_forge(size_t index, const uint8_t *bytes, size_t size)
{
	arrive(&flights[index], bytes, size);
}
