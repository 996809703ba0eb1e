/* A message that is arriving, by any protocol. Data that comes before its receive is kept aside until then. */
#include "rdm/protocols.h"
#include "srx/imported.h"
#include "util/memory.h"

struct srd_segment {
	struct srd_segment *next;
	uint64_t offset;
	size_t length;
	char bytes[];
};

static void hold_bytes(struct srd_rdm_op *op, size_t bytes)
{
	op->held_bytes += bytes;
	srd_srx_charge(&op->peer->rdm->srx, bytes);
}

static void start_waiting(struct srd_rdm_op *op)
{
	hold_bytes(op, srd_pool_footprint(op));
	list_remove(&op->in_peer);
	list_prepend(&op->peer->op_list, &op->in_peer);
}

static void stop_waiting(struct srd_rdm_op *op)
{
	srd_srx_release(&op->peer->rdm->srx, op->held_bytes);
	list_remove(&op->in_peer);
	list_append(&op->peer->op_list, &op->in_peer);
}

NOINLINE void srd_rdm_op_copy_in(struct srd_rdm_op *op, uint64_t offset, const void *bytes, size_t length)
{
	struct srd_segment *segment;

	if (op->prov_errno || !length)
		return;
	if (!op->unmatched) {
		const int prov_errno = srd_buffer_write(&op->base.buffer, offset, bytes, length);

		if (prov_errno)
			srd_rdm_op_fail(op, prov_errno);
		return;
	}
	segment = malloc(sizeof(*segment) + length);
	if (!segment) {
		srd_rdm_op_fail(op, FI_SRD_ERR_NO_MEMORY);
		return;
	}
	*segment = (struct srd_segment){ op->early_data, offset, length };
	memcpy(segment->bytes, bytes, length);
	op->early_data = segment;
	hold_bytes(op, srd_heap_footprint(segment));
}

static void matched(struct srd_op *base, int prov_errno)
{
	struct srd_rdm_op *op = container_of(base, struct srd_rdm_op, base);

	op->unmatched = false;
	if (op->held_bytes)
		stop_waiting(op);
	if (prov_errno && (op->awaits || op->when_matched || op->final_ack))
		srd_rdm_op_fail(op, prov_errno);
	if (unlikely(op->peer->rdm->ep.options.messages_in_order) && !prov_errno && !op->prov_errno)
		srd_in_order_start_receive(op);
	while (op->early_data) {
		struct srd_segment *segment = op->early_data;

		op->early_data = segment->next;
		srd_rdm_op_copy_in(op, segment->offset, segment->bytes, segment->length);
		free(segment);
	}
	if (op->when_matched && !op->prov_errno)
		op->when_matched(op);
	srd_rdm_op_put(op);
}

static uint64_t message_flags(const struct srd_header *header)
{
	return FI_RECV | (srd_pkt_is_tagged(header->type) ? FI_TAGGED : FI_MSG) |
	       (header->flags & SRD_HAS_CQ_DATA ? FI_REMOTE_CQ_DATA : 0);
}

bool srd_message_deliver_at_once(struct srd_peer *peer, const struct srd_header *header)
{
	struct srd_op message = { .flags = message_flags(header),
				  .size = header->payload_size,
				  .tag = header->tag,
				  .data = header->cq_data,
				  .source = &peer->address };

	return !srd_pkt_is_delivery_complete(header->type) && likely(!peer->rdm->ep.options.messages_in_order) &&
	       srd_srx_deliver(&peer->rdm->srx, &message, header->payload, &peer->av_entry);
}

static COLD void refuse(struct srd_peer *peer, const struct srd_header *header, int prov_errno)
{
	const bool sender_waits = header->type >= LONGCTS_MSGRTM;

	srd_ep_report_error(&peer->rdm->ep, prov_errno);
	srd_sequence_lose_message(peer);
	if (sender_waits)
		srd_peer_error_refuse(peer, header->send_id, prov_errno);
}

HOT NOINLINE struct srd_rdm_op *srd_message_start(struct srd_peer *peer, const struct srd_header *header, uint64_t size)
{
	struct srd_rdm_ep *rdm = peer->rdm;
	/* A zero-copy receiver can post no receive that would take a tagged message. */
	const bool is_receivable = !rdm->zero_copy_qp || !srd_pkt_is_tagged(header->type);
	struct srd_rdm_op *op = is_receivable ? srd_rdm_op_alloc(peer, message_flags(header)) : NULL;

	if (!op) {
		refuse(peer, header, is_receivable ? FI_SRD_ERR_NO_MEMORY : FI_SRD_ERR_NOT_BARE);
		return NULL;
	}
	op->msg_id = header->msg_id;
	op->base.size = size;
	op->base.tag = header->tag;
	op->base.data = header->cq_data;
	op->base.matched = matched;
	if (srd_pkt_is_delivery_complete(header->type)) {
		srd_rdm_op_set_remote_id(op, header->send_id);
		op->final_ack = RECEIPT;
	}
	op->unmatched = true;
	srd_srx_match(&rdm->srx, &srd_rdm_op_hold(op)->base);
	if (unlikely(rdm->srx.imported))
		srd_imported_srx_forward(&rdm->srx);
	if (op->unmatched)
		start_waiting(op);
	return op;
}

void srd_message_continue(struct srd_rdm_op *op, void (*when_matched)(struct srd_rdm_op *op))
{
	if (!srd_map_put(&op->peer->unfinished, op->msg_id, op))
		srd_rdm_op_fail(op, FI_SRD_ERR_NO_MEMORY);
	op->when_matched = when_matched;
	if (when_matched && !op->unmatched && !op->prov_errno)
		when_matched(op);
}

bool srd_segment_is_valid(const struct srd_header *header, uint64_t end)
{
	return header->payload_size && header->offset < end && header->payload_size <= end - header->offset;
}

bool srd_message_take_segment(struct srd_rdm_op *op, const struct srd_header *header)
{
	if (!(op->awaits & SRD_AWAITS_SEGMENTS) || header->size != op->base.size ||
	    header->runt_size != op->runt_size || header->payload_size > op->missing)
		return op->prov_errno != 0;
	op->missing -= header->payload_size;
	if (!op->missing)
		op->awaits &= ~SRD_AWAITS_SEGMENTS;
	srd_rdm_op_copy_in(op, header->offset, header->payload, header->payload_size);
	return true;
}
