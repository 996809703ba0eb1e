/* Sending a message: the choice of its protocol, and what the protocols for messages and writes share. */
#include "rdm/rdm.h"

#define SEGMENT_ALIGNMENT 8

void request_header(struct header *header, struct transfer *transfer, enum packet_type plain,
		    enum packet_type delivery_complete)
{
	const struct operation *operation = &transfer->operation;
	const bool is_tagged = operation->flags & FI_TAGGED;

	*header = (struct header){
		.type = (operation->flags & FI_DELIVERY_COMPLETE ? delivery_complete : plain) + is_tagged,
		.flags = (operation->flags & FI_SEND ? IS_MESSAGE : 0) | (is_tagged ? IS_TAGGED : 0) |
			 (operation->flags & FI_REMOTE_CQ_DATA ? HAS_CQ_DATA : 0),
		.msg_id = transfer->msg_id,
		.send_id = pool_id(transfer),
		.tag = operation->tag,
		.size = operation->size,
		.cq_data = operation->data,
		.target_count = transfer->far_count,
		.targets = transfer->far,
	};
	header_sign(transfer->peer, header);
}

size_t segment_size(const struct transfer *transfer, const struct header *header, uint64_t wanted)
{
	const size_t room = transfer->peer->rdm->mtu - header_size(header);

	return wanted <= room ? wanted : align_down(room, SEGMENT_ALIGNMENT);
}

bool post_segments(struct transfer *transfer, struct header *header, uint64_t end)
{
	while (transfer->position < end && !transfer->cause) {
		header->offset = transfer->position;
		if (!post_data(transfer, header, segment_size(transfer, header, end - transfer->position)))
			return false;
	}
	return true;
}

bool send_by_packets(struct transfer *transfer)
{
	if (transfer->operation.flags & FI_DELIVERY_COMPLETE)
		transfer->awaits |= AWAITS_RECEIPT;
	/* Nothing of it has gone yet if this must wait, so the choice is made again; the header may shrink meanwhile.
	 */
	if (eager_fits(transfer))
		return eager_send(transfer);
	if (transfer->operation.flags & FI_SEND && transfer->operation.size <= tunables.inter_max_medium_message_size)
		transfer->step = medium_send;
	else
		transfer->step = long_cts_send;
	return transfer->step(transfer);
}

/* A copy from an accelerator costs so much that reading pays from the second packet on. */
static size_t min_read_size(const struct transfer *transfer)
{
	if (transfer->operation.size > transfer->peer->rdm->mtu &&
	    buffer_is_on_accelerator(&transfer->operation.buffer))
		return 0;
	return tunables.inter_min_read_message_size;
}

/* Sends start in the order of their posting, so that is the order of their msg_id. */
static void take_msg_id(struct transfer *transfer)
{
	transfer->msg_id = transfer->peer->next_msg_id++;
	transfer->has_msg_id = true;
}

static bool choose_protocol(struct transfer *transfer)
{
	struct peer *peer = transfer->peer;
	const size_t min_size = min_read_size(transfer);
	const bool may_be_read = transfer->operation.size >= min_size && peer->rdm->features & READS;

	if (unlikely(peer->order_lost)) {
		transfer_fail(transfer, peer->order_lost);
		return true;
	}
	if ((may_be_read || sends_only_bare_messages(peer->rdm)) && !peer_is_known(peer))
		return false;
	if (peer->features & WANTS_BARE_PAYLOADS) {
		transfer->step = zero_copy_send;
	} else {
		take_msg_id(transfer);
		transfer->step = may_be_read && long_read_suits(transfer, min_size) ? long_read_send : send_by_packets;
	}
	return transfer->step(transfer);
}

/* Whether nothing is in its way, and the choice would plainly be an eager packet that nothing answers. */
static bool is_simple(const struct transfer *transfer)
{
	const struct peer *peer = transfer->peer;
	const uint64_t size = transfer->operation.size;

	return backlog_is_clear(peer) && peer->has_greeted && !peer->order_lost &&
	       !(peer->features & WANTS_BARE_PAYLOADS) && !(transfer->operation.flags & FI_DELIVERY_COMPLETE) &&
	       size < MIN(peer->rdm->mtu, tunables.inter_min_read_message_size) &&
	       size + MAX_REQUEST_HEADER_SIZE <= peer->rdm->mtu;
}

int message_send(struct peer *peer, const struct request *request)
{
	struct transfer *transfer = transfer_for(peer, request);

	if (!transfer)
		return -FI_ENOMEM;
	if (likely(is_simple(transfer))) {
		take_msg_id(transfer);
		if (!eager_send(transfer))
			transfer_schedule(transfer, send_by_packets);
	} else {
		transfer_schedule(transfer, choose_protocol);
	}
	transfer_put(transfer);
	return 0;
}
