/*
 * The data path that writes WQEs and reads CQEs itself. It makes the checks that libefa makes. A send queue is in the
 * card's own memory, which is write-combining and must not be read; receive queues and CQs are in host memory.
 */
#include <dlfcn.h>
#include <endian.h>
#include <errno.h>

#include "nic/efa/efa.h"
#include "nic/efa/mmio.h"

/* The first generation spreads a CQ over several rings, and libefa does not say how many. */
#define DEVICE_WITH_SUB_CQS 0xefa0
#define MAX_IDS (UINT16_MAX + 1)
/* Our ids have 16 bits, and so suit a queue with this capability as well. */
#define WQ_HAS_64_BIT_IDS 1

/* What efadv_query_qp_wqs() and efadv_query_cq() fill in. rdma-core has them from 59 on, and its headers may be older.
 */
struct wq_attr {
	uint64_t comp_mask;
	char *buffer;
	uint32_t entry_size, num_entries;
	uint32_t *doorbell;
	uint32_t max_batch;
	uint16_t caps, reserved;
};

struct cq_attr {
	uint64_t comp_mask;
	const struct efa_cqe *buffer;
	uint32_t entry_size, num_entries;
	uint32_t *doorbell;
};

/* Opening */

void srd_efa_rings_open_cq(struct efa_cq *cq, const struct srd_card *card)
{
	int (*const query)(struct ibv_cq *, struct cq_attr *, uint32_t) = dlsym(RTLD_DEFAULT, "efadv_query_cq");
	struct cq_attr attr = { 0 };

	if (!SRD_HAS_MMIO || card->dev_attr.vendor_part_id == DEVICE_WITH_SUB_CQS || !query ||
	    query(ibv_cq_ex_to_cq(cq->ibv_cq), &attr, sizeof(attr)))
		return;
	/* rdma-core 59 does not give the doorbell, and libefa would arm the CQ with its own count of CQEs read. */
	if (attr.entry_size == sizeof(struct efa_cqe) && attr.num_entries == cq->size && powerof2(cq->size) &&
	    (attr.doorbell || !cq->channel))
		cq->ring = (struct efa_cq_ring){ .entries = attr.buffer,
						 .next = attr.buffer,
						 .end = attr.buffer + cq->size,
						 .doorbell = attr.doorbell,
						 .phase = EFA_CQE_PHASE };
}

static bool is_usable(const struct wq_attr *attr)
{
	return attr->buffer && attr->doorbell && attr->max_batch && attr->num_entries && powerof2(attr->num_entries) &&
	       !(attr->caps & ~WQ_HAS_64_BIT_IDS);
}

static bool open_wq(struct efa_wq *wq, const struct wq_attr *attr, uint32_t max_wr, uint32_t max_sge)
{
	const uint32_t id_count = MIN(max_wr, MAX_IDS);

	*wq = (struct efa_wq){ .entries = attr->buffer,
			       .doorbell = attr->doorbell,
			       .entry_size = attr->entry_size,
			       .entry_count = attr->num_entries,
			       .max_batch = attr->max_batch,
			       .max_sge = max_sge,
			       .wrs = calloc(id_count, sizeof(void *)),
			       .free_ids = calloc(id_count, sizeof(uint16_t)),
			       .id_count = id_count };
	if (!wq->wrs || !wq->free_ids)
		return false;
	for (uint32_t id = id_count; id--;)
		wq->free_ids[wq->free_count++] = id;
	return true;
}

