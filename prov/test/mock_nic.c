#include "test/mock_nic.h"

#include <errno.h>
#include <sanitizer/asan_interface.h>

#define DEPTH 32
#define MAX_KEYS 1024

struct mock_qp {
	struct srd_qp qp;
	struct srd_qp_init_attr attr;
	bool is_open;
	struct ibv_recv_wr receives[DEPTH];
	size_t receive_count, send_count;
	struct srd_wc wcs[8 * DEPTH];
	size_t wc_count;
};

struct inflight_wr {
	struct mock_qp *from;
	struct srd_wr *wr;
};

struct key {
	struct ibv_mr mr;
	int access;
	bool is_live, holds_packets;
};

struct srd_mock srd_mock;

static struct ibv_device devices[MOCK_CARDS];
static struct ibv_pd pds[MOCK_CARDS];
static struct mock_qp qps[MOCK_CARDS];		  /* each card has one */
static struct ibv_ah ahs[MOCK_CARDS][MOCK_CARDS]; /* handle says whether the AH exists */
static struct inflight_wr inflight[MOCK_CARDS * DEPTH];
static struct key keys[MAX_KEYS];
static size_t inflight_count, keys_used, live_keys;

/* The linker's --wrap sends the provider's calls here. */
int __wrap_clock_gettime(clockid_t clock, struct timespec *time);
ssize_t __wrap_getrandom(void *bytes, size_t size, unsigned int flags);

int __wrap_clock_gettime(clockid_t clock, struct timespec *time)
{
	srd_mock.now_ns += srd_mock.tick_ns;
	*time = (struct timespec){ (time_t)(srd_mock.now_ns / 1000000000), (long)(srd_mock.now_ns % 1000000000) };
	return 0;
}

ssize_t __wrap_getrandom(void *bytes, size_t size, unsigned int flags)
{
	memset(bytes, (uint8_t)(srd_mock.now_ns++ | 0x10), size);
	return (ssize_t)size;
}

