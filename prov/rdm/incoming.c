/* A message that is arriving, by any protocol. Data that comes before its receive is kept aside until then. */
#include "peer/imported.h"
#include "rdm/rdm.h"

struct segment {
	struct segment *next;
	uint64_t offset;
	size_t length;
	char bytes[];
};

static void hold_bytes(struct transfer *transfer, size_t bytes)
{
	transfer->held_bytes += bytes;
	matcher_hold(&transfer->peer->rdm->matcher, bytes);
}

static void start_waiting(struct transfer *transfer)
{
	hold_bytes(transfer, sizeof(*transfer));
	list_remove(&transfer->in_peer);
	list_prepend(&transfer->peer->transfers, &transfer->in_peer);
}

static void stop_waiting(struct transfer *transfer)
{
	transfer->peer->rdm->matcher.held_bytes -= transfer->held_bytes;
	list_remove(&transfer->in_peer);
	list_append(&transfer->peer->transfers, &transfer->in_peer);
}

APART void transfer_place(struct transfer *transfer, uint64_t offset, const void *bytes, size_t length)
{
	struct segment *segment;

	if (transfer->cause || !length)
		return;
	if (!transfer->unmatched) {
		const int cause = buffer_write(&transfer->operation.buffer, offset, bytes, length);

		if (cause)
			transfer_fail(transfer, cause);
		return;
	}
	segment = malloc(sizeof(*segment) + length);
	if (!segment) {
		transfer_fail(transfer, FI_SRD_ERR_NO_MEMORY);
		return;
	}
	*segment = (struct segment){ transfer->early_data, offset, length };
	memcpy(segment->bytes, bytes, length);
	transfer->early_data = segment;
	hold_bytes(transfer, sizeof(*segment) + length);
}

static void matched(struct operation *operation, int cause)
{
	struct transfer *transfer = container_of(operation, struct transfer, operation);

	transfer->unmatched = false;
	if (transfer->held_bytes)
		stop_waiting(transfer);
	if (cause && (transfer->awaits || transfer->when_matched || transfer->farewell))
		transfer_fail(transfer, cause);
	while (transfer->early_data) {
		struct segment *segment = transfer->early_data;

		transfer->early_data = segment->next;
		transfer_place(transfer, segment->offset, segment->bytes, segment->length);
		free(segment);
	}
	if (transfer->when_matched && !transfer->cause)
		transfer->when_matched(transfer);
	transfer_put(transfer);
}

static uint64_t message_flags(const struct header *header)
{
	return FI_RECV | (is_tagged(header->type) ? FI_TAGGED : FI_MSG) |
	       (header->flags & HAS_CQ_DATA ? FI_REMOTE_CQ_DATA : 0);
}

bool message_deliver_at_once(struct peer *peer, const struct header *header)
{
	struct operation message = { .flags = message_flags(header),
				     .size = header->payload_size,
				     .tag = header->tag,
				     .data = header->cq_data,
				     .source = &peer->address };

	return !is_delivery_complete(header->type) &&
	       match_and_deliver(&peer->rdm->matcher, &message, header->payload, &peer->place);
}

HOT APART struct transfer *message_start(struct peer *peer, const struct header *header, uint64_t size)
{
	struct endpoint *endpoint = &peer->rdm->endpoint;
	/* A zero-copy receiver's buffers are with the card, and nothing could take this message. */
	struct transfer *transfer = endpoint->second_queue ? NULL : transfer_new(peer, message_flags(header));

	if (!transfer) {
		endpoint_complain(endpoint, endpoint->second_queue ? FI_SRD_ERR_NOT_BARE : FI_SRD_ERR_NO_MEMORY);
		return NULL;
	}
	transfer->msg_id = header->msg_id;
	transfer->operation.size = size;
	transfer->operation.tag = header->tag;
	transfer->operation.data = header->cq_data;
	transfer->operation.matched = matched;
	if (is_delivery_complete(header->type)) {
		transfer_name_peer_side(transfer, header->send_id);
		transfer->farewell = RECEIPT;
	}
	transfer->unmatched = true;
	match_message(&peer->rdm->matcher, &transfer_hold(transfer)->operation);
	if (unlikely(endpoint->imported))
		imported_offer_messages(&peer->rdm->matcher);
	if (transfer->unmatched)
		start_waiting(transfer);
	return transfer;
}

void message_continue(struct transfer *transfer, void (*when_matched)(struct transfer *transfer))
{
	if (!map_put(&transfer->peer->unfinished, transfer->msg_id, transfer))
		transfer_fail(transfer, FI_SRD_ERR_NO_MEMORY);
	transfer->when_matched = when_matched;
	if (when_matched && !transfer->unmatched && !transfer->cause)
		when_matched(transfer);
}

bool segment_is_sound(const struct header *header, uint64_t end)
{
	return header->payload_size && header->offset < end && header->payload_size <= end - header->offset;
}

bool message_take_segment(struct transfer *transfer, const struct header *header)
{
	if (!(transfer->awaits & AWAITS_SEGMENTS) || header->size != transfer->operation.size ||
	    header->runt_size != transfer->runt_size || header->payload_size > transfer->missing)
		return transfer->cause != 0;
	transfer->missing -= header->payload_size;
	if (!transfer->missing)
		transfer->awaits &= ~AWAITS_SEGMENTS;
	transfer_place(transfer, header->offset, header->payload, header->payload_size);
	return true;
}