int srd_efa_rings_open_qp(struct efa_qp *qp, const struct ibv_qp_cap *cap)
{
	int (*const query)(struct ibv_qp *, struct wq_attr *, struct wq_attr *, uint32_t) =
		dlsym(RTLD_DEFAULT, "efadv_query_qp_wqs");
	struct wq_attr sq = { 0 }, rq = { 0 };

	if (!query || query(&qp->ibv_qp->qp_base, &sq, &rq, sizeof(sq)) || !is_usable(&sq) || !is_usable(&rq) ||
	    (sq.entry_size != EFA_WQE_SIZE && sq.entry_size != EFA_WIDE_WQE_SIZE) ||
	    rq.entry_size != sizeof(struct efa_rx_desc) || rq.max_batch < rq.num_entries)
		return -EPROTO;
	if (!open_wq(&qp->sq, &sq, sq.num_entries, MIN(cap->max_send_sge, SRD_MAX_SEND_SGE)) ||
	    !open_wq(&qp->rq, &rq, rq.num_entries / cap->max_recv_sge, cap->max_recv_sge))
		return -ENOMEM;
	qp->sq.max_inline = MIN(cap->max_inline_data, SRD_MAX_INLINE);
	return 0;
}

void srd_efa_rings_close_qp(struct efa_qp *qp)
{
	free(qp->sq.wrs);
	free(qp->sq.free_ids);
	free(qp->rq.wrs);
	free(qp->rq.free_ids);
}

/* Request ids */

static uint16_t take_id(struct efa_wq *wq, void *wr)
{
	const uint16_t id = wq->free_ids[--wq->free_count];

	wq->wrs[id] = wr;
	return id;
}

/* Returns the id's work request, or NULL if the id is not out. */
static void *put_id(struct efa_wq *wq, uint16_t id)
{
	void *wr = likely(id < wq->id_count) ? wq->wrs[id] : NULL;

	if (likely(wr)) {
		wq->wrs[id] = NULL;
		wq->free_ids[wq->free_count++] = id;
	}
	return wr;
}

/* Sending */

static bool fits_a_wqe(const struct efa_wq *sq, const struct srd_wr *wr)
{
	if (wr->opcode != SRD_OPCODE_SEND)
		return !wr->is_inline && wr->num_sge == 1;
	return wr->is_inline ? wr->sg_list[0].length <= sq->max_inline : wr->num_sge <= sq->max_sge;
}

static void put_sge(uint64_t *words, uint64_t address, uint32_t length, uint32_t key)
{
	words[0] = length | (uint64_t)key << EFA_SGE_KEY_SHIFT;
	words[1] = address;
}

static void put_local_sge(uint64_t *words, const struct ibv_sge *sge)
{
	put_sge(words, sge->addr, sge->length, sge->lkey & EFA_LKEY_MASK);
}

/* Fills the WQE's second half, and returns the bits of its first word that describe that half. */
static uint64_t put_data(uint64_t *words, const struct srd_wr *wr)
{
	const struct ibv_sge *first = wr->sg_list;
	const uint64_t op = wr->opcode == SRD_OPCODE_RDMA_READ ? EFA_OP_RDMA_READ : EFA_OP_RDMA_WRITE;

	if (wr->is_inline) {
		srd_copy(words, as_pointer(first->addr), first->length);
		return EFA_WQE_INLINE | (uint64_t)first->length << EFA_WQE_COUNT_SHIFT;
	}
	if (wr->opcode != SRD_OPCODE_SEND) {
		put_sge(words, wr->remote_addr, first->length, wr->rkey);
		put_local_sge(words + 2, first);
		return op << EFA_WQE_OP_SHIFT | 1ULL << EFA_WQE_COUNT_SHIFT;
	}
	if (wr->num_sge > 0)
		put_local_sge(words, first);
	if (wr->num_sge > 1)
		put_local_sge(words + 2, first + 1);
	return (uint64_t)wr->num_sge << EFA_WQE_COUNT_SHIFT;
}