/* Memory */

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova, unsigned int access)
{
	const uint32_t number = keys_used;

	if (srd_mock.refuses_registration || number == MAX_KEYS) {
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

/* The back end */

static struct mock_qp *to_mock_qp(struct srd_qp *qp)
{
	return container_of(qp, struct mock_qp, qp);
}

static int create_ah(struct srd_nic *nic, const union ibv_gid *gid, struct srd_ah *ah)
{
	for (uint32_t to = 0; to < MOCK_CARDS; to++) {
		if (!memcmp(gid, &srd_mock.cards[to].gid, sizeof(*gid))) {
			*ah = (struct srd_ah){ &ahs[nic->card - srd_mock.cards][to], to, *gid };
			ah->ibv_ah->handle = true;
			return 0;
		}
	}
	return -EINVAL;
}

static void destroy_ah(struct srd_ah *ah)
{
	ah->ibv_ah->handle = false;
}

static int create_qp(struct srd_nic *nic, const struct srd_qp_init_attr *attr, struct srd_qp **qp)
{
	struct mock_qp *own = &qps[nic->card - srd_mock.cards];

	REQUIRE(!own->is_open);
	own->qp = (struct srd_qp){ .ops = nic->card->ops, .event_fd = -1 };
	own->attr = *attr;
	own->is_open = true;
	own->receive_count = own->send_count = own->wc_count = 0;
	*qp = &own->qp;
	return 0;
}

static void remove_inflight(size_t index)
{
	memmove(&inflight[index], &inflight[index + 1], (--inflight_count - index) * sizeof(inflight[0]));
}

static void destroy_qp(struct srd_qp *qp)
{
	for (size_t i = inflight_count; i--;)
		if (inflight[i].from == to_mock_qp(qp))
			remove_inflight(i);
	to_mock_qp(qp)->is_open = false;
}

static uint64_t length_of(const struct srd_wr *wr)
{
	return wr->sg_list[0].length + (wr->num_sge > 1 ? wr->sg_list[1].length : 0);
}

static bool sges_are_registered(const struct mock_qp *from, const struct srd_wr *wr)
{
	for (const struct ibv_sge *sge = wr->sg_list; sge < wr->sg_list + wr->num_sge; sge++)
		if (!key_allows(from - qps, sge->lkey, sge->addr, sge->length,
				wr->opcode == SRD_OPCODE_RDMA_READ ? IBV_ACCESS_LOCAL_WRITE : 0))
			return false;
	return true;
}

static int post_send(struct srd_qp *qp, struct srd_wr *first)
{
	struct mock_qp *own = to_mock_qp(qp);

	if (srd_mock.refuses_posts)
		return -EINVAL;
	for (struct srd_wr *wr = first; wr; wr = wr->next) {
		REQUIRE(own->send_count++ < own->attr.max_send_wr);
		REQUIRE(wr->ah->ibv_ah->handle);
		REQUIRE(wr->opcode == SRD_OPCODE_SEND ? length_of(wr) <= MOCK_MTU : own->attr.rdma);
		inflight[inflight_count++] = (struct inflight_wr){ own, wr };
	}
	return 0;
}

/* The provider may touch only what has arrived in a buffer, and only until it posts that buffer again. */
static int post_recv(struct srd_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad_wr)
{
	struct mock_qp *own = to_mock_qp(qp);

	for (const struct ibv_recv_wr *receive = first; receive; receive = receive->next) {
		const struct ibv_sge *sge = receive->sg_list;

		REQUIRE(own->receive_count < own->attr.max_recv_wr && receive->num_sge == 1);
		REQUIRE(key_allows(own - qps, sge->lkey, sge->addr, MOCK_MTU, IBV_ACCESS_LOCAL_WRITE));
		keys[sge->lkey].holds_packets = true;
		ASAN_POISON_MEMORY_REGION(as_pointer(sge->addr), sge->length);
		own->receives[own->receive_count++] = *receive;
	}
	return 0;
}

static size_t poll_cq(struct srd_qp *qp, struct srd_wc *wcs, size_t capacity)
{
	struct mock_qp *own = to_mock_qp(qp);
	size_t count;

	for (size_t i = inflight_count; srd_mock.times_out && i--;)
		if (inflight[i].from == own)
			srd_mock_complete(i, SRD_WC_UNRESPONSIVE);
	count = MIN(capacity, own->wc_count);
	memcpy(wcs, own->wcs, count * sizeof(*wcs));
	own->wc_count -= count;
	memmove(own->wcs, own->wcs + count, own->wc_count * sizeof(*wcs));
	for (size_t i = 0; i < count; i++)
		own->send_count -= wcs[i].opcode == SRD_OPCODE_SEND;
	return count;
}

static const struct srd_nic_ops mock_ops = {
	.create_ah = create_ah,
	.destroy_ah = destroy_ah,
	.create_qp = create_qp,
	.destroy_qp = destroy_qp,
	.post_send = post_send,
	.post_recv = post_recv,
	.poll = poll_cq,
};

const struct srd_card *srd_card_list(void)
{
	return srd_mock.cards;
}

bool srd_card_is_listed(const struct srd_card *card, const struct srd_card *first, bool is_asked_for_by_name)
{
	return true;
}

void srd_card_list_free(void)
{
}

int srd_nic_open(struct srd_nic *nic, const struct srd_card *card)
{
	*nic = (struct srd_nic){ .card = card, .pd = &pds[card - srd_mock.cards] };
	return 0;
}

void srd_nic_close(struct srd_nic *nic)
{
	for (size_t to = 0; to < MOCK_CARDS; to++)
		REQUIRE(!ahs[nic->card - srd_mock.cards][to].handle);
	for (size_t i = 0; i < keys_used; i++)
		REQUIRE(!keys[i].is_live || keys[i].mr.pd != nic->pd);
}

void srd_mock_reset(void)
{
	REQUIRE(!inflight_count && !live_keys);
	keys_used = 0;
	srd_mock = (struct srd_mock){ .now_ns = 1 };
	for (size_t i = 0; i < MOCK_CARDS; i++) {
		snprintf(devices[i].name, sizeof(devices[i].name), "mock%zu", i);
		srd_mock.cards[i] = (struct srd_card){
			.next = i + 1 < MOCK_CARDS ? &srd_mock.cards[i + 1] : NULL,
			.ops = &mock_ops,
			.device = &devices[i],
			.dev_attr = { .max_cqe = 2 * DEPTH },
			.gid.raw = { 0xfe, 0x80, [15] = i },
			.mtu = MOCK_MTU,
			.max_rdma_size = 8 * MOCK_MTU,
			.max_inline = SRD_MAX_INLINE,
			.max_send_wr = DEPTH,
			.max_recv_wr = DEPTH,
			.default_recv_wr = DEPTH,
			.max_send_sge = SRD_MAX_SEND_SGE,
			.max_recv_sge = 1,
			.has_rnr_retry = true,
		};
	}
}

/* The wire */

static void complete(struct mock_qp *qp, struct srd_wc wc)
{
	REQUIRE(qp->wc_count < ARRAY_SIZE(qp->wcs));
	qp->wcs[qp->wc_count++] = wc;
}

static struct mock_qp *target_of(const struct srd_wr *wr)
{
	struct mock_qp *target = &qps[wr->ah->ahn];

	return target->is_open && target->qp.qpn == wr->qpn && target->attr.qkey == wr->qkey ? target : NULL;
}

/* If bytes is NULL, the immediate data of an RDMA write arrives. */
static enum srd_wc_status arrive(const struct inflight_wr *inflight_wr, const uint8_t *bytes, size_t size)
{
	struct mock_qp *target = target_of(inflight_wr->wr);
	const uint32_t from = inflight_wr->from - qps;
	struct srd_wc wc = {
		.opcode = bytes ? SRD_OPCODE_RECV : SRD_OPCODE_RECV_RDMA_IMM,
		.has_imm = inflight_wr->wr->has_imm,
		.imm_data = inflight_wr->wr->imm_data,
		.ahn = from,
		.gid = srd_mock.cards[from].gid,
		.length = size,
	};

	if (!target)
		return SRD_WC_BAD_DEST_QPN;
	wc.has_ah = ahs[target - qps][from].handle;
	wc.has_gid = !wc.has_ah;
	if (bytes || !target->attr.unsolicited_write_recv) {
		const struct ibv_recv_wr *receive;

		if (!target->receive_count)
			return SRD_WC_RNR;
		receive = &target->receives[--target->receive_count];
		wc.wr = as_pointer(receive->wr_id);
		if (bytes) {
			ASAN_UNPOISON_MEMORY_REGION(as_pointer(receive->sg_list->addr), size);
			memcpy(as_pointer(receive->sg_list->addr), bytes, size);
		}
	}
	complete(target, wc);
	return SRD_WC_SUCCESS;
}

static enum srd_wc_status move(const struct inflight_wr *inflight_wr)
{
	const struct srd_wr *wr = inflight_wr->wr;
	const bool is_read = wr->opcode == SRD_OPCODE_RDMA_READ;
	const size_t length = length_of(wr);
	void *local = as_pointer(wr->sg_list[0].addr), *remote = as_pointer(wr->remote_addr);

	if (!target_of(wr))
		return SRD_WC_BAD_DEST_QPN;
	if (!key_allows(wr->ah->ahn, wr->rkey, wr->remote_addr, length,
			is_read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE))
		return SRD_WC_BAD_RKEY;
	memmove(is_read ? local : remote, is_read ? remote : local, length);
	return wr->has_imm ? arrive(inflight_wr, NULL, length) : SRD_WC_SUCCESS;
}

size_t srd_mock_inflight(void)
{
	return inflight_count;
}

size_t srd_mock_peek(size_t index, uint8_t bytes[MOCK_MTU])
{
	const struct srd_wr *wr = inflight[index].wr;
	size_t size = 0;

	if (wr->opcode != SRD_OPCODE_SEND || !sges_are_registered(inflight[index].from, wr))
		return 0;
	for (const struct ibv_sge *sge = wr->sg_list; sge < wr->sg_list + wr->num_sge; sge++) {
		memcpy(bytes + size, as_pointer(sge->addr), sge->length);
		size += sge->length;
	}
	return size;
}

void srd_mock_complete(size_t index, enum srd_wc_status status)
{
	complete(inflight[index].from,
		 (struct srd_wc){ .wr = inflight[index].wr, .opcode = SRD_OPCODE_SEND, .status = status });
	remove_inflight(index);
}

void srd_mock_deliver(size_t index)
{
	const struct inflight_wr *inflight_wr = &inflight[index];
	uint8_t bytes[MOCK_MTU];

	if (!sges_are_registered(inflight_wr->from, inflight_wr->wr))
		srd_mock_complete(index, SRD_WC_BAD_LKEY);
	else if (inflight_wr->wr->opcode == SRD_OPCODE_SEND)
		srd_mock_complete(index, arrive(inflight_wr, bytes, srd_mock_peek(index, bytes)));
	else
		srd_mock_complete(index, move(inflight_wr));
}

void srd_mock_forge(size_t index, const uint8_t *bytes, size_t size)
{
	arrive(&inflight[index], bytes, size);
}