static void write_wqe(struct efa_wq *sq, struct srd_wr *wr)
{
	uint64_t data[EFA_WQE_WORDS / 2] = { 0 };
	uint64_t control = put_data(data, wr) | EFA_WQE_META | EFA_WQE_FIRST | EFA_WQE_LAST | EFA_WQE_SIGNALED;
	uint64_t immediate_and_ahn = (uint64_t)wr->ah->ahn << EFA_WQE_AHN_SHIFT;
	const uint32_t position = sq->posted++;
	uint64_t *wqe = (void *)(sq->entries + (size_t)(position & (sq->entry_count - 1)) * sq->entry_size);

	/* An immediate is as verbs would take it: in network order. */
	if (unlikely(wr->has_imm) && wr->opcode != SRD_OPCODE_RDMA_READ) {
		control |= EFA_WQE_HAS_IMM;
		immediate_and_ahn |= be32toh(wr->imm_data);
	}
	control |= take_id(sq, wr) | (uint64_t)(uint16_t)wr->qpn << EFA_WQE_QPN_SHIFT |
		   (position & sq->entry_count ? EFA_WQE_PHASE : 0);
	srd_mmio_write_line(
		wqe, (uint64_t[]){ control, immediate_and_ahn, wr->qkey, 0, data[0], data[1], data[2], data[3] });
	if (unlikely(sq->entry_size == EFA_WIDE_WQE_SIZE))
		srd_mmio_write_line(wqe + EFA_WQE_WORDS, (uint64_t[EFA_WQE_WORDS]){ 0 });
}

int srd_efa_rings_post_send(struct efa_qp *qp, struct srd_wr *first)
{
	struct efa_wq *sq = &qp->sq;
	uint32_t room = sq->free_count;
	struct srd_wr *wr;

	for (wr = first; wr; wr = wr->next, room--)
		if (unlikely(!room || !fits_a_wqe(sq, wr)))
			return room ? -EINVAL : -ENOMEM;
	for (wr = first; wr;) {
		uint32_t left_in_batch = sq->max_batch;

		/* The WQEs must not overtake their payloads or the last doorbell, nor the next doorbell the WQEs. */
		srd_wc_barrier();
		do
			write_wqe(sq, wr);
		while ((wr = wr->next) && --left_in_batch);
		srd_wc_barrier();
		srd_mmio_write32(sq->doorbell, (uint16_t)sq->posted);
	}
	return 0;
}

/* Receiving */

static void write_rx_desc(struct efa_wq *rq, const struct ibv_sge *sge, uint16_t id, uint32_t flags)
{
	((struct efa_rx_desc *)rq->entries)[rq->posted++ & (rq->entry_count - 1)] =
		(struct efa_rx_desc){ sge->addr, id, MIN(sge->length, UINT16_MAX),
				      (sge->lkey & EFA_LKEY_MASK) | flags };
}

static NOINLINE void write_several_rx_descs(struct efa_wq *rq, const struct ibv_recv_wr *wr, uint16_t id)
{
	write_rx_desc(rq, wr->sg_list, id, EFA_RX_DESC_FIRST);
	for (int i = 1; i < wr->num_sge; i++)
		write_rx_desc(rq, &wr->sg_list[i], 0, i == wr->num_sge - 1 ? EFA_RX_DESC_LAST : 0);
}

int srd_efa_rings_post_recv(struct efa_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad_wr)
{
	struct efa_wq *rq = &qp->rq;
	struct ibv_recv_wr *wr = first;

	for (; wr && likely(rq->free_count); wr = wr->next) {
		if (likely(wr->num_sge == 1))
			write_rx_desc(rq, wr->sg_list, take_id(rq, as_pointer(wr->wr_id)),
				      EFA_RX_DESC_FIRST | EFA_RX_DESC_LAST);
		else if (wr->num_sge > 1 && (uint32_t)wr->num_sge <= rq->max_sge)
			write_several_rx_descs(rq, wr, take_id(rq, as_pointer(wr->wr_id)));
		else
			break;
	}
	srd_dma_write_barrier();
	srd_mmio_write32(rq->doorbell, (uint16_t)rq->posted);
	if (likely(!wr))
		return 0;
	*bad_wr = wr;
	return rq->free_count ? -EINVAL : -ENOMEM;
}

/* Polling */

static void ring_cq_doorbell(const struct efa_cq_ring *ring, uint32_t arm)
{
	/* The doorbell gives the CQEs back to the card. */
	srd_dma_read_barrier();
	srd_mmio_write32(ring->doorbell, ring->consumed | arm |
						 (ring->events & EFA_CQ_DOORBELL_EVENTS_MASK)
							 << EFA_CQ_DOORBELL_EVENTS_SHIFT);
}

void srd_efa_rings_arm(struct efa_cq *cq)
{
	ring_cq_doorbell(&cq->ring, EFA_CQ_DOORBELL_ARM);
	srd_full_barrier();
}

/* NULL until the card has written it. */
static const struct efa_cqe *next_cqe(const struct efa_cq *cq)
{
	const struct efa_cqe *cqe = cq->ring.next;

	if ((*(const volatile uint8_t *)&cqe->flags ^ cq->ring.phase) & EFA_CQE_PHASE)
		return NULL;
	/* The card writes the payload first, and the phase bit last. */
	srd_dma_read_barrier();
	return cqe;
}

static void consume_cqe(struct efa_cq_ring *ring)
{
	ring->consumed++;
	if (unlikely(++ring->next == ring->end)) {
		ring->next = ring->entries;
		ring->phase ^= EFA_CQE_PHASE;
	}
}

static bool read_receive(struct efa_qp *qp, const struct efa_cqe *cqe, struct srd_wc *wc)
{
	const uint8_t flags = cqe->flags;

	wc->opcode = SRD_OPCODE_RECV;
	wc->length = cqe->length;
	wc->has_imm = false;
	wc->imm_data = 0;
	if (unlikely(flags & (EFA_CQE_OP_MASK | EFA_CQE_HAS_IMM))) {
		if ((flags & EFA_CQE_OP_MASK) == EFA_CQE_RDMA_WRITE) {
			wc->opcode = SRD_OPCODE_RECV_RDMA_IMM;
			wc->length |= (uint32_t)cqe->length_high << 16;
		}
		wc->has_imm = flags & EFA_CQE_HAS_IMM;
		wc->imm_data = wc->has_imm ? htobe32(cqe->immediate) : 0;
	}
	wc->qpn = cqe->source_qpn;
	wc->ahn = cqe->source_ahn;
	wc->has_ah = wc->ahn != EFA_UNKNOWN_AHN;
	wc->has_gid = unlikely(!wc->has_ah) && qp->cq->reports_gids;
	if (wc->has_gid)
		memcpy(&wc->gid, cqe->source_gid, sizeof(wc->gid));
	if (unlikely(flags & EFA_CQE_UNSOLICITED)) {
		wc->wr = NULL;
		return wc->opcode == SRD_OPCODE_RECV_RDMA_IMM;
	}
	wc->wr = put_id(&qp->rq, cqe->id);
	return wc->wr;
}

/* False if the CQE is of no work request of this QP's. */
static bool read_cqe(struct efa_qp *qp, const struct efa_cqe *cqe, struct srd_wc *wc)
{
	const uint8_t queue = cqe->flags & EFA_CQE_QUEUE_MASK;

	wc->status = cqe->status;
	if (queue != EFA_CQE_SEND_QUEUE)
		return queue == EFA_CQE_RECV_QUEUE && read_receive(qp, cqe, wc);
	wc->opcode = SRD_OPCODE_SEND;
	wc->wr = put_id(&qp->sq, cqe->id);
	return wc->wr;
}

size_t srd_efa_rings_poll(struct efa_cq *cq, struct efa_qp *only, struct srd_wc *wcs, struct efa_qp **owners,
			  size_t capacity)
{
	const struct efa_cqe *cqe = next_cqe(cq);
	size_t count = 0;

	if (!cqe)
		return 0;
	do {
		struct efa_qp *qp = owners ? owners[count] = srd_map_get(&cq->qps_by_qpn, cqe->qpn) : only;

		if (likely((owners ? qp != NULL : cqe->qpn == only->qp.qpn) && read_cqe(qp, cqe, &wcs[count])))
			count++;
		consume_cqe(&cq->ring);
	} while (count < capacity && (cqe = next_cqe(cq)));
	if (cq->ring.doorbell)
		ring_cq_doorbell(&cq->ring, 0);
	return count;
}
